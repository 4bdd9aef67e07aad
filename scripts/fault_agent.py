"""A Twilio agent that is healthy or has one injected fault, set by each call's `config` parameter.

Run it as `fault_agent.py PORT`. It has its own voice activity detection, and speaks scripted lines.
"""

import asyncio
import io
import json
import random
import sys
import time
import wave
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import aiohttp
import beds
import numpy as np
import soundfile
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from rig.audio.clip import Clip
from rig.diagnostics.doctor import normalize_level
from rig.diagnostics.ground_truth import FROM_MULAW, to_mulaw
from rig.speech.tts import synthesize
from rig.speech.vad import VadState, compute_speech_probabilities

RATE, FRAME = 8000, 160
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FILLER, IDLE_PROMPT = "One moment, let me check that.", "Are you still there?"


@dataclass
class AgentConfig:
    voice: str
    lines: list[str]
    """The greeting, then each reply. `|` is a pause, and `FILE@START-END` is a span of a recording."""
    seed: int = 0
    speed: float = 1
    dbfs: float = -20
    pause_ms: int = 350
    paced: bool = False
    bed: str | None = None
    bed_dbfs: float = -48
    endpoint_ms: int = 500
    think_ms: tuple[int, int] = (100, 400)
    interrupt_ms: int = 760
    """Speech must last this long to interrupt."""
    filler_gap_ms: int | None = None
    idle_ms: int | None = None
    tool_on_turn: int | None = None
    hangs_up_on_turn: int | None = None
    noisy_line: bool = False
    fault: str | None = None
    strength: float | str | None = None
    group: str | None = None
    faults: dict = field(init=False)

    def __post_init__(self):
        self.faults = {self.fault: self.strength}

    def get_sentences(self):
        spoken = [text for line in self.lines for text in line.split("|") if "@" not in text]
        return [*spoken, *([FILLER] if self.filler_gap_ms else []), *([IDLE_PROMPT] if self.idle_ms else [])]


@cache
def render_line(text, voice, speed, dbfs):
    if "@" not in text:
        return normalize_level(synthesize(text, voice, speed), RATE, dbfs)
    path, _, span = text.rpartition("@")
    channels, rate = soundfile.read(path, dtype="float32")
    clip = Clip(channels[:, 1].copy(), rate).slice_ms(*map(int, span.split("-")))
    return np.frombuffer(clip.resample(RATE).to_pcm16(), np.int16)


@cache
def render_background(name, dbfs):
    return np.frombuffer(beds.scale_to_dbfs(beds.GENERATORS[name](20, RATE), dbfs).to_pcm16(), np.int16)


def make_silence(ms):
    return np.zeros(round(ms * RATE / 1000), np.int16)


def encode_file(samples, rate, **form):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, **form)
    return file.getvalue()


def make_wav_header(rate):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        out.writeframes(bytes(50_000))
    return file.getvalue()[:44]


