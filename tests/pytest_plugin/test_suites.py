"""Suites under a real pytest, in a project of their own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.api import plan_suite
from rig.pytest_plugin.collection import SharedBatch
from tests.support.chat_agent import serve_chat_agent

SUITE = """\
agent: {transport: chat, url: "http://127.0.0.1:1"}
scenarios:
  - {id: good, tags: [smoke, skip], turns: [{say: good}], expect: {says: good}}
  - {id: bad, tags: smoke, turns: [{say: bad}], expect: {says: good}}
  - {id: later, tags: [smoke, very slow], turns: [{say: later}], expect: {says: later}}
  - {id: locked, tags: smoke, turns: [{say: locked}], expect: {says: good}}
  - {id: known, tags: smoke, known_failure: not built, turns: [{say: known}], expect: {says: good}}
  - {id: mended, tags: smoke, known_failure: old, turns: [{say: mended}], expect: {says: mended}}
  - {id: skipped, tags: smoke, turns: [{say: skipped}], expect: {says: good}}
"""
SKIP_ONE = """\
def pytest_collection_modifyitems(items):
    items[-1].add_marker("skip")
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "rig.pytest_plugin", "-v", *arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    return run


def echo_message(messages):
    return 401 if messages[-1]["content"] == "locked" else messages[-1]["content"]


def get_caller_texts(requests):
    return [request["messages"][-1]["content"] for request in requests]


def test_selected_scenarios_form_one_run_with_separate_verdicts(write_suite, run_pytest):
    write_suite(SUITE, "shop.rig.yaml")
    write_suite(SUITE, "test_not_meant_for_it.yaml")
    write_suite(SKIP_ONE, "conftest.py")
    with serve_chat_agent(echo_message) as (agent, requests):
        output = run_pytest(
            "--rig-agent", agent["url"], "-m", "smoke and not very_slow", "--strict-markers"
        ).stdout
    results = [
        " ".join(line.split()[:2]) for line in output.splitlines() if line.startswith("shop.rig.yaml::")
    ]
    assert [line.partition("::")[2] for line in results] == [
        "good PASSED",
        "bad FAILED",
        "locked ERROR",
        "known XFAIL",
        "mended PASSED",
        "skipped SKIPPED",
    ]
    assert get_caller_texts(requests) == ["good", "bad", "locked", "known", "mended"]
    assert "\nrun 2" in output and "WARN shop.rig.yaml::mended - it passes now" in output
    assert "expected   says: good" in output


def test_stopping_at_the_first_failure_hangs_up(write_suite, run_pytest):
    is_over = threading.Event()

    def stall_later(messages):
        if messages[-1]["content"] == "later":
            is_over.wait()
        return echo_message(messages)

    write_suite(f"reply_timeout_ms: 60000\n{SUITE}")
    with serve_chat_agent(stall_later) as (agent, requests):
        result = run_pytest("suite.yaml", "-x", "--rig-agent", agent["url"])
        is_over.set()
    assert "1 failed, 1 passed" in result.stdout and "locked" not in get_caller_texts(requests)


def test_a_bad_suite_is_a_collection_error(write_suite, run_pytest):
    write_suite(SUITE.replace("url", "ulr"), "shop.yaml")
    result = run_pytest("-o", "rig_suites=sho*.yaml")
    assert (result.returncode, "Traceback" in result.stdout) == (pytest.ExitCode.INTERRUPTED, False)
    assert "shop.yaml:1: there is no setting named 'ulr' here. Did you mean 'url'?" in result.stdout


def test_plugin_imports_nothing_for_unrelated_tests(write_suite, run_pytest):
    write_suite(SUITE)
    loaded_modules = (
        "sorted(name for name in sys.modules if name.split('.')[0] in ('rig', 'pydantic', 'numpy', 'rich'))"
    )
    write_suite(
        f"import sys\ndef test_it():\n    assert {loaded_modules} == ['rig', 'rig.pytest_plugin']",
        "test_it.py",
    )
    assert "== 1 passed in" in run_pytest().stdout


def test_workers_sharing_a_directory_call_each_scenario_once(write_suite, tmp_path):
    suite = write_suite(SUITE)
    with serve_chat_agent(echo_message) as (agent, requests), ThreadPoolExecutor() as workers:
        plan = plan_suite(suite, {"agent": agent})
        suite.unlink()  # the plan that was collected is the one that runs
        batches = list(workers.map(lambda _: SharedBatch(plan, ["good", "bad"], tmp_path), range(3)))
    assert get_caller_texts(requests) == ["good", "bad"]
    assert [batch.get_outcome("bad")[1].result.verdict for batch in batches] == ["fail"] * 3
