"""Replay of recorded callers, on a fake clock."""

import numpy as np
import pytest

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.audio.files import encode_stereo_flac
from rig.call.session import CallSession
from rig.caller.replay import split_text
from rig.judge.verdict import judge_call
from rig.record import Turn
from rig.replay.excerpts import extract_caller_part
from rig.replay.original_call import OriginalCall
from rig.wire.events import Clear, HangUp
from tests.support.simulation import Simulation, list_finding_kinds
from tests.support.sounds import ANSWER, LONG, SHORT, create_silence, overlay_clips, synthesize_speech

QUESTION = "Where is my order?"


def build_turn(speaker, *phrases, kind="speech"):
    """`phrases` are (start in ms, text) pairs."""
    spans = [(at_ms, at_ms + int(synthesize_speech(text).duration_ms)) for at_ms, text in phrases]
    text = " ".join(text for _, text in phrases)
    turn = Turn(speaker=speaker, kind=kind, text=text, start_ms=spans[0][0], end_ms=spans[-1][1], spans=spans)
    return turn, [(at_ms, synthesize_speech(text)) for at_ms, text in phrases]


def build_caller_turn(at_ms, text=QUESTION, **kind):
    return build_turn("caller", (at_ms, text), **kind)


def build_agent_turn(at_ms, text=ANSWER):
    return build_turn("agent", (at_ms, text))


def create_responder(delay_ms, text=SHORT):
    def answer(call, turn):
        if turn.kind == "speech":
            call.schedule_event(turn.start_ms + 200, Clear())
            call.send_burst(turn.end_ms + delay_ms, synthesize_speech(text))

    return answer


def render_tracks(original):
    length_ms = max(turn.end_ms for turn, _ in original) + 500
    return [
        overlay_clips(
            create_silence(length_ms),
            *(overlay for turn, phrases in original if turn.speaker == speaker for overlay in phrases),
        )
        for speaker in ("caller", "agent")
    ]


class ReplaySimulation(Simulation):
    def __init__(self, directory, original, agent=None, timing="retimed", **settings):
        settings = {"end_of_turn_ms": 700, "reply_timeout_ms": 3000, "greeting_wait_ms": 1000, **settings}
        super().__init__([], agent, replay="old.flac", **settings)
        (recording := directory / "old.flac").write_bytes(encode_stereo_flac(*render_tracks(original)))
        self._recorded_caller, self._source_scenario = (
            extract_caller_part([turn for turn, _ in original], timing, recording),
            self.scenario,
        )
        script = self.writer.write_replay(self.scenario, 0, self._recorded_caller)
        self.session, self.scenario = CallSession(self, MULAW, script, self, self.vad_batch), script.scenario

    def run(self):
        call = super().run()
        call.findings = self.capture.findings
        original = OriginalCall(call, self._recorded_caller)
        original.initialize_record(call, self._source_scenario)
        original.align_turns(call, self._source_scenario)
        return judge_call(call, self._source_scenario)


def format_speakers(call):
    return "".join("b" if turn.kind == "backchannel" else turn.speaker[0] for turn in call.turns)


@pytest.mark.parametrize("delay_ms", [300, 2000])
def test_retimed_turn_waits_for_new_agent(tmp_path, delay_ms):
    original = [
        build_caller_turn(0),
        build_agent_turn(1600, SHORT),
        build_caller_turn(2600, "Thank you very much."),
        build_agent_turn(4300, SHORT),
    ]
    call = ReplaySimulation(tmp_path, original, create_responder(delay_ms, ANSWER)).run()
    assert (format_speakers(call), call.source, list_finding_kinds(call), call.stops_ms) == (
        "caca",
        "replay",
        [],
        [],
    )
    assert call.latencies_ms == pytest.approx([delay_ms] * 2, abs=5)
    assert [turn.text for turn in call.caller_turns] == [QUESTION, "Thank you very much."]


def test_barge_in_and_backchannel_keep_original_offsets(tmp_path):
    original = [
        build_caller_turn(0),
        build_agent_turn(1500, LONG),
        build_caller_turn(2300, "Okay.", kind="backchannel"),
        build_caller_turn(4000),
        build_agent_turn(8000),
    ]
    call = ReplaySimulation(
        tmp_path, original, create_responder(900, LONG), expect=[{"barge_in_stop_ms": 300}]
    ).run()
    _, reply, backchannel, barge_in, _ = call.turns
    assert (format_speakers(call), call.verdict) == ("cabca", "pass")
    offsets_ms = [turn.start_ms - reply.start_ms for turn in (backchannel, barge_in)]
    assert offsets_ms == pytest.approx([800, 2500], abs=15)


def test_short_reply_cancels_barge_in_and_backchannel(tmp_path):
    original = [
        build_caller_turn(0),
        build_agent_turn(1500, LONG),
        build_caller_turn(4000, "Okay.", kind="backchannel"),
        build_caller_turn(5500),
        build_agent_turn(9000),
    ]
    call = ReplaySimulation(tmp_path, original, create_responder(300)).run()
    assert (format_speakers(call), list_finding_kinds(call)) == ("caca", [])
    assert call.turns[2].start_ms - call.turns[1].end_ms < 1000
    assert [turn.step for turn in call.turns] == [0, 0, 1, 1]
    assert [(turn.old_turn, turn.interrupt_after_ms) for turn in call.replayed.turns] == [
        (0, None),
        (3, None),
    ]
    assert "turn 2 interrupted the old agent" in call.notes[0]


