"""Measure the time of the operations report and the dashboard over many production calls.

usage: python scripts/bench_report.py [--calls 100000] [--folder DIR]

The first report must assess every call, and the second uses the stored assessments. No LLM is called.
With `--folder`, the project is retained in that directory and reused.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fastapi.testclient import TestClient
from rich.progress import track
from sqlalchemy import delete

from rig.console.project import Project
from rig.console.server import create_app
from rig.record import Call, Ending, Run, Turn
from rig.record.call import Origin, Review
from rig.store.production import count_production_calls
from rig.store.store import Store
from rig.store.tables import PRODUCTION, assessments, quality_days, report_requests

PERIOD, START, DAYS = "2026-Q4", datetime(2026, 10, 1, 4, tzinfo=UTC), 92
SETTINGS = """\
[project]
timezone = "America/New_York"
[report]
target = 0.8
[quality.intents]
order = ["I'd like", "can I get", "place an order"]
"order status" = ["where is my order", "still waiting", "has not arrived"]
refund = ["refund", "money back", "charged twice"]
hours = ["what time", "are you open", "opening hours"]
"""
REQUESTS = (
    *["Hi, I'd like two double cheeseburgers and a large fries for pickup."] * 4,
    *["Hello, where is my order? It is number {}, and it has been an hour."] * 2,
    "I was charged twice for order {}, so I want my money back.",
    "What time do you close tonight at the Main Street store?",
    "Do the buns have sesame in them? My son is allergic.",
)
FOLLOW_UPS = (
    "Yes, that's right.",
    "No, give me a moment. It is {}.",
    "Okay, and can you text me the receipt?",
)
REPLY = "Thanks. I have that down under {}, and it will be ready soon. Is there anything else?"


def generate_call(number: int, call_count: int) -> Call:
    """Build a call of about nine turns."""
    rng = random.Random(number)
    requests_human = rng.random() < 0.15
    utterances = [rng.choice(REQUESTS), *rng.choices(FOLLOW_UPS, k=rng.randint(1, 5))]
    turns = [Turn(speaker="agent", text="Welcome to Burger Line. How can I help?", start_ms=300, end_ms=2400)]
    for step, text in enumerate([*utterances, *["Can I talk to a real person, please?"] * requests_human]):
        start_ms, latency_ms, code = (
            3000 + 9000 * step,
            round(rng.lognormvariate(6.6, 0.3)),
            rng.randrange(10_000),
        )
        turns.append(
            Turn(
                speaker="caller", text=text.format(code), step=step, start_ms=start_ms, end_ms=start_ms + 3000
            )
        )
        times = {
            "start_ms": start_ms + 3000 + latency_ms,
            "end_ms": start_ms + 8500,
            "latency_ms": latency_ms,
        }
        turns.append(Turn(speaker="agent", text=REPLY.format(code), step=step, **times))
    agent = rng.choices(("burger-bot", "support-line", "night-desk"), (6, 3, 1))[0]
    is_handed_off = rng.random() < (0.7 if requests_human else 0.02)
    return Call(
        id=f"real-{number}",
        scenario=f"vendor-{number}",
        scenario_hash=str(number),
        source="imported",
        origin=Origin(format="json", key=f"json:{number}", agent=agent, times="reported"),
        review=Review(rating=rng.choices((None, "positive", "negative"), (16, 3, 1))[0]),
        started_at=START + timedelta(DAYS * (number + rng.random()) / call_count),
        ended=Ending(by="agent", reason="transfer" if is_handed_off else "hang_up"),
        verdict="pass",
        turns=turns,
    )


def populate_store(store: Store, call_count: int) -> None:
    fields = {"suite": "real", "agent": "several", "reason": "import", "status": "finished"}
    store.add_run(Run(id="real", transport=PRODUCTION, seed=0, started_at=START, **fields), "")
    for first in track(range(0, call_count, 2000), "Storing calls"):
        numbers = range(first, min(first + 2000, call_count))
        store.add_calls("real", [(number, generate_call(number, call_count)) for number in numbers])


def time_report(directory: Path, title: str) -> None:
    def get_cpu_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start_s, cpu = time.perf_counter(), get_cpu_s()
    command = [Path(sys.executable).with_name("rig"), "report", PERIOD]
    environment = os.environ | {"RIG_HOME": str(directory / ".rig"), "RIG_STORE_URL": ""}
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    print(
        f"Report, {title}: "
        f"{time.perf_counter() - start_s:.1f} s, {get_cpu_s() - cpu:.1f} s of CPU (target 10 s)"
    )


def time_dashboard(directory: Path, store: Store) -> None:
    headers = {"Authorization": "Bearer bench"}
    with TestClient(
        create_app(Project(directory, store), "bench"), "http://127.0.0.1", headers=headers
    ) as client:
        for query in (f"period={PERIOD}", f"period={PERIOD}&agent=burger-bot", "period=2026-12"):
            timings = []
            for _ in range(7):
                start_s, cpu = time.perf_counter(), time.process_time()
                client.get(f"/dashboard?{query}").raise_for_status()
                timings.append((time.perf_counter() - start_s, time.process_time() - cpu))
            wall, cpu = (1000 * statistics.median(values) for values in zip(*timings, strict=True))
            print(f"/dashboard?{query}: median {wall:.0f} ms, {cpu:.0f} ms of CPU (target 200 ms)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = (options.folder or Path(scratch)).absolute()
        with closing(Store(directory / ".rig")) as store:
            if not (stored := count_production_calls(store)):
                (directory / "rig.toml").write_text(SETTINGS)
                populate_store(store, options.calls)
            elif store.run_ids() != ["real"]:
                parser.error(f"--folder {directory} contains another store. Name an empty directory.")
            with store.transaction() as connection:
                for table in (assessments, quality_days, report_requests):
                    connection.execute(delete(table))
            print(f"{stored or options.calls:,} calls")
            time_report(directory, "no call assessed before")
            time_report(directory, "again")
            time_dashboard(directory, store)


if __name__ == "__main__":
    main()
