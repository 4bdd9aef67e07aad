"""Timing accuracy and resource use over long runs, under load and under CPU starvation.

uv run scripts/bench_load.py soak [--minutes 30] [--calls 100]
uv run scripts/bench_load.py hour [--minutes 60]
uv run scripts/bench_load.py starve [--seconds 40] [--calls 40]
uv run scripts/bench_load.py knee [--capacity 30] [--seconds 40]
    uv run scripts/bench_load.py chance [--ramps 400]
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import soundfile
from bench_timing import WORKER

from rig.api import open_call_pool, open_run
from rig.diagnostics.doctor import compute_errors, synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig, read_ground_truth
from rig.judge.verdict import LAG_WARNING_MS
from rig.loadtest.api import plan_load
from rig.loadtest.driver import LoadDriver
from rig.loadtest.samples import CallSamples, ReplySamples, find_knee
from rig.observer import Observer
from rig.record import Run

RIG = Path(sys.executable).with_name("rig")
VOICE = "en_US-kristin-medium"
ONE_QUESTION = {"scenarios": [{"id": "ask", "turns": [{"say": "Where is my order?"}]}]}
ONE_QUESTION |= {"expect": [{"latency_p95_ms": 3000}]}
COUNT_TASKS = "len(__import__('asyncio').all_tasks())"


def build_agent_config(**changes):
    settings = {"delay_s": 0.7, "stop_s": 0.3, "paced": False, "bed": None, "greets": False}
    return ReferenceAgentConfig(8000, synthesize_replies([VOICE], 8000), **settings | changes)


def start_rig(directory, *arguments):
    return subprocess.Popen(
        [RIG, *map(str, arguments), "--json", directory / "run.json"],
        env=os.environ | {"RIG_HOME": str(directory / "home")},
        stdout=subprocess.DEVNULL,
        stderr=(directory / "rig.log").open("w"),
    )


def read_result(directory, process):
    if process.wait() not in (0, 1, 3) or not (directory / "run.json").exists():
        sys.exit((directory / "rig.log").read_text())
    return Run.model_validate_json((directory / "run.json").read_text())


def measure_long_call(options):
    """Compare one long call, with a question every 30 s, against the agent's clock."""
    agent_config = build_agent_config(paced=True)
    turns = [{"say": "Where is my order?", "wait_ms": 25_000}] * int(np.ceil(options.minutes * 60 / 29.5))
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        suite = write_suite(
            directory,
            agent_config,
            scenarios=[{"id": "long", "turns": turns}],
            expect=[{"latency_p95_ms": 2000}],
        )
        run = read_result(directory, start_rig(directory, "run", suite, "--no-transcribe"))
        (call,), errors = run.calls, compute_errors(run, directory, agent_config)
        answers = json.loads((directory / "answers.jsonl").read_text())["answers"]
        recorded_ms = soundfile.info(call.audio).duration * 1000
    # The end of each question on the recording, minus the time at which the agent detected it.
    window = min(5, len(turns) // 2)
    ends = [*range(window), *range(-window, 0)]
    ahead_ms = [call.caller_turns[index].end_ms - answers[index]["asked_s"] * 1000 for index in ends]
    print(f"one call of {call.ended.at_ms / 60_000:.1f} minutes and {len(turns)} turns: {call.verdict}")
    print(f"  the clock's drift, first turn to last   {ahead_ms[-1] - ahead_ms[0]:8.2f} ms")
    drift_ms = np.median(ahead_ms[-window:]) - np.median(ahead_ms[:window])
    print(f"  likewise, by the medians of {window} turns     {drift_ms:8.2f} ms")
    print(f"  the recording's length less the call's  {recorded_ms - call.ended.at_ms:8.2f} ms")
    print(f"  latency error in the last turn          {(errors.latency_ms or [np.nan])[-1]:8.2f} ms")
    print(f"  latency error at p95                    {compute_p95(errors.latency_ms):8.2f} ms")
    print(f"  the rig's lateness at p99, and at worst {call.pacing_p99_ms:8.2f} ms, {call.pacing_max_ms} ms")


def run_soak(options):
    """Track memory, sockets, threads and tasks. It uses the Python API, to count tasks in process."""
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        suite = write_suite(directory, build_agent_config())
        run, samples = asyncio.run(sample_soak(suite, options))
    print(
        f"{options.calls} calls at once for {options.minutes:g} minutes: {run.verdict}, {count_verdicts(run)}"
    )
    print(run.load.rig_limit or "The rig kept up.")
    # Discard the first fifth as warm-up, and print the median of each later fifth.
    fifths = [np.median(fifth, axis=0) for fifth in np.array_split(np.array(samples), 5)[1:]]
    names = (
        "memory, MB",
        "  the runner's",
        "  the live processes'",
        "sockets",
        "threads",
        "tasks",
        "calls live",
    )
    for name, values in zip(names, np.transpose(fifths), strict=True):
        print(f"  {name:24}{''.join(f'{value:8.0f}' for value in values)}")


async def sample_soak(suite, options):
    settings = {"calls": options.calls, "ramp_s": 15, "hold_s": options.minutes * 60 - 15}
    plan, load = plan_load(suite, settings | {"transcribe": options.transcribe})
    driver, samples, runner_process = LoadDriver(plan, load), [], psutil.Process()
    async with (
        open_call_pool() as call_workers,
        open_run(plan, call_workers, suite.parent, Observer(), driver) as runner,
    ):
        driving = asyncio.create_task(driver.run_schedule(runner))
        for _ in range(int(options.minutes * 30)):
            await asyncio.sleep(2)
            workers = [
                process for process in runner_process.children(recursive=True) if WORKER in process.cmdline()
            ]
            live_processes = [process for process in workers if "call_worker" in process.cmdline()[-1]]
            all_processes = [runner_process, *workers]
            tasks = [await worker.run(eval, COUNT_TASKS) for worker in call_workers.local_processes]
            samples.append(
                [
                    *(
                        sum(process.memory_info().rss for process in processes) / 1e6
                        for processes in (all_processes, [runner_process], live_processes)
                    ),
                    sum(len(process.net_connections("all")) for process in all_processes),
                    sum(process.num_threads() for process in all_processes),
                    len(asyncio.all_tasks()) + sum(tasks),
                    runner.admission.live_count,
                ]
            )
        await driving
    return runner.run, samples


def run_starved(options):
    """Starve the rig of CPU while it calls a healthy agent, with limits just above the true values."""
    agent_config = build_agent_config()
    rig_core, agent_core = sorted(os.sched_getaffinity(0))[:2]
    for name, starve in (
        ("four busy loops on its core", run_busy_loops),
        ("frozen now and then", freeze_periodically),
    ):
        with TemporaryDirectory() as scratch:
            directory = Path(scratch)
            expect = [{"latency_max_ms": 900, "barge_in_stop_ms": 450}]
            suite = write_suite(
                directory, agent_config, launcher=["taskset", "-c", str(agent_core)], expect=expect
            )
            load = "--calls", options.calls, "--ramp", options.seconds, "--hold", 0, "--transcribe", 0
            os.sched_setaffinity(0, {rig_core})
            process = start_rig(directory, "load", suite, *load, "--latency-p95-ms", 850)
            os.sched_setaffinity(0, {agent_core})
            while process.poll() is None and "Ramp" not in (directory / "rig.log").read_text():
                time.sleep(0.2)
            starve(process, options.seconds, rig_core)
            run = read_result(directory, process)
            truths = read_ground_truth(directory, agent_config, is_mulaw=True)
        print(f"{name}: {run.verdict}, exit code {process.returncode}, {count_verdicts(run)}")
        print(f"  {run.load.rig_limit}\n  {run.load.conclusion}")
        compare_with_truth(run, truths)


def run_busy_loops(_, seconds, core):
    processes = [
        subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) for _ in range(4)
    ]
    try:
        time.sleep(seconds)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def freeze_periodically(process, seconds, _):
    """Stop all of the rig's processes together for 20 to 500 ms, as a container's CPU quota does."""
    rng, until, runner = random.Random(0), time.monotonic() + seconds, psutil.Process(process.pid)
    while time.monotonic() < until and process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            processes = [
                runner,
                *(child for child in runner.children(True) if WORKER in child.cmdline()),
            ]
            for signal_number, pause_s in (
                (signal.SIGSTOP, 0.02 * 25 ** rng.random() ** 3),
                (signal.SIGCONT, 1),
            ):
                for child in processes:
                    child.send_signal(signal_number)
                time.sleep(pause_s)


