"""How long the console's pages for a large suite take, through a real `rig serve`.

python scripts/bench_suite_pages.py [--scenarios N] [--runs N]
"""

import argparse
import json
import statistics
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from showroom import run_console

from rig.store.store import Store
from tests.support import showroom

TURNS = [{"say": "What's on the menu?"}, {"say": "Two burgers.", "interrupt_after_ms": 900}, {"dtmf": "12#"}]


def populate_project(directory, scenarios, runs):
    rows = ({"id": f"case-{n}", "tags": [f"set-{n % 9}"], "turns": TURNS} for n in range(scenarios))
    showroom.SUITE += "".join(f"  # A comment.\n  - {json.dumps(row)}\n" for row in rows)
    with closing(Store(directory / ".rig")) as store:
        project = showroom.Showroom(store, directory)
        for number in range(runs):
            calls = [(name, showroom.build_conversation()) for name in project.scenarios]
            project.add_run(f"run-{number}", calls, with_audio=False)
    return project.path.name


def measure_request(title, server, send_request, repeat_count=5):
    wall_times_s, cpu = [], sum(server.cpu_times()[:2])
    for _ in range(repeat_count):
        start_s = time.perf_counter()
        send_request().raise_for_status()
        wall_times_s.append(time.perf_counter() - start_s)
    cpu = (sum(server.cpu_times()[:2]) - cpu) / repeat_count
    print(f"{title:32} {1000 * statistics.median(wall_times_s):7.0f} ms, {1000 * cpu:5.0f} ms of CPU")


def main(options):
    with TemporaryDirectory() as directory:
        suite = populate_project(Path(directory), options.scenarios, options.runs)
        with run_console(Path(directory)) as (url, token, server):
            headers = {"Authorization": f"Bearer {token}"}
            client = httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
            client.get("/")

            def get(path, **query):
                return lambda: client.get(path, params={"suite": suite} | query)

            measure_request("the suite, at first", server, get("/suite"), repeat_count=1)
            measure_request("the suite", server, get("/suite"))
            measure_request("a search", server, get("/suite", q="burgers", tag="set-3"))
            measure_request("the list of suites", server, get("/suites"))
            measure_request("the editor", server, get("/suite/edit", name="case-0"))
            route, query = "/api/suite/parts/scenarios", {"suite": suite, "name": "case-0"}
            part = client.get(route, params=query).json()
            change = {"version": part["version"], "value": part["value"] | {"speed": 1.2}}
            measure_request(
                "saving a scenario",
                server,
                lambda: client.put(route, params=query, json=change),
                repeat_count=1,
            )
            measure_request("the suite, after a change", server, get("/suite"), repeat_count=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scenarios", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=1)
    main(parser.parse_args())
