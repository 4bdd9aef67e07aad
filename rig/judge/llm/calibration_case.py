"""The schema of a labelled calibration set, and the evaluation of one labelled call as a run would do it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rig.errors import BadInput, suggest_name
from rig.judge.llm.judge import LlmJudge, gather_results
from rig.judge.llm.prompt import JudgeInput
from rig.judge.llm.rubric import (
    build_rubric_findings,
    compute_composite,
    compute_median_score,
    compute_rubric_score,
    get_band,
    select_representative_score,
)
from rig.judge.llm.versions import Rubric
from rig.record import Call, Ending, ToolCall, Turn, get_worst_verdict
from rig.record.call import Caller
from rig.record.judgement import UNANSWERED, CalibrationCase, CriterionScore, JudgeResult, QuotedEvidence
from rig.record.turn import Edit
from rig.suite.expectations import Probe
from rig.suite.fields import Data, Scalar, Section, SuitePath, Text
from rig.suite.parser import Document, read_document

BANDS = ("pass", "warn", "fail")
REPLIES = ("yes", "no", "not_applicable")

_SPELLINGS = {"5": "pass", "4": "pass", "3": "warn", "2": "fail", "1": "fail"}
_SPELLINGS |= {"true": "yes", "false": "no", "n/a": "not_applicable", "not applicable": "not_applicable"}
_MAX_ERRORS = 10


def _parse_label(value: Any) -> str:
    word = str(value).strip().lower()
    if (word := _SPELLINGS.get(word, word)) not in (*BANDS, *REPLIES):
        choices = "pass, warn, fail or 1 to 5 for a score, and yes, no or not_applicable for a question"
        raise ValueError(f"{value!r:.60} is not a label. Write {choices}")
    return word


Label = Annotated[str, BeforeValidator(_parse_label)]


class TranscriptEntry(Section):
    agent: Text | None = None
    caller: Text | None = None
    meant: Text | None = None
    """The caller's text before noise was applied."""
    tool: Text | None = None
    arguments: Data = None
    response: Data = None
    transfer: Text | None = None
    """The transfer target."""

    @model_validator(mode="after")
    def _validate_single_kind(self) -> Self:
        if sum(map(bool, (self.agent, self.caller, self.tool, self.transfer))) != 1:
            raise ValueError(
                "a line has one of agent, caller, tool and transfer, and only one. Begin each with a dash"
            )
        return self


class LabelledCall(Section):
    id: Text | None = None
    call: Text | None = None
    """The id of a stored call, in place of `turns`."""
    turns: list[TranscriptEntry] = []
    goal: Text | None = None
    facts: dict[str, Scalar] = {}
    labels: dict[str, Label] = {}
    """Keyed by `verdict`, a criterion, the lowest of several criteria (`facts+tools`), or a probe."""
    statements: dict[str, Label] = {}
    """Keyed by the text of a `judge` expectation."""
    note: Scalar | None = None
    """For human readers. It is not sent to the judge."""

    @model_validator(mode="after")
    def _validate_complete(self) -> Self:
        if bool(self.call) == bool(self.turns):
            raise ValueError("give this either `turns`, or a stored call's id as `call`")
        if not (self.labels or self.statements):
            raise ValueError("this call has no label. Add, for example, `labels: {goal: pass}`")
        if any(label not in ("yes", "no") for label in self.statements.values()):
            raise ValueError("each label under `statements` must be yes or no")
        return self


class LabelledSet(Section):
    description: Scalar | None = None
    """Shown with the result. State here who labelled the calls."""
    prompt: SuitePath | None = None
    tools: dict[str, Data] = {}
    """The description that the agent has of each tool."""
    calls: Annotated[list[LabelledCall], Field(min_length=1)]

    @property
    def names(self) -> list[str]:
        return [call.id or call.call or f"call {number}" for number, call in enumerate(self.calls, 1)]


