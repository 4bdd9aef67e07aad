"""Imports production calls from files as a run, or from a webhook for later judging. No agent is dialled."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, closing
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import Any

from rig.config import PiiKind
from rig.errors import BadInput
from rig.files import create_scratch_directory
from rig.logs import open_run_log
from rig.observer import Observer
from rig.privacy.redaction import redact_call
from rig.production.calls import DEFAULT_LABELS, LANGUAGE_TAG, CallLabels, build_call, has_unique_id
from rig.production.discovery import CandidateReader, ImportFiles
from rig.production.formats import parse_json_export
from rig.production.ingestion import (
    CallIngestor,
    Imported,
    KeyResolver,
    RecordingAnalyzer,
    assign_payload_key,
    finalize_import,
    judge_imported_calls,
)
from rig.production.runs import create_import_run, load_expectations, resolve_redaction_kinds
from rig.production.transcript import NotACallError, Transcript
from rig.record import Call, Finding, Run
from rig.runner.call_setup import SecretRegistry
from rig.runner.evaluator import CallEvaluator
from rig.runner.models import open_models
from rig.store.ingestion import IngestResult, batch_without_duplicates, ingest_calls, update_run_verdict
from rig.store.production import CallFilter, list_production_calls
from rig.store.store import Store
from rig.store.tables import PRODUCTION
from rig.workers.asr_pool import create_asr_pool, start_asr_worker

Paths = str | Path | Iterable[str | Path]

_BATCH_SIZE = 250
_JUDGE_BATCH_SIZE = 16


def import_calls(paths: Paths, **options: Any) -> Imported:
    """Import recordings and transcripts from files or directories. See `import_calls_async` for options."""
    return asyncio.run(import_calls_async(paths, **options))


async def import_calls_async(
    paths: Paths,
    *,
    suite: str | Path | None = None,
    agent: str | None = None,
    language: str | None = None,
    caller_channel: int = 0,
    redact: Collection[str] | None = None,
    transcribe: bool = True,
    label: str | None = None,
    home: str | Path | None = None,
    observer: Observer | None = None,
) -> Imported:
    """`redact` adds to the list in `rig.toml`. A cancelled import retains stored calls and can be rerun."""
    observer, redaction_kinds = observer or Observer(), resolve_redaction_kinds(redact)
    if language and not LANGUAGE_TAG.fullmatch(language):
        raise BadInput(f"language {language!r:.40} is not a language tag. Write it as en, or as pt-BR.")
    if caller_channel not in (0, 1):
        raise BadInput(f"there is no channel {caller_channel}. The caller's is 0 (left) or 1 (right).")
    expectations = load_expectations(Path(suite) if suite else None)
    source, labels = expectations.source, expectations.create_labels(agent, language)
    observer.preparing("Looking for files")
    files = ImportFiles(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    if files.get_unclaimed_recordings() and redaction_kinds and not transcribe:
        fix = "Drop --no-transcribe, or add `--redact none` to store the recordings with all that was said."
        raise BadInput(
            f"{' and '.join(redaction_kinds)} are redacted by their words, which need transcribing. {fix}"
        )
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(home)))
        models = await stack.enter_async_context(open_models(source, store.home))
        asr_pool = None
        if transcribe and files.get_unclaimed_recordings() and expectations.needs_phrase_verification:
            worker = await stack.enter_async_context(aclosing(start_asr_worker()))
            asr_pool = await create_asr_pool(worker, source, observer)
        run = create_import_run(expectations, labels, models, label)
        run_log = stack.enter_context(open_run_log())
        run_log.start_writing(store.folder_of(run.id), SecretRegistry(source.secrets.with_inherited).mask_log)
        run.options = {} if transcribe else {"transcribe": False}
        with store.translate_errors():
            scratch_directory = (
                stack.enter_context(create_scratch_directory(store.home))
                if files.get_unclaimed_recordings()
                else None
            )
        recording_analyzer = RecordingAnalyzer(
            source.suite.recognition if transcribe else None, caller_channel, scratch_directory, observer
        )
        evaluator = CallEvaluator(source, expectations.hooks, models, asr_pool, store.folder_of(run.id))
        ingestor = CallIngestor(
            store, run, expectations, evaluator, recording_analyzer, redaction_kinds, files.errors
        )
        candidates, results, is_complete = CandidateReader(files, labels), [], False
        try:
            for batch in batch_without_duplicates(
                KeyResolver(store, redaction_kinds).assign_keys(candidates),
                lambda candidate: candidate.call,
                _JUDGE_BATCH_SIZE if models.judge else _BATCH_SIZE,
            ):
                results += await ingestor.ingest_batch(batch)
                observer.preparing(
                    f"Importing: {candidates.files_read:,} of {files.total_count:,} files read"
                )
                await asyncio.sleep(0)  # cancellation point
            is_complete = True
        finally:
            run.tokens = models.get_token_usage()
            run.models |= (
                {"recognizer": source.suite.recognition.model} if recording_analyzer.recognizer else {}
            )
            imported = finalize_import(ingestor, results, candidates.skipped, is_complete=is_complete)
            if results or candidates.skipped:
                observer.run_ended(run)
    return imported


_PENDING_MESSAGE = "this call has been stored, and has yet to be judged"


class CallInbox:
    """Stores webhook calls. Thread-safe: calls that arrive concurrently are written in one batch."""

    def __init__(
        self, store: Store, redaction_kinds: Collection[PiiKind], labels: CallLabels = DEFAULT_LABELS
    ) -> None:
        self._store, self._redaction_kinds, self._labels = store, redaction_kinds, labels
        self._queue: deque[tuple[Call, Future[IngestResult]]] = deque()
        self._write_lock = Lock()

    def ingest_payload(self, data: Any) -> list[IngestResult]:
        """Redact and durably store the calls in parsed JSON.

        Return [] for a message that is not a finished call. If any call is invalid, raise BadInput and
        store nothing.
        """
        return [result.result() for result in self.store_calls(self.prepare_calls(data))]

    def prepare_calls(self, data: Any) -> list[Call]:
        """Parse and redact one payload, without storing it."""
        now = datetime.now(UTC)
        calls = []
        for transcript in _parse_transcripts(data):
            call = build_call(transcript, self._labels, "", None, now)
            redacted_call = redact_call(call, self._redaction_kinds)
            if not has_unique_id(transcript):
                assign_payload_key(call, redacted_call)
            calls.append(_mark_pending(redacted_call))
        return calls

    def store_calls(self, calls: list[Call]) -> list[Future[IngestResult]]:
        """Store prepared calls from any number of payloads. Every returned future is already done."""
        now, entries = datetime.now(UTC), [(call, Future[IngestResult]()) for call in calls]
        self._queue.extend(entries)
        with self._write_lock:
            if not all(result.done() for _, result in entries):
                self._write_batch([self._queue.popleft() for _ in range(len(self._queue))], now)
        return [result for _, result in entries]

    def _write_batch(self, entries: list[tuple[Call, Future[IngestResult]]], now: datetime) -> None:
        for agent, agent_entries in groupby(sorted(entries, key=_get_agent_name), _get_agent_name):
            calls, results = zip(*agent_entries, strict=True)
            try:
                outcomes = ingest_calls(self._store, _create_daily_run(agent, now), calls)
            except Exception as error:  # propagate to every waiting thread
                for result in results:
                    result.set_exception(error)
            else:
                for result, outcome in zip(results, outcomes, strict=True):
                    result.set_result(outcome)


def _get_agent_name(entry: tuple[Call, Future[IngestResult]]) -> str:
    return (entry[0].origin and entry[0].origin.agent) or ""


def _parse_transcripts(data: Any) -> Iterator[Transcript]:
    for result in parse_json_export(data):
        if isinstance(result, NotACallError):
            continue
        if isinstance(result, BadInput):
            raise result
        if not result.is_call:
            raise BadInput("this call has no turns. Send it with its transcript.")
        yield result


async def judge_pending_calls(
    store: Store, suite: str | Path | None = None, *, limit: int = 200
) -> list[Call]:
    """Judge up to `limit` of the newest pending webhook calls. Repeat until the result is empty."""
    if not (pending_rows := list_production_calls(store, CallFilter(is_pending=True), limit=limit)):
        return []
    expectations = load_expectations(Path(suite) if suite else None)
    stored = [store.load_call(row.call_id) for row in pending_rows]
    async with open_models(expectations.source, store.home) as models:
        evaluator = CallEvaluator(expectations.source, expectations.hooks, models, None, store.home)
        calls_with_run_ids = [
            (call.model_copy(deep=True), row.run_id) for call, row in zip(stored, pending_rows, strict=True)
        ]
        judged = await judge_imported_calls(store, expectations, evaluator, calls_with_run_ids)
    updated = []
    with store.exclusive_transaction() as rows:
        for original, call in zip(stored, judged, strict=True):
            current = rows.load_call_for_update(call.id)
            # The call may have been reviewed, erased, judged or delivered again during judging.
            if (
                current.origin
                and current.origin.pending
                and _get_conversation(current) == _get_conversation(original)
            ):
                call.review, call.origin = (
                    current.review,
                    current.origin.model_copy(update={"pending": False}),
                )
                rows.update_call(call)
                updated.append(call)
        for run_id in sorted({row.run_id for row in pending_rows}):
            update_run_verdict(rows, run_id)
    return updated


def _get_conversation(call: Call) -> object:
    return call.turns, call.tool_calls, call.ended


def _mark_pending(call: Call) -> Call:
    assert call.origin
    call.origin.pending, call.verdict = True, "warn"
    call.findings = [Finding(kind="not_checked", severity="warn", message=_PENDING_MESSAGE, origin="judge")]
    return call


def _create_daily_run(agent: str, now: datetime) -> Run:
    return Run(
        id=f"{now:%Y%m%d}-000000-{hashlib.sha256(agent.encode()).hexdigest()[:6]}",
        suite="webhook",
        agent=agent,
        transport=PRODUCTION,
        reason="import",
        seed=0,
        verdict="warn",
        status="finished",
        started_at=now,
    )
