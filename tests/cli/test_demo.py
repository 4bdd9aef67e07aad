"""The rig against a real pipecat agent."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from rig.demo.settings import FAULTS
from rig.record import Run
from tests.support.command import run_rig
from tests.support.conformance import check_with_stall_reruns, get_reliable_findings
from tests.support.programs import require_program

EXIT_CODES = {"pass": 0, "warn": 0, "fail": 1, "error": 3}
FINDING_KIND_BY_FAULT = {
    "slow": "latency_p95_ms",
    "no-barge-in": "barge_in_stop_ms",
    "mute": "no_reply",
    "wrong-total": "says",
    "forbidden": "forbidden_phrase",
    "bad-tool-call": "invalid_tool_call",
    "hang-up": "ended_early",
    "bad-message": "protocol_error",
}
FAULT_COMBINATIONS = [
    ("slow", "no-barge-in", "wrong-total", "forbidden", "bad-message", "bad-tool-call"),
    ("mute",),
    ("hang-up",),
]


def build_connection_logging_env(home):
    """Return environment variables that log outbound connections to a file in `home`, where supported."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return {}
    source, library = Path(__file__).parents[1] / "support/note_connections.c", home / "note.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "CONNECTIONS": str(home / "connections")}


def run_demo(faults, home):
    options = [f"--fault={fault}" for fault in faults]
    environment = os.environ | {"RIG_HOME": str(home)} | build_connection_logging_env(home)
    result = run_rig("demo", "--json", "-", *options, env=environment)
    run = Run.model_validate_json(result.stdout)
    assert result.returncode == EXIT_CODES[run.verdict]
    return run


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    """Run two demos concurrently, since a call is mostly idle."""
    jobs = {
        faults: partial(run_demo, faults, tmp_path_factory.mktemp("demo"))
        for faults in [(), *FAULT_COMBINATIONS]
    }
    with ThreadPoolExecutor(2) as executor:
        yield {faults: (executor.submit(job), job) for faults, job in jobs.items()}
        executor.shutdown(cancel_futures=True)


def test_the_demo_passes(demos):
    def check(run):
        (call,) = run.calls
        assert (EXIT_CODES[run.verdict], get_reliable_findings(run.calls)) == (0, [])
        assert [turn.speaker for turn in call.turns] == ["agent", *["caller", "agent"] * 4]
        assert {expectation.outcome for expectation in call.expectations} == {"pass"}

    first, rerun = demos[()]
    check_with_stall_reruns(check, first.result(), rerun)


def test_demo_with_cached_models_connects_only_to_loopback(demos):
    first, job = demos[("mute",)]  # starts after another demo has ended, and needs no phrase verification
    first.result()
    require_program("cc")
    if sys.platform != "linux":
        pytest.skip("connections are recorded through LD_PRELOAD, which needs Linux")
    assert set((job.args[1] / "connections").read_text().split()) == {"127.0.0.1"}


@pytest.mark.parametrize("faults", FAULT_COMBINATIONS)
def test_each_fault_is_caught(demos, faults):
    def check(run):
        assert run.verdict == "fail"
        assert {FINDING_KIND_BY_FAULT[fault] for fault in faults} <= {
            finding.kind for finding in get_reliable_findings(run.calls)
        }

    first, rerun = demos[faults]
    check_with_stall_reruns(check, first.result(), rerun)
    assert set(FINDING_KIND_BY_FAULT) == set(FAULTS)
