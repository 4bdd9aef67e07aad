import random
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.judge.checks.tools import match_amounts
from rig.record import Finding
from rig.record.call import ExternalResults, StateWriters
from tests.support.tool_calls import (
    create_call_with_tools,
    create_tool_call,
    evaluate_expectation,
    judge_expectation,
)


def evaluate_order(expected, arguments, **settings):
    return evaluate_expectation(
        {"order": {"items": expected, "tool": "place", **settings}}, create_tool_call("place", arguments)
    )


def build_burger_cart(**fields):
    return {"items": [{"name": "burger", "qty": 2, **fields}]}


EXPECTED_ITEMS = [{"item": "Burger", "quantity": 2, "modifiers": ["no onions", "extra cheese"]}]
GOOGLE = {
    "itemId": "burger",
    "quantity": 2,
    "uid": "u1",
    "totalPrice": {"units": "9"},
    "modifierGroups": [
        {"modifierGroupId": "veg", "modifiers": [{"modifierId": "onion", "modifierAction": {"name": "NO"}}]},
        {
            "modifierGroupId": "top",
            "modifiers": [{"modifierId": "cheese", "modifierAction": {"name": "EXTRA"}}],
        },
        {"modifierGroupId": "sauce"},
    ],
}


@pytest.mark.parametrize(
    "cart",
    [
        build_burger_cart(modifiers=["EXTRA CHEESE", "hold the onion"]),
        build_burger_cart(modifiers="without onions, extra_cheese", price=4.5),
        build_burger_cart(
            options=[{"name": "onion", "action": "remove"}, {"name": "Extra Cheese", "action": "add"}]
        ),
        build_burger_cart(
            mods=[{"name": "onions", "type": "remove"}, {"id": 7, "name": "cheese", "extra": True}]
        ),
        build_burger_cart(customizations={"onions": False, "cheese": "extra", "extra_bacon": False}),
        build_burger_cart(options=[{"name": "onions", "value": False}, {"name": "cheese", "value": "Extra"}]),
        build_burger_cart(remove=["onions", "onions"], extras=["cheese"]),
        {"order": {"items": [GOOGLE]}},
        {"items": '[{"item": "burgers x2", "modifiers": ["no onions", "extra cheese"]}]', "name": "Bo"},
        {"line_items": [{"product": {"id": 1, "name": "Burger"}, "no": ["onion"], "extra": ["cheese"]}] * 2},
        {"item": "burger", "quantity": "2", "modifiers": ["no onions", "extra cheese"]},
    ],
)
def test_common_cart_formats_are_parsed(cart):
    assert evaluate_order(EXPECTED_ITEMS, cart)[0] == "pass"
    for wrong in (["onions", "extra cheese"], ["no onions"], ["no onions", "no cheese"]):
        assert evaluate_order([EXPECTED_ITEMS[0] | {"modifiers": wrong}], cart)[0] == "fail"
    assert evaluate_order([EXPECTED_ITEMS[0] | {"quantity": 3}], cart)[0] == "fail"


@pytest.mark.parametrize(
    ("expected", "items", "outcome"),
    [
        (["2 cheeseburgers", "fries"], ["Fries", "cheese burger", "a cheeseburger"], "pass"),
        (["two cookies", "mac & cheese"], {"cookie": 2, "Mac and Cheese": 1, "cola": 0}, "pass"),
        (["5 Alive"], [{"item": "5 alive", "quantity": 1}], "pass"),
        (["6 piece nuggets"] * 2, ["12 piece nuggets"], "fail"),
        (["cola 1.5 l"], ["cola 15 l"], "fail"),
        (["tee_x"], ["tee_xs"], "fail"),
        (["burger"], ["double burger"], "fail"),
        (["sku-7"], [{"name": "Fries", "sku": "SKU-7"}], "pass"),
        (["fries", {"item": "fries", "size": "L"}], [{"item": "fries", "size": s} for s in "ls"], "pass"),
        ([{"item": "ham", "quantity": 0.3}], [{"item": "ham", "qty": q} for q in (0.1, 0.2)], "pass"),
        ([], [], "pass"),
        ([], ["fries"], "fail"),
    ],
)
def test_items_match_by_normalized_name_and_count(expected, items, outcome):
    assert evaluate_order(expected, {"items": items})[0] == outcome


