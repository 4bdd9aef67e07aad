"""Turn taking and the resulting metrics, on a fake clock."""

import io
import random

import numpy as np
import pytest
import soundfile

from rig.audio.clip import Clip
from rig.wire.events import Clear, Fault, HangUp, Mark
from tests.support.simulation import Simulation, list_finding_kinds
from tests.support.sounds import (
    ANSWER,
    LONG,
    SHORT,
    concatenate_clips,
    create_background,
    create_silence,
    overlay_clips,
    synthesize_speech,
)

TWO_TURNS = [{"say": "Where is my order?"}, {"say": "Thank you."}]
INTERRUPTION = [TWO_TURNS[0], {"say": "Wait, stop there.", "interrupt_after_ms": 800}]


def create_responder(clip=None, after_ms=700):
    return lambda call, turn: call.send_burst(turn.end_ms + after_ms, clip or synthesize_speech())


def measure_gap_before_second_turn(call):
    return call.caller_turns[1].start_ms - call.agent_turns[0].end_ms


def test_latency_is_measured_between_audible_samples():
    call = Simulation(
        TWO_TURNS, create_responder(concatenate_clips(create_silence(200), synthesize_speech()), after_ms=503)
    ).run()
    assert call.latencies_ms == pytest.approx([703, 703], abs=1)
    assert (call.verdict, call.ended.by, call.ended.reason) == ("pass", "caller", "script_done")
    assert 1500 <= measure_gap_before_second_turn(call) < 1700


def test_recording_aligns_with_turn_spans():
    simulation = Simulation(TWO_TURNS[:1], create_responder())
    call = simulation.run()
    channels, rate = soundfile.read(io.BytesIO(simulation.flac))
    for channel, turn in zip(channels.T, call.turns, strict=True):
        assert np.flatnonzero(channel)[[0, -1]] * 1000 / rate == pytest.approx(turn.span, abs=1.5)


def test_small_jitter_changes_neither_audio_nor_latency():
    lateness = random.Random(1)

    def agent(call, turn):
        call.send_paced(
            turn.end_ms + 700, synthesize_speech(), lambda frame: lateness.uniform(0, 6) if frame else 0
        )

    simulation = Simulation(TWO_TURNS[:1], agent)
    assert simulation.run().latencies_ms == pytest.approx([700], abs=1)
    assert synthesize_speech().to_pcm16() in simulation.capture.agent_pcm


def test_pause_between_sentences_does_not_end_reply():
    call = Simulation(
        TWO_TURNS,
        create_responder(concatenate_clips(synthesize_speech(), create_silence(1200), synthesize_speech())),
    ).run()
    assert [turn.speaker for turn in call.turns] == ["caller", "agent"] * 2
    assert call.stops_ms == []


@pytest.mark.parametrize(
    ("words", "gap_ms"), [((), 3500), (("One moment.", ANSWER), 7000)], ids=["unheard", "heard"]
)
def test_caller_waits_for_answer_after_filler(words, gap_ms):
    reply = concatenate_clips(synthesize_speech(SHORT), create_silence(gap_ms), synthesize_speech())
    call = Simulation(TWO_TURNS, create_responder(reply), transcripts=words).run()
    assert call.agent_turns[0].end_ms - call.agent_turns[0].start_ms == pytest.approx(
        reply.duration_ms, abs=2
    )
    assert measure_gap_before_second_turn(call) > 0


def test_short_question_is_not_treated_as_filler():
    call = Simulation(
        TWO_TURNS, create_responder(synthesize_speech("Which drink?")), transcripts=["Which drink?"]
    ).run()
    assert measure_gap_before_second_turn(call) < 1700


def test_configured_end_of_turn_ms_is_used():
    call = Simulation(TWO_TURNS, create_responder(synthesize_speech(SHORT)), end_of_turn_ms=400).run()
    assert 400 <= measure_gap_before_second_turn(call) < 600


