"""Suite models for an expected order and its cart's source, and `$` operators for matching JSON values."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from rig.errors import BadInput, suggest_name
from rig.suite.fields import PLACEHOLDER, Data, Milliseconds, OneOrMany, Shorthand, SpokenText, Text
from rig.suite.stubs import Stubs, validate_http_url
from rig.text.formatting import truncate_text
from rig.text.matching import validate_pattern
from rig.text.orders import ACTIONS, format_modifier, get_action

CALL_PLACEHOLDERS = ("call_id", "rig_call_id", "from_number", "to_number")


def render_cart_url(url: str, values: Mapping[str, str]) -> str:
    """Substitute `values`, percent-encoded so that none can leave its segment or field. Raises ValueError."""

    def encode_value(match: re.Match[str]) -> str:
        value = values.get(match[1], "")
        if not value.strip("."):  # an empty or dot segment would address another resource
            raise ValueError(f"{match[0]} is {value!r} on this call, which is not allowed in a URL")
        return quote(value, safe="")

    return PLACEHOLDER.sub(encode_value, url)


def compute_url_key(url: str) -> str:
    """Return the key that identifies `url` in a record, since the URL itself may contain a secret."""
    return hashlib.sha256(url.encode()).hexdigest()[:8]


def _validate_cart_url(text: str) -> str:
    bare = PLACEHOLDER.sub("_", text)
    validate_http_url(bare)
    if "{" in urlsplit(text).netloc:
        raise ValueError("a placeholder cannot choose the host. Keep it to the path and the query")
    if re.search("[{}#]", bare):
        raise ValueError("this URL has a stray {, } or #. Write a placeholder as {{ call_id }}")
    return text


def _validate_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise ValueError(f"header {name!r:.60} is invalid. Keep its name and value to one line of ASCII")
        if PLACEHOLDER.search(value):
            raise ValueError(f"{name} has a placeholder, which only the URL takes. Move it there")
    return headers


CartUrl = Annotated[Text, AfterValidator(_validate_cart_url)]
Headers = Annotated[dict[str, Text], AfterValidator(_validate_headers)]


_OPERATORS: dict[str, tuple[tuple[type, ...], str]] = {
    "$matches": ((str,), "a regular expression, in single quotes"),
    "$one_of": ((list,), "a list, in brackets"),
    "$contains": ((list,), "a list, in brackets"),
    "$any_order": ((list,), "a list, in brackets"),
    "$at_least": ((int, float), "a number"),
    "$at_most": ((int, float), "a number"),
    "$present": ((bool,), "true or false"),
}
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def has_operators(expected: Any) -> bool:
    return isinstance(expected, dict) and any(name.startswith("$") for name in expected)


def format_json(value: Any, max_length: int | None = None) -> str:
    return _encode_json(value) if max_length is None else truncate_text(_encode_json(value), max_length)


def iter_json_words(expected: Any) -> Iterator[str]:
    """Yield keys as well as values: a store's keys, or a flag such as `gift_wrap`, are spoken too."""
    if isinstance(expected, dict):
        yield from (name for name in expected if not name.startswith("$"))
        expected = list(expected.values())
    if isinstance(expected, list):
        yield from (word for item in expected for word in iter_json_words(item))
    elif not (expected is None or isinstance(expected, bool)):
        yield str(expected)


def _validate_operators(expected: Any) -> Any:
    for name, value in expected.items() if has_operators(expected) else ():
        if name not in _OPERATORS:
            raise ValueError(
                f"{name!r:.60} is not an operator. {suggest_name(name, list(_OPERATORS))}".rstrip(".")
            )
        types, description = _OPERATORS[name]
        if type(value) not in types or value == []:
            raise ValueError(f"{name} takes {description}")
        if name == "$matches":
            try:
                validate_pattern(value)
            except BadInput as error:
                raise ValueError(str(error).rstrip(".")) from None
    if isinstance(expected, dict | list):
        for item in expected.values() if isinstance(expected, dict) else expected:
            _validate_operators(item)
    return expected


ExpectedValue = Annotated[Data, AfterValidator(_validate_operators)]


_SOURCES = ("state", "tool", "url")
_URL_ONLY_FIELDS = ("headers", "wait_ms", "timeout_ms")

Quantity = Annotated[float, Field(gt=0, le=1_000_000)]


def _validate_action(text: str) -> str:
    """Menus may define custom actions, so reject only a likely misspelling of a built-in one."""
    if get_action(text) is None and (matches := get_close_matches(text.lower(), ACTIONS, n=1, cutoff=0.75)):
        raise ValueError(f"{text!r} is not an action. Did you mean {matches[0]!r}?")
    return text


