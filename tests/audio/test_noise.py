import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.audio import impairments
from rig.audio.clip import Clip, compute_power_per_ms
from rig.audio.impairments import apply_codec, filter_telephone_band, mix_echo
from rig.audio.noise import generate_room_response
from tests.support.sounds import synthesize_speech


def create_rng(seed=0):
    return np.random.default_rng(seed)


def pack_pcm(*samples):
    return np.array(samples, "<i2").tobytes()


def test_echo_mix_saturates_and_preserves_frame_length():
    assert mix_echo(pack_pcm(10, 32000, -32000, 7), pack_pcm(100, 9000, -9000), 0.5) == pack_pcm(
        60, 32767, -32768, 7
    )
    assert mix_echo(pack_pcm(1), pack_pcm(100, 100), 0) == pack_pcm(1)


@pytest.mark.parametrize("rt60_ms", [200, 900])
def test_room_response_has_requested_rt60(rt60_ms):
    tail = generate_room_response(rt60_ms, 16_000, create_rng())[1:]
    remaining_db = 10 * np.log10(np.cumsum(tail[::-1] ** 2)[::-1] / np.sum(tail**2))
    assert (np.argmax(remaining_db < -35) - np.argmax(remaining_db < -5)) * 2 / 16 == pytest.approx(
        rt60_ms, rel=0.1
    )


def test_telephone_filter_attenuates_out_of_band_frequencies():
    click = Clip(np.eye(1, 16_000, 8000, np.float32)[0], 16_000)
    gains = np.abs(np.fft.rfft(filter_telephone_band(click).samples))
    assert gains[[500, 1000, 3200]] == pytest.approx(1, abs=0.02)
    assert gains[[50, 150, 3700, 7000]].max() < 0.01


@pytest.mark.parametrize("codec", ["pcmu", "pcma", "gsm", "opus"])
def test_codec_distorts_speech_without_delay(codec):
    before = synthesize_speech()
    after = apply_codec(before, codec)
    assert len(after.samples) == len(before.samples)
    assert not np.array_equal(after.samples, before.samples)
    lags = [np.dot(np.roll(after.samples, -lag), before.samples) for lag in range(-80, 81)]
    assert abs(np.argmax(lags) - 80) <= 4
    assert compute_power_per_ms(after).mean() == pytest.approx(compute_power_per_ms(before).mean(), rel=0.5)


@pytest.mark.parametrize(("rate", "burst", "mean"), [(0.05, 1, 1), (0.1, 4, 4), (0.8, 2, 4)])
def test_packet_loss_has_requested_rate_and_burst_length(rate, burst, mean):
    lost = impairments.sample_lost_packets(100_000, rate, burst, create_rng())
    assert len(lost) / 100_000 == pytest.approx(rate, rel=0.07)
    assert len(lost) / (1 + np.sum(np.diff(lost) > 1)) == pytest.approx(mean, rel=0.07)


def test_packet_loss_supports_rates_zero_and_one():
    assert impairments.sample_lost_packets(50, 0, 2, create_rng()) == []
    assert impairments.sample_lost_packets(50, 1, 2, create_rng()) == list(range(50))


@pytest.mark.parametrize("max_jitter_ms", [0, 10, 80])
def test_mean_jitter_is_half_of_maximum(max_jitter_ms):
    assert impairments.sample_jitter(20_000, max_jitter_ms, create_rng()).mean() * 20 == pytest.approx(
        max_jitter_ms / 2, rel=0.05
    )


@given(st.lists(st.integers(0, 30), max_size=60))
def test_delayed_packets_stay_in_order(delays):
    ordered = impairments.enforce_packet_order(np.array(delays, np.int64))
    assert (ordered >= delays).all()
    assert (np.diff(ordered) >= -1).all()
