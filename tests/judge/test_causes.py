"""A finding's message and usual cause follow the call's evidence."""

import pytest

from rig.cli.job import ProgressDisplay
from rig.report.call import format_tool_call
from rig.speech.turns import annotate_tool_call
from tests.judge.test_detectors import (
    HOURS,
    QUESTION,
    create_agent_turn,
    create_caller_turn,
    create_tool_call,
    judge_turns,
    list_finding_kinds,
)

HELLO = create_caller_turn("Hello?", (17_000, 18_000))


def get_finding(call, kind):
    return next(finding for finding in call.findings if finding.kind == kind)


def judge_tool_turn(reply_ms, *tools, **settings):
    turns = QUESTION.model_copy(update={"step": 0}), create_agent_turn(HOURS, (reply_ms, reply_ms + 2000))
    for tool in tools:
        annotate_tool_call(tool, turns, 60_000)
    return judge_turns(*turns, tools=tools, **settings)


@pytest.mark.parametrize(
    ("reply_spans_ms", "message"),
    [
        ([(12_000, 14_000), (18_600, 20_000)], "the agent spoke after 10.0 s"),
        ([(18_600, 20_000)], "answered when the caller spoke again"),
        ([(17_100, 20_000)], "the agent next spoke after 15.1 s"),
    ],
)
def test_no_reply_states_when_the_agent_spoke(reply_spans_ms, message):
    turns = [QUESTION, HELLO, *(create_agent_turn(HOURS, span) for span in reply_spans_ms)]
    call = judge_turns(*sorted(turns, key=lambda turn: turn.start_ms), reply_timeout_ms=8000)
    finding = get_finding(call, "no_reply")
    assert message in finding.message and finding.usual_cause is None


def test_late_reply_to_one_word_is_not_blamed_on_the_voice_detector():
    call = judge_turns(create_caller_turn("Yes.", (0, 300)), create_agent_turn(HOURS, (20_000, 22_000)))
    assert get_finding(call, "no_reply").usual_cause is None


@pytest.mark.parametrize(("end_ms", "outcome"), [(4005, "pass"), (5500, "fail")])
def test_tool_dead_air_starts_at_the_request(end_ms, outcome):
    call = judge_tool_turn(end_ms + 300, create_tool_call(4000, end_ms), expect=[{"tool_dead_air_ms": 1000}])
    assert (call.tool_calls[0].dead_air_ms, call.expectations[0].outcome) == (end_ms - 3700, outcome)


def test_tool_dead_air_names_the_slow_tool():
    tools = create_tool_call(2500, 2505, name="get_id"), create_tool_call(2600, 5000)
    call = judge_tool_turn(5300, *tools, expect=[{"tool_dead_air_ms": 1000}])
    assert "around book, which ran for 2400 ms" in call.expectations[0].reason


@pytest.mark.parametrize(
    ("tool_span", "cause"),
    [
        ((7500, 7505), "before the tool"),
        ((2500, 7500), "while the tool runs"),
        ((2500, 2505), "tool's result"),
    ],
)
def test_dead_air_cause_is_the_longest_part_of_the_silence(tool_span, cause):
    assert cause in get_finding(judge_tool_turn(8000, create_tool_call(*tool_span)), "dead_air").usual_cause


def test_dead_air_includes_the_silence_before_a_request():
    turns = QUESTION.model_copy(update={"step": 0}), create_agent_turn(HOURS, (2600, 3600), (9600, 11_000))
    annotate_tool_call(tool := create_tool_call(7000, 9000), turns, 60_000)
    assert "6.0 s of silence" in get_finding(judge_turns(*turns, tools=[tool]), "dead_air").message


def test_dead_air_does_not_name_a_later_tool():
    call = judge_tool_turn(8000, create_tool_call(8500, 8600))
    assert list_finding_kinds(call) == ["dead_air"]
    assert "book" not in call.findings[0].message and call.findings[0].usual_cause is None


@pytest.mark.parametrize(("clears_ms", "cause"), [([], "never has the queue cleared"), ([6000], "late")])
def test_talk_over_cause_depends_on_clear(clears_ms, cause):
    reply = create_agent_turn(HOURS, (2600, 6000), clears_ms=clears_ms)
    call = judge_turns(QUESTION, reply, create_caller_turn("Wait, stop.", (4000, 5000)))
    assert cause in get_finding(call, "talked_over").usual_cause


def test_transcript_shows_tool_arguments():
    tool = create_tool_call(0, 1, arguments={"name": "Novák"})
    assert format_tool_call(tool) == 'book {"name": "Novák"}: status 200'


def test_live_line_names_its_own_call(capsys):
    progress = ProgressDisplay()
    progress.call_began("first-id", "hours")
    progress.call_began("second-id", "booking")
    progress.spoke("first-id", "agent", "At nine.")
    assert "[1 hours] agent   At nine." in capsys.readouterr().err
