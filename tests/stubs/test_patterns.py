import pytest

from rig.stubs.messages import StubError
from rig.stubs.schema import ArgumentSchema, validate_schema

EXPONENTIAL_PATTERN, WORST_CASE_INPUT = "^(a|a)+$", "a" * 60 + "!"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"patternProperties": {EXPONENTIAL_PATTERN: {"type": "integer"}}},
            {WORST_CASE_INPUT: "x", "a": 1},
            {WORST_CASE_INPUT: "x", "a": "x"},
        ),
        (
            {"patternProperties": {EXPONENTIAL_PATTERN: {}}, "additionalProperties": False},
            {"aa": 1},
            {WORST_CASE_INPUT: 1},
        ),
        ({"propertyNames": {"pattern": EXPONENTIAL_PATTERN}}, {"aa": 1}, {WORST_CASE_INPUT: 1}),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "properties": {"inner": {"$ref": "#"}, "code": {"pattern": EXPONENTIAL_PATTERN}},
            },
            {"inner": {"code": "aa"}},
            {"inner": {"code": WORST_CASE_INPUT}},
        ),
        ({"properties": {"code": {"pattern": r"^(?!0)\d+$"}}}, {"code": "12"}, {"code": "012"}),
    ],
)
def test_pattern_keywords_do_not_backtrack(schema, good, bad):
    assert ArgumentSchema(schema).validate_arguments(good) is None
    assert ArgumentSchema(schema).validate_arguments(bad)


def test_backtracking_lookahead_times_out():
    with pytest.raises(StubError, match="took over"):
        ArgumentSchema({"properties": {"code": {"pattern": "^(?=a)(a|a)+$"}}}).validate_arguments(
            {"code": WORST_CASE_INPUT}
        )


def test_unbounded_patterns_are_rejected():
    assert list(
        validate_schema(
            {"allOf": [{"patternProperties": {EXPONENTIAL_PATTERN: {}}}], "unevaluatedProperties": False}
        )
    )
