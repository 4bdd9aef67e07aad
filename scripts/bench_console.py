"""Measures the console's three performance targets, each on a real `rig serve`.

    python scripts/bench_console.py pages [--calls N]     every page within 200 ms, with 100,000 calls stored
    python scripts/bench_console.py hour [--minutes N]    a one-hour call opens within 2 s, and seeks exactly
    python scripts/bench_console.py accuracy [--dials N]  a run keeps its 5 ms while pages are browsed

`pages` follows links from the front page, so it finds a new page by itself. Beside the calls of its
runs, the store has as many production calls. --keep FOLDER keeps the store.
"""

import argparse
import html
import re
import sys
import time
from collections import Counter, defaultdict, deque
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import parse_qs, urldefrag, urljoin, urlsplit

import httpx2
import numpy as np
import psutil
from showroom import run_console

from rig.audio.clip import Clip
from rig.audio.files import encode_stereo_flac
from rig.diagnostics.doctor import compute_errors, synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig
from rig.record import Ending, Finding
from rig.record.call import Origin, Review, WrongAnswer
from rig.store.store import Store
from tests.support.browser import fail_on_page_errors, launch_chromium
from tests.support.showroom import SUITE, Showroom, build_conversation
from tests.support.tones import generate_position_tones, measure_playback_second

LINK_PATTERN = re.compile(r'(?:<a [^>]*href|data-load|data-dialog)="([/?][^"]*)"')
API_URLS = ("/api/runs", "/api/runs/last", "/api/runs/last/calls")
LARGEST_COMPARISON_URL = "/compare?run=last~1&run=last"
FORM_URLS = (
    LARGEST_COMPARISON_URL,
    "/api/comparison?run=last~1&run=last",
    "/compare/calls?a=real-1&b=replay-1",
    "/runs/import0000000",
    "/api/production",
    *(f"/production?text={text}" for text in ("cheeseb", "%22with+fries%22", "nowhere")),
    "/production?agent=agent-1&verdict=fail&text=total",
    "/production?finding=latency_max_ms",
    "/production?caller_number=0077",
    "/production?only=wrong",
    "/production?rating=negative&since=2001-01-01",
    "/production?page=3999",
)
"""URLs that only a form leads to, so the crawl would miss them."""
URLS_PER_ROUTE = 3
PLAY_FROM_START_SCRIPT = (
    "() => void Object.assign(document.querySelector('audio'), {currentTime: 0, playbackRate: 8}).play()"
)


