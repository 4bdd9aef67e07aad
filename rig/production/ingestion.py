"""The import pipeline: assign keys, analyze recordings, redact, judge, store each call once and summarize.

A stored key is never derived from redacted text: with the rest of the transcript known, a hash would reveal
the digits by brute force. Calls with the same redacted content are distinguished by their files.
"""

import asyncio
import hmac
import logging
import os
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import combinations, count
from pathlib import Path
from threading import Event
from typing import get_args

import orjson

from rig.config import PiiKind, find_settings, read_settings
from rig.errors import BadInput
from rig.judge.metrics import compute_metrics
from rig.logs import report_error
from rig.observer import Observer
from rig.privacy.redaction import redact_call
from rig.production.calls import compute_key, has_long_number, merge_recording
from rig.production.classification import classify_calls
from rig.production.discovery import AudioFiles, ImportCandidate
from rig.production.erasure import apply_retention
from rig.production.runs import ImportExpectations
from rig.record import Call, Finding, Run, get_worst_verdict
from rig.record.call import Origin
from rig.record.turn import contains_redaction
from rig.runner.evaluator import CallEvaluator, store_prompt
from rig.speech.analysis import RecognizerConfig
from rig.speech.asr import check_language
from rig.speech.whisper_models import locate_whisper
from rig.store.ingestion import (
    IngestResult,
    StoredCallIndex,
    delete_empty_run,
    find_origins,
    ingest_calls,
    is_more_complete,
    merge_metadata,
)
from rig.store.rows import build_production_results
from rig.store.store import Store
from rig.suite.agent import Recognition
from rig.text.formatting import join_truncated
from rig.workers.process import count_usable_cores

log = logging.getLogger(__name__)

_ALL_REDACTION_KINDS: tuple[PiiKind, ...] = get_args(PiiKind)
_PROCESS_SECRET = secrets.token_bytes(32)
"""Never stored, so a key that is derived from it cannot be brute-forced."""


class KeyResolver:
    """Assigns keys within one import: distinct files are distinct calls, and the same file is the same call.

    The first call with some content is stored under its content key, so that it is still found after its
    file is moved. A later one is stored under a key of its content and its path.
    """

    def __init__(self, store: Store, redaction_kinds: Collection[PiiKind]) -> None:
        self._store, self._redaction_kinds = store, redaction_kinds
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self._assigned_keys: set[str] = set()

    def assign_keys(self, candidates: Iterable[ImportCandidate]) -> Iterator[ImportCandidate]:
        for candidate in candidates:
            if candidate.identifying_path:
                self._assign_key(candidate.call, candidate.identifying_path)
            yield candidate

    def _assign_key(self, call: Call, path: Path) -> None:
        origin = call.origin
        assert origin
        base_key, content_key = (
            _compute_content_key(call, _ALL_REDACTION_KINDS),
            _compute_content_key(call, ()),
        )
        content_keys = [content_key]
        if content_key != base_key:  # the call may have been imported before with other redaction settings
            content_key = _compute_content_key(call, self._redaction_kinds)
            subsets = (
                subset
                for size in range(len(_ALL_REDACTION_KINDS))
                for subset in combinations(_ALL_REDACTION_KINDS, size)
            )
            content_keys = [
                content_key,
                base_key,
                *(_compute_content_key(call, subset) for subset in subsets),
            ]
        elif origin.vendor_id and not has_long_number(call.turns):
            return  # its id and text identify the call, in any file
        origin.file_keys = self._compute_file_keys(path, base_key)
        path_keys = [compute_key([key, origin.file_keys[0]]) for key in content_keys]
        content_keys.append(origin.key)  # as earlier releases stored it
        stored = find_origins(self._store, {*path_keys, *content_keys})
        matching_keys = [key for key in path_keys if key in stored]
        matching_keys += [
            key for key in content_keys if key in stored and self._is_same_call(origin, stored[key])
        ]
        is_first = content_key not in stored and content_key not in self._assigned_keys
        _set_key(call, next(iter(matching_keys), content_key if is_first else path_keys[0]))
        self._assigned_keys.add(origin.key)

    def _compute_file_keys(self, path: Path, base_key: str) -> list[str]:
        """Return a path key, which survives a rewrite, and an inode key, which survives a rename."""
        real_path = os.fsencode(path.resolve()).hex()
        self._occurrences[real_path, base_key] += 1
        prefix = base_key, self._occurrences[real_path, base_key]
        file_keys = [compute_key([*prefix, real_path])]
        with suppress(OSError):  # the file was moved after it was read
            status = path.stat()
            file_keys.append(compute_key([*prefix, f"{status.st_ino} {status.st_mtime_ns}"]))
        return file_keys

    def _is_same_call(self, candidate: Origin, stored: Origin) -> bool:
        """Whether two calls with the same content are the same call."""
        if candidate.recording_key and stored.recording_key:
            return candidate.recording_key == stored.recording_key
        if stored.file_keys:
            return not set(stored.file_keys).isdisjoint(candidate.file_keys)
        # Stored by an earlier release or a webhook, so at most the file name is known.
        has_same_name = stored.file in (None, candidate.file) or contains_redaction(stored.file)
        return stored.forgotten or (has_same_name and stored.key not in self._assigned_keys)