def compare_with_truth(run, truths):
    """A latency counts as reported if its call is no error and its lag is within the warning threshold."""
    good_ms, unexplained_ms, false_failures = [], [], Counter()
    for call in run.calls:
        truth = truths.get(call.carrier_call_id)
        replies = [turn for turn in call.turns if turn.latency_ms is not None]
        if call.verdict != "error" and truth:
            if len(replies) != len(truth.latencies_ms):
                good_ms.append(np.inf)
            for turn, true_ms in zip(replies, truth.latencies_ms, strict=False):
                if turn.latency_slip_ms <= LAG_WARNING_MS:
                    good_ms.append(abs(turn.latency_ms - true_ms))
                    unexplained_ms.append(good_ms[-1] - turn.latency_slip_ms)
        was_slow = truth and (
            max(truth.latencies_ms, default=0) > 900 or max(truth.stops_ms, default=0) > 450
        )
        false_failures.update(
            finding.kind for finding in call.findings if finding.severity == "fail" and not was_slow
        )
    wrong = sum(ms > LAG_WARNING_MS for ms in good_ms)
    print(f"  false failures: {dict(false_failures) or 0}; a knee named: {run.load.knee is not None}")
    print(
        f"  latencies passed as good: {len(good_ms)}, of which {wrong} are over {LAG_WARNING_MS} ms out"
        f" (worst {max(good_ms, default=0):.1f} ms,"
        f" and {max(unexplained_ms, default=0):.1f} ms beyond its stated slip)"
    )


