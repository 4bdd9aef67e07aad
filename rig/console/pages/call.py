"""The call page, and the routes for a call's recording, waveform peaks and phrase reviews."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import fastapi
import soundfile
from fastapi import Header, HTTPException, Query
from fastapi.responses import FileResponse, HTMLResponse, Response, StreamingResponse
from pydantic import BaseModel

from rig.analysis.gate import list_review_items, store_decision
from rig.console.project import Project
from rig.console.web import Page, ProjectDependency, Visit
from rig.errors import BadInput
from rig.record import Call
from rig.record.call import ReviewDecision
from rig.report.html.call_view import CallView, Recording, compute_peaks, read_recording_info
from rig.store.production import is_production_call
from rig.store.queries import locate_call

page = Page("Calls")


class ReviewRequest(BaseModel, extra="forbid"):
    decision: ReviewDecision


def build_call_view(
    project: Project, call: Call, *, turn: int | None = None, ms: int | None = None
) -> CallView:
    """Build the `call_view` macro's input. It opens at `turn` or `ms`, or else at the worst finding."""
    path, recording = project.resolve_stored_file(call.audio), None
    if path and (recording_info := read_recording_info(path)):
        base = f"/api/calls/{quote(call.id, safe='')}"
        peaks = [f"{base}/peaks/{part}" for part in range(recording_info.parts)]
        recording = Recording(f"{base}/audio.wav", peaks, recording_info)
    return CallView(call, recording, open_at_turn=turn, open_at_ms=ms)


@page.api.get("/calls/{call_id}")
def find_call(project: ProjectDependency, call_id: str) -> Call:
    """A call, in the format of `--json`."""
    try:
        return project.store.load_call(call_id)
    except BadInput as error:
        raise HTTPException(404, str(error)) from None


@page.api.get("/calls/{call_id}/audio.flac", response_class=FileResponse)
def get_flac_audio(project: ProjectDependency, call_id: str) -> FileResponse:
    """The stored FLAC recording, with the caller on the first channel."""
    path = _find_recording(project, call_id)
    return FileResponse(path, media_type="audio/flac", filename=path.name, content_disposition_type="inline")


@page.api.get("/calls/{call_id}/audio.wav", response_class=Response)
def get_wav_audio(
    project: ProjectDependency,
    call_id: str,
    range_header: Annotated[str | None, Header(alias="range")] = None,
    sec_fetch_dest: Annotated[str | None, Header(include_in_schema=False)] = None,
) -> Response:
    """The recording as WAV, for a player. Supports range requests."""
    return build_wav_response(
        _find_recording(project, call_id), range_header, is_for_player=sec_fetch_dest == "audio"
    )


@page.api.get("/calls/{call_id}/peaks/{part}", response_class=Response)
def get_peaks(
    project: ProjectDependency, call_id: str, part: Annotated[int, fastapi.Path(ge=0, le=10**5)]
) -> Response:
    """Waveform peaks for two minutes of the recording: one byte per channel for each 10 ms."""
    return Response(
        compute_peaks(_find_recording(project, call_id), part), media_type="application/octet-stream"
    )


@page.api.put("/calls/{call_id}/reviews/{expectation_index}")
def review_phrase(
    project: ProjectDependency, call_id: str, expectation_index: int, request: ReviewRequest
) -> Call:
    """Record whether the agent said an inconclusive forbidden phrase. The verdicts and the gate follow."""
    store_decision(project.store, find_call(project, call_id).id, expectation_index, request.decision)
    return find_call(project, call_id)


@page.api.get("/calls/{call_id}/reviews/{expectation_index}/clips/{clip_index}", response_class=FileResponse)
def get_review_clip(
    project: ProjectDependency, call_id: str, expectation_index: int, clip_index: int
) -> FileResponse:
    """The audio of an inconclusive phrase. `clip_index` is an index into its review's `segments`."""
    for item in list_review_items([find_call(project, call_id)]):
        if item.expectation_index == expectation_index and 0 <= clip_index < len(item.review.segments):
            clip = item.get_clip_path(item.review.segments[clip_index])
            if clip and (path := project.resolve_stored_file(str(clip))):
                return FileResponse(path, media_type="audio/wav")
    raise HTTPException(404, f"expectation {expectation_index} of call {call_id} has no clip {clip_index}.")


