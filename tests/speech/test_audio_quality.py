"""Detection of audio defects injected into synthesized speech."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import soundfile

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.audio.files import read_mono
from rig.speech.artifacts import find_artifacts
from rig.speech.audio_quality import detect_format_errors, measure_audio_quality
from rig.speech.capture import PlayoutLog
from rig.speech.segmentation import find_speech, find_truncated_ends
from rig.speech.tts import synthesize
from rig.speech.turns import build_agent_turns
from tests.support.sounds import (
    LONG,
    RATE,
    concatenate_clips,
    create_background,
    create_silence,
    synthesize_speech,
)


def synthesize_voice(speed=1):
    clip = synthesize(LONG, "en_US-bryce-medium", speed).resample(RATE)
    return Clip(clip.samples * np.float32(0.1 / clip.samples.std()), RATE)


def decode_as_mulaw(**format_options):
    soundfile.write(file := BytesIO(), synthesize_voice().samples, RATE, **format_options)
    return Clip.from_pcm16(MULAW.decode(file.getvalue()), RATE)


def detect_finding_kinds(clip):
    track = concatenate_clips(create_silence(500), clip, create_silence(500))
    return [finding.kind for finding in detect_format_errors(track, find_speech(track))]


def measure_clips(*clips):
    track = concatenate_clips(create_silence(600), *clips, create_silence(500))
    spans = find_speech(track)
    [turn] = build_agent_turns(spans, [], PlayoutLog(), find_truncated_ends(track, spans, []))
    return measure_audio_quality(track, turn, PlayoutLog())


@pytest.mark.parametrize("factor", [1.5, 2, 3, 1 / 1.5, 1 / 2, 1 / 3])
def test_wrong_sample_rate_is_detected(factor):
    assert detect_finding_kinds(Clip(synthesize_voice().samples, round(RATE * factor)).resample(RATE)) == [
        "wrong_sample_rate"
    ]


@pytest.mark.parametrize("subtype", ["PCM_16", "ALAW"])
def test_wrong_encoding_is_unintelligible(subtype):
    assert detect_finding_kinds(decode_as_mulaw(format="RAW", subtype=subtype)) == ["unintelligible"]


@pytest.mark.parametrize(
    "clip",
    [
        synthesize_voice,
        lambda: synthesize_voice(1.5),
        synthesize_speech,
        lambda: create_background("music", -16, 4000),
        lambda: create_background("typing", -25, 4000),
    ],
)
def test_fast_speech_music_and_typing_are_not_format_errors(clip):
    assert detect_finding_kinds(clip()) == []


@pytest.mark.parametrize("ms", [1300, 1500])
def test_few_vowels_alone_do_not_imply_wrong_rate(ms):
    order = read_mono(Path(__file__).parents[2] / "audio_fixtures" / "caller-order.flac")
    assert detect_finding_kinds(order.resample(RATE).slice_ms(0, ms)) == []


def test_clean_speech_has_expected_level_and_no_defects():
    quality = measure_clips(synthesize_voice(), create_silence(300), synthesize_voice())
    assert quality.loudness_db == pytest.approx(-20, abs=1)
    assert (quality.clipped, quality.holes, quality.clicks_ms, quality.starts_abruptly) == (0, [], [], False)


def test_dropout_header_truncation_and_clipping_are_detected():
    clean = synthesize_voice()
    loudest_ms = int(np.argmax(np.abs(clean.samples))) * 1000 // RATE
    head, tail = clean.slice_ms(0, loudest_ms), clean.slice_ms(loudest_ms, 10**6)
    [(start_ms, end_ms)] = measure_clips(head, create_silence(150), tail).holes
    assert (start_ms, end_ms) == pytest.approx((600 + loudest_ms, 750 + loudest_ms), abs=2)
    soundfile.write(file := BytesIO(), clean.samples, RATE, format="WAV")
    assert measure_clips(Clip.from_pcm16(file.getvalue()[:44], RATE), clean).clicks_ms == [600]
    assert measure_clips(head).drops_ms and not measure_clips(clean).drops_ms
    assert measure_clips(synthesize_speech(), clean).starts_abruptly
    assert measure_clips(Clip((clean.samples * 8).clip(-1, 1), RATE)).clipped > 0.05


@pytest.mark.filterwarnings("error")
def test_single_click_is_not_crackle():
    samples = np.random.default_rng(0).normal(0, 0.01, RATE).astype(np.float32)
    samples[RATE // 2] = 0.5
    assert find_artifacts(Clip(samples, RATE), 0, (0, 1000), 0.01) == []
