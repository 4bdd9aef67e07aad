"""The demo's order taker behind a strict Realtime server: `python -m tests.support.realtime_agent PORT`."""

import asyncio
import json
import sys
import time
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
from openai.types.realtime import RealtimeClientEvent, RealtimeServerEvent
from pydantic import BaseModel, TypeAdapter
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from rig.audio.clip import Clip
from rig.audio.codecs import G711, MULAW, Pcm16
from rig.demo.orders import GREETING, OrderTaker, Reply
from rig.speech.vad import CHUNK_MS, VadState, compute_speech_probabilities, load_vad_model

CODECS = {"audio/pcm": Pcm16(24000), "audio/pcmu": MULAW, "audio/pcma": G711("ALAW")}
START_MS, SILENCE_MS, PADDING_MS = 96, 500, 300
DELTA_MS, TIMES_REAL_TIME, SENTENCE_PAUSE_MS = 200, 4, 200
_CLIENT, _SERVER = TypeAdapter(RealtimeClientEvent), TypeAdapter(RealtimeServerEvent)
_ids = count()


def parse_client_event(text):
    """Raises ValueError unless the event and all its fields are valid in OpenAI's SDK types."""
    _reject_unknown_fields(_CLIENT.validate_json(text, strict=True))
    return json.loads(text)


def serialize_server_event(name, /, **fields):
    text = json.dumps({"type": name, "event_id": f"event_{next(_ids)}", **fields})
    _reject_unknown_fields(_SERVER.validate_json(text, strict=True))
    return text


def _reject_unknown_fields(value):
    if isinstance(value, BaseModel):
        if value.model_extra:
            raise ValueError(f"Unknown parameters: {sorted(value.model_extra)}")
        value = [field for _, field in value]
    if isinstance(value, list):
        for part in value:
            _reject_unknown_fields(part)


