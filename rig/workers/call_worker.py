"""The process that runs audio calls in real time, on this machine or on a cluster.

CallWorker and CallSlot are used in the runner. The functions below them run in the worker.
"""

import asyncio
import gc
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from rig.audio.codecs import MULAW
from rig.call.pacer import Pacer
from rig.call.session import CallCallbacks, CallSession
from rig.caller.call_handle import CallerRequest, ResponseFuture, TranscriptFuture
from rig.caller.script import Script
from rig.clock import now_ms
from rig.errors import BadInput, RigError
from rig.record import Turn
from rig.record.call import Caller
from rig.speech.analysis import AudioAnalysis, analyze_audio, warm_up_vad
from rig.speech.capture import CallCapture, PlayoutLog
from rig.speech.live_transcript import TranscriptRequest
from rig.speech.vad import VadState, compute_speech_probabilities
from rig.text.dialog_acts import ends_with_filler_phrase
from rig.text.turn_cues import contains_approximate_phrase
from rig.wire.events import Event, ToolRequest
from rig.wire.registry import find_audio_transport
from rig.wire.transport import CallRejectedError, Dial, DialFailed, DialStalledError
from rig.workers.process import HIGH_CONCURRENCY, Worker
from rig.workers.rpc import Callback, WorkerClient

DIAL_GAP_MS, _OVERLOADED_DIAL_GAP_MS = 7, 21
"""Calls that start together also speak and end together, so an overloaded worker spaces them out more."""
_HEALTH_CHECK_INTERVAL_MS = 100
_HEARTBEAT_INTERVAL_MS = 1000
_HEARTBEAT_TIMEOUT_MS = 3000
_HEARTBEAT_HISTORY_SIZE = 60
_MIN_STALL_MS = 200
_BASE_ANALYSIS_TIMEOUT_S = 5
_GC_BASE_THRESHOLD, _GC_OBJECTS_PER_CALL = 20_000, 1000
"""Under steady load the worker is never idle, so it also collects above this many allocations.

The count includes live objects, and a SIP call's objects outlive the call.
"""

type SessionRequest = Turn | TranscriptRequest | ToolRequest | CallerRequest
"""Sent to the runner: a turn to display, audio to transcribe, a tool call or a dynamic caller's query."""


@dataclass(frozen=True)
class WorkerConfig:
    transport: str
    connection: Dial
    ca_certificates: bytes | None
    """The contents of `agent.ca_file`, which a cluster's machine does not have."""
    has_untranscribed_calls: bool
    is_high_concurrency: bool


@dataclass(frozen=True)
class CallRequest:
    transport: str
    connection: Dial
    script: Script
    is_transcribed: bool
    reports_turns: bool
    """Whether the runner is notified of each caller turn as it begins."""


@dataclass(frozen=True)
class Heartbeat:
    at_ms: float = field(compare=False)
    is_overloaded: bool
    is_lagging: bool


