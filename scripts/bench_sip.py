"""Measures the error of the rig's SIP timings against ground truth, with many calls on one core.

`rig run` and its child processes share one core, and the reference agent uses another. Linux only.
Each slot makes two consecutive calls, so that call setup and audio analysis overlap with live calls.

    uv run scripts/bench_sip.py [--calls 30 300]
"""

import argparse
import json
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from bench_timing import (
    AGENT_CORE,
    HEADER,
    build_burst_config,
    format_percentiles,
    get_peak_concurrency,
    run_monitored,
)
from sip_agent import HOST, SILENCE

from rig.diagnostics.doctor import compute_errors, write_suite
from rig.record import Run
from rig.workers.agent_process import find_free_port

TARGET_MS = 5


def measure_accuracy(config, concurrency):
    with TemporaryDirectory() as temporary_directory:
        directory, port = Path(temporary_directory), find_free_port()
        script = Path(__file__).resolve().with_name("sip_agent.py")
        command = list(map(str, ["taskset", "-c", AGENT_CORE, sys.executable, script, directory, port]))
        agent = {"url": f"sip:agent@{HOST}:{port}", "greeting": "none", "command": command}
        suite = write_suite(directory, config, agent=agent, repeat=2 * concurrency, concurrency=concurrency)
        os.environ["RIG_HOME"] = str(directory / "home")
        rig = Path(sys.executable).with_name("rig")
        peak_bytes, cpu_s = run_monitored(
            [rig, "run", suite, "--no-transcribe", "--json", directory / "run.json"]
        )
        run = Run.model_validate_json((directory / "run.json").read_text())
        errors = compute_errors(
            run.model_copy(update={"transport": "twilio"}), directory, config
        )  # as mu-law
        agent_late_ms = json.loads((directory / "agent.json").read_text())["late_p99_ms"]
    call_s = sum(call.ended.at_ms or 0 for call in run.calls) / 1000
    verdicts = Counter(call.verdict for call in run.calls) + Counter(unmatched=errors.unmatched_count)
    is_accurate = not errors.unmatched_count and np.percentile(np.abs(errors.latency_ms), 95) <= TARGET_MS
    print(
        f"{f'sip, {concurrency} asked':34}{get_peak_concurrency(run):6} "
        f"{format_percentiles(errors.latency_ms)} {format_percentiles(errors.stop_ms)}"
        f"{cpu_s * 1000 / call_s:12.2f}{peak_bytes / 1e6:8.0f}  {dict(verdicts)}; "
        f"{'holds' if is_accurate and get_peak_concurrency(run) == concurrency else 'DOES NOT HOLD'}; "
        f"agent {agent_late_ms} ms late at p99",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, nargs="+", default=[30, 300], help="concurrency levels")
    options = parser.parse_args()
    os.sched_setaffinity(0, {AGENT_CORE})
    config = replace(build_burst_config(), paced=True, bed=SILENCE)
    print(HEADER)
    for concurrency in options.calls:
        measure_accuracy(config, concurrency)


if __name__ == "__main__":
    main()