class TurnDetector:
    """Detects the start and end of turns in the caller's audio."""

    def __init__(self):
        self.pcm = bytearray()
        self.processed_ms = self.start_ms = 0
        self.is_speaking = False
        self._vad_state, self._transition_ms = VadState(), 0

    def get_clip(self, start_ms, end_ms, rate):
        return Clip.from_pcm16(self.pcm[start_ms * rate // 500 : end_ms * rate // 500], rate)

    def iter_state_changes(self, rate):
        """Yields each time that `is_speaking` changes."""
        while (self.processed_ms + CHUNK_MS) * rate // 500 <= len(self.pcm):
            chunk = self.get_clip(self.processed_ms, self.processed_ms + CHUNK_MS, rate)
            self.processed_ms += CHUNK_MS
            is_speech = bool(np.max(compute_speech_probabilities([(self._vad_state, chunk)])[0]) > 0.5)
            self._transition_ms = 0 if is_speech == self.is_speaking else self._transition_ms + CHUNK_MS
            if self._transition_ms >= (SILENCE_MS if self.is_speaking else START_MS):
                self.is_speaking, self._transition_ms = is_speech, 0
                if is_speech:
                    self.start_ms = max(0, self.processed_ms - START_MS - PADDING_MS)
                yield


class Session:
    def __init__(self, socket, speech, models):
        self.socket, self.speech, self.models = socket, speech, models
        self.input = self.output = CODECS["audio/pcm"]
        self.turn_detector, self.order = TurnDetector(), OrderTaker()
        self.sent_ms = {}
        self.response_id = self.response_task = None

    async def run(self):
        with suppress(ConnectionClosed):
            await self.send_event("session.created", session={"type": "realtime"})
            try:
                async for text in self.socket:
                    await self.handle_event(parse_client_event(text))
            except ValueError as error:
                # OpenAI would continue, but closing makes the test fail visibly.
                await self.send_error("invalid_value", str(error)[:300])
                await self.socket.close(CloseCode.POLICY_VIOLATION, "invalid event")
            finally:
                if self.response_task:
                    self.response_task.cancel()

    async def handle_event(self, event):
        match event:
            case {"type": "input_audio_buffer.append", "audio": audio}:
                self.turn_detector.pcm += self.input.decode(b64decode(audio, validate=True))
                for _ in self.turn_detector.iter_state_changes(self.input.rate):
                    await (self.on_turn_start() if self.turn_detector.is_speaking else self.on_turn_end())
            case {"type": "session.update", "session": session}:
                self.input, self.output = (
                    CODECS[session["audio"][direction]["format"]["type"]] for direction in ("input", "output")
                )
                await self.send_event("session.updated", session=session)
            case {"type": "response.create"} if self.response_id:
                await self.send_error("conversation_already_has_active_response", "Wait for it.", event)
            case {"type": "response.create"}:
                await self.start_response(None)
            case {"type": "response.cancel"}:
                if self.response_id and event.get("response_id") in (None, self.response_id):
                    await self.cancel_response("client_cancelled")
                else:
                    await self.send_error("response_cancel_not_active", "Nothing to cancel.", event)
            case {"type": "conversation.item.truncate", "item_id": item_id, "audio_end_ms": end_ms}:
                if not 0 < end_ms <= (sent_ms := self.sent_ms.get(item_id, 0)):
                    raise ValueError(f"{item_id} has {sent_ms} ms, and cannot be truncated at {end_ms}.")
                self.sent_ms[item_id] = end_ms
                print(f"truncated at {end_ms} of {sent_ms:.0f} ms", flush=True)
                await self.send_event(
                    "conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=end_ms
                )
            case {"type": "conversation.item.delete", "item_id": item_id}:
                if self.sent_ms.pop(item_id, None) is None:
                    raise ValueError(f"There is no {item_id}.")
                await self.send_event("conversation.item.deleted", item_id=item_id)

    async def on_turn_start(self):
        start_ms = self.turn_detector.start_ms
        await self.send_event(
            "input_audio_buffer.speech_started", item_id=f"turn_{start_ms}", audio_start_ms=start_ms
        )
        await self.cancel_response("turn_detected")

    async def on_turn_end(self):
        start_ms, end_ms = self.turn_detector.start_ms, self.turn_detector.processed_ms
        await self.send_event(
            "input_audio_buffer.speech_stopped", item_id=f"turn_{start_ms}", audio_end_ms=end_ms
        )
        await self.start_response(self.turn_detector.get_clip(start_ms, end_ms, self.input.rate))

    async def start_response(self, turn):
        await self.cancel_response("turn_detected")
        self.response_id = f"response_{next(_ids)}"
        await self.send_event("response.created", response={"id": self.response_id, "status": "in_progress"})
        self.response_task = asyncio.create_task(self.stream_reply(turn))

    async def stream_reply(self, turn):
        reply = (
            self.order.generate_reply(await self.run_in_executor(self.speech.transcribe_clip, turn) or "")
            if turn
            else Reply(GREETING)
        )
        item_id, playout_end_s = f"item_{next(_ids)}", 0
        position_fields = {
            "response_id": self.response_id,
            "item_id": item_id,
            "output_index": 0,
            "content_index": 0,
        }
        with suppress(ConnectionClosed):
            for sentence in reply.sentences:
                clip = (await self.run_in_executor(self.speech.synthesize_sentence, sentence)).resample(
                    self.output.rate
                )
                pause = self.output.rate * SENTENCE_PAUSE_MS // 1000
                clip = Clip(np.pad(clip.samples, (0, pause)), clip.rate)
                playout_end_s = max(playout_end_s, time.monotonic()) + clip.duration_ms / 1000
                for start_ms in range(0, int(clip.duration_ms), DELTA_MS):
                    chunk = clip.slice_ms(start_ms, start_ms + DELTA_MS)
                    self.sent_ms[item_id] = self.sent_ms.get(item_id, 0) + chunk.duration_ms
                    delta = b64encode(self.output.encode(chunk.to_pcm16())).decode()
                    await self.send_event("response.output_audio.delta", delta=delta, **position_fields)
                    await asyncio.sleep(DELTA_MS / TIMES_REAL_TIME / 1000)
            await self.send_event("response.output_audio.done", **position_fields)
            await self.finish_response(status="completed")
            if reply.hangs_up:
                await asyncio.sleep(playout_end_s - time.monotonic() + 0.2)
                await self.socket.close()

    async def cancel_response(self, reason):
        if self.response_task:
            self.response_task.cancel()
        if self.response_id:
            await self.finish_response(
                status="cancelled", status_details={"type": "cancelled", "reason": reason}
            )

    async def finish_response(self, **outcome):
        response_id, self.response_id = self.response_id, None
        await self.send_event("response.done", response={"id": response_id, **outcome})

    async def send_error(self, code, message, cause=None):
        error = {"type": "invalid_request_error", "code": code, "message": message}
        await self.send_event("error", error=error | {"event_id": cause and cause.get("event_id")})

    async def send_event(self, name, **fields):
        await self.socket.send(serialize_server_event(name, **fields))

    def run_in_executor(self, function, argument):
        return asyncio.get_running_loop().run_in_executor(self.models, function, argument)


async def main(port):
    from rig.demo.services import SpeechModels

    speech = SpeechModels()
    load_vad_model()
    # pydantic builds its validators on first use, which would delay the first call.
    parse_client_event('{"type": "response.create"}')
    serialize_server_event("session.created", session={"type": "realtime"})
    with ThreadPoolExecutor(1) as models:
        async with serve(lambda socket: Session(socket, speech, models).run(), "127.0.0.1", port) as server:
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
