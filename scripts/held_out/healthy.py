"""The healthy Twilio agent. Each fault overrides the methods that it affects."""

import asyncio
import json
import time
from base64 import b64decode, b64encode
from collections.abc import Coroutine
from dataclasses import dataclass

import numpy as np
from websockets.asyncio.server import ServerConnection

from held_out.audio import SAMPLE_RATE, Samples, render_text
from rig.diagnostics.ground_truth import FROM_MULAW, to_mulaw

SPEECH_THRESHOLD_DBFS = -45
PACED_CHUNK_BYTES = 800
PACED_LEAD_S = 0.2


@dataclass(frozen=True)
class Script:
    """What the agent says. In every text, `|` separates sentences."""

    greeting: str
    replies: tuple[str, ...]
    """One reply per caller turn."""
    farewell_turn: int | None = None
    """The number of the reply, from 1, after which the agent hangs up."""
    filler: str | None = None
    filler_turns: tuple[int, ...] = ()
    tool_ms: int = 300
    """The silence between `filler` and the reply."""
    idle_prompt: str | None = None
    idle_timeout_ms: int = 10_000
    barge_in_ms: int = 200
    """The duration of caller speech that interrupts playout."""
    is_paced: bool = False
    """Send audio in real time instead of in one message."""
    fault_text: str | None = None
    """An utterance that only the faulty agent uses."""

    def list_texts(self) -> list[str]:
        texts = (self.greeting, *self.replies, self.filler, self.idle_prompt, self.fault_text)
        return [text for text in texts if text]