def assign_payload_key(call: Call, redacted_call: Call) -> None:
    """For a webhook's call with no unique id. If it was redacted, only this process recognizes a retry."""
    content = _get_content(call)
    if content != _get_content(redacted_call) or has_long_number(call.turns):
        _set_key(redacted_call, hmac.digest(_PROCESS_SECRET, orjson.dumps(content), "sha256").hex()[:32])


def _compute_content_key(call: Call, redaction_kinds: Collection[PiiKind]) -> str:
    return compute_key(["content", _get_content(redact_call(call, redaction_kinds))])


def _get_content(call: Call) -> list[object]:
    """Use relative times, because the time origin depends on whether the call has a recording."""
    assert call.origin
    zero_ms = min((turn.start_ms for turn in call.turns if turn.start_ms is not None), default=0)
    turns = [
        (turn.speaker, turn.text, None if turn.start_ms is None else turn.start_ms - zero_ms)
        for turn in call.turns
    ]
    return [call.origin.vendor_id, call.started_at.isoformat() if call.origin.is_dated else None, turns]


def _set_key(call: Call, key: str) -> None:
    assert call.origin
    if call.scenario == call.origin.key[:12]:
        call.scenario = key[:12]
    call.origin.key, call.scenario_hash = key, key[:16]


_MAX_THREADS = 8


class _AnalysisCancelled(BaseException):
    """Raised in the analysis thread to cancel it."""


@dataclass
class RecordingAnalyzer:
    """Analyzes and redacts an import's recordings in a thread, off the event loop."""

    recognition: Recognition | None
    """None if transcription is disabled."""
    caller_channel: int
    scratch_directory: Path | None
    """The directory that holds recordings until they are redacted. None if the import has none."""
    observer: Observer

    def __post_init__(self) -> None:
        self.recognizer: RecognizerConfig | None = None
        self._file_numbers, self._stop_event = count(), Event()

    async def analyze_recording(
        self, call: Call, audio: AudioFiles, redaction_kinds: Collection[PiiKind]
    ) -> Call:
        """Return `call` with the recording's turns. Its `audio` is a path in the scratch directory."""
        job = asyncio.ensure_future(asyncio.to_thread(self._analyze_and_redact, call, audio, redaction_kinds))
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            self._stop_event.set()
            with suppress(_AnalysisCancelled, Exception):  # the scratch directory must outlive the thread
                await job
            raise

    def _analyze_and_redact(
        self, call: Call, audio: AudioFiles, redaction_kinds: Collection[PiiKind]
    ) -> Call:
        from rig.production.audio.analysis import Recording, analyze_recording

        def report_progress(fraction: float) -> None:
            if self._stop_event.is_set():
                raise _AnalysisCancelled
            self.observer.preparing(f"Listening: {audio.path.name}, {fraction:.0%}")

        recognizer = self._prepare_recognizer(call.language)
        report_progress(0)
        assert self.scratch_directory
        flac = self.scratch_directory / f"{next(self._file_numbers)}.flac"
        recording = Recording(audio.path, audio.agent_path, 0 if audio.agent_path else self.caller_channel)
        analysis = analyze_recording(recording, recognizer, call.language, flac, call.turns, report_progress)
        call = merge_recording(call, analysis.turns, analysis.findings, analysis.notes, analysis.duration_ms)
        assert call.origin
        call.origin.is_mix = analysis.is_mix
        return redact_call(call, redaction_kinds, flac, recognizer).model_copy(update={"audio": str(flac)})

    def _prepare_recognizer(self, language: str) -> RecognizerConfig | None:
        if not self.recognition:
            return None
        check_language(language)
        if not self.recognizer:
            self.observer.preparing(f"Preparing {self.recognition.model}")
            threads = min(_MAX_THREADS, count_usable_cores())
            self.recognizer = RecognizerConfig(
                locate_whisper(self.recognition.model), self.recognition.device, threads
            )
        return self.recognizer


