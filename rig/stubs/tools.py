"""A stubbed tool: validation of its settings and arguments, and its response when no fault is injected."""

import asyncio
import inspect
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig.stubs import messages, state, templates
from rig.stubs.forwarding import Route, UpstreamClient
from rig.stubs.messages import Arguments, StubError, StubResponse, ToolInvocation
from rig.stubs.schema import ArgumentSchema, validate_schema
from rig.stubs.templates import VARIABLE_NAMES, is_single_expression, validate_templates
from rig.suite.stubs import Rule, Tool
from rig.text.formatting import is_equivalent

TIMEOUT_S = 30

Function = Callable[..., Any]

# The event loop's default executor has few threads, so requests would queue behind a slow function.
_EXECUTOR = ThreadPoolExecutor(max_workers=1000, thread_name_prefix="stub")


@dataclass(frozen=True)
class ToolRequest:
    """The argument of a Python stub function."""

    name: str
    args: dict[str, Any]
    context: Mapping[str, str]
    state: dict[str, Any]
    """The call's state. The function may mutate it."""
    call_id: str
    random: random.Random
    """Seeded, so that a rerun makes the same choices."""


async def run_function(function: Function, request: ToolRequest, status: int) -> StubResponse:
    """Raise StubError if `function` raises, exceeds `TIMEOUT_S` or produces non-JSON data."""
    timeout = asyncio.timeout(TIMEOUT_S)
    try:
        async with timeout:
            if inspect.iscoroutinefunction(function):
                result = function(request)
            else:
                result = await asyncio.get_running_loop().run_in_executor(_EXECUTOR, function, request)
            result = await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:
        cause = f"took over {TIMEOUT_S} s" if timeout.expired() else f"raised {_describe_error(error)}"
        raise StubError(f"its function {cause}") from error
    match result:
        case tuple((int(code), body)) if 200 <= code <= 599:
            status, result = int(code), body
    try:
        messages.copy_json(request.state)
        return StubResponse(status, messages.copy_json(result))
    except (TypeError, ValueError) as error:
        raise StubError(f"its function's return value or state is not JSON: {error}") from error


def _describe_error(error: BaseException) -> str:
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.300} ({Path(last_frame.filename).name}:{last_frame.lineno})"


def validate_tool(tool: Tool) -> Iterator[tuple[str, str]]:
    """Yield the setting name and message of each validation error."""
    errors_by_setting = {
        "parameters": validate_schema(tool.parameters),
        "route": _validate_route(tool.route),
        "response": validate_templates(
            tool.response, (*VARIABLE_NAMES, "result") if tool.state_name else VARIABLE_NAMES
        ),
        "using": validate_templates(tool.using),
        "rules": (error_message for rule in tool.rules or () for error_message in _validate_rule(rule)),
    }
    return (
        (setting, error_message)
        for setting, error_messages in errors_by_setting.items()
        for error_message in error_messages
    )


def _validate_route(route: str | None) -> Iterator[str]:
    try:
        if route:
            Route(route)
    except ValueError as error:
        yield f"{route!r:.80} is not a route: {error}"


def _validate_rule(rule: Rule) -> Iterator[str]:
    error_messages = list(validate_templates([rule.when, rule.response]))
    yield from error_messages
    if not error_messages and isinstance(rule.when, str) and not is_single_expression(rule.when):
        yield f"{rule.when!r:.60} is text, which is always true. Put the whole test in one pair of {{{{ }}}}."


Variables = dict[str, Any]


class Stub:
    """One configured tool. Its methods raise StubError if the stub itself fails."""

    def __init__(
        self, tool: Tool, find_function: Callable[[str], Function], upstream_client: UpstreamClient
    ) -> None:
        self.tool = tool
        self.schema = ArgumentSchema(state.get_advertised_schema(tool))
        self.route = Route(tool.route) if tool.route else None
        self._declared_schema = ArgumentSchema(tool.parameters)
        self._state_schema = (
            ArgumentSchema(action_schema) if (action_schema := state.get_action_schema(tool)) else None
        )
        self._function = find_function(tool.python) if tool.python else None
        self._upstream_client = upstream_client

    @property
    def is_async(self) -> bool:
        return bool(self._function or self.tool.forward)

    def validate_arguments(self, variables: Variables) -> str | None:
        """Return the validation error for the arguments, or None."""
        if error_message := self._declared_schema.validate_arguments(variables["args"]):
            return error_message
        if self._state_schema:
            return self._state_schema.validate_arguments(self._get_action_arguments(variables))
        return self.route.validate_arguments(variables["args"]) if self.route and self.tool.forward else None

    async def fetch_response(self, invocation: ToolInvocation, request: ToolRequest) -> StubResponse:
        """Get the response from the Python function or the upstream. Requires `is_async`."""
        if self._function:
            return await run_function(self._function, request, self.tool.status)
        assert self.tool.forward
        return await self._upstream_client.forward_request(self.tool.forward, self.route, invocation)

    def build_response(self, variables: Variables) -> StubResponse:
        if self.tool.state_name:
            return self._build_stateful_response(variables)
        for rule in self.tool.rules or ():
            if _matches_rule(rule, variables):
                return StubResponse(
                    rule.status or self.tool.status, templates.render_templates(rule.response, variables)
                )
        return StubResponse(self.tool.status, templates.render_templates(self.tool.response, variables))

    def _build_stateful_response(self, variables: Variables) -> StubResponse:
        name, call_state = self.tool.state_name, variables["state"]
        # Work on a copy, so that a failing template leaves the state unchanged.
        new_state = (
            call_state | {name: messages.copy_json(call_state[name])}
            if name in call_state
            else dict(call_state)
        )
        result = state.apply_action(self.tool, new_state, self._get_action_arguments(variables))
        body = messages.copy_json(result.body)
        if result.is_error:
            return StubResponse(result.status, body)
        if self.tool.response is not None:
            body = templates.render_templates(
                self.tool.response, variables | {"state": new_state, "result": body}
            )
        call_state[name] = messages.copy_json(new_state[name])
        return StubResponse(self.tool.status, body)

    def _get_action_arguments(self, variables: Variables) -> Arguments:
        """Drop null arguments: models with strict schemas send null for an omitted argument."""
        using = self.tool.using
        arguments = variables["args"] if using is None else templates.render_templates(using, variables)
        return {name: value for name, value in arguments.items() if value is not None}


def _matches_rule(rule: Rule, variables: Variables) -> bool:
    if isinstance(rule.when, str):
        return templates.evaluate_condition(rule.when, variables)
    return rule.when is None or _contains_subset(
        variables["args"], templates.render_templates(rule.when, variables)
    )


def _contains_subset(actual: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            _contains_subset(actual.get(key), expected[key]) for key in expected
        )
    return is_equivalent(actual, expected)
