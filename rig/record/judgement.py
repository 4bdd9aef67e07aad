"""Verdicts, scores, LLM judge results, judge calibration results and prompt lint results."""

from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel

ProbeReply = Literal["yes", "no", "not_applicable"]


class Score(BaseModel):
    rubric: str
    """The rubric's name."""
    rubric_hash: str | None = None
    """A content hash. Scores are comparable only if it matches. None in runs from earlier releases."""
    composite: float
    partial: bool = False
    criteria: dict[str, float] = {}
    """Scores from 1 to 5. A criterion whose score could not be parsed is omitted."""
    check_counts: dict[str, tuple[int, int]] = {}
    """Under the `rules` rubric: (passed checks, evaluated checks), by criterion."""


class QuotedEvidence(BaseModel):
    evidence: str | None = None
    evidence_found: bool | None = None
    """False if the model's quotation does not occur in the call."""


class CriterionScore(QuotedEvidence):
    """One criterion's score, in one repeat."""

    kind: Literal["scored", "missing", "unreadable"] = "scored"
    score: int | None = None


class Vote(QuotedEvidence):
    """The answer to an expectation's question, in one repeat."""

    answer: Literal["yes", "no"] | None = None
    """None if the answer could not be parsed."""
    reason: str | None = None


class AssertionResult(BaseModel):
    """The LLM judge's result for one assertion."""

    id: str
    """Identifies the expectation and its turn."""
    votes: list[Vote] = []
    failure: str | None = None
    """The error message, if the request failed."""


class JudgeResult(BaseModel):
    """The LLM judge's raw answers, from which the score and the findings are derived."""

    model: str | None = None
    rubric: str | None = None
    """The rubric version. None if the model evaluated only expectations or probes."""
    rubric_hash: str | None = None
    weights: dict[str, float] = {}
    gates_invalid_calls: bool = True
    marks: dict[str, list[CriterionScore]] = {}
    """Criterion scores, one per repeat, by criterion."""
    failure: str | None = None
    """The error message, if the scoring request failed."""
    rulings: list[AssertionResult] = []
    """Assertion results."""
    probe_failure: str | None = None


class ProbeAnswer(QuotedEvidence):
    name: str
    hash: str
    """A hash of the probe's wording. Answers are comparable only if it matches."""
    answer: ProbeReply | None
    """None if the model did not answer."""
    good: Literal["yes", "no"]


"""The compliant answer."""


class TokenUsage(BaseModel):
    input: int = 0
    output: int = 0
    requests: int = 0
    cached: int = 0
    """The number of cache hits, which consume no tokens."""


Axis = Literal["overload", "dilution", "conflict", "ambiguity", "repetition"]
LintLevel = Literal["rules", "surprisal", "embeddings", "judge"]
AXES: tuple[Axis, ...] = get_args(Axis)
LEVELS: tuple[LintLevel, ...] = get_args(LintLevel)
"""Cheapest first."""


class Passage(BaseModel):
    start: int
    """In Unicode characters. A file's byte order mark is not counted, and CRLF counts as two."""
    end: int
    line: int
    """The line of `start`. Lines and columns are 1-based."""
    column: int
    text: str


class Highlight(Passage):
    axis: Axis
    kind: str
    level: LintLevel
    """The lint level that produced the highlight."""
    weight: float
    """The contribution to the axis score. A direct contradiction has weight 1."""
    message: str
    suggestion: str
    other: Passage | None = None
    """The conflicting, duplicated or related passage."""


class MissingRule(BaseModel):
    kind: str
    message: str
    suggestion: str


class LintResult(BaseModel):
    format: Literal[1] = 1
    axes: dict[Axis, float]
    """From 0 to 1. Higher is worse."""
    highlights: list[Highlight]
    missing: list[MissingRule]
    """Rules that a voice agent needs and the prompt lacks. They have no span and affect no axis."""
    levels: list[LintLevel]
    """The levels that ran."""
    notes: list[str]
    """What was not checked, and why."""

    def get_axes_above(self, limit: float) -> list[Axis]:
        return [axis for axis, score in self.axes.items() if score > limit]


Severity = Literal["warn", "error", "fail"]
"""`fail` is attributed to the agent; `error` to the rig or the set-up."""
Verdict = Literal["pass", "warn", "error", "fail"]

BEST_TO_WORST: tuple[Verdict, ...] = ("pass", "warn", "error", "fail")


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return BEST_TO_WORST[max(map(BEST_TO_WORST.index, verdicts), default=0)]


UNANSWERED = "none"


class CalibrationCase(BaseModel):
    """One label with the judge's answer."""

    call: str
    name: str
    group: Literal["criteria", "verdict", "probes", "statements"]
    label: str
    judged: str
    """The answer aggregated over the suite's number of repeats."""
    repeats: list[str]
    """The answer of each individual repeat."""
    evidence: str | None = None


class Agreement(BaseModel):
    name: str
    labels: int
    agreed: int
    low: float
    """With `high`, the Wilson 95% interval of the agreement rate."""
    high: float
    kappa: float | None
    """Cohen's kappa. None if all labels are equal, since agreement then cannot be told from bias."""
    stable: int | None
    """The number of labels on which all repeats agreed. None with one repeat."""
    confusion: dict[str, dict[str, int]]
    """By label, then by the judge's answer."""


class Calibration(BaseModel):
    format: Literal[1] = 1
    set: str
    description: str | None
    model: str
    rubric: str
    repeats: int
    calls: int
    failures: dict[str, str]
    """Error messages, by call, for failed judge requests. These calls are excluded from all metrics."""
    groups: list[Agreement]
    labels: list[Agreement]
    quotes: int
    quotes_found: int
    tokens: TokenUsage
    cases: list[CalibrationCase]

    def get_groups_below(self, min_kappa: float) -> list[str]:
        """Return the groups whose kappa is below `min_kappa` or undefined."""
        return [group.name for group in self.groups if group.kappa is None or group.kappa < min_kappa]
