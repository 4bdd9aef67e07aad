"""One timer for every call in the process, on absolute deadlines."""

from collections.abc import Callable
from typing import Protocol

from rig.audio.codecs import FRAME_MS
from rig.speech.vad import VadBatch

SLOT_MS = 2
_SLOT_COUNT = FRAME_MS // SLOT_MS
_MAX_LAG_MS, _MAX_LATE_RATIO = 5, 0.05
"""The pacer is lagging when the p95 of its ticks' lag exceeds this many milliseconds."""
_AVERAGING_TICKS = 250


class PacedSession(Protocol):
    def send_frame(self, lag_ms: float) -> bool:
        """Return whether `advance` should be called once the slot's other frames have been sent."""

    def advance(self) -> None: ...


class Pacer:
    """Spreads calls over the ten slots of a frame interval, so that few are due at the same time.

    It also ticks in empty slots, because a late tick shows that arrival timestamps were late too.
    """

    def __init__(self, clock: Callable[[], float], set_timer: Callable[[float], None]) -> None:
        """`set_timer` schedules `tick` after the given number of milliseconds."""
        self.vad_batch = VadBatch()
        self._clock, self._set_timer = clock, set_timer
        self._slots: list[dict[PacedSession, float]] = [{} for _ in range(_SLOT_COUNT)]
        self._slot_lags_ms = [0.0] * _SLOT_COUNT
        self._max_lag_ms = self._late_ratio = 0.0
        self._next_tick = 0

    @property
    def is_idle(self) -> bool:
        return not any(self._slots)

    @property
    def is_overloaded(self) -> bool:
        return not self.is_idle and self._max_lag_ms > SLOT_MS / 2

    @property
    def is_lagging(self) -> bool:
        """Whether recent lag is high enough that another call could not be timed accurately."""
        return not self.is_idle and self._late_ratio > _MAX_LATE_RATIO

    def add_session(self, session: PacedSession) -> float:
        """Return the call's start time. Its first frame is due 20 ms later, at its last sample."""
        tick_index = int(self._clock() // SLOT_MS)
        if self.is_idle:
            self._next_tick = tick_index + 1
            self._slot_lags_ms = [0.0] * _SLOT_COUNT
            self._set_timer(0)
        zero_ms = self._slots[tick_index % _SLOT_COUNT][session] = tick_index * SLOT_MS
        return zero_ms

    def remove_session(self, session: PacedSession) -> None:
        for slot in self._slots:
            slot.pop(session, None)

    def get_lag_ms(self, at_ms: float) -> float:
        """Return an upper bound on the scheduling lag of a timestamp taken at `at_ms`."""
        return max(at_ms - self._next_tick * SLOT_MS, self._max_lag_ms)

    def tick(self) -> None:
        """Serve every slot that is due."""
        woke_ms = self._clock()
        while (due_ms := self._next_tick * SLOT_MS) <= woke_ms:
            slot = self._next_tick % _SLOT_COUNT
            self._next_tick += 1
            self._slot_lags_ms[slot] = self._clock() - due_ms
            self._late_ratio += (
                (self._slot_lags_ms[slot] > _MAX_LAG_MS) - self._late_ratio
            ) / _AVERAGING_TICKS
            lag_ms = self._max_lag_ms = max(self._slot_lags_ms)
            due_sessions = [
                session
                for session, zero_ms in self._slots[slot].items()
                if zero_ms < due_ms and session.send_frame(max(lag_ms, self._clock() - due_ms))
            ]
            for session in due_sessions:
                session.advance()
            if (
                self._next_tick % (2 * _SLOT_COUNT) == 0
            ):  # one VAD inference costs as much as sending 50 frames
                self.vad_batch.classify_pending()
        if not self.is_idle:
            self._set_timer(self._next_tick * SLOT_MS - self._clock())