@pytest.mark.parametrize(("name", "dbfs"), [("hiss", -50), ("office", -40), ("typing", -40), ("music", -38)])
def test_turn_taking_works_over_background_noise(name, dbfs):
    simulation = Simulation(TWO_TURNS, greeting_wait_ms=2000)
    simulation.send_paced(
        0,
        overlay_clips(
            create_background(name, dbfs, 25_000), (6000, synthesize_speech()), (14_000, synthesize_speech())
        ),
    )
    call = simulation.run()
    assert [turn.start_ms for turn in call.agent_turns] == pytest.approx([6000, 14_000], abs=30)
    assert 2000 <= call.turns[0].start_ms < 2400
    assert 1300 <= measure_gap_before_second_turn(call) < 2200
    assert call.verdict == "pass"


@pytest.mark.parametrize("name", ["typing", "music"])
def test_typing_or_music_does_not_start_reply(name):
    call = Simulation(
        TWO_TURNS,
        create_responder(
            concatenate_clips(create_background(name, -26, 3000), create_silence(2000), synthesize_speech()),
            200,
        ),
    ).run()
    assert call.latencies_ms == pytest.approx([5200, 5200], abs=2)


def test_stop_time_spans_barge_in_to_last_played_sample():
    def agent(call, turn):
        if turn.step == 1:
            call.schedule_event(turn.start_ms + 350, Clear())
        call.send_burst(turn.end_ms + 700, synthesize_speech(LONG))

    call = Simulation(INTERRUPTION, agent, expect={"barge_in_stop_ms": 400}).run()
    first, second = call.agent_turns
    assert call.caller_turns[1].start_ms - first.start_ms == pytest.approx(800, abs=20)
    assert (first.stop_ms, second.latency_ms) == pytest.approx((350, 700), abs=2)
    assert (second.stop_ms, call.verdict) == (None, "pass")


def test_ignored_barge_in_is_timed_to_end_of_reply():
    reply = concatenate_clips(synthesize_speech(), create_silence(900), synthesize_speech())
    call = Simulation(
        INTERRUPTION,
        lambda call, turn: turn.step or create_responder(reply)(call, turn),
        expect={"barge_in_stop_ms": 400},
    ).run()
    assert call.stops_ms == pytest.approx([reply.duration_ms - 800], abs=20)
    assert list_finding_kinds(call) == ["talked_over", "barge_in_stop_ms"]


def test_silence_after_yielding_is_no_reply():
    def agent(call, turn):
        call.schedule_event(turn.start_ms + 300, Clear()) if turn.step else call.send_burst(
            turn.end_ms + 700, synthesize_speech(LONG)
        )

    assert list_finding_kinds(Simulation(INTERRUPTION, agent).run()) == ["no_reply"]


def test_barge_in_after_reply_ends_is_not_checked():
    turns = [TWO_TURNS[0], {"say": "Wait.", "interrupt_after_ms": 2000}]
    expect = {"barge_in_stop_ms": 400, "latency_max_ms": 900}
    call = Simulation(turns, create_responder(synthesize_speech(SHORT)), expect=expect).run()
    assert (list_finding_kinds(call), call.verdict) == (["not_checked"], "warn")


def test_backchannel_neither_splits_nor_expects_reply():
    turns = [TWO_TURNS[0], {"say": "Uh-huh.", "backchannel_after_ms": 600}]
    call = Simulation(
        turns, lambda call, turn: turn.step or create_responder(synthesize_speech(LONG))(call, turn)
    ).run()
    (reply,) = call.agent_turns
    assert call.caller_turns[1].start_ms - reply.start_ms == pytest.approx(600, abs=20)
    assert reply.end_ms - reply.start_ms == pytest.approx(synthesize_speech(LONG).duration_ms, abs=2)
    assert (reply.stop_ms, call.verdict) == (None, "pass")


