"""Time each feature through the command line, the Python API and pytest, small and large.

    uv run scripts/bench_interfaces.py [--large 300] [--only WORD]

Each time is that of a whole process, start-up included. The chat agent replies immediately, so the time is
the rig's overhead. For audio calls, which run in real time, the time to the first frame is measured.
Features that need a language model or a browser have their own benchmarks.
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from aiohttp import web
from bench_import import write_transcripts
from bench_timing import RIG
from whole_runs import build_environment, time_first_frames

from rig.workers.agent_process import find_free_port

REPLY = {"choices": [{"message": {"content": "Your order is on its way. Is there anything else?"}}]}


def build_cli_command(arguments):
    return [RIG, *arguments.split()]


def build_python_command(code):
    return [sys.executable, "-c", f"import rig; from pathlib import Path; {code}"]


def build_pytest_command(suite):
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", suite]


FEATURES = (
    ("run", "command", build_cli_command("run suite.yaml")),
    ("run", "pytest", build_pytest_command("suite.yaml")),
    ("run", "Python", build_python_command("rig.run_suite('suite.yaml')")),
    (
        "run, with every report",
        "command",
        build_cli_command("run suite.yaml --html r.html --junit r.xml --json r.json"),
    ),
    ("rerun", "command", build_cli_command("rerun last")),
    ("judge", "command", build_cli_command("judge last")),
    ("judge", "Python", build_python_command("rig.judge_run('last')")),
    ("show", "command", build_cli_command("show last")),
    ("show", "Python", build_python_command("store = rig.Store(); store.load(store.resolve_run_id('last'))")),
    ("runs", "command", build_cli_command("runs")),
    ("gate", "command", build_cli_command("gate suite.yaml")),
    ("compare", "command", build_cli_command("compare last~1 last")),
    ("runs export", "command", build_cli_command("runs export last run.zip")),
    ("sweep", "command", build_cli_command("sweep suite.yaml")),
    ("cases list", "command", build_cli_command("cases list suite.yaml")),
    ("cases export", "command", build_cli_command("cases export suite.yaml --output cases.yaml")),
    ("cases export", "Python", build_python_command("rig.export_cases(Path('suite.yaml'))")),
    ("cases import", "command", build_cli_command("cases import cases.yaml --suite other.yaml")),
    ("import", "command", build_cli_command("import calls")),
    ("import", "Python", build_python_command("rig.import_calls('calls', home='other')")),
    ("report", "command", build_cli_command(f"report {datetime.now(UTC):%Y-%m} --out report.xlsx")),
    ("forget", "command", build_cli_command("forget --older-than 0")),
    ("forget", "Python", build_python_command("rig.forget_calls(older_than_days=0, home='other')")),
)
FIRST_FRAMES = {
    "command": lambda suite: [RIG, "run", suite],
    "Python": lambda suite: build_python_command(f"rig.run_suite({str(suite)!r})"),
    "pytest": build_pytest_command,
}


def write_project(directory, size, port):
    def build_scenario(name):
        return {
            "id": name,
            "turns": [{"say": f"Where is {name}?", "expect": [{"says": "on its way"}]}, {"say": "No."}],
        }

    agent = {"transport": "chat", "url": f"http://127.0.0.1:{port}/v1", "model": "instant"}
    sweep = {"parameters": {"temperature": [0, 1]}}
    scenarios = [build_scenario(f"order-{index}") for index in range(size)]
    directory.mkdir()
    (directory / "suite.yaml").write_text(
        json.dumps({"agent": agent, "concurrency": 8, "sweep": sweep, "scenarios": scenarios}, indent=1)
    )
    (directory / "other.yaml").write_text(
        f"agent: {json.dumps(agent)}\nscenarios:\n  - {json.dumps(build_scenario('first'))}\n"
    )
    write_transcripts(directory / "calls", size)


def time_command(command, directory):
    """Return the command's wall time and CPU time, in seconds."""
    before, began_s = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    result = subprocess.run(
        command, cwd=directory, env=build_environment(directory), capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{command} gave exit code {result.returncode}:\n{(result.stdout + result.stderr)[-600:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - began_s, sum(after[:2]) - sum(before[:2])


async def handle_chat_request(request):
    return web.json_response(REPLY)


async def time_features(large, only):
    app, port = web.Application(), find_free_port()
    app.router.add_post("/v1/chat/completions", handle_chat_request)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    print(f"{'':34}{'1 call':>16}{f'{large:,} calls':>16}")
    print(f"{'':34}{'s   CPU s':>16}{'s   CPU s':>16}  CPU ms a call")
    with TemporaryDirectory() as scratch:
        directories = {size: Path(scratch, str(size)) for size in (1, large)}
        for size, directory in directories.items():
            write_project(directory, size, port)
        for name, interface, command in FEATURES:
            if only in name:
                small, big = [
                    await asyncio.to_thread(time_command, command, directory)
                    for directory in directories.values()
                ]
                columns = "".join(f"{seconds:8.2f}" for seconds in (*small, *big))
                print(
                    f"{name:24}{interface:10}{columns}{(big[1] - small[1]) * 1000 / (large - 1):15.1f}",
                    flush=True,
                )
    await runner.cleanup()
    for interface, command_for in FIRST_FRAMES.items() if only in "first frame" else ():
        print(
            f"{'first frame':24}{interface:10}{median(await time_first_frames(command_for, 1)):8.2f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--large", type=int, default=300, help="scenarios, or transcripts")
    parser.add_argument("--only", default="", help="run only the features whose name contains this text")
    options = parser.parse_args()
    asyncio.run(time_features(max(2, options.large), options.only))


if __name__ == "__main__":
    main()
