"""The held-out benchmark's definition of a caught fault."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from rig.record.call import Finding


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    return importlib.import_module("bench_held_out")


def make_call(severity, *kinds):
    findings = [Finding(kind=kind, severity=severity, message=kind) for kind in kinds]
    return SimpleNamespace(verdict=severity, findings=findings, retries=[])


@pytest.mark.parametrize(
    ("faulty", "twin", "expected"),
    [
        (make_call("warn", "dead_air"), make_call("pass"), "caught"),
        (make_call("fail", "dead_air", "no_reply"), make_call("warn", "dead_air"), "caught"),
        (make_call("pass"), make_call("pass"), "missed"),
        (make_call("fail", "dead_air"), make_call("warn", "dead_air"), "missed"),
        (make_call("warn", "rig_slipped", "not_checked"), make_call("pass"), "missed"),
        (make_call("error", "rig_error"), make_call("pass"), "error"),
        (make_call("fail", "no_reply"), make_call("error", "rig_error"), "error"),
    ],
)
def test_fault_is_caught_only_by_an_agent_finding_that_the_twin_lacks(
    benchmark, capsys, faulty, twin, expected
):
    result = benchmark.CaseResult(benchmark.ROUNDS[1][0], faulty, twin)
    assert result.outcome == expected
    benchmark.print_summary(1, [result])
    assert f"caught {int(expected == 'caught')}/1 reports" in capsys.readouterr().out
