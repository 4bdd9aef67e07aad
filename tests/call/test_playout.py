import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rig.call.playout import Playout

GATE = 1e-5


def create_pcm(duration_ms, value=5000):
    return np.full(duration_ms * 8, value, "<i2").tobytes()


def get_played_samples(playout, until_ms=10_000):
    return np.frombuffer(playout.get_recording(until_ms), "<i2")


def test_burst_audio_plays_out_in_real_time():
    playout = Playout(8000)
    playout.enqueue_audio(create_pcm(1000), 100, gate=GATE)
    playout.enqueue_audio(create_pcm(500, 7000), 101, gate=GATE)
    assert np.flatnonzero(get_played_samples(playout))[0] == 100 * 8
    assert np.flatnonzero(get_played_samples(playout) == 7000)[0] == 1100 * 8


def test_a_mark_is_reached_when_the_audio_before_it_has_played():
    playout = Playout(8000)
    playout.enqueue_audio(create_pcm(1000), 0, gate=GATE)
    playout.enqueue_mark("first")
    assert playout.pop_reached_marks(999) == []
    assert playout.pop_reached_marks(1000) == ["first"]


def test_cleared_audio_is_not_recorded():
    playout = Playout(8000)
    playout.enqueue_audio(create_pcm(1000), 0, gate=GATE)
    playout.enqueue_mark("waiting")
    assert playout.clear(300) == ["waiting"]
    playout.enqueue_audio(create_pcm(100, 7000), 310, gate=GATE)
    assert get_played_samples(playout).tolist() == [5000] * 2400 + [0] * 80 + [7000] * 800


@given(st.integers())
def test_jitter_causes_no_dropout_or_delay(seed):
    rng, playout = random.Random(seed), Playout(8000)
    for frame in range(50):
        playout.enqueue_audio(create_pcm(20), 20 * frame + (rng.uniform(0, 15) if frame else 0), gate=GATE)
    assert get_played_samples(playout).tolist() == [5000] * 8000


def test_underrun_is_recorded_as_silence():
    playout = Playout(8000)
    playout.enqueue_audio(create_pcm(20), 0, gate=GATE)
    playout.enqueue_audio(create_pcm(20), 120, gate=GATE)
    assert np.count_nonzero(get_played_samples(playout) == 0) == 100 * 8


def test_onset_never_plays_before_its_arrival():
    playout = Playout(8000)
    for frame in range(25):  # a clock that runs 5% slow
        playout.enqueue_audio(create_pcm(20, 0), 21 * frame, gate=GATE)
    playout.enqueue_audio(create_pcm(20), 21 * 25, gate=GATE)
    assert np.flatnonzero(get_played_samples(playout))[0] == 21 * 25 * 8


def test_the_rigs_own_stall_does_not_delay_the_rest_of_the_call():
    playout = Playout(8000)
    for frame in range(20):
        stalled = 5 <= frame < 10
        playout.enqueue_audio(
            create_pcm(20, 0), 200 if stalled else 20 * frame, gate=GATE, lag_ms=100 * stalled
        )
    assert playout.end_ms == 400
