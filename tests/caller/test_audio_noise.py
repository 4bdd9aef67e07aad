import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from rig.audio.clip import Clip, Span, compute_power_per_ms, measure_level
from rig.caller import audio_noise
from rig.caller.audio_noise import has_audio_noise, impair_gap, impair_turn
from rig.errors import BadInput
from rig.stats import create_rng
from rig.suite.noise import BACKGROUNDS, SOUNDS, Noise
from tests.support.sounds import FIXTURES, SHORT, create_silence, synthesize_speech

CONDITIONS = {
    "background": "street",
    "gain_db": -6,
    "clip_db": -15,
    "reverb_ms": 300,
    "telephone_band": True,
    "codec": "gsm",
    "packet_loss": 0.1,
    "jitter_ms": 60,
    "stall_rate": 1,
    "sound": "cough",
    "pause_ms": 500,
}


def impair_speech(clean=None, seed=0, **settings):
    clean = clean or synthesize_speech()
    return impair_turn(clean, [Span(0, int(clean.duration_ms))], Noise(**settings), partial(create_rng, seed))


def create_gap(rate=8000, **settings):
    return impair_gap(rate, Noise(**settings), partial(create_rng, 0))


def measure_dbfs(samples):
    return 10 * np.log10(np.mean(samples**2))


def get_audio_and_delays(impaired):
    return impaired.clip.to_pcm16(), impaired.delays_ms


def test_default_noise_leaves_audio_unchanged():
    clean, impaired = synthesize_speech(), impair_speech()
    assert impaired.clip.to_pcm16().rstrip(b"\0") == clean.to_pcm16().rstrip(b"\0")
    assert (impaired.lost, impaired.delays_ms, impaired.events) == ([], [], [])
    assert not create_gap().clip.samples.any()
    assert not has_audio_noise(Noise(text=1, echo_db=-20, snr_db=0))


@pytest.mark.parametrize("name", CONDITIONS)
def test_each_impairment_changes_audio_or_delays(name):
    assert has_audio_noise(Noise(**{name: CONDITIONS[name]}))
    assert get_audio_and_delays(impair_speech(**{name: CONDITIONS[name]})) != get_audio_and_delays(
        impair_speech()
    )


@pytest.mark.parametrize("name", BACKGROUNDS)
@pytest.mark.parametrize(("rate", "band"), [(8000, True), (16_000, False), (48_000, True)])
def test_background_has_requested_snr_in_turns_and_gaps(name, rate, band):
    settings = {"background": name, "telephone_band": band}
    quiet_clip = Clip(synthesize_speech(SHORT, rate).samples / 8, rate)
    mix, voice = (impair_speech(quiet_clip, snr_db=db, **settings).clip for db in (10, 80))
    assert 10 * np.log10(measure_level(compute_power_per_ms(voice))) == pytest.approx(-20, abs=0.2)
    assert measure_dbfs(mix.samples - voice.samples) == pytest.approx(-30, abs=0.2)
    assert measure_dbfs(create_gap(rate, snr_db=10, **settings).clip.samples) == pytest.approx(-30, abs=0.3)


@pytest.mark.parametrize("rate", [8000, 48_000])
def test_gap_loops_without_click_or_delayed_frame(rate):
    looping = create_gap(rate, background="car", codec="pcmu", stall_rate=1, stall_ms=5000)
    samples = looping.clip.samples
    assert abs(samples[0] - samples[-1]) <= np.percentile(np.abs(np.diff(samples)), 99.9)
    assert max(looping.delays_ms) > 0
    assert looping.delays_ms[-1] == 0


def test_gain_is_applied_before_clipping():
    assert measure_dbfs(impair_speech(gain_db=-6).clip.samples) == pytest.approx(
        measure_dbfs(impair_speech().clip.samples) - 6, abs=0.01
    )
    assert np.abs(impair_speech(gain_db=20, clip_db=-20).clip.samples).max() == pytest.approx(0.1)


def test_reverb_adds_tail_and_preserves_spans():
    dry, wet = impair_speech(), impair_speech(reverb_ms=500)
    assert wet.spans == dry.spans
    assert measure_dbfs(wet.clip.slice_ms(dry.clip.duration_ms, dry.clip.duration_ms + 100).samples) > -50


def test_pause_is_inserted_only_between_words():
    paused, clean = impair_speech(pause_ms=700), synthesize_speech()
    [(_, start, end)] = paused.events
    assert paused.spans == [Span(0, start), Span(start + 700, int(clean.duration_ms) + 700)]
    assert not paused.clip.slice_ms(start, end).samples.any()
    assert measure_dbfs(clean.slice_ms(start - 20, start + 20).samples) < -26
    assert impair_speech(clean.slice_ms(0, 400), pause_ms=700).events == []