class CallWorker:
    """Supervises one worker process, and tracks whether it can take another call."""

    def __init__(self, acquire_client: Callable[[], Awaitable[WorkerClient]]) -> None:
        """`acquire_client` is called again whenever the process is lost."""
        self.slots: dict[str, CallSlot] = {}
        """By carrier call id."""
        self.next_dial_ms = 0.0
        self.start_error: RigError | BadInput | None = None
        self.start_finished = asyncio.Event()
        self._acquire_client = acquire_client
        self._heartbeat: Heartbeat | None = None
        self._heartbeat_received_ms = 0.0
        self._heartbeat_delays_ms: deque[float] = deque(maxlen=_HEARTBEAT_HISTORY_SIZE)

    @property
    def is_running(self) -> bool:
        return self._heartbeat is not None

    @property
    def has_capacity(self) -> bool:
        """Below HIGH_CONCURRENCY, lag is not caused by the calls, so delaying more would not reduce it."""
        if not self._heartbeat:
            return False
        is_responsive = now_ms() - self._heartbeat_received_ms < _HEARTBEAT_TIMEOUT_MS
        return (is_responsive and not self._heartbeat.is_lagging) or len(self.slots) < HIGH_CONCURRENCY

    async def supervise(self, config: WorkerConfig) -> None:
        """Replace the process whenever it exits, until cancelled or a replacement fails to start."""
        while not self.start_error:
            try:
                self._client = await self._acquire_client()
                await self._client.run_with_callback(_serve_run, self._handle_heartbeat, config)
            except (RigError, BadInput) as error:
                self.start_error = None if self._heartbeat else error
            self._heartbeat = None
            self._heartbeat_delays_ms = deque(maxlen=_HEARTBEAT_HISTORY_SIZE)
        self.start_finished.set()

    def create_slot(self, call_id: str) -> CallSlot:
        assert self._heartbeat
        gap_ms = _OVERLOADED_DIAL_GAP_MS if self._heartbeat.is_overloaded else DIAL_GAP_MS
        self.next_dial_ms = now_ms() + gap_ms
        self.slots[call_id] = CallSlot(call_id, self._client, self._heartbeat_delays_ms)
        return self.slots[call_id]

    async def _handle_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._heartbeat_received_ms = heartbeat, now_ms()
        self._heartbeat_delays_ms.append(self._heartbeat_received_ms - heartbeat.at_ms)
        self.start_finished.set()


class CallSlot:
    """One call's handle on the worker process that runs it."""

    def __init__(self, call_id: str, client: WorkerClient, heartbeat_delays_ms: deque[float]) -> None:
        self.has_recording = False
        """Whether the worker holds a recording, which `pop_recording` must release."""
        self._call_id, self._client, self._heartbeat_delays_ms = call_id, client, heartbeat_delays_ms

    async def run_call(
        self, request: CallRequest, handle_request: Callable[[SessionRequest], Awaitable[Any]]
    ) -> tuple[CallCapture, Caller | None]:
        """Return the capture and a dynamic caller's record. Raises DialFailed. Cancelling hangs up."""
        capture, caller = await self._client.run_with_callback(_run_call, handle_request, request)
        # The fastest heartbeat gives the best estimate of a remote machine's clock offset.
        offset_ms = 0 if isinstance(self._client, Worker) else min(self._heartbeat_delays_ms)
        return replace(capture, zero_ms=capture.zero_ms + offset_ms), caller

    async def reserve_inbound_call(self, connection: Dial) -> None:
        await self._client.run(_reserve_inbound_call, connection)

    async def cancel_inbound_call(self, connection: Dial, reason: str) -> None:
        await self._client.run(_cancel_inbound_call, connection, reason)

    async def notify_session(self, event: Event | int) -> None:
        """Deliver an out-of-band event, or the call's current number of open stub requests."""
        with suppress(RigError):  # `run_call` reports a lost worker
            await self._client.run(_notify_session, self._call_id, event)

    async def analyze_audio(self, language: str) -> AudioAnalysis:
        """Analyze an untranscribed call on the worker's machine. The result omits the recording."""
        analysis = await self._client.run(_analyze_audio, self._call_id, language)
        self.has_recording = True
        return analysis

    async def pop_recording(self, *, discard: bool) -> bytes | None:
        return await self._client.run(_pop_recording, self._call_id, discard=discard)


@dataclass
class _WorkerState:
    ca_file: Path | None = None
    total_stall_ms: float = 0
    sessions: dict[str, tuple[CallSession, float]] = field(default_factory=dict)
    """Each call in progress with its start time, by carrier call id."""
    captures: dict[str, CallCapture] = field(default_factory=dict)
    recordings: dict[str, bytes] = field(default_factory=dict)
    analyzer: Worker | None = None
    is_analyzer_idle_only: bool = False
    analysis_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_state = _WorkerState()


