"""Measure the store's query time at 100,000 calls, and its durability on SIGKILL and on a full disk.

    python scripts/bench_store.py speed [--calls N] [--shape NAME] [--keep DIRECTORY]
    python scripts/bench_store.py kill [--times N] [--wire chat|pcm]
    python scripts/bench_store.py disk [--wire chat|pcm]

`disk` mounts small tmpfs file systems if permitted (as root), and always tests file size limits.
"""

import argparse
import os
import random
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import soundfile

import rig
from rig.record.run import Changes, ScenarioResult
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite

sys.path.insert(0, str(ROOT := Path(__file__).parents[1]))
from tests.support.chat_agent import serve_chat_agent
from tests.support.command import RIG
from tests.support.history import build_judged_call
from tests.support.servers import serve_websocket

WORKLOADS = {
    "usual": (50, 2, "pass " * 17 + "fail slow error"),
    "few large runs": (100, 500, "pass " * 17 + "fail slow error"),
    "many scenarios": (1000, 1, "pass " * 17 + "fail slow error"),
    "a call a run": (1, 1, "pass " * 17 + "fail slow error"),
    "never conclusive": (10, 1, "untranscribed untranscribed_slow error"),
}
"""(scenario count, repeat count, the outcomes to sample from), by name."""


def populate_store(data_directory, suite, call_count, scenarios, repeats, outcomes):
    """Each call includes the turns of a real call, so that records have a realistic size."""
    scenario_template = (
        "  - {{id: s{}, turns: [say: A combo please.], expect: [says: drink, latency_max_ms: 1000]}}\n"
    )
    head = f'name: burgers\nagent: {{url: "ws://127.0.0.1:1"}}\nrepeat: {repeats}\nscenarios:\n'
    suite.write_text(head + "".join(map(scenario_template.format, range(scenarios))))
    source, rng = load_suite(suite), random.Random(1)
    hashes = {
        scenario.id: compute_scenario_hash(source.suite.resolve_scenario(scenario), source)
        for scenario in source.suite.scenarios
    }
    turns = rig.Run.model_validate_json((ROOT / "tests/store/format-1.json").read_text()).calls[0].turns
    templates = [build_judged_call(source.suite.scenarios[0], outcome) for outcome in outcomes.split()]
    runs, now = max(1, call_count // (scenarios * repeats)), datetime.now(UTC)
    with closing(rig.Store(data_directory)) as store, store.write_transaction() as rows:
        for number in range(runs):
            if number % max(1, runs // 10) == 0:
                print(f"\r  storing run {number + 1:,} of {runs:,}", end="", file=sys.stderr)
            at = now - timedelta(minutes=runs - number)
            fields = {
                "suite": "burgers",
                "agent": "burgers",
                "transport": "twilio",
                "commit": "c0ffee" + "0" * 34,
            }
            run = rig.Run(id=f"{at:%Y%m%d-%H%M%S}-ab12", seed=0, started_at=at, ended_at=at, **fields)
            run.status, run.planned, run.changes = "finished", dict.fromkeys(hashes, repeats), Changes()
            run.scenarios = [
                ScenarioResult(id=name, hash=key, verdict="pass") for name, key in hashes.items()
            ]
            calls = []
            for position, name in enumerate(list(hashes) * repeats):
                template, fields = rng.choice(templates), {"scenario": name, "scenario_hash": hashes[name]}
                fields |= {"id": f"{run.id}-{position + 1}", "turns": template.turns + turns}
                calls.append(template.model_copy(update=fields))
            rows.add_run(run, source.stored_text)
            rows.add_calls(run.id, enumerate(calls))
    print(file=sys.stderr)


def measure_speed(directory, options):
    for workload in [options.shape] if options.shape else WORKLOADS:
        (workload_directory := (options.keep or directory) / workload).mkdir(parents=True, exist_ok=True)
        data_directory, suite = workload_directory / "home", workload_directory / "suite.yaml"
        if not data_directory.exists():
            populate_store(data_directory, suite, options.calls, *WORKLOADS[workload])
        print(
            f"{workload}: {options.calls:,} calls, {(data_directory / 'rig.db').stat().st_size / 1e6:.0f} MB"
        )
        for command in (["runs"], ["gate", suite], ["gate", suite, "--commit", "c0ffee"]):
            wall_times_s, cpu_times_s = [], []
            for _ in range(5):
                start_s, cpu_before_s = time.perf_counter(), sum(os.times()[2:4])
                assert run_rig(data_directory, *command) in (0, 1)
                wall_times_s.append(time.perf_counter() - start_s)
                cpu_times_s.append(sum(os.times()[2:4]) - cpu_before_s)
            name = " ".join(part for part in command if part != suite)
            print(
                f"  {name:22}median {median(wall_times_s):.2f} s, worst "
                f"{max(wall_times_s):.2f}, CPU {median(cpu_times_s):.2f}"
            )
        if not options.keep:
            (data_directory / "rig.db").unlink()


def run_rig(data_directory, *arguments):
    environment = os.environ | {"RIG_HOME": str(data_directory)}
    return subprocess.run([RIG, *arguments], env=environment, capture_output=True).returncode


@contextmanager
def serve_agent(directory, transport):
    """Yield the suite and its call count. The audio agent only echoes, since only the recordings matter."""

    def echo_messages(socket):
        for message in socket:
            socket.send(message)

    calls, concurrency = (120, 4) if transport == "chat" else (40, 10)
    with serve_chat_agent(lambda _: "Which drink?") as (chat, _), serve_websocket(echo_messages) as port:
        url = chat["url"] if transport == "chat" else f"ws://127.0.0.1:{port}"
        (suite := directory / "suite.yaml").write_text(
            f'agent: {{transport: {transport}, url: "{url}", greeting: '
            f"none{', model: any' * (transport == 'chat')}}}\n"
            f"repeat: {calls}\nconcurrency: {concurrency}\nend_of_turn_ms: 200\nreply_timeout_ms: 300\n"
            "scenarios: [{id: combo, turns: [say: A combo.], expect: [says: drink, latency_max_ms: 900]}]"
        )
        yield suite, calls


class CallIdPrinter(rig.Observer):
    def call_ended(self, call):
        print(call.id, bool(call.audio), flush=True)


def start_run(suite, data_directory, file_limit=None):
    """Start a run in a subprocess that prints each call's id when the call ends."""
    limit = file_limit and (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit)))
    command = [sys.executable, __file__, "call", "--suite", suite]
    environment = os.environ | {"RIG_HOME": str(data_directory)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment, text=True, preexec_fn=limit, **pipes)


