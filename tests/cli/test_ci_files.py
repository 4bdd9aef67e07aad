"""The files that a command writes for CI, however the command ends."""

from pathlib import Path

import pytest
from junitparser import JUnitXml

from rig.api import NothingFailedError, run_suite_async
from rig.cli.job import OutputOptions, run_and_report
from rig.errors import BadInput
from tests.support.chat_agent import serve_chat_agent

SUITE = "scenarios: [{id: a, turns: [{say: Hi}], expect: {says: hello}}]"


def run_with_reply(suite, reply, outputs):
    with serve_chat_agent(lambda _: reply) as (agent, _):
        return run_and_report(
            lambda progress: run_suite_async(suite, agent=agent, observer=progress), outputs
        )


def test_step_summary_is_appended_and_other_outputs_are_replaced(write_suite, tmp_path, monkeypatch):
    outputs = OutputOptions(
        junit=tmp_path / "new/junit.xml", markdown=write_suite("An earlier command.", "step")
    )
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(outputs.markdown))
    for reply, code in (("Hello.", 0), ("Go away.", 1)):
        assert (
            run_with_reply(write_suite(SUITE), reply, outputs)
            == JUnitXml.fromfile(outputs.junit).failures
            == code
        )
    earlier, first, second = outputs.markdown.read_text().split("\n## ")
    assert (earlier, "passed" in first, "Go away." in second) == ("An earlier command.", True, True)
    assert "- New: `a`" in first and "- Began to fail: `a`" in second


def test_invalid_suite_replaces_previous_ci_outputs(write_suite, tmp_path, capsys):
    outputs = OutputOptions(
        junit=Path("-"), markdown=write_suite("## ✅ `a` passed\n\nRun `1`", "summary.md")
    )
    with pytest.raises(BadInput):
        run_with_reply(write_suite(SUITE.replace("turns", "turn")), "", outputs)
    assert JUnitXml.fromstring(capsys.readouterr().out.encode()).errors == 1
    assert "passed" not in outputs.markdown.read_text() and "'turns'?" in outputs.markdown.read_text()


def test_nothing_failed_writes_empty_junit(tmp_path):
    async def job(_):
        raise NothingFailedError

    with pytest.raises(NothingFailedError):
        run_and_report(job, OutputOptions(junit=tmp_path / "junit.xml"))
    assert JUnitXml.fromfile(tmp_path / "junit.xml").tests == 0


def test_same_path_for_two_outputs_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="a file of its own"):
        run_and_report(None, OutputOptions(json=tmp_path / "a", junit=tmp_path / "b/../a"))
