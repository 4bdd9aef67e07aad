"""Deterministic speech synthesis with piper, and English grapheme-to-phoneme conversion with espeak."""

import hashlib
import json
import math
import os
import re
import threading
import wave
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rig.audio.clip import Clip, Samples
from rig.errors import BadInput, RigError
from rig.files import create_private_directory
from rig.model_cache import SPEECH_DIRECTORY, get_cache_directory, get_or_create_entry
from rig.speech.voices import locate_voice

if TYPE_CHECKING:
    from piper_tts import PiperVoice
    from piper_tts.phonemize_espeak import EspeakPhonemizer


_STRESS_OR_LENGTH = re.compile("[\u02c8\u02cc\u02d0\u0300-\u036f ]")
# Unstressed vowels are reduced to schwa, because a name's spellings differ mostly there: Allison, Alyson.
_WEAK_VOWEL = re.compile("(?<![\u02c8\u02ccaeo\u0254])[\u026a\u1d7b\u0250]")
_SCHWA = "\u0259"


@lru_cache(maxsize=16384)
def get_phonemes(word: str) -> str:
    """Return one character per phoneme. Espeak's rules also cover names that are in no dictionary."""
    transcription = "".join(
        phoneme for sentence in _load_espeak().phonemize("en-us", word) for phoneme in sentence
    )
    return _STRESS_OR_LENGTH.sub("", _WEAK_VOWEL.sub(_SCHWA, transcription))


@cache
def _load_espeak() -> EspeakPhonemizer:
    from piper_tts.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()


CACHE_VERSION = 1
"""Part of the cache key: increment it after any change here that alters the audio."""
SENTENCE_PAUSE_S = 0.25
AUDIBLE_AMPLITUDE = 0.01  # piper scales each sentence to a peak of 1

_load_lock = threading.Lock()


def synthesize(text: str, voice: str, speed: float = 1.0, *, use_cache: bool = True) -> Clip:
    """Synthesize `text`, whose numbers are already words, with a voice from `choose_voice`, at its rate.

    If `use_cache` is false, the audio is byte-identical but nothing is written to the cache.
    """
    if not (math.isfinite(speed) and speed > 0):
        raise BadInput(f"`speed` must be a finite number above 0, not {speed}. The voice's normal rate is 1.")
    if not (use_cache and _prepare_speech_directory()):
        clip = _run_piper(text, voice, speed)
        return Clip.from_pcm16(clip.to_pcm16(), clip.rate)
    key_fields = json.dumps(
        [CACHE_VERSION, _get_engine_versions(), _get_voice_cache_key(voice), float(speed), text]
    )
    key = hashlib.sha256(key_fields.encode()).hexdigest()
    for _ in range(2):
        path = get_or_create_entry(
            f"{SPEECH_DIRECTORY}/{key[:2]}/{key}.wav",
            lambda temporary_path: _write_wav(temporary_path, _run_piper(text, voice, speed)),
        )
        if (cached_clip := _read_complete_clip(path)) is not None:
            return cached_clip
        with suppress(OSError):
            path.unlink()
    raise RigError(f"The cached speech {path} is damaged and could not be replaced. Delete that file.")


def _prepare_speech_directory() -> bool:
    """Returns False if another user owns it. It is private because it may contain a real caller's words."""
    directory = get_cache_directory() / SPEECH_DIRECTORY
    with suppress(OSError):  # `get_or_create_entry` reports an unwritable cache
        create_private_directory(directory)
    return not directory.exists() or os.access(directory, os.X_OK)


def _read_complete_clip(path: Path) -> Clip | None:
    """None if the file is missing, damaged, or shorter than its header says."""
    with suppress(OSError, EOFError, wave.Error), wave.open(str(path)) as file:
        pcm = file.readframes(frame_count := file.getnframes())
        if frame_count and len(pcm) == 2 * frame_count:
            return Clip.from_pcm16(pcm, file.getframerate())
    return None


@cache
def _get_engine_versions() -> tuple[str, str]:
    return version("piper-tts"), version("onnxruntime")


def _get_voice_cache_key(voice: str) -> str:
    """Includes a voice file's size and modification time, because it can be retrained at the same path."""
    if not voice.endswith(".onnx"):
        return voice
    model = locate_voice(voice).absolute()
    stats = [file.stat() for file in (model, Path(f"{model}.json"))]
    return f"{model} {[(stat.st_size, stat.st_mtime_ns) for stat in stats]}"


def _write_wav(path: Path, clip: Clip) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, clip.rate, 0, "NONE", ""))
        file.writeframes(clip.to_pcm16())


def _run_piper(text: str, voice: str, speed: float) -> Clip:
    from piper_tts import SynthesisConfig

    model = locate_voice(voice)
    with _load_lock:
        piper_voice = _load_voice(model, _get_voice_cache_key(voice))
    # piper's noise cannot be seeded per utterance, and speech is equally intelligible without it.
    settings = SynthesisConfig(
        length_scale=piper_voice.config.length_scale / speed, noise_scale=0, noise_w_scale=0
    )
    try:
        chunks = list(piper_voice.synthesize(text, settings))
    except ImportError as error:  # Japanese, Thai and some Chinese voices bring their own phonemizers
        raise RigError(f"The voice {voice} needs a package that is missing: {error}. Install it.") from error
    sentences = [chunk.audio_float_array for chunk in chunks if chunk.audio_float_array.any()]
    if not sentences:
        raise BadInput(f"The voice {voice} finds nothing to say in {text!r}. Write words, or use a silence.")
    return _join_sentences(sentences, piper_voice.config.sample_rate)


def _join_sentences(sentences: list[Samples], rate: int) -> Clip:
    """Voices pad a sentence with silence of any length, so trim each before inserting a fixed pause."""
    pause = np.zeros(round(SENTENCE_PAUSE_S * rate), np.float32)
    fade = rate // 50
    parts = []
    for sentence in sentences:
        audible = np.flatnonzero(np.abs(sentence) > AUDIBLE_AMPLITUDE)
        parts += [sentence[max(0, audible[0] - fade) : audible[-1] + fade], pause]
    return Clip(np.concatenate(parts[:-1]), rate)


@cache
def _load_voice(model: Path, _cache_key: str) -> PiperVoice:
    import onnxruntime
    from piper_tts import PiperConfig, PiperVoice

    options = onnxruntime.SessionOptions()
    # With no thread pool, nothing spin-waits during a call and results do not depend on the core count.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        config = PiperConfig.from_dict(json.loads(Path(f"{model}.json").read_bytes()))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise BadInput(f"{model} is not a piper voice ({error!r}). Replace or delete it.") from error
    return PiperVoice(session, config, download_dir=model.parent)