@pytest.mark.parametrize("name", SOUNDS)
def test_sound_effect_starts_at_offset_outside_speech_spans(name):
    plain, late = impair_speech(), impair_speech(sound=name, sound_at_ms=300)
    [(event, start, end)] = late.events
    assert (event, start, late.spans) == (name, plain.spans[0].end_ms + 300, plain.spans)
    assert not late.clip.slice_ms(start - 290, start).samples.any()
    assert measure_dbfs(late.clip.slice_ms(start, end).samples) > -30
    assert impair_speech(sound=name, sound_at_ms=-500).events[0][1] == start - 800


def test_silent_turn_has_background_throughout():
    noise = Noise(**CONDITIONS | {"packet_loss": 0, "sound": None})
    impaired = impair_turn(create_silence(0), [Span(0, 3000)], noise, partial(create_rng, 0))
    assert (impaired.clip.duration_ms, impaired.spans) == (3000, [Span(0, 3000)])
    assert measure_dbfs(impaired.clip.slice_ms(2500, 3000).samples) > -50
    assert not len(impair_turn(create_silence(0), [Span(0, 0)], noise, partial(create_rng, 0)).clip.samples)


def test_noise_file_is_looped_unless_silent_or_missing(tmp_path):
    path = tmp_path / "hum.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.01, 0.01, (9000, 2)), 44_100)
    assert measure_dbfs(create_gap(background=str(path)).clip.slice_ms(7000, 8000).samples) == pytest.approx(
        -35, abs=0.5
    )
    assert impair_speech(sound=str(path)).events[0][0] == "hum.wav"
    soundfile.write(path, np.zeros(8000), 8000)
    with pytest.raises(BadInput, match="is silent"):
        create_gap(background=str(path))
    with pytest.raises(BadInput, match="cannot read"):
        impair_speech(sound=str(tmp_path / "none.wav"))


@given(
    st.sets(st.sampled_from(list(CONDITIONS))), st.sampled_from([8000, 22_050, 48_000]), st.integers(0, 99)
)
def test_any_impairment_combination_yields_valid_frames(names, rate, seed):
    impaired = impair_speech(
        synthesize_speech(SHORT, rate), seed, **{name: CONDITIONS[name] for name in names}
    )
    frames = impaired.clip.samples.reshape(-1, rate // 50)
    assert (impaired.clip.rate, frames.dtype) == (rate, np.float32)
    assert np.abs(frames).max() <= 1
    assert not frames[impaired.lost].any()
    assert len(impaired.delays_ms) in (0, len(frames))
    assert all(ms % 20 == 0 for ms in impaired.delays_ms)
    assert (np.diff(impaired.delays_ms) >= -20).all()
    assert impaired.spans[-1].end_ms <= impaired.clip.duration_ms


def test_impairments_use_independent_random_streams():
    together = impair_speech(**CONDITIONS)
    lost = impair_speech(packet_loss=0.1).lost
    assert together.lost[: len(lost)] == lost
    delays_ms = impair_speech(jitter_ms=60, stall_rate=1).delays_ms
    assert together.delays_ms[: len(delays_ms)] == delays_ms
    assert impair_speech(pause_ms=500).events[0] in together.events
    background, with_loss = (
        impair_speech(create_silence(2000), background="street", packet_loss=rate) for rate in (0, 0.1)
    )
    assert np.all((with_loss.clip.samples == background.clip.samples) | (with_loss.clip.samples == 0))


def test_seed_determines_audio_across_processes():
    code = "import sys; from tests.caller.test_audio_noise import CONDITIONS, impair_speech; "
    code += "sys.stdout.buffer.write(impair_speech(**CONDITIONS).clip.to_pcm16())"
    env = os.environ | {"PYTHONHASHSEED": "5"}
    other = subprocess.check_output([sys.executable, "-c", code], cwd=FIXTURES.parent, env=env)
    assert (
        other
        == impair_speech(**CONDITIONS).clip.to_pcm16()
        != impair_speech(seed=1, **CONDITIONS).clip.to_pcm16()
    )


def test_regenerated_background_equals_cached_one(tmp_path, monkeypatch):
    cached_loop = audio_noise.load_builtin_loop("cafe")
    monkeypatch.setattr(
        audio_noise, "get_or_create_entry", lambda _, create: create(tmp_path / "a.npy") or tmp_path / "a.npy"
    )
    assert np.array_equal(audio_noise.load_builtin_loop("cafe").samples, cached_loop.samples)
