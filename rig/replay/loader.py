"""Loads the calls that a plan replays: imported calls by id or recording, or else audio files."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from rig.config import PiiKind, find_settings, read_settings
from rig.errors import BadInput
from rig.files import REPLAY_CACHE_DIRECTORY, create_scratch_directory, write_atomically
from rig.observer import Observer
from rig.privacy.redaction import redact_call
from rig.production.calls import compute_recording_key
from rig.record import Call, Ending
from rig.replay.excerpts import extract_caller_part
from rig.replay.original_call import OriginalCall, list_recorded_results
from rig.runner.plan import Plan
from rig.speech.analysis import RecognizerConfig
from rig.store.production import find_call_by_recording, load_production_call
from rig.store.store import Store
from rig.suite.hashing import compute_audio_hash
from rig.suite.loader import SuiteFile
from rig.suite.scenario import Replay, Scenario
from rig.suite.stubs import Stubs
from rig.wire.transport import AudioTransport
from rig.workers.asr_pool import create_asr_pool, start_asr_worker
from rig.workers.process import Worker
from rig.workers.rpc import Callback


async def load_original_calls(plan: Plan, store: Store, observer: Observer) -> dict[str, OriginalCall]:
    """Return them by scenario id. Raises BadInput, which lists every replay that cannot be made."""
    replays = {planned.scenario.id: planned for planned in plan.calls if planned.scenario.replay}
    originals, errors = {}, []
    async with aclosing(_RecordingAnalyzer(plan.source, store, observer)) as analyzer:
        for scenario_id, planned in replays.items():
            try:
                originals[scenario_id] = await _load_original_call(planned.scenario, plan, store, analyzer)
            except BadInput as error:
                errors.append(((*planned.key_path, "replay"), str(error)))
    plan.source.raise_validation_error(errors)
    return originals


async def _load_original_call(
    scenario: Scenario, plan: Plan, store: Store, analyzer: _RecordingAnalyzer
) -> OriginalCall:
    replay, needs_audio = scenario.resolved_replay, isinstance(plan.transport, AudioTransport)
    assert replay
    call = _find_imported_call(replay, store, needs_audio=needs_audio)
    if replay.tools == "recorded":
        _validate_recorded_tools(call, plan.source.suite.stubs)
    pii_types = tuple(sorted(read_settings(find_settings()).privacy.redact))
    path, channel = (Path(call.audio), 0) if call and call.audio else (replay.audio, replay.channel_index)
    is_redacted = bool(call and call.origin and set(pii_types) <= set(call.origin.redacted))
    if call and not is_redacted:
        call = redact_call(call, pii_types)
    if path and not (call and is_redacted and call.audio and any(turn.text for turn in call.caller_turns)):
        analyzed = await analyzer.analyze_recording(
            _AnalysisRequest(path, channel, scenario.language, pii_types)
        )
        call = (
            call.model_copy(update={"turns": analyzed.turns, "audio": analyzed.audio}) if call else analyzed
        )
    assert call
    recording = Path(call.audio) if call.audio and needs_audio else None
    part = await asyncio.to_thread(extract_caller_part, call.turns, replay.timing, recording)
    if not part.cues and replay.audio:
        raise BadInput(
            f"nobody speaks on the {replay.caller_channel} of {replay.audio}. Check caller_channel."
        )
    if not part.cues:
        raise BadInput(f"the caller says nothing in call {replay.call}. Name another.")
    return OriginalCall(call, part)


def _find_imported_call(replay: Replay, store: Store, *, needs_audio: bool) -> Call | None:
    """Return None if `replay.audio` was never imported. Raises BadInput."""
    name = (
        find_call_by_recording(store, compute_recording_key([replay.audio])) if replay.audio else replay.call
    )
    if not name:
        return None
    call = load_production_call(store, name)
    if call.origin and call.origin.forgotten:
        subject = (
            f"{replay.audio.name} is the recording of call {call.id}, which"
            if replay.audio
            else f"call {name}"
        )
        raise BadInput(f"{subject} has been forgotten, so it cannot be replayed. Remove this scenario.")
    if needs_audio and not call.audio and not replay.audio:
        fix = "Replay it on the chat transport, or make a script of its words with `rig cases from-call`."
        raise BadInput(f"call {name} has no recording. {fix}")
    return call


def _validate_recorded_tools(call: Call | None, stubs: Stubs | None) -> None:
    if not (results := list_recorded_results(call) if call else []):
        fix = "Name a call that was imported with its transcript, or remove `tools: recorded`."
        raise BadInput(f"no tool result is recorded for this call. {fix}")
    if missing := sorted({result.name for result in results} - (stubs.tools.keys() if stubs else set())):
        fix = "Add each under `stubs: {tools: …}`, with a `response` for requests that the recording lacks."
        raise BadInput(f"the call used tools that have no stub: {', '.join(missing)}. {fix}")


@dataclass(frozen=True)
class _AnalysisRequest:
    path: Path
    caller_channel: int
    language: str
    pii_types: tuple[PiiKind, ...]


class _RecordingAnalyzer:
    """Analyzes each recording once, and caches only redacted output. Its worker starts on a cache miss."""

    def __init__(self, source: SuiteFile, store: Store, observer: Observer) -> None:
        self._source, self._store, self._observer = source, store, observer
        self._worker: Worker | None = None

    async def analyze_recording(self, request: _AnalysisRequest) -> Call:
        """Always transcribes, because redaction needs the transcript. Raises BadInput."""
        settings = (
            request.caller_channel,
            request.language,
            request.pii_types,
            self._source.suite.recognition.model,
        )
        key = hashlib.sha256(
            f"{compute_audio_hash(request.path)} {settings} {version('voicerig')}".encode()
        ).hexdigest()
        directory = self._store.home / REPLAY_CACHE_DIRECTORY
        record_path, flac_path = directory / f"{key}.json", directory / f"{key}.flac"
        if not (record_path.exists() and flac_path.exists()):
            with ExitStack() as stack:
                with self._store.translate_errors():
                    scratch_directory = stack.enter_context(create_scratch_directory(self._store.home))
                call = await self._run_worker(request, temporary_path := Path(scratch_directory, "call.flac"))
                with self._store.translate_errors():
                    directory.mkdir(exist_ok=True)
                    write_atomically(flac_path, temporary_path.read_bytes())
                    write_atomically(record_path, call.model_dump_json().encode())
        return Call.model_validate_json(record_path.read_bytes()).model_copy(update={"audio": str(flac_path)})

    async def aclose(self) -> None:
        if self._worker:
            await self._worker.aclose()

    async def _run_worker(self, request: _AnalysisRequest, flac_path: Path) -> Call:
        async def show_progress(fraction: float) -> None:
            self._observer.preparing(f"Hearing {request.path.name}: {fraction:.0%}")

        worker = self._worker = self._worker or start_asr_worker()
        recognizer = (await create_asr_pool(worker, self._source, Observer())).recognizer
        await show_progress(0)
        return await worker.run_with_callback(
            _analyze_in_thread, show_progress, request, recognizer, flac_path
        )


async def _analyze_in_thread(
    send_progress: Callback[float, None],
    request: _AnalysisRequest,
    recognizer: RecognizerConfig,
    flac_path: Path,
) -> Call:
    """A worker job. The thread leaves the worker's event loop free to send progress."""
    loop = asyncio.get_running_loop()

    def report_progress(fraction: float) -> None:
        loop.call_soon_threadsafe(send_progress, fraction)

    return await asyncio.to_thread(_analyze_and_redact, request, recognizer, flac_path, report_progress)


def _analyze_and_redact(
    request: _AnalysisRequest,
    recognizer: RecognizerConfig,
    flac_path: Path,
    report_progress: Callable[[float], None],
) -> Call:
    from rig.production.audio.analysis import Recording, analyze_recording

    recording = Recording(request.path, caller_channel=request.caller_channel)
    analysis = analyze_recording(recording, recognizer, request.language, flac_path, progress=report_progress)
    call = Call(
        id="the recording",
        scenario="",
        scenario_hash="",
        source="imported",
        started_at=datetime.now(UTC),
        language=request.language,
        ended=Ending(by="unknown", reason="unknown", at_ms=analysis.duration_ms),
        turns=analysis.turns,
        notes=analysis.notes,
    )
    return redact_call(call, request.pii_types, flac_path, recognizer)
