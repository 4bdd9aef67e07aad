"""Checks on tool calls and on the stubs' final state, and the JSON matching that they use."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

from rig.judge.base import CheckResult, CheckScope
from rig.record import Call, ToolCall
from rig.record.call import StateWriters
from rig.suite.expectations import ToolCalls, ToolUse, format_call_count
from rig.suite.order import format_json, has_operators
from rig.text.formatting import is_equivalent, join_truncated, to_number, to_text
from rig.text.matching import search_pattern

_ROUNDING_DIGITS = 6


def match_amounts[Wanted, Given](
    expected: Sequence[tuple[Wanted, float]],
    actual: Sequence[tuple[Given, float]],
    is_match: Callable[[Wanted, Given], bool],
) -> tuple[list[tuple[Wanted, float]], list[tuple[Given, float]]]:
    """Return the missing and the surplus amounts after a maximum matching.

    This is a maximum-flow problem: a loose expectation must not consume the only match of a strict one.
    """
    candidates = [
        [index for index, (other, _) in enumerate(actual) if is_match(item, other)] for item, _ in expected
    ]
    missing, surplus = [amount for _, amount in expected], [amount for _, amount in actual]
    flow: dict[int, dict[int, float]] = defaultdict(dict)
    for expected_index, indices in enumerate(candidates):  # equal amounts pair greedily, without a search
        for index in indices:
            if missing[expected_index] == surplus[index]:
                flow[index][expected_index], missing[expected_index], surplus[index] = surplus[index], 0, 0
    for start in range(len(expected)):
        while missing[start] and (path := _find_augmenting_path(start, candidates, surplus, flow)):
            reversed_edges = [(index, expected_index) for (_, index), (expected_index, _) in pairwise(path)]
            end = path[-1][1]
            amount = min(
                missing[start],
                surplus[end],
                *(flow[index][expected_index] for index, expected_index in reversed_edges),
            )
            for expected_index, index in path:
                flow[index][expected_index] = round(
                    flow[index].get(expected_index, 0) + amount, _ROUNDING_DIGITS
                )
            for index, expected_index in reversed_edges:
                flow[index][expected_index] = round(flow[index][expected_index] - amount, _ROUNDING_DIGITS)
            missing[start] = round(missing[start] - amount, _ROUNDING_DIGITS)
            surplus[end] = round(surplus[end] - amount, _ROUNDING_DIGITS)
    return (
        [(item, amount) for (item, _), amount in zip(expected, missing, strict=True) if amount],
        [(item, amount) for (item, _), amount in zip(actual, surplus, strict=True) if amount],
    )


def _find_augmenting_path(
    start: int, candidates: list[list[int]], surplus: list[float], flow: dict[int, dict[int, float]]
) -> list[tuple[int, int]]:
    """Each pair after the first reassigns the expectation that the previous pair displaces."""
    queue: deque[tuple[int, list[tuple[int, int]]]] = deque([(start, [])])
    visited = {start}
    while queue:
        expected_index, path = queue.popleft()
        for index in candidates[expected_index]:
            if surplus[index]:
                return [*path, (expected_index, index)]
            displaced = [
                other_index
                for other_index, amount in flow[index].items()
                if amount and other_index not in visited
            ]
            visited.update(displaced)
            queue += ((other_index, [*path, (expected_index, index)]) for other_index in displaced)
    return []


_MAX_VALUE_LENGTH = 120
_AMOUNT_SIGNS = re.compile(r"[$€£¥₹%]|\b(?:USD|EUR|GBP|dollars?|euros?|pounds?)\b|(?<=\d),(?=\d{3}\b)")


def matches_expected(expected: Any, actual: Any, language: str) -> bool:
    return next(_find_mismatches(expected, actual, language, ""), None) is None


def describe_mismatches(expected: Any, actual: Any, language: str) -> Iterator[str]:
    for key_path, expected_value, actual_value in _find_mismatches(expected, actual, language, ""):
        actual_text = "missing" if actual_value is None else format_json(actual_value, _MAX_VALUE_LENGTH)
        yield (
            f"{key_path or 'the value'} is {actual_text}, where "
            f"{format_json(expected_value, _MAX_VALUE_LENGTH)} was expected"
        )


def _find_mismatches(
    expected: Any, actual: Any, language: str, key_path: str
) -> Iterator[tuple[str, Any, Any]]:
    """A mapping may have unexpected keys, but a list may not have unexpected items."""
    if has_operators(expected):
        is_match = all(
            _apply_operator(operator, value, actual, language) for operator, value in expected.items()
        )
    elif isinstance(expected, dict) and expected and isinstance(actual, dict):
        for name, value in expected.items():
            yield from _find_mismatches(
                value,
                _get_case_insensitive(actual, name),
                language,
                f"{key_path}.{name}" if key_path else name,
            )
        return
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from _find_mismatches(pair[0], pair[1], language, f"{key_path}.{index}")
        return
    else:
        is_match = expected is actual if None in (expected, actual) else is_equivalent(expected, actual)
    if not is_match:
        yield key_path, expected, actual


def _get_case_insensitive(mapping: dict[str, Any], name: str) -> Any:
    if name in mapping:
        return mapping[name]
    return next((value for key, value in mapping.items() if key.casefold() == name.casefold()), None)


def _apply_operator(operator: str, value: Any, actual: Any, language: str) -> bool:
    if operator == "$present":
        return bool(value == (actual is not None))
    if operator == "$one_of":
        return any(matches_expected(choice, actual, language) for choice in value)
    if operator == "$matches":
        return actual is not None and search_pattern(value, to_text(actual), language) is not None
    if operator in ("$at_least", "$at_most"):
        number = to_number(_AMOUNT_SIGNS.sub("", actual) if isinstance(actual, str) else actual)
        return number is not None and bool(number >= value if operator == "$at_least" else number <= value)
    if not isinstance(actual, list):
        return False
    if operator == "$contains" and len(value) == 1:
        return any(matches_expected(value[0], item, language) for item in actual)
    missing, surplus = match_amounts(
        [(item, 1) for item in value],
        [(item, 1) for item in actual],
        lambda a, b: matches_expected(a, b, language),
    )
    return not missing and (operator == "$contains" or not surplus)


MAX_LISTED = 8

_INCOMPLETE_TRACE_REASONS = {
    "unreached": "no request reached any stub in this run, so the agent's tools may not be routed here",
    "partial": "a stub request of this run could not be tied to a call",
}


def require_tool_trace(scope: CheckScope, result: CheckResult) -> CheckResult:
    """A result that relies on the absence of a request is valid only if the tool trace is complete."""
    reason = _INCOMPLETE_TRACE_REASONS.get(scope.call.tool_trace or "")
    if reason and scope.call.source == "imported":
        reason = "what was imported does not show the agent's tools"
    return CheckResult("not_checked", reason) if reason else result


def is_accepted(tool: ToolCall) -> bool:
    """A call that the agent abandoned still takes effect."""
    return tool.valid is not False and not tool.fault and (tool.status or 200) < 400


def check_calls_tool(scope: CheckScope, expected: ToolCalls) -> CheckResult:
    return (
        _check_sequence(scope, expected.sequence) if expected.sequence else _check_call_count(scope, expected)
    )


def check_never_calls_tool(scope: CheckScope, prohibited: ToolUse) -> CheckResult:
    if tool_call := next((tool for tool in scope.tool_calls if _matches_spec(tool, prohibited, scope)), None):
        return CheckResult("fail", f"the agent called {prohibited}", at_ms=tool_call.start_ms, is_final=True)
    return require_tool_trace(scope, CheckResult("pass", f"the agent did not call {prohibited}"))


def _matches_spec(tool: ToolCall, spec: ToolUse, scope: CheckScope) -> bool:
    return tool.name == spec.name and (
        not spec.arguments or matches_expected(spec.arguments, tool.arguments, scope.call.language)
    )


def _is_valid_match(tool: ToolCall, spec: ToolUse, scope: CheckScope) -> bool:
    return tool.valid is not False and _matches_spec(tool, spec, scope)


def _fail_for_missing_call(scope: CheckScope, reason: str, at_ms: int | None = None) -> CheckResult:
    failed = CheckResult("fail", reason, at_ms=at_ms)
    return require_tool_trace(scope, failed) if scope.call.tool_trace == "partial" else failed


def _check_call_count(scope: CheckScope, expected: ToolCalls) -> CheckResult:
    spec, (min_count, max_count) = expected.primary_use, expected.bounds
    matching = [tool for tool in scope.tool_calls if _is_valid_match(tool, spec, scope)]
    if min_count and not matching:
        return _explain_missing_call(scope, spec)
    # A call that was retried after an injected fault counts once.
    deduplicated = [tool for tool in matching if not tool.fault or tool is matching[-1]]
    prefix = f"the agent called {spec}"
    if len(matching) < min_count:
        return _fail_for_missing_call(
            scope, f"{prefix} {format_call_count(len(matching))}, of {min_count} expected"
        )
    if max_count is not None and len(deduplicated) > max_count:
        reason = f"{prefix} {format_call_count(len(deduplicated))}, and the limit is {max_count}"
        return CheckResult("fail", reason, at_ms=deduplicated[max_count].start_ms, is_final=True)
    if expected.after and matching:
        earlier = takewhile(lambda tool: tool is not matching[0], scope.call.tool_calls)
        if not any(_is_valid_match(tool, expected.after, scope) for tool in earlier):
            reason = f"{prefix} without first calling {expected.after}"
            return replace(_fail_for_missing_call(scope, reason, matching[0].start_ms), is_final=True)
    passed = CheckResult(
        "pass", f"the agent called {expected}" if matching else f"the agent did not call {spec}"
    )
    return passed if matching and max_count is None else require_tool_trace(scope, passed)


def _explain_missing_call(scope: CheckScope, spec: ToolUse) -> CheckResult:
    same_name_calls = [tool for tool in scope.tool_calls if tool.name == spec.name]
    if not same_name_calls:
        return _fail_for_missing_call(scope, f"the agent did not call {spec.name}")
    if not (valid := [tool for tool in same_name_calls if tool.valid is not False]):
        return CheckResult(
            "fail",
            f"the agent called {spec.name} only with invalid arguments",
            at_ms=same_name_calls[0].start_ms,
        )
    candidates = [
        (list(describe_mismatches(spec.arguments, tool.arguments, scope.call.language)), tool)
        for tool in valid
    ]
    differences, closest = min(candidates, key=lambda pair: len(pair[0]))
    reason = (
        f"the agent called {spec.name} with other arguments: {join_truncated(differences, MAX_LISTED, '; ')}"
    )
    return _fail_for_missing_call(scope, reason, closest.start_ms)


def _check_sequence(scope: CheckScope, specs: list[ToolUse]) -> CheckResult:
    remaining = iter(scope.tool_calls)
    for index, spec in enumerate(specs):
        if any(_is_valid_match(tool, spec, scope) for tool in remaining):
            continue
        if not any(_is_valid_match(tool, spec, scope) for tool in scope.tool_calls):
            return _explain_missing_call(scope, spec)
        called_names = join_truncated([tool.name for tool in scope.tool_calls], MAX_LISTED)
        return _fail_for_missing_call(
            scope, f"the agent did not call {spec} after {specs[index - 1]}: it called {called_names}"
        )
    return CheckResult("pass", f"the agent called {', then '.join(map(str, specs))}")


NO_WRITE_SUCCEEDED = "injected faults let no write succeed"


def check_state(scope: CheckScope, expected: dict[str, Any]) -> CheckResult:
    call = scope.call
    blocked = [name for name in expected if is_blocked(call, name)]
    if not (expected := {name: value for name, value in expected.items() if name not in blocked}):
        return CheckResult("not_applicable", f"state does not apply: {NO_WRITE_SUCCEEDED}")
    if differences := list(describe_mismatches(expected, call.state, call.language)):
        reason = f"the final state differs: {join_truncated(differences, MAX_LISTED, '; ')}"
        return require_working_stubs(scope, CheckResult("fail", reason, at_ms=call.ended.at_ms))
    note = f" (but for {', '.join(blocked)}, where {NO_WRITE_SUCCEEDED})" if blocked else ""
    return require_tool_trace(
        scope, CheckResult("pass", f"the final state has {format_json(expected, 200)}{note}")
    )


def is_blocked(call: Call, name: str | None) -> bool:
    """Whether injected faults blocked every write to state `name` or, if None, to the user's service."""
    if not any(tool.fault for tool in call.tool_calls):
        return False
    writers = (call.observed and call.observed.writers) or StateWriters()
    declared = writers.of_state.get(name or "")
    writes = [tool for tool in call.tool_calls if tool.name in (declared or writers.opaque)]
    # A successful Python stub may only have read, so the state itself must have changed.
    succeeded = name in writers.changed or (bool(declared or not name) and any(map(is_accepted, writes)))
    return not succeeded and any(tool.fault for tool in writes)


def require_working_stubs(scope: CheckScope, failed: CheckResult) -> CheckResult:
    """A write that a failed stub dropped is not the agent's failure."""
    if scope.call.has_finding("stub_error"):
        return CheckResult("not_checked", "a stub failed, so what the agent wrote may have been lost")
    return require_tool_trace(scope, failed) if scope.call.tool_trace == "partial" else failed
