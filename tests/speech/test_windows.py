import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.audio.clip import Clip
from rig.speech.windows import (
    Hypothesis,
    SegmentPack,
    pack_segments,
    shorten_pauses,
    split_at_longest_pauses,
    split_to_fit,
)


def generate_bursts(*lengths_ms: int) -> Clip:
    """Alternate noise bursts with faint hiss."""
    gains = np.concatenate([np.full(ms * 16, 0.001 if n % 2 else 0.2) for n, ms in enumerate(lengths_ms)])
    return Clip((gains * np.random.default_rng(0).standard_normal(len(gains))).astype(np.float32), 16000)


@pytest.mark.parametrize(
    "clip", [generate_bursts(125_017), generate_bursts(*[2300, 300] * 50), generate_bursts(13_001)]
)
def test_splitting_preserves_all_samples(clip: Clip) -> None:
    segments = split_to_fit(clip, 13_000)
    assert all(2000 <= segment.duration_ms <= 13_000 for segment in segments)
    assert np.array_equal(np.concatenate([segment.samples for segment in segments]), clip.samples)


def test_long_clip_is_split_at_longest_pause() -> None:
    segments = split_to_fit(generate_bursts(6000, 400, 4000, 200, 6000), 13_000)
    assert [segment.duration_ms for segment in segments] == [6200, 10_400]


def test_only_the_longest_pauses_between_speech_split_a_clip() -> None:
    parts = split_at_longest_pauses(generate_bursts(1000, 400, 1000, 200, 1000, 360, 1000, 900, 40))
    assert [part.duration_ms for part in parts] == [1200, 2580, 2120]
    assert len(split_at_longest_pauses(generate_bursts(1000, 100, 1000, 500))) == 1


def test_only_a_long_pause_is_shortened() -> None:
    assert shorten_pauses(generate_bursts(1000, 40_000, 1000)).duration_ms == 3400
    assert shorten_pauses(generate_bursts(1000, 1200, 1000)).duration_ms == 3200


def test_quiet_speech_is_not_treated_as_pause() -> None:
    loud = generate_bursts(3000, 400).samples
    clip = Clip(np.concatenate([loud, loud / 50]), 16000)
    assert shorten_pauses(clip).duration_ms == clip.duration_ms


def generate_tone(ms):
    return Clip(np.sin(np.arange(16 * ms, dtype=np.float32)), 16000)


@given(st.lists(st.integers(20, 1300), max_size=8))
def test_packs_preserve_segment_order_and_fit_window(lengths_ms):
    segments = [generate_tone(ms) for ms in lengths_ms]
    packs = pack_segments(segments, 1300)
    assert [segment for pack in packs for segment in pack.segments] == segments
    assert all(pack.clip.duration_ms <= 1500 for pack in packs)


def test_word_and_punctuation_go_to_segment_where_word_ends():
    pack = SegmentPack([generate_tone(600), generate_tone(600)])
    token = np.repeat([0, 1, 2, 3], [25, 20, 15, 20])
    assignments = pack.assign_tokens([" Yes", ".", " And", " you"], token, np.arange(80))
    assert [indices for indices, _ in assignments] == [[0, 1], [2, 3]]


def test_first_word_aligned_to_pause_goes_to_next_segment():
    quiet = np.zeros(16 * 200, np.float32)
    pack = SegmentPack([Clip(np.concatenate([quiet, generate_tone(400).samples, quiet]), 16000)] * 2)

    def assign_tokens(*tokens):
        token = np.repeat(range(4), [28, 4, 4, 64])
        return [indices for indices, _ in pack.assign_tokens(list(tokens), token, np.arange(100))]

    assert assign_tokens(" Yes", ".", " I", " see") == [[0, 1], [2, 3]]
    assert assign_tokens(" Yes", ",", " sir", " Hello") == [[0, 1, 2], [3]]


def test_long_number_across_segments_is_flagged_as_misassigned():
    first, second = generate_tone(3000), generate_tone(1500)

    def find_misassigned(*texts):
        hypotheses = [
            Hypothesis(text, is_runaway=False, has_repetition=False, has_omission=False) for text in texts
        ]
        return SegmentPack([first, second]).find_misassigned(
            dict(zip((first, second), hypotheses, strict=True))
        )

    assert find_misassigned("Sure, it's", "5346-5888-2858") == [first, second]
    assert (
        find_misassigned("Sure, it's 5346-5888", "2858")
        == find_misassigned("Sure, it's", "a large one")
        == []
    )