def measure_knee(options):
    """Ramp to twice the agent's capacity, and print the detected knee."""
    capacity = options.capacity
    for name, changes in {
        f"slows above {capacity}": {"capacity": capacity, "overloaded_delay_s": 0.8},
        f"answers 429 above {capacity}": {"capacity": capacity},
        "has no limit": {},
    }.items():
        with TemporaryDirectory() as scratch:
            directory = Path(scratch)
            suite = write_suite(directory, build_agent_config(delay_s=0.4, **changes), **ONE_QUESTION)
            load = "--calls", 2 * capacity, "--ramp", options.seconds, "--hold", 3, "--transcribe", 0
            run = read_result(directory, start_rig(directory, "load", suite, *load, "--latency-p95-ms", 700))
        print(
            f"an agent that {name}: {run.verdict}, {count_verdicts(run)}\n  {run.load.conclusion}", flush=True
        )


def measure_knee_detection(options):
    """The knee detection rate in synthetic ramps to 60 calls, with and without a knee at 30."""
    rng, level_maxima = np.random.default_rng(0), range(5, 61, 5)
    for calls in (60, 200, 1000):
        for name, slower_ms, failing in (("no knee", 0, 0), ("600 ms slower", 600, 0), ("half fail", 0, 0.5)):
            knees = []
            for _ in range(options.ramps):
                live = np.ceil(60 * rng.random(calls) ** 0.5)
                own_ms = np.repeat(rng.normal(0, 100, calls) + slower_ms * (live > 30), 3)
                ms, zeros = own_ms + rng.lognormal(6.5, 0.3, 3 * calls), np.zeros(3 * calls)
                replies = ReplySamples(zeros, np.repeat(live, 3), ms, zeros, np.tile([0, 1, 2], calls))
                failed = rng.random(calls) < 0.03 + failing * (live > 30)
                no_tools = ReplySamples(*[live[:0]] * 5)
                knees.append(
                    find_knee(level_maxima, replies, no_tools, CallSamples(live, live, failed, live < 0))[0]
                )
            named = [knee for knee in knees if knee]
            right = sum(knee.holds <= 30 <= knee.gives_way for knee in named)
            print(
                f"{calls:5} calls, {name:14} named in {len(named) / len(knees):6.1%},"
                f" of which {right} of {len(named)} span 30"
            )


def count_verdicts(run):
    return dict(Counter(call.verdict for call in run.calls))


def compute_p95(errors_ms):
    return np.percentile(np.abs(errors_ms or [np.nan]), 95)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for mode_name, (mode, sizes) in {
        "soak": (run_soak, {"minutes": 30.0, "calls": 100, "transcribe": 0.02}),
        "hour": (measure_long_call, {"minutes": 60.0}),
        "starve": (run_starved, {"seconds": 40, "calls": 40}),
        "knee": (measure_knee, {"capacity": 30, "seconds": 40}),
        "chance": (measure_knee_detection, {"ramps": 400}),
    }.items():
        command = commands.add_parser(mode_name, help=mode.__doc__)
        for name, default in sizes.items():
            command.add_argument(f"--{name}", type=type(default), default=default)
        command.set_defaults(run=mode)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
