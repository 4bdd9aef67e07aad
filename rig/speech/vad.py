"""Voice activity detection with Silero, and a low-cost streaming VAD for turn taking.

No metric comes from the streaming VAD. It relies mostly on an energy gate, and runs the model only at the
onset of a sound and every few seconds afterwards.
"""

from collections import deque
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rig.audio.clip import Clip, db_to_power

CHUNK_MS = 32

# Silero's 16 kHz model misses entire words of telephone speech, so all audio is resampled to 8 kHz.
_RATE = 8000
_CHUNK_SAMPLES = _RATE * CHUNK_MS // 1000
_CONTEXT_SAMPLES = 32

Probabilities = NDArray[np.float32]


@cache
def load_vad_model() -> Any:
    import onnxruntime

    # Importing pipecat only to locate this file would delay the first frame of every run.
    package = find_spec("pipecat")
    assert package and package.origin
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    model = Path(package.origin).parent / "audio/vad/data/silero_vad.onnx"
    return onnxruntime.InferenceSession(model, options)


class VadState:
    """The model's recurrent state and audio context for one sound, carried between clips."""

    def __init__(self) -> None:
        self.state = np.zeros((2, 128), np.float32)
        self.context = np.zeros(_CONTEXT_SAMPLES, np.float32)


def compute_speech_probabilities(inputs: Sequence[tuple[VadState, Clip]]) -> list[Probabilities]:
    """Return the speech probability per 32 ms of each clip. A batch costs little more than one clip."""
    samples = [clip.resample(_RATE).samples for _, clip in inputs]
    order = sorted(range(len(inputs)), key=lambda index: -len(samples[index]))
    lengths = [-(-len(samples[index]) // _CHUNK_SAMPLES) for index in order]
    rows = np.zeros((len(order), _CONTEXT_SAMPLES + lengths[0] * _CHUNK_SAMPLES), np.float32)
    for row, index in zip(rows, order, strict=True):
        row[:_CONTEXT_SAMPLES] = inputs[index][0].context
        row[_CONTEXT_SAMPLES : _CONTEXT_SAMPLES + len(samples[index])] = samples[index]
    state = np.stack([inputs[index][0].state for index in order], axis=1)
    probabilities = np.zeros((len(order), lengths[0]), np.float32)
    run, rate, active_count = load_vad_model().run, np.array(_RATE), len(order)
    for chunk in range(lengths[0]):
        while lengths[active_count - 1] <= chunk:
            active_count -= 1
        window = rows[:active_count, chunk * _CHUNK_SAMPLES : (chunk + 1) * _CHUNK_SAMPLES + _CONTEXT_SAMPLES]
        output, state[:, :active_count] = run(
            None, {"input": window, "state": state[:, :active_count], "sr": rate}
        )
        probabilities[:active_count, chunk] = output[:, 0]
    results: dict[int, Probabilities] = {}
    for row_index, (index, length) in enumerate(zip(order, lengths, strict=True)):
        vad_state = inputs[index][0]
        vad_state.state, vad_state.context = (
            state[:, row_index],
            rows[row_index, length * _CHUNK_SAMPLES :][:_CONTEXT_SAMPLES],
        )
        results[index] = probabilities[row_index, :length]
    return [results[index] for index in range(len(inputs))]


HOP_MS = 2 * CHUNK_MS

_MIN_GATE_POWER = db_to_power(-55)
_MAX_GATE_POWER = db_to_power(-30)
_GATE_FLOOR_RATIO = db_to_power(9)
_SPEECH_THRESHOLD = 0.9
_RECHECK_INTERVAL_MS = 2500
"""How long a sound that the model classified as speech is assumed to remain speech."""
_PAUSE_MS = 400
_DETECTION_DELAY_MS = 4 * HOP_MS
"""The maximum time that the model needs to detect speech."""


class VadBatch:
    """Collects the hops of all calls that await the model, and classifies them in one batch."""

    def __init__(self) -> None:
        self._pending: list[tuple[StreamingVad, VadState, Clip]] = []

    def add(self, vad: StreamingVad, vad_state: VadState, hop: Clip) -> None:
        self._pending.append((vad, vad_state, hop))

    def classify_pending(self) -> None:
        if pending := self._pending:
            self._pending = []
            probabilities = compute_speech_probabilities([(vad_state, hop) for _, vad_state, hop in pending])
            for (vad, _, _), hop_probabilities in zip(pending, probabilities, strict=True):
                vad.apply_result(max(hop_probabilities.tolist()))


class StreamingVad:
    def __init__(self, batch: VadBatch) -> None:
        self.processed_ms = 0
        """The duration of the audio processed so far."""
        self.spans: list[list[float]] = []
        """The start and end (ms) of each speech span so far."""
        self.last_speech_ms = -float("inf")
        self.gate = _MIN_GATE_POWER
        """The power threshold above which a hop is not background."""
        self.is_waiting = False
        """True while a hop is in the batch. No more audio can be processed until its result arrives."""
        self._batch = batch
        self._background: deque[float] = deque(maxlen=31)
        self._recent_powers: deque[float] = deque()
        self._power = 0.0
        self._sound_start_ms = self._sound_end_ms = -float("inf")
        self._loud_hops = self._recheck_at_ms = 0
        self._vad_state = VadState()

    @property
    def is_undecided(self) -> bool:
        """Whether a sound has just started and may still be classified as speech."""
        is_fresh = self.processed_ms - self._sound_start_ms < _DETECTION_DELAY_MS
        return is_fresh and self._sound_start_ms > self.last_speech_ms

    def process_audio(self, hop: Clip | None) -> None:
        """Process the next 64 ms. None means that no audio was received."""
        self._power = hop.power if hop else 0.0
        if not hop or self._power <= self.gate:
            self._mark_background()
            return
        is_known_speech = self.processed_ms < self._recheck_at_ms
        is_new_sound = self.processed_ms - self._sound_end_ms > (
            _PAUSE_MS if is_known_speech else _DETECTION_DELAY_MS
        )
        has_changed = self._sound_start_ms < self.last_speech_ms < self.processed_ms - _RECHECK_INTERVAL_MS
        if is_new_sound or has_changed:
            first_loud = int(np.argmax(np.square(hop.samples) > self.gate))
            self._sound_start_ms = self.processed_ms + first_loud * 1000 / hop.rate
            self._loud_hops = self._recheck_at_ms = 0
            self._vad_state = VadState()
        self._sound_end_ms = self.processed_ms + HOP_MS
        self._loud_hops += 1
        if self.processed_ms < self._recheck_at_ms:
            self._mark_speech()
        else:
            self.is_waiting = True
            self._batch.add(self, self._vad_state, hop)

    def apply_result(self, speech_probability: float) -> None:
        self.is_waiting = False
        # A single loud hop is a click or a distant laugh.
        if speech_probability < _SPEECH_THRESHOLD or self._loud_hops < 2:
            self._mark_background()
        else:
            self._recheck_at_ms = self.processed_ms + _RECHECK_INTERVAL_MS
            self._mark_speech()

    def _mark_speech(self) -> None:
        self._recent_powers.clear()
        if self._sound_start_ms - self.last_speech_ms > _PAUSE_MS:
            self.spans.append([max(self._sound_start_ms, self.processed_ms - _DETECTION_DELAY_MS), 0])
        self.processed_ms += HOP_MS
        self.spans[-1][1] = self.last_speech_ms = self.processed_ms

    def _mark_background(self) -> None:
        self.processed_ms += HOP_MS
        # Delay the update; otherwise the first syllable of each reply would raise the noise floor.
        self._recent_powers.append(self._power)
        if len(self._recent_powers) > _DETECTION_DELAY_MS // HOP_MS:
            self._background.append(power := self._recent_powers.popleft())
            if power or self.gate > _MIN_GATE_POWER:
                self.gate = min(
                    max(median(self._background) * _GATE_FLOOR_RATIO, _MIN_GATE_POWER), _MAX_GATE_POWER
                )
