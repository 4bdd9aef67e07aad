"""Dynamic callers, on a fake clock."""

import pytest

from rig.caller.call_handle import BargeIn
from rig.caller.policy import CallerAction, CallerError, CallerPolicy, create_final_action
from rig.judge.verdict import judge_call
from rig.record.call import GeneratedTurn
from rig.suite.scenario import to_scripted_scenario
from rig.wire.events import Clear, HangUp
from tests.support.simulation import Simulation, list_finding_kinds
from tests.support.sounds import ANSWER, LONG, SHORT, synthesize_speech

ORDER = "Where is my order?"
LONG_TURN = "Well, now that you mention it, my sister ordered the very same thing last week."


class ScriptedPolicy(CallerPolicy):
    """Says `lines` in order, then hangs up."""

    def __init__(self, *lines, early_actions=()):
        self.lines, self.early_actions, self.requests = lines, iter(early_actions), []

    async def choose_early_action(self, caller_turns):
        return next(self.early_actions, None)

    async def choose_response(self, request):
        self.requests.append(request)
        spoken_count = sum(turn.speaker == "caller" and turn.kind == "speech" for turn in request.turns)
        if spoken_count == len(self.lines):
            return create_final_action()
        if isinstance(line := self.lines[spoken_count], Exception):
            raise line
        return CallerAction(GeneratedTurn(say=line))


class DynamicSimulation(Simulation):
    """The agent gives `replies` in order. Each is a transcript and, optionally, the text of its audio."""

    def __init__(self, policy, *replies, on_turn=None, turns=(), **settings):
        self.transcripts, replies = [], iter(replies)

        def agent(call, turn):
            if turn.kind == "speech" and (reply := next(replies, None)):
                self.schedule_reply(turn.end_ms + 500 + 3500 * (turn.text == LONG_TURN), *reply)
            if on_turn:
                on_turn(self, turn)

        settings = {"persona": "Ask.", "end_of_turn_ms": 700, **settings}
        super().__init__(
            list(turns), agent, create_policy=policy and (lambda synthesizer: policy), **settings
        )

    def schedule_reply(self, at_ms, transcript, audio_text=SHORT):
        self.transcripts.append((at_ms, transcript))
        self.send_burst(at_ms, synthesize_speech(audio_text))

    def next_transcript(self):
        return max(entry for entry in self.transcripts if entry[0] < self.session.now_ms)[1]


def get_agent_texts(request):
    return [turn.text for turn in request.turns if turn.speaker == "agent"]


def measure_gap_before_second_turn(call):
    return call.caller_turns[1].start_ms - call.agent_turns[0].end_ms


def test_caller_responds_to_replies_then_hangs_up():
    policy = ScriptedPolicy(ORDER, "Thank you.")
    call = DynamicSimulation(policy, ["Which order?"], ["It is on its way."], thinking_ms=300).run()
    assert [turn.text for turn in call.caller_turns] == [ORDER, "Thank you."]
    assert get_agent_texts(policy.requests[-1]) == ["Which order?", "It is on its way."]
    assert (call.verdict, call.ended.by, call.ended.reason) == ("pass", "caller", "caller_done")
    assert (
        measure_gap_before_second_turn(call) < 900
    )  # the response was generated during the end-of-turn silence


def test_generation_time_is_recorded_and_excluded_from_metrics():
    limits = [{"latency_max_ms": 510, "dead_air_ms": 510}]
    call = DynamicSimulation(
        ScriptedPolicy(ORDER, "Thank you."), ["A?"], ["B?"], thinking_ms=9000, expect=limits
    ).run()
    assert call.latencies_ms == pytest.approx([500, 500], abs=1)
    assert (call.verdict, list_finding_kinds(call)) == ("pass", [])
    start_ms, end_ms = call.caller.thinking[1]
    assert end_ms == pytest.approx(call.caller_turns[1].start_ms, abs=20)
    assert 700 <= start_ms - call.agent_turns[0].end_ms < 900


def test_idle_prompts_during_generation_do_not_starve_caller():
    def send_idle_prompts(call, turn):
        for number in range(1, 4) if turn.text == ORDER else ():
            call.schedule_reply(turn.end_ms + 3000 * number + 500, "Are you still there?")

    policy = ScriptedPolicy(ORDER, "Thank you.")
    simulation = DynamicSimulation(
        policy, ["Which order?"], ["Fine."], on_turn=send_idle_prompts, thinking_ms=5000
    )
    call = simulation.run()
    assert [turn.kind for turn in call.caller_turns] == ["speech", *["silence"] * 3, "speech"]
    assert [get_agent_texts(request) for request in policy.requests[1:3]] == [
        ["Which order?"],
        ["Which order?", "Are you still there?"],
    ]
    assert len(policy.requests) == 4
    assert call.latencies_ms == pytest.approx([500, 500], abs=1)
    assert (call.ended.reason, list_finding_kinds(call)) == ("caller_done", [])
    assert judge_call(call, simulation.scenario) == call