@dataclass
class CallIngestor:
    store: Store
    run: Run
    expectations: ImportExpectations
    evaluator: CallEvaluator
    recording_analyzer: RecordingAnalyzer
    redaction_kinds: Collection[PiiKind]
    errors: list[BadInput]
    is_run_stored: bool = False
    """Whether the run is in the store."""
    _call_numbers: Iterator[int] = field(default_factory=lambda: count(1))

    async def ingest_batch(self, candidates: Sequence[ImportCandidate]) -> list[IngestResult]:
        """Redact, judge and store a batch. The calls' keys must be distinct."""
        with self.store.write_transaction() as rows:
            known = StoredCallIndex(rows, [candidate.call for candidate in candidates])
        unchanged, metadata_updates, unjudged = [], [], []
        for candidate in candidates:
            stored = known.find_duplicate(candidate.call)
            if not stored or (stored.outcome == "known" and is_more_complete(candidate.call, stored.call)):
                if call := await self._prepare_call(candidate, stored):
                    self._store_run()
                    call.id = stored.call.id if stored else f"{self.run.id}-{next(self._call_numbers)}"
                    unjudged.append((call, stored.run_id if stored else self.run.id))
            elif stored.outcome == "known" and merge_metadata(stored.call, candidate.call) != stored.call:
                metadata_updates.append(
                    candidate.call
                )  # the call has no id, so only its metadata can be stored
            else:
                unchanged.append(stored)
        judged = await judge_imported_calls(self.store, self.expectations, self.evaluator, unjudged)
        return unchanged + (
            ingest_calls(self.store, self.run, metadata_updates + judged)
            if metadata_updates or judged
            else []
        )

    async def _prepare_call(self, candidate: ImportCandidate, stored: IngestResult | None) -> Call | None:
        call = candidate.call
        assert call.origin
        if candidate.audio:
            try:
                return await self.recording_analyzer.analyze_recording(
                    call, candidate.audio, self.redaction_kinds
                )
            except BadInput as error:
                self.errors.append(error)
                if stored or not call.turns:
                    return None
                call.origin.recording_key = None
        return redact_call(call, self.redaction_kinds)

    def _store_run(self) -> None:
        if not self.is_run_stored:
            self.store.add_run(
                self.run, self.expectations.source.stored_text if self.expectations.suite_path else ""
            )
            self.is_run_stored = True
            store_prompt(self.expectations.source, self.store.folder_of(self.run.id))


async def judge_imported_calls(
    store: Store,
    expectations: ImportExpectations,
    evaluator: CallEvaluator,
    calls_with_run_ids: Sequence[tuple[Call, str]],
) -> list[Call]:
    """Judge (call, run id) pairs, with the judge model's concurrency."""
    scenario, secrets, judge = expectations.scenario, expectations.source.secrets, evaluator.models.judge
    evaluators = {
        run_id: replace(evaluator, run_directory=store.folder_of(run_id))
        for run_id in {call_run_id for _, call_run_id in calls_with_run_ids}
    }
    queue, judged = iter(enumerate(calls_with_run_ids)), {}

    async def judge_queued_calls() -> None:
        for index, (call, run_id) in queue:
            try:
                expectations.prepare_call(call)
                flac = Path(call.audio).read_bytes() if call.audio and evaluator.asr_pool else None
                call, _ = await evaluators[run_id].collect_evidence(call, scenario, flac, secrets)
                judged[index] = evaluator.judge_call(call, scenario, secrets)
            except Exception as error:  # otherwise one call would block its whole batch on every retry
                judged[index] = _mark_judge_error(
                    call, secrets.mask(report_error(error, log, f"evaluating call {call.id}"))
                )

    await asyncio.gather(*(judge_queued_calls() for _ in range(judge.concurrency if judge else 1)))
    return [judged[index] for index in range(len(calls_with_run_ids))]


