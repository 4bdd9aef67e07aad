"""Base models and field types for suites. Validators receive every YAML scalar as a string."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from rig.text.files import resolve_path

Item = TypeVar("Item")

PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")

_JSON_SCALAR = re.compile(r"(?i)true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


class Unquoted(str):
    """A plain YAML scalar. In a `Data` field it may be converted to a number, a boolean or null."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """Share default instances, which pydantic would otherwise copy for every scenario."""
        return self if memo is not None and not self.model_fields_set else super().__deepcopy__(memo)


class Shorthand(Section):
    """A section that also accepts the bare value of its `shorthand_field`."""

    shorthand_field: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | BaseModel) else {cls.shorthand_field: value}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        definition = handler.resolve_ref_schema(schema)
        if "properties" in definition:
            object_schema = dict(definition)
            definition.clear()
            definition["anyOf"] = [object_schema, object_schema["properties"][cls.shorthand_field]]
        return schema


def _validate_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("this is blank. Give it a value, or remove it")
    return text.strip()


def _validate_has_words(text: str) -> str:
    if not any(character.isalnum() for character in text):
        raise ValueError(f"{text!r} has no words in it. Write what would be spoken")
    return text


def _parse_dtmf_digits(text: str) -> str:
    digits = re.sub(r"[\s,-]", "", text).upper()
    if not re.fullmatch(r"[0-9*#A-D]{1,200}", digits):
        raise ValueError(f"{text!r} is not a DTMF sequence. Use 0 to 9, *, # and A to D, in quotes")
    return digits


def _parse_phone_number(text: str) -> str:
    number = re.sub(r"[\s().-]", "", text)
    if re.fullmatch(r"\+\d{3,15}|anonymous|(sip|client):\S+", number):
        return number
    raise ValueError(f"{text!r} is not in E.164 form. Start with + and the country code, as in +12025550142")


def resolve_suite_path(path: Path, info: ValidationInfo) -> Path:
    return resolve_path((info.context or {}).get("folder", "."), path)


def _resolve_name_or_path(text: str, info: ValidationInfo) -> str:
    path = resolve_suite_path(Path(text), info)
    return str(path) if text.endswith(".onnx") or text.startswith(".") or path.is_dir() else text


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def coerce_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: coerce_scalars(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(coerce_scalars, value))
    if isinstance(value, Unquoted) and _JSON_SCALAR.fullmatch(value):
        return json.loads(value.lower())
    return str(value) if isinstance(value, str) else value


# An editor's YAML parser reads `say: 12` as a number, while the rig reads it as a string.
_ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})

Scalar = Annotated[str, _ANY_SCALAR]
Text = Annotated[Scalar, AfterValidator(_validate_not_blank)]
SpokenText = Annotated[Text, Field(max_length=5000), AfterValidator(_validate_has_words)]
DtmfDigits = Annotated[Scalar, AfterValidator(_parse_dtmf_digits)]
PhoneNumber = Annotated[Scalar, AfterValidator(_parse_phone_number)]
SuitePath = Annotated[Path, AfterValidator(resolve_suite_path)]
NameOrPath = Annotated[Text, AfterValidator(_resolve_name_or_path)]
Data = Annotated[JsonValue, BeforeValidator(coerce_scalars)]
"""Scalars follow JSON's rules: `12` is a number, and `0123` and `No` stay strings."""
Milliseconds = Annotated[int, Field(ge=0, le=3_600_000)]
OneOrMany = Annotated[list[Item], BeforeValidator(_to_list)]
"""A list. A single item is accepted as a list of one."""
