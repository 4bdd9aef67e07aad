"""Transcripts for a waiting caller, with the language and intonation evidence that turn taking uses."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rig.audio.clip import Clip

_RATE = 16_000
_WINDOW_S = 8
_MEL_COUNT = 80


@dataclass(frozen=True)
class TranscriptRequest:
    speech: Clip
    is_opening: bool = False
    """The caller has not spoken yet, so the language is identified too."""
    is_required: bool = False
    """The request is queued, not dropped, if the recognizer is busy."""


@dataclass(frozen=True)
class LiveTranscript:
    text: str | None = None
    """None if the recognizer was busy or gave no usable output."""
    is_foreign: bool = False
    sounds_incomplete: bool = False
    """The end-of-turn model expects more speech."""


@cache
def _load_end_of_turn_model() -> Any:
    import onnxruntime

    package = find_spec("pipecat")
    assert package and package.origin
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    directory = Path(package.origin).parent / "audio/turn/smart_turn/data"
    return onnxruntime.InferenceSession(max(directory.glob("smart-turn-v3*.onnx")), options)


def compute_end_of_turn_probability(speech: Clip) -> float:
    """Run pipecat's Smart Turn model on the last 8 s of `speech`."""
    from faster_whisper.feature_extractor import FeatureExtractor

    sample_count = _WINDOW_S * _RATE
    samples = speech.resample(_RATE).samples[-sample_count:]
    samples = np.pad(samples, (sample_count - len(samples), 0))
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    features = FeatureExtractor(_MEL_COUNT, chunk_length=_WINDOW_S)(samples, padding=0)
    [output] = _load_end_of_turn_model().run(
        None, {"input_features": features[np.newaxis].astype(np.float32)}
    )
    return float(output.item())
