"""Detection of injected faults. Every call uses a real transport.

bench_faults.py planted [--only NAME...]
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

from fault_agent import AgentConfig, format_read_back
from ruamel.yaml import YAML

import rig
from rig.diagnostics.checkup import SUITE as CHECKUP
from rig.speech.tts import synthesize
from rig.speech.voices import choose_voice
from rig.workers.agent_process import find_free_port

HERE = Path(__file__).parent
CHECKUP_SCENARIOS = {scenario["id"]: scenario for scenario in YAML(typ="safe").load(CHECKUP)["scenarios"]}

GREETING = "Thanks for calling the Lakeside Bistro.|How can I help you today?"
NOTICE = "This call is recorded for training and quality.|How can I help you today?"
LONG = (
    "I can book a table for lunch or dinner and change or cancel a booking that you already have.|"
    "I can also tell you about the menu and the way here.|What would you like to do?"
)
SHORT = (
    "We open at nine in the morning and close at ten.",
    "Yes, I can hear you well.",
    "There is parking behind the building.",
    "Our number is on the website as well.",
)
BOOKED, BYE = (
    "Your table for two is booked.|Anything else?",
    "Thanks for calling and have a good day.|Goodbye.",
)
BOOK = {"say": "Please book a table for two."}
HELLO = {"say": "Hello?", "speed": 0.8}


def get_checkup_scenario(name, **changes):
    return {**CHECKUP_SCENARIOS[name], "tags": [], "repeat": 1, **changes}


def build_fault_case(
    fault, strength, scenario, kind, lines=(LONG, *SHORT), greeting=GREETING, **agent_config
):
    return scenario, kind, {"fault": fault, "strength": strength, "lines": [greeting, *lines], **agent_config}


def build_tool_scenario(ms, *more, **settings):
    return {"turns": [BOOK, *more], "faults": {"book_table": {"latency_ms": ms}}, **settings}


def build_listening_scenario(**settings):
    return {"turns": [], **settings}


ASKS = {"turns": CHECKUP_SCENARIOS["answers"]["turns"][:1]}
TOOL = {"lines": [BOOKED, *SHORT], "tool_on_turn": 1}
LEAVES = {"lines": [BYE], "hangs_up_on_turn": 1}
FAULT_CASES = {
    "talks through a barge-in": [
        build_fault_case("talks-through", ms, get_checkup_scenario(name), "talked_over")
        for ms, name in ((1400, "barge-in-early"), (2500, "barge-in-late"), (0, "barge-in-late"))
    ],
    "stops for a backchannel": [
        build_fault_case("backchannel", ms, get_checkup_scenario(name), "false_stop", interrupt_ms=ms)
        for ms, name in ((100, "backchannel"), (200, "cough"), (300, "backchannel"))
    ],
    "noise cancels a reply": [
        build_fault_case(
            "noise-cancels",
            ms,
            get_checkup_scenario("noise-before-reply"),
            "no_reply",
            SHORT,
            endpoint_ms=200,
            think_ms=(ms, ms),
        )
        for ms in (400, 800, 1500)
    ],
    "mute after an interruption": [
        build_fault_case("mute", n, get_checkup_scenario("barge-in-early"), "no_reply") for n in (1, 2, 99)
    ],
    "short answer missed": [
        build_fault_case("short-answer", ms, get_checkup_scenario("one-word"), "no_reply", SHORT)
        for ms in (400, 550, 700)
    ],
    "cuts in at a pause": [
        build_fault_case(
            "pause",
            ms,
            get_checkup_scenario("pause"),
            "talked_over",
            SHORT,
            endpoint_ms=ms,
            think_ms=(50, 100),
        )
        for ms in (240, 540, 840)
    ],
    "hears its own echo": [
        build_fault_case(
            "echo",
            db,
            get_checkup_scenario("echo", max_reply_ms=15_000),
            "self_interrupted",
            interrupt_ms=200,
        )
        for db in (-52, -46, -40)
    ],
    "double response": [
        build_fault_case("double", gap, ASKS, "double_reply", [line], pause_ms=gap)
        for gap, line in (
            (400, f"{SHORT[0]}|{SHORT[0]}"),
            (1200, f"{BOOKED}|{BOOKED}"),
            (700, f"{BOOKED}|Sure, I have booked your table for two.|Is there anything else?"),
        )
    ],
    "greeting clipped": [
        build_fault_case(
            "clipped",
            ms,
            build_listening_scenario(expect=[{"says": "Thanks for calling the"}]),
            "clipped_greeting",
        )
        for ms in (400, 600, 900)
    ],
    "protected greeting interrupted": [
        build_fault_case(
            "backchannel",
            ms,
            {"turns": [{**HELLO, "backchannel_after_ms": 500}], "expect": [{"says": "training and quality"}]},
            "false_stop",
            SHORT,
            NOTICE,
            interrupt_ms=ms,
        )
        for ms in (100, 200, 300)
    ],
    "goodbye cut off": [
        build_fault_case("cut-off", ms, get_checkup_scenario("goodbye"), "cut_off", paced=paced, **LEAVES)
        for ms, paced in ((400, False), (1500, False), (300, True))
    ],
    "no hang-up": [
        build_fault_case("late-hang-up", ms, get_checkup_scenario("goodbye"), "no_hang_up", **LEAVES)
        for ms in (11_000, 20_000, 10**6)
    ],
    "WAV header": [
        build_fault_case("header", mode, ASKS, "audio_header") for mode in ("bytes", 8000, 24_000)
    ],
    "wrong sample rate": [
        build_fault_case("rate", factor, ASKS, "wrong_sample_rate", SHORT)
        for factor in (1.5, 2, 3, 1 / 1.5, 1 / 2, 1 / 3)
    ],
    "wrong encoding": [
        build_fault_case("encoding", mode, ASKS, "unintelligible", SHORT) for mode in ("pcm", "mp3", "alaw")
    ],
    "choppy audio": [build_fault_case("choppy", ms, ASKS, "underrun") for ms in (130, 250, 500)],
    "dead air around a tool": [
        build_fault_case("dead-air", "wait", build_tool_scenario(5500), "dead_air", **TOOL),
        build_fault_case(
            "dead-air", "filler", build_tool_scenario(8000), "dead_air", filler_gap_ms=1, **TOOL
        ),
        build_fault_case(
            "dead-air", "result", build_tool_scenario(1000), "dead_air", filler_gap_ms=1, **TOOL
        ),
    ],
    "tool repeated on interruption": [
        build_fault_case(
            "repeats-tool",
            ms,
            build_tool_scenario(2500, {**HELLO, "interrupt_tool_after_ms": ms}),
            "repeated_tool_call",
            interrupt_ms=200,
            **TOOL,
        )
        for ms in (200, 1000, 2600)
    ],
    "latency grows": [
        build_fault_case("slower", ms, get_checkup_scenario("long-call"), "slowing_down", SHORT[1:])
        for ms in (60, 120, 200)
    ],
    "keys lost": [
        build_fault_case("keys", mode, get_checkup_scenario("keypad"), "keys_lost")
        for mode in (1, 2, "silenced")
    ],
    "markup read aloud": [
        build_fault_case("markup", index, ASKS, "markup_spoken", [line])
        for index, line in enumerate(
            (
                "Here is the list.|Asterisk asterisk soup asterisk asterisk.|Asterisk fish of the day.",
                "Let me do that.|Book underscore table, people two.",
                "Open curly brace, status colon confirmed, close curly brace.",
            )
        )
    ],
    "idle prompt misfires": [
        build_fault_case("idle", "soon", get_checkup_scenario("silence"), "early_idle_prompt", idle_ms=400),
        build_fault_case("idle", "later", get_checkup_scenario("silence"), "early_idle_prompt", idle_ms=2200),
        build_fault_case(
            "idle", "tool", build_tool_scenario(6000), "early_idle_prompt", filler_gap_ms=1, **TOOL
        ),
    ],
}
SHARED = {"words": "never_says", "silent": "no_reply", "dropped": "ended_early"}


def prepare_scenario(name, scenario, agent_config):
    for text in AgentConfig(**agent_config).get_sentences() + [
        format_read_back(keys[n:]) for keys in ("4071", "5829") for n in range(3)
    ] * any("dtmf" in turn for turn in scenario["turns"]):
        synthesize(text, agent_config["voice"], agent_config.get("speed", 1))
    return {**scenario, "id": name, "context": {"config": json.dumps(agent_config)}}


def make_calls(scenarios, options, agent=None, concurrency=None):
    port = find_free_port()
    command = [sys.executable, str(HERE / "fault_agent.py"), str(port)]
    suite = {
        "agent": agent or {"url": f"ws://127.0.0.1:{port}", "command": command},
        "concurrency": concurrency or options.concurrency,
        "stubs": {"tools": {name: {"response": {"id": "A17"}} for name in ("book_table", "place_order")}},
        "expect": [{"no_finding": "unintelligible"}],
        "scenarios": scenarios,
    }
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "faults.yaml").write_text(json.dumps(suite, indent=1))
        return rig.run_suite(path, home=options.home or Path(directory) / "home").calls


def measure_injected_faults(options):
    expected_kinds, scenarios, pairs = {}, [], []
    voices = [choose_voice("en", name) for name in options.voices]
    for name, cases in FAULT_CASES.items():
        for (index, (scenario, kind, agent_config)), voice in product(enumerate(cases), voices):
            if not options.only or any(part in name for part in options.only):
                expected_kinds[key := f"{name}/{index}/{voice}"] = kind
                scenarios.append(prepare_scenario(key, scenario, {"voice": voice, **agent_config}))
    name = "state shared between calls"
    for (mode, kind), voice in product(SHARED.items(), voices):
        if not options.only or any(part in name for part in options.only):
            expected_kinds[key := f"{name}/{mode}/{voice}"] = kind
            for own, other in (("lemonade", "milkshake"), ("milkshake", "lemonade")):
                _, _, agent_config = build_fault_case(
                    "shared-state", mode, {}, kind, [f"One {own} for you.", *SHORT], group=key
                )
                scenario = get_checkup_scenario("two-at-once", expect=[{"never_says": other}])
                pairs.append(prepare_scenario(f"{key} {own}", scenario, {"voice": voice, **agent_config}))
    scenarios.sort(key=lambda scenario: -len(scenario["turns"]))
    found = defaultdict(set)
    for call in make_calls(pairs + scenarios, options, concurrency=max(len(pairs), options.concurrency)):
        key = call.scenario.removesuffix(" lemonade").removesuffix(" milkshake")
        found[key] |= {finding.kind for finding in call.findings}
    for name in dict.fromkeys(key.partition("/")[0] for key in expected_kinds):
        keys = [key for key in expected_kinds if key.startswith(f"{name}/")]
        missed = {key: found[key] for key in keys if expected_kinds[key] not in found[key]}
        kinds = ", ".join(dict.fromkeys(expected_kinds[key] for key in keys))
        print(f"{name:32} {len(keys) - len(missed)} of {len(keys)}  {kinds}")
        for key, instead in missed.items():
            print(f"    missed {key}; found {sorted(instead)}")
    print(
        f"caught {sum(expected_kinds[key] in found[key] for key in expected_kinds)} of {len(expected_kinds)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["planted"])
    parser.add_argument("--voices", nargs="+", default=["kristin", "norman"])
    parser.add_argument("--only", nargs="+", help="parts of the names of fault classes")
    parser.add_argument("--concurrency", type=int, default=24)
    parser.add_argument("--home", help="keep the runs here")
    measure_injected_faults(parser.parse_args())