def test_dtmf_silence_and_optional_turns_expect_no_reply():
    turns = [TWO_TURNS[0], {"dtmf": "01#"}, {"silence_ms": 3000}, {"say": "Bye.", "reply": "optional"}]
    simulation = Simulation(turns, lambda call, turn: turn.step or create_responder()(call, turn))
    call = simulation.run()
    pressed_ms = call.caller_turns[1].start_ms
    assert simulation.sent == [(pressed_ms, "0"), (pressed_ms + 200, "1"), (pressed_ms + 400, "#")]
    assert call.caller_turns[3].start_ms - call.caller_turns[2].start_ms == 3000
    assert call.verdict == "pass"


def test_wait_ms_delays_turn():
    call = Simulation([TWO_TURNS[0], {"say": "Thanks.", "wait_ms": 2000}], create_responder()).run()
    assert 3500 <= measure_gap_before_second_turn(call) < 3700


@pytest.mark.parametrize(("after_ms", "found"), [(4900, []), (7900, ["dead_air"]), (15_600, ["no_reply"])])
def test_reply_must_start_within_timeout(after_ms, found):
    assert list_finding_kinds(Simulation(TWO_TURNS[:1], create_responder(after_ms=after_ms)).run()) == found


def test_caller_hangs_up_after_two_unanswered_turns():
    call = Simulation(TWO_TURNS * 5).run()
    assert (list_finding_kinds(call), call.ended.reason) == (["no_reply", "no_reply"], "agent_silent")


def test_greeting_is_first_turn_with_no_step():
    simulation = Simulation(TWO_TURNS[:1], create_responder(), greeting_wait_ms=4000)
    simulation.send_burst(900, synthesize_speech())
    call = simulation.run(greeting_required=True)
    assert [(turn.speaker, turn.step) for turn in call.turns] == [
        ("agent", None),
        ("caller", 0),
        ("agent", 0),
    ]
    assert (call.turns[0].latency_ms, call.verdict) == (None, "pass")


@pytest.mark.parametrize(("required", "found"), [(False, []), (True, ["no_reply"])])
def test_missing_greeting_is_reported_only_if_required(required, found):
    assert (
        list_finding_kinds(
            Simulation(TWO_TURNS[:1], create_responder(), greeting_wait_ms=8000).run(
                greeting_required=required
            )
        )
        == found
    )


def test_caller_hangs_up_after_max_reply_ms():
    call = Simulation(
        TWO_TURNS, create_responder(concatenate_clips(*[synthesize_speech()] * 10)), max_reply_ms=5000
    ).run()
    assert (list_finding_kinds(call), call.verdict) == (["endless_reply"], "fail")
    assert call.ended.at_ms < 8000


@pytest.mark.parametrize(
    ("turns", "expect", "found"),
    [
        (2, {}, ["ended_early"]),
        (2, {"hangs_up": True}, []),
        (1, {}, []),
        (1, {"hangs_up": False}, ["hangs_up"]),
    ],
)
def test_hang_up_is_early_only_with_turns_remaining(turns, expect, found):
    def agent(call, turn):
        call.send_burst(turn.end_ms + 700, synthesize_speech())
        call.schedule_event(turn.end_ms + 800 + synthesize_speech().duration_ms, HangUp())

    assert (
        list_finding_kinds(
            Simulation(TWO_TURNS[:turns], agent, expect={"latency_max_ms": 900, **expect}).run()
        )
        == found
    )


@pytest.mark.parametrize(
    ("tail", "found"), [(synthesize_speech, ["cut_off"]), (lambda: create_silence(2000), [])]
)
def test_hang_up_with_queued_speech_is_cut_off(tail, found):
    def agent(call, turn):
        call.send_burst(turn.end_ms + 700, concatenate_clips(synthesize_speech(), tail()))
        call.schedule_event(turn.end_ms + 800 + synthesize_speech().duration_ms, HangUp())

    assert list_finding_kinds(Simulation(TWO_TURNS[:1], agent).run()) == found


