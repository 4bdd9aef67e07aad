"""`rig doctor`: builds a suite for the reference agent, and compares measurements with ground truth."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rig.audio.clip import Clip, compute_power_per_ms, db_to_power, measure_level
from rig.diagnostics.ground_truth import Pcm, ReferenceAgentConfig, read_ground_truth, save_agent_config
from rig.diagnostics.reference_protocols import is_mulaw
from rig.hooks import CallSetup
from rig.record import Run
from rig.speech.tts import synthesize
from rig.workers.agent_process import find_free_port

VOICE_DBFS = -20

REPLIES = (
    "Sure, I can look into that for you right away.",
    "Fine, here is what we have on offer this week.",
    "How many people will be joining you tonight?",
    "Thanks for waiting, your order is on its way.",
    "Delivery takes about a day and a half from now.",
)
TURNS = [
    {"say": "Where is my order?"},
    {"say": "And when will it arrive?"},
    {"say": "Wait, one more thing.", "interrupt_after_ms": 600},
]


@dataclass
class MeasurementErrors:
    """Measured values minus ground truth."""

    latency_ms: list[float] = field(default_factory=list)
    stop_ms: list[float] = field(default_factory=list)
    unmatched_count: int = 0
    """Number of calls whose count of measurements differs from the ground truth's."""


def normalize_level(clip: Clip, rate: int, dbfs: float = VOICE_DBFS) -> Pcm:
    clip = clip.resample(rate)
    gain = (db_to_power(dbfs) / measure_level(compute_power_per_ms(clip))) ** 0.5
    return np.frombuffer(Clip(clip.samples * np.float32(gain), rate).to_pcm16(), np.int16)


def synthesize_replies(voices: Sequence[str], rate: int, texts: Sequence[str] = REPLIES) -> list[Pcm]:
    return [normalize_level(synthesize(text, voice), rate) for text in texts for voice in voices]


def name_the_call(call: CallSetup) -> None:
    """A `before_call` hook that passes the call id as a parameter, since some protocols have no id."""
    call.parameters["call"] = call.carrier_call_id
    if call.url.endswith("/realtime"):  # the Realtime protocol has no custom parameters
        call.url += f"?call={call.carrier_call_id}"


def write_suite(
    directory: Path,
    config: ReferenceAgentConfig,
    transport: str = "twilio",
    launcher: Sequence[str] = (),
    **settings: Any,
) -> Path:
    """Write a suite that starts the reference agent, asks two questions and interrupts the second reply."""
    save_agent_config(config, directory)
    port = find_free_port()
    suite = {
        "name": "known-delay",
        "agent": {
            "transport": transport,
            "url": f"ws://127.0.0.1:{port}/{transport}",
            "sample_rate": config.rate,
            "greeting": "required" if config.greets else "none",
            "command": [
                *launcher,
                sys.executable,
                "-P",
                "-m",
                "rig.diagnostics.reference_agent",
                str(directory),
                str(port),
            ],
        },
        "end_of_turn_ms": 700,
        "expect": [{"latency_p95_ms": 2000, "barge_in_stop_ms": 1000}],
        "retries": 0,  # a retry would hide the scheduling lag that is being measured
        "scenarios": [{"id": "ask-and-interrupt", "turns": TURNS}],
        **({} if transport == "twilio" else {"before_call": f"{__name__}:name_the_call"}),
        **settings,
    }
    path = directory / "suite.yaml"
    path.write_text(json.dumps(suite, indent=1))
    return path


def compute_errors(run: Run, directory: Path, config: ReferenceAgentConfig) -> MeasurementErrors:
    truths = read_ground_truth(directory, config, is_mulaw=is_mulaw(run.transport, config.rate))
    errors = MeasurementErrors()
    for call in run.calls:
        truth = truths.get(call.carrier_call_id or "")
        if truth and (len(truth.latencies_ms), len(truth.stops_ms)) == (
            len(call.latencies_ms),
            len(call.stops_ms),
        ):
            errors.latency_ms += np.subtract(call.latencies_ms, truth.latencies_ms).tolist()
            errors.stop_ms += np.subtract(call.stops_ms, truth.stops_ms).tolist()
        else:
            errors.unmatched_count += 1
    return errors