class Agent:
    groups = {}

    def __init__(self, socket, start):
        self.socket, self.sid = socket, start["streamSid"]
        self.tools_url = start["customParameters"].get("rig_tools_url")
        self.config = AgentConfig(**json.loads(start["customParameters"]["config"]))
        self.faults, self.random = self.config.faults, random.Random(self.config.seed)
        self.queue, self.playing_until, self.quiet_since = bytearray(), 0.0, time.monotonic()
        self.turns = self.muted_turns = self.heard_ms = self.silent_ms = 0
        self.replying, self.keys, self.interrupted, self.prompted = None, "", False, False
        self.vad_state, self.pending_samples, self.is_voice = VadState(), np.zeros(0, np.float32), False
        self.tasks = set()

    async def run(self):
        self.share_state()
        self.start_reply(self.greet())
        self.spawn(self.stream_frames())
        try:
            async for text in self.socket:
                message = json.loads(text)
                if message["event"] == "media":
                    await self.process_audio(
                        FROM_MULAW[np.frombuffer(b64decode(message["media"]["payload"]), np.uint8)]
                    )
                elif message["event"] == "dtmf":
                    await self.handle_dtmf(message["dtmf"]["digit"])
        finally:
            for task in self.tasks:
                task.cancel()

    def share_state(self):
        if how := self.faults.get("shared-state"):
            first = self.groups.setdefault(self.config.group, self)
            if first is not self and how == "words":
                first.config.lines = self.config.lines
            elif first is not self and how == "silent":
                first.muted_turns = 99
            elif first is not self:
                self.spawn(first.socket.close())

    def spawn(self, job):
        self.tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def start_reply(self, job):
        if self.replying:
            self.replying.cancel()
        self.replying = self.spawn(job)

    @property
    def is_speaking(self):
        return bool(self.queue) or time.monotonic() < self.playing_until

    @property
    def is_busy(self):
        return self.is_speaking or not self.replying.done()

    def detect_sound(self, samples):
        if not samples.any() and not self.config.noisy_line:
            return False
        samples = samples.astype(np.float32) / 32768
        db = 10 * np.log10(np.mean(samples**2) + 1e-12)
        if self.faults.keys() & {"echo", "backchannel", "noise-cancels"}:
            return db > self.faults.get("echo", -40)
        if time.monotonic() < self.playing_until + 0.4:
            return self.detect_voice(samples) and db > -29  # in place of an echo canceller
        return self.detect_voice(samples) and db > -45

    def detect_voice(self, samples):
        """On a quiet line the level threshold suffices, so the VAD model is skipped."""
        if not self.config.noisy_line:
            return True
        self.pending_samples = np.concatenate([self.pending_samples, samples])
        if len(self.pending_samples) >= 256:
            chunk, self.pending_samples = np.split(self.pending_samples, [256])
            self.is_voice = compute_speech_probabilities([(self.vad_state, Clip(chunk, RATE))])[0][0] > 0.5
        return self.is_voice

    async def process_audio(self, samples):
        config = self.config
        if self.detect_sound(samples):
            self.heard_ms += 20 + self.silent_ms * bool(self.heard_ms)
            self.silent_ms, self.quiet_since, self.prompted = 0, time.monotonic(), False
            if not self.is_speaking and not self.replying.done() and self.turns != config.tool_on_turn:
                self.replying.cancel()
                self.muted_turns += "noise-cancels" in self.faults and not self.muted_turns
            elif self.is_busy and not self.interrupted and self.heard_ms >= config.interrupt_ms:
                await self.yield_turn()
        elif self.heard_ms:
            self.silent_ms += 20
            is_talked_through = self.is_speaking and not self.interrupted
            if self.silent_ms >= (340 if is_talked_through else config.endpoint_ms):
                heard_ms, self.heard_ms = self.heard_ms, 0
                if not is_talked_through and heard_ms >= self.faults.get("short-answer", 80):
                    self.start_reply(self.reply())
                self.interrupted = False
        elif config.idle_ms and not self.prompted and self.turns and not self.is_busy:
            quiet_s = time.monotonic() - max(self.quiet_since, self.playing_until)
            if quiet_s * 1000 > config.idle_ms:
                self.prompted = True
                self.start_reply(self.say(IDLE_PROMPT))

    async def yield_turn(self):
        self.interrupted = True
        self.muted_turns = self.faults.get("mute", self.muted_turns)
        self.replying.cancel()
        if "repeats-tool" in self.faults:
            self.turns -= 1
        if (delay_ms := self.faults.get("talks-through")) is None:
            await self.clear()
        elif delay_ms:
            self.spawn(self.clear(after_ms=delay_ms - self.heard_ms))

    async def clear(self, after_ms=0):
        await asyncio.sleep(after_ms / 1000)
        self.queue.clear()
        self.playing_until = time.monotonic()
        await self.send("clear")

    async def handle_dtmf(self, key):
        if self.is_speaking:
            await self.clear()
            self.muted_turns += self.faults.get("keys") == "silenced"
        self.keys += key
        if key == "#":
            lost = self.faults.get("keys")
            keys, self.keys = self.keys[lost if isinstance(lost, int) else 0 : -1], ""
            self.start_reply(self.reply(format_read_back(keys)))

    async def greet(self):
        await asyncio.sleep(0.2)
        await self.say(self.config.lines[0], lost_ms=self.faults.get("clipped", 0))

    async def reply(self, line=None):
        config = self.config
        if self.muted_turns:
            self.muted_turns -= 1
            return
        await asyncio.sleep(
            (self.random.uniform(*config.think_ms) + self.faults.get("slower", 0) * self.turns) / 1000
        )
        self.turns += not line
        if config.filler_gap_ms:
            await self.say(FILLER)
            await asyncio.sleep(config.filler_gap_ms / 1000)
        if self.turns == config.tool_on_turn:
            await asyncio.shield(self.spawn(self.call_tool()))
            if self.faults.get("dead-air") == "result":
                return
        line = line or config.lines[1 + (self.turns - 1) % (len(config.lines) - 1)]
        leaves = self.turns == config.hangs_up_on_turn
        await self.say(line, early_ms=self.faults.get("cut-off", 0) * leaves)
        if leaves:
            await asyncio.sleep(self.faults.get("late-hang-up", 0) / 1000)
            await self.socket.close()

    async def call_tool(self):
        if self.faults.get("idle") == "tool":
            asyncio.get_running_loop().call_later(3.5, lambda: self.spawn(self.say(IDLE_PROMPT)))
        async with aiohttp.ClientSession() as session:
            await session.post(f"{self.tools_url}/book_table", json={"people": 2})

    async def say(self, line, lost_ms=0, early_ms=0):
        """Return when playout ends, or `early_ms` before that."""
        config, pause = self.config, make_silence(self.config.pause_ms)
        pieces = [render_line(text, config.voice, config.speed, config.dbfs) for text in line.split("|")]
        pieces[0] = pieces[0][lost_ms * RATE // 1000 :]
        for index, piece in enumerate(pieces, start=1):
            await self.play(
                self.encode_audio(piece if index == len(pieces) else np.concatenate([piece, pause]))
            )
        while self.queue and len(self.queue) * 1000 / RATE > early_ms:
            await asyncio.sleep(0.01)
        if not self.queue:
            await asyncio.sleep(self.playing_until - time.monotonic() - early_ms / 1000)

    def encode_audio(self, samples):
        if factor := self.faults.get("rate"):
            samples = np.frombuffer(
                Clip(samples / np.float32(32768), round(RATE * factor)).resample(RATE).to_pcm16(), "<i2"
            )
        match self.faults.get("encoding"), self.faults.get("header"):
            case "pcm", _:
                return samples.tobytes()
            case "mp3", _:
                wide = Clip(samples / np.float32(32768), RATE).resample(24_000).samples
                return encode_file(wide, 24_000, format="MP3")
            case "alaw", _:
                return encode_file(samples, RATE, format="RAW", subtype="ALAW")
            case _, "bytes":
                return encode_file(samples, RATE, format="WAV", subtype="ULAW")
            case _, int(rate):
                click = Clip.from_pcm16(make_wav_header(rate) + bytes(200), rate).resample(RATE).to_pcm16()
                samples = np.concatenate([np.frombuffer(click, "<i2"), samples])
        return to_mulaw(samples).tobytes()

    async def play(self, payload):
        if self.config.paced:
            self.queue += payload
            return
        hole_ms = self.faults.get("choppy")
        size = 10_000 if hole_ms else len(payload)
        for offset in range(0, len(payload), size):
            if hole_ms and offset:
                await asyncio.sleep(self.playing_until - time.monotonic() + hole_ms / 1000)
            await self.send_audio(payload[offset : offset + size])

    async def stream_frames(self):
        config, due = self.config, time.monotonic()
        bed = render_background(config.bed, config.bed_dbfs) if config.bed else None
        for offset in range(config.seed * 7919, 2**62, FRAME):
            if not config.paced:
                return
            frame, self.queue[:FRAME] = bytes(self.queue[:FRAME]), b""
            if bed is not None:
                voice = FROM_MULAW[np.frombuffer(frame.ljust(FRAME, b"\xff"), np.uint8)]
                mixed = voice + bed.take(np.arange(offset, offset + FRAME), mode="wrap").astype(np.int32)
                await self.send_audio(
                    to_mulaw(mixed.clip(-32767, 32767).astype(np.int16)).tobytes(), bool(frame)
                )
            elif frame:
                await self.send_audio(frame)
            # Stay 100 ms ahead of playout, as agents that pace their audio do.
            due = (
                max(due, time.monotonic() - 0.1) + 0.02
                if frame or bed is not None
                else time.monotonic() - 0.1
            )
            await asyncio.sleep(due - time.monotonic() if frame or bed is not None else 0.02)

    async def send_audio(self, payload, is_speech=True):
        if is_speech:
            self.playing_until = max(self.playing_until, time.monotonic()) + len(payload) / RATE
        await self.send("media", media={"payload": b64encode(payload).decode()})

    async def send(self, event, **fields):
        await self.socket.send(json.dumps({"event": event, "streamSid": self.sid, **fields}))


def format_read_back(keys):
    return f"You entered {', '.join(DIGITS[int(key)] for key in keys)}."


async def handle_call(socket):
    with suppress(ConnectionClosed):
        await socket.recv()
        await Agent(socket, json.loads(await socket.recv())["start"]).run()


async def main(port):
    compute_speech_probabilities([(VadState(), Clip(np.zeros(256, np.float32), RATE))])
    for name in ("office", "typing", "hiss", "music"):
        render_background(name, AgentConfig.bed_dbfs)
    async with serve(handle_call, "127.0.0.1", port, compression=None) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
