import numpy as np
import pytest

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.speech.segmentation import estimate_background_power, find_audible_spans, find_speech
from tests.support.sounds import (
    ANSWER,
    RATE,
    concatenate_clips,
    create_background,
    create_silence,
    overlay_clips,
    synthesize_speech,
)


def find_boundaries(clip, clears_ms=()):
    spans = find_speech(MULAW.decode_frames(MULAW.encode_frames(clip)), clears_ms)
    return spans[0].start_ms, spans[-1].end_ms


@pytest.mark.parametrize(
    ("line", "within_ms"),
    [
        (create_silence(9000), 1),
        (create_background("hiss", -50, 9000), 1),
        (create_background("office", -40, 9000), 30),
        (create_background("music", -40, 9000), 30),
    ],
    ids=["silence", "hiss", "office", "music"],
)
def test_speech_boundaries_are_within_tolerance(line, within_ms):
    expected = (2503, 2503 + synthesize_speech().duration_ms)
    assert find_boundaries(overlay_clips(line, (2503, synthesize_speech()))) == pytest.approx(
        expected, abs=within_ms
    )


@pytest.mark.parametrize("name", ["hiss", "office", "typing", "music"])
@pytest.mark.parametrize("dbfs", [-50, -40, -26])
def test_background_alone_has_no_speech(name, dbfs):
    assert find_speech(create_background(name, dbfs, 8000)) == []


@pytest.mark.parametrize("word", ["No.", "Yes.", "Two."])
@pytest.mark.parametrize("gain", [1, 0.1])
def test_single_quiet_word_is_detected(word, gain):
    clip = Clip(synthesize_speech(word).samples * np.float32(gain), RATE)
    assert find_boundaries(overlay_clips(create_silence(3000), (1000, clip)))[0] == pytest.approx(1000, abs=1)


@pytest.mark.parametrize(("under_db", "onset_ms"), [(22, 900), (38, 1000)])
def test_soft_onset_counts_only_within_30_db_of_speech(under_db, onset_ms):
    breath = create_background("hiss", -20 - under_db, 100)
    assert find_boundaries(
        concatenate_clips(create_silence(900), breath, synthesize_speech(), create_silence(500))
    )[0] == pytest.approx(onset_ms, abs=2)


def test_hiss_within_reply_is_not_its_onset():
    reply = overlay_clips(create_background("hiss", -48, 4500), (200, synthesize_speech()))
    assert find_boundaries(concatenate_clips(create_silence(1000), reply, create_silence(1000)))[
        0
    ] == pytest.approx(1200, abs=1)


@pytest.mark.parametrize("name", ["typing", "music"])
def test_typing_or_music_before_speech_is_excluded(name):
    track = concatenate_clips(
        create_silence(500), create_background(name, -26, 3000), synthesize_speech(), create_silence(2000)
    )
    assert find_boundaries(track)[0] == pytest.approx(3500, abs=100)


def test_syllable_truncated_by_clear_ends_speech():
    track = overlay_clips(
        create_background("office", -40, 9000),
        (1000, synthesize_speech()),
        (1300 + synthesize_speech().duration_ms, synthesize_speech().slice_ms(0, 25)),
    )
    cleared_ms = 1325 + synthesize_speech().duration_ms
    assert find_boundaries(track, [cleared_ms])[1] == pytest.approx(cleared_ms, abs=3)


def test_audible_spans_include_non_speech():
    tone = Clip((0.2 * np.sin(np.arange(4000))).astype(np.float32), RATE)
    assert find_audible_spans(tone) == [(0, 500)]
    assert find_audible_spans(overlay_clips(create_background("hiss", -45, 2000), (700, tone))) == [
        (700, 1200)
    ]
    assert find_audible_spans(create_silence(500)) == []


def test_intermittent_music_is_excluded_from_background_power():
    hiss, music = np.full(8000, 1e-6, np.float32), np.full(2000, 1e-3, np.float32)
    intermittent = np.concatenate([hiss, music])
    assert estimate_background_power(intermittent, intermittent) == pytest.approx(1e-6)
    assert estimate_background_power(music, music) == pytest.approx(1e-3)


def test_chunked_vad_gives_same_boundaries():
    clean = overlay_clips(
        create_silence(26_000), *((at_ms, synthesize_speech(ANSWER)) for at_ms in (1000, 9700, 20_400))
    )
    hiss = np.random.default_rng(0).normal(0, 0.002, len(clean.samples)).astype(np.float32)
    noisy = Clip(clean.samples + hiss, RATE)
    assert len(spans := find_speech(noisy)) >= 3
    assert find_speech(noisy, chunked=True) == spans
