"""Compare the rig with its peers on the same agent and audio, with a target for each ratio. Linux only.

    uv run --group bench scripts/bench_peers.py [start] [websockets] [webrtc] [recognition] [scenarios]

A caller and its child processes share one core, and the reference agent has another. A call count holds if
all calls were concurrent and their p95 error is within the limit. The search is coarse: the table also gives
the next size, and says when the agent saturated first. Run it on an idle machine.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median

import numpy as np
from bench_timing import (
    AGENT_CORE,
    HEADER,
    RIG,
    RIG_CORE,
    Trial,
    build_burst_config,
    get_peak_concurrency,
    run_websocket_trial,
)
from peers import BareSender, Streamdouble, Voicebench, run_peer_trial, run_webrtc_trial, trim_quiet_edges
from webrtc_agent import RATE, SILENCE
from whole_runs import run_many_scenarios, time_first_frames

CALLS = (25, 50, 100, 150, 200, 300, 400, 500, 600, 800)
LEGS = (4, 8, 12, 16, 24, 30, 40, 50, 60, 80)
WEBSOCKET_MS, WEBRTC_MS = 5, 15
SAME_WER = 0.01


@dataclass
class Capacity:
    best_trial: Trial | None = None
    next_size_result: str = "more was not tried"
    is_own_limit: bool = False
    """Whether the caller, and not the agent, saturated at the next size."""

    @property
    def calls(self):
        return self.best_trial.concurrency if self.best_trial else 0

    def __str__(self):
        return f"{self.calls} ({self.next_size_result})"


def describe_failure(trial, calls, limit_ms):
    errors = trial.errors
    worst_ms = max(
        np.percentile(np.abs(errors_ms), 95)
        for errors_ms in (errors.latency_ms or [np.inf], errors.stop_ms or [0])
    )
    if worst_ms <= limit_ms and trial.concurrency == calls and errors.unmatched_count <= calls // 100:
        return None
    return "THE AGENT GAVE OUT" if trial.agent_late_ms > limit_ms / 2 else "does not hold"


def search_capacity(name, run_trial, sizes, start, limit_ms, steps, options):
    """Step up or down from `start` until one size holds and the next does not, or `steps` is reached."""
    capacity, index, tried = Capacity(), sizes.index(start), set()
    while index not in tried and 0 <= index < len(sizes):
        if len(tried) >= steps + options.more_steps + (not capacity.best_trial):
            break
        tried.add(index)
        calls = max(1, round(sizes[index] * options.scale))
        trial = run_trial(calls)
        failure = describe_failure(trial, calls, limit_ms)
        trial.print_row(f"{name}, {calls} asked", failure or "holds")
        if failure:
            capacity.next_size_result, capacity.is_own_limit = (
                f"at {calls}: {failure}",
                "AGENT" not in failure,
            )
        else:
            capacity.best_trial = trial
        index += -1 if failure else 1
    return capacity


def format_row(label, value, target, is_met, detail):
    outcome = {True: "met", False: "MISSED", None: "NOT SHOWN"}[is_met if is_met is None else bool(is_met)]
    return f"{label:48}{value:>8}  {target:12}{outcome:10}{detail}"


def format_capacity_row(label, ours, peer, theirs, target):
    """No result is claimed against a peer whose own limit was not reached."""
    ratio = ours.calls / theirs.calls if theirs.calls else np.nan
    is_shown = theirs.calls and (theirs.is_own_limit if ratio >= target else ours.is_own_limit)
    is_met = ratio >= target if is_shown else None
    return format_row(label, f"{ratio:.1f}x", f">= {target}x", is_met, f"the rig {ours}; {peer} {theirs}")


def measure_startup(options):
    waits_s = asyncio.run(time_first_frames(lambda suite: [RIG, "run", suite], 3))
    wait_s, samples = median(waits_s), ", ".join(f"{sample_s:.2f}" for sample_s in waits_s)
    yield format_row(
        "from `rig run` to the first frame", f"{wait_s:.2f} s", "<= 1 s", wait_s <= 1, f"of {samples}"
    )


def measure_websockets(options):
    os.sched_setaffinity(0, {AGENT_CORE})
    burst = build_burst_config()
    burst = replace(burst, replies=list(map(trim_quiet_edges, burst.replies)))
    find = partial(search_capacity, sizes=CALLS, limit_ms=WEBSOCKET_MS, options=options)
    print(HEADER)
    for name, agent_config, our_start in (("burst", burst, 500), ("paced", replace(burst, paced=True), 300)):
        theirs = find(
            f"voicebench, {name}", partial(run_peer_trial, Voicebench, agent_config), start=150, steps=3
        )
        ours = find(
            f"rig, {name}",
            lambda n, config=agent_config: run_websocket_trial(config, n, n),
            start=our_start,
            steps=2,
        )
        yield format_capacity_row(f"websocket calls, {name}, to voicebench's", ours, "voicebench", theirs, 2)
        if agent_config is burst and ours.best_trial:
            yield from measure_cpu_costs(ours.best_trial, theirs.best_trial, burst, options)


def measure_cpu_costs(ours, voicebench, agent_config, options):
    """CPU cost while calls are live. Post-call analysis is excluded, for the rig and for voicebench."""
    (bare := run_peer_trial(BareSender, agent_config, ours.concurrency)).print_row("bare sender, burst")
    calls = max(1, round(100 * options.scale))
    double = run_peer_trial(Streamdouble, agent_config, calls)
    double.print_row("streamdouble, burst", describe_failure(double, calls, WEBSOCKET_MS) or "holds")
    peers = (
        ("the bare sender", bare, 1.5),
        ("voicebench", voicebench, 1 / 3),
        ("streamdouble", double, None),
    )
    for name, theirs, target in peers:
        if theirs:
            ratio, label = ours.cpu_ms / theirs.cpu_ms, f"CPU per call-second, to {name}'s"
            detail = "; ".join(
                f"{trial.cpu_ms:.2f} ms at {trial.concurrency} calls" for trial in (ours, theirs)
            )
            if target:
                yield format_row(label, f"{ratio:.2f}x", f"<= {target:.2f}x", ratio <= target, detail)
            else:
                yield f"{label:48}{ratio:7.2f}x{'':24}{detail}"


def measure_webrtc(options):
    os.sched_setaffinity(0, {AGENT_CORE})
    agent_config = replace(build_burst_config(RATE), paced=True, bed=SILENCE)
    find = partial(search_capacity, sizes=LEGS, limit_ms=WEBRTC_MS, options=options)
    print(HEADER)
    theirs = find("stock aiortc", partial(run_webrtc_trial, "stock", agent_config), start=12, steps=3)
    enough = next((legs for legs in LEGS if legs >= max(40, 2.5 * theirs.calls / options.scale)), LEGS[-1])
    ours = find("rig", partial(run_webrtc_trial, "smallwebrtc", agent_config), start=enough, steps=1)
    yield format_capacity_row("WebRTC legs, to stock aiortc's", ours, "stock", theirs, 2.5)


def measure_recognition(options):
    import bench_recognition as bench

    os.sched_setaffinity(0, {RIG_CORE})
    engines = bench.load_engines(bench.locate_whisper(bench.DEFAULT_WHISPER), 1)
    pairs = (("stock", bench.RIG_BATCHED, 3), (bench.STOCK_FULL_TRACK, bench.RIG_FULL_TRACK, 1))
    calls = list(bench.generate_synthetic_calls(1))
    calls = calls[: max(1, round(len(calls) * options.scale))]
    results = bench.compare_engines(
        "Synthetic", calls, {name: engines[name] for pair in pairs for name in pair[:2]}
    )
    for stock, rig, target in pairs:
        (stock_s, stock_wer), (our_s, our_wer) = results[stock], results[rig]
        is_met = stock_s / our_s >= target and our_wer <= stock_wer + SAME_WER
        detail = f"WER {our_wer:.1%} against {stock_wer:.1%}"
        yield format_row(
            f"recognition, to {stock}", f"{stock_s / our_s:.1f}x", f">= {target}x", is_met, detail
        )


def measure_scenarios(options):
    count = max(1, round(100 * options.scale))
    took_s, run = run_many_scenarios(count)
    length_s, concurrency = (
        mean(call.ended.at_ms or 0 for call in run.calls) / 1000,
        get_peak_concurrency(run),
    )
    verdicts = Counter(call.verdict for call in run.calls)
    is_as_asked = concurrency == 100 and length_s >= 30 and not verdicts["error"]
    kinds = Counter(finding.kind for call in run.calls for finding in call.findings)
    detail = f"{concurrency} at once, of {length_s:.0f} s each: {dict(verdicts)} {dict(kinds)}"
    is_met = took_s <= 180 if is_as_asked else None
    yield format_row(
        f"{count} scenarios, transcribed, on two cores", f"{took_s:.0f} s", "<= 180 s", is_met, detail
    )


PARTS = {
    "start": measure_startup,
    "websockets": measure_websockets,
    "webrtc": measure_webrtc,
    "recognition": measure_recognition,
    "scenarios": measure_scenarios,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--more-steps", type=int, default=0, help="lets each search go further")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}. Use {', '.join(PARTS)}.")
    sys.stdout.reconfigure(line_buffering=True)
    rows, began_s = [], time.monotonic()
    for name in options.parts or PARTS:
        os.sched_setaffinity(0, {RIG_CORE, AGENT_CORE})
        print(f"\n{name}, {time.monotonic() - began_s:.0f} s in, at a load of {os.getloadavg()[0]:.1f}")
        for line in PARTS[name](options):
            rows.append(line)
            print(f"=> {line}")
    print("", *rows, f"This took {time.monotonic() - began_s:.0f} s.", sep="\n")


if __name__ == "__main__":
    main()
