"""Times `rig import` on many transcripts, and checks that real exports are parsed correctly.

The transcripts are generated in five formats, each with ten turns and a tool call.
`--exports` is a directory of real exports, with each file's counts in expected.json.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from rig.production.api import CallInbox, import_calls
from rig.store.production import CallFilter, count_production_calls, list_production_calls
from rig.store.store import Store

_NAMES = ("Ada", "Bo", "Carla", "Dev", "Emil", "Fatima", "Gus", "Hana", "Ivo", "June", "Kemal", "Lena")
_THINGS = ("kettle", "lamp", "desk", "router", "blender", "jacket", "tent", "monitor", "rug", "drill")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_EPOCH_MS = 1_800_000_000_000


def generate_turns(number: int) -> list[tuple[str, str, int, int]]:
    """Most lines differ between calls, so that caches do not bias the timing."""
    rng = random.Random(number)
    name, thing, day = rng.choice(_NAMES), rng.choice(_THINGS), rng.choice(_DAYS)
    order, price = rng.randrange(10_000, 99_999), rng.randrange(500, 30_000) / 100
    lines = [
        "Thanks for calling Acme. How can I help?",
        f"Hi, this is {name}. My {thing} has not come, and I ordered it {rng.randrange(3, 20)} days ago.",
        f"I am sorry about that, {name}. What is the order number?",
        f"It is {order}.",
        f"Order {order} left our depot on {day}. It should reach you by {rng.randrange(1, 9)} PM tomorrow.",
        f"Can I have the postage back? I paid {price} dollars in all.",
        f"Yes, I have refunded ${price / 10:.2f} for the {thing}. Is there anything else?",
        "No, that is all, thanks.",
        f"You are welcome, {name}. Goodbye!",
        "Bye.",
    ]
    turns, at_ms = [], 0
    for index, text in enumerate(lines):
        start_ms = at_ms + rng.randrange(400, 1500)
        at_ms = start_ms + 60 * len(text)
        turns.append(("user" if index % 2 else "agent", text, start_ms, at_ms))
    return turns


def build_vapi_export(number: int) -> dict:
    messages: list[dict] = [
        {"role": role.replace("agent", "bot"), "message": text, "time": _EPOCH_MS + start}
        | {"endTime": _EPOCH_MS + end, "secondsFromStart": start / 1000}
        for role, text, start, end in generate_turns(number)
    ]
    tool_start_ms = messages[3]["endTime"]
    request = {"id": "t1", "function": {"name": "track", "arguments": f'{{"order": {number}}}'}}
    messages[4:4] = [
        {"role": "tool_calls", "time": tool_start_ms + 100, "toolCalls": [request]},
        {"role": "tool_call_result", "time": tool_start_ms + 300, "toolCallId": "t1", "result": "depot"},
    ]
    report = {"type": "end-of-call-report", "endedReason": "customer-ended-call"}
    return {"message": report | {"call": {"id": f"v{number}"}, "artifact": {"messages": messages}}}


def build_retell_export(number: int) -> dict:
    entries: list[dict] = []
    for role, text, start, end in generate_turns(number):
        word_s = (end - start) / 1000 / len(words := text.split())
        timed = [
            {"word": word, "start": start / 1000 + index * word_s, "end": start / 1000 + (index + 1) * word_s}
            for index, word in enumerate(words)
        ]
        entries.append({"role": role, "content": text, "words": timed})
    entries[4:4] = [
        {"role": "tool_call_invocation", "tool_call_id": "t1", "name": "track", "arguments": "{}"},
        {"role": "tool_call_result", "tool_call_id": "t1", "content": "depot"},
    ]
    call = {"call_id": f"r{number}", "agent_id": "acme", "call_status": "ended"}
    return call | {"disconnection_reason": "user_hangup", "transcript_with_tool_calls": entries}


def build_elevenlabs_export(number: int) -> dict:
    entries: list[dict] = [
        {"role": role, "message": text, "time_in_call_secs": start // 1000}
        for role, text, start, _ in generate_turns(number)
    ]
    entries[3]["tool_calls"] = [{"request_id": "t1", "tool_name": "track", "params_as_json": "{}"}]
    return {"conversation_id": f"e{number}", "agent_id": "acme", "transcript": entries}


def build_native_export(number: int) -> dict:
    turns: list[dict] = [
        {"speaker": role, "text": text, "start_ms": start, "end_ms": end}
        for role, text, start, end in generate_turns(number)
    ]
    turns.insert(4, {"tool": "track", "arguments": {"order": number}, "result": "depot"})
    return {"id": number, "ended": "caller", "turns": turns}


def write_transcripts(directory: Path, count: int) -> None:
    directory.mkdir()
    makers = (build_vapi_export, build_retell_export, build_elevenlabs_export, build_native_export, None)
    for number in range(count):
        if maker := makers[number % len(makers)]:
            (directory / f"{number}.json").write_text(json.dumps(maker(number)))
        else:
            lines = (f"{role.title()}: {text}\n" for role, text, *_ in generate_turns(number))
            (directory / f"{number}.txt").write_text("".join(lines))


def time_command(label: str, directory: Path, home: Path) -> None:
    before, start_s = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-c", "from rig.cli.main import app; app()", "import", str(directory)]
    subprocess.run(command, env=os.environ | {"RIG_HOME": str(home)}, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    elapsed_s = time.perf_counter() - start_s
    print(f"{label}: {elapsed_s:.1f} s ({cpu_s:.1f} s of CPU, {after.ru_maxrss // 1024} MB)")


def time_payloads(store: Store, first: int, count: int, threads: int) -> None:
    payloads = [build_vapi_export(number) for number in range(first, first + count)]
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(CallInbox(store, ["cards"]).ingest_payload, payloads))
    elapsed_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
    cpu = f"{1000 * cpu_s / count:.1f} ms of CPU each"
    print(f"payloads, {threads} at once: {count / elapsed_s:.0f} a second ({cpu})")


def time_searches(store: Store) -> None:
    for call_filter in (
        CallFilter(),
        CallFilter(text="order"),
        CallFilter(text="Fatima tent"),
        CallFilter(verdict="fail"),
    ):
        start_s = time.perf_counter()
        list_production_calls(store, call_filter)
        match_count = count_production_calls(store, call_filter)
        label = call_filter.text or call_filter.verdict or "all"
        print(f"a page of {label!r}, of {match_count:,}: {1000 * (time.perf_counter() - start_s):.0f} ms")


def check_exports(directory: Path, home: Path) -> bool:
    results = []
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        [call] = import_calls(directory / name, home=home).run.calls
        merged = [speaker for speaker, _ in groupby(turn.speaker for turn in call.turns)]
        counts = {"caller_turns": len(call.caller_turns), "agent_turns": len(call.agent_turns)}
        counts |= {f"{side}_turns_merged": merged.count(side) for side in ("caller", "agent")}
        counts |= {"tool_calls": len(call.tool_calls)}
        results.append(counts.items() <= expected.items())
        print(f"{name}: {'right' if results[-1] else f'WRONG, {counts}'}; {call.verdict}")
    print(f"exports read rightly: {sum(results)} of {len(results)}")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--exports", type=Path)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        directory, home = Path(scratch, "calls"), Path(scratch, "home")
        write_transcripts(directory, options.calls)
        time_command(f"{options.calls:,} transcripts", directory, home)
        time_command("the same again", directory, home)
        with closing(Store(home)) as store:
            stored, passed = (
                count_production_calls(store, CallFilter(verdict=verdict)) for verdict in (None, "pass")
            )
            print(f"stored: {stored:,}, of which {passed:,} passed")
            time_searches(store)
            for threads in (1, 16):
                time_payloads(store, options.calls * threads, min(options.calls, 1000), threads)
        is_correct = not options.exports or check_exports(options.exports, Path(scratch, "exports"))
    sys.exit(not (is_correct and stored == passed == options.calls))


if __name__ == "__main__":
    main()