def test_marks_are_echoed_as_playout_reaches_them():
    simulation = Simulation([{"silence_ms": 3000}])
    simulation.schedule_event(100, Mark("at once"))
    simulation.send_burst(200, create_silence(1000))
    simulation.schedule_event(201, Mark("played"))
    simulation.send_burst(202, create_silence(5000))
    simulation.schedule_event(203, Mark("cleared"))
    simulation.schedule_event(2010, Clear())
    simulation.run()
    assert simulation.sent == [(80, "at once"), (1200, "played"), (2000, "cleared")]


@pytest.mark.parametrize(("count", "verdict"), [(3, "warn"), (500, "fail")])
def test_malformed_message_count_determines_severity(count, verdict):
    simulation = Simulation(TWO_TURNS[:1], create_responder())
    for number in range(count):
        simulation.schedule_event(500, Fault(f"garbage {number}", unusable=True))
    call = simulation.run()
    assert (set(list_finding_kinds(call)), call.verdict) == ({"protocol_error"}, verdict)
    assert len(call.findings) <= 6


@pytest.mark.parametrize(("fades", "outcome"), [(True, "not_checked"), (False, "pass")])
def test_natural_pause_after_barge_in_is_not_a_stop(fades, outcome):
    first = synthesize_speech(LONG).slice_ms(
        0, 1300 + int(np.abs(synthesize_speech(LONG).slice_ms(1300, 1600).samples).argmax()) / 8 + 15
    )
    if fades:
        first = Clip(
            first.samples * np.minimum(1, np.geomspace(1e16, 0.01, len(first.samples)), dtype="f"), 8000
        )
    turns = [TWO_TURNS[0], {"say": "Stop.", "interrupt_after_ms": 800}]

    def agent(call, turn):
        if not turn.step:
            call.send_paced(
                turn.end_ms + 700, concatenate_clips(first, create_silence(700), synthesize_speech())
            )

    call = Simulation(turns, agent, expect={"barge_in_stop_ms": 1000}).run()
    assert (call.expectations[0].outcome, len(call.latencies_ms)) == (outcome, 1 if fades else 2)


def test_stopping_for_backchannel_is_false_stop():
    def agent(call, turn):
        call.schedule_event(turn.start_ms + 300, Clear()) if turn.step else create_responder(
            synthesize_speech(LONG)
        )(call, turn)

    call = Simulation([TWO_TURNS[0], {"say": "Uh-huh.", "backchannel_after_ms": 600}], agent).run()
    assert (list_finding_kinds(call), call.verdict) == (["false_stop"], "warn")


@pytest.mark.parametrize(("is_sent_ahead", "found"), [(True, []), (False, ["underrun"])])
def test_dropout_is_underrun_unless_silence_was_queued(is_sent_ahead, found):
    def agent(call, turn):
        at_ms = turn.end_ms + 700
        call.send_burst(at_ms, concatenate_clips(synthesize_speech(), create_silence(400 * is_sent_ahead)))
        call.send_burst(
            at_ms + (1 if is_sent_ahead else synthesize_speech().duration_ms + 400), synthesize_speech()
        )

    assert list_finding_kinds(Simulation(TWO_TURNS[:1], agent).run()) == found


@pytest.mark.parametrize("answers_after_ms", [0, 20, 60, 150, 300])
def test_gap_before_fast_dtmf_reply_is_not_underrun(answers_after_ms):
    def agent(call, turn):
        call.send_burst(
            turn.start_ms + answers_after_ms if turn.step else turn.end_ms + 700, synthesize_speech()
        )

    call = Simulation([TWO_TURNS[0], {"dtmf": "7", "end_of_turn_ms": 300}], agent, end_of_turn_ms=300).run()
    assert "underrun" not in list_finding_kinds(call)
