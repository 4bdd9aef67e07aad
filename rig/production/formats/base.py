"""Shared by the import formats: the registry's entry types, lenient schemas and timestamp parsing."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel, to_pascal

from rig.errors import BadInput
from rig.production.transcript import Speaker, Transcript


@dataclass(frozen=True)
class JsonFormat:
    """A format for one call as parsed JSON, from a file or a webhook."""

    matches: Callable[[Any], bool]
    parse: Callable[[Any], Transcript]
    """May raise BadInput or pydantic's ValidationError. Neither may quote a value from the export."""
    title: str | None = None
    """The name to list in the error for an unknown format."""


@dataclass(frozen=True)
class TextFormat:
    """A format for a whole file that is not JSON."""

    suffixes: tuple[str, ...]
    """In lower case, with the dot. A directory import includes the files that have one of these."""
    parse: Callable[[str], Iterable[Transcript | BadInput]]
    """Return each call or its error. Raise BadInput if the whole file is invalid."""
    matches: Callable[[str], bool] = lambda text: False
    """Detects the format by content, in a file with any other suffix."""


CLOCK_PATTERN = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,6})?"
_SECONDS = r"\d{1,6}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?"


def parse_offset_ms(text: str) -> float | None:
    """Parse `1:02.5`, `0:01:02` or a number of seconds. Return None for any other text."""
    if not (match := re.fullmatch(rf"({CLOCK_PATTERN}|{_SECONDS}) ?s?", text.strip())):
        return None
    parts = match[1].replace(",", ".").split(":")
    return 1000 * sum(float(part) * 60.0**power for power, part in enumerate(reversed(parts)))


def format_validation_error(error: ValidationError, skip: int = 0) -> str:
    """Describe the first error, without its value, which may be a card number.

    `skip` is the number of leading key path components to omit.
    """
    first_error = error.errors()[0]
    parts = [part for part in first_error["loc"][skip:] if "[" not in str(part)]  # omit union member names
    key_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in parts).lstrip(".")
    if first_error["type"] == "value_error":
        message = first_error["msg"].removeprefix("Value error, ")
    elif first_error["type"].startswith("date"):
        message = "this is not a date and time. Write it as 2027-01-31T09:30:00Z"
    elif first_error["type"] in ("float_parsing", "int_parsing"):
        message = "this is not a plain number. Write it as 1500, with no unit or separator"
    elif first_error["type"] == "model_type":
        message = "this should be an object. Correct it, or export the call again"
    else:
        message = f"{first_error['msg'].replace('Input', 'this')}. Correct it, or export the call again"
    return f"{key_path}: {message}." if key_path else f"{message}."


ROLES: dict[str, Speaker] = {
    **dict.fromkeys(("caller", "user", "customer", "client", "human"), "caller"),
    **dict.fromkeys(("agent", "assistant", "bot", "ai"), "agent"),
}


class VendorModel(BaseModel):
    """A lenient schema: unknown keys are ignored, and null is treated as absent."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: item for key, item in data.items() if item is not None}
        return data


class CamelCaseModel(VendorModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class PascalCaseModel(VendorModel):
    model_config = ConfigDict(alias_generator=to_pascal)


def _normalize_timestamp(timestamp: datetime) -> datetime | None:
    """Return None for an implausible year: vendors write an unset timestamp as 0."""
    if not 1971 < timestamp.year < 9000:
        return None
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


Timestamp = Annotated[datetime, AfterValidator(_normalize_timestamp)] | None
"""ISO 8601, or seconds or milliseconds since 1970."""


def compute_elapsed_ms(start: datetime | None, end: datetime | None) -> float | None:
    return (end - start).total_seconds() * 1000 if start and end else None


def to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def map_end_reason(reason: str | None, endings: Mapping[str, str]) -> str:
    """Return the value of the first key in `endings` that is a substring of `reason`."""
    return next((ending for part, ending in endings.items() if part in (reason or "").lower()), "unknown")


def has_keys(data: Any, *keys: str) -> bool:
    return isinstance(data, dict) and all(key in data for key in keys)


def extract_text(content: Any) -> str:
    """Join the text of a message's `content`, which is a string or a list of text and non-text parts."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") or part.get("transcript") if isinstance(part, dict) else part for part in parts)
    return " ".join(text for text in texts if isinstance(text, str))
