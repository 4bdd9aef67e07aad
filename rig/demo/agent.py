"""The Burger Line demo agent: `python -m rig.demo.agent --port 7860 --fault slow`.

It runs on pipecat's development runner. Each call gets its own pipeline; only the speech models are shared.
"""

import os

# Must precede the import of pipecat's runner, which otherwise overrides the environment from a .env file.
os.environ["PYTHON_DOTENV_DISABLED"] = "1"

import argparse
import gc
import sys
from collections.abc import Collection
from functools import cache, partial

from loguru import logger
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.dtmf_aggregator import DTMFAggregator
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.runner import run
from pipecat.runner.types import RunnerArguments
from pipecat.transports.base_transport import BaseTransport
from pipecat.turns.user_start import TranscriptionUserTurnStartStrategy, VADUserTurnStartStrategy
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from rig.demo.orders import KEYPAD_PREFIX
from rig.demo.services import OrderProcessor, PiperService, SpeechModels, WhisperService
from rig.demo.settings import FAULTS, get_end_of_speech_ms, read_environment_faults
from rig.demo.transport import (
    UnsupportedProtocolError,
    add_webrtc_routes,
    add_websocket_routes,
    create_transport,
    get_call_details,
)

# Whisper needs 16 kHz input. With output above 8 kHz, the serializer's resampler emits uneven chunks.
RATES = PipelineParams(audio_in_sample_rate=16000, audio_out_sample_rate=8000)
# pipecat's default `stop_secs` splits a sentence at each comma.
_VAD_STOP_S = 0.35


async def serve_call(transport: BaseTransport, speech: SpeechModels, faults: Collection[str]) -> None:
    parameters = get_call_details(transport).parameters
    turn_taking = _build_turn_taking_params(
        "no-barge-in" not in faults, get_end_of_speech_ms(parameters) / 1000
    )
    turns = LLMContextAggregatorPair(LLMContext(), user_params=turn_taking)
    pipeline = Pipeline(
        [
            transport.input(),
            DTMFAggregator(prefix=KEYPAD_PREFIX),
            WhisperService(speech),
            turns.user(),
            OrderProcessor(faults, parameters.get("rig_tools_url")),
            PiperService(speech),
            transport.output(),
            turns.assistant(),
        ]
    )
    worker = PipelineWorker(pipeline, params=RATES)

    async def send_greeting(*_: object) -> None:
        await worker.queue_frame(LLMRunFrame())

    async def cancel_worker(*_: object) -> None:
        await worker.cancel()

    transport.add_event_handler("on_client_connected", send_greeting)
    transport.add_event_handler("on_client_disconnected", cancel_worker)

    # The web server handles signals. A pipeline has many reference cycles, so run the GC when it ends.
    runner = WorkerRunner(handle_sigint=False, force_gc=True)
    await runner.add_workers(worker)
    await runner.run()


def _build_turn_taking_params(barge_in: bool, end_of_speech_s: float) -> LLMUserAggregatorParams:
    stop_s = min(_VAD_STOP_S, end_of_speech_s)
    return LLMUserAggregatorParams(
        # The default `start_secs` misses a short "Yes".
        vad_analyzer=SileroVADAnalyzer(params=VADParams(start_secs=0.1, stop_secs=stop_s, min_volume=0.4)),
        user_turn_strategies=UserTurnStrategies(
            start=[
                VADUserTurnStartStrategy(enable_interruptions=barge_in),
                TranscriptionUserTurnStartStrategy(enable_interruptions=barge_in),  # for DTMF
            ],
            # A fixed timeout keeps latency stable; the default turn model may wait for seconds.
            stop=[SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=end_of_speech_s - stop_s)],
        ),
    )


@cache
def get_speech_models() -> SpeechModels:
    return SpeechModels()


async def bot(arguments: RunnerArguments) -> None:
    """Serve one call. pipecat's runner looks this function up by name."""
    try:
        transport = await create_transport(arguments)
    except UnsupportedProtocolError as error:
        logger.warning("Refused a call: {}", error)
        return
    await serve_call(transport, get_speech_models(), getattr(arguments.cli_args, "faults", ()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rig.demo.agent", description="A burger order line.")
    try:
        faults = read_environment_faults()
        get_end_of_speech_ms({})
    except ValueError as error:
        parser.error(str(error))
    parser.add_argument(
        "--fault",
        dest="faults",
        action="append",
        default=faults,
        choices=FAULTS,
        metavar="NAME",
        help="; ".join(f"{name}: {effect}" for name, effect in FAULTS.items()),
    )
    # Load the models first: the runner opens its port immediately, and the rig treats that as ready.
    if not {"-h", "--help"} & set(sys.argv):
        options, _ = parser.parse_known_args()
        serve = partial(serve_call, speech=get_speech_models(), faults=options.faults)
        add_websocket_routes(run.app, serve)
        add_webrtc_routes(run.app, serve)
    gc.freeze()  # keeps the GC run after each call short enough not to disturb other calls
    run.main(parser)


if __name__ == "__main__":
    main()