class HealthyAgent:
    endpoint_ms = 700
    reply_delay_ms = 400

    def __init__(self, socket: ServerConnection, stream_sid: str, script: Script, voice: str) -> None:
        self.socket, self.stream_sid, self.script, self.voice = socket, stream_sid, script, voice
        self.started_at = self.playout_ends_at = time.monotonic()
        self.turn_count = 0
        self.utterance_ms = self.trailing_silence_ms = 0.0
        self.is_reply_pending = self.has_prompted = False
        self.pending_marks: dict[str, asyncio.Event] = {}
        self.tasks = asyncio.TaskGroup()
        self.output_task: asyncio.Task[None] | None = None

    @property
    def is_speaking(self) -> bool:
        return time.monotonic() < self.playout_ends_at

    @property
    def is_idle(self) -> bool:
        return (time.monotonic() - self.playout_ends_at) * 1000 > self.script.idle_timeout_ms

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_at

    async def run_call(self) -> None:
        async with self.tasks:
            self.start_output(self.send_greeting())
            async for text in self.socket:
                match json.loads(text):
                    case {"event": "media", "media": {"payload": payload}}:
                        await self.process_frame(FROM_MULAW[np.frombuffer(b64decode(payload), np.uint8)])
                    case {"event": "mark", "mark": {"name": name}}:
                        self.pending_marks[name].set()
            self.tasks.create_task(self.abort_tasks())

    async def abort_tasks(self) -> None:
        """An exception in one task cancels the rest of the task group."""
        raise EOFError("the media stream closed")

    def start_output(self, coroutine: Coroutine[None, None, None]) -> None:
        self.cancel_output()
        self.output_task = self.tasks.create_task(coroutine)

    def cancel_output(self) -> None:
        if self.output_task:
            self.output_task.cancel()

    async def process_frame(self, samples: Samples) -> None:
        frame_ms = len(samples) * 1000 / SAMPLE_RATE
        if np.mean((samples / 32768) ** 2) > 10 ** (SPEECH_THRESHOLD_DBFS / 10):
            if not self.utterance_ms:
                self.handle_speech_start()
            self.utterance_ms += self.trailing_silence_ms + frame_ms
            self.trailing_silence_ms = 0
            await self.handle_speech()
        elif self.utterance_ms:
            self.trailing_silence_ms += frame_ms
            if self.trailing_silence_ms >= self.endpoint_ms:
                duration_ms, self.utterance_ms, self.trailing_silence_ms = self.utterance_ms, 0, 0
                self.handle_utterance(duration_ms)
        elif self.script.idle_prompt and not self.has_prompted and self.is_idle:
            self.has_prompted = True
            self.start_output(self.speak_text(self.script.idle_prompt))

    def handle_speech_start(self) -> None:
        """If the caller resumes before the reply starts, the previous turn continues."""
        if self.is_reply_pending:
            self.cancel_output()
            self.is_reply_pending = False
            self.turn_count -= 1

    async def handle_speech(self) -> None:
        if self.is_speaking and self.utterance_ms >= self.script.barge_in_ms:
            await self.handle_barge_in()

    async def handle_barge_in(self) -> None:
        self.cancel_output()
        await self.clear_playout()

    def handle_utterance(self, duration_ms: float) -> None:
        """An utterance that did not interrupt playout is a backchannel, and gets no reply."""
        if not self.is_speaking:
            self.start_turn()

    def start_turn(self) -> None:
        self.turn_count += 1
        self.is_reply_pending = True
        self.start_output(self.run_turn(self.turn_count))

    def get_reply_delay_ms(self, turn_number: int) -> float:
        """Return the delay after the endpoint, which is itself `endpoint_ms` after the caller's speech."""
        return self.reply_delay_ms

    def get_reply_text(self, turn_number: int) -> str:
        return self.script.replies[(turn_number - 1) % len(self.script.replies)]

    async def run_turn(self, turn_number: int) -> None:
        await asyncio.sleep(self.get_reply_delay_ms(turn_number) / 1000)
        self.is_reply_pending = False
        if turn_number in self.script.filler_turns:
            await self.send_filler()
        await self.send_reply(turn_number)
        if turn_number == self.script.farewell_turn:
            await self.end_call()

    async def send_greeting(self) -> None:
        await asyncio.sleep(0.3)
        await self.speak_text(self.script.greeting)

    async def send_filler(self) -> None:
        await self.speak_text(self.script.filler)
        await asyncio.sleep(self.script.tool_ms / 1000)

    async def send_reply(self, turn_number: int) -> None:
        await self.speak_text(self.get_reply_text(turn_number))

    async def end_call(self) -> None:
        await asyncio.sleep(0.3)
        await self.socket.close()

    def render_speech(self, text: str) -> Samples:
        return render_text(text, self.voice)

    def encode_samples(self, samples: Samples) -> bytes:
        return to_mulaw(samples).tobytes()

    async def speak_text(self, text: str) -> None:
        await self.play_samples(self.render_speech(text))

    async def play_samples(self, samples: Samples) -> None:
        await self.send_samples(samples)
        await self.wait_for_playout()

    async def send_samples(self, samples: Samples) -> None:
        payload = self.encode_samples(samples)
        chunk_bytes = PACED_CHUNK_BYTES if self.script.is_paced else len(payload)
        for offset in range(0, len(payload), chunk_bytes):
            if self.script.is_paced:
                await asyncio.sleep(self.playout_ends_at - time.monotonic() - PACED_LEAD_S)
            await self.send_media(payload[offset : offset + chunk_bytes])

    async def send_media(self, payload: bytes) -> None:
        self.playout_ends_at = max(self.playout_ends_at, time.monotonic()) + len(payload) / SAMPLE_RATE
        await self.send_event("media", media={"payload": b64encode(payload).decode()})

    async def wait_for_playout(self) -> None:
        """Send a `mark`, and return when the carrier echoes it."""
        name = f"utterance-{len(self.pending_marks)}"
        self.pending_marks[name] = asyncio.Event()
        await self.send_event("mark", mark={"name": name})
        await self.pending_marks[name].wait()

    async def clear_playout(self) -> None:
        self.playout_ends_at = time.monotonic()
        await self.send_event("clear")

    async def send_event(self, event: str, **fields: object) -> None:
        await self.socket.send(json.dumps({"event": event, "streamSid": self.stream_sid, **fields}))
