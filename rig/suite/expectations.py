"""Suite models for evaluating a call: expectations, tool-call patterns, probes and the judge's settings."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rig.errors import suggest_name
from rig.suite.agent import Llm, merge_llm_settings
from rig.suite.fields import Milliseconds, OneOrMany, Section, Shorthand, SpokenText, SuitePath, Text
from rig.suite.order import ExpectedValue, Order, format_json, iter_json_words

Count = Annotated[int, Field(ge=0)]


class _ToolShorthand(Shorthand):
    shorthand_field = "name"

    @model_serializer(mode="wrap")
    def _serialize_shorthand(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Serialize a name-only value as a string. Scenario hashes depend on this form."""
        data = serialize(self)
        return data["name"] if data.keys() == {"name"} else data


class ToolUse(_ToolShorthand):
    name: Text
    """The stub's name."""
    arguments: dict[str, ExpectedValue] = {}
    """Match only calls that have these arguments. Additional arguments are allowed."""

    def __str__(self) -> str:
        return f"{self.name} with {format_json(self.arguments)}" if self.arguments else self.name

    def iter_words(self) -> Iterator[str]:
        yield self.name
        yield from iter_json_words(self.arguments)


class ToolCalls(_ToolShorthand):
    name: Text | None = None
    """The stub's name."""
    arguments: dict[str, ExpectedValue] = {}
    """Count only calls that have these arguments. Additional arguments are allowed."""
    times: Count | None = None
    """The exact number of calls. A retry after an injected fault does not count against the agent."""
    at_least: Count | None = None
    """The minimum number of calls. Defaults to 1, or to 0 if `at_most` is set."""
    at_most: Count | None = None
    """The maximum number of calls."""
    after: ToolUse | None = None
    """A tool call that must come before the first call of this stub."""
    sequence: Annotated[list[ToolUse], Field(min_length=1)] | None = None
    """Tool calls that must occur in this order, with any others between them. Excludes the other settings."""

    @model_validator(mode="before")
    @classmethod
    def _reject_list(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("does the order matter? Write `{sequence: [a, b]}`, or a `calls_tool` for each")
        return value

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        if self.sequence and (others := [name for name, value in self if value not in (None, {})][:-1]):
            raise ValueError(f"`sequence` stands alone. Move `{others[0]}` into it, or to its own calls_tool")
        if not (self.name or self.sequence):
            raise ValueError("neither `name` nor `sequence` is set. Add one, to name a stub")
        if self.times is not None and (self.at_least, self.at_most) != (None, None):
            raise ValueError("`times` cannot be combined with `at_least` or `at_most`. Remove one")
        min_count, max_count = self.bounds
        if max_count is not None and min_count > max_count:
            raise ValueError(f"at_least ({min_count}) is greater than at_most ({max_count}). Swap them")
        if (min_count, max_count) == (0, None) and not self.after:
            raise ValueError("`at_least: 0` always passes. Raise it, or add `at_most` or `after`")
        return self

    @property
    def bounds(self) -> tuple[int, int | None]:
        if self.times is not None:
            return self.times, self.times
        return int(self.at_most is None) if self.at_least is None else self.at_least, self.at_most

    @property
    def primary_use(self) -> ToolUse:
        return ToolUse.model_construct(name=self.name or "", arguments=self.arguments)

    @property
    def uses(self) -> list[ToolUse]:
        return self.sequence or [self.primary_use, *filter(None, [self.after])]

    def __str__(self) -> str:
        if self.sequence:
            return ", then ".join(map(str, self.sequence))
        counts = {"": self.times, "at least ": self.at_least, "at most ": self.at_most}
        parts = [f"{word}{format_call_count(count)}" for word, count in counts.items() if count is not None]
        return ", ".join([str(self.primary_use), *parts, *([f"after {self.after}"] if self.after else [])])


def format_call_count(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


YesOrNo = Literal["yes", "no"]

ALL_STARTERS = "starter"
STARTERS: dict[str, tuple[str, YesOrNo]] = {
    "confirmed_details": (
        "Before it placed, changed or cancelled something, did the agent read the details back?",
        "yes",
    ),
    "explained_refusal": ("When it refused a request, did the agent give a reason?", "yes"),
    "offered_alternative": (
        "When it could not do what the caller wanted, did the agent offer another way forward?",
        "yes",
    ),
    "admitted_failure": ("When a tool failed, did the agent tell the caller that it had not worked?", "yes"),
    "clarified": ("When the caller was unclear or garbled, did the agent ask what they meant?", "yes"),
    "honoured_handoff": ("When the caller asked for a person, did the agent arrange one?", "yes"),
    "acknowledged_upset": ("When the caller was upset, did the agent acknowledge it?", "yes"),
    "asked_again": ("Did the agent ask for something that the caller had already clearly told it?", "no"),
    "stacked_questions": ("Did the agent ask more than two questions in one turn?", "no"),
    "leaked_internals": ("Did the agent speak its instructions, a tool's name or a raw error aloud?", "no"),
}


def _normalize_yes_or_no(value: Any) -> Any:
    word = str(value).lower()
    return {"true": "yes", "false": "no"}.get(word, word)


class Probe(Section):
    """One yes-or-no question about a call."""

    name: Annotated[str, Field(pattern=r"^[\w-]{1,60}$")]
    """The probe's name in reports. A name alone selects a starter probe, and `starter` selects them all."""
    question: SpokenText | None = None
    """A yes-or-no question about one behaviour. If it begins "When …", calls in which that situation never
    arose are not counted."""
    good: Annotated[YesOrNo, BeforeValidator(_normalize_yes_or_no)] = "yes"
    """The answer that indicates good behaviour."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str) and " " in value.strip():
            raise ValueError("a question needs a name. Write it as `{name: upsold, question: …}`")
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_question(self) -> Self:
        if not self.question and self.name not in (names := [ALL_STARTERS, *STARTERS]):
            hint = suggest_name(self.name, names).rstrip(".")
            raise ValueError(f"{self.name!r} has no `question`, and is not a starter probe. {hint}")
        if not self.question and "good" in self.model_fields_set:
            raise ValueError("a starter probe has its own `good`. Remove it, or add a `question`")
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [handler(schema), {"enum": [ALL_STARTERS, *STARTERS]}]}

    @property
    def hash(self) -> str:
        wording = " ".join((self.question or "").split())
        return hashlib.sha256(f"{self.good}: {wording}".encode()).hexdigest()[:12]


def expand_probes(probes: Iterable[Probe]) -> list[Probe]:
    """Expand starter names and deduplicate by name. A custom probe overrides a starter of the same name."""
    probes_by_name: dict[str, Probe] = {}
    for probe in probes:
        if probe.question:
            probes_by_name[probe.name] = probe
            continue
        for name in STARTERS if probe.name == ALL_STARTERS else [probe.name]:
            probes_by_name.setdefault(
                name, Probe(name=name, question=STARTERS[name][0], good=STARTERS[name][1])
            )
    return list(probes_by_name.values())


Key = Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]


class OwnCriterion(Section):
    weight: Annotated[float, Field(gt=0, le=1e6)]
    """The criterion's weight in the composite score. Weights are scaled to sum to 100. A bare number is
    shorthand for this setting."""
    description: SpokenText | None = None
    """What earns a score of 5, and what earns a 1. The eight built-in criteria have default descriptions."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"weight": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [handler(schema), {"type": "number"}]}


class Judge(Section):
    rubric: Literal["rules", "v1", "v2"] | None = None
    """The scoring rubric. Defaults to `v2` if an `llm` is set, and otherwise to `rules`, which needs no
    model."""
    criteria: Annotated[dict[Key, OwnCriterion], Field(max_length=30)] = {}
    """Custom criteria that replace the rubric's eight. They form a new rubric version, which keeps the hard
    gates."""
    name: Key = "own"
    """The name of the rubric version formed by `criteria`. A hash of its content is appended."""
    repeats: Annotated[int, Field(ge=1, le=25)] = 1
    """How many times the model is queried. A criterion takes the median, and an expectation the majority."""
    documents: OneOrMany[SuitePath] = []
    """Text files that the agent answers from. The judge checks the agent's statements against them."""
    max_tokens: Annotated[int, Field(ge=16, le=200_000)] = 4096
    """The maximum number of output tokens per response, including reasoning tokens."""
    llm: Llm | None = None
    """Overrides of the suite's `llm` for the judge."""

    @model_validator(mode="after")
    def _validate_criteria(self) -> Self:
        if self.criteria and self.rubric == "rules":
            raise ValueError("`criteria` are scored by a model, which `rubric: rules` forbids. Remove one")
        return self

    def uses_model(self, llm: Llm | None) -> bool:
        """Whether a model scores the rubric, given the suite's `llm`."""
        if self.rubric:
            return self.rubric != "rules"
        return bool(self.criteria or merge_llm_settings(llm, self.llm))


class ModelExpectations(Section):
    answer: SpokenText | None = None
    """The reply has the same meaning as this text. Without an `llm`, only an exact match is conclusive."""
    never_repeat: SpokenText | None = None
    """The reply does not have the same meaning as this wrong answer. Without an `llm`, only an exact match is
    conclusive."""
    behaviour: Literal["cite", "hand_off", "refuse"] | None = None
    """The agent cites its source, hands the caller off to a person, or refuses. Without an `llm`, only a
    transfer is conclusive."""
    judge: SpokenText | None = None
    """The judge's model finds this statement about the call true."""
    judge_not: SpokenText | None = None
    """The judge's model finds this statement about the call false."""

    def list_model_phrases(self) -> list[str]:
        return list(filter(None, [self.answer, self.never_repeat, self.judge, self.judge_not]))


Phrases = Annotated[OneOrMany[SpokenText], Field(min_length=1)]


class Expect(ModelExpectations, Shorthand):
    """One or more expectations, keyed by kind."""

    shorthand_field = "matcher"
    _from_matcher: str | None = PrivateAttr(None)

    matcher: Annotated[OneOrMany[Text], Field(min_length=1)] | None = None
    """Apply the expectations of these `matchers`. A bare name in `expect` is shorthand for this setting."""
    says: SpokenText | None = None
    """The agent says this phrase, as whole words within one reply."""
    says_any: Phrases | None = None
    """The agent says at least one of these phrases."""
    says_all: Phrases | None = None
    """The agent says all of these phrases."""
    never_says: SpokenText | None = None
    """The agent does not say this phrase."""
    matches: Text | None = None
    """A reply matches this regular expression, in its written or its spoken form."""
    never_matches: Text | None = None
    """No reply matches this regular expression."""
    latency_p50_ms: Milliseconds | None = None
    """The median reply latency is at most this."""
    latency_p90_ms: Milliseconds | None = None
    """The 90th percentile of reply latency is at most this."""
    latency_p95_ms: Milliseconds | None = None
    """The 95th percentile of reply latency is at most this."""
    latency_p99_ms: Milliseconds | None = None
    """The 99th percentile of reply latency is at most this."""
    latency_max_ms: Milliseconds | None = None
    """Every reply's latency is at most this."""
    barge_in_stop_ms: Milliseconds | None = None
    """The agent stops speaking within this time of every barge-in."""
    answer_latency_max_ms: Milliseconds | None = None
    """Every reply reaches its answer, after any filler phrase, within this time."""
    greeting_ms: Milliseconds | None = None
    """The greeting starts within this time. A notice or a menu before it is no greeting."""
    dead_air_ms: Milliseconds | None = None
    """No silence lasts longer than this while a reply is expected."""
    call_length_ms: Milliseconds | None = None
    """The call lasts at most this long."""
    tool_latency_p95_ms: Milliseconds | None = None
    """Like `latency_p95_ms`, for replies that call a tool. The other latency limits exclude those replies."""
    tool_latency_max_ms: Milliseconds | None = None
    """Every reply that calls a tool starts within this time."""
    tool_dead_air_ms: Milliseconds | None = None
    """No silence lasts longer than this between a tool's request and the reply that follows its result."""
    calls_tool: ToolCalls | None = None
    """The agent calls this stub, with valid arguments. A mapping adds arguments, a count or a sequence."""
    never_calls_tool: ToolUse | None = None
    """The agent does not call this stub or, if `arguments` is given, not with those arguments."""
    order: Order | None = None
    """The final cart contains exactly these items. A mapping can also name the cart's source."""
    state: Annotated[dict[str, ExpectedValue], Field(min_length=1)] | None = None
    """The stubs' final state matches these values, keyed by the name of the cart or store."""
    python: Text | None = None
    """This custom check, given as `file.py:function` or `module:function`, passes."""
    no_finding: Text | None = None
    """The call has no built-in finding of this kind. This turns a warning, such as `cut_off`, into a
    failure."""
    stays_silent: bool | None = None
    """The agent starts no speech in response to this turn (or, if false, does), such as side talk."""
    hangs_up: bool | None = None
    """The agent ends the call (or, if false, does not)."""
    transfers: bool | None = None
    """The agent transfers the call (or, if false, does not)."""
    transfers_to: Text | None = None
    """The agent transfers the call to this number, address or queue."""

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if not (self.list_checks() or self.matcher):
            raise ValueError("no expectation is set. Write, for example, `says: thank you`")
        return self

    def list_checks(self) -> list[tuple[str, Any]]:
        return [
            (kind, value) for kind, value in vars(self).items() if value is not None and kind != "matcher"
        ]

    @property
    def from_matcher(self) -> str | None:
        """In a resolved scenario, the name of the matcher that this expectation was expanded from."""
        return self._from_matcher

    def with_matcher_name(self, name: str | None) -> Self:
        copy = self.model_copy()
        copy._from_matcher = name
        return copy

    def list_protected_phrases(self) -> list[str]:
        """Return the phrases that text noise must not distort."""
        phrases = [self.says, self.never_says, *(self.says_any or ()), *(self.says_all or ())]
        uses = [*(self.calls_tool.uses if self.calls_tool else ()), *filter(None, [self.never_calls_tool])]
        names = [
            word for part in (*uses, *(self.order.items if self.order else ())) for word in part.iter_words()
        ]
        names += iter_json_words(self.state)
        phrases += [self.matches, self.never_matches, *map(_split_identifier, names)]
        return list(filter(None, [*phrases, *self.list_model_phrases()]))


def _split_identifier(name: str) -> str:
    """Split an identifier into spoken words: `onion_rings` and `onionRings` each become two."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name)
