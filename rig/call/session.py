"""One audio call in progress: outbound frames, playout of the agent's audio, and turn taking.

A session has no clock, task or socket. The pacer and the transport's connection drive it.
"""

import json
import logging
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Literal, Protocol

from rig.audio.clip import Clip
from rig.audio.codecs import FRAME_MS, Codec
from rig.call.playout import JITTER_MS, OutboundAudio, Playout
from rig.caller.call_handle import CALLER_ERROR, CallerRequest, ResponseFuture, TranscriptFuture
from rig.caller.script import Script
from rig.caller.synthesis import Utterance
from rig.logs import report_error
from rig.record import Ending, Finding, Turn
from rig.record.judgement import Severity
from rig.speech.analysis import extract_speech
from rig.speech.capture import CallCapture
from rig.speech.live_transcript import TranscriptRequest
from rig.speech.vad import HOP_MS, StreamingVad, VadBatch
from rig.suite.scenario import Scenario
from rig.wire.events import Audio, Clear, Event, Fault, HangUp, Mark, ToolRequest, Transfer
from rig.wire.transport import Line

log = logging.getLogger(__name__)

MAX_UNUSABLE_MESSAGES = 100
"""One unusable message is a warning, as at a carrier. This many end the call."""
_MAX_WARNINGS = 5
_DEDUPLICATION_PREFIX_LENGTH = 40


class FaultLog:
    """Deduplicates and limits a call's warnings, however many faults the agent causes."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._seen_prefixes: set[str] = set()
        self._unusable_count = 0

    def add_fault(self, fault: Fault, at_ms: int | None) -> bool:
        """Return whether the call must end."""
        self._unusable_count += fault.unusable
        if self._unusable_count == MAX_UNUSABLE_MESSAGES:
            fault = Fault(
                f"{MAX_UNUSABLE_MESSAGES} messages could not be used. The last: {fault.message}", fatal=True
            )
        prefix = fault.message[:_DEDUPLICATION_PREFIX_LENGTH]
        ends_call = fault.fatal or fault.is_setup
        if ends_call or (prefix not in self._seen_prefixes and len(self._seen_prefixes) < _MAX_WARNINGS):
            self._seen_prefixes.add(prefix)
            self.findings.append(fault_to_finding(fault, at_ms))
        return ends_call


def fault_to_finding(fault: Fault, at_ms: int | None = None) -> Finding:
    if fault.is_setup:
        return Finding(kind="setup", severity="error", at_ms=at_ms, message=fault.message)
    severity: Severity = "fail" if fault.fatal else "warn"
    return Finding(kind=fault.kind, severity=severity, at_ms=at_ms, message=fault.message)


_END_CALL_TOOL = {
    "name": "end_call",
    "description": "Hang up, once the conversation is over and you have said goodbye.",
    "parameters": {"type": "object", "properties": {}},
}
_TRANSFER_CALL_TOOL = {
    "name": "transfer_call",
    "description": "Transfer the caller to a person or another line.",
    "parameters": {
        "type": "object",
        "properties": {"to": {"type": "string", "description": "A number or a name."}},
    },
}


def list_call_control_tools(scenario: Scenario) -> list[dict[str, Any]]:
    """Return the hang-up and transfer tools for a model, if an expectation mentions that action."""
    kinds = {kind for _, expect in scenario.list_expectations() for kind, _ in expect.list_checks()}
    return [_END_CALL_TOOL] * ("hangs_up" in kinds) + [_TRANSFER_CALL_TOOL] * bool(
        kinds & {"transfers", "transfers_to"}
    )


def parse_call_control(request: ToolRequest) -> HangUp | Transfer | None:
    if request.name == _END_CALL_TOOL["name"]:
        return HangUp()
    if request.name != _TRANSFER_CALL_TOOL["name"]:
        return None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return Transfer(str(json.loads(request.arguments)["to"]))
    return Transfer("")


MAX_BACKLOG_MS = 600_000
"""Twilio's limit."""
_MIN_UNPLAYED_AUDIO_MS = 200
_TRANSCRIPTION_PADDING_MS = 200


class CallCallbacks(Protocol):
    """What a session needs from outside the real-time loop. No method may block."""

    def on_turn_started(self, turn: Turn) -> None: ...
    def request_transcript(self, get_request: Callable[[], TranscriptRequest]) -> TranscriptFuture: ...
    def send_request(self, request: CallerRequest) -> ResponseFuture[Any]: ...
    def run_tool(self, request: ToolRequest, send_result: Callable[[str, str], None]) -> None: ...
    def on_call_ended(self) -> None: ...


