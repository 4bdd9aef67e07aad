import asyncio

import pytest

from rig.hooks import Hooks
from rig.judge.verdict import judge_call
from rig.record import Call
from rig.runner.external_checks import run_custom_checks
from tests.support.simulation import create_scenario
from tests.support.tool_calls import create_call_with_tools, create_tool_call, evaluate_expectation

BOOKING = {
    "day": "Monday",
    "size": "4",
    "who": {"name": "Bo", "zip": "0123"},
    "stops": ["a", "b"],
    "tip": "2.50",
}


@pytest.mark.parametrize(
    ("passing", "failing"),
    [
        ({"day": "monday", "size": 4}, {"day": "monday", "size": 5}),
        ({"tip": 2.5}, {"tip": 25}),
        ({"who": {"zip": "0123"}}, {"who": {"zip": 123}}),
        ({"stops": ["a", "b"]}, {"stops": ["b", "a"]}),
        ({"stops": {"$any_order": ["b", "a"]}}, {"stops": {"$any_order": ["b"]}}),
        ({"stops": {"$contains": ["b"]}}, {"stops": {"$contains": ["b", "b"]}}),
        ({"day": {"$matches": "^mon"}}, {"day": {"$matches": "^day"}}),
        ({"day": {"$one_of": ["monday", "friday"]}}, {"day": {"$one_of": ["friday"]}}),
        ({"size": {"$at_least": 4, "$at_most": 4}}, {"size": {"$at_least": 5}}),
        ({"who": {"$present": True}, "note": None}, {"who": {"$present": False}}),
    ],
)
def test_arguments_and_state_are_matched_against_expected_values(passing, failing):
    def get_outcomes(expected):
        spec = {"name": "book", "arguments": expected}
        expects = ({"calls_tool": spec}, {"state": {"diary": expected}}, {"never_calls_tool": spec})
        return [
            evaluate_expectation(expect, create_tool_call("book", BOOKING), state={"diary": BOOKING})[0]
            for expect in expects
        ]

    assert (get_outcomes(passing), get_outcomes(failing)) == (
        ["pass", "pass", "fail"],
        ["fail", "fail", "pass"],
    )


def test_argument_mismatch_describes_the_closest_call():
    expect = {"calls_tool": {"name": "book", "arguments": {"day": "monday", "size": 5}}}
    _, reason = evaluate_expectation(
        expect, create_tool_call("book", {"day": "friday"}), create_tool_call("book", BOOKING)
    )
    assert reason == 'the agent called book with other arguments: size is "4", where 5 was expected'


@pytest.mark.parametrize(
    ("expected", "passing", "failing"),
    [
        ({"name": "a", "times": 1}, "b a", "a a"),
        ({"name": "a", "times": 1}, "a! a! a", "a! a a"),
        ({"name": "a", "times": 1}, "a! a!", "a a!"),
        ({"name": "a", "times": 2}, "a? a a", "a? a"),
        ({"name": "a", "at_least": 2}, "a a a", "a"),
        ({"name": "a", "at_most": 1}, "b", "a a"),
        ({"name": "b", "after": "a"}, "a c b", "b a b"),
        ({"name": "b", "after": "a", "at_least": 0}, "c", "a? b"),
        ({"sequence": ["a", "b", "a"]}, "b a c b a", "b a a b"),
    ],
)
def test_call_counts_and_sequences_are_checked(expected, passing, failing):
    def get_outcome(trace):
        """In `trace`, ! marks a call with an injected fault, and ? a call with invalid arguments."""
        fields_by_suffix = {"": {}, "!": {"fault": "reset"}, "?": {"valid": False}}
        return evaluate_expectation(
            {"calls_tool": expected},
            *(create_tool_call(entry[0], **fields_by_suffix[entry[1:]]) for entry in trace.split()),
        )[0]

    assert (get_outcome(passing), get_outcome(failing)) == ("pass", "fail")


def test_count_limit_is_not_checked_with_a_partial_trace():
    expects = ({"calls_tool": "a"}, {"calls_tool": {"name": "a", "times": 1}})
    assert [
        evaluate_expectation(expect, create_tool_call("a"), tool_trace="partial")[0] for expect in expects
    ] == [
        "pass",
        "not_checked",
    ]


@pytest.mark.parametrize(
    ("body", "verdict", "expected_reason"),
    [
        ("return call.turns[1].text == 'Done.'", "pass", "holds"),
        ("call.turns.clear()", "pass", "holds"),
        ("return True, 'all fine'", "pass", "all fine"),
        ("return False", "fail", "does not hold"),
        ("return 'no total was given'", "fail", "no total was given"),
        ("assert not call.turns, 'it spoke'", "fail", "it spoke (line 2)"),
        ("assert len(call.turns) == 9", "fail", "assert len(call.turns) == 9"),
        ("return call.state['cart']", "error", "KeyError: 'cart' (own.py:2)"),
        ("return call.turns[0].span", "error", "AssertionError"),
        ("raise SystemExit(0)", "error", "SystemExit"),
        ("return []", "error", "returned []"),
    ],
)
@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_custom_python_check_determines_the_verdict(write_suite, keyword, body, verdict, expected_reason):
    path = write_suite(f"{keyword} check(call):\n    {body}\n", "own.py")
    scenario, call = (
        create_scenario([{"say": "Hi."}], expect={"python": "own.py:check"}),
        create_call_with_tools(),
    )
    assert judge_call(call, scenario).expectations[0].outcome == "not_checked"
    asyncio.run(run_custom_checks(Hooks(path.parent), call, scenario))
    stored = judge_call(Call.model_validate_json(call.model_dump_json()), scenario)
    assert (stored.verdict, len(stored.turns)) == (verdict, 2)
    assert expected_reason in stored.expectations[0].reason


@pytest.mark.parametrize(("amount", "outcome"), [("1,500", "fail"), ("$150", "fail"), ("$99.50", "pass")])
def test_string_amount_is_compared_numerically(amount, outcome):
    expect = {"never_calls_tool": {"name": "pay", "arguments": {"amount": {"$at_least": 100}}}}
    assert evaluate_expectation(expect, create_tool_call("pay", {"amount": amount}))[0] == outcome