def load_labelled_set(path: Path) -> tuple[LabelledSet, Document]:
    try:
        document = read_document(path)
    except BadInput as error:
        raise BadInput(_adapt_suite_error(str(error))) from error
    if document.variables:  # sets are shared between users, and all of their content is sent to the LLM
        name = next(iter(document.variables))
        raise BadInput(f"{path}: a set reads no variables, but has ${{{name}}}. Write it as $${{{name}}}.")
    try:
        labelled_set = LabelledSet.model_validate(document.data, context={"folder": path.absolute().parent})
    except ValidationError as error:
        lines = [
            document.format_error(detail["loc"], _explain_validation_error(detail))
            for detail in error.errors()[:_MAX_ERRORS]
        ]
        raise BadInput("\n".join(lines)) from None
    name, count = Counter(labelled_set.names).most_common(1)[0]
    if count > 1:
        last = max(index for index, call_name in enumerate(labelled_set.names) if call_name == name)
        raise BadInput(
            document.format_error(("calls", last), f"{name!r} is here twice. Remove or rename one.")
        )
    return labelled_set, document


def _adapt_suite_error(message: str) -> str:
    for suite_hint in ("this is not a suite.", "Name a suite's YAML file"):
        if suite_hint in message:
            return message.partition(suite_hint)[0] + "Name a YAML file with a list of labelled `calls:`."
    return message


def _explain_validation_error(error: ErrorDetails) -> str:
    location = error["loc"]
    name = next(part for part in reversed(location) if isinstance(part, str))
    match error["type"]:
        case "extra_forbidden":
            section = (
                TranscriptEntry
                if "turns" in location[:-1]
                else LabelledCall
                if len(location) > 1
                else LabelledSet
            )
            return (
                f"there is no setting named {name!r} here. {suggest_name(name, list(section.model_fields))}"
            )
        case "missing":
            return f"`{name}` is missing. A set is a list of labelled `calls:`; a suite goes with --suite."
        case "value_error":
            return f"{name}: {error['ctx']['error']}."
        case "model_type" | "dict_type":
            return f"{name}: found {error['input']!r:.60} where `name: value` belongs."
    return f"{name}: {error['msg'].removeprefix('Input ')}, but is {error['input']!r:.60}."


VERDICT = "verdict"


