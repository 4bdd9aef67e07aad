"""Production quality metrics, operations reports, alerts and the watcher's persisted state.

A metric that was not measured is None, never zero.
"""

from datetime import datetime
from typing import ClassVar, Literal

from pydantic import BaseModel

from rig.record.judgement import Verdict


class Rate(BaseModel):
    count: int
    of: int
    """The denominator. Never 0."""
    share: float
    """`count / of`."""
    low: float
    """With `high`, the Wilson 95% interval."""
    high: float


class Latency(BaseModel):
    """Covers replies without a tool call."""

    replies: int
    p50_ms: float
    p95_ms: float


class Sentiment(BaseModel):
    """Mean caller sentiment, from -1 (negative) to 1 (positive)."""

    calls: int
    start: float
    end: float
    improved: Rate
    worsened: Rate


class Quality(BaseModel):
    """Metrics of the calls that started in [`since`, `until`)."""

    since: datetime
    until: datetime
    agent: str | None = None
    """None for the whole project."""
    calls: int = 0
    is_limited: bool = False
    """The read limit was reached, so counts are lower bounds that cover only the newest calls."""
    no_person_asked: Rate | None = None
    """Containment: calls with neither a request for a human nor a handoff."""
    handed_off: Rate | None = None
    resolved: Rate | None = None
    supported: Rate | None = None
    """The sampled answers that the agent's documents support."""
    hallucinated: Rate | None = None
    """The complement of `supported`."""
    negative_ratings: Rate | None = None
    """The denominator is the number of rated calls."""
    sentiment: Sentiment | None = None
    top_topic: str | None = None
    topics: dict[str, Rate] = {}
    """The most frequent first."""
    intent_matched: Rate | None = None
    intents: dict[str, Rate] = {}
    latency: Latency | None = None
    test_runs: dict[Verdict, int] = {}
    """The number of gated runs, by verdict. Empty for the days of a trend."""
    not_measured: dict[str, str] = {}
    """The reason that each missing metric is None, by metric name."""
    notes: list[str] = []
    """Caveats about the metrics' coverage."""


class Overview(BaseModel):
    """The data that the dashboard and the operations report share."""

    period: str
    timezone: str
    is_over: bool
    """Whether the period had ended."""
    target: float | None
    """The target for the project's `no_person_asked` rate."""
    is_target_met: bool | None
    project: Quality
    agents: list[Quality]
    trend: list[Quality] = []
    """One entry per day."""


class AssessmentProgress(BaseModel):
    """The result of one pass of the LLM judge over the sample."""

    judged: int = 0
    waiting: int = 0
    """The number of sampled calls that are not judged yet."""
    problem: str | None = None
    """The error message, if some calls could not be judged. The next pass retries them."""


class UnsupportedAnswer(BaseModel):
    call_id: str
    started_at: datetime
    turn: int
    """An index into the call's turns."""
    text: str


class PeriodRun(BaseModel):
    """A test run."""

    id: str
    started_at: datetime
    agent: str
    suite: str
    reason: str
    verdict: Verdict
    scenarios: int
    passed: int
    began_to_fail: list[str]


class OperationsReport(Overview):
    id: str
    made_at: datetime
    trigger: Literal["on_demand", "scheduled"]
    sent_to: list[str] = []
    """The recipients for which the report was queued in the outbox."""
    runs: list[PeriodRun] = []
    problems: list[str] = []
    """Error messages from judging the sample."""

    @property
    def file_name(self) -> str:
        return f"operations-{self.period}.xlsx"


AlertKind = Literal["alarm", "recovery", "drift", "trouble", "mended", "report", "test"]
"""`trouble` opens an incident (a job that keeps failing), and `mended` resolves it."""


class Delivery(BaseModel):
    """The delivery state of one alert on one channel."""

    channel: str
    """The channel's name in `rig.toml`, or an email address."""
    state: Literal["waiting", "sent", "dropped"]
    attempts: int
    next_at: datetime
    problem: str | None


"""The error message of the last attempt."""


class Alert(BaseModel):
    number: int
    at: datetime
    kind: AlertKind
    topic: str
    """Alerts with the same topic are delivered to each channel in order."""
    title: str
    body: str
    report_id: str | None = None
    deliveries: list[Delivery] = []


class WatcherState(BaseModel):
    """Watcher state that survives restarts. `kind` is its stored key in the `watch_memory` table."""

    kind: ClassVar[str]


class AlarmState(WatcherState):
    kind = "alarm"
    metric: str
    agent: str
    ceiling: float
    """The alarm threshold."""
    is_firing: bool = False
    since: datetime | None = None
    """The time of the last transition of `is_firing`."""
    calm_since: datetime | None = None
    """While firing: the time since which the value has been slightly below the threshold."""
    value: float | None = None
    sample: int = 0
    doubt: str | None = None
    """The reason that the window is inconclusive, if it is."""


class DriftAttempt(BaseModel):
    ticket: str
    """A unique id that is stored in the attempt's run."""
    why: str
    """The trigger."""
    models: dict[str, str]
    """The model versions that the suite and `drift.models_url` reported."""


class DriftState(WatcherState):
    kind = "drift"
    tried_at: datetime | None = None
    failures: int = 0
    """The number of consecutive attempts without a result."""
    last: DriftAttempt | None = None
    is_open: bool = False
    """Whether the last attempt has not been finalized."""
    run_id: str | None = None
    outcome: str | None = None


class Incident(WatcherState):
    """An incident: a watcher job that keeps failing."""

    kind = "trouble"
    since: datetime
    problem: str
    """The error message."""
    is_told: bool = False


"""Whether an alert has been queued."""


class NextReport(WatcherState):
    kind = "report"
    period: str


class Heartbeat(WatcherState):
    kind = "heartbeat"
    at: datetime
