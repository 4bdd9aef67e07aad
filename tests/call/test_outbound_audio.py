"""Noise, echo, jitter and tool waits in a complete call, on a fake clock."""

import io

import numpy as np
import pytest
import soundfile

from rig.record import ToolCall
from rig.speech.turns import annotate_tool_call
from tests.support.simulation import Simulation
from tests.support.sounds import SHORT, synthesize_speech

TURNS = [{"say": "Where is my order?"}, {"say": "Thank you."}]


def reply_after_700_ms(simulation, turn):
    simulation.send_burst(turn.end_ms + 700, synthesize_speech())


def run_with_noise(noise):
    simulation = Simulation(TURNS, reply_after_700_ms, noise=noise)
    return simulation.run(), soundfile.read(io.BytesIO(simulation.flac))[0], simulation


def test_background_noise_fills_silence_without_changing_latency():
    call, channels, _ = run_with_noise({"background": "car", "snr_db": 10})
    start_ms, end_ms = call.agent_turns[0].span
    assert 10 * np.log10(np.mean(channels[start_ms * 8 : end_ms * 8, 0] ** 2)) == pytest.approx(-30, abs=2)
    assert call.latencies_ms == pytest.approx([700, 700], abs=1)


@pytest.mark.parametrize(("noise", "gain"), [({"echo_db": -20, "echo_delay_ms": 100}, 0.1), ({}, 0)])
def test_echo_is_the_agent_audio_delayed_and_attenuated(noise, gain):
    call, channels, _ = run_with_noise(noise)
    start, end = (ms * 8 for ms in call.agent_turns[0].span)
    assert channels[start + 800 : end + 800, 0] == pytest.approx(gain * channels[start:end, 1], abs=0.004)


def test_jitter_delays_frames_without_loss():
    _, _, simulation = run_with_noise({"jitter_ms": 80})
    times_ms, frames = zip(*simulation.frames, strict=True)
    assert list(frames) == simulation.capture.caller_frames[: len(frames)]
    assert {at_ms - 20 * number for number, at_ms in enumerate(times_ms, 1)} == {0, 20, 40, 60, 80}


@pytest.mark.parametrize("has_filler", [True, False])
def test_the_caller_waits_for_a_tool_and_for_its_result(has_filler):
    def agent(call, turn):
        if turn.step == 0:
            if has_filler:
                call.send_burst(turn.end_ms + 500, synthesize_speech(SHORT))
            call.schedule_event(turn.end_ms + 600, 1)
            call.schedule_event(turn.end_ms + 9000, 0)
            call.send_burst(turn.end_ms + 12_000, synthesize_speech())
        else:
            reply_after_700_ms(call, turn)

    call = Simulation(TURNS, agent, end_of_turn_ms=500, reply_timeout_ms=8000).run()
    asked_ms = call.turns[0].end_ms
    assert call.caller_turns[1].start_ms > asked_ms + 12_000 + synthesize_speech().duration_ms
    assert call.verdict == ("pass" if has_filler else "fail")
    annotate_tool_call(
        tool := ToolCall(name="t", start_ms=asked_ms + 600, end_ms=asked_ms + 9000), call.turns, 60_000
    )
    assert tool.dead_air_ms == pytest.approx(
        12_000 - (500 + synthesize_speech(SHORT).duration_ms if has_filler else 600), abs=2
    )


def test_caller_stops_waiting_for_a_tool_that_hangs():
    call = Simulation(TURNS[:1], lambda call, turn: call.schedule_event(turn.end_ms, 1)).run()
    assert (call.verdict, 30_000 < call.ended.at_ms < 33_000) == ("fail", True)
