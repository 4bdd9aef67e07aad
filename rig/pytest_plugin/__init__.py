"""Suites and calls as pytest tests.

Every pytest run in an environment with voicerig loads this module, so it imports the others lazily.
"""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rig.pytest_plugin.fixture import CallFactory

RUN_PROPERTY, WARNING_PROPERTY = "rig_run", "rig_warning"
"""Test properties, since those reach the terminal from pytest-xdist workers and go into --junitxml."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("voicerig", "calling a voice agent").addoption
    add("--rig-agent", metavar="URL", help="Call this URL instead of the suite's.")
    add("--rig-seed", metavar="N", type=int, help="Use this seed instead of the suite's.")
    add("--rig-repeat", metavar="K", type=int, help="Make each call this many times.")
    add("--rig-concurrency", metavar="N", type=int, help="The number of concurrent calls.")
    add("--rig-profile", metavar="NAME", help="Give the agent this profile's parameters.")
    add("--rig-no-transcribe", action="store_true", help="Measure timing only; skip transcription.")
    parser.addini(
        "rig_suites", "Patterns of the voicerig suites to collect.", "args", ["*.rig.yaml", "*.rig.yml"]
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rig: the test calls a voice agent.")


@pytest.hookimpl(hookwrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, Any]:
    """Collect only files that are named or match `rig_suites`, never by content: a call can cost money."""
    hook_result = yield
    if file_path.suffix.lower() not in (".yaml", ".yml") or hook_result.excinfo:
        return
    collectors = hook_result.get_result()
    is_named = parent.session.isinitpath(file_path) and not collectors
    if is_named or any(map(file_path.match, parent.config.getini("rig_suites"))):
        from rig.pytest_plugin.collection import SuiteTests

        hook_result.force_result([*collectors, SuiteTests.from_parent(parent, path=file_path)])


@pytest.fixture
def rig_call(request: pytest.FixtureRequest) -> CallFactory:
    """Calls a voice agent: `async with rig_call("suite.yaml") as call: reply = await call.say("Hi")`."""
    from rig.pytest_plugin.fixture import CallFactory

    return CallFactory(request.node)


def pytest_itemcollected(item: pytest.Item) -> None:
    if "rig_call" in getattr(item, "fixturenames", ()):
        item.add_marker("rig")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    properties = [
        (report.nodeid, name, value)
        for reports in terminalreporter.stats.values()
        for report in reports
        for name, value in getattr(report, "user_properties", ())
    ]
    if runs := sorted({value for _, name, value in properties if name == RUN_PROPERTY}):
        terminalreporter.section("voicerig")
        for test, reason in sorted(
            {(test, value) for test, name, value in properties if name == WARNING_PROPERTY}
        ):
            terminalreporter.line(f"WARN {test} - {reason}", yellow=True)
        multiple_runs = f"{len(runs)} runs, which `rig runs` lists"
        terminalreporter.line(f"run {runs[0]}" if len(runs) == 1 else multiple_runs)
