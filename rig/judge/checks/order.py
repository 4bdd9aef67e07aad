"""The `order` check, which compares the final cart with the expected one and describes the differences."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from rig.errors import BadInput
from rig.judge.base import CheckResult, CheckScope
from rig.judge.checks.cart import CartItem, CartReader, UnreadableCartError, collect_name_forms, normalize_key
from rig.judge.checks.tools import (
    MAX_LISTED,
    NO_WRITE_SUCCEEDED,
    is_accepted,
    is_blocked,
    match_amounts,
    require_tool_trace,
    require_working_stubs,
)
from rig.suite.order import Item, Modifier, Order, format_json
from rig.suite.order import compute_url_key as key_of_order
from rig.text.formatting import is_equivalent, join_truncated
from rig.text.orders import get_action, get_name_forms, split_actions, split_count

_MAX_CANDIDATES = 20

Amounts = list[tuple[CartItem, float]]


def build_expected_item(spec: Item | Modifier) -> CartItem:
    modifiers = list(map(build_expected_item, spec.modifiers))
    quantity = spec.quantity and round(spec.quantity, 3)
    if isinstance(spec, Item):
        fields = {normalize_key(name): value for name, value in spec.fields.items()}
        return CartItem([spec.item], quantity, fields=fields, modifiers=modifiers)
    action = get_action(spec.action or "add") or str(spec.action).lower()
    groups = [spec.group] if spec.group else []
    return CartItem([spec.name], quantity, frozenset({action} - {"add"}), groups=groups, modifiers=modifiers)


def find_unmatched(
    expected: list[CartItem], actual: list[CartItem], *, are_modifiers: bool = False
) -> tuple[Amounts, Amounts]:
    """Return the missing items and the unexpected items."""
    return match_amounts(
        _compute_amounts(expected, actual, are_modifiers),
        _compute_amounts(actual, expected, are_modifiers),
        _is_match,
    )


def describe_differences(
    expected: list[CartItem], actual: list[CartItem], *, are_modifiers: bool = False, prefix: str = ""
) -> Iterator[str]:
    missing, surplus = find_unmatched(expected, actual, are_modifiers=are_modifiers)
    expected_amounts, actual_amounts = (
        _compute_amounts(expected, actual, are_modifiers),
        _compute_amounts(actual, expected, are_modifiers),
    )

    def describe_count_mismatch(item: CartItem) -> str:
        counts = (
            sum(amount for other, amount in side if other.forms & item.forms)
            for side in (expected_amounts, actual_amounts)
        )
        return "{}{}: expected {:g}, got {:g}".format(prefix, item.names[0], *counts)

    for item, amount in missing:
        candidates = [pair for pair in surplus if item.forms & pair[0].forms][:_MAX_CANDIDATES]
        if candidates:
            other, other_amount = closest = min(
                candidates, key=lambda pair: len(list(_describe_item_differences(item, pair[0], "")))
            )
            surplus.remove(closest)
            yield from _describe_item_differences(item, other, prefix)
            if amount != other_amount:
                yield describe_count_mismatch(item)
        elif any(_is_match(item, other) for other, _ in actual_amounts):
            yield describe_count_mismatch(item)
        else:
            yield f"{prefix}missing {item.describe(amount)}"
    for item, amount in surplus:
        is_too_many = any(_is_match(other, item) for other, _ in expected_amounts)
        yield describe_count_mismatch(item) if is_too_many else f"{prefix}unexpected {item.describe(amount)}"


def _compute_amounts(items: list[CartItem], others: list[CartItem], are_modifiers: bool) -> Amounts:
    """A number in a name is a count, unless the other side has a quantity of that name: 2 of "5 Alive"."""
    amounts: Amounts = []
    removals: dict[frozenset[str], list[CartItem]] = defaultdict(list)
    for item in items:
        if (counted := item.extract_quantity()) is not item:
            is_name = any(item.forms & other.forms and other.extract_quantity() is other for other in others)
            item = item if is_name else counted
        item = item.extract_actions() if are_modifiers else item
        if "no" not in item.actions:
            amounts.append((item, 1 if item.quantity is None else item.quantity))
        elif not any(_is_match(item, earlier) for earlier in removals[item.forms]):  # removal is idempotent
            removals[item.forms].append(item)
            amounts.append((item, 1))
    return amounts


def _is_match(expected: CartItem, actual: CartItem) -> bool:
    if expected.forms.isdisjoint(actual.forms) or not _has_same_actions_and_group(expected, actual):
        return False
    if expected.fields and any(_describe_field_differences(expected, actual)):
        return False
    if not (expected.modifiers and actual.modifiers):
        return not (expected.modifiers or actual.modifiers)
    return not any(find_unmatched(expected.modifiers, actual.modifiers, are_modifiers=True))


def _has_same_actions_and_group(expected: CartItem, actual: CartItem) -> bool:
    is_as_extra = actual.may_be_extra and expected.actions == actual.actions | {"extra"}
    is_in_group = not expected.groups or bool(
        collect_name_forms(expected.groups) & collect_name_forms(actual.groups)
    )
    return is_in_group and (expected.actions == actual.actions or is_as_extra)


def _describe_field_differences(expected: CartItem, actual: CartItem) -> Iterator[str]:
    for name, value in expected.fields.items():
        actual_value = actual.fields.get(name)
        are_names = isinstance(value, str) and isinstance(actual_value, str)
        if not (
            get_name_forms(str(value)) & get_name_forms(str(actual_value))
            if are_names
            else is_equivalent(value, actual_value)
        ):
            yield (
                f"expected {name} {format_json(value)}, got "
                f"{'none' if actual_value is None else format_json(actual_value, 60)}"
            )


def _describe_item_differences(expected: CartItem, actual: CartItem, prefix: str) -> Iterator[str]:
    """Describe the differences between two items that have the same name."""
    if not _has_same_actions_and_group(expected, actual):
        bare = (replace(item, modifiers=[], fields={}).describe(1) for item in (expected, actual))
        yield "{}expected {}, got {}".format(prefix, *bare)
    prefix = f"{prefix}{expected.names[0]}: "
    yield from (prefix + text for text in _describe_field_differences(expected, actual))
    yield from describe_differences(expected.modifiers, actual.modifiers, are_modifiers=True, prefix=prefix)


_BLOCKED = CheckResult("not_applicable", f"order does not apply: {NO_WRITE_SUCCEEDED}")
_NOTE_KEY = re.compile("note|instruction|request|comment")
_MODIFIER_SEPARATOR = re.compile(r" (?:with|without|no|extra|and) |[(,]", re.IGNORECASE)


def check_order(scope: CheckScope, expected: Order) -> CheckResult:
    check = _check_url_cart if expected.url else _check_tool_cart if expected.tool else _check_state_cart
    try:
        result = check(scope, expected, CartReader(expected.modifiers_in, expected.ignore))
    except UnreadableCartError as cause:
        return CheckResult("not_checked", f"the cart cannot be read: {cause}", error="cart_unreadable")
    if result.outcome == "fail":
        return require_working_stubs(scope, result)
    return require_tool_trace(scope, result) if result.outcome == "pass" and not expected.url else result


def validate_fields(expected: Order) -> None:
    """Raise BadInput for a field name that `CartReader` never reports as a plain field."""
    for name in {name for item in expected.items for name in item.fields}:
        if not CartReader(expected.modifiers_in, expected.ignore).is_plain_field(name):
            fix = "Write `item`, `quantity` and `modifiers`, and check prices with `state` or `calls_tool`."
            raise BadInput(f"{name!r:.60} is not compared as a field of a line. {fix}")


def _check_state_cart(scope: CheckScope, expected: Order, reader: CartReader) -> CheckResult:
    call = scope.call
    if not expected.state:
        return CheckResult("not_checked", "this order does not say where its cart comes from")
    if is_blocked(call, expected.state):
        return _BLOCKED
    cart = call.state.get(expected.state)
    items = reader.read(cart, expected.path, is_cart=True) if cart else []
    return _compare_cart(expected, items, "the cart", call.ended.at_ms)


def _check_tool_cart(scope: CheckScope, expected: Order, reader: CartReader) -> CheckResult:
    tool_calls = [tool for tool in scope.tool_calls if tool.name == expected.tool]
    accepted = list(filter(is_accepted, tool_calls))
    if not accepted and any(tool.fault for tool in tool_calls):
        return _BLOCKED
    if not accepted and expected.items:
        cause = (
            f"{expected.tool} accepted none of its calls"
            if tool_calls
            else f"it did not call {expected.tool}"
        )
        return CheckResult("fail", f"the agent placed no order: {cause}", at_ms=scope.call.ended.at_ms)
    counted = accepted if expected.all_calls else accepted[-1:]
    items = [item for tool in counted for item in reader.read(tool.arguments, expected.path)]
    label = f"the last of {len(accepted)} orders" if len(accepted) > len(counted) else "the order"
    return _compare_cart(
        expected, items, f"{label} sent to {expected.tool}", counted[-1].start_ms if counted else None
    )


def _check_url_cart(scope: CheckScope, expected: Order, reader: CartReader) -> CheckResult:
    call = scope.call
    if is_blocked(call, None):
        return _BLOCKED
    fetched = call.observed.carts.get(key_of_order(expected.url or "")) if call.observed else None
    if not fetched:
        return CheckResult("not_checked", "this URL was not asked for the cart when the call ended")
    if fetched.problem:
        return CheckResult(
            "not_checked", f"the cart was not fetched: {fetched.problem}", error="cart_unreachable"
        )
    return _compare_cart(expected, reader.read(fetched.body, expected.path), "the cart", call.ended.at_ms)


def _compare_cart(order_spec: Order, actual: list[CartItem], label: str, at_ms: int | None) -> CheckResult:
    expected = list(map(build_expected_item, order_spec.items))
    missing, surplus = find_unmatched(expected, actual)
    if not (missing or surplus):
        compared_fields = {name for item in expected for name in item.fields}
        uncompared_fields = sorted(set(_collect_field_names(actual)) - compared_fields)
        _reject_modifier_notes(actual, compared_fields)
        note = (
            f" (not compared: {join_truncated(uncompared_fields, MAX_LISTED)})" if uncompared_fields else ""
        )
        return CheckResult("pass", f"{label} is as expected: {order_spec}{note}")
    _reject_free_text_items([item for item, _ in missing], [item for item, _ in surplus])
    messages = list(dict.fromkeys(islice(describe_differences(expected, actual), MAX_LISTED + 1)))
    messages[MAX_LISTED:] = ["and more"] if len(messages) > MAX_LISTED else []
    reason = f"{label} differs: {'; '.join(messages)}"
    return CheckResult(
        "fail", reason, heard=join_truncated([item.describe() for item in actual], 30, "; "), at_ms=at_ms
    )


def _collect_field_names(items: list[CartItem]) -> list[str]:
    return [name for item in items for name in (*item.fields, *_collect_field_names(item.modifiers))]


def _reject_modifier_notes(actual: list[CartItem], compared_fields: set[str]) -> None:
    """A note such as "no onions" changes the order, so the check must not pass while ignoring it."""
    for item in actual:
        for name, note in item.fields.items():
            if name not in compared_fields and _NOTE_KEY.search(name) and split_actions(str(note))[0]:
                raise _create_note_error(item, name)


def _create_note_error(item: CartItem, name: str) -> UnreadableCartError:
    fix = "List that field under `modifiers_in` or `ignore`"
    return UnreadableCartError(f"{item.describe():.200} may have modifiers in its {name}. {fix}")


def _reject_free_text_items(missing: list[CartItem], surplus: list[CartItem]) -> None:
    """A name such as "burger with no onions" may be correct, but cannot be compared structurally."""
    for item in surplus:
        notes = [name for name in item.fields if _NOTE_KEY.search(name)]
        if notes and any(
            item.forms & missing_item.forms and missing_item.modifiers for missing_item in missing
        ):
            raise _create_note_error(item, notes[0])
        if _has_modifiers_in_name(item, missing):
            fix = "Have the agent send modifiers separately, or expect that exact text as the item"
            raise UnreadableCartError(f"{item.names[0]!r:.80} has its modifiers in its name. {fix}")
        for value in item.fields.values():
            if isinstance(value, str) and any(
                get_name_forms(f"{value} {item.names[0]}") & missing_item.forms for missing_item in missing
            ):
                fix = f"Write the expected item as {item.names[0]!r:.60}, with that field beside it"
                raise UnreadableCartError(
                    f"{item.describe():.200} has {value!r:.40} apart from its name. {fix}"
                )
    if free_text_item := next((item for item in missing if _has_modifiers_in_name(item, surplus)), None):
        fix = "Write it as {item: burger, modifiers: [no onions]}"
        raise UnreadableCartError(
            f"it has modifiers apart, and the expected {free_text_item.names[0]!r:.80} has not. {fix}"
        )


def _has_modifiers_in_name(item: CartItem, others: list[CartItem]) -> bool:
    if not (end := _MODIFIER_SEPARATOR.search(item.names[0])):
        return False
    name = item.names[0][: end.start()]
    forms = get_name_forms(name) | get_name_forms((split_count(name) or (1, name))[1])
    return any(forms & other.forms and (other.modifiers or other.fields) for other in others)
