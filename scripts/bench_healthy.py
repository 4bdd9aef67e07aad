"""False failures and false warnings on healthy agents. Every call uses a real transport.

bench_healthy.py --recordings DIRECTORY [--asterisk DIRECTORY] [--split tuning|held-out] [--calls 200]
"""

import argparse
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from bench_faults import (
    BYE,
    CHECKUP_SCENARIOS,
    GREETING,
    HERE,
    LEAVES,
    LONG,
    SHORT,
    TOOL,
    build_tool_scenario,
    get_checkup_scenario,
    make_calls,
    prepare_scenario,
)
from healthy_dialogues import AGENT_CHANNELS, VOICE_SPEEDS, Directories, build_dialogue_scenario

from rig.cli.onboarding import build_demo_agent_settings
from rig.speech.voices import choose_voice
from rig.workers.agent_process import find_free_port

CALLS_PER_200 = {"production": 40, "harper": 30, "asterisk": 40, "synthetic": 60, "checkup": 30}
SEVERITIES = {"fail": "false failures", "warn": "false warnings", "error": "rig errors"}


def sample_healthy_config(rng, voice):
    bed = rng.choice([None, None, None, "office", "typing", "hiss", "music"])
    return {
        "voice": voice,
        "seed": rng.randrange(1000),
        "speed": rng.choice([0.85, 1, 1.2]),
        "dbfs": rng.choice([-24, -20, -15]),
        "pause_ms": rng.choice([150, 350, 600, 900]),
        "paced": bool(bed) or rng.random() < 0.4,
        "bed": bed,
        "endpoint_ms": rng.choice([500, 700]),
        "think_ms": rng.choice([(50, 200), (200, 900)]),
        "filler_gap_ms": rng.choice([None, None, None, 500, 1800]),
        "idle_ms": 10_000,
    }


def build_checkup_scenario(index, options):
    """Cycle through the checkup's scenarios, plus one with word, timing and tool expectations."""
    rng = random.Random(f"{options.seed}/{options.split}/checkup/{index}")
    names = ["booking", *(name for name in CHECKUP_SCENARIOS if name != "long-call")]
    name = names[index % len(names)]
    if name == "booking":
        scenario = build_tool_scenario(
            1500,
            {"say": "When are you open?", "expect": [{"says": "nine in the morning"}]},
            expect=[{"says": "table for two"}, {"calls_tool": "book_table"}, {"latency_p95_ms": 2500}],
            forbidden=["guaranteed refund"],
        )
    else:
        scenario = get_checkup_scenario(name)
    agent_config = sample_healthy_config(rng, choose_voice("en", rng.choice(list(VOICE_SPEEDS))))
    replies = (LONG, *SHORT) if "options" in str(scenario["turns"][:2]) else SHORT
    agent_config["lines"] = [GREETING, *replies]
    agent_config |= {
        "booking": {**TOOL, "lines": [GREETING, *TOOL["lines"]]},
        "goodbye": {**LEAVES, "lines": [GREETING, BYE], "filler_gap_ms": None},
        "noisy-line": {"noisy_line": True},
        "echo": {"dbfs": -22},
        "pause": {"endpoint_ms": 1300},
    }.get(name, {})
    return prepare_scenario(f"checkup/{index}/{name}", scenario, agent_config)


def generate_demo_scenarios(count):
    orders = (("a cheeseburger", "cheeseburger"), ("onion rings", "onion rings"), ("a lemonade", "lemonade"))
    for index in range(count):
        asked, item = orders[index % len(orders)]
        order = {"say": f"I would like to have {asked}.", "expect": [{"says": item}]}
        menu = [{"say": "What's on the menu?"}, {**order, "interrupt_after_ms": 600 + 150 * index}]
        yield {
            "id": f"demo/{index}",
            "turns": [*(menu if index % 2 else [order]), {"say": "That's all, thanks."}],
            "expect": [{"says": "your total"}, {"calls_tool": "place_order"}],
        }


