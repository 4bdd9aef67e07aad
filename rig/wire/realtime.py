"""The `realtime` transport: a websocket client of the OpenAI Realtime protocol."""

import asyncio
from binascii import b2a_base64
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from rig.audio.codecs import G711, MULAW, Pcm16, SampleCodec
from rig.clock import now_ms
from rig.wire.dialect import Dialect, DialectConnection, WebSocketTransport, from_json, to_json
from rig.wire.events import Audio, Clear, Event, Fault, Listener, ToolRequest
from rig.wire.transport import Dial, Line, Route
from rig.wire.websocket import Message, WebSocket


@dataclass
class _Segment:
    item_id: str
    start: int
    """Offset in samples from the start of the item, like `end`."""
    end: int


@dataclass
class QueuedAudio:
    """The conversation items' audio that was enqueued for playout since the last `Clear`."""

    rate: int
    streaming_item_ids: set[str] = field(default_factory=set)
    """Ids of the items whose audio is still streaming."""
    _segments: list[_Segment] = field(default_factory=list)
    _sample_counts: dict[str, int] = field(default_factory=dict)

    def add_samples(self, item_id: str, sample_count: int) -> None:
        start = self._sample_counts.get(item_id, 0)
        self._sample_counts[item_id] = start + sample_count
        self.streaming_item_ids.add(item_id)
        if self._segments and self._segments[-1].item_id == item_id:
            self._segments[-1].end += sample_count
        else:
            self._segments.append(_Segment(item_id, start, start + sample_count))

    def compute_played_ms(self, dropped_ms: float) -> dict[str, int]:
        """Return the played duration of each truncated item, rounded down: servers reject an overshoot."""
        played_samples = {
            item_id: self._sample_counts[item_id] for item_id in sorted(self.streaming_item_ids)
        }
        dropped_samples = round(dropped_ms * self.rate / 1000)
        for segment in reversed(self._segments):
            if dropped_samples <= 0:
                break
            played_samples[segment.item_id] = max(segment.start, segment.end - dropped_samples)
            dropped_samples -= segment.end - segment.start
        return {item_id: samples * 1000 // self.rate for item_id, samples in played_samples.items()}


# `event_id` values of client events. A server error quotes the id of the event that caused it.
SESSION_EVENT_ID, CANCEL_EVENT_ID, FOLLOW_UP_EVENT_ID = "rig_session", "rig_cancel", "rig_follow_up"
ACTIVE_RESPONSE_ERROR = "conversation_already_has_active_response"

_IGNORED_ERROR_CODES = ("response_cancel_not_active", ACTIVE_RESPONSE_ERROR)
_CHECK_KEY = "Check `agent.bearer_token` and `agent.headers`."
_CHECK_MODEL = "Check `agent.model`."
_FIXES = {
    "invalid_api_key": _CHECK_KEY,
    "authentication_error": _CHECK_KEY,
    "permission_error": _CHECK_KEY,
    "insufficient_quota": "Check the account's quota.",
    "rate_limit_exceeded": "Make fewer calls at once.",
    "inference_rate_limit_exceeded": "Make fewer calls at once.",
    "model_not_found": _CHECK_MODEL,
    "invalid_model": _CHECK_MODEL,
    "missing_model": _CHECK_MODEL,
}


def classify_server_error(
    error: Mapping[str, Any], description: str, *, is_first: bool = False
) -> list[Fault]:
    """`description` prefixes the fault, as in "a response failed". `is_first`: no session has opened yet."""
    code, error_type, event_id, parameter = (
        str(error.get(name)) for name in ("code", "type", "event_id", "param")
    )
    if code in _IGNORED_ERROR_CODES or event_id == CANCEL_EVENT_ID:
        return []
    explanation = " ".join(str(error.get("message") or error.get("code") or "no reason given").split())
    explanation = explanation[:300].rstrip(".")
    fix = _FIXES.get(code) or _FIXES.get(error_type)
    if not fix and error_type != "server_error":
        if parameter == "session.type":
            fix = "The server expects the beta protocol. Use its current URL, with no OpenAI-Beta header."
        elif event_id == SESSION_EVENT_ID or parameter.startswith("session"):
            fix = "Check `agent.parameters`, `agent.codec` and the stubs' schemas."
        elif is_first:
            fix = "Check `agent.url`, `agent.model` and `agent.bearer_token`."
    if fix:
        return [Fault(f"the Realtime server refused the call: {explanation}. {fix}", is_setup=True)]
    return [Fault(f"{description}: {explanation}")]


def build_wrong_server_fault(evidence: str) -> Fault:
    return Fault(
        f"this is not a Realtime server: {evidence}. Check `agent.url` and `agent.transport`.", fatal=True
    )


def get_audio_format(dial: Dial) -> dict[str, Any]:
    if dial.codec in ("pcmu", "pcma"):
        return {"type": f"audio/{dial.codec}"}
    return {"type": "audio/pcm", "rate": 24000}


def build_session(dial: Dial) -> dict[str, Any]:
    session: dict[str, Any] = {
        "type": "realtime",
        "audio": {
            "input": {"format": get_audio_format(dial), "turn_detection": {"type": "server_vad"}},
            "output": {"format": get_audio_format(dial)},
        },
    }
    if dial.prompt is not None:
        session["instructions"] = dial.prompt
    if dial.tools:
        session["tools"] = [
            {"type": "function"} | {name: value for name, value in tool.items() if value is not None}
            for tool in dial.tools
        ]
    return _merge_deep(session, dial.request_fields)


def can_be_interrupted(dial: Dial) -> bool:
    match build_session(dial):
        case {"audio": {"input": {"turn_detection": {"interrupt_response": False}}}}:
            return False
    return True


def validate_session(dial: Dial) -> str | None:
    """Return an error message if `agent.parameters` would make a voice call impossible."""
    match build_session(dial):
        case {"audio": {"input": {"turn_detection": None | {"create_response": False}}}}:
            return "`agent.parameters` stops the server from answering by itself. Leave `turn_detection` on."
        case {"output_modalities": ["text"]}:
            return "`agent.parameters` asks for replies without audio. Use the chat transport for text."
        case {"audio": {"input": {"format": input_format}, "output": {"format": output_format}}}:
            if input_format == output_format == get_audio_format(dial):
                return None
    return "`agent.parameters` changes the audio format. Choose that with `agent.codec`."


def _merge_deep(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in overrides.items():
        are_mappings = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = _merge_deep(base[name], value) if are_mappings else value
    return merged


_EVENT_PREFIXES = ("session.", "conversation.", "response.", "input_audio_buffer.", "rate_limits.")
_SESSION_TIMEOUT_MS = 5000
"""Shorter than the reply timeout, so that a non-Realtime server is not reported as a silent agent."""


class RealtimeDialect(Dialect):
    def __init__(self, dial: Dial, codec: SampleCodec) -> None:
        super().__init__(dial, codec)
        self.has_session = False
        self._can_be_interrupted = can_be_interrupted(dial)
        self._active_response_ids: set[str] = set()
        self._cancelled_response_ids: set[str] = set()
        self._queued_audio = QueuedAudio(codec.rate)
        # A batch is fully deserialized before playout handles its first `Clear`, so several can be pending.
        self._pending_clears: deque[QueuedAudio] = deque()
        self._seen_tool_call_ids: set[str] = set()
        self._pending_tool_call_ids: set[str] = set()
        self._needs_follow_up = self._is_caller_speaking = False

    def opening(self) -> Sequence[Message]:
        update = _serialize_event(
            "session.update", event_id=SESSION_EVENT_ID, session=build_session(self.dial)
        )
        return (update, _serialize_event("response.create")) if self.dial.speaks_first else (update,)

    def audio(self, frame: bytes) -> Sequence[Message]:
        return (
            f'{{"type":"input_audio_buffer.append","audio":"{b2a_base64(frame, newline=False).decode()}"}}',
        )

    def cleared(self, marks: list[str], dropped_ms: float) -> Sequence[Message]:
        played_ms_by_item = (
            self._pending_clears.popleft().compute_played_ms(dropped_ms) if self._pending_clears else {}
        )
        # OpenAI rejects truncation at 0 ms, so an item with no played audio is deleted.
        return [
            _serialize_event(
                "conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=played_ms
            )
            if played_ms
            else _serialize_event("conversation.item.delete", item_id=item_id)
            for item_id, played_ms in played_ms_by_item.items()
            if item_id
        ]

    def ending(self, event: Event) -> Sequence[Event]:
        return (event if self.has_session else build_wrong_server_fault("it left without opening a session"),)

    def answer_tool(self, request_id: str, output: str) -> Sequence[Message]:
        self._pending_tool_call_ids.discard(request_id)
        self._needs_follow_up = True
        item = {"type": "function_call_output", "call_id": request_id, "output": output}
        return [_serialize_event("conversation.item.create", item=item), *self._request_follow_up()]

    def read(self, message: Message) -> Sequence[Event]:
        match event := from_json(message):
            case {"type": "error"}:
                return self._read_error(event["error"] if isinstance(event.get("error"), dict) else event)
            case {"type": str(name)}:
                self.has_session = self.has_session or name.startswith(_EVENT_PREFIXES)
                return self._read_event(event)
        if not self.has_session:
            return (build_wrong_server_fault(f"it began with {message!r:.80}"),)
        return (Fault(f"expected a JSON event with a type, got {message!r:.100}", unusable=True),)

    def _read_event(self, event: dict[str, Any]) -> Sequence[Event]:
        match event:
            case {"type": "response.output_audio.delta" | "response.audio.delta"}:
                return self._read_delta(event)
            case {"type": "response.output_audio.done" | "response.audio.done", "item_id": str(item_id)}:
                self._queued_audio.streaming_item_ids.discard(item_id)
            case {"type": "input_audio_buffer.speech_started"}:
                self._is_caller_speaking = True
                return self._interrupt_responses() if self._can_be_interrupted else ()
            case {"type": "input_audio_buffer.speech_stopped"}:
                self._is_caller_speaking = False
                # Unless a response is active, the server now creates one itself, with the tool outputs.
                self._needs_follow_up &= bool(self._active_response_ids)
            case {"type": "response.created", "response": {"id": str(response_id)}}:
                self._active_response_ids.add(response_id)
            case {"type": "response.output_item.done", "item": item}:
                return self._extract_tool_requests([item])
            case {"type": "response.done", "response": dict(response)}:
                return self._read_response_done(response)
            case {
                "type": "session.updated",
                "session": {"audio": {"output": {"format": {"type": output_type}}}},
            }:
                if output_type != (requested_type := get_audio_format(self.dial)["type"]):
                    error_message = (
                        f"the Realtime server speaks {output_type!s:.40}, not {requested_type}. "
                        "Change `agent.codec`."
                    )
                    return (Fault(error_message, is_setup=True),)
        return ()

    def _read_delta(self, event: dict[str, Any]) -> Sequence[Event]:
        if not isinstance(payload := event.get("delta"), str):
            return (Fault(f"a {event['type']} event has no audio in `delta`", unusable=True),)
        if str(event.get("response_id")) in self._cancelled_response_ids:
            return ()
        events = self.read_base64_audio(payload)
        if isinstance(audio := events[0], Audio) and audio.pcm:
            self._queued_audio.add_samples(str(event.get("item_id") or ""), len(audio.pcm) // 2)
        return events

    def _interrupt_responses(self) -> Sequence[Event]:
        # OpenAI has already cancelled and returns a harmless error. Other servers need the request.
        for response_id in self._active_response_ids - self._cancelled_response_ids:
            self.replies.append(
                _serialize_event("response.cancel", event_id=CANCEL_EVENT_ID, response_id=response_id)
            )
        self._cancelled_response_ids |= self._active_response_ids
        self._pending_clears.append(self._queued_audio)
        self._queued_audio = QueuedAudio(self.codec.rate)
        self._trailing_byte = b""
        return (Clear(),)

    def _read_response_done(self, response: dict[str, Any]) -> Sequence[Event]:
        self._active_response_ids.discard(str(response.get("id")))
        if not self._active_response_ids:
            self._queued_audio.streaming_item_ids.clear()
        output = response.get("output")
        events = self._extract_tool_requests(output if isinstance(output, list) else [])
        match response:
            case {"status": "failed", "status_details": {"error": dict(error)}}:
                events += classify_server_error(error, "a response failed")
            case {"status": "failed"}:
                events += classify_server_error({}, "a response failed")
            case {"status": "incomplete", "status_details": {"reason": str(reason)}}:
                events.append(Fault(f"the server cut a response short: {reason:.60}", "cut_off"))
        self.replies += self._request_follow_up()
        return events

    def _read_error(self, error: dict[str, Any]) -> Sequence[Event]:
        if error.get("code") == ACTIVE_RESPONSE_ERROR and error.get("event_id") == FOLLOW_UP_EVENT_ID:
            self._needs_follow_up = True  # the active response began before the tool outputs arrived
        return classify_server_error(error, "the server reported an error", is_first=not self.has_session)

    def _extract_tool_requests(self, items: list[Any]) -> list[Event]:
        """Skip duplicates: both `response.output_item.done` and `response.done` list each tool call."""
        requests: list[Event] = []
        for item in items:
            match item:
                case {"status": "incomplete" | "in_progress"}:
                    continue
                case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
                    if call_id not in self._seen_tool_call_ids:
                        self._seen_tool_call_ids.add(call_id)
                        self._pending_tool_call_ids.add(call_id)
                        requests.append(ToolRequest(call_id, name, str(item.get("arguments") or "{}")))
        return requests

    def _request_follow_up(self) -> list[Message]:
        if (
            not self._needs_follow_up
            or self._pending_tool_call_ids
            or self._active_response_ids
            or self._is_caller_speaking
        ):
            return []
        self._needs_follow_up = False
        return [_serialize_event("response.create", event_id=FOLLOW_UP_EVENT_ID)]


def _serialize_event(name: str, **fields: object) -> str:
    return to_json({"type": name, **fields})


class _RealtimeConnection(DialectConnection):
    """Reports a fatal fault if the server opens no session before the timeout."""

    _dialect: RealtimeDialect
    _session_timer: asyncio.TimerHandle | None = None

    def start(self, listener: Listener) -> None:
        def on_timeout() -> None:
            if not self._dialect.has_session:
                listener(build_wrong_server_fault(f"it opened no session within {timeout_ms} ms"), now_ms())

        timeout_ms = min(_SESSION_TIMEOUT_MS, self._dialect.dial.connect_timeout_ms)
        self._session_timer = asyncio.get_running_loop().call_later(timeout_ms / 1000, on_timeout)
        super().start(listener)

    async def close(self) -> None:
        if self._session_timer:
            self._session_timer.cancel()
        await super().close()


class Realtime(WebSocketTransport):
    dialect = RealtimeDialect
    sample_rates = (24000,)
    codecs = ("pcm", "pcmu", "pcma")
    keys = None
    options = frozenset({"model"})

    def check(self, dial: Dial) -> str | None:
        return validate_session(dial)

    def codec(self, dial: Dial) -> SampleCodec:
        return {"pcmu": MULAW, "pcma": G711("ALAW")}.get(dial.codec or "", Pcm16(self.sample_rates[0]))

    def rate(self, dial: Dial) -> int:
        return self.codec(dial).rate

    async def route(self, dial: Dial) -> Route:
        url = urlsplit(dial.url)
        if not dial.model or "model" in parse_qs(url.query):
            return Route(dial)
        query = "&".join(filter(None, [url.query, urlencode({"model": dial.model})]))
        return Route(replace(dial, url=url._replace(query=query).geturl()))

    async def connect(self, dial: Dial) -> Line:
        dialect = RealtimeDialect(dial, self.codec(dial))
        return _RealtimeConnection(await WebSocket.open(dial, dial.headers), dialect)
