"""`rig run` from end to end, with its caches warm, for bench_peers.py."""

import asyncio
import json
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bench_timing import RIG, VOICES, build_burst_config
from websockets.asyncio.server import serve

from rig.api import plan_suite
from rig.audio.codecs import MULAW
from rig.caller.script import ScriptWriter
from rig.diagnostics.doctor import normalize_level, write_suite
from rig.record import Run
from rig.speech.tts import synthesize

QUESTIONS = ("When will it arrive?", "Can I change the address?", "What does that cost?", "Who can I ask?")


def build_environment(directory):
    """Allow bytecode caching, which is part of a warm start."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return kept | {"RIG_HOME": str(directory / "home")}


async def time_first_frames(command_for, run_count):
    """Return the seconds from process start to the first audio frame, for a suite with transcription."""
    arrivals_s, waits_s = [], []

    async def hang_up_on_first_frame(socket):
        async for message in socket:
            if json.loads(message)["event"] == "media":
                arrivals_s.append(time.monotonic())
                return

    with TemporaryDirectory() as scratch:
        async with serve(hang_up_on_first_frame, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            turns = [{"say": QUESTIONS[0], "expect": [{"says": "tomorrow"}]}]
            suite = {"agent": {"transport": "twilio", "url": url}, "scenarios": [{"id": "a", "turns": turns}]}
            (path := Path(scratch, "suite.yaml")).write_text(json.dumps(suite))
            for _ in range(run_count + 1):
                command, began_s = command_for(path), time.monotonic()
                result = await asyncio.to_thread(
                    subprocess.run,
                    command,
                    env=build_environment(path.parent),
                    cwd=scratch,
                    capture_output=True,
                )
                assert arrivals_s, (result.stdout + result.stderr).decode()
                waits_s.append(arrivals_s.pop() - began_s)
    return waits_s[1:]  # the first filled the caches


def run_many_scenarios(count):
    """Run concurrent, transcribed scenarios with timing and `says` checks. The agent shares the cores."""
    lines = Path(__file__).with_name("agent_replies.txt").read_text().splitlines()
    replies = [
        normalize_level(synthesize(f"Certainly, {line}", VOICES[index % len(VOICES)]), 8000)
        for index, line in enumerate(lines)
    ]
    scenarios = [
        {
            "id": f"order-{index}",
            "turns": [
                {"say": f"I am calling about order {index + 1}.", "expect": [{"says": "certainly"}]},
                *({"say": QUESTIONS[(index + turn) % len(QUESTIONS)]} for turn in range(len(QUESTIONS))),
            ],
        }
        for index in range(count)
    ]
    with TemporaryDirectory() as scratch:
        directory, agent_config = Path(scratch), replace(build_burst_config(), replies=replies)
        checks = [{"latency_p95_ms": 2000}]
        suite = write_suite(directory, agent_config, scenarios=scenarios, concurrency=count, expect=checks)
        plan = plan_suite(suite, {})
        writer = ScriptWriter(plan.source.suite.agent, MULAW)
        for call in plan.calls:
            writer.write(call.scenario, 0)
        began_s = time.monotonic()
        command = [RIG, "run", suite, "--json", directory / "run.json"]
        subprocess.run(command, env=build_environment(directory), capture_output=True)
        return time.monotonic() - began_s, Run.model_validate_json((directory / "run.json").read_text())