def _reject_ambiguous_list(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        raise ValueError(
            "is this one name or several? Put them in [brackets], and a name with a comma in quotes"
        )
    if isinstance(value, str) and value.lower() in ("none", "nothing", "null", "empty"):
        raise ValueError(f"this would expect something named {value!r}. For none, write []")
    return value


class Modifier(Shorthand):
    shorthand_field = "name"

    name: SpokenText
    """The modifier's name or id. It may include the action: `no onions`, `ranch on the side`."""
    action: Annotated[Text, AfterValidator(_validate_action)] | None = None
    """`add` (the default), `no`, `extra`, `light`, `side`, or a menu-specific action."""
    quantity: Quantity | None = None
    """The quantity per unit of the item. Defaults to 1."""
    group: Text | None = None
    """The modifier group that the modifier must belong to. Any group by default."""
    modifiers: Annotated[OneOrMany["Modifier"], BeforeValidator(_reject_ambiguous_list)] = []  # noqa: UP037
    """Nested modifiers, such as the ice of a combo's drink."""

    def __str__(self) -> str:
        name = format_modifier(self.name, {get_action(self.action) or self.action} if self.action else ())
        return _format_line(f"{self.group}: {name}" if self.group else name, self.quantity, [*self.modifiers])

    def iter_words(self) -> Iterator[str]:
        yield from filter(None, (self.name, self.action, self.group))
        yield from (word for modifier in self.modifiers for word in modifier.iter_words())


class Item(Shorthand):
    shorthand_field = "item"
    model_config = ConfigDict(
        json_schema_extra={"additionalProperties": {"not": {"type": ["array", "object"]}}}
    )

    item: SpokenText
    """The item's name or id. It may include the quantity, as in `2 cheeseburgers`."""
    quantity: Quantity | None = None
    """The number of units. Defaults to 1."""
    modifiers: Annotated[OneOrMany[Modifier], BeforeValidator(_reject_ambiguous_list)] = []
    """The complete list of the item's modifiers."""
    fields: dict[str, Data] = {}
    """Other fields that the cart line must have, such as `size`. They may also be written next to `item`."""

    @model_validator(mode="before")
    @classmethod
    def _collect_extra_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(value.get("fields", {}), dict):
            return value
        value = dict(value)
        for alias, name in (("name", "item"), ("qty", "quantity")):
            if alias in value and name not in value:
                value[name] = value.pop(alias)
        for name in [
            name for name, item in value.items() if item != "" and not isinstance(item, dict | list)
        ]:
            if not get_close_matches(name.lower(), list(cls.model_fields), cutoff=0.75):
                value["fields"] = {**value.get("fields", {}), name: value.pop(name)}
        return value

    def __str__(self) -> str:
        fields = [f"{name} {format_json(value)}" for name, value in self.fields.items()]
        return _format_line(self.item, self.quantity, [*fields, *self.modifiers])

    def iter_words(self) -> Iterator[str]:
        yield self.item
        yield from iter_json_words(self.fields)
        yield from (word for modifier in self.modifiers for word in modifier.iter_words())


class Order(Shorthand):
    shorthand_field = "items"

    items: Annotated[OneOrMany[Item], Field(max_length=200), BeforeValidator(_reject_ambiguous_list)]
    """The complete contents of the cart. `[]` expects an empty cart."""
    state: Text | None = None
    """Read the cart from the stub state of this name. This is the default if the stubs have one cart."""
    tool: Text | None = None
    """Read the cart from this stub's last accepted call. Defaults to the only stub, or to the only stub with
    an `items` parameter."""
    all_calls: bool = False
    """Combine all accepted calls of `tool`, for a tool that takes one item per call."""
    url: CartUrl | None = None
    """Fetch the cart with GET from this URL when the call ends. The path and query may contain placeholders
    such as `{{ call_id }}`."""
    headers: Headers = {}
    """HTTP headers sent to `url`."""
    wait_ms: Annotated[Milliseconds, Field(le=60_000)] = 0
    """The delay between the end of the call and the request to `url`."""
    timeout_ms: Annotated[Milliseconds, Field(ge=1, le=60_000)] = 5000
    """The timeout for the request to `url`."""
    path: Text | None = None
    """The path of the cart's lines in the JSON, such as `order.lines`. By default, common paths are tried."""
    modifiers_in: OneOrMany[Text] = []
    """Additional fields of a cart line that contain modifiers."""
    ignore: OneOrMany[Text] = []
    """Fields of a cart line to ignore."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if len(sources := [name for name in _SOURCES if getattr(self, name)]) > 1:
            raise ValueError(f"this has {' and '.join(sources)}, and a cart comes from one. Remove the other")
        if not self.url and (unused := [name for name in _URL_ONLY_FIELDS if name in self.model_fields_set]):
            raise ValueError(f"`{unused[0]}` requires `url`. Add `url`, or remove `{unused[0]}`")
        if self.all_calls and not self.tool:
            raise ValueError("`all_calls` requires `tool`. Name the stub whose calls are combined")
        return self

    @property
    def has_source(self) -> bool:
        return bool(self.state or self.tool or self.url)

    def with_source(self, stubs: Stubs | None) -> Self:
        """Infer the cart's source from `stubs`, if none is set and there is exactly one candidate."""
        if self.has_source or not stubs:
            return self
        source, names = "state", {tool.state_name for tool in stubs.tools.values() if tool.cart}
        if not names:
            tools_with_items = {
                name for name, tool in stubs.tools.items() if _has_items_parameter(tool.parameters)
            }
            source, names = "tool", {*(tools_with_items or stubs.tools)}
        return self.model_copy(update={source: names.pop()}) if len(names) == 1 else self

    def __str__(self) -> str:
        return "; ".join(map(str, self.items)) or "nothing"


def _has_items_parameter(schema: dict[str, Any]) -> bool:
    name_lists = (schema.get("required"), schema.get("properties"))
    return any(isinstance(names, list | dict) and "items" in names for names in name_lists)


def _format_line(name: str, quantity: float | None, details: list[object]) -> str:
    label = name if quantity in (None, 1) else f"{quantity:g} x {name}"
    return f"{label} ({', '.join(map(str, details))})" if details else label
