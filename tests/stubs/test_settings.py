import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from rig.stubs.tools import validate_tool
from rig.suite.parser import read_document
from rig.suite.stubs import Stubs, Tool

FIXED = {"response": {}}


def test_yaml_scalars_are_coerced_to_json_types(write_suite):
    text = "port: 8700\ntools: {t: {response: {id: A17, n: 2, pin: 0123}, latency_ms: [300, 2500]}}"
    stubs = Stubs.model_validate(read_document(write_suite(text)).data)
    assert stubs.tools["t"].response == {"id": "A17", "n": 2, "pin": "0123"}
    assert (stubs.port, stubs.tools["t"].latency_ms) == (8700, (300, 2500))


def test_documented_examples_are_valid(write_suite, monkeypatch):
    monkeypatch.setenv("STUBS_TOKEN", "0123456789abcdef")
    page = (Path(__file__).parents[2] / "docs/stubs.md").read_text()
    examples = re.findall(r"```yaml\n(stubs:.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        stubs = Stubs.model_validate(read_document(write_suite(example)).data["stubs"])
        assert not [error_message for tool in stubs.tools.values() for error_message in validate_tool(tool)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "192.0.2.1"}, "Add `token"),
        ({"public_url": "https://stubs.example"}, "Add `token"),
        ({"token": "short"}, "16 to 512"),
        ({"host": "0.0.0.0", "token": "x" * 16}, "Add public_url"),
        ({"tools": {"a b": FIXED}}, "not a valid tool name"),
        ({"tools": {"t": {}}}, "has no answer"),
        ({"tools": {"t": FIXED | {"python": "f.py:f"}}}, "response and python"),
        ({"tools": {"t": FIXED | {"latency_ms": ["9", "1"]}}}, "lower end first"),
        ({"tools": {"t": FIXED | {"latency_ms": "2s"}}}, "not a latency"),
        ({"tools": {"t": {"rules": [{"when": {"a": 1}}]}}}, "no default"),
        ({"tools": {"t": {"rules": [{}, {"when": {"a": 1}}]}}}, "Put it last"),
        ({"tools": {"t": {"forward": "ftp://example"}}}, "not an HTTP URL"),
        ({"tools": {"t": {"cart": "add"}, "u": {"store": "get", "state": "cart"}}}, "another name"),
        ({"tools": {n: FIXED | {"route": f"GET /o/{{{n}}}"} for n in "tu"}}, "same route"),
    ],
)
def test_invalid_settings_error_includes_fix(settings, message):
    with pytest.raises(ValidationError, match=message):
        Stubs.model_validate(settings)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("parameters", {"required": "items"}, "not a valid JSON Schema"),
        ("parameters", {"type": "array"}, "always an object"),
        ("parameters", {"properties": {"a": {"$ref": "http://127.0.0.1:1/s"}}}, "none is fetched"),
        ("parameters", {"properties": {"a": {"$ref": "#/$defs/gone"}}}, "not in this schema"),
        ("route", "/orders", "and a path"),
        ("route", "GET /orders/:id", "as {name}"),
        ("response", {"a": ["{{ args.x"]}, "not a valid template"),
        ("response", "{{ size }}", "args.size"),
        ("response", "{{ result }}", "cannot see"),
        ("response", "{{ args.x.upper() }}", "use a filter"),
        ("response", "{{ 'x' | center(999999999) }}", "No filter named"),
        ("response", "{% for a in args %}{{ a }}{% endfor %}", "statements"),
        ("rules", [{"when": "{{ args.a }} > 2"}], "always true"),
    ],
)
def test_tool_validation_identifies_invalid_setting(setting, value, message):
    [(reported_setting, error_message)] = validate_tool(Tool.model_validate(FIXED | {setting: value}))
    assert reported_setting == setting
    assert message in error_message