def build_combo(ice, group="drink"):
    return {"item": "combo", "modifiers": [{"name": "cola", "group": group, "modifiers": [ice]}]}


@pytest.mark.parametrize(
    ("expected", "items", "difference"),
    [
        (["2 burgers"], ["burger"], "burgers: expected 2, got 1"),
        (["burger"], ["burger", "burger"], "burger: expected 1, got 2"),
        (["burger", "fries"], ["burger", "2 colas"], "missing fries; unexpected 2 x colas"),
        ([build_combo("no ice")], [build_combo("extra ice")], "combo: cola: expected no ice, got extra ice"),
        ([build_combo("ice")], [build_combo("ice", "side")], "combo: expected drink: cola, got side: cola"),
        (
            [{"item": "salad", "modifiers": [{"name": "ranch", "action": "on the side"}]}],
            [{"item": "salad", "modifiers": ["ranch"]}],
            "salad: expected ranch on the side, got ranch",
        ),
        (
            [{"item": "tea", "size": "large", "modifiers": ["2 sugars"]}],
            [{"item": "tea", "size": "small", "modifiers": ["sugar"]}],
            'tea: expected size "large", got "small"; tea: sugars: expected 2, got 1',
        ),
        (
            [{"item": "wrap", "modifiers": ["no egg"]}, "bowl"],
            ["wrap", {"item": "bowl", "modifiers": ["no egg"]}],
            "wrap: missing no egg; bowl: unexpected no egg",
        ),
    ],
)
def test_failure_describes_the_difference(expected, items, difference):
    assert evaluate_order(expected, {"items": items}) == (
        "fail",
        f"the order sent to place differs: {difference}",
    )


@pytest.mark.parametrize(
    ("cart", "cause"),
    [
        ({"pizzas": ["a"], "name": "Bo"}, "`path`"),
        ({"items": ["burger"], "drinks": ["cola"]}, "`path`"),
        ({"items": "two burgers and a cola"}, "`path`"),
        ({"items": [{"price": 3}]}, "has no name"),
        ({"items": ["2 burgers with no onions and extra cheese"]}, "modifiers in its name"),
        (build_burger_cart(qty="a few"), "not a valid count"),
        (build_burger_cart(sauces=["bbq"]), "`modifiers_in`"),
        (build_burger_cart(notes="no onions, extra cheese"), "modifiers in its notes"),
        (build_burger_cart(voided=True), "unknown meaning"),
        (build_burger_cart(modifiers=[{"name": "onions", "selected": False}]), "unknown meaning"),
        ({"items": ["burger"] * 2001}, "over 2,000"),
    ],
)
def test_unreadable_cart_is_an_error(cart, cause):
    call = judge_expectation(
        {"order": {"items": EXPECTED_ITEMS, "tool": "place"}},
        create_call_with_tools(create_tool_call("place", cart)),
    )
    assert (call.verdict, call.findings[0].kind) == ("error", "cart_unreadable")
    assert cause in call.findings[0].message


def test_free_text_expected_item_is_not_checked():
    assert (
        evaluate_order(["2 burgers with no onions"], build_burger_cart(modifiers=["no onions"]))[0]
        == "not_checked"
    )


def test_path_modifiers_in_and_ignore_control_parsing():
    cart = {"a": [{"pies": [{"name": "pie", "sauces": ["bbq"], "tags": ["hot"], "size": "L"}]}], "b": [1]}
    settings = {"path": "a.0.pies", "modifiers_in": "sauces", "ignore": "tags"}
    outcome, reason = evaluate_order([{"item": "pie", "modifiers": "bbq"}], cart, **settings)
    assert (outcome, reason.endswith("(not compared: size)")) == ("pass", True)


def test_last_accepted_call_is_used_unless_all_calls_is_set():
    calls = [
        create_tool_call("place", {"item": "tea"}),
        create_tool_call("place", {"item": "pie"}),
        create_tool_call("place", {"item": "x"}, status=409),
    ]
    last = {"items": ["pie"], "tool": "place"}
    assert evaluate_expectation({"order": last}, *calls)[0] == "pass"
    assert evaluate_expectation({"order": last | {"all_calls": True}}, *calls)[0] == "fail"
    assert (
        evaluate_expectation({"order": last | {"all_calls": True, "items": ["pie", "tea"]}}, *calls)[0]
        == "pass"
    )
    assert evaluate_expectation({"order": last}) == (
        "fail",
        "the agent placed no order: it did not call place",
    )


