"""The registry of import formats.

To add a format, write a module in this package that defines `FORMATS`, a tuple of `JsonFormat` and
`TextFormat` entries, and add the module's name to `_FORMAT_MODULES`.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from pydantic import ValidationError

from rig.errors import BadInput
from rig.production.formats.base import JsonFormat, TextFormat, format_validation_error, has_keys
from rig.production.transcript import NotACallError, Transcript

# The first format that matches is used, so add new modules above "native". Its plain text format matches any
# text, and the turns of most formats also look like OpenAI messages.
_FORMAT_MODULES = (
    "vapi",
    "retell",
    "elevenlabs",
    "livekit",
    "contact_lens",
    "google",
    "twilio",
    "native",
    "openai",
)
_FORMATS = [entry for name in _FORMAT_MODULES for entry in import_module(f"{__name__}.{name}").FORMATS]
_JSON_FORMATS = [entry for entry in _FORMATS if isinstance(entry, JsonFormat)]
_TEXT_FORMATS = [entry for entry in _FORMATS if isinstance(entry, TextFormat)]
TEXT_SUFFIXES = {suffix for entry in _TEXT_FORMATS for suffix in entry.suffixes}

_LIST_KEYS = ("calls", "conversations", "sessionRecords", "results", "items", "data")
"""The keys under which a vendor's API or a rig result lists calls."""
_TITLES = [entry.title for entry in _JSON_FORMATS if entry.title]
_UNKNOWN_FORMAT_MESSAGE = (
    f"this is in no format that is known: {', '.join(_TITLES[:-1])} or {_TITLES[-1]}. "
    'Write it as {"turns": [{"speaker": "caller", "text": "…"}]}.'
)


def parse_text(text: str, suffix: str) -> Iterator[Transcript | BadInput]:
    """Parse a file that is not JSON. Raise BadInput if the whole file is invalid."""
    text_format = next(entry for entry in _TEXT_FORMATS if suffix in entry.suffixes or entry.matches(text))
    return iter(text_format.parse(text))


def parse_json_export(data: Any) -> Iterator[Transcript | BadInput]:
    """Parse JSON with one call or a list of calls. For an invalid call, yield its error and go on."""
    if not _find_json_format(data) and (items := _get_call_list(data)) is not None:
        if not items:
            yield NotACallError("this lists no calls.")
        for number, item in enumerate(items, 1):
            result = _parse_call(item)
            yield type(result)(f"call {number}: {result}") if isinstance(result, BadInput) else result
    else:
        yield _parse_call(data)


def _get_call_list(data: Any) -> list[Any] | None:
    items = next((data[key] for key in _LIST_KEYS if has_keys(data, key)), data)
    return items if isinstance(items, list) and (not items or any(map(_find_json_format, items))) else None


def _find_json_format(data: Any) -> JsonFormat | None:
    return next((entry for entry in _JSON_FORMATS if entry.matches(data)), None)


def _parse_call(data: Any) -> Transcript | BadInput:
    try:
        return (
            json_format.parse(data)
            if (json_format := _find_json_format(data))
            else BadInput(_UNKNOWN_FORMAT_MESSAGE)
        )
    except ValidationError as error:
        return BadInput(format_validation_error(error))
    except BadInput as error:
        return error
