"""The rig's latency and stop time error against ground truth, and the concurrency that one core sustains.

`rig run` and its child processes share one core. The reference agent has another. Linux only.

    uv run scripts/bench_timing.py accuracy [--bed FILE] [--calls-of-people FOLDER]
    uv run scripts/bench_timing.py wires
    uv run scripts/bench_timing.py load [--burst 400] [--paced 200] [--noisy 200]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import beds
import numpy as np
import psutil
import soundfile

from rig.audio.clip import Clip
from rig.audio.files import read_mono
from rig.diagnostics.doctor import (
    REPLIES,
    TURNS,
    VOICE_DBFS,
    MeasurementErrors,
    compute_errors,
    normalize_level,
    synthesize_replies,
    write_suite,
)
from rig.diagnostics.ground_truth import FRAME_S, ReferenceAgentConfig
from rig.record import Run
from rig.speech.tts import synthesize

VOICES = ("en_US-kristin-medium", "en_US-ljspeech-medium", "en_US-bryce-medium")
SOFT_ONSETS = (
    "Hello there, thank you for calling us this evening.",
    "Seven items are left in the warehouse right now.",
    "Friday morning would be the first free appointment.",
    "The manager will ring you back within the hour.",
    "Perhaps we should begin with your account number.",
)
TRANSPORT_RATES = {"twilio": 8000, "telnyx": 8000, "plivo": 8000, "exotel": 8000}
TRANSPORT_RATES |= {"vonage": 16000, "pcm": 16000, "pipecat": 16000, "realtime": 24000}
RIG_CORE, AGENT_CORE = sorted(os.sched_getaffinity(0))[:2]
ON_AGENT_CORE = ["taskset", "-c", str(AGENT_CORE)]
RIG = Path(sys.executable).with_name("rig")
WORKER = "rig.workers.process"
HEADER = (
    f"{'':34}{'calls':>6}{'latency error ms':>22}{'stop error ms':>22}{'CPU ms per':>12}{'memory':>8}\n"
    f"{'':40}{'p50    p95    max':>22}{'p50    p95    max':>22}{'call-second':>12}{'MB':>8}  verdicts"
)


@dataclass
class Trial:
    concurrency: int
    errors: MeasurementErrors
    cpu_ms: float
    """CPU time per call-second, in the call worker."""
    agent_late_ms: float
    peak_bytes: float = np.nan
    verdicts: Counter = field(default_factory=Counter)

    def print_row(self, name, remark=""):
        counts = dict(self.verdicts + Counter(unmatched=self.errors.unmatched_count))
        print(
            f"{name:34}{self.concurrency:6} {format_percentiles(self.errors.latency_ms)} "
            f"{format_percentiles(self.errors.stop_ms)}"
            f"{self.cpu_ms:12.2f}{self.peak_bytes / 1e6:8.0f}  "
            f"{counts or ''} agent {self.agent_late_ms:.1f} ms late. {remark}",
            flush=True,
        )


def run_monitored(command):
    """Run `command` on the rig's core. Return its peak memory, with workers, and the call worker's CPU."""
    process = psutil.Popen(
        ["taskset", "-c", str(RIG_CORE), *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    with ThreadPoolExecutor() as executor:
        usage = executor.submit(sample_usage, process)
        stderr = process.communicate()[1]
    if process.returncode not in (0, 1, 3):
        sys.exit(stderr.decode())
    return usage.result()


def sample_usage(process):
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # this thread shares the agent's core
    peak_bytes, ready_s, live_s = 0, 0, 0
    while process.returncode is None:
        with contextlib.suppress(psutil.Error):
            workers = [child for child in process.children(recursive=True) if WORKER in child.cmdline()]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in (process, *workers)))
            for worker in (worker for worker in workers if "call_worker" in worker.cmdline()[-1]):
                if live_s or worker.net_connections():
                    live_s = max(live_s, sum(worker.cpu_times()[:2]))
                else:
                    ready_s = sum(worker.cpu_times()[:2])
        time.sleep(0.5)
    return peak_bytes, live_s - ready_s if live_s else np.nan


def compute_agent_lag_ms(directory, agent_config):
    """The p95 delay of the agent's frames after their due times. A late agent invalidates the truth."""
    log, late_s = directory / "answers.jsonl", []
    for record in map(json.loads, log.read_text().splitlines() if log.exists() else []):
        for answer in record["answers"]:
            due_s = answer["due_s"] if agent_config.paced else answer["asked_s"] + agent_config.delay_s
            late_s += [at_s - due_s - index * FRAME_S for index, at_s in enumerate(answer["sent_s"])]
    return np.percentile(late_s or [np.nan], 95) * 1000


def run_rig_trial(directory, suite, agent_config):
    os.environ["RIG_HOME"] = str(directory / "home")
    peak_bytes, cpu_s = run_monitored(
        [RIG, "run", suite, "--no-transcribe", "--json", directory / "run.json"]
    )
    run = Run.model_validate_json((directory / "run.json").read_text())
    call_s = sum(call.ended.at_ms or 0 for call in run.calls) / 1000
    return Trial(
        get_peak_concurrency(run),
        compute_errors(run, directory, agent_config),
        cpu_s * 1000 / call_s,
        compute_agent_lag_ms(directory, agent_config),
        peak_bytes,
        Counter(call.verdict for call in run.calls),
    )


def run_websocket_trial(agent_config, calls, concurrency, transport="twilio", **settings):
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        suite = write_suite(
            directory,
            agent_config,
            transport,
            ON_AGENT_CORE,
            repeat=calls,
            concurrency=concurrency,
            **settings,
        )
        return run_rig_trial(directory, suite, agent_config)


def print_trial(name, *arguments, **settings):
    run_websocket_trial(*arguments, **settings).print_row(name)


