"""The demo pipeline's processors: speech recognition, order handling in place of an LLM, and synthesis.

All calls share one set of speech models, whereas pipecat's stock services load theirs per call.
"""

import asyncio
import random
from collections.abc import AsyncGenerator, Collection, Sequence

import httpx2
from loguru import logger
from pipecat.frames.frames import (
    BotStoppedSpeakingFrame,
    EndWorkerFrame,
    Frame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    OutputTransportMessageUrgentFrame,
    TranscriptionFrame,
    TTSAudioRawFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.settings import STTSettings, TTSSettings
from pipecat.services.stt_service import SegmentedSTTService
from pipecat.services.tts_service import TTSService
from pipecat.utils.time import time_now_iso8601

from rig.audio.clip import Clip
from rig.demo.orders import GREETING, NOT_PLACED, ONE_MOMENT, STOCK_SENTENCES, CartItem, OrderTaker, Reply
from rig.speech.asr import Recognizer
from rig.speech.tts import synthesize
from rig.speech.whisper_models import locate_whisper
from rig.text.verbalizer import prepare_tts_text

_TIMEOUT_S = 6
_MAX_ATTEMPTS = 2


async def submit_order(tools_url: str, cart: Sequence[CartItem], faults: Collection[str]) -> bool:
    """Call the `place_order` tool. Returns whether to confirm the order to the caller."""
    items = [
        {
            "item": cart_item.item.name,
            "quantity": cart_item.count,
            **({"drink": cart_item.drink.name} if cart_item.drink else {}),
        }
        for cart_item in cart
    ]
    has_bad_tool_call = "bad-tool-call" in faults
    async with httpx2.AsyncClient(
        timeout=_TIMEOUT_S, trust_env=False, verify=tools_url.startswith("https")
    ) as client:
        for _ in range(_MAX_ATTEMPTS):
            try:
                response = await client.post(
                    f"{tools_url}/place_order", json={"order" if has_bad_tool_call else "items": items}
                )
                if has_bad_tool_call or response.raise_for_status().json() is not None:
                    return True
            except (httpx2.HTTPError, ValueError) as error:
                logger.warning("POST /place_order failed: {!r}", error)
    return False


LANGUAGE = "en"
RECOGNIZER = "openai/whisper-base"
VOICE = "en_US-kristin-medium"


class SpeechModels:
    def __init__(self) -> None:
        """Load and warm up both models, so that the first call has normal latency. All methods block."""
        self._recognizer = Recognizer(locate_whisper(RECOGNIZER), device="cpu", threads=1)
        for sentence in STOCK_SENTENCES:
            self.synthesize_sentence(sentence)
        # A cache hit would leave the voice unloaded, so use a random speed to force a miss.
        self.transcribe_clip(synthesize("Hi.", VOICE, speed=random.uniform(1.5, 2)))

    def transcribe_clip(self, clip: Clip) -> str | None:
        return self._recognizer.transcribe([clip], LANGUAGE)[0]

    def synthesize_sentence(self, sentence: str) -> Clip:
        return synthesize(prepare_tts_text(sentence, LANGUAGE), VOICE)


SLOW_FAULT_DELAY_S = 3.0


class OrderProcessor(FrameProcessor):
    def __init__(self, faults: Collection[str], tools_url: str | None) -> None:
        """If `tools_url` is None, completed orders are not submitted."""
        super().__init__()
        self._tools_url = tools_url
        self._faults = faults
        self._order_taker = OrderTaker(faults)
        self._has_replied = False

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMContextFrame):
            match frame.context.messages:
                case []:
                    await self._push_reply(Reply(GREETING))
                case [*_, {"role": "user", "content": str(transcript)}]:
                    await self._handle_transcript(transcript)
            return

        await self.push_frame(frame, direction)
        if isinstance(frame, BotStoppedSpeakingFrame) and self._has_replied and "hang-up" in self._faults:
            await self._hang_up()

    async def _handle_transcript(self, transcript: str) -> None:
        logger.info("Caller: {}", transcript)
        if self._has_replied and "mute" in self._faults:
            return
        reply = self._order_taker.generate_reply(transcript)
        if "slow" in self._faults:
            await asyncio.sleep(SLOW_FAULT_DELAY_S)
        if "bad-message" in self._faults:
            await self.push_frame(OutputTransportMessageUrgentFrame({"event": "caption", "text": reply.text}))
        if reply.completes_order and self._tools_url:
            await self._push_reply(Reply((ONE_MOMENT,)))
            if not await submit_order(self._tools_url, self._order_taker.cart, self._faults):
                reply = Reply((NOT_PLACED,))
        await self._push_reply(reply)
        self._has_replied = True
        if reply.hangs_up:
            await self._hang_up()

    async def _push_reply(self, reply: Reply) -> None:
        logger.info("Agent: {}", reply.text)
        await self.push_frame(LLMFullResponseStartFrame())
        await self.push_frame(LLMTextFrame(reply.text))
        await self.push_frame(LLMFullResponseEndFrame())

    async def _hang_up(self) -> None:
        # The end frame follows the queued speech, so that speech is sent in full.
        await self.push_frame(EndWorkerFrame())


# Without any transcript, pipecat keeps the turn open for five seconds.
INAUDIBLE = "(inaudible)"
# A turn ends without its transcript after this timeout. It is long enough for a loaded machine.
TRANSCRIPT_TIMEOUT_S = 5.0
SENTENCE_PAUSE_MS = 200


class WhisperService(SegmentedSTTService):
    def __init__(self, speech: SpeechModels) -> None:
        super().__init__(
            settings=STTSettings(model=RECOGNIZER, language=LANGUAGE),
            trailing_silence_secs=0,
            ttfs_p99_latency=TRANSCRIPT_TIMEOUT_S,
        )
        self._speech = speech

    @property
    def wants_wav_segments(self) -> bool:
        return False

    async def run_stt(self, audio: bytes) -> AsyncGenerator[Frame | None]:
        text = await asyncio.to_thread(self._speech.transcribe_clip, Clip.from_pcm16(audio, self.sample_rate))
        yield TranscriptionFrame(text or INAUDIBLE, user_id="", timestamp=time_now_iso8601())


class PiperService(TTSService):
    def __init__(self, speech: SpeechModels) -> None:
        super().__init__(
            settings=TTSSettings(model=None, voice=VOICE, language=LANGUAGE),
            push_start_frame=True,
            push_stop_frames=True,
        )
        self._speech = speech

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame | None]:
        pcm = await asyncio.to_thread(
            lambda: self._speech.synthesize_sentence(text).resample(self.sample_rate).to_pcm16()
        )
        pause = bytes(2 * (self.sample_rate * SENTENCE_PAUSE_MS // 1000))
        yield TTSAudioRawFrame(pcm + pause, self.sample_rate, num_channels=1, context_id=context_id)
