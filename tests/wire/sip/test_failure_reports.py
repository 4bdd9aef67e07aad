"""How SIP failures appear in findings and in the run summary."""

from datetime import UTC, datetime

import pytest

from rig.judge.verdict import judge_call
from rig.record import Call, Ending, Finding, Run, Turn
from rig.record.call import RingTiming
from rig.report.ci import render_as_text
from rig.report.run import summarize_run
from rig.wire.transport import classify_connection_error
from tests.support.simulation import create_scenario, list_finding_kinds

NOW = datetime(2027, 1, 4, tzinfo=UTC)
GREETING = Turn(speaker="agent", start_ms=0, end_ms=1000)
QUESTION = Turn(speaker="caller", step=0, start_ms=2000, end_ms=3000)
REPLY = Turn(speaker="agent", step=0, start_ms=3500, end_ms=4500, latency_ms=500)


def build_call(**fields):
    ended = Ending(by="caller", reason="script_done", at_ms=60_000)
    return Call(id="c", scenario="test", scenario_hash="", started_at=NOW, ended=ended, **fields)


def render_summary(calls):
    run = Run.model_construct(id="r", suite="s", status="finished", verdict="fail", calls=calls)
    return render_as_text(*summarize_run(run))


@pytest.mark.parametrize(
    ("turns", "ringing", "found"),
    [
        ([GREETING, QUESTION], RingTiming(), ["no_reply", "one_way_audio"]),
        ([GREETING, QUESTION, REPLY], RingTiming(), []),
        ([GREETING, QUESTION], None, ["no_reply"]),
        ([QUESTION], RingTiming(), ["no_reply"]),
    ],
)
def test_greeting_without_replies_suggests_one_way_audio(turns, ringing, found):
    scenario = create_scenario([{"say": "Hello"}], expect=[{"call_length_ms": 10**6}])
    assert list_finding_kinds(judge_call(build_call(turns=turns, ringing=ringing), scenario)) == found


def test_summary_shows_each_rejection_once():
    findings = [Finding(kind="unreachable", severity="fail", message=name) for name in ("busy", "not found")]
    summary = render_summary([build_call(verdict="fail", findings=[finding]) for finding in findings * 3])
    assert summary.count("busy") == summary.count("not found") == 1


def test_summary_limits_the_number_of_notes():
    summary = render_summary(
        [build_call(verdict="pass", notes=[f"A hold at {time_s} s."]) for time_s in range(100)]
    )
    assert summary.count("Note:") == 30 and "and 70" in summary


def test_connection_timeout_error_names_the_setting():
    assert "connect_timeout_ms" in str(classify_connection_error(TimeoutError(), "sips:127.0.0.1:5061"))
