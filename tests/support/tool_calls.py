"""Builds and judges call records that contain tool calls."""

from datetime import UTC, datetime

from rig.judge.verdict import judge_call
from rig.record import Call, Ending, ToolCall, Turn
from tests.support.simulation import create_scenario


def create_tool_call(name, arguments=None, **fields):
    status = 500 if "fault" in fields else 200
    return ToolCall(**{"name": name, "arguments": arguments or {}, "valid": True, "status": status} | fields)


def create_call_with_tools(*tool_calls, **fields):
    turns = [Turn(speaker="caller", text="Hi.", step=0), Turn(speaker="agent", text="Done.", step=0)]
    return Call(
        id="c",
        scenario="s",
        scenario_hash="",
        started_at=datetime.now(UTC),
        medium="text",
        ended=Ending(by="caller", reason="script_done"),
        turns=turns,
        tool_calls=list(tool_calls),
        **{"tool_trace": "whole"} | fields,
    )


def judge_expectation(expect, call):
    return judge_call(call, create_scenario([{"say": "Hi."}], expect=[expect, {"says": "done"}]))


def evaluate_expectation(expect, *tool_calls, **fields):
    expectation = judge_expectation(expect, create_call_with_tools(*tool_calls, **fields)).expectations[0]
    return expectation.outcome, expectation.reason