def populate_store(directory, total):
    """Store `total` calls (runs of 100, then two runs of a tenth each), and `total` production calls."""
    if (directory / ".rig").exists():
        return
    with closing(Store(directory / ".rig")) as store:
        showroom = Showroom(store, directory)
        faults = [(), (), (), (), ("slow",), ("deaf",), ()]
        calls = [
            (name, build_conversation(call_faults)) for call_faults in faults for name in showroom.scenarios
        ]
        model = showroom.add_run("model", calls, started_at=datetime.now(UTC) - timedelta(days=900))
        showroom.add_comparison_runs()
        add_production_calls(store, model, total)
        sizes = [100] * (total * 8 // 1000) + [total // 10] * 2
        for number, size in enumerate(sizes):
            print(f"\r  storing run {number + 1:,} of {len(sizes):,}", end="", file=sys.stderr)
            started_at, run_id = (
                datetime.now(UTC) - timedelta(hours=len(sizes) - 1 - number),
                f"run{number:05}",
            )
            started_at = datetime.now(UTC) if size > 100 else started_at
            calls = [
                model.calls[n % len(model.calls)].model_copy(update={"id": f"{run_id}-{n}"})
                for n in range(size)
            ]
            planned = Counter(call.scenario for call in calls)
            run = model.model_copy(
                update={"id": run_id, "started_at": started_at, "ended_at": started_at, "planned": planned}
            )
            with store.write_transaction() as rows:
                rows.add_run(run, SUITE)
                rows.add_calls(run_id, enumerate(calls))
        print(file=sys.stderr)


def add_production_calls(store, model, total):
    """Store a year of production calls in ten imports. One call in fifty has a wrong answer."""
    now, wrong = datetime.now(UTC), Review(rating="negative", wrong=[WrongAnswer(turn=4)])
    for first in range(0, total, size := total // 10):
        print(f"\r  storing production call {first:,} of {total:,}", end="", file=sys.stderr)
        run_id, started_at = f"import{first:07}", now - timedelta(days=365 * (1 - first / total))
        calls = [
            model.calls[n % len(model.calls)].model_copy(
                update={
                    "id": f"{run_id}-{n}",
                    "scenario": f"call-{n}",
                    "source": "imported",
                    "origin": Origin(format="vapi", key=str(n), agent=f"agent-{n % 3}"),
                    "review": None if n % 50 else wrong,
                    "from_number": f"+1415{n:07}",
                    "started_at": started_at + timedelta(seconds=n - first),
                }
            )
            for n in range(first, min(total, first + size))
        ]
        run_fields = {
            "id": run_id,
            "reason": "import",
            "transport": "production",
            "started_at": started_at,
            "ended_at": started_at,
        }
        with store.write_transaction() as rows:
            rows.add_run(model.model_copy(update=run_fields | {"planned": {}, "scenarios": []}), SUITE)
            rows.add_calls(run_id, enumerate(calls))
    print(file=sys.stderr)


@contextmanager
def connect_to_console(directory):
    with run_console(directory) as (url, token, server):
        headers = {"Authorization": f"Bearer {token}"}
        with httpx2.Client(
            base_url=url, headers=headers, timeout=300, trust_env=False, follow_redirects=True
        ) as client:
            yield client, server


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def get_children_cpu_seconds():
    """Return the CPU seconds used by the server and the browser."""
    return sum(map(get_cpu_seconds, psutil.Process().children(recursive=True)))


def crawl_urls(client):
    """Return the first URLs found for each route, which are those of the largest run."""
    urls_by_route, queue = defaultdict(list), deque(["/", *API_URLS, *FORM_URLS])
    while queue:
        parts = urlsplit(url := queue.popleft())
        route = re.sub(r"/[^/]*\d[^/]*", "/ID", parts.path) + "".join(
            f" {name}=" for name in sorted(parse_qs(parts.query))
        )
        if url not in urls_by_route[route] and len(urls_by_route[route]) < URLS_PER_ROUTE:
            urls_by_route[route].append(url)
            links = map(html.unescape, LINK_PATTERN.findall(client.get(url).raise_for_status().text))
            queue += [urldefrag(urljoin(url, link)).url for link in links if not link.startswith("/api/")]
    return urls_by_route


def measure_first_comparison(client, server):
    """Time the first comparison. Its page responds immediately and polls until the result is cached."""
    client.get("/compare?run=small&run=large").raise_for_status()  # so that its templates are compiled
    start_s, start_cpu_s, response_times_ms = time.perf_counter(), get_cpu_seconds(server), []
    while True:
        response = client.get(LARGEST_COMPARISON_URL).raise_for_status()
        response_times_ms.append(1000 * response.elapsed.total_seconds())
        if 'id="matrix"' in response.text:
            break
        time.sleep(0.4)
    timing = f"{time.perf_counter() - start_s:.1f} s, CPU {get_cpu_seconds(server) - start_cpu_s:.1f} s"
    print(f"  The first comparison of the two largest runs has its figures after {timing}.")
    print(
        f"  Its page first answered in {response_times_ms[0]:.0f} ms, and "
        f"at worst in {max(response_times_ms):.0f} ms."
    )


def measure_pages(directory, options):
    populate_store(directory, options.calls)
    with connect_to_console(directory) as (client, server):
        measure_first_comparison(client, server)
        slowest = 0
        for route, addresses in sorted(crawl_urls(client).items()):
            start_cpu_s = get_cpu_seconds(server)
            elapsed_ms = max(
                median(1000 * client.get(address).elapsed.total_seconds() for _ in range(5))
                for address in addresses
            )
            cpu_ms = 1000 * (get_cpu_seconds(server) - start_cpu_s) / (5 * len(addresses))
            slowest = max(slowest, elapsed_ms)
            print(f"  {route:48}{elapsed_ms:5.0f} ms, CPU {cpu_ms:3.0f} ms")
    print(f"With {options.calls:,} calls, the slowest page took {slowest:.0f} ms (the median of five).")


def measure_long_call(directory, options):
    seconds, fields = options.minutes * 60, build_conversation()
    length_ms, turns = fields["ended"].at_ms, []
    for offset in range(0, seconds * 1000 - length_ms, length_ms):
        for turn in fields["turns"]:
            span = {"start_ms": turn.start_ms + offset, "end_ms": turn.end_ms + offset, "injections": []}
            turns.append(turn.model_copy(update=span))
    rng = np.random.default_rng(0)  # noise, so that the file is as large and as slow to decode as speech
    tones = Clip(
        generate_position_tones(seconds, 8000) + 0.02 * rng.standard_normal(seconds * 8000, np.float32), 8000
    )
    with closing(Store(directory / ".rig")) as store:
        run = Showroom(store, directory).add_run(f"hour-{time.time_ns()}", [("combo", fields)])
        fault = Finding(kind="cut_off", severity="fail", at_ms=seconds * 700, message="it broke off")
        ended = Ending(by="caller", reason="script_done", at_ms=seconds * 1000)
        call = run.calls[0].model_copy(update={"turns": turns, "findings": [fault], "ended": ended})
        store.update_call(call)
        Path(call.audio).write_bytes(encode_stereo_flac(tones, Clip(tones.samples * 0.5, 8000)))
    with (
        run_console(directory) as (url, token, server),
        launch_chromium() as browser,
        fail_on_page_errors(browser.new_page(base_url=url)) as tab,
    ):
        tab.goto(f"/docs?token={token}")
        for attempt in ("first", "second", "third"):
            devtools = tab.context.new_cdp_session(tab)
            devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
            start_s, start_cpu_s, server_cpu_s = (
                time.perf_counter(),
                get_children_cpu_seconds(),
                get_cpu_seconds(server),
            )
            tab.goto(f"/calls/{call.id}", wait_until="commit")
            tab.wait_for_function(
                "() => document.querySelector('[ready] audio')?.readyState >= 3", polling=30
            )
            timing = (
                f"{time.perf_counter() - start_s:.2f} s, CPU {get_children_cpu_seconds() - start_cpu_s:.2f} s"
            )
            # On a busy machine the browser spends CPU on waiting too. These two are the page's own cost.
            metrics = {
                metric["name"]: metric["value"]
                for metric in devtools.send("Performance.getMetrics")["metrics"]
            }
            timing += (
                f" (server {get_cpu_seconds(server) - server_cpu_s:.2f} s, "
                f"page {metrics['TaskDuration']:.2f} s)"
            )
            devtools.detach()
            print(f"  drawn and ready to play, the {attempt} time: {timing}")
            tab.wait_for_timeout(options.minutes * 80)  # for the rest of the waveform
        tab.click("h1")
        seek_targets = [seconds - 1, 0, *map(int, rng.integers(seconds, size=8))]
        correct_count = sum(measure_playback_second(tab, second) == second for second in seek_targets)
        tab.evaluate(PLAY_FROM_START_SCRIPT)  # through several of the pieces in which the audio is served
        tab.wait_for_function("() => document.querySelector('audio').currentTime > 55")
        if options.screenshot:
            tab.screenshot(path=options.screenshot)
    print(
        f"{options.minutes} minutes, {len(turns):,} turns: "
        f"{correct_count} of {len(seek_targets)} seeks were true."
    )


def measure_accuracy(directory, options):
    """Measure timing error twice: with the console idle, and with its pages fetched continuously."""
    populate_store(directory, options.calls)
    agent_config = ReferenceAgentConfig(
        8000,
        synthesize_replies(["en_US-kristin-medium"], 8000),
        0.7,
        0.3,
        paced=False,
        bed=None,
        greets=False,
    )
    with connect_to_console(directory) as (client, _):
        addresses = [address for route_urls in crawl_urls(client).values() for address in route_urls]
        for is_browsed in (False, True):
            (agent_directory := directory / f"agent-{time.time_ns()}").mkdir()
            start = {
                "suite": str(write_suite(agent_directory, agent_config)),
                "repeat": options.dials,
                "concurrency": options.dials,
            }
            job, fetched = client.post("/api/runs", json=start).raise_for_status().json(), 0
            while job["state"] == "running":
                for address in addresses * is_browsed:
                    fetched += client.get(address).is_success
                time.sleep(0 if is_browsed else 1)
                job = client.get(f"/api/jobs/{job['id']}").json()
            assert job["run"], job["output"]
            with closing(Store(directory / ".rig")) as store:
                errors = compute_errors(store.load(job["run"]), agent_directory, agent_config)
            latency, stop = (
                np.percentile(np.abs(errors_ms), 95) for errors_ms in (errors.latency_ms, errors.stop_ms)
            )
            summary = f"latency within {latency:.1f} ms at p95, stop time within {stop:.1f} ms"
            print(
                f"{options.dials} calls, {fetched:,} pages fetched: "
                f"{summary}, {errors.unmatched_count} unmatched"
            )


if __name__ == "__main__":
    jobs = {"pages": measure_pages, "hour": measure_long_call, "accuracy": measure_accuracy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--dials", type=int, default=10)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (project := (arguments.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        jobs[arguments.job](project, arguments)
