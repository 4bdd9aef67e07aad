"""Evidence from the user's own code and services: `python:` checks, and carts fetched from a URL."""

import asyncio
import traceback
from pathlib import Path

import numpy as np

from rig.errors import BadInput, RigError
from rig.hooks import Hooks
from rig.record import Call
from rig.record.call import CustomCheckResult, ExternalResults, FetchedCart
from rig.stubs.messages import parse_json
from rig.suite.order import Order, compute_url_key, render_cart_url
from rig.suite.scenario import Scenario
from rig.wire.http import send_request
from rig.wire.transport import Dial, DialFailed

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_REASON_LENGTH = 2000


async def fetch_carts(call: Call, scenario: Scenario) -> Call:
    """Return `call` with its carts. Fetch them at hang-up, before the next call can change them."""
    if call.ended.reason == "unreachable":
        return call
    carts = {}
    for _, expect in scenario.list_expectations():
        if (order := expect.order) and order.url and compute_url_key(order.url) not in carts:
            carts[compute_url_key(order.url)] = await _fetch_cart(order, order.url, call)
    if not carts:
        return call
    observed = (call.observed or ExternalResults()).model_copy(update={"carts": carts})
    return call.model_copy(update={"observed": observed})


async def run_custom_checks(hooks: Hooks, call: Call, scenario: Scenario) -> None:
    """Set `call.observed.checks`. The call must already have its transcript."""
    names = dict.fromkeys(expect.python for _, expect in scenario.list_expectations() if expect.python)
    if not (names and call.was_connected):
        return
    # A check sees a stored call without its earlier verdict, so that its result is reproducible.
    call_findings = [finding for finding in call.findings if finding.origin == "call"]
    unjudged = call.model_copy(
        update={"findings": call_findings, "expectations": [], "score": None, "verdict": "error"}
    )
    checks = {name: await _run_check(hooks, name, unjudged.model_copy(deep=True)) for name in names}
    call.observed = (call.observed or ExternalResults()).model_copy(update={"checks": checks})


async def _fetch_cart(order: Order, template: str, call: Call) -> FetchedCart:
    call_values = {"call_id": call.carrier_call_id, "rig_call_id": call.id}
    call_values |= {"from_number": call.from_number, "to_number": call.to_number}
    await asyncio.sleep(order.wait_ms / 1000)
    try:
        url = render_cart_url(
            template, call.context | {name: value or "" for name, value in call_values.items()}
        )
        connection = Dial(url=url, connect_timeout_ms=order.timeout_ms)
        response = await send_request(connection, "its URL", "GET", url, order.headers)
    except (DialFailed, ValueError) as error:
        return FetchedCart(problem=_describe_fetch_error(error))
    if response.redirect:
        return FetchedCart(problem="its URL redirects, which is not followed. Give the final one as `url`")
    try:
        return FetchedCart(body=parse_json(response.body))
    except ValueError as error:
        return FetchedCart(problem=f"the answer is {error}")


def _describe_fetch_error(error: Exception) -> str:
    """Keep only the first sentence: the advice after it refers to the agent's settings."""
    return f"{str(error).split('. ')[0].rstrip('.')}. Check the order's `url` and `headers`"


async def _run_check(hooks: Hooks, name: str, call: Call) -> CustomCheckResult:
    try:
        result = await hooks.run_function(name, call, role="check")
    except (RigError, BadInput) as error:
        if (reason := _describe_failed_assertion(error.__cause__)) is None or isinstance(error, BadInput):
            return CustomCheckResult(outcome="error", reason=str(error)[:_MAX_REASON_LENGTH])
        result = reason
    match result:
        case None | "":
            passed, reason = True, ""
        case str():
            passed, reason = False, result
        case bool() | np.bool_():
            passed, reason = bool(result), ""
        case (bool() | np.bool_() as truth, str(reason)):
            passed = bool(truth)
        case _:
            fix = "Return True, False, the reason for a failure, or (truth, reason)"
            return CustomCheckResult(
                outcome="error", reason=f"the check {name} returned {result!r:.80}. {fix}"
            )
    message = f"{name}: {reason}" if reason else f"{name} {'holds' if passed else 'does not hold'}"
    return CustomCheckResult(outcome="pass" if passed else "fail", reason=message[:_MAX_REASON_LENGTH])


def _describe_failed_assertion(error: BaseException | None) -> str | None:
    """An assertion that fails inside the rig, as `turn.span` does on a text call, counts as a crash."""
    if not isinstance(error, AssertionError):
        return None
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if Path(frame.filename).is_relative_to(_PACKAGE_DIRECTORY):
        return None
    return f"{str(error) or frame.line} (line {frame.lineno})"
