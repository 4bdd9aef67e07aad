"""Named matchers and contexts, and validation errors in nested expectations."""

import json
import pickle

import jsonschema
import pytest
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from rig.caller.text_noise import distort_text
from rig.errors import BadInput
from rig.experiments.shrink import render_single_scenario_suite
from rig.runner.plan import make_plan
from rig.stats import create_rng
from rig.suite.fields import Section
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import format_validation_errors, load_suite
from rig.suite.noise import Noise
from rig.suite.parser import read_document
from rig.suite.reference import build_suite_schema

HEAD = """agent: {transport: chat, url: "http://127.0.0.1:1/v1"}
stubs: {tools: {add: {cart: add}, pay: {response: {}}}}
"""
SUITE = f"""{HEAD}
contexts:
  noon: {{store: Elm, start_time: "2030-03-17T12:00:00Z", menu: [{{tea: 2, pin: "${{PIN}}"}}]}}
  dawn: {{daypart: breakfast, code: 0123}}
context: [noon, {{tier: gold}}]
matchers:
  tea:
    - order: [{{item: green_tea, size: large, modifiers: [no ice, {{name: lemon, action: side}}]}}]
    - calls_tool: {{name: pay, arguments: {{tip: null, code: "12", how: {{$one_of: [voucher]}}}}, times: 1}}
  polite: {{says: thanks}}
scenarios:
  - {{id: a, turns: [{{say: Hi, expect: polite}}], expect: [{{matcher: tea, never_says: free}}]}}
  - {{id: b, turns: [], context: [dawn, {{store: Oak}}], expect: [tea, polite]}}
"""


@pytest.fixture
def loaded_suite(write_suite, monkeypatch):
    monkeypatch.setenv("PIN", "secret-pin")
    source = load_suite(write_suite(SUITE))
    return source, [pickle.loads(pickle.dumps(call.scenario)) for call in make_plan(source).calls]


def test_matchers_expand_to_expectations_with_their_name(loaded_suite):
    _, (scenario, _) = loaded_suite
    assert [
        (step, expect.from_matcher, expect.list_checks()[0][0])
        for step, expect in scenario.list_expectations()
    ] == [
        (0, "polite", "says"),
        (None, "tea", "order"),
        (None, "tea", "calls_tool"),
        (None, None, "never_says"),
    ]


def test_scenario_context_replaces_named_context_and_merges_variables(loaded_suite):
    _, (first, second) = loaded_suite
    assert json.loads(first.context.pop("menu")) == [{"tea": 2, "pin": "secret-pin"}]
    assert first.context == {
        "store": "Elm",
        "start_time": "2030-03-17T12:00:00Z",
        "tier": "gold",
    }
    assert second.context == {"tier": "gold", "daypart": "breakfast", "code": "0123", "store": "Oak"}


def test_single_scenario_suite_keeps_the_hash(loaded_suite, write_suite):
    source, scenarios = loaded_suite
    for scenario in scenarios:
        text = render_single_scenario_suite(scenario, source, {})
        reloaded = make_plan(load_suite(write_suite(text, "again.yaml"))).calls[0]
        assert reloaded.scenario_hash == compute_scenario_hash(scenario, source)
        assert "secret-pin" not in text


@pytest.mark.parametrize(
    ("anchors", "keeps_comment"),
    [
        ("x-phrase: &phrase thanks\nforbidden: [free]\n", True),
        ("forbidden: [&phrase free]\n", False),  # the anchor is removed with the inherited setting
    ],
)
def test_single_scenario_suite_resolves_aliases(write_suite, anchors, keeps_comment):
    scenarios = """matchers: {polite: {says: *phrase}}  # suite comment
scenarios:
  # about a
  - {id: a, turns: [], expect: polite}
  - &base
    id: b
    turns: [{say: "12", speed: 1.5}]
  - {<<: *base, id: c}
"""
    source = load_suite(write_suite(HEAD + anchors + scenarios))
    for call in make_plan(source).calls:
        text = render_single_scenario_suite(call.scenario, source, {"model": "large"})
        plan = make_plan(load_suite(write_suite(text, "single.yaml")))
        assert [single.scenario_hash for single in plan.calls] == [call.scenario_hash]
        assert plan.source.suite.agent.model == "large"
        assert ("# suite comment" in text) == keeps_comment
        assert call.scenario.id == "a" or "# about a" not in text