@page.html.get("/calls/{call_id}")
def render_call(
    visit: Visit,
    call_id: str,
    t: Annotated[float | None, Query(ge=0, le=10**6)] = None,
    turn: Annotated[int | None, Query(ge=0)] = None,
) -> HTMLResponse:
    project, call = visit.project, find_call(visit.project, call_id)
    run_id, previous_id, next_id = locate_call(project.store, call_id)
    original = call.replayed.call_id if call.replayed else None
    return visit.render(
        "call.html",
        view=build_call_view(project, call, turn=turn, ms=None if t is None else round(t * 1000)),
        run=project.store.load(run_id, with_calls=False),
        review_items=list_review_items([call]),
        previous_call_id=previous_id,
        next_call_id=next_id,
        is_production=is_production_call(project.store, call_id),
        wrong={answer.turn: answer for answer in (call.review.wrong if call.review else ())},
        original=original if original and is_production_call(project.store, original) else None,
    )


def _find_recording(project: Project, call_id: str) -> Path:
    if not (
        (path := project.resolve_stored_file(find_call(project, call_id).audio)) and read_recording_info(path)
    ):
        raise HTTPException(404, f"call {call_id} has no recording.")
    return path


_RANGE_HEADER = re.compile(r"bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))")
_WAV_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
_SAMPLE_BYTES = 2
_BLOCK_FRAMES = 2**16
_MAX_OPEN_RANGE_BYTES = 2**19
"""The cap on an open-ended range. A browser would buffer megabytes; given less, it requests more later."""


def build_wav_response(path: Path, range_header: str | None, *, is_for_player: bool) -> Response:
    """Serve a FLAC file as WAV, decoding only the requested range.

    Chromium fails to seek in parts of a FLAC file, while in WAV a time maps to a byte offset.
    As HTTP allows, a `Range` header that is not a single span gets the complete file.
    """
    info = soundfile.info(path)
    frame_bytes = _SAMPLE_BYTES * info.channels
    size = _WAV_HEADER.size + info.frames * frame_bytes
    start, end, headers = 0, size, {"Accept-Ranges": "bytes"}
    if range_match := _RANGE_HEADER.fullmatch(range_header or ""):
        first, last, suffix_length = range_match.groups()
        start, end = (
            int(first) if first else max(0, size - int(suffix_length)),
            min(int(last or size) + 1, size),
        )
        if start >= end:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        end = min(end, start + _MAX_OPEN_RANGE_BYTES) if is_for_player and first and not last else end
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    format_chunk = (
        16,
        1,
        info.channels,
        info.samplerate,
        info.samplerate * frame_bytes,
        frame_bytes,
        8 * _SAMPLE_BYTES,
    )
    header = _WAV_HEADER.pack(
        b"RIFF", size - 8, b"WAVE", b"fmt ", *format_chunk, b"data", size - _WAV_HEADER.size
    )
    headers["Content-Length"] = str(end - start)
    return StreamingResponse(
        _stream_wav_range(path, header, start, end), 206 if range_match else 200, headers, "audio/wav"
    )


def _stream_wav_range(path: Path, header: bytes, start: int, end: int) -> Iterator[bytes]:
    yield header[start:end]
    start, end = max(0, start - len(header)), end - len(header)
    with soundfile.SoundFile(path) as file:
        frame, frame_offset = divmod(start, _SAMPLE_BYTES * file.channels)
        file.seek(frame)
        while start < end and (block := file.read(_BLOCK_FRAMES, "int16").tobytes()):
            yield (chunk := block[frame_offset : frame_offset + end - start])
            start, frame_offset = start + len(chunk), 0
