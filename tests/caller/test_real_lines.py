"""Notices, menus, `wait_for`, pauses inside a reply and collisions, on a fake clock."""

import pytest

from rig.caller.policy import CallerAction, CallerPolicy, create_final_action
from rig.judge.verdict import judge_call
from rig.record.call import GeneratedTurn
from rig.speech.live_transcript import LiveTranscript
from tests.support.simulation import Simulation, create_scenario, list_finding_kinds
from tests.support.sounds import synthesize_speech

NOTICE = "This call may be recorded."
MENU = "For billing, press two."
GREETING = "How can I help you today?"
STATEMENT = "We have found your order in our records."
REQUEST = "Please tell me your name."
FIRST = {"say": "Where is my order?"}
SECOND = {"say": "I would like to have it delivered to my office instead."}


class Line(Simulation):
    """`opening` and each reply are lists of (pause_ms, text). A third item replaces the live transcript."""

    def __init__(self, turns, opening=(), *replies, **settings):
        settings["severities"] = {"clipped_greeting": "off"}  # the test speech has no fade-in
        self.utterances, pending_replies = [], iter(replies)
        super().__init__(
            turns,
            lambda _, turn: self.schedule_speech(turn.end_ms, next(pending_replies, ())),
            greeting_wait_ms=1000 if opening else 0,
            **settings,
        )
        self.schedule_speech(0, opening)

    def schedule_speech(self, at_ms, sentences):
        for pause_ms, text, *transcript in sentences:
            clip = synthesize_speech(text)
            self.send_burst(at_ms + pause_ms, clip)
            self.utterances.append((at_ms + pause_ms, transcript[0] if transcript else text))
            at_ms += pause_ms + clip.duration_ms

    def next_transcript(self):
        return max(item for item in self.utterances if item[0] < self.session.now_ms - 100)[1]

    def judge_with_transcripts(self):
        call = self.run()
        for turn in call.agent_turns:
            turn.text = " ".join(
                text for at_ms, text in self.utterances if turn.start_ms - 50 <= at_ms < turn.end_ms
            )
        return judge_call(call, self.scenario)


def measure_wait_ms(call, step):
    start_ms = call.caller_turns[step].start_ms
    return start_ms - max(end for turn in call.agent_turns for _, end in turn.spans if end <= start_ms)


@pytest.mark.parametrize("menu", [MENU, LiveTranscript("Open my dose?", is_foreign=True)])
@pytest.mark.parametrize(
    "settings", [{}, {"answers": [{"when": "help you", "say": "Bye.", "hang_up": True}]}]
)
def test_caller_waits_through_notice_and_menu(menu, settings):
    opening = [(200, NOTICE), (5000, MENU, menu), (5000, GREETING)]
    call = Line([] if settings else [FIRST], opening, [(700, GREETING)], **settings).run()
    assert [turn.speaker for turn in call.turns] == ["agent", "caller", "agent"]
    assert (measure_wait_ms(call, 0) < 1700, call.findings) == (True, [])


def test_caller_speaks_if_no_greeting_follows_notice():
    call = Line([FIRST], [(200, NOTICE)], [(700, GREETING)], notice_wait_ms=5000).run()
    assert 5000 <= measure_wait_ms(call, 0) < 5200


def test_repeating_menu_does_not_block_caller():
    call = Line([FIRST], [(200, MENU), (5000, MENU)], [(700, GREETING)]).run()
    assert measure_wait_ms(call, 0) < 1700


class MenuPolicy(CallerPolicy):
    async def choose_response(self, request):
        has_pressed = any(turn.kind == "dtmf" for turn in request.turns)
        return create_final_action() if has_pressed else CallerAction(GeneratedTurn(dtmf="2"))


@pytest.mark.parametrize(
    ("turns", "settings"),
    [
        ([{"dtmf": "2"}], {}),
        ([], {"answers": [{"when": "billing", "say": "Billing.", "hang_up": True}]}),
        ([], {"persona": "Reach billing.", "create_policy": lambda _: MenuPolicy()}),
    ],
    ids=["script", "answers", "persona"],
)
def test_caller_can_answer_menu(turns, settings):
    call = Line(turns, [(200, MENU)], [(700, GREETING)], **settings).run()
    assert measure_wait_ms(call, 0) < 3700


def test_wait_for_delays_turn_until_phrase():
    opening = [(200, GREETING), (9000, MENU)]
    call = Line([{"wait_for": "press 2", "dtmf": "2"}], opening, [(700, GREETING)]).run()
    assert call.caller_turns[0].start_ms > 9000
    assert measure_wait_ms(call, 0) < 1700


