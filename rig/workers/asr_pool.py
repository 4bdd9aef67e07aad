"""The processes that analyze and transcribe finished calls, and verify phrases."""

import asyncio
from contextlib import suppress
from pathlib import Path

from rig.errors import BadInput, RigError
from rig.observer import Observer
from rig.record.turn import PhraseVerification
from rig.speech.analysis import (
    AudioAnalysis,
    RecognizerConfig,
    analyze_audio,
    transcribe_live_speech,
    warm_up_recognizer,
    warm_up_vad,
)
from rig.speech.capture import CallCapture
from rig.speech.live_transcript import LiveTranscript, TranscriptRequest
from rig.speech.verification import RecognizerPair, VerificationRequest, verify_phrases_in_thread
from rig.speech.whisper_models import DEFAULT_WHISPER, locate_whisper
from rig.suite.loader import SuiteFile
from rig.workers.process import HIGH_CONCURRENCY, Worker, count_spare_cores, count_usable_cores

_MAX_LIVE_TRANSCRIPTIONS = 2
_MAX_WORKERS = 8
"""Each has its own copy of the model."""
_MAX_BACKLOG_PER_WORKER = 4


def start_asr_worker() -> Worker:
    return Worker("ASR", warm_up_vad)


async def _analyze_in_thread(
    capture: CallCapture, recognizer: RecognizerConfig, language: str
) -> AudioAnalysis:
    """Run in a thread, so that a call in progress does not wait for a finished call's analysis."""
    return await asyncio.to_thread(analyze_audio, capture, recognizer, language)


class AsrWorkerPool:
    """Starts with the given worker, which its creator closes, and adds others as the backlog grows."""

    def __init__(self, primary_worker: Worker, recognizers: RecognizerPair, observer: Observer) -> None:
        self.recognizer = recognizers.primary
        self.backlog = 0
        """The number of captures that are queued or being analyzed."""
        self._primary_worker, self._recognizers, self._observer = primary_worker, recognizers, observer
        self._extra_workers: list[Worker] = []
        self._max_extra_workers = 0
        # Captures queue here and not in a worker, so a live transcription competes with at most one.
        self._idle_workers: asyncio.Queue[Worker] = asyncio.Queue()
        self._idle_workers.put_nowait(primary_worker)
        self._is_high_concurrency = False
        self._verification_lock = asyncio.Lock()
        self._live_transcription_count = 0
        self._load_task: asyncio.Task[None] | None = None

    async def prepare_model(self, concurrency: int, call_worker_count: int) -> None:
        """Load the recognizer, in the background if it is the default model and a core is spare.

        Any other model may be invalid, which must be reported before the first call.
        """
        self._is_high_concurrency = concurrency >= HIGH_CONCURRENCY
        is_default = (self._recognizers.primary_name, self.recognizer.device) == (DEFAULT_WHISPER, "cpu")
        if is_default and not self._is_high_concurrency and count_spare_cores(call_worker_count) > 1:
            self._load_task = asyncio.create_task(self._load_model())
        else:
            await self._load_model()
        if self.recognizer.device == "cpu":
            worker_count = count_spare_cores(call_worker_count) // self.recognizer.threads
            self._max_extra_workers = min(_MAX_WORKERS, worker_count) - 1

    async def analyze_audio(self, capture: CallCapture, language: str) -> AudioAnalysis:
        self.backlog += 1
        try:
            self._add_worker_if_behind()
            worker = await self._idle_workers.get()
            try:
                return await worker.run(_analyze_in_thread, capture, self.recognizer, language)
            except RigError:  # a worker that exited restarts, and the capture is intact
                return await worker.run(_analyze_in_thread, capture, self.recognizer, language)
            finally:
                self._idle_workers.put_nowait(worker)
        finally:
            self.backlog -= 1

    async def verify_phrases(
        self, queries: list[VerificationRequest], flac: bytes, language: str, clip_stem: Path
    ) -> list[PhraseVerification]:
        async def show_status(status: str) -> None:
            self._observer.preparing(status)

        async with self._verification_lock:
            return await self._primary_worker.run_with_callback(
                verify_phrases_in_thread, show_status, self._recognizers, queries, flac, language, clip_stem
            )

    async def transcribe_live_speech(self, request: TranscriptRequest, language: str) -> LiveTranscript:
        """Transcribe for a waiting caller. The text is None if it would come too late to be used."""
        is_required = request.is_required or (request.is_opening and not self._is_high_concurrency)
        if self._live_transcription_count >= _MAX_LIVE_TRANSCRIPTIONS and not is_required:
            return LiveTranscript()
        self._live_transcription_count += 1
        try:
            with suppress(RigError, BadInput):  # `analyze_audio` reports the same error after the call
                return await self._primary_worker.run(
                    transcribe_live_speech, self.recognizer, request, language
                )
            return LiveTranscript()
        finally:
            self._live_transcription_count -= 1

    async def aclose(self) -> None:
        if self._load_task:
            self._load_task.cancel()
            await asyncio.gather(self._load_task, return_exceptions=True)  # each call has reported any error
        await asyncio.gather(*(worker.aclose() for worker in self._extra_workers))

    async def _load_model(self) -> None:
        await self._primary_worker.run(warm_up_recognizer, self.recognizer)
        self._primary_worker.lower_priority(idle_only=self._is_high_concurrency)

    def _add_worker_if_behind(self) -> None:
        extra_count = len(self._extra_workers)
        if extra_count < self._max_extra_workers and self.backlog > _MAX_BACKLOG_PER_WORKER * (
            1 + extra_count
        ):
            self._extra_workers.append(worker := start_asr_worker())
            worker.lower_priority(idle_only=self._is_high_concurrency)
            self._idle_workers.put_nowait(worker)


async def create_asr_pool(worker: Worker, source: SuiteFile, observer: Observer) -> AsrWorkerPool:
    """Locate or download the suite's recognizers. Raises BadInput."""
    recognition = source.suite.recognition

    async def locate_model(setting: str, model: str) -> Path:
        observer.preparing(f"Preparing {model}")
        try:
            return await asyncio.to_thread(locate_whisper, model)
        except BadInput as error:
            source.raise_validation_error([(("recognition", setting), str(error))])
            raise

    model_directory = await locate_model("model", recognition.model)
    if recognition.second_model:  # reports a mistyped name now, and not at the first inconclusive phrase
        await locate_model("second_model", recognition.second_model)
    recognizer = RecognizerConfig(
        model_directory, recognition.device, max(1, min(4, count_usable_cores() // 2))
    )
    return AsrWorkerPool(
        worker, RecognizerPair(recognizer, recognition.model, recognition.verification_model), observer
    )
