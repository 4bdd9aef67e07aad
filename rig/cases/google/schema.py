"""Models of Google's evaluation resources, and conversion between its matchers and expectations."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from rig.cases.files import Data
from rig.suite.fields import OneOrMany, Text, Unquoted
from rig.suite.order import Modifier, Order
from rig.text.orders import get_action, split_actions, split_count

DATASETS, CASES, MATCHERS, CONTEXTS = KINDS = (
    "evaluationDatasets",
    "evaluationCases",
    "evaluationMatchers",
    "evaluationContexts",
)
PRESERVED_KEY = "x-google"
"""The suite key that preserves, for the next export, the fields that have no suite equivalent."""
CONTEXT_FIELDS = {
    "store": "store",
    "menu": "menu",
    "daypart": "daypartId",
    "start_time": "testSessionStartTime",
}


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", alias_generator=to_camel, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if not (isinstance(value, Unquoted) and value in ("", "null", "~"))
        }


class Resource(Message):
    name: str = ""
    display_name: str = ""
    description: str = ""

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        if not (self.name.strip("/ ") or self.display_name.strip()):
            raise ValueError("this has no name and no displayName. Give it one")
        return self


class Action(Message):
    name: str = ""


class ModifierMessage(Message):
    modifier_id: Text
    quantity: float | None = None
    modifier_action: Action = Action()
    modifier_groups: list[Group] = []


class Group(Message):
    modifier_group_id: str = ""
    modifiers: list[ModifierMessage] = []


class Item(Message):
    item_id: Text
    quantity: float | None = None
    modifier_groups: list[Group] = []


class OrderMessage(Message):
    items: list[Item] = []


class OrderMatcher(Message):
    expected_order: OrderMessage | None = None


class StringMatcher(Message):
    contains: Text | None = None
    regex: str | None = None
    invert: bool = False

    @model_validator(mode="after")
    def _validate_pattern(self) -> Self:
        if bool(self.contains) == bool(self.regex):
            raise ValueError("this takes either contains or regex. Give it one")
        return self


class JudgementMatcher(Message):
    criteria: Text
    invert: bool = False


class Matcher(Resource):
    order_result_matcher: OrderMatcher | None = None
    agent_utterance_string_matcher: StringMatcher | None = None
    llm_judgement_matcher: JudgementMatcher | None = None


class Context(Resource):
    store: str = ""
    menu: str = ""
    daypart_id: str = ""
    test_session_start_time: str = ""


class TextTurn(Message):
    user_text_input: Text
    example_agent_response: str | None = None


class StaticCase(Message):
    text_turns: list[TextTurn] = []


class DynamicCase(Message):
    ordering_instruction: Text


def _expand_reference(data: Any) -> Any:
    """A reference is parsed as a resource that has only a name."""
    return {"name": data} if isinstance(data, str) else data


ContextOrName = Annotated[
    Context | None, BeforeValidator(lambda raw_value: _expand_reference(raw_value or None))
]


class Case(Resource):
    evaluation_context: ContextOrName = None
    evaluation_matchers: OneOrMany[Annotated[Matcher, BeforeValidator(_expand_reference)]] = []
    static_text_turn_case: StaticCase | None = None
    dynamic_text_turn_case: DynamicCase | None = None

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if not is_reference(self) and bool(self.static_text_turn_case) == bool(self.dynamic_text_turn_case):
            raise ValueError("a case takes either staticTextTurnCase or dynamicTextTurnCase. Give it one")
        return self


class Dataset(Resource):
    evaluation_context: ContextOrName = None
    evaluation_cases: list[Annotated[Case, BeforeValidator(_expand_reference)]] = []


def is_reference(resource: Resource) -> bool:
    return resource.model_fields_set == {"name"}


MaskFunction = Callable[[str], str]
"""Converts a loaded suite's text to the form that may be exported, with no secret in it."""

_STRING_MATCHERS = {
    "says": ("contains", False),
    "never_says": ("contains", True),
    "matches": ("regex", False),
    "never_matches": ("regex", True),
}
SUPPORTED_EXPECTATIONS = {*_STRING_MATCHERS, "says_all", "says_any", "judge", "judge_not", "order"}
"""The kinds of expectation that Google's matchers can represent."""
_KIND_BY_FORM = {form: kind for kind, form in _STRING_MATCHERS.items()}


