"""Creates the demo agent's pipecat transport for each protocol: carriers, plain PCM and WebRTC."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast
from uuid import uuid4
from weakref import WeakKeyDictionary

import aioice.ice
from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, Response, WebSocket, WebSocketDisconnect
from loguru import logger
from pipecat.frames.frames import AudioRawFrame, Frame, InputAudioRawFrame, InterruptionFrame
from pipecat.runner.types import RunnerArguments, SmallWebRTCRunnerArguments, WebSocketRunnerArguments
from pipecat.runner.utils import parse_telephony_websocket
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.serializers.exotel import ExotelFrameSerializer
from pipecat.serializers.plivo import PlivoFrameSerializer
from pipecat.serializers.protobuf import ProtobufFrameSerializer
from pipecat.serializers.telnyx import TelnyxFrameSerializer
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.serializers.vonage import VonageFrameSerializer
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport

PCM_RATE = 16000


class PcmSerializer(FrameSerializer):
    """Plain PCM over a websocket, for which pipecat has no serializer."""

    async def serialize(self, frame: Frame) -> str | bytes | None:
        if isinstance(frame, InterruptionFrame):
            return '{"type": "clear"}'
        return frame.audio if isinstance(frame, AudioRawFrame) else None

    async def deserialize(self, data: str | bytes) -> Frame | None:
        return InputAudioRawFrame(data, PCM_RATE, 1) if isinstance(data, bytes) else None


_EXOTEL_MIN_CHUNK_BYTES = 3200


class UnsupportedProtocolError(Exception):
    """The client's protocol is not one that the demo agent serves."""


@dataclass(frozen=True)
class CallDetails:
    call_id: str | None = None
    """The carrier's call id. None for Vonage, plain PCM and pipecat's own protocols."""
    parameters: Mapping[str, str] = field(default_factory=dict)


_details: WeakKeyDictionary[BaseTransport, CallDetails] = WeakKeyDictionary()


def set_call_details(transport: BaseTransport, details: CallDetails) -> None:
    _details[transport] = details


def get_call_details(transport: BaseTransport) -> CallDetails:
    """Return empty details for a transport that this module did not create."""
    return _details.get(transport, CallDetails())


async def create_transport(arguments: RunnerArguments) -> BaseTransport:
    if isinstance(arguments, SmallWebRTCRunnerArguments):
        parameters = arguments.body if isinstance(arguments.body, dict) else {}
        return _create_webrtc_transport(arguments.webrtc_connection, parameters)
    if not isinstance(arguments, WebSocketRunnerArguments):
        raise UnsupportedProtocolError("the demo agent takes calls over websockets and SmallWebRTC only")
    socket = arguments.websocket
    if arguments.transport_type == "websocket":
        return _create_websocket_transport(
            socket, ProtobufFrameSerializer(), CallDetails(None, dict(socket.query_params))
        )
    try:
        return await _create_carrier_transport(socket)
    except (ValueError, KeyError) as error:  # a binary message raises KeyError
        raise UnsupportedProtocolError(f"expected a carrier's start message: {error!r}") from error


def add_websocket_routes(app: FastAPI, serve: Callable[[BaseTransport], Awaitable[None]]) -> None:
    """pipecat's runner cannot detect Vonage or plain PCM from their messages, so each gets its own path."""

    async def answer_vonage(socket: WebSocket) -> None:
        await socket.accept()
        try:
            transport = _create_vonage_transport(socket, await socket.receive_json())
        except (ValueError, KeyError, WebSocketDisconnect) as error:
            logger.warning("Refused a call: expected Vonage's first message: {!r}", error)
            return
        await serve(transport)

    async def answer_pcm(socket: WebSocket) -> None:
        await socket.accept()
        details = CallDetails(None, dict(socket.query_params))
        await serve(
            _create_websocket_transport(socket, PcmSerializer(), details, audio_out_sample_rate=PCM_RATE)
        )

    app.add_api_websocket_route("/vonage", answer_vonage)
    app.add_api_websocket_route("/pcm", answer_pcm)