def test_missing_wait_for_phrase_fails_call():
    call = Line([{"wait_for": "for billing press 3", **FIRST}], [(200, MENU)]).judge_with_transcripts()
    [finding] = call.findings
    assert (finding.kind, finding.heard, call.verdict, call.caller_turns) == ("wait_for", MENU, "fail", [])


def test_phrase_missed_only_by_live_recognition_is_rig_error():
    line = Line([{"wait_for": "billing", **FIRST}], [(200, MENU)])
    line.next_transcript = lambda: "For building, press two."
    call = line.judge_with_transcripts()
    assert (list_finding_kinds(call), call.verdict) == (["caller_error"], "error")


def test_wait_for_without_transcripts_waits_for_silence():
    opening = [(200, NOTICE, None), (3000, GREETING, None)]
    call = Line([{"wait_for": "help you", **FIRST}], opening, [(700, GREETING)]).run()
    assert ([turn.speaker for turn in call.turns], call.findings) == (["agent", "caller", "agent"], [])


@pytest.mark.parametrize(
    ("sentence", "settings", "expected_ms"),
    [
        ((STATEMENT,), {}, 3500),
        ((STATEMENT,), {"end_of_turn_ms": 800}, 800),
        ((STATEMENT, None), {"filler_wait_ms": 0}, 1500),
        ((GREETING,), {}, 1500),
        ((REQUEST,), {}, 1500),
        ((REQUEST, LiveTranscript(REQUEST, sounds_incomplete=True)), {}, 3500),
    ],
)
def test_end_of_turn_silence_depends_on_last_sentence(sentence, settings, expected_ms):
    call = Line([FIRST, FIRST], (), [(700, *sentence)], [(700, GREETING)], **settings).run()
    assert expected_ms <= measure_wait_ms(call, 1) < expected_ms + 200


def test_pause_of_three_seconds_does_not_end_reply():
    call = Line([FIRST, SECOND], (), [(700, STATEMENT), (3000, GREETING)], [(700, GREETING)]).run()
    assert ([turn.collision_ms for turn in call.turns], call.findings) == ([None] * 4, [])


def test_provoked_idle_prompt_shortens_later_waits():
    replies = [(700, STATEMENT), (3000, "Are you still there?")], [(700, STATEMENT)], [(700, GREETING)]
    assert measure_wait_ms(Line([FIRST] * 3, (), *replies).run(), 2) < 1700


@pytest.mark.parametrize("pause_ms", [1650, 2000, 2600])
def test_resumed_speech_belongs_to_earlier_reply(pause_ms):
    turns = [{**FIRST, "expect": {"says": "help you"}}, SECOND]
    replies = [(700, STATEMENT), (pause_ms, GREETING)], [(4500, "Which office is it?")]
    call = Line(turns, (), *replies, end_of_turn_ms=1500).judge_with_transcripts()
    assert call.caller_turns[1].collision_ms is not None
    assert call.latencies_ms == pytest.approx([700, 4500], abs=2)
    assert (call.stops_ms, call.findings) == ([], [])


@pytest.mark.parametrize(("expect", "verdict"), [([], "warn"), ({"says": "office"}, "error")])
def test_turn_lost_to_collision_is_not_agent_failure(expect, verdict):
    turns = [FIRST, {**FIRST, "expect": expect}]
    call = Line(turns, (), [(700, STATEMENT), (2000, GREETING)], end_of_turn_ms=1500).judge_with_transcripts()
    collision = next(finding for finding in call.findings if finding.kind == "collision")
    assert ("no_reply" in list_finding_kinds(call), call.verdict) == (False, verdict)
    assert "`end_of_turn_ms: 2500`" in collision.message or "`end_of_turn_ms: 3000`" in collision.message


def test_agent_that_starts_late_in_caller_turn_after_question_talked_over():
    call = Line([FIRST, SECOND], (), [(700, GREETING), (2800, STATEMENT)], [(3000, GREETING)]).run()
    assert (list_finding_kinds(call), call.caller_turns[1].collision_ms) == (["talked_over"], None)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, "dead_air"), ({"reply_timeout_ms": 8000}, "no_reply")]
)
def test_slow_reply_is_missing_only_after_explicit_timeout(settings, expected):
    assert list_finding_kinds(Line([FIRST], (), [(11_000, GREETING)], **settings).run()) == [expected]


@pytest.mark.parametrize(("latency_ms", "is_missing"), [(11_000, False), (16_000, True)])
def test_slow_imported_reply_is_not_missing(latency_ms, is_missing):
    line = Line([FIRST], (), [(latency_ms, GREETING)], reply_timeout_ms=20_000)
    call = line.run().model_copy(update={"source": "imported"})
    assert judge_call(call, create_scenario([])).has_finding("no_reply") is is_missing