def get_peak_concurrency(run):
    """The measured peak concurrency, which may be below the requested one."""
    starts = [call.started_at.timestamp() for call in run.calls]
    ends = [start + (call.ended.at_ms or 0) / 1000 for start, call in zip(starts, run.calls, strict=True)]
    changes = sorted([(time_s, 1) for time_s in starts] + [(time_s, -1) for time_s in ends])
    return max(accumulate(change for _, change in changes))


def format_percentiles(errors_ms):
    return "".join(f"{ms:7.1f}" for ms in np.percentile(np.abs(errors_ms or [np.nan]), [50, 95, 100]))


def to_pcm(clip, rate, dbfs):
    return np.frombuffer(beds.scale_to_dbfs(clip.resample(rate), dbfs).to_pcm16(), np.int16)


def build_burst_config(rate=8000):
    replies = synthesize_replies(VOICES, rate, REPLIES + SOFT_ONSETS)
    return ReferenceAgentConfig(rate, replies, delay_s=0.7, stop_s=0.3, paced=False, bed=None, greets=False)


def load_recorded_replies(directory):
    """The agents' recorded sentences, without surrounding noise: ground truth needs a known noise floor."""
    replies = []
    for call in json.loads((directory / "labels.json").read_text())["clips"]:
        channels, rate = soundfile.read(directory / call["file"], dtype="float32")
        for segment in call["segments"]:
            start_ms, end_ms = segment["start_ms"], segment["end_ms"]
            if segment["speaker"] == "agent" and segment["has_words"] and 1500 < end_ms - start_ms < 4000:
                replies.append(
                    normalize_level(Clip(channels[:, 1].copy(), rate).slice_ms(start_ms, end_ms), 8000)
                )
    return replies


def measure_accuracy(options):
    burst = build_burst_config()
    paced = replace(burst, paced=True)
    late = [np.concatenate([np.zeros(1600, np.int16), reply]) for reply in burst.replies]
    conditions = {
        "burst": burst,
        "paced": paced,
        "burst, 200 ms of leading silence": replace(burst, replies=late),
        "paced, 200 ms of leading silence": replace(paced, replies=late),
        "hiss at -50 dBFS": replace(paced, bed=to_pcm(beds.generate_hiss(30, 8000), 8000, -50)),
        "office 20 dB under the voice": replace(
            paced, bed=to_pcm(beds.generate_office_noise(30, 8000), 8000, VOICE_DBFS - 20)
        ),
    }
    for path in options.bed:
        conditions[f"{path.stem}, 20 dB under"] = replace(
            paced, bed=to_pcm(read_mono(path), 8000, VOICE_DBFS - 20)
        )
    if options.calls_of_people:
        conditions["burst, people on the telephone"] = replace(
            burst, replies=load_recorded_replies(options.calls_of_people)
        )
    for name, agent_config in conditions.items():
        if options.only in name:
            print_trial(name, agent_config, options.calls, options.calls)


def measure_transports(options):
    for transport, rate in TRANSPORT_RATES.items():
        print_trial(
            f"{transport}, {rate // 1000} kHz",
            build_burst_config(rate),
            options.calls,
            options.calls,
            transport,
        )


def measure_noisy_load(agent_config, calls):
    """The agent cannot find the end of speech in noise, so each turn begins and ends with a loud blip."""
    blip = np.tile(np.float32([0.4, 0.4, -0.4, -0.4]), 4)
    with TemporaryDirectory() as scratch:
        turns = []
        for index, turn in enumerate(TURNS):
            speech = normalize_level(synthesize(turn["say"], VOICES[0]), 8000) / 32768
            loud = np.flatnonzero(np.abs(speech) > 0.05)
            soundfile.write(
                path := f"{scratch}/{index}.wav", np.r_[blip, speech[loud[0] : loud[-1]], blip], 8000
            )
            turns.append({"audio": path, **{name: value for name, value in turn.items() if name != "say"}})
        noise = {"background": "street", "snr_db": 18, "packet_loss": 0.01, "echo_db": -30}
        scenarios = [{"id": "noisy", "noise": noise, "turns": turns}]
        print_trial(
            "burst, street, loss and echo",
            replace(agent_config, hears_over=5000),
            2 * calls,
            calls,
            scenarios=scenarios,
        )


def measure_load(options):
    """Each slot makes two calls in sequence, so that set-up and analysis overlap with live calls."""
    burst = build_burst_config()
    for calls in options.burst:
        print_trial("burst", burst, 2 * calls, calls)
    for calls in options.paced:
        print_trial("paced", replace(burst, paced=True), 2 * calls, calls)
    for calls in options.noisy:
        measure_noisy_load(burst, calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("accuracy")
    command.add_argument("--calls", type=int, default=80)
    command.add_argument(
        "--bed", type=Path, action="append", default=[], help="a recording to use as a bed too"
    )
    command.add_argument(
        "--calls-of-people", type=Path, help="two-channel calls with a labels.json, to take replies from"
    )
    command.add_argument("--only", default="", help="only the conditions with this in their name")
    command.set_defaults(run=measure_accuracy)
    command = commands.add_parser("load")
    command.add_argument("--burst", type=int, nargs="*", default=[400])
    command.add_argument("--paced", type=int, nargs="*", default=[200])
    command.add_argument("--noisy", type=int, nargs="*", default=[200])
    command.set_defaults(run=measure_load)
    command = commands.add_parser("wires")
    command.add_argument("--calls", type=int, default=20)
    command.set_defaults(run=measure_transports)
    options = parser.parse_args()
    os.sched_setaffinity(0, {AGENT_CORE})
    print(HEADER)
    options.run(options)


if __name__ == "__main__":
    main()
