"""A healthy Twilio agent that plays the audio timelines which `healthy_dialogues` renders.

Run it as `healthy_agent.py PORT`. A call without a `timeline` parameter is handled by `fault_agent.Agent`.
"""

import asyncio
import json
import sys
import time
from contextlib import suppress

import soundfile
from fault_agent import Agent, AgentConfig, make_silence, render_background
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from rig.audio.clip import Clip
from rig.speech.vad import VadState, compute_speech_probabilities

RESUME_WINDOW_MS = 800
"""Caller speech that starts within this time after the endpoint continues the same turn."""


class TimelineAgent(Agent):
    """Plays an opening, then one reply per caller turn. Each is a list of `[silence_ms, path]` segments.

    It yields to a barge-in, and does not resume a reply if the caller speaks during a pause.
    """

    def __init__(self, socket, start):
        super().__init__(socket, start)
        timeline = json.loads(start["customParameters"]["timeline"])
        self.opening, self.replies = timeline["opening"], timeline["replies"]
        self.sends_silence = timeline["sends_silence"]
        self.is_listening = False

    async def process_audio(self, samples):
        if self.is_listening:
            await super().process_audio(samples)

    async def greet(self):
        """As on a real line, caller audio is discarded until the greeting, which is the last segment."""
        *notices, (silence_ms, greeting_path) = self.opening
        await self.play_segments(notices)
        await asyncio.sleep(silence_ms / 1000)
        self.is_listening = True
        await self.play_segments([(0, greeting_path)])

    async def reply(self, line=None):
        if self.turns >= len(self.replies):
            return
        (delay_ms, path), *segments = self.replies[self.turns]
        remaining_ms = max(0, delay_ms - self.config.endpoint_ms)
        await asyncio.sleep(min(remaining_ms, RESUME_WINDOW_MS) / 1000)
        self.turns += 1
        await asyncio.sleep(max(0, remaining_ms - RESUME_WINDOW_MS) / 1000)
        await self.play_segments([(0, path), *segments])

    async def play_segments(self, segments):
        """Return when playout ends. A pause is sent as silence if `sends_silence`, else as no media."""
        for silence_ms, path in segments:
            if silence_ms and self.sends_silence:
                await self.play(self.encode_audio(make_silence(silence_ms)))
            elif silence_ms:
                await self.wait_for_playout()
                await asyncio.sleep(silence_ms / 1000)
            await self.play(self.encode_audio(soundfile.read(path, dtype="int16")[0]))
        await self.wait_for_playout()

    async def wait_for_playout(self):
        while self.queue:
            await asyncio.sleep(0.05)
        await asyncio.sleep(self.playing_until - time.monotonic())


async def handle_call(socket):
    with suppress(ConnectionClosed):
        await socket.recv()
        start = json.loads(await socket.recv())["start"]
        agent_class = TimelineAgent if "timeline" in start["customParameters"] else Agent
        await agent_class(socket, start).run()


async def main(port):
    compute_speech_probabilities([(VadState(), Clip.from_pcm16(bytes(512), 8000))])
    for name in ("office", "typing", "hiss", "music"):
        render_background(name, AgentConfig.bed_dbfs)
    async with serve(handle_call, "127.0.0.1", port, compression=None) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
