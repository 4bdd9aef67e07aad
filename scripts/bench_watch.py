"""Measure the throughput of the webhook of a real `rig watch`.

Calls are posted at a constant rate (open loop) while the watcher's other jobs run. The watcher is then
killed, and the store must contain each acknowledged call exactly once.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
import psutil

from rig.store.production import CallFilter, count_production_calls
from rig.store.store import Store

TOKEN = "the-token-of-the-benchmark"
SETTINGS = "[watch]\nport = 0\n[alarms]\nhandoff_rate = 0.5\nlatency_p95_ms = 5000\n"
EXCHANGES = (
    ("Hi, I'd like {} cheeseburgers and a cola.", "That is {} cheeseburgers and a cola. Anything else?"),
    ("How late are you open on the {}th?", "On the {}th we are open until ten in the evening."),
    ("Can you check order {} for me?", "Order {} left the kitchen a moment ago."),
    ("Add {} large fries, please.", "I have added {} large fries. Is that all?"),
)


def build_payload(number: int, turn_count: int) -> bytes:
    """Vapi's end-of-call report."""
    rng, start_ms, messages = random.Random(number), time.time() * 1000 - 600_000, []
    for turn in range(0, turn_count, 2):
        exchange, quantity = rng.choice(EXCHANGES), rng.randrange(4, 20)
        for role, text, at_s in zip(("user", "bot"), exchange, (turn * 3, turn * 3 + 3), strict=True):
            times = {"secondsFromStart": at_s, "time": start_ms + at_s * 1000}
            times["endTime"] = times["time"] + rng.randrange(1800, 2600)
            messages.append({"role": role, "message": text.format(quantity), **times})
    report = {
        "type": "end-of-call-report",
        "endedReason": "customer-ended-call",
        "call": {"id": f"c{number}"},
    }
    return json.dumps({"message": report | {"artifact": {"messages": messages}}}).encode()


async def post_payloads(url: str, bodies: list[bytes], rate: float) -> tuple[float, list[float]]:
    """Return the total duration, and each response's latency from its request's scheduled time."""

    async def post_payload(body: bytes, due_s: float) -> float:
        async with session.post(url, data=body) as response:
            assert response.status == 200, await response.text()
        return time.monotonic() - due_s

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        start_s, posts = time.monotonic(), []
        for number, body in enumerate(bodies):
            await asyncio.sleep((due_s := start_s + number / rate) - time.monotonic())
            posts.append(asyncio.create_task(post_payload(body, due_s)))
        latencies_s = await asyncio.gather(*posts)
    return time.monotonic() - start_s, latencies_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=6000)
    parser.add_argument("--rate", type=float, default=200, help="requests per second")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    bodies = [build_payload(number, options.turns) for number in range(options.calls)]
    with TemporaryDirectory() as directory:
        Path(directory, "rig.toml").write_text(SETTINGS)
        data_directory, log = Path(directory, "home"), Path(directory, "log")
        env = os.environ | {"RIG_WATCH_TOKEN": TOKEN, "RIG_HOME": str(data_directory), "RIG_STORE_URL": ""}
        command = [Path(sys.executable).with_name("rig"), "watch"]
        with (
            log.open("w") as output,
            subprocess.Popen(command, cwd=directory, env=env, stderr=output) as watcher,
        ):
            try:
                while not (url := re.search(r"http://\S+/calls", log.read_text())):
                    assert watcher.poll() is None, log.read_text()
                    time.sleep(0.1)
                asyncio.run(
                    post_payloads(url[0], bodies[:1], options.rate)
                )  # a warm-up, and later a duplicate
                cpu_before_s = sum((process := psutil.Process(watcher.pid)).cpu_times()[:2])
                duration_s, latencies_s = asyncio.run(post_payloads(url[0], bodies, options.rate))
                cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
            finally:
                watcher.kill()
        with closing(Store(data_directory)) as store:
            stored, judged = (
                count_production_calls(store, call_filter)
                for call_filter in (CallFilter(), CallFilter(is_pending=False))
            )
    median_ms, p99_ms = np.percentile(latencies_s, (50, 99)) * 1000
    print(f"{options.calls:,} calls of {options.turns} turns, offered at {options.rate:g} a second")
    print(
        f"taken at {options.calls / duration_s:.0f} a second; "
        f"answered in {median_ms:.0f} ms, p99 {p99_ms:.0f} ms"
    )
    print(
        f"the watcher's CPU: {cpu_s / options.calls * 1000:.2f} ms a call, with {judged:,} judged meanwhile"
    )
    print(f"in the store after a kill: {stored:,}")
    sys.exit(stored != options.calls)


if __name__ == "__main__":
    main()
