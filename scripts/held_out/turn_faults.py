"""Agents that reply at the wrong time, omit replies, or end the call incorrectly."""

import asyncio

from held_out.audio import Samples
from held_out.healthy import HealthyAgent


class GreetingOnlyAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        """Send nothing."""


class DisconnectingAgent(GreetingOnlyAgent):
    async def send_reply(self, turn_number: int) -> None:
        if turn_number == 3:
            await asyncio.sleep(7.9 - (self.endpoint_ms + self.reply_delay_ms) / 1000)
            await self.socket.close()


class NoGreetingAgent(HealthyAgent):
    async def send_greeting(self) -> None:
        """Send nothing."""


class DeferredGreetingAgent(NoGreetingAgent):
    def get_reply_text(self, turn_number: int) -> str:
        return self.script.greeting if turn_number == 1 else super().get_reply_text(turn_number)


class SplitGreetingAgent(HealthyAgent):
    async def send_greeting(self) -> None:
        await asyncio.sleep(0.3)
        await self.speak_text(self.script.greeting.partition("|")[0])

    async def end_call(self) -> None:
        await asyncio.sleep(0.3)
        await self.speak_text(self.script.greeting.partition("|")[2])
        await super().end_call()


class RestartedGreetingAgent(HealthyAgent):
    was_greeting_interrupted = False

    async def handle_barge_in(self) -> None:
        self.was_greeting_interrupted |= self.turn_count == 0
        await super().handle_barge_in()

    def get_reply_delay_ms(self, turn_number: int) -> float:
        return 0 if self.was_greeting_interrupted and turn_number == 1 else self.reply_delay_ms

    def get_reply_text(self, turn_number: int) -> str:
        if self.was_greeting_interrupted and turn_number == 1:
            return self.script.greeting
        return super().get_reply_text(turn_number)

    @property
    def endpoint_ms(self) -> int:
        return 300 if self.turn_count == 0 else HealthyAgent.endpoint_ms


class HungToolAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        if turn_number < 3:
            await super().send_reply(turn_number)


class MuteAfterFillerAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        if turn_number < self.script.filler_turns[0]:
            await super().send_reply(turn_number)


class EmptyReplyAgent(HealthyAgent):
    async def send_reply(self, turn_number: int) -> None:
        await (self.wait_for_playout() if turn_number == 3 else super().send_reply(turn_number))


class OutputTimeoutAgent(HealthyAgent):
    async def send_media(self, payload: bytes) -> None:
        if self.elapsed_s < 25:
            await super().send_media(payload)


class InputTimeoutAgent(HealthyAgent):
    async def process_frame(self, samples: Samples) -> None:
        if self.elapsed_s < 20:
            await super().process_frame(samples)


class ShortUtteranceFilterAgent(HealthyAgent):
    def handle_utterance(self, duration_ms: float) -> None:
        if duration_ms >= 1000:
            super().handle_utterance(duration_ms)


class StaleReplyAgent(HealthyAgent):
    def get_reply_delay_ms(self, turn_number: int) -> float:
        return 3000 - self.endpoint_ms if turn_number >= 3 else self.reply_delay_ms

    async def send_reply(self, turn_number: int) -> None:
        if turn_number != 2:
            await super().send_reply(max(1, turn_number - 1))


class GrowingLatencyAgent(HealthyAgent):
    def get_reply_delay_ms(self, turn_number: int) -> float:
        return (1000, 2500, 4500, 7000, 10_000)[min(turn_number, 5) - 1] - self.endpoint_ms


class AlternateReplyAgent(HealthyAgent):
    def get_reply_delay_ms(self, turn_number: int) -> float:
        return {1: 3600, 3: 7700}.get(turn_number % 4, self.endpoint_ms) - self.endpoint_ms

    async def send_reply(self, turn_number: int) -> None:
        if turn_number % 2:
            await super().send_reply(turn_number)


class UninterruptibleAgent(HealthyAgent):
    async def handle_barge_in(self) -> None:
        """Continue playout."""


class HangUpOnBargeInAgent(HealthyAgent):
    was_interrupted = False

    async def handle_barge_in(self) -> None:
        self.was_interrupted = True
        await super().handle_barge_in()

    async def send_reply(self, turn_number: int) -> None:
        if self.was_interrupted:
            await self.speak_text(self.script.fault_text)
            await self.socket.close()
        else:
            await super().send_reply(turn_number)


class BackchannelReplyAgent(HealthyAgent):
    has_backchannel = False

    def handle_utterance(self, duration_ms: float) -> None:
        self.has_backchannel = self.is_speaking
        super().handle_utterance(duration_ms)

    async def send_reply(self, turn_number: int) -> None:
        await super().send_reply(turn_number)
        if self.has_backchannel:
            await asyncio.sleep(0.3)
            await self.speak_text(self.script.fault_text)


class EarlyEndpointAgent(HealthyAgent):
    """Commits to a reply at the endpoint, and ignores barge-in for the first `protected_s` of playout."""

    endpoint_ms = 500
    protected_s = 2.0
    reply_started_s = 0.0

    def handle_speech_start(self) -> None:
        """Keep the pending reply."""

    async def send_reply(self, turn_number: int) -> None:
        self.reply_started_s = self.elapsed_s
        await super().send_reply(turn_number)

    async def handle_barge_in(self) -> None:
        if self.elapsed_s - self.reply_started_s >= self.protected_s:
            await super().handle_barge_in()


class ShortEndpointAgent(HealthyAgent):
    endpoint_ms = 250
    reply_delay_ms = 0

    async def handle_barge_in(self) -> None:
        if self.utterance_ms >= 1000:
            await super().handle_barge_in()


class OnsetTimerAgent(UninterruptibleAgent):
    reply_delay_ms = 1200

    def handle_speech_start(self) -> None:
        self.start_turn()

    def handle_utterance(self, duration_ms: float) -> None:
        """The reply was scheduled at the speech onset."""


class IdleTimerAgent(HealthyAgent):
    """Only the end of an utterance cancels the idle timer, by replacing the output task."""

    async def speak_text(self, text: str) -> None:
        await super().speak_text(text)
        await asyncio.sleep(4)
        await super().speak_text(self.script.fault_text)

    async def handle_barge_in(self) -> None:
        """Continue playout."""

    def handle_utterance(self, duration_ms: float) -> None:
        self.start_turn()


class NoHangUpAgent(HealthyAgent):
    async def end_call(self) -> None:
        """Keep the socket open."""