def generate_scenarios(options, directories):
    """Interleave the sources, so that every prefix has the proportions of `CALLS_PER_200`."""
    counts = Counter()
    for _ in range(options.calls):
        source = min(CALLS_PER_200, key=lambda name: (counts[name] + 0.5) / CALLS_PER_200[name])
        if source == "checkup":
            yield build_checkup_scenario(counts[source], options)
        else:
            yield build_dialogue_scenario(source, counts[source], options.split, options.seed, directories)
        counts[source] += 1


def print_verdict_counts(title, calls_by_group):
    print(f"\n{title:24}{'calls':>6}" + "".join(f"{label:>16}" for label in SEVERITIES.values()))
    for group, calls in calls_by_group.items():
        counts = Counter(call.verdict for call in calls)
        print(f"{group:24}{len(calls):6}" + "".join(f"{counts[verdict]:16}" for verdict in SEVERITIES))


def print_report(calls, tags_by_scenario):
    calls_by_source, calls_by_tag, kind_counts = defaultdict(list), defaultdict(list), defaultdict(Counter)
    for call in calls:
        tags = tags_by_scenario.get(call.scenario, [])
        calls_by_source[call.scenario.partition("/")[0]].append(call)
        for tag in tags:
            calls_by_tag[tag].append(call)
        findings = [(finding.severity, finding.kind, finding.message) for finding in call.findings]
        if call.verdict != "pass" and not findings:
            findings = [(call.verdict, "(no finding)", "; ".join(item.reason for item in call.expectations))]
        for severity, kind, message in findings:
            print(f"{call.id} {call.scenario} [{' '.join(tags)}]: {severity} {kind}: {message}")
        for severity, kind in {finding[:2] for finding in findings}:
            kind_counts[kind][severity] += 1
    print_verdict_counts("source", {**calls_by_source, "all": calls})
    print_verdict_counts("condition", dict(sorted(calls_by_tag.items())))
    print(f"\n{'kind (calls with it)':30}" + "".join(f"{label:>16}" for label in SEVERITIES.values()))
    for kind, counts in sorted(kind_counts.items()):
        print(f"{kind:30}" + "".join(f"{counts[severity]:16}" for severity in SEVERITIES))
    print(f"\nattempts retried after a rig error: {sum(len(call.retries) for call in calls)}")


def measure_healthy_calls(options):
    with tempfile.TemporaryDirectory() as output_directory:
        directories = Directories(options.recordings, options.asterisk, Path(output_directory))
        scenarios = list(generate_scenarios(options, directories))
        port = find_free_port()
        command = [sys.executable, str(HERE / "healthy_agent.py"), str(port)]
        calls = make_calls(scenarios, options, {"url": f"ws://127.0.0.1:{port}", "command": command})
    if options.demo:
        demo_scenarios = list(generate_demo_scenarios(options.demo))
        calls += make_calls(demo_scenarios, options, build_demo_agent_settings([]), concurrency=2)
    print_report(calls, {scenario["id"]: scenario.get("tags", []) for scenario in scenarios})


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--recordings", type=Path, required=True, help="the directory with production_agent and harper_valley"
    )
    parser.add_argument(
        "--asterisk", type=Path, default="/usr/share/asterisk/sounds", help="the Asterisk sounds directory"
    )
    parser.add_argument("--split", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--calls", type=int, default=200, help="fewer calls are an evenly mixed subset")
    parser.add_argument("--demo", type=int, default=0, help="additional calls to the pipecat demo agent")
    parser.add_argument("--concurrency", type=int, default=19)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--home", help="the data directory in which to store the runs")
    options = parser.parse_args()
    if options.calls < 1:
        parser.error(f"--calls must be at least 1, not {options.calls}")
    for name in AGENT_CHANNELS:
        if not (options.recordings / name).is_dir():
            parser.error(f"--recordings {options.recordings} has no {name} directory")
    for name in ("en_US_f_Allison", "es_MX_f_Allison"):
        if not (options.asterisk / name).is_dir():
            parser.error(
                f"--asterisk {options.asterisk} has no {name} directory. "
                "Install asterisk-core-sounds-en-wav and asterisk-core-sounds-es-wav."
            )
    return options


if __name__ == "__main__":
    measure_healthy_calls(parse_arguments())