@pytest.mark.parametrize(("thinking_ms", "verdict"), [(20_000, "error"), (0, "fail")])
def test_hang_up_during_slow_generation_is_rig_error(thinking_ms, verdict):
    def hang_up(call, turn):
        call.schedule_event(turn.end_ms + 6000, HangUp())

    call = DynamicSimulation(
        ScriptedPolicy("Hello?"),
        ["Which order?"],
        on_turn=hang_up,
        turns=[{"say": ORDER}],
        thinking_ms=thinking_ms,
        expect=[{"transfers": True}],
    ).run()
    assert call.verdict == verdict


def test_policy_failure_gives_error_verdict():
    policy = ScriptedPolicy(ORDER, CallerError("the caller's model is down"))
    call = DynamicSimulation(policy, ["Which order?"], expect=[{"transfers": True}]).run()
    assert (call.verdict, call.ended.by, list_finding_kinds(call)) == ("error", "rig", ["caller_error"])


def test_immediate_hang_up_is_ended_early():
    simulation = DynamicSimulation(ScriptedPolicy(ORDER))
    simulation.schedule_event(100, HangUp())
    assert [(finding.kind, finding.severity) for finding in simulation.run().findings] == [
        ("ended_early", "fail")
    ]


def test_barge_in_uses_partial_transcript_and_measures_stop():
    def yield_turn(call, turn):
        if turn.step == 1:
            call.schedule_event(turn.start_ms + 300, Clear())

    policy = ScriptedPolicy(ORDER, "Wait, stop there.", early_actions=[None, BargeIn(1500)])
    limit = [{"barge_in_stop_ms": 400}]
    simulation = DynamicSimulation(
        policy, ["We have", LONG], ["Yes?"], on_turn=yield_turn, thinking_ms=400, expect=limit
    )
    call = simulation.run()
    assert (policy.requests[1].is_barge_in, get_agent_texts(policy.requests[1])) == (True, ["We have"])
    assert call.stops_ms == pytest.approx([300], abs=30)
    assert [expectation.outcome for expectation in call.expectations] == ["pass"]
    offset_ms = call.caller_turns[1].start_ms - call.agent_turns[0].start_ms
    assert to_scripted_scenario(simulation.scenario, call).turns[1].interrupt_after_ms == pytest.approx(
        offset_ms, abs=70
    )
    assert 1900 <= offset_ms < 2200


def test_barge_in_is_dropped_if_reply_ends_first():
    policy = ScriptedPolicy(ORDER, "Thank you.", early_actions=[None, BargeIn(500)])
    call = DynamicSimulation(policy, ["Which order?"], ["Fine."], thinking_ms=1500).run()
    assert [turn.interrupt_after_ms for turn in call.caller.turns] == [None, None]
    assert measure_gap_before_second_turn(call) >= 700


@pytest.mark.parametrize(("sound", "murmurs"), [(ANSWER, 1), (SHORT, 0)], ids=["long", "short"])
def test_backchannel_is_sent_only_during_agent_speech(sound, murmurs):
    backchannel = CallerAction(
        GeneratedTurn(say="Okay.", backchannel_after_ms=1500), requires_agent_speech=True
    )
    call = DynamicSimulation(
        ScriptedPolicy(ORDER, early_actions=[None, backchannel]), ["It is ready.", sound]
    ).run()
    assert [turn.kind for turn in call.caller_turns] == ["speech", *["backchannel"] * murmurs]
    assert call.verdict == "pass"


def test_incrementally_synthesized_turn_replays_byte_identical():
    simulation = DynamicSimulation(ScriptedPolicy(LONG_TURN), ["Fine."], rest_ms=900)
    call = simulation.run()
    script = simulation.writer.write(to_scripted_scenario(simulation.scenario, call), 0, call.caller)
    [turn], [replayed] = call.caller_turns, script.utterances
    assert len(replayed.spans) > 1
    assert turn.spans == [(turn.start_ms + start, turn.start_ms + end) for start, end in replayed.spans]
    assert b"".join(replayed.frames) in b"".join(simulation.capture.caller_frames)
    assert (script.dynamic_caller, call.verdict) == (None, "pass")


def test_late_remainder_is_caller_error():
    call = DynamicSimulation(ScriptedPolicy(LONG_TURN), rest_ms=200_000).run()
    assert (call.verdict, list_finding_kinds(call)) == ("error", ["caller_error"])


def test_answer_sends_dtmf_with_scenario_noise():
    answers = [{"when": "code", "dtmf": "12#", "hang_up": True}, {"say": ORDER}]
    settings = {"persona": None, "answers": answers, "noise": {"packet_loss": 0.3}, "reply_timeout_ms": 1000}
    simulation = DynamicSimulation(None, ["Enter your code."], **settings)
    call = simulation.run()
    assert [key for _, key in simulation.sent] == list("12#")
    assert {injection.kind for injection in call.caller_turns[0].injections} == {"packet_loss"}


def test_max_call_ms_excludes_generation_time():
    policy = ScriptedPolicy(*[ORDER] * 9)
    call = DynamicSimulation(policy, ["A?"], ["B?"], ["C?"], thinking_ms=5000, max_call_ms=5000).run()
    assert (call.ended.reason, len(call.caller_turns)) == ("max_call_ms", 2)
