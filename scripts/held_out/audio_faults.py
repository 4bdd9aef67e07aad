"""Agents whose audio is corrupted, truncated or absent."""

import asyncio
import json
import random
from itertools import pairwise

import numpy as np

from held_out.audio import (
    SAMPLE_RATE,
    SAMPLES_PER_MS,
    Samples,
    estimate_word_boundaries,
    estimate_word_midpoint,
    find_energy_extremum,
    make_silence,
)
from held_out.healthy import HealthyAgent
from rig.audio.clip import Clip


class MarksOnlyAgent(HealthyAgent):
    async def send_media(self, payload: bytes) -> None:
        """Discard `payload`."""


class ClearAndMarkAgent(MarksOnlyAgent):
    async def send_reply(self, turn_number: int) -> None:
        await self.clear_playout()
        await self.wait_for_playout()


class SilentTimeoutAgent(MarksOnlyAgent):
    async def send_greeting(self) -> None:
        self.tasks.create_task(self.close_after_timeout())

    async def close_after_timeout(self) -> None:
        await asyncio.sleep(30)
        await self.socket.close()


class FastPlaybackAgent(HealthyAgent):
    def render_speech(self, text: str) -> Samples:
        clip = Clip(super().render_speech(text) / np.float32(32768), SAMPLE_RATE * 3 // 2)
        return np.frombuffer(clip.resample(SAMPLE_RATE).to_pcm16(), np.int16)


class LinearPcmAgent(HealthyAgent):
    def encode_samples(self, samples: Samples) -> bytes:
        return samples.astype("<i2").tobytes()


class ErrorBodyAgent(HealthyAgent):
    def encode_samples(self, samples: Samples) -> bytes:
        message = (
            "The account has used all of its characters for this billing period. The request needs 64 "
            "credits and 0 remain. Upgrade the subscription or retry after the quota has been reset."
        )
        return json.dumps({"error": {"status": 429, "code": "quota_exceeded", "message": message}}).encode()


class ContinuousStreamAgent(HealthyAgent):
    """Ignores the caller, and repeats a signal until the call ends. Requires `Script.is_paced`."""

    async def process_frame(self, samples: Samples) -> None:
        """Discard `samples`."""

    async def loop_samples(self, samples: Samples) -> None:
        while True:
            await self.send_samples(samples)


class SawtoothAgent(ContinuousStreamAgent):
    async def send_greeting(self) -> None:
        peak = 32768 * 10 ** (-16 / 20) * 3**0.5
        period = np.linspace(-peak, peak, SAMPLE_RATE // 100, endpoint=False).astype(np.int16)
        await self.loop_samples(np.tile(period, 100))


class SilentFramesAgent(ContinuousStreamAgent):
    async def send_greeting(self) -> None:
        await super().send_greeting()
        await self.loop_samples(make_silence(1000))


class NullGreetingAgent(HealthyAgent):
    async def send_greeting(self) -> None:
        await self.play_samples(make_silence(2000))


class ClippedGreetingAgent(HealthyAgent):
    async def send_greeting(self) -> None:
        sentence = self.script.greeting.partition("|")[0]
        start = estimate_word_midpoint(sentence, self.render_speech(sentence), word_index=2)
        await asyncio.sleep(0.3)
        await self.play_samples(self.render_speech(self.script.greeting)[start:])


class StallingAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        text = self.get_reply_text(turn_number)
        index = round(0.4 * len(self.render_speech(text.partition("|")[0])))
        samples = self.render_speech(text)
        await self.send_samples(samples[:index])
        await asyncio.sleep(self.playout_ends_at - self.started_at - self.elapsed_s + 0.9)
        await self.play_samples(samples[index:])


class MidWordGapAgent(HealthyAgent):
    """Requires replies of one sentence."""

    async def send_reply(self, turn_number: int) -> None:
        text = self.get_reply_text(turn_number)
        samples = self.render_speech(text)
        if turn_number % 2 == 0:
            word_index = int(np.argmax([len(word.strip(",.")) for word in text.split()]))
            index = estimate_word_midpoint(text, samples, word_index)
            samples = np.insert(samples, index, make_silence(700))
        await self.play_samples(samples)


class OnsetStutterAgent(HealthyAgent):
    def render_speech(self, text: str) -> Samples:
        samples = super().render_speech(text)
        parts = []
        for start, end in pairwise(estimate_word_boundaries(text.replace("|", " "), samples)):
            parts += [samples[start : start + 30 * SAMPLES_PER_MS], make_silence(20), samples[start:end]]
        return np.concatenate(parts)


class CracklingAgent(HealthyAgent):
    def render_speech(self, text: str) -> Samples:
        samples, rng, size = super().render_speech(text), random.Random(text), 85 * SAMPLES_PER_MS
        parts = []
        for offset in range(0, len(samples), size):
            parts += [samples[offset : offset + size], make_silence(rng.uniform(5, 25))]
        return np.concatenate(parts)


class TruncatedFillerAgent(HealthyAgent):
    async def send_filler(self) -> None:
        samples = self.render_speech(self.script.filler)
        index = find_energy_extremum(samples, 900 * SAMPLES_PER_MS, maximum=True, radius_ms=100)
        await self.send_samples(samples)
        await asyncio.sleep(index / SAMPLE_RATE)
        await self.clear_playout()


class TruncatedFarewellAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        if turn_number != self.script.farewell_turn:
            await super().send_reply(turn_number)
            return
        playout_task = self.tasks.create_task(super().send_reply(turn_number))
        await asyncio.sleep(0.5)
        playout_task.cancel()
        await self.socket.close()


class TripleReplyAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        samples, pause = self.render_speech(self.get_reply_text(turn_number)), make_silence(500)
        await self.play_samples(np.concatenate([samples, pause, samples, pause, samples]))