@dataclass
class CalibrationEvaluator:
    llm_judge: LlmJudge
    rubric: Rubric
    probes: Mapping[str, Probe]
    deciding_repeats: int
    """The number of repeats that decide the result, as in the suite's `judge.repeats`."""
    quote_counts: Counter[bool] = field(default_factory=Counter)
    """Counts of quotes, by whether they were found in the call."""

    def get_label_error(self, name: str, label: str) -> str | None:
        is_score = name == VERDICT or all(key in self.rubric.weights for key in _split_criteria(name))
        if not (is_score or name in self.probes):
            known = [VERDICT, *self.rubric.weights, *self.probes]
            return (
                f"{name!r} is no criterion of {self.rubric.version}, and no probe. "
                f"{suggest_name(name, known)}"
            )
        if not ((is_score and label in BANDS) or (name in self.probes and label in REPLIES)):
            return f"{name} cannot be {label!r}. Write one of {', '.join(BANDS if is_score else REPLIES)}."
        return None

    async def evaluate_call(
        self, name: str, labelled_call: LabelledCall, judge_input: JudgeInput
    ) -> list[CalibrationCase]:
        """Raises ModelError."""
        cases: list[dict[str, Any]] = []
        if scored := {key: label for key, label in labelled_call.labels.items() if label in BANDS}:
            scores = await self.llm_judge.score_rubric(judge_input, self.rubric)
            self._count_quotes([score for repeats in scores.values() for score in repeats])
            cases += (self._build_score_case(key, scores) | {"label": label} for key, label in scored.items())
        if probed := {key: label for key, label in labelled_call.labels.items() if label in REPLIES}:
            probes = [self.probes[key] for key in probed]
            responses = await gather_results(
                self.llm_judge.answer_probes(judge_input, probes, repeat)
                for repeat in range(self.llm_judge.repeats)
            )
            for (key, label), answers in zip(probed.items(), zip(*responses, strict=True), strict=True):
                cases.append(
                    self._build_answer_case(answers, 1) | {"name": key, "group": "probes", "label": label}
                )
        for statement, label in labelled_call.statements.items():
            answered = self._build_answer_case(
                await self.llm_judge.collect_votes(judge_input, statement), self.deciding_repeats
            )
            cases.append(answered | {"name": statement, "group": "statements", "label": label})
        return [CalibrationCase(call=name, **case) for case in cases]

    def _build_score_case(self, name: str, scores: Mapping[str, list[CriterionScore]]) -> dict[str, Any]:
        def get_repeat_band(repeats: slice) -> str:
            return self._compute_band(name, {key: key_scores[repeats] for key, key_scores in scores.items()})

        keys = list(scores) if name == VERDICT else _split_criteria(name)
        lowest = min(keys, key=lambda key: compute_median_score(scores[key][: self.deciding_repeats]) or 0)
        return {
            "name": name,
            "group": VERDICT if name == VERDICT else "criteria",
            "judged": get_repeat_band(slice(self.deciding_repeats)),
            "repeats": [
                get_repeat_band(slice(repeat, repeat + 1)) for repeat in range(self.llm_judge.repeats)
            ],
            "evidence": select_representative_score(scores[lowest][: self.deciding_repeats]).evidence,
        }

    def _compute_band(self, name: str, scores: dict[str, list[CriterionScore]]) -> str:
        if name == VERDICT:
            judge_result = JudgeResult(
                rubric=self.rubric.version, weights=dict(self.rubric.weights), marks=scores
            )
            verdict = get_worst_verdict(
                finding.severity
                for finding in build_rubric_findings(judge_result, compute_rubric_score(judge_result))
            )
            return UNANSWERED if verdict == "error" else verdict
        lowest = min(compute_median_score(scores[key]) or 0 for key in _split_criteria(name))
        return get_band(compute_composite({name: 1}, {name: lowest})) if lowest else UNANSWERED

    def _build_answer_case(self, replies: Sequence[Any], deciding_repeats: int) -> dict[str, Any]:
        self._count_quotes(replies)
        answers = [reply.answer or UNANSWERED for reply in replies]
        answer, count = Counter(answers[:deciding_repeats]).most_common(1)[0]
        evidence = replies[answers.index(answer)].evidence
        return {
            "judged": answer if 2 * count > deciding_repeats else UNANSWERED,
            "repeats": answers,
            "evidence": evidence,
        }

    def _count_quotes(self, results: Sequence[QuotedEvidence]) -> None:
        self.quote_counts.update(
            result.evidence_found for result in results if result.evidence_found is not None
        )


def _split_criteria(name: str) -> list[str]:
    return [key.strip() for key in name.split("+")]


def build_labelled_call(name: str, labelled_call: LabelledCall) -> Call:
    """Build the call record for a labelled call that has inline `turns`."""
    ended = Ending(by="caller", reason="hang_up")
    call = Call(id=name, scenario=name, scenario_hash="", started_at=datetime.now(UTC), ended=ended)
    call.medium, call.tool_trace = "text", "whole"
    call.caller = Caller(goal=labelled_call.goal, facts=labelled_call.facts)
    for entry in labelled_call.turns:
        if entry.transfer:
            call.ended = Ending(by="agent", reason="transfer", target=entry.transfer)
        elif entry.tool:
            tool_fields = entry.model_dump(include={"arguments", "response"})
            call.tool_calls.append(ToolCall(name=entry.tool, turns_before=len(call.turns), **tool_fields))
        elif entry.caller:
            edits = [Edit(kind="noise", was=entry.meant, now=entry.caller)] if entry.meant else []
            call.turns.append(Turn(speaker="caller", text=entry.caller, intended=entry.meant, edits=edits))
        else:
            call.turns.append(Turn(speaker="agent", text=entry.agent))
    return call
