"""The reference agent's server: `python -m rig.diagnostics.reference_agent DIRECTORY PORT`.

It reads its configuration from DIRECTORY, and appends one line per call to `answers.jsonl` there.
"""

import asyncio
import gc
import sys
import time
from dataclasses import asdict
from itertools import count
from math import inf
from pathlib import Path
from typing import cast

import orjson
import uvloop
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from rig.diagnostics.ground_truth import Pcm, ReferenceAgentConfig, Responder, load_agent_config
from rig.diagnostics.reference_protocols import SERIALIZERS, Serializer

_call_indices = count()
_serialized_clips: dict[tuple[type[Serializer], int | bytes], tuple[str, bytes]] = {}


def _serialize_frame(message: str | bytes) -> bytes:
    frame = (
        Frame(Opcode.TEXT, message.encode()) if isinstance(message, str) else Frame(Opcode.BINARY, message)
    )
    return frame.serialize(mask=False)


class _Connection(asyncio.Protocol):
    _serializer: Serializer

    def __init__(self, config: ReferenceAgentConfig, log: Path) -> None:
        self._config, self._log_path = config, log
        self._protocol = ServerProtocol()
        self._responder: Responder | None = None
        self._reply_count = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        arrived_s = time.monotonic()
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Request):
                self._serializer = SERIALIZERS[event.path.strip("/").partition("?")[0]](
                    self._config.rate, event.path
                )
                is_full = Responder.active_count >= (self._config.capacity or inf)
                should_reject = is_full and self._config.overloaded_delay_s is None
                self._protocol.send_response(
                    self._protocol.reject(429, "Too many calls")
                    if should_reject
                    else self._protocol.accept(event)
                )
                self._flush_protocol()  # the handshake must precede the greeting
            elif isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY):
                samples = self._serializer.deserialize_audio(bytes(event.data))
                if samples is not None and self._responder:
                    self._responder.receive_audio(samples, arrived_s)
            while self._serializer.replies:
                self._write_frames(_serialize_frame(self._serializer.replies.pop(0)))
            if not self._responder and self._serializer.call_id and self._protocol.state is State.OPEN:
                self._responder = Responder(self._config, self, next(_call_indices))
        self._flush_protocol()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._responder:
            self._responder.hang_up()
            record = {
                "call": self._serializer.call_id,
                "answers": list(map(asdict, self._responder.reply_timings)),
            }
            with self._log_path.open("ab") as file:
                file.write(orjson.dumps(record) + b"\n")

    def send_frame(self, frame: Pcm) -> None:
        reply_count = len(self._responder.reply_timings) if self._responder else 0
        if reply_count != self._reply_count:
            self._reply_count = reply_count
            self._serializer.begin_reply()
        if self._config.bed is None:
            self._write_frames(self._get_serialized_clip(frame.tobytes(), frame))
        else:
            self._write_frames(_serialize_frame(self._serializer.serialize_audio(frame)))

    def send_burst(self, reply_index: int) -> None:
        self._serializer.begin_reply()
        self._write_frames(self._get_serialized_clip(reply_index, self._config.replies[reply_index]))

    def clear_audio(self) -> None:
        self._write_frames(_serialize_frame(self._serializer.serialize_clear()))
        self._serializer.begin_reply()  # a client drops the rest of a cleared item, and noise must continue

    def _get_serialized_clip(self, cache_key: int | bytes, clip: Pcm) -> bytes:
        """Cached, since serializing for every call would delay the timestamps of the other calls."""
        serializer, key, size = self._serializer, (type(self._serializer), cache_key), self._config.rate // 50
        if key not in _serialized_clips:
            frames = (
                _serialize_frame(serializer.serialize_audio(clip[offset : offset + size]))
                for offset in range(0, len(clip), size)
            )
            _serialized_clips[key] = serializer.stream_id, b"".join(frames)
        stream_id, data = _serialized_clips[key]
        return data.replace(stream_id.encode(), serializer.stream_id.encode()) if stream_id else data

    def _write_frames(self, frames: bytes) -> None:
        if self._protocol.state is State.OPEN and not self._transport.is_closing():
            self._transport.write(frames)

    def _flush_protocol(self) -> None:
        if (data := self._protocol.data_to_send()) and not self._transport.is_closing():
            self._transport.write(b"".join(data))
            if not data[-1]:
                self._transport.close()


async def _serve_calls(directory: Path, port: int) -> None:
    config, log = load_agent_config(directory), directory / "answers.jsonl"
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(config, log), "127.0.0.1", port, backlog=1024)
    gc.disable()  # a GC pause would delay the timestamps
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve_calls(Path(sys.argv[1]), int(sys.argv[2])))
