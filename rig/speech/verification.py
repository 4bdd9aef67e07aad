"""Phrase verification: rescoring each phrase that affects a verdict against the call's recording."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import soundfile

from rig.audio.clip import Clip
from rig.errors import RigError
from rig.record import Turn
from rig.record.turn import PhraseVerification
from rig.speech.analysis import RecognizerConfig
from rig.speech.asr import SegmentScorer
from rig.speech.candidates import HIGH_SIMILARITY, CandidateSpan, Passage, SegmentedReply, find_candidates
from rig.speech.rescoring import UNRELIABLE_LOG_PROB, PhraseRescorer, find_min_log_prob
from rig.speech.whisper_models import is_on_disk, locate_whisper
from rig.text.matching import PhraseQuery

_MAX_WEAK_CANDIDATES = 3
_MAX_LOW_CONFIDENCE_SEGMENTS = 2
_PREFETCH_HINT = "Set `recognition.second_model` to fetch it before the calls"
_OUTCOME_ORDER = ("not_said", "in_doubt", "said")

Notifier = Callable[[str], object]


@dataclass(frozen=True)
class RecognizerPair:
    primary: RecognizerConfig
    primary_name: str
    larger_name: str | None
    """A model name, because the model is downloaded only when needed."""


class VerificationRequest(NamedTuple):
    any_of: list[PhraseQuery]
    replies: list[list[Turn]]


def verify_phrases(
    recognizers: RecognizerPair,
    requests: list[VerificationRequest],
    flac: bytes,
    language: str,
    clip_stem: Path,
    notify: Notifier = lambda _: None,
) -> list[PhraseVerification]:
    """`language` applies to the replies that have none of their own."""
    verifiers: dict[str, _PhraseVerifier] = {}
    for any_of, replies in requests:
        replies_by_language: dict[str, list[list[Turn]]] = defaultdict(list)
        for turns in replies:
            replies_by_language[turns[0].language or language].append(turns)
        for reply_language, group in replies_by_language.items():
            if reply_language not in verifiers:
                verifiers[reply_language] = _PhraseVerifier(
                    recognizers, flac, reply_language, clip_stem, notify
                )
            verifiers[reply_language].verify_request(VerificationRequest(any_of, group))
    return [result for verifier in verifiers.values() for result in verifier.results.values() if result]


async def verify_phrases_in_thread(
    notify: Notifier,
    recognizers: RecognizerPair,
    requests: list[VerificationRequest],
    flac: bytes,
    language: str,
    clip_stem: Path,
) -> list[PhraseVerification]:
    """Run in a thread, so that the process can still serve transcripts to calls in progress."""
    loop = asyncio.get_running_loop()
    return await asyncio.to_thread(
        verify_phrases,
        recognizers,
        requests,
        flac,
        language,
        clip_stem,
        lambda message: loop.call_soon_threadsafe(notify, message),
    )


class _PhraseVerifier:
    def __init__(
        self, recognizers: RecognizerPair, flac: bytes, language: str, clip_stem: Path, notify: Notifier
    ) -> None:
        self._notify = notify
        self._recognizers, self._flac, self._language, self._clip_stem = (
            recognizers,
            flac,
            language,
            clip_stem,
        )
        self._replies: dict[tuple[int, int], SegmentedReply] = {}
        self._scorers: dict[tuple[RecognizerConfig, Clip], SegmentScorer] = {}
        self._min_log_probs: dict[Passage, float] = {}
        self.results: dict[tuple[PhraseQuery, SegmentedReply], PhraseVerification | None] = {}

    def verify_request(self, request: VerificationRequest) -> None:
        """One matching reply decides the request, so the most similar candidates are verified first."""
        replies = list(map(self._get_reply, request.replies))
        ranked = [
            (candidates[0].similarity, query, reply)
            for reply in replies
            for query in request.any_of
            if (candidates := find_candidates(query, reply.transcript, self._language))
        ]
        ranked.sort(key=lambda entry: -entry[0])
        for rank, (similarity, query, reply) in enumerate(ranked):
            if query.is_expected and similarity < HIGH_SIMILARITY and rank >= _MAX_WEAK_CANDIDATES:
                break
            if (query, reply) not in self.results:
                self.results[query, reply] = self._verify_reply(query, reply)
            if (result := self.results[query, reply]) and result.outcome == "said":
                return
        if expected := [query for query in request.any_of if query.is_expected]:
            self._search_low_confidence_segments(expected, replies)

    def _search_low_confidence_segments(
        self, any_of: list[PhraseQuery], replies: list[SegmentedReply]
    ) -> None:
        """Re-decode low-confidence segments: the first pass may contain no candidate for the phrase."""
        segments = [
            (min_log_prob, reply, passage, missing)
            for reply in replies
            for passage in reply.list_passages()
            if (missing := [query for query in any_of if not self._has_close_candidate(query, passage.text)])
            if (min_log_prob := self._get_min_log_prob(passage)) < UNRELIABLE_LOG_PROB
        ]
        for _, reply, passage, missing in sorted(segments, key=lambda segment: segment[0])[
            :_MAX_LOW_CONFIDENCE_SEGMENTS
        ]:
            if not (larger := _get_larger_recognizer(self._recognizers, self._notify)):
                return
            hypothesis = "".join(self._get_scorer(larger, passage.clip).hypotheses[:1])
            for query in (query for query in missing if self._has_close_candidate(query, hypothesis)):
                result = self._rescore_passage(
                    query, reply, passage, passage.full_span, force_larger_model=True
                )
                if _rank_outcome(result) > _rank_outcome(self.results.get((query, reply))):
                    self.results[query, reply] = self._attach_clip(result, passage)
                if result.outcome == "said":
                    return

    def _has_close_candidate(self, query: PhraseQuery, text: str) -> bool:
        return any(
            span.similarity >= HIGH_SIMILARITY for span in find_candidates(query, text, self._language)
        )

    def _get_min_log_prob(self, passage: Passage) -> float:
        """The scorer is not cached: the encoder states of a long call would take about a gigabyte."""
        if passage not in self._min_log_probs:
            scorer = self._recognizers.primary.create_scorer(passage.clip, self._language)
            self._min_log_probs[passage] = find_min_log_prob(scorer, passage.text, passage.full_span)
        return self._min_log_probs[passage]

    def _get_reply(self, turns: list[Turn]) -> SegmentedReply:
        reply = SegmentedReply(turns, lambda: self._track, self._recognizers.primary, self._language)
        return self._replies.setdefault(reply.span, reply)

    @cached_property
    def _track(self) -> Clip:
        channels, rate = soundfile.read(BytesIO(self._flac), dtype="float32", always_2d=True)
        return Clip(channels[:, -1].copy(), rate)

    def _verify_reply(self, query: PhraseQuery, reply: SegmentedReply) -> PhraseVerification | None:
        results = []
        for span in find_candidates(query, reply.text, self._language):
            if passage := reply.find_passage(span):
                shift = len(passage.before)
                local_span = replace(span, start=span.start - shift, end=span.end - shift)
                results.append((self._rescore_passage(query, reply, passage, local_span), passage))
                if results[-1][0].outcome == "said":
                    break
        return (
            self._attach_clip(*max(results, key=lambda entry: _rank_outcome(entry[0]))) if results else None
        )

    def _attach_clip(self, result: PhraseVerification, passage: Passage) -> PhraseVerification:
        if result.outcome == "in_doubt":
            result.clip = self._save_clip(passage.clip)
        return result

    def _rescore_passage(
        self,
        query: PhraseQuery,
        reply: SegmentedReply,
        passage: Passage,
        span: CandidateSpan,
        *,
        force_larger_model: bool = False,
    ) -> PhraseVerification:
        recognizers, rescorer = self._recognizers, PhraseRescorer(query, passage, span, self._language)
        first = self._get_scorer(recognizers.primary, passage.clip)
        models, error_message = [recognizers.primary_name], None
        outcome = rescorer.decide_with_first_model(first)
        if force_larger_model or not outcome:
            larger = _get_larger_recognizer(recognizers, self._notify)
            if larger:
                outcome = rescorer.decide_with_both_models(first, self._get_scorer(larger, passage.clip))
                models += filter(None, [recognizers.larger_name])
            else:
                error_message = (
                    f"{recognizers.larger_name} could not be fetched to settle it. {_PREFETCH_HINT}"
                )
        return PhraseVerification.from_query(
            query,
            reply.span,
            outcome or "in_doubt",
            readings=list(dict.fromkeys(rescorer.hypotheses)),
            odds=None if rescorer.llr is None else round(rescorer.llr, 1),
            models=models,
            problem=error_message,
        )

    def _get_scorer(self, recognizer_config: RecognizerConfig, clip: Clip) -> SegmentScorer:
        return self._scorers.setdefault(
            (recognizer_config, clip), recognizer_config.create_scorer(clip, self._language)
        )

    def _save_clip(self, clip: Clip) -> str:
        """The file is named by its content hash, so verifying again neither adds nor changes files."""
        digest = hashlib.sha256(clip.to_pcm16()).hexdigest()[:8]
        path = self._clip_stem.with_name(f"{self._clip_stem.name}-doubt-{digest}.wav")
        soundfile.write(path, clip.samples.clip(-1, 1), clip.rate, subtype="PCM_16")
        return path.name


def _rank_outcome(result: PhraseVerification | None) -> int:
    return _OUTCOME_ORDER.index(result.outcome) if result else 0


# Failures are cached too; otherwise an offline run would wait for the hub at every inconclusive phrase.
_LARGER_RECOGNIZERS: dict[RecognizerPair, RecognizerConfig | None] = {}


def _get_larger_recognizer(recognizers: RecognizerPair, notify: Notifier) -> RecognizerConfig | None:
    if not recognizers.larger_name:
        return recognizers.primary
    if recognizers not in _LARGER_RECOGNIZERS:
        if not is_on_disk(recognizers.larger_name):
            notify(
                f"Fetching {recognizers.larger_name} to settle a phrase. "
                "This happens once, and may take minutes"
            )
        try:
            _LARGER_RECOGNIZERS[recognizers] = replace(
                recognizers.primary, model_directory=locate_whisper(recognizers.larger_name)
            )
        except RigError:
            _LARGER_RECOGNIZERS[recognizers] = None
    return _LARGER_RECOGNIZERS[recognizers]
