"""Splices in the agent's audio: a reply that stops without a decay, and audio that outlives a `clear`.

Speech takes tens of milliseconds to rise from silence and to decay. An edge that is faster was cut.
"""

from collections.abc import Sequence

import numpy as np

from rig.audio.clip import Clip, Power, compute_power_per_ms, db_to_power, find_runs
from rig.audio.files import StoredTrack
from rig.record.turn import AudioArtifact
from rig.speech.segmentation import CLEAR_LAG_MS

_EDGE_MS = 10
"""At least one pitch period of a deep voice."""
_MIN_DROP_RATIO = db_to_power(18)
_CUT_LEVEL_RATIO = db_to_power(-15)
_SILENCE_RATIO = db_to_power(-35)

_STALE_SEARCH_MS = 15_000
_MIN_STALE_MS = 80
"""A paced stream may have a few frames in flight when it clears."""
_MAX_FRAGMENT_MS = 600
_IN_FLIGHT_MS = 150
_ISOLATION_MS = 200


def measure_end_drop_db(track: Clip | StoredTrack, end_ms: int, level: float) -> float | None:
    """Return the level just before `end_ms` relative to `level`, or None if the audio decays there."""
    if end_ms < _EDGE_MS or not level:
        return None
    before = track.slice_ms(end_ms - _EDGE_MS, end_ms).power
    after = track.slice_ms(end_ms + 3, end_ms + 3 + 2 * _EDGE_MS).power
    return round(10 * float(np.log10(before / level)), 1) if before > after * _MIN_DROP_RATIO else None


def find_stale_audio(
    track: Clip | StoredTrack, span: tuple[int, int], clears_ms: Sequence[float], level: float
) -> list[AudioArtifact]:
    """Find the remainder of the reply at `span` that was played after the agent cleared it."""
    artifacts = []
    for clear_ms, next_clear_ms in zip(clears_ms, [*clears_ms[1:], np.inf], strict=False):
        if not span[0] < clear_ms < span[1] + CLEAR_LAG_MS:
            continue
        origin_ms = int(clear_ms) + 1
        until_ms = min(next_clear_ms, origin_ms + _STALE_SEARCH_MS)
        power = compute_power_per_ms(track.slice_ms(origin_ms, until_ms))
        if next_clear_ms > until_ms:  # the track ends with its last sound
            power = np.pad(power, (0, _ISOLATION_MS))
        if fragment := _find_leading_fragment(power, level):
            start_ms, end_ms = (origin_ms + ms for ms in fragment)
            artifacts.append(AudioArtifact(kind="stale", start_ms=start_ms, end_ms=end_ms))
    return artifacts


def _find_leading_fragment(power: Power, level: float) -> tuple[int, int] | None:
    """Return the first sound in `power`, if it was cut out of longer speech.

    It follows the `clear` directly, or was left in a buffer and precedes the next reply. A reply that
    resumes later and plays on is no fragment.
    """
    is_audible = power > level * _SILENCE_RATIO
    if not (sounds := find_runs(is_audible, max_gap=_ISOLATION_MS)):
        return None
    start, end = sounds[0]
    if end - start < _MIN_STALE_MS:
        return None
    cut_power = level * _CUT_LEVEL_RATIO
    starts_cut = min(power[start : start + 4].mean(), power[start + 4 : start + 30].mean()) > cut_power
    is_isolated = end - start <= _MAX_FRAGMENT_MS and end + _ISOLATION_MS <= len(power)
    if starts_cut and (start < _IN_FLIGHT_MS or is_isolated):
        return start, end
    for _, offset in find_runs(is_audible[: start + _MAX_FRAGMENT_MS + _EDGE_MS], max_gap=_EDGE_MS):
        if (
            _MIN_STALE_MS <= offset - start < _MAX_FRAGMENT_MS
            and offset + _EDGE_MS < len(power)
            and power[offset - _EDGE_MS // 2 : offset].mean() > cut_power
        ):
            return start, offset
    return None