def test_pause_within_turn_keeps_duration(tmp_path):
    original = [build_turn("caller", (0, QUESTION), (1900, "It was a pizza.")), build_agent_turn(4000, SHORT)]
    call = ReplaySimulation(tmp_path, original, create_responder(2000 + 2000), reply_timeout_ms=8000).run()
    assert format_speakers(call) == "ca"
    assert np.array_equal(np.subtract(call.turns[0].spans, call.turns[0].start_ms), original[0][0].spans)


def test_agent_speech_in_pause_splits_turn_and_is_reported(tmp_path):
    rest_ms = int(synthesize_speech(QUESTION).duration_ms) + 800
    original = [
        build_turn("caller", (0, QUESTION), (rest_ms, "It was a pizza.")),
        build_agent_turn(4000, SHORT),
    ]
    call = ReplaySimulation(tmp_path, original, create_responder(300, ANSWER)).run()
    assert (format_speakers(call), list_finding_kinds(call), call.stops_ms) == ("caca", ["talked_over"], [])
    assert [turn.text for turn in call.caller_turns] == [QUESTION, "It was a pizza."]
    assert "800 ms" in call.findings[0].message


def test_reply_is_expected_only_where_original_had_one(tmp_path):
    original = [build_caller_turn(0), build_caller_turn(4000), build_agent_turn(6000, SHORT)]
    call = ReplaySimulation(tmp_path, original).run()
    assert [(finding.kind, finding.step) for finding in call.findings if finding.severity == "fail"] == [
        ("no_reply", 1)
    ]


def test_redacted_turn_expects_no_reply(tmp_path):
    call = ReplaySimulation(
        tmp_path, [build_caller_turn(0, "It is [card number]."), build_agent_turn(3000, SHORT)]
    ).run()
    assert "no_reply" not in list_finding_kinds(call)
    assert "redacted" in call.notes[0]


@pytest.mark.parametrize(("last", "expected"), [([], []), ([build_agent_turn(8000, SHORT)], ["ended_early"])])
def test_hang_up_is_early_only_before_originally_answered_turn(tmp_path, last, expected):
    replay = ReplaySimulation(
        tmp_path,
        [build_caller_turn(0), build_agent_turn(2000, SHORT), build_caller_turn(4000), *last],
        create_responder(300),
    )
    replay.schedule_event(3600, HangUp())
    assert list_finding_kinds(replay.run()) == expected


def test_greeting_may_differ_from_original(tmp_path):
    ungreeted = ReplaySimulation(
        tmp_path,
        [build_agent_turn(0), build_caller_turn(900), build_agent_turn(6000, SHORT)],
        create_responder(300),
    ).run()
    assert (format_speakers(ungreeted), list_finding_kinds(ungreeted)) == ("ca", [])
    assert ungreeted.turns[0].start_ms < 1500
    greeted = ReplaySimulation(
        tmp_path, [build_caller_turn(0), build_agent_turn(2000, SHORT)], create_responder(300)
    )
    greeted.send_burst(500, synthesize_speech())
    call = greeted.run()
    assert (format_speakers(call), call.stops_ms) == ("aca", [])


@pytest.mark.parametrize("noise", [{}, {"background": "street", "reverb_ms": 400, "pause_ms": 900}])
def test_original_timing_preserves_turn_start_times(tmp_path, noise):
    original = [
        build_caller_turn(700),
        build_agent_turn(2200, SHORT),
        build_caller_turn(3300),
        build_agent_turn(5000, SHORT),
    ]
    call = ReplaySimulation(tmp_path, original, create_responder(300, ANSWER), "original", noise=noise).run()
    assert [turn.start_ms for turn in call.caller_turns] == pytest.approx([700, 3300], abs=20)
    assert call.caller_turns[1].start_ms - call.caller_turns[0].start_ms == 2600
    assert (format_speakers(call), call.stops_ms) == ("caca", [pytest.approx(200, abs=60)])
    assert call.replayed.turns[1].interrupt_after_ms


def test_original_timing_expects_reply_only_where_there_was_time(tmp_path):
    def answer_last(call, turn):
        if turn.step == 1:
            create_responder(300)(call, turn)

    original = [build_caller_turn(0), build_agent_turn(1500, SHORT), build_caller_turn(2600)]
    assert list_finding_kinds(ReplaySimulation(tmp_path, original, answer_last, "original").run()) == []
    assert "no_reply" in list_finding_kinds(ReplaySimulation(tmp_path, original, None, "original").run())


@pytest.mark.parametrize("timing", ["retimed", "original"])
def test_original_agent_echo_is_removed(tmp_path, timing):
    original = [
        build_agent_turn(0, LONG),
        build_caller_turn(2000, "Hang on."),
        build_agent_turn(7000),
        build_caller_turn(13_000),
    ]
    caller_track, agent_track = render_tracks(original)
    echo = 0.2 * np.roll(agent_track.samples, 8 * 120)
    (path := tmp_path / "old.flac").write_bytes(
        encode_stereo_flac(Clip(caller_track.samples + echo, 8000), agent_track)
    )
    excerpt = extract_caller_part([turn for turn, _ in original], timing, path).excerpts[0]
    from_ms = 2000 - excerpt.spans[0].start_ms
    clean, leaked = (
        track.slice_ms(from_ms, from_ms + excerpt.clip.duration_ms)
        for track in (caller_track, Clip(echo, 8000))
    )
    assert Clip(excerpt.clip.samples - clean.samples, 8000).power < leaked.power / 100


@pytest.mark.parametrize(
    ("text", "share", "parts"),
    [
        ("Well, I wanted a pizza", 0.33, ("Well,", "I wanted a pizza")),
        ("one two three four", 0.45, ("one two", "three four")),
        ("Hello", 0.5, ("Hello", "…")),
        (None, 0.5, (None, None)),
    ],
)
def test_split_turn_divides_text_by_fraction(text, share, parts):
    assert split_text(text, share) == parts
