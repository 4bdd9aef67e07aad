"""Measure the false-positive rate, the power and the run time of `rig compare`.

python scripts/bench_compare.py rates [--pairs 2000]
python scripts/bench_compare.py speed [--calls 100000]
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from math import log, sqrt
from pathlib import Path
from statistics import median

from sqlalchemy import create_engine, insert, literal, select

from rig.analysis.alignment import RunSummary, summarize_call
from rig.analysis.compare import build_comparison
from rig.judge.scoring import WEIGHTS
from rig.record import Call, Run
from rig.store.store import Store
from rig.store.tables import calls as calls_table

MEAN_MS, SIGMA_MS, SLOWDOWN_MS = 800, 200, 150
NOW = datetime.now(UTC)
WORDS = ("one", "two", "large", "burger", "fries", "cola", "please", "order", "total", "that", "is", "all")
PERSONAS = ("cooperative", "busy", "confused")


@dataclass(frozen=True)
class Simulation:
    scenarios: int
    repeats: int
    turns: int
    call_variance_ratio: float = 0
    """The fraction of the variance that is common to the turns of one call."""
    scenario_variance_ratio: float = 0
    mean_ms: float = MEAN_MS
    has_all_metrics: bool = False
    """Add flaky verdicts, scores, personas, probes, tools and interruptions, so that every test runs."""

    def __str__(self) -> str:
        parts = (
            f"{self.scenarios} scenarios x {self.repeats} repeats x {self.turns} turns",
            self.mean_ms != MEAN_MS and f"mean {self.mean_ms} ms",
            self.call_variance_ratio and f"{self.call_variance_ratio:.0%} shared by call",
            self.scenario_variance_ratio and f"{self.scenario_variance_ratio:.0%} by scenario",
            self.has_all_metrics and "every test",
        )
        return ", ".join(filter(None, parts))


SIMULATIONS = [
    Simulation(10, 1, 5),
    Simulation(1, 10, 5),
    Simulation(5, 2, 5),
    Simulation(50, 1, 1),
    Simulation(1, 5, 10),
    Simulation(5, 1, 10),
    Simulation(10, 1, 5, mean_ms=400),
    Simulation(10, 1, 5, mean_ms=2000),
    Simulation(10, 1, 5, scenario_variance_ratio=0.5),
    Simulation(5, 2, 5, call_variance_ratio=0.2, scenario_variance_ratio=0.3),
    Simulation(5, 2, 5, call_variance_ratio=0.5),
    Simulation(5, 1, 10, call_variance_ratio=0.3),
    Simulation(5, 2, 5, has_all_metrics=True),
    Simulation(6, 8, 2, call_variance_ratio=0.3, scenario_variance_ratio=0.3, has_all_metrics=True),
]


def simulate_call(simulation, rng, scenario, repeat, scenario_effect, slowdown_ms):
    variance = log(1 + (SIGMA_MS / simulation.mean_ms) ** 2)
    shared = scenario_effect * sqrt(simulation.scenario_variance_ratio) + rng.gauss() * sqrt(
        simulation.call_variance_ratio
    )
    turn_sigma = sqrt(variance * (1 - simulation.call_variance_ratio - simulation.scenario_variance_ratio))

    def sample_latency_ms():
        return rng.lognormvariate(
            log(simulation.mean_ms) - variance / 2 + shared * sqrt(variance), turn_sigma
        )

    def build_reply(step, latency_ms, stop_ms=None):
        turn = {"speaker": "agent", "text": "Anything else?", "step": step, "start_ms": 0, "end_ms": 1}
        return turn | {"latency_ms": latency_ms, "stop_ms": stop_ms}

    call = {
        "id": f"{scenario}-{repeat}",
        "scenario": f"scenario-{scenario}",
        "scenario_hash": "0",
        "repeat": repeat,
        "source": "simulated",
        "ended": {"by": "caller", "reason": "script_done"},
        "verdict": "pass",
        "turns": [build_reply(step, sample_latency_ms() + slowdown_ms) for step in range(simulation.turns)],
        "tool_calls": [],
        "expectations": [],
        "findings": [],
        "score": {
            "rubric": "rules",
            "rubric_hash": "0",
            "composite": 100.0,
            "partial": False,
            "criteria": {},
        },
    }
    if simulation.has_all_metrics:
        call["verdict"] = "pass" if rng.gauss() < 0.5 + scenario_effect / 2 else "fail"
        call["score"] |= {
            "rubric": "v2",
            "composite": min(100, max(0, rng.gauss(70 + 5 * scenario_effect, 12))),
        }
        call["caller"] = {"type": PERSONAS[scenario % len(PERSONAS)]}
        call["turns"].append(
            build_reply(simulation.turns, sample_latency_ms() + 1000, stop_ms=sample_latency_ms() / 2)
        )
        call["tool_calls"] = [{"name": "order", "arguments": {}, "step": simulation.turns, "start_ms": 0}]
        call["probes"] = [
            {"name": name, "hash": "0", "good": "yes", "answer": rng.choice(["yes", "no", "not_applicable"])}
            for name in ("polite", "brief")
        ]
    return call


def build_run(name):
    return Run(id=name, suite="s", agent="a", transport="twilio", seed=0, started_at=NOW, status="finished")


def simulate_comparison(simulation, rng, slowdown_ms):
    scenario_effects = [rng.gauss() for _ in range(simulation.scenarios)]
    return build_comparison(
        [
            RunSummary(
                build_run(name),
                [
                    summarize_call(
                        simulate_call(simulation, rng, scenario, repeat, scenario_effect, added_ms)
                    )
                    for scenario, scenario_effect in enumerate(scenario_effects)
                    for repeat in range(simulation.repeats)
                ],
            )
            for name, added_ms in (("a", 0), ("b", slowdown_ms))
        ]
    )


def measure_error_rates(pair_count):
    print(f"{pair_count:,} pairs each. Log-normal latency: mean {MEAN_MS} ms, deviation {SIGMA_MS} ms.")
    print(f"{'':88}{'any regression':>15}{f'+{SLOWDOWN_MS} ms found':>15}")
    for simulation in SIMULATIONS:
        rng = random.Random(str(simulation))
        false_positives = sum(simulate_comparison(simulation, rng, 0).regressed for _ in range(pair_count))
        detections = sum(
            (difference.metric, difference.verdict) == ("latency_ms", "worse")
            for _ in range(pair_count)
            for difference in simulate_comparison(simulation, rng, SLOWDOWN_MS).differences
        )
        print(
            f"{simulation!s:88}{false_positives / pair_count:15.1%}{detections / pair_count:15.1%}",
            flush=True,
        )


def build_full_call(rng, run, number, scenarios):
    """Build a call the size of a real 11-turn call. Reply wording varies, as with a language model."""
    scenario, repeat = number % scenarios, number // scenarios
    record = simulate_call(Simulation(1, 1, 4, has_all_metrics=True), rng, scenario, repeat, 0, 0)
    script, turns = random.Random(scenario), []
    for reply in [record["turns"][0] | {"step": None, "latency_ms": None}, *record["turns"]]:
        if reply["step"] is not None:
            caller_text = " ".join(script.choices(WORDS, k=9))
            turns.append(
                {"speaker": "caller", "text": caller_text, "intended": caller_text, "step": reply["step"]}
            )
        text = " ".join([*script.choices(WORDS, k=14), *rng.choices(WORDS, k=rng.choice([1, 2, 6]))])
        sentences = [{"text": half, "start_ms": 0, "end_ms": 900} for half in (text[:40], text[40:])]
        sound = {"loudness_db": -20.5, "pitch_hz": 190.1}
        turns.append(reply | {"text": text, "spans": [(0, 900)] * 3, "sentences": sentences, "sound": sound})
    record["score"]["criteria"] = dict.fromkeys(WEIGHTS, 4)
    checks = [
        {"kind": "says", "outcome": record["verdict"], "reason": text, "expected": f"says: {word}"}
        for word in WORDS[:4]
    ]
    overrides = {"id": f"{run}-{number}", "started_at": NOW, "turns": turns, "expectations": checks}
    return Call.model_validate(record | overrides)


def populate_store(data_directory, call_count):
    """Four runs are stored call by call. The other runs are copies of their rows."""
    rng = random.Random(0)
    with closing(Store(data_directory)) as store:
        for run, scenarios in (("wide-a", 1000), ("wide-b", 1000), ("deep-a", 50), ("deep-b", 50)):
            store.add_run(build_run(run), "")
            for number in range(1000):
                store.add_call(run, number, build_full_call(rng, run, number, scenarios), None)
        copies = [f"copy-{number}" for number in range(call_count // 1000 - 4)]
        for run in copies:
            store.add_run(build_run(run), "")
        print(f"A call's record is {len(store.load_call_records('wide-a')[0]):,} bytes.")
    with create_engine(f"sqlite:///{data_directory}/rig.db").begin() as connection:
        for run in copies:
            overrides = {"id": literal(run) + calls_table.c.id, "run_id": literal(run)}
            rows = select(*(overrides.get(column.name, column) for column in calls_table.c))
            rows = rows.where(calls_table.c.run_id == "wide-a")
            connection.execute(insert(calls_table).from_select(list(calls_table.c), rows))


def measure_speed(call_count):
    rig = Path(sys.executable).with_name("rig")
    with tempfile.TemporaryDirectory() as data_directory:
        print(f"Storing {call_count:,} calls.", flush=True)
        populate_store(data_directory, call_count)
        for kind, description in (("deep", "50 scenarios x 20 repeats"), ("wide", "1,000 scenarios")):
            for extra in ([], ["--json", f"{data_directory}/out.json"]):
                wall_times_s, cpu_times_s = [], []
                for _ in range(7):
                    start_s, before = time.perf_counter(), get_children_cpu_s()
                    command = [rig, "compare", f"{kind}-a", f"{kind}-b", *extra]
                    subprocess.run(
                        command,
                        check=True,
                        capture_output=True,
                        env=os.environ | {"RIG_HOME": data_directory},
                    )
                    wall_times_s.append(time.perf_counter() - start_s)
                    cpu_times_s.append(get_children_cpu_s() - before)
                summary = (
                    f"median {median(wall_times_s):.2f} s, longest {max(wall_times_s):.2f} "
                    f"s, CPU {median(cpu_times_s):.2f} s"
                )
                print(f"{description + (', --json' if extra else ''):36}{summary}", flush=True)


def get_children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rates", "speed"])
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--calls", type=int, default=100_000)
    arguments = parser.parse_args()
    measure_error_rates(arguments.pairs) if arguments.what == "rates" else measure_speed(arguments.calls)