def convert_matcher(matcher: Matcher) -> Data:
    """Return an empty mapping for a matcher of an unsupported kind."""
    expect: Data = {}
    if string := matcher.agent_utterance_string_matcher:
        if string.contains and any(map(str.isalnum, string.contains)):
            expect[_KIND_BY_FORM["contains", string.invert]] = string.contains
        else:
            expect[_KIND_BY_FORM["regex", string.invert]] = string.regex or re.escape(string.contains or "")
    if judgement := matcher.llm_judgement_matcher:
        expect["judge_not" if judgement.invert else "judge"] = judgement.criteria
    if matcher.order_result_matcher and (order := matcher.order_result_matcher.expected_order):
        expect["order"] = [_convert_line("item", item.item_id, item, {}) for item in order.items]
    return expect


def _convert_line(key: str, name: str, line: Item | ModifierMessage, extra_fields: Data) -> Data:
    modifiers = [
        _convert_line(
            "name",
            modifier.modifier_id,
            modifier,
            {"action": modifier.modifier_action.name.lower(), "group": group.modifier_group_id},
        )
        for group in line.modifier_groups
        for modifier in group.modifiers
    ]
    data = {key: name, "quantity": _normalize_quantity(line.quantity), **extra_fields, "modifiers": modifiers}
    return _drop_empty(data)


def convert_expectation(kind: str, value: Any, mask: MaskFunction) -> list[Data]:
    """Return an empty list if Google has no equivalent of `kind`."""
    match kind:
        case _ if kind in _STRING_MATCHERS:
            form, invert = _STRING_MATCHERS[kind]
            return [{"agentUtteranceStringMatcher": _drop_empty({form: mask(value), "invert": invert})}]
        case "says_all":
            return [matcher for phrase in value for matcher in convert_expectation("says", phrase, mask)]
        case "says_any":
            phrases = (re.escape(mask(phrase)).replace("\\ ", " ") for phrase in value)
            return convert_expectation("matches", f"(?i){'|'.join(phrases)}", str)
        case "judge" | "judge_not":
            return [
                {"llmJudgementMatcher": _drop_empty({"criteria": mask(value), "invert": kind != "judge"})}
            ]
        case "order":
            return [{"orderResultMatcher": {"expectedOrder": {"items": list(_export_items(value, mask))}}}]
    return []


def iter_unsupported_order_fields(order: Order) -> Iterator[str]:
    yield from (f"order.{name}" for name in sorted(order.model_fields_set - {"items"}))
    yield from (f"an ordered item's {name}" for item in order.items for name in item.fields)


def _export_items(order: Order, mask: MaskFunction) -> Iterator[Data]:
    for item in order.items:
        name = mask(item.item)
        count, name = (item.quantity is None and split_count(name)) or (item.quantity, name)
        groups = _export_modifier_groups(item.modifiers, mask)
        yield _drop_empty({"itemId": name, "quantity": _normalize_quantity(count), "modifierGroups": groups})


def _export_modifier_groups(modifiers: Sequence[Modifier], mask: MaskFunction) -> list[Data]:
    groups: dict[str, list[Data]] = {}
    for modifier in modifiers:
        name, action = (
            mask(modifier.name),
            modifier.action and (get_action(modifier.action) or modifier.action),
        )
        actions, base_name = split_actions(name)
        if not action and len(actions) == 1 and " " in name:  # a name with no space is an id, such as no-bun
            name, action = base_name, min(actions)
        data = {
            "modifierId": name,
            "quantity": _normalize_quantity(modifier.quantity),
            "modifierAction": action and {"name": action.upper()},
            "modifierGroups": _export_modifier_groups(modifier.modifiers, mask),
        }
        groups.setdefault(mask(modifier.group or ""), []).append(_drop_empty(data))
    return [_drop_empty({"modifierGroupId": name, "modifiers": members}) for name, members in groups.items()]


def _normalize_quantity(quantity: float | None) -> float | None:
    return int(quantity) if quantity and float(quantity).is_integer() else quantity


def _drop_empty(data: Data) -> Data:
    return {name: value for name, value in data.items() if value}
