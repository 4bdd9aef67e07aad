"""Truncation for messages, and lenient handling of JSON values that a language model wrote."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import orjson


def join_truncated(names: Sequence[str], max_count: int, separator: str = ", ") -> str:
    """Join at most `max_count` names: "a, b and 3 more"."""
    joined, omitted_count = separator.join(names[:max_count]), len(names) - max_count
    return (
        f"{joined}{' ' if separator == ', ' else separator}and {omitted_count:,} more"
        if omitted_count > 0
        else joined
    )


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def to_number(value: Any) -> float | None:
    """Accept a number or a numeric string. A leading zero (`0123`) marks an identifier, not a number."""
    if isinstance(value, str) and _NUMBER.fullmatch(value := value.strip()):
        value = float(value) if "." in value else int(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def is_equivalent(first: Any, second: Any) -> bool:
    """Ignore case, and whether a number is a string, since models vary in both."""
    if isinstance(first, dict) or isinstance(second, dict):
        if not (isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()):
            return False
        return all(is_equivalent(item, second[name]) for name, item in first.items())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_equivalent, first, second, strict=False))
    if type(first) in (int, float) or type(second) in (int, float):
        return to_number(first) == to_number(second) or to_text(first) == to_text(second)
    return to_text(first).strip().casefold() == to_text(second).strip().casefold()


def build_object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return an object schema that requires exactly `properties`, as providers' strict modes demand."""
    constraints = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": dict(properties), **constraints}


def build_enum_schema(values: Iterable[str]) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


def map_scalars(data: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy with `transform` applied to every scalar value. Keys are unchanged."""
    if isinstance(data, dict):
        return {name: map_scalars(item, transform) for name, item in data.items()}
    return [map_scalars(item, transform) for item in data] if isinstance(data, list) else transform(data)


def map_strings(data: Any, transform: Callable[[str], Any]) -> Any:
    return map_scalars(data, lambda value: transform(value) if isinstance(value, str) else value)


def parse_embedded_json(value: Any) -> Any:
    """Parse a list or object that a model sent as a JSON string. Return any other value unchanged."""
    try:
        return orjson.loads(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except orjson.JSONDecodeError:
        return value