def test_json_schema_accepts_shorthands():
    jsonschema.validate(YAML(typ="safe").load(SUITE), build_suite_schema())


def test_bare_tool_name_hash_is_stable(write_suite):
    scenarios = (
        "scenarios: [{id: a, context: {x: 1}, turns: [], expect: [calls_tool: pay, never_calls_tool: add]}]"
    )
    assert make_plan(load_suite(write_suite(HEAD + scenarios))).calls[0].scenario_hash == "d1a8c4972d1eafa8"


def test_text_noise_preserves_order_and_argument_words(loaded_suite):
    _, (scenario, _) = loaded_suite
    protected = [
        phrase for _, expect in scenario.list_expectations() for phrase in expect.list_protected_phrases()
    ]
    words = {"large", "green", "tea", "lemon", "side", "voucher"}

    def find_preserved_words(phrases):
        text = "please bring large green tea lemon on the side by voucher"
        results = (
            distort_text(text, Noise(text=1), "en", phrases, lambda name, n=n: create_rng(n, name))
            for n in range(40)
        )
        return words.intersection(*(result.text.split() for result in results))

    assert (find_preserved_words(protected), find_preserved_words([])) == (words, set())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("expect: [polit]", "no matcher named 'polit'. Did you mean 'polite'?"),
        ("context: non", "no context named 'non'. Did you mean 'noon'?"),
        ("expect: {order: [{item: a, quantiy: 2}]}", "Did you mean 'quantity'?"),
        ("expect: {order: [{item: a, quantity: 0}]}", "quantity: should be greater than 0"),
        ("expect: {order: [{item: a, modifiers: {name: b, modifiers: {nme: c}}}]}", "Did you mean 'name'?"),
        ("expect: {order: [{item: a, modifiers: {name: b, action: exra}}]}", "Did you mean 'extra'?"),
        ("expect: {order: [{item: a, modifiers: 'no b, no c'}]}", "one name or several?"),
        ("expect: {order: [{item: a, count: 2}]}", "'count' is not compared as a field"),
        ("expect: {order: none}", "For none, write []"),
        ("expect: {order: }", "order: this is blank"),
        ("expect: {order: {items: a, state: crt}}", "no state named 'crt'. Did you mean 'cart'?"),
        ("expect: {order: {items: a, state: cart, tool: pay}}", "a cart comes from one"),
        ("expect: {order: {items: a, url: 'http://{{ call_id }}/a'}}", "cannot choose the host"),
        ("expect: {order: {items: a, url: 'file:///a'}}", "not an HTTP URL"),
        ("expect: {order: {items: a, url: 'http://127.0.0.1/{{ callid }}'}}", "Did you mean 'call_id'?"),
        ("expect: {calls_tool: [add, pay]}", "does the order matter?"),
        ("expect: {calls_tool: {sequence: [add, pai]}}", "no stub named 'pai'"),
        ("expect: {calls_tool: {sequence: [add], times: 2}}", "`sequence` stands alone"),
        ("expect: {calls_tool: {name: add, argumnts: {a: 1}}}", "Did you mean 'arguments'?"),
        ("expect: {state: {cart: {$contain: [a]}}}", "Did you mean '$contains'?"),
        ("expect: {state: {cart: {$matches: '(?=a)'}}}", "no lookahead"),
        ("expect: {python: 'nowhere.py:check'}", "could not load nowhere.py"),
    ],
)
def test_nested_validation_error_names_line_and_cause(write_suite, setting, message):
    head = f"{HEAD}matchers: {{polite: {{says: thanks}}}}\ncontexts: {{noon: {{}}}}\nforbidden: [x]\n"
    with pytest.raises(BadInput) as raised:
        make_plan(load_suite(write_suite(f"{head}scenarios:\n  - {{id: a, turns: [], {setting}}}")))
    [line] = str(raised.value).splitlines()
    assert "suite.yaml:7: " in line
    assert message in line


def test_error_inside_union_is_reported_once(write_suite):
    class Inner(Section):
        colour: str = ""

    class Outer(BaseModel):
        parts: dict[str, list[str | Inner]]

    document = read_document(write_suite("parts:\n  own:\n    - fine\n    - color: red"))
    with pytest.raises(ValidationError) as raised:
        Outer.model_validate(document.data)
    [problem] = format_validation_errors(raised.value.errors(), Outer, document)
    assert document.format_error(*problem).endswith(
        ":4: there is no setting named 'color' here. Did you mean 'colour'?"
    )
