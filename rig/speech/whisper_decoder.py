"""Whisper on CTranslate2: encoding, decoding, alignment and forced scoring."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ctranslate2
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from rig.audio.clip import Clip, Samples
from rig.errors import RigError
from rig.speech.windows import (
    FRAME_MS,
    RUNAWAY,
    Hypothesis,
    SegmentPack,
    check_hypothesis,
    compute_log_mel,
    mask_audible_frames,
)

CPU_BATCH = 16
BEAM_BATCH_S = 60  # each beam keeps its own copy of the encoded window in every layer
MAX_TOKENS = 440  # the decoder has 448 positions, including the prompt
# Twice the rate of fast speech. English needs the fewest: some scripts take three tokens per letter.
ENGLISH_TOKENS_PER_S = 10
OTHER_TOKENS_PER_S = 50
DEFAULT_BEAM = 5
PACK_BEAM = 3
MIN_ALIGNMENT_FRAMES = 20
MAX_PROMPT_TOKENS = 100


class ScoredToken(NamedTuple):
    """A token's character range in the text, and its log probability."""

    start: int
    end: int
    log_probability: float


class WhisperDecoder:
    def __init__(self, model_directory: Path, device: str, threads: int) -> None:
        try:
            compute_type = "int8" if device == "cpu" else "auto"
            self._model = ctranslate2.models.Whisper(
                str(model_directory), device, compute_type=compute_type, intra_threads=threads
            )
            self._tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        except Exception as error:  # tokenizers raises plain Exception
            raise RigError(
                f"Could not load the Whisper model {model_directory} on {device!r}: {error}. "
                "Check the device (cpu or cuda). If the directory is in RIG_CACHE, delete it."
            ) from error
        self._end_token_id = self._get_token_id("<|endoftext|>")
        # int8 sums on a CPU are exact, so batching changes no result. GPU rounding depends on the batch.
        self._batch_size = CPU_BATCH if self._model.device == "cpu" else 1

    def supports_language(self, language: str) -> bool:
        if not self._model.is_multilingual:
            return language == "en"
        return self._tokenizer.token_to_id(f"<|{language}|>") is not None

    def decode_segments(
        self,
        segments: Sequence[Clip],
        language: str,
        window_s: int,
        thorough: bool = False,
        identifies_language: bool = False,
    ) -> Iterator[Hypothesis]:
        """Decode 16 kHz segments that fit the window. `thorough` uses Whisper's slower default settings."""
        passes = self._generate_tokens(
            segments, language, window_s, DEFAULT_BEAM if thorough else 1, timestamps=thorough
        )
        for segment, (states, text_tokens, log_probability) in zip(segments, passes, strict=True):
            hypothesis = RUNAWAY
            if text_tokens is not None:
                hypothesis = check_hypothesis(
                    segment,
                    self._detokenize(text_tokens),
                    partial(self._measure_longest_token_ms, segment, states, language, text_tokens),
                )
            yield replace(
                hypothesis,
                log_probability=log_probability if hypothesis.text else None,
                language_probabilities=self.identify_language(states) if identifies_language else {},
            )

    def decode_packs(
        self, packs: Sequence[SegmentPack], language: str, window_s: int, identifies_language: bool = False
    ) -> Iterator[Hypothesis]:
        """Yield one hypothesis per segment of each pack, scored on that segment's own tokens and frames."""
        passes = self._generate_tokens([pack.clip for pack in packs], language, window_s, PACK_BEAM)
        for pack, (states, text_tokens, _) in zip(packs, passes, strict=True):
            if not text_tokens:
                yield from [RUNAWAY] * len(pack.segments)
                continue
            path, log_probabilities = self._align_tokens(states, language, text_tokens, len(pack.audible))
            assignments = pack.assign_tokens(
                [self._tokenizer.decode([token_id]) for token_id in text_tokens], *path
            )
            for position, (indices, max_token_ms) in enumerate(assignments):
                hypothesis = check_hypothesis(
                    pack.segments[position],
                    self._detokenize([text_tokens[index] for index in indices]),
                    partial(float, max_token_ms),
                )
                # Language identification is erratic without the window's trailing silence.
                own_states = states[:, np.r_[pack.get_frames(position), len(pack.audible) : states.shape[1]]]
                yield replace(
                    hypothesis,
                    log_probability=float(log_probabilities[indices].mean()) if hypothesis.text else None,
                    language_probabilities=self.identify_language(own_states) if identifies_language else {},
                )

    def identify_language(self, states: Samples) -> dict[str, float]:
        """Return each language's probability, from one decoder step. Empty for an English-only model."""
        if not self._model.is_multilingual:
            return {}
        if states.shape[1] == self._model.n_mels:  # CTranslate2 would take this shape for log-mel features
            states = states[:, :-1]
        view = ctranslate2.StorageView.from_array(np.ascontiguousarray(states))
        [probabilities] = self._model.detect_language(view)
        return {token.strip("<|>"): probability for token, probability in probabilities}

    def encode_segment(self, segment: Clip, window_s: int) -> Samples:
        features = compute_log_mel(segment.samples, self._model.n_mels, window_s)[np.newaxis]
        states = self._model.encode(ctranslate2.StorageView.from_array(features), to_cpu=True)
        return np.array(states.to(ctranslate2.DataType.float32))

    def decode_n_best(
        self, segment: Clip, states: Samples, language: str, count: int, prefix: str = ""
    ) -> list[str]:
        """Return up to `count` hypotheses that start with `prefix`, excluding any at the token limit."""
        limit = _compute_token_limit(segment, language)
        prefix_ids = self._tokenizer.encode(f" {prefix}", add_special_tokens=False).ids if prefix else []
        [result] = self._model.generate(
            ctranslate2.StorageView.from_array(states),
            [
                [
                    *self._build_start_tokens(language),
                    self._get_token_id("<|notimestamps|>"),
                    *prefix_ids[:limit],
                ]
            ],
            beam_size=count,
            num_hypotheses=count,
            max_length=2 * limit,
        )
        return [self._tokenizer.decode(ids).strip() for ids in result.sequences_ids if len(ids) < limit]

    def score_tokens(self, states: Samples, language: str, text: str, prompt: str = "") -> list[ScoredToken]:
        """Force-decode `text`, and return the log probability of each token."""
        tokens = self._tokenizer.encode(f" {text}", add_special_tokens=False)
        prompt_ids = self._tokenizer.encode(f" {prompt}", add_special_tokens=False).ids[:MAX_PROMPT_TOKENS]
        start = [self._get_token_id("<|startofprev|>"), *prompt_ids] if prompt else []
        # Only the probabilities are used, so the alignment runs on a minimal number of frames.
        [path] = self._model.align(
            ctranslate2.StorageView.from_array(states),
            [*start, *self._build_start_tokens(language)],
            [tokens.ids[: MAX_TOKENS - len(start)]],
            MIN_ALIGNMENT_FRAMES,
        )
        return [
            ScoredToken(start - 1, end - 1, math.log(max(probability, 1e-30)))
            for (start, end), probability in zip(tokens.offsets, path.text_token_probs, strict=False)
        ]

    def _build_start_tokens(self, language: str) -> list[int]:
        task = [f"<|{language}|>", "<|transcribe|>"] if self._model.is_multilingual else []
        return [self._get_token_id(token) for token in ("<|startoftranscript|>", *task)]

    def _get_token_id(self, token: str) -> int:
        token_id: int | None = self._tokenizer.token_to_id(token)
        if token_id is None:
            raise RigError(f"The model's tokenizer.json lacks {token}. Use the one that came with the model.")
        return token_id

    def _detokenize(self, text_tokens: list[int]) -> str:
        return str(self._tokenizer.decode(text_tokens)).strip()

    def _generate_tokens(
        self, segments: Sequence[Clip], language: str, window_s: int, beam: int, timestamps: bool = False
    ) -> Iterator[tuple[Samples, list[int] | None, float]]:
        """Yield each segment's encoder states, text tokens (None at the limit) and mean log probability."""
        prompt = self._build_start_tokens(language) + (
            [] if timestamps else [self._get_token_id("<|notimestamps|>")]
        )
        size = self._batch_size if beam == 1 else min(self._batch_size, BEAM_BATCH_S // window_s)
        for first in range(0, len(segments), size):
            batch = segments[first : first + size]
            encoded = [self.encode_segment(segment, window_s) for segment in batch]
            limits = [_compute_token_limit(segment, language) for segment in batch]
            results = self._model.generate(
                ctranslate2.StorageView.from_array(np.concatenate(encoded)),
                [prompt] * len(batch),
                beam_size=beam,
                return_scores=True,
                max_length=2 * max(limits),  # CTranslate2 reserves half for the prompt
            )
            for states, limit, result in zip(encoded, limits, results, strict=True):
                tokens = result.sequences_ids[0]
                text_tokens = [
                    token for token in tokens if token < self._end_token_id
                ]  # the rest are timestamps
                yield states, text_tokens if len(tokens) < limit else None, result.scores[0]

    def _align_tokens(
        self, states: Samples, language: str, text_tokens: list[int], frame_count: int
    ) -> tuple[NDArray[np.int_], NDArray[np.float64]]:
        """Return the alignment path (rows of token and frame indices), and each token's log probability."""
        view = ctranslate2.StorageView.from_array(states)
        [path] = self._model.align(view, self._build_start_tokens(language), [text_tokens], 2 * frame_count)
        return np.array(path.alignments).T, np.log(np.maximum(path.text_token_probs, 1e-30))

    def _measure_longest_token_ms(
        self, segment: Clip, states: Samples, language: str, text_tokens: list[int]
    ) -> float:
        audible = mask_audible_frames(segment)
        (token, frame), _ = self._align_tokens(states, language, text_tokens, len(audible))
        return float(np.bincount(token, audible[frame]).max()) * FRAME_MS


def _compute_token_limit(segment: Clip, language: str) -> int:
    per_s = ENGLISH_TOKENS_PER_S if language == "en" else OTHER_TOKENS_PER_S
    return min(MAX_TOKENS, 16 + round(per_s * segment.duration_ms / 1000))
