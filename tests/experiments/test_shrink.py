"""The shrinker's report, with trials that return a prepared call."""

import asyncio
from types import SimpleNamespace

import pytest
from rich.console import Console

from rig.experiments.shrink import Shrinker, TrialRunner
from rig.observer import Observer
from rig.report.comparison import describe_shrink_result
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from tests.judge.test_detectors import ANSWER, QUESTION, judge_turns


@pytest.mark.parametrize(
    ("kind", "phrase", "max_calls", "expected_text"),
    [
        ("says", "closed", 60, "no smaller candidate could be tried"),
        ("never_says", "nine", 2, "no smaller candidate could be tried"),
        ("never_says", "nine", 60, "with 1 turn of 2"),
    ],
)
def test_report_says_whether_a_candidate_was_tried(tmp_path, capsys, kind, phrase, max_calls, expected_text):
    scenario = f"{{id: a, turns: [{{say: Hello}}, {{say: Bye}}], expect: {{{kind}: {phrase}}}}}"
    (path := tmp_path / "a.yaml").write_text(
        f"agent: {{transport: chat, url: 'http://127.0.0.1:9'}}\nscenarios: [{scenario}]"
    )
    plan, failed = make_plan(load_suite(path)), judge_turns(QUESTION, ANSWER, expect=[{kind: phrase}])

    async def run_calls(calls):
        return [failed] * len(calls)

    trials = TrialRunner(plan, SimpleNamespace(run_calls=run_calls), max_calls)
    result = asyncio.run(Shrinker(trials, plan.calls[0], failed, Observer()).shrink())
    Console(width=200).print(describe_shrink_result(result, None))
    assert expected_text in capsys.readouterr().out