def count_lost_calls(data_directory, reported_calls, planned):
    """Return the number of lost calls. Raises if the store is corrupt or the run cannot be resumed."""
    with (
        closing(rig.Store(data_directory)) as store,
        closing(sqlite3.connect(data_directory / "rig.db")) as database,
    ):
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if not store.run_ids():
            return len(reported_calls)
        run = store.load(store.resolve_run_id("last"))
        assert run.status == "interrupted" or len(run.calls) == planned
        assert all(soundfile.read(call.audio)[0].size for call in run.calls if call.audio)
        if run.status == "interrupted":
            run_rig(data_directory, "run", "--resume")
        finished = store.load(run.id)
        assert (finished.status, len(finished.calls)) == ("finished", planned)
        assert all(call in finished.calls for call in run.calls)
        return len(set(reported_calls) - {f"{call.id} {bool(call.audio)}" for call in run.calls})


def measure_kills(directory, options):
    """Kill each run shortly after a random call. Every fifth kill is at start-up, during store creation."""
    rng, lost, finished, midway = random.Random(1), 0, 0, 0
    with serve_agent(directory, options.wire) as (suite, planned):
        start_s = time.perf_counter()
        with start_run(suite, directory / "whole") as process:
            times_s = [time.perf_counter() - start_s for _ in process.stdout]
        for number in range(options.times):
            with start_run(suite, data_directory := directory / str(number)) as process:
                is_early = number % 5 == 4
                reported_calls = list(islice(process.stdout, 0 if is_early else rng.randint(1, planned)))
                time.sleep(
                    rng.uniform(0, times_s[0] if is_early else 4 * (times_s[-1] - times_s[0]) / planned)
                )
                process.kill()
                reported_calls = [line.strip() for line in (*reported_calls, *process.stdout)]
            lost, finished = (
                lost + count_lost_calls(data_directory, reported_calls, planned),
                finished + len(reported_calls),
            )
            midway += 0 < len(reported_calls) < planned
            print(
                f"  kill {number + 1}, after {len(reported_calls)} calls: {lost} lost so far", file=sys.stderr
            )
    print(f"{options.times} kills, {midway} among the calls: {lost} of {finished:,} finished calls lost.")
    print("No store was damaged, and each run that had begun was finished by --resume.")
    return lost


def measure_full_disk(directory, options):
    lost = 0
    with serve_agent(directory, options.wire) as (suite, planned):
        start_run(suite, directory / "warm-up").communicate()
        for kind, kilobytes in (
            ("tmpfs", 1100),
            ("tmpfs", 1500),
            ("tmpfs", 2600),
            ("file", 300),
            ("file", 900),
        ):
            (mount := directory / f"{kind}-{kilobytes}").mkdir()
            mount_command = ["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", mount]
            if kind == "tmpfs" and subprocess.run(mount_command, capture_output=True).returncode:
                print(f"tmpfs of {kilobytes} kB: skipped, since it cannot be mounted here")
                continue
            try:
                process = start_run(suite, mount / "home", kilobytes * 1000 if kind == "file" else None)
                reported_calls = process.communicate()[0].splitlines()
                assert process.returncode == 3, "the disk did not fill"
                assert run_rig(mount / "home", "runs") == 0
                if kind == "tmpfs":
                    subprocess.run(["mount", "-o", "remount,size=200m", mount], check=True)
                lost += (now_lost := count_lost_calls(mount / "home", reported_calls, planned))
                print(f"{kind} of {kilobytes} kB: full after {len(reported_calls)} calls, {now_lost} lost")
            finally:
                if kind == "tmpfs":
                    subprocess.run(["umount", mount], check=True)
    return lost


def run_child(_, options):
    try:
        rig.run_suite(
            options.suite, observer=CallIdPrinter(), transcribe="pcm" not in options.suite.read_text()
        )
    except rig.RigError as error:
        return error.exit_code


if __name__ == "__main__":
    jobs = {"speed": measure_speed, "kill": measure_kills, "disk": measure_full_disk, "call": run_child}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--shape", choices=WORKLOADS)
    parser.add_argument("--keep", type=Path, help="Keep the large stores here, for the next time.")
    parser.add_argument("--times", type=int, default=50)
    parser.add_argument("--wire", choices=("chat", "pcm"), default="chat")
    parser.add_argument("--suite", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.pop("RIG_STORE_URL", None)
    if options.job == "call":  # this process is killed, so it could not remove a temporary directory
        sys.exit(run_child(None, options))
    with TemporaryDirectory() as scratch:
        sys.exit(bool(jobs[options.job](Path(scratch), options)))
