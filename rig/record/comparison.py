"""The results of run comparisons and sweeps. In every per-run list, the baseline comes first."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, JsonValue

from rig.record.judgement import Verdict


class ProfileVersion(BaseModel, frozen=True):
    """An immutable version of a set of agent parameters."""

    name: str
    version: str
    """A hash of the parameters, the environment, the model and the prompt's text."""
    parameters: dict[str, JsonValue]
    env: dict[str, str] = {}
    model: str | None = None
    prompt: str | None = None
    """The prompt's path, relative to the suite's directory."""
    sweep: str | None = None
    """The id that the points of one sweep share."""


Metric = Literal["pass_rate", "score", "latency_ms", "tool_latency_ms", "stop_ms", "probe"]


class PassRate(BaseModel):
    hits: int
    total: int
    share: float
    """`hits / total`."""
    low: float
    """With `high`, the Wilson 95% interval."""
    high: float


class TimingSummary(BaseModel):
    count: int
    p50: float
    p95: float


class Scorecard(BaseModel):
    """Aggregate metrics. A call with verdict `error` counts only in `calls` and `errors`."""

    calls: int
    errors: int
    pass_rate: PassRate | None
    """A `warn` verdict counts as a pass."""
    score: float | None
    """The mean composite."""
    score_deviation: float | None
    criteria: dict[str, float]
    latency_ms: TimingSummary | None
    tool_latency_ms: TimingSummary | None
    stop_ms: TimingSummary | None
    findings: dict[str, int]
    """The number of calls with each kind of finding, in descending order."""


class ComparedRun(BaseModel):
    name: str
    """The run's letter in the comparison: A, B and so on."""
    run: str
    suite: str
    agent: str
    transport: str
    label: str | None
    commit: str | None
    prompt_hash: str | None
    models: dict[str, str]
    profile: ProfileVersion | None
    scorecard: Scorecard
    """Covers the comparable scenarios, or all calls if no scenario is comparable."""
    by_persona: dict[str, Scorecard]


class Difference(BaseModel):
    """A run's metric minus the baseline's. Rates are fractions from 0 to 1."""

    run: str
    """The run's letter."""
    metric: Metric
    persona: str | None = None
    scenario: str | None = None
    probe: str | None = None
    change: float
    low: float | None
    """None if there are too few calls for a confidence interval."""
    high: float | None
    confidence: float
    verdict: Literal["worse", "better", "unclear"]


class Regression(BaseModel):
    """A change in one scenario that needs no statistical support."""

    run: str
    """The run's letter."""
    scenario: str
    hard_gates: list[str] = []
    """The newly failed hard gates. Empty where the scenario went from all passes to all failures."""


class ProbeRates(BaseModel):
    name: str
    comparable: bool
    """Whether every run used the same wording for the probe."""
    compliance: list[PassRate | None]


@dataclass(slots=True)
class TranscriptTurn:
    """A turn with its tool calls. A dataclass, because validating each turn is too slow."""

    speaker: str
    text: str | None
    tools: tuple[str, ...] = ()
    ending: str | None = None
    """How the agent ended the call with this turn."""


class ComparedCall(BaseModel):
    run: str | None = None
    """The run's letter."""
    call: str
    verdict: Verdict | None
    """None only inside a replay's record: for the replay itself, and for an unjudged recording."""
    turns: list[TranscriptTurn]


class Divergence(BaseModel):
    turn: int
    """An index into `turns`. Equals `len(turns)` for a call that had already ended."""
    reason: Literal["speaker", "tools", "transfer", "ending", "wording", "number", "expectation"]
    similarity: float | None = None
    """Set if `reason` is `wording`."""
    calls: tuple[ComparedCall, ComparedCall]


class ScenarioOutcome(BaseModel):
    """The call counts of one scenario in one run."""

    passed: int
    failed: int
    errors: int
    score: float | None
    flaky: bool
    """Repeats of one matrix cell both passed and failed."""


class ScenarioRow(BaseModel):
    id: str
    comparable: bool
    why_not: str | None = None
    """Why the scenario is not comparable."""
    spread: float | None = None
    """The range of the runs' mean scores or, without scores, of their pass percentages."""
    outcomes: list[ScenarioOutcome | None]
    """None for a run without the scenario."""
    divergence: Divergence | None = None


class Analysis(BaseModel):
    text: str
    model: str | None = None
    """None for the rule-based analysis."""


class Comparison(BaseModel):
    format: Literal[1] = 1
    rubric: str | None
    regressed: bool
    """Whether any difference is `worse`, or `regressions` is not empty."""
    regressions: list[Regression] = []
    runs: list[ComparedRun]
    differences: list[Difference]
    scenarios: list[ScenarioRow]
    """In descending order of `spread`, with non-comparable scenarios last."""
    probes: list[ProbeRates]
    notes: list[str]
    analysis: Analysis


class SweepPoint(BaseModel):
    rank: int | None
    """1-based. None for a point without a score."""
    run: str
    profile: ProfileVersion
    scorecard: Scorecard
    tokens: int


class Ranking(BaseModel):
    format: Literal[1] = 1
    rubric: str | None = None
    points: list[SweepPoint] = []
    """Sorted by mean score (descending), then score deviation, then median latency."""
    stopped: Literal["below_threshold", "token_cap", "interrupted"] | None = None
    not_run: list[str] = []
    notes: list[str] = []