def load_call_models() -> None:
    """Load the VAD and the lexicon now, because a first use during a call would delay its frames."""
    compute_speech_probabilities([(VadState(), MULAW.decode_frames([MULAW.encode_silence()]))])
    ends_with_filler_phrase("One moment.", "en")
    contains_approximate_phrase("For sales, press 1.", "for billing, press two", "en")


async def _serve_run(send_heartbeat: Callback[Heartbeat, None], config: WorkerConfig) -> None:
    """Prepare for a run's calls, then send heartbeats until cancelled."""
    gc.disable()  # a collection pauses every call for several frames, so `_run_session` schedules them
    with NamedTemporaryFile(suffix=".pem") as ca_file:
        Path(ca_file.name).write_bytes(config.ca_certificates or b"")
        _state.ca_file = Path(ca_file.name) if config.ca_certificates else None
        if config.has_untranscribed_calls and not _state.analyzer:
            _start_analyzer().lower_priority(idle_only=False)
        transport = find_audio_transport(config.transport)
        connection = replace(config.connection, ca_file=_state.ca_file)
        transport.codec(connection).encode_silence()
        transport.warm_up(connection)
        gc.freeze()
        if config.is_high_concurrency and _state.analyzer:
            await _state.analyzer.run(warm_up_vad)
            _state.analyzer.lower_priority(idle_only=True)
            _state.is_analyzer_idle_only = True
        await _send_heartbeats(send_heartbeat)


async def _send_heartbeats(send_heartbeat: Callback[Heartbeat, None]) -> None:
    pacer, last_sent = _get_pacer(asyncio.get_running_loop()), None
    while True:
        heartbeat = Heartbeat(now_ms(), pacer.is_overloaded, pacer.is_lagging)
        if (
            not last_sent
            or heartbeat != last_sent
            or heartbeat.at_ms - last_sent.at_ms > _HEARTBEAT_INTERVAL_MS
        ):
            send_heartbeat(last_sent := heartbeat)
        await asyncio.sleep(_HEALTH_CHECK_INTERVAL_MS / 1000)
        if (lag_ms := now_ms() - heartbeat.at_ms - _HEALTH_CHECK_INTERVAL_MS) > _MIN_STALL_MS:
            _state.total_stall_ms += lag_ms


@cache
def _get_pacer(loop: asyncio.AbstractEventLoop) -> Pacer:
    # The event loop's timers have 1 ms resolution, and would add 2 ms to every measurement.
    def set_timer(delay_ms: float) -> None:
        signal.setitimer(signal.ITIMER_REAL, max(delay_ms / 1000, 1e-6))

    pacer = Pacer(now_ms, set_timer)
    loop.add_signal_handler(signal.SIGALRM, pacer.tick)
    return pacer


async def _run_call(
    send_request: Callback[SessionRequest, Any], request: CallRequest
) -> tuple[CallCapture, Caller | None]:
    """An untranscribed call's capture is returned without its audio, which stays for `_analyze_audio`."""
    start_ms, earlier_stall_ms = now_ms(), _state.total_stall_ms
    request = replace(request, connection=replace(request.connection, ca_file=_state.ca_file))
    try:
        capture = await _run_session(send_request, request)
    except CallRejectedError:
        raise
    except DialFailed as error:
        stall_ms = _state.total_stall_ms - earlier_stall_ms
        if error.is_agents_fault and stall_ms > (now_ms() - start_ms) / 4:
            raise DialStalledError(
                f"the rig stalled for {stall_ms:.0f} ms as it dialled, so {error}"
            ) from None
        raise
    if not request.is_transcribed:
        _state.captures[request.connection.call_id] = capture
        capture = replace(capture, caller_frames=[], agent_pcm=b"", playout_log=PlayoutLog(), lags_ms=())
    return capture, request.script.dynamic_caller