FAULTED = create_tool_call("add", {"item": "tea"}, fault="status 500")


@pytest.mark.parametrize(
    "expect",
    [
        {"order": {"items": ["tea"], "state": "cart"}},
        {"order": {"items": ["tea"], "tool": "add"}},
        {"state": {"cart": [{"item": "tea"}]}},
    ],
)
def test_cart_check_is_inapplicable_only_if_faults_blocked_every_write(expect):
    def get_outcome(*calls, cart=(), **fields):
        observed = ExternalResults(writers=StateWriters(of_state={"cart": ["add"]}))
        return evaluate_expectation(expect, *calls, state={"cart": list(cart)}, observed=observed, **fields)[
            0
        ]

    assert get_outcome(FAULTED, create_tool_call("view")) == "not_applicable"
    assert get_outcome(create_tool_call("view", fault="hang")) == "fail"
    assert get_outcome(FAULTED, create_tool_call("add", {"item": "pie"}), cart=[{"item": "pie"}]) == "fail"
    assert get_outcome(FAULTED, create_tool_call("add", {"item": "tea"}), cart=[{"item": "tea"}]) == "pass"
    assert get_outcome(tool_trace="partial") == "not_checked"
    assert get_outcome(findings=[Finding(kind="stub_error", severity="error", message="")]) == "not_checked"


def test_empty_cart_is_not_checked_if_stubs_were_unreached():
    expect = {"order": {"items": [], "state": "cart"}}
    assert [evaluate_expectation(expect, tool_trace=trace)[0] for trace in ("whole", "unreached")] == [
        "pass",
        "not_checked",
    ]


_MODIFIERS = st.lists(st.sampled_from(["no ice", "extra egg", "bacon", "ranch on the side"]), max_size=3)
_ITEMS = st.fixed_dictionaries(
    {"item": st.sampled_from(["tea", "pie"]), "quantity": st.integers(1, 3), "modifiers": _MODIFIERS}
)


@given(st.lists(_ITEMS, min_size=1, max_size=4), st.integers())
def test_comparison_ignores_order_case_and_split_lines(items, seed):
    lines = [
        {"name": item["item"].upper(), "modifiers": item["modifiers"][::-1]}
        for item in items
        for _ in range(item["quantity"])
    ]
    random.Random(seed).shuffle(lines)
    assert [evaluate_order(items, {"items": cart})[0] for cart in (lines, lines[1:])] == ["pass", "fail"]


_KEYS = st.sampled_from(["items", "name", "qty", "modifiers", "groups", "group", "action", "no", "type", "x"])
_JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 2, -1.5, "", " ", "-", "no", "tea", "2 x", "[", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(_JSON, _KEYS)
def test_no_json_makes_the_reader_crash(value, key):
    nested = [{"name": "tea", "modifiers": [{"name": "ice", key: value}, value]}]
    for items in (value, [{"name": "tea", key: value}], nested):
        assert evaluate_order(["pie"], {"items": items})[0] in ("fail", "not_checked")


@given(st.lists(st.sets(st.integers(0, 4)), min_size=5, max_size=5))
def test_matching_is_maximum(choices):
    best = max(
        sum(index in candidates for index, candidates in zip(order, choices, strict=True))
        for order in permutations(range(5))
    )
    missing, surplus = match_amounts(
        [(candidates, 1) for candidates in choices], [(index, 1) for index in range(5)], set.__contains__
    )
    assert len(missing) == len(surplus) == 5 - best


@pytest.mark.parametrize(
    ("expected", "item", "outcome"),
    [
        ("burger", {"name": "burger", "notes": "no onions"}, "not_checked"),
        ("burger", {"name": "burger", "notes": "for the birthday"}, "pass"),
        ("large cola", {"name": "cola", "size": "large"}, "not_checked"),
        ("large cola", {"name": "cola", "size": "small"}, "fail"),
        ("2 loaves", {"name": "loaf", "qty": 2}, "pass"),
    ],
)
def test_modifier_in_an_uncompared_field_is_not_checked(expected, item, outcome):
    assert evaluate_order([expected], {"items": [item]})[0] == outcome
