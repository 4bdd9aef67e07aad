"""Measures the time to judge many stored calls without an LLM.

Each call has eight turns and five tool calls. Besides the built-in detectors, it is checked for an order, a
state, tool arguments, a count, a sequence, phrases, a pattern and a latency. One in five has a wrong cart.
"""

import argparse
import random
import time
from collections import Counter
from datetime import UTC, datetime

from rig.judge.verdict import judge_call
from rig.record import Call, Ending, ToolCall, Turn
from rig.suite.schema import Suite

COMBO = {"item": "combo", "modifiers": [{"name": "cola", "group": "drink", "modifiers": ["no ice"]}]}
BURGERS = {"item": "cheeseburger", "quantity": 2, "modifiers": ["no onions", "extra cheese"]}
TOOL_EXPECTATIONS = [
    {"order": [BURGERS, COMBO, "fries"]},
    {"state": {"cart": {"$contains": [{"item": "fries"}]}}},
    {"calls_tool": {"name": "pay", "arguments": {"method": "card"}, "times": 1}},
    {"calls_tool": {"sequence": ["add", "pay"]}},
    {"never_calls_tool": "refund"},
]
OTHER_EXPECTATIONS = [
    {"says": "your total is"},
    {"never_says": "free"},
    {"matches": r"order \d+"},
    {"latency_p95_ms": 1500},
]
CALLER_TEXTS = ("Two cheeseburgers, no onions.", "And a combo with a cola.", "Fries too.", "That is all.")


def build_scenario(expect):
    suite = Suite.model_validate(
        {
            "name": "checks",
            "agent": {"url": "ws://127.0.0.1"},
            "stubs": {"tools": {"add": {"cart": "add"}}},
            "scenarios": [
                {"id": "order", "turns": [{"say": text} for text in CALLER_TEXTS], "expect": expect}
            ],
        }
    )
    return suite.resolve_scenario(suite.scenarios[0])


def build_call_json(number):
    rng = random.Random(number)
    burger = {"name": "Cheeseburger", "modifiers": [{"name": "onion", "action": "NO"}, "extra cheese"]}
    cart = [burger, burger if number % 5 else {"name": "Cheeseburger"}, COMBO, {"item": "fries", "qty": 1}]
    rng.shuffle(cart)
    total = f"Your total is ${rng.randrange(5, 60)}.{rng.randrange(10, 99)}, for order {number}."
    replies = (
        "Two cheeseburgers. Anything else?",
        "One combo with a cola.",
        "I have added the fries.",
        total,
    )
    turns = []
    for step, (caller_text, reply) in enumerate(zip(CALLER_TEXTS, replies, strict=True)):
        at_ms, latency_ms = step * 7000, rng.randrange(500, 900)
        start_ms = at_ms + 2000 + latency_ms
        spoken = {"start_ms": start_ms, "end_ms": start_ms + 2200, "spans": [(start_ms, start_ms + 2200)]}
        turns += [
            Turn(speaker="caller", text=caller_text, start_ms=at_ms, end_ms=at_ms + 2000, step=step),
            Turn(speaker="agent", text=reply, step=step, latency_ms=latency_ms, latency_slip_ms=1, **spoken),
        ]
    tool_fields = {"valid": True, "status": 200, "step": 3, "start_ms": 23_100, "end_ms": 23_200}
    tool_specs = [*(("add", item) for item in cart), ("pay", {"method": "Card"})]
    return Call(
        id=str(number),
        scenario="order",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="caller", reason="script_done", at_ms=28_000),
        turns=turns,
        tool_calls=[
            ToolCall(name=name, arguments=arguments, **tool_fields) for name, arguments in tool_specs
        ],
        tool_trace="whole",
        state={"cart": cart},
    ).model_dump_json()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    records = list(map(build_call_json, range(parser.parse_args().calls)))
    for name, expect in (
        ("all", TOOL_EXPECTATIONS + OTHER_EXPECTATIONS),
        ("of tools and carts alone", TOOL_EXPECTATIONS),
    ):
        scenario, start_s, start_cpu_s = build_scenario(expect), time.perf_counter(), time.process_time()
        verdicts = Counter(
            judge_call(Call.model_validate_json(record), scenario).verdict for record in records
        )
        elapsed = f"{time.perf_counter() - start_s:.1f} s ({time.process_time() - start_cpu_s:.1f} s of CPU)"
        print(f"Expectations {name}: {len(records):,} calls read and judged in {elapsed}; {dict(verdicts)}")


if __name__ == "__main__":
    main()