async def _run_session(send_request: Callback[SessionRequest, Any], request: CallRequest) -> CallCapture:
    transport, call_id = find_audio_transport(request.transport), request.connection.call_id
    codec = transport.codec(request.connection)
    callbacks = _RpcCallbacks(send_request, request)
    pacer = _get_pacer(asyncio.get_running_loop())
    connection = await transport.connect(request.connection)
    session = CallSession(connection, codec, request.script, callbacks, pacer.vad_batch)
    try:
        zero_ms = pacer.add_session(session)

        def receive_event(event: Event, at_ms: float) -> None:
            session.receive_event(event, at_ms - zero_ms, pacer.get_lag_ms(at_ms))

        _state.sessions[call_id] = session, zero_ms
        connection.start(receive_event)
        await callbacks.ended.wait()
    finally:
        pacer.remove_session(session)
        _state.sessions.pop(call_id, None)
        await connection.close()
        if pacer.is_idle or gc.get_count()[0] > _GC_BASE_THRESHOLD + _GC_OBJECTS_PER_CALL * len(
            _state.sessions
        ):
            gc.collect()
    return session.finish_capture(zero_ms)


class _RpcCallbacks(CallCallbacks):
    def __init__(self, send_request: Callback[SessionRequest, Any], call_request: CallRequest) -> None:
        self.ended = asyncio.Event()
        self._send_request, self._call_request = send_request, call_request

    def on_turn_started(self, turn: Turn) -> None:
        if self._call_request.reports_turns:
            self._send_request(turn)

    def request_transcript(self, get_request: Callable[[], TranscriptRequest]) -> TranscriptFuture:
        if self._call_request.is_transcribed:
            return self._send_request(get_request())
        transcript: asyncio.Future[None] = asyncio.Future()
        transcript.set_result(None)
        return transcript

    def send_request(self, query: CallerRequest) -> ResponseFuture[Any]:
        return self._send_request(query)

    def run_tool(self, request: ToolRequest, send_result: Callable[[str, str], None]) -> None:
        def forward_output(output: asyncio.Future[str | None]) -> None:
            if not (output.cancelled() or output.exception() or self.ended.is_set()):
                send_result(request.id, output.result() or "")

        self._send_request(request).add_done_callback(forward_output)

    def on_call_ended(self) -> None:
        self.ended.set()


def _notify_session(call_id: str, event: Event | int) -> None:
    if call_id in _state.sessions:
        session, zero_ms = _state.sessions[call_id]
        if isinstance(event, int):
            session.set_pending_tool_count(event)
        else:
            session.receive_event(event, now_ms() - zero_ms)


async def _reserve_inbound_call(connection: Dial) -> None:
    from rig.wire.sip.inbound import reserve_inbound_call

    await reserve_inbound_call(connection)


async def _cancel_inbound_call(connection: Dial, reason: str) -> None:
    from rig.wire.sip.inbound import fail_inbound_call

    await fail_inbound_call(connection, reason)


async def _analyze_audio(call_id: str, language: str) -> AudioAnalysis:
    async with _state.analysis_lock:
        analysis = await _run_analyzer(_state.captures.pop(call_id), language)
    _state.recordings[call_id], analysis.flac = analysis.flac, b""
    return analysis


def _pop_recording(call_id: str, *, discard: bool) -> bytes | None:
    flac = _state.recordings.pop(call_id)
    return None if discard else flac


async def _run_analyzer(capture: CallCapture, language: str) -> AudioAnalysis:
    timeout_s = _BASE_ANALYSIS_TIMEOUT_S + (capture.ended.at_ms or 0) / 20_000
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s if _state.is_analyzer_idle_only else None):
            assert _state.analyzer
            return await _state.analyzer.run(analyze_audio, capture, None, language)
    _start_analyzer()  # other programs starve the idle-only process, and its priority cannot be raised
    return await _run_analyzer(capture, language)


def _start_analyzer() -> Worker:
    _state.analyzer, _state.is_analyzer_idle_only = Worker("audio analysis", warm_up_vad), False
    return _state.analyzer