class _StartMessageRecorder:
    """Captures the start message, whose custom parameters pipecat discards for most carriers."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self.start: dict[str, Any] = {}

    async def iter_text(self) -> AsyncIterator[str]:
        while True:
            try:
                text = await self._socket.receive_text()
            except WebSocketDisconnect:
                return
            if "start" in (message := json.loads(text)):
                self.start = message
            yield text


async def _create_carrier_transport(socket: WebSocket) -> BaseTransport:
    recorder = _StartMessageRecorder(socket)
    carrier, call = await parse_telephony_websocket(cast(WebSocket, recorder))
    start, stream_id = recorder.start.get("start", {}), call.stream_id or ""
    parameters = start.get("customParameters") or start.get("custom_parameters") or {}
    settings = {}
    serializer: FrameSerializer
    # pipecat's own create_transport leaves auto_hang_up on, which calls the carrier's real API.
    match carrier:
        case "twilio":
            twilio = TwilioFrameSerializer.InputParams(auto_hang_up=False)
            serializer = TwilioFrameSerializer(stream_id, params=twilio)
        case "telnyx" if (law := start["media_format"]["encoding"]) in ("PCMU", "PCMA"):
            telnyx = TelnyxFrameSerializer.InputParams(auto_hang_up=False)
            serializer = TelnyxFrameSerializer(stream_id, law, law, params=telnyx)
        case "plivo":
            plivo = PlivoFrameSerializer.InputParams(auto_hang_up=False)
            serializer = PlivoFrameSerializer(stream_id, params=plivo)
            pairs = recorder.start.get("extra_headers", "").split(";")
            parameters = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
        case "exotel":
            rate = int(start["media_format"]["sample_rate"])
            exotel = ExotelFrameSerializer.InputParams(exotel_sample_rate=rate)
            serializer = ExotelFrameSerializer(stream_id, params=exotel)
            # The smallest number of 20 ms frames that meets Exotel's minimum message size.
            frame_count = -(-_EXOTEL_MIN_CHUNK_BYTES // (rate // 25))
            settings = {"audio_out_sample_rate": rate, "audio_out_10ms_chunks": 2 * frame_count}
        case _:
            raise UnsupportedProtocolError(f"pipecat has no serializer for this {carrier} stream")
    return _create_websocket_transport(socket, serializer, CallDetails(call.call_id, parameters), **settings)


def _create_vonage_transport(socket: WebSocket, connected: dict[str, str]) -> BaseTransport:
    rate = int(connected.pop("content-type").rpartition("=")[2])
    del connected["event"]
    serializer = VonageFrameSerializer(VonageFrameSerializer.InputParams(vonage_sample_rate=rate))
    frame_settings = {"audio_out_sample_rate": rate, "fixed_audio_packet_size": rate // 25}
    return _create_websocket_transport(socket, serializer, CallDetails(None, connected), **frame_settings)


def _create_websocket_transport(
    socket: WebSocket, serializer: FrameSerializer, details: CallDetails, **settings: Any
) -> BaseTransport:
    params = FastAPIWebsocketParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=serializer, **settings
    )
    transport = FastAPIWebsocketTransport(socket, params)
    set_call_details(transport, details)
    return transport


_SDP = "application/sdp"


def add_webrtc_routes(app: FastAPI, serve: Callable[[BaseTransport], Awaitable[None]]) -> None:
    """Serve plain SDP at /sdp. pipecat's runner serves SmallWebRTC at /api/offer."""
    # aioice otherwise listens on every address except loopback, and has no setting for it.
    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    calls: dict[str, SmallWebRTCConnection] = {}

    async def serve_connection(call: str, parameters: dict[str, str]) -> None:
        try:
            await serve(_create_webrtc_transport(calls[call], parameters))
        finally:
            del calls[call]

    @app.post("/sdp")
    async def answer_offer(request: Request, afterwards: BackgroundTasks) -> Response:
        offer = (await request.body()).decode(errors="replace")
        if not request.headers.get("content-type", "").startswith(_SDP):
            raise HTTPException(415, f"Send an offer as {_SDP}.")
        connection = SmallWebRTCConnection(ice_servers=[])
        try:
            if "m=audio" not in offer:
                raise ValueError("the SDP has no `m=audio` section")
            await connection.initialize(offer, "offer")
        except ValueError as error:
            await connection.pc.close()
            raise HTTPException(400, f"The offer cannot be used: {error}") from error
        call = uuid4().hex
        calls[call] = connection
        afterwards.add_task(serve_connection, call, dict(request.query_params))
        return Response(connection.pc.localDescription.sdp, 201, {"Location": f"/sdp/{call}"}, _SDP)

    @app.delete("/sdp/{call}")
    async def hang_up(call: str) -> None:
        if connection := calls.get(call):
            await connection.pc.close()


def _create_webrtc_transport(connection: SmallWebRTCConnection, parameters: dict[str, str]) -> BaseTransport:
    transport = SmallWebRTCTransport(
        connection, TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    )
    set_call_details(transport, CallDetails(None, parameters))
    return transport
