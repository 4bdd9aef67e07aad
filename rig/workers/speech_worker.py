"""ASR and TTS for dynamic callers, in their own processes so that they never queue behind a finished call."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

from rig.caller.call_handle import ResponseRequest
from rig.speech.analysis import RecognizerConfig, analyze_audio, transcribe_live_speech
from rig.speech.live_transcript import LiveTranscript, TranscriptRequest
from rig.workers.process import Worker, count_usable_cores, lower_priority

_MAX_WORKERS = 4
"""Each runs a recognizer and a voice concurrently, with its own copy of both models."""
_NICENESS = 5
"""Between the call workers and background work, because a caller is waiting for the result."""

# Separate threads, so that recognition and synthesis do not queue behind each other.
_asr_thread, _tts_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)


def count_speech_workers(concurrent_callers: int) -> int:
    return min(concurrent_callers, _MAX_WORKERS, max(1, count_usable_cores() // 2))


class SpeechWorker:
    def __init__(self) -> None:
        self.recognizer: RecognizerConfig | None = None
        """Set once the model has been located, which happens while the process starts."""
        self.caller_count = 0
        self._worker = Worker("speech", _initialize_worker)

    async def transcribe_speech(self, request: TranscriptRequest, language: str) -> LiveTranscript:
        assert self.recognizer
        return await self._worker.run(_transcribe_speech, self.recognizer, request, language)

    async def run_function[*Args, R](self, function: Callable[[*Args], R], *args: *Args) -> R:
        """Run `function`, which may be a bound method, on the worker's TTS thread."""
        return cast(R, await self._worker.run(_run_function, function, args))

    async def aclose(self) -> None:
        await self._worker.aclose()


def add_turn_timings(query: ResponseRequest, language: str) -> ResponseRequest:
    """Replace the query's turns with those that the record will have, keeping the live transcripts."""
    assert query.capture
    transcripts = {turn.step: turn.text for turn in query.turns if turn.speaker == "agent"}
    turns = analyze_audio(query.capture, None, language).turns
    for turn in turns:
        if turn.speaker == "agent":
            turn.text = transcripts.pop(turn.step, "")
    return replace(query, turns=turns, capture=None)


def _initialize_worker() -> None:
    import rig.caller.synthesis  # noqa: F401

    lower_priority(increment=_NICENESS)


async def _transcribe_speech(
    recognizer: RecognizerConfig, request: TranscriptRequest, language: str
) -> LiveTranscript:
    return await asyncio.wrap_future(
        _asr_thread.submit(transcribe_live_speech, recognizer, request, language)
    )


async def _run_function(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return await asyncio.wrap_future(_tts_thread.submit(function, *args))