def _mark_judge_error(call: Call, cause: str) -> Call:
    message = f"this call could not be judged: {cause}"
    finding = Finding(kind="rig_error", severity="error", message=message, origin="judge")
    return call.model_copy(update={"verdict": "error", "findings": [finding]})


_MAX_LISTED_IDS = 3


@dataclass
class Imported:
    run: Run
    """Holds the new and the enriched calls. If none is new, its id is that of an earlier run."""
    known: list[str] = field(default_factory=list)
    """The ids of the calls that had been imported before."""
    problems: list[str] = field(default_factory=list)
    """The location, cause and fix for each file or call that could not be imported."""
    duplicate_count: int = 0
    """How many of the calls that were read are further copies of another call in the same import."""


def finalize_import(
    ingestor: CallIngestor, results: list[IngestResult], skipped: Sequence[BadInput], *, is_complete: bool
) -> Imported:
    """Finalize the run. The notes added here describe this import, not the run, and are not stored."""
    run, store = ingestor.run, ingestor.store
    new = dict.fromkeys(result.call.id for result in results if result.outcome == "new")
    changed = dict.fromkeys(result.call.id for result in results if result.outcome in ("new", "richer"))
    latest = {result.call.id: result for result in results}
    run.status, run.ended_at = "finished" if is_complete else "interrupted", datetime.now(UTC)
    _summarize_run(run, [latest[call_id].call for call_id in new])
    if new:
        store.update_run(run)
    elif ingestor.is_run_stored:
        delete_empty_run(store, run.id)
    if results and not new:
        run.id = results[0].run_id
    if len(new) < len(changed):
        _summarize_run(run, [latest[call_id].call for call_id in changed])
    others = [result for call_id, result in latest.items() if call_id not in changed]
    run.notes += _build_notes(others, len(changed) - len(new), skipped)
    if duplicate_count := len(results) - len(latest):
        run.notes.append(f"Duplicates within this import, not stored separately: {duplicate_count:,}.")
    if is_complete:
        _enforce_retention(run, store)
        classify_calls(store, read_settings(find_settings()).quality)  # now, so that the first report is fast
    known = [result.call.id for result in others if result.outcome == "known"]
    return Imported(run, known, list(map(str, ingestor.errors)), duplicate_count)


def _summarize_run(run: Run, calls: list[Call]) -> None:
    """An empty run has the verdict "warn", because nothing was checked."""
    if len(agents := {call.origin.agent for call in calls if call.origin}) == 1:
        run.agent = agents.pop() or run.agent
    run.calls, run.scenarios, run.figures = calls, build_production_results(calls), compute_metrics(calls)
    verdict = get_worst_verdict(call.verdict for call in calls) if calls else "warn"
    run.verdict = verdict if run.status == "finished" else get_worst_verdict([verdict, "error"])


def _enforce_retention(run: Run, store: Store) -> None:
    """Erase expired calls, and replace any that this import added with their anonymized records."""
    if erased_ids := set(apply_retention(store).calls):
        run.calls = [store.load_call(call.id) if call.id in erased_ids else call for call in run.calls]
        run.scenarios = build_production_results(run.calls)
        run.notes.append(f"Forgotten, as older than retention_days in rig.toml: {len(erased_ids):,}.")


def _build_notes(
    others: list[IngestResult], enriched_count: int, skipped: Sequence[BadInput]
) -> Iterator[str]:
    if known := [result for result in others if result.outcome == "known"]:
        failed = sum(result.call.verdict == "fail" for result in known)
        ids = join_truncated([result.call.id for result in known], _MAX_LISTED_IDS)
        yield (
            f"Imported before, and not stored again: {len(known):,}, of which {failed:,} failed ({ids}).\n"
            f"To judge them again: rig judge {known[0].run_id} --suite SUITE"
        )
    if forgotten := len(others) - len(known):
        yield f"Forgotten before, and left out: {forgotten:,}."
    if enriched_count:
        yield f"Imported before, and now stored with more, in the runs that they were in: {enriched_count:,}."
    if skipped:
        yield f"Passed over, as no finished call: {len(skipped):,}. The first is {skipped[0]}"
