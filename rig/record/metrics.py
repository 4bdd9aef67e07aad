"""Turn-taking metrics and load test results. Load test times are seconds from the first dial."""

from typing import Literal

from pydantic import BaseModel


class Percentiles(BaseModel):
    count: int
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Ratio(BaseModel):
    """A ratio: `held` successes in `of` trials."""

    held: int
    of: int


class TurnMetrics(BaseModel):
    """Turn-taking metrics of one or more calls. A metric without observations is None."""

    latency_ms: Percentiles | None = None
    """Covers replies without a tool call."""
    tool_latency_ms: Percentiles | None = None
    answer_ms: Percentiles | None = None
    """The latency to the substantive answer, for replies that start with a filler phrase."""
    first_audio_ms: Percentiles | None = None
    """The time to the agent's first speech, which may be a notice or a menu."""
    greeting_ms: Percentiles | None = None
    """The time to the greeting, after any notices."""
    stop_ms: Percentiles | None = None
    recovery_ms: Percentiles | None = None
    """The latency of the replies to an interruption."""
    interruptions_yielded: Ratio | None = None
    backchannels_talked_through: Ratio | None = None
    talk_over_ms: int | None = None
    """The total duration of overlapping speech."""
    dead_air_ms: int | None = None
    """The longest silence while a response from the agent was expected."""
    words_per_minute: float | None = None
    """The agent's speaking rate, excluding pauses longer than 1 s."""
    loudness_db: float | None = None
    """The median level of the agent's turns, in dBFS."""
    clipped: float | None = None
    """The highest fraction of clipped samples in any agent turn."""


class LoadStage(BaseModel):
    """An interval of a load test in which the target load changes linearly from `start` to `end`."""

    kind: Literal["ramp", "hold", "spike"]
    start_s: float
    end_s: float
    start: float
    end: float


class LoadMetrics(BaseModel):
    latency_ms: Percentiles | None = None
    """Covers replies without a tool call and without significant scheduling lag."""
    doubtful_replies: int = 0
    """The number of replies excluded from `latency_ms` because of scheduling lag."""
    calls: int = 0
    failed: int = 0
    errors: int = 0
    """The number of calls that ended in the rig's own error. They do not reflect on the agent."""


class ConcurrencyLevel(LoadMetrics):
    """A concurrency range, with the replies requested at that concurrency and the calls that reached it."""

    calls_from: int
    calls_to: int


class TimeBucket(LoadMetrics):
    """A time bucket, with the replies requested in it and the calls that ended or failed in it."""

    start_s: float
    end_s: float
    asked: float
    """The target load at the bucket's midpoint."""
    live: int
    """The peak number of concurrent calls."""


class Knee(BaseModel):
    holds: int
    """The highest concurrency at which the agent had not degraded."""
    gives_way: int
    """The concurrency at and above which the agent was degraded."""
    by: Literal["latency", "failures"]
    before: float
    """The p95 latency in ms, or the failure rate, at concurrency up to `holds`."""
    after: float
    """The same metric at the next concurrency level."""


class LimitResult(BaseModel):
    kind: str
    """The suite's key, such as `latency_p95_ms` or `failure_rate`."""
    limit: float
    measured: float | None
    outcome: Literal["pass", "fail", "not_checked"]
    reason: str


class Coverage(BaseModel):
    """How many of the calls that have one kind of expectation were checked for it."""

    kind: str
    checked: int = 0
    not_checked: int = 0

    @property
    def caption(self) -> str:
        total = self.checked + self.not_checked
        counts = f"{self.kind} was checked on {self.checked:,} of {total:,} calls"
        return f"{counts}, and not checked on {self.not_checked:,}" if self.not_checked else counts


class LoadResult(LoadMetrics):
    by: Literal["calls", "rate"] = "calls"
    """The unit of the stages: concurrent calls, or new calls per second."""
    stages: list[LoadStage] = []
    most_live: int = 0
    """The peak number of concurrent calls."""
    levels: list[ConcurrencyLevel] = []
    """Metrics by concurrency, in ascending order."""
    timeline: list[TimeBucket] = []
    knee: Knee | None = None
    conclusion: str = ""
    """A sentence that reports the knee, or why none was found."""
    limits: list[LimitResult] = []
    rig_limit: str | None = None
    """Set if the rig was the bottleneck: the cause and the fix."""
    failures: dict[str, int] = {}
    """The number of failed calls, by kind of finding."""
    transcribed: int = 0
    recorded: int = 0
    coverage: list[Coverage] = []
    """One entry for each kind of expectation on the agent's transcript."""

    @property
    def incomplete_coverage(self) -> list[Coverage]:
        return [coverage for coverage in self.coverage if coverage.not_checked]

    @property
    def unmet_limits(self) -> list[LimitResult]:
        """The limits that failed or were not checked. Call verdicts need not reflect them."""
        return [limit for limit in self.limits if limit.outcome != "pass"]
