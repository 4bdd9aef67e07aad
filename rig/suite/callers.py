"""Suite models for dynamic callers (personas and rule-based answers) and for context variables."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from rig.suite.agent import Llm
from rig.suite.fields import DtmfDigits, OneOrMany, Scalar, Section, SpokenText, Text, coerce_scalars

PersonaType = Literal["cooperative", "busy", "distrustful", "confused", "aggressive", "talkative"]
Outcome = Literal["success", "refusal", "callback", "transfer"]


class Persona(Section):
    """A caller played by a language model."""

    goal: SpokenText
    """The caller's goal, or any instruction. `persona: TEXT` is shorthand for this setting."""
    type: PersonaType = "cooperative"
    """The caller's temperament, which also sets its speaking rate and how often it barges in."""
    outcome: Outcome = "success"
    """The outcome that the caller aims for."""
    difficulty: Annotated[int, Field(ge=1, le=5)] = 1
    """How demanding the caller is, from 1 (easy, and never barges in) to 5."""
    facts: dict[Text, Scalar] = {}
    """Facts that the caller knows. The judge checks the call against them."""
    gender: Literal["female", "male"] | None = None
    """Selects an English voice if `voice` is not set."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"goal": value} if isinstance(value, str) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        handler.resolve_ref_schema(schema)["type"] = ["object", "string"]
        return schema

    @property
    def fingerprint(self) -> str:
        settings = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()[:16]


class Answer(Section):
    """A rule for how the caller responds when the agent says a phrase."""

    when: OneOrMany[SpokenText] = []
    """The agent's phrase that triggers this answer, or a list of alternatives. An answer without `when` is
    the default."""
    say: SpokenText | None = None
    """Text for the caller to speak."""
    dtmf: DtmfDigits | None = None
    """DTMF digits to send instead of speaking."""
    hang_up: bool = False
    """End the call, after any `say` or `dtmf` and the agent's reply to it."""

    @model_validator(mode="after")
    def _validate_action(self) -> Self:
        if self.say and self.dtmf:
            raise ValueError("this answer has say and dtmf. Keep one")
        if not (self.say or self.dtmf or self.hang_up):
            raise ValueError("this answer does nothing. Give it say, dtmf or `hang_up: true`")
        return self


class Generated(Section):
    """The provenance of a generated persona."""

    prompt: Text
    """The hash of the agent's prompt at generation. The persona is stale if the prompt's hash differs."""
    persona: Text
    """The hash of the persona as generated. A persona whose hash differs has been edited, and is kept."""


class Personas(Section):
    """Settings for playing and generating personas."""

    llm: Llm | None = None
    """Overrides of the suite's `llm` for personas."""


class ContextWithNames(dict[str, str]):
    """The variables written under `context`, with the names of the contexts that they override."""

    names: tuple[str, ...] = ()


def get_context_names(context: dict[str, str]) -> tuple[str, ...]:
    return context.names if isinstance(context, ContextWithNames) else ()


def _serialize_collection(value: Any) -> Any:
    return json.dumps(coerce_scalars(value), ensure_ascii=False) if isinstance(value, dict | list) else value


def _validate_timestamp(text: str) -> str:
    try:
        datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r:.60} is not a time. Use ISO 8601: 2030-03-17T12:00:00-05:00") from None
    return text


def _parse_context(value: Any, validate: ValidatorFunctionWrapHandler) -> dict[str, str]:
    if isinstance(value, ContextWithNames) or not (value and isinstance(value, str | list)):
        return value if isinstance(value, ContextWithNames) else dict(validate(value))
    parts = value if isinstance(value, list) else [value]
    context = ContextWithNames()
    context.names = tuple(str(part) for part in parts if isinstance(part, str))
    for part in parts:
        if not isinstance(part, str):
            context.update(validate(part))
    return context


Variable = Annotated[str, BeforeValidator(_serialize_collection), WithJsonSchema({})]
"""A list or a mapping is serialized as JSON."""

_NAME_OR_MAPPING = [{"type": "string"}, {"type": "object"}]
ContextSelection = Annotated[
    dict[str, Variable],
    WrapValidator(_parse_context),
    WithJsonSchema({"anyOf": [*_NAME_OR_MAPPING, {"type": "array", "items": {"anyOf": _NAME_OR_MAPPING}}]}),
]


class Context(Section):
    """A named set of variables. Keys other than the predefined ones are custom variables."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Variable] = Field(init=False)

    store: Variable | None = None
    """The store that receives the call."""
    menu: Variable | None = None
    """The candidate menu: its name, or the menu itself, which is passed as JSON."""
    daypart: Text | None = None
    """The part of the day, such as `breakfast`."""
    start_time: Annotated[Text, AfterValidator(_validate_timestamp)] | None = None
    """The time at which the agent should assume that the call starts, in ISO 8601."""

    def get_variables(self) -> dict[str, str]:
        return {name: value for name, value in self if value is not None}