class CallSession:
    def __init__(
        self, connection: Line, codec: Codec, script: Script, callbacks: CallCallbacks, vad_batch: VadBatch
    ) -> None:
        self.agent = StreamingVad(vad_batch)
        self.now_ms = 0
        self.ended: Ending | None = None
        self.pending_tool_count = 0
        self.tool_began_ms = self.tool_ended_ms = -inf
        self._connection, self._codec, self._callbacks = connection, codec, callbacks
        self._playout = Playout(codec.rate)
        self._outbound_audio = OutboundAudio(codec, script.gap, self._playout)
        self._lags_ms = array("f")
        self._turns: list[Turn] = []
        self._faults = FaultLog()
        self._conversation = script.run_conversation(self)
        self._next_advance_ms: float = 0
        self._pending_ending: HangUp | Transfer | None = None

    def send_frame(self, lag_ms: float) -> bool:
        if self.ended:
            return False
        self._lags_ms.append(lag_ms)
        self.now_ms += FRAME_MS
        try:
            if self._outbound_audio.has_echo:
                self._connection.catch_up()
            for frame in self._outbound_audio.pop_due_frames(self.now_ms):
                self._connection.send_audio(frame)
        except Exception as error:
            self._abort_call(error)
        return self.now_ms >= self._next_advance_ms

    def advance(self) -> None:
        try:
            self._connection.catch_up()
            if self.ended:
                return
            self._acknowledge_marks(self.now_ms)
            if self._pending_ending and self.now_ms >= self._playout.end_ms:
                self.receive_event(self._pending_ending, self.now_ms)
                return
            self._run_vad()
            wake_ms = next(self._conversation) or inf
            self._next_advance_ms = min(wake_ms, self.agent.processed_ms + HOP_MS, self._playout.next_mark_ms)
        except StopIteration as finished:
            by: Literal["rig", "caller"] = "rig" if finished.value == CALLER_ERROR else "caller"
            self._end_call(Ending(by=by, reason=finished.value, at_ms=self.now_ms))
        except Exception as error:
            self._abort_call(error)

    def receive_event(self, event: Event, at_ms: float, lag_ms: float = 0) -> None:
        if self.ended:
            return
        match event:
            case Audio():
                self._playout.enqueue_audio(
                    self._playout.resample_audio(event.pcm, event.rate),
                    at_ms,
                    gate=self.agent.gate,
                    lag_ms=lag_ms,
                )
                if self._playout.end_ms - at_ms > MAX_BACKLOG_MS:
                    self.receive_event(
                        Fault("the agent flooded the line with over 10 minutes of audio", fatal=True), at_ms
                    )
            case Mark():
                self._playout.enqueue_mark(event.name)
                self._acknowledge_marks(at_ms)
                self._next_advance_ms = min(self._next_advance_ms, self._playout.next_mark_ms)
            case Clear():
                self._acknowledge_marks(at_ms)
                dropped_ms = max(0, self._playout.end_ms - at_ms)
                self._connection.cleared(self._playout.clear(at_ms), dropped_ms)
            case Fault():
                if self._faults.add_fault(event, round(at_ms)):
                    by: Literal["rig", "agent"] = "rig" if event.is_setup else "agent"
                    self._end_call(Ending(by=by, reason=self._faults.findings[-1].kind, at_ms=round(at_ms)))
            case ToolRequest():
                self._pending_ending = self._pending_ending or parse_call_control(event)
                if not self._pending_ending:
                    self._callbacks.run_tool(event, self._connection.answer_tool)
            case Transfer():
                self._report_unplayed_audio(at_ms)
                self._end_call(Ending(by="agent", reason="transfer", at_ms=round(at_ms), target=event.target))
            case HangUp():
                self._report_unplayed_audio(at_ms)
                self._end_call(Ending(by="agent", reason="hang_up", at_ms=round(at_ms)))

    def set_pending_tool_count(self, count: int) -> None:
        if count < self.pending_tool_count:
            self.tool_ended_ms = self.now_ms
        elif count > self.pending_tool_count:
            self.tool_began_ms = self.now_ms
        self.pending_tool_count = count

    def finish_capture(self, zero_ms: float = 0) -> CallCapture:
        assert self.ended and self.ended.at_ms is not None
        end_ms = self.ended.at_ms
        self._conversation.close()  # it references this session, and the worker rarely collects cycles
        # A stall just before the hang-up delays frames that are never sent, so record that lag here.
        self._lags_ms.append(max(0, end_ms - self.now_ms - FRAME_MS))
        if (fault := self._connection.hindsight()) and self._faults.add_fault(fault, None):
            self.ended = Ending(by="rig", reason="setup", at_ms=end_ms)
        return self._create_capture(zero_ms, self.ended, end_ms)

    def snapshot_capture(self) -> CallCapture:
        return self._create_capture(
            0, Ending(by="caller", reason="under_way", at_ms=self.now_ms), self.now_ms
        )

    def _create_capture(self, zero_ms: float, ended: Ending, end_ms: int) -> CallCapture:
        return CallCapture(
            codec=self._codec,
            zero_ms=zero_ms,
            caller_frames=self._outbound_audio.frames,
            caller_turns=[_truncate_turn(turn, end_ms) for turn in self._turns if turn.span[0] <= end_ms],
            agent_pcm=self._playout.get_recording(end_ms),
            agent_rate=self._playout.rate,
            playout_log=self._playout.get_log(),
            lags_ms=self._lags_ms,
            findings=self._faults.findings,
            notes=self._connection.notes,
            ended=ended,
            ringing=self._connection.ringing,
        )

    def begin_turn(self, turn: Turn, utterance: Utterance) -> None:
        self._outbound_audio.enqueue_utterance(utterance)
        self._turns.append(turn)
        self._callbacks.on_turn_started(turn)

    def enqueue_utterance(self, utterance: Utterance) -> None:
        self._outbound_audio.enqueue_utterance(utterance)

    def send_request(self, request: CallerRequest) -> ResponseFuture[Any]:
        return self._callbacks.send_request(request)

    def set_echo(self, gain_db: float | None, delay_ms: int) -> None:
        self._outbound_audio.set_echo(gain_db, delay_ms)

    def send_dtmf(self, key: str) -> None:
        self._connection.press(key)

    def request_transcript(
        self, spans: Sequence[Sequence[float]], *, is_opening: bool = False, is_required: bool = False
    ) -> TranscriptFuture:
        def get_speech() -> Clip:
            zero_ms = max(0, spans[0][0] - _TRANSCRIPTION_PADDING_MS)
            track = self._playout.get_clip(zero_ms, self.now_ms)
            assert track
            return extract_speech(track, [(start - zero_ms, end - zero_ms) for start, end in spans])

        return self._callbacks.request_transcript(
            lambda: TranscriptRequest(get_speech(), is_opening, is_required)
        )

    def report_finding(self, finding: Finding) -> None:
        self._faults.findings.append(finding)

    def _run_vad(self) -> None:
        while (end_ms := self.agent.processed_ms + HOP_MS) <= self.now_ms and not self.agent.is_waiting:
            if self.now_ms - JITTER_MS < self._playout.end_ms < end_ms:
                return  # the rest of this window may still arrive within JITTER_MS
            self.agent.process_audio(self._playout.get_clip(self.agent.processed_ms, end_ms))

    def _acknowledge_marks(self, at_ms: float) -> None:
        for name in self._playout.pop_reached_marks(at_ms):
            self._connection.played(name)

    def _report_unplayed_audio(self, at_ms: float) -> None:
        unplayed_ms = self._playout.end_ms - at_ms
        unplayed = (
            self._playout.get_clip(at_ms, at_ms + min(unplayed_ms, 5000))
            if unplayed_ms > _MIN_UNPLAYED_AUDIO_MS
            else None
        )
        if unplayed and unplayed.power > self.agent.gate:
            message = f"the agent left with {unplayed_ms / 1000:.1f} s of its audio unplayed, and never heard"
            self.report_finding(Finding(kind="cut_off", severity="warn", at_ms=round(at_ms), message=message))

    def _abort_call(self, error: Exception) -> None:
        """End only this call, because the pacer also serves others."""
        self.report_finding(
            Finding(
                kind="rig_error",
                severity="error",
                at_ms=self.now_ms,
                message=report_error(error, log, "the call session"),
            )
        )
        self._end_call(Ending(by="rig", reason="rig_error", at_ms=self.now_ms))

    def _end_call(self, ending: Ending) -> None:
        self.ended = ending
        self._callbacks.on_call_ended()


def _truncate_turn(turn: Turn, end_ms: int) -> Turn:
    if turn.span[1] <= end_ms:
        return turn
    spans = [(start, min(end, end_ms)) for start, end in turn.spans if start < end_ms]
    return turn.model_copy(update={"end_ms": end_ms, "spans": spans})
