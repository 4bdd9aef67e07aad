"""The monotonic clock for live calls. Its readings are comparable across processes."""

from time import monotonic


def now_ms() -> float:
    # The event loop's clock is not used, because uvloop's has only millisecond resolution.
    return monotonic() * 1000
