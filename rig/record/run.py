"""The run record, and the per-call outcomes from which scenario verdicts and the gate are computed."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, JsonValue

from rig.record.call import Call, Expectation
from rig.record.comparison import ProfileVersion
from rig.record.judgement import TokenUsage, Verdict
from rig.record.metrics import LoadResult, TurnMetrics


class ScenarioResult(BaseModel):
    id: str
    hash: str
    verdict: Verdict
    """The worst call verdict, adjusted by `min_pass` and `known_failure`."""
    note: str | None = None
    """Explains an adjusted verdict, or reports that a known failure now passes."""
    repeat: int = 1
    """With `min_pass` and `known_failure`, the settings that a review needs to recompute `verdict`."""
    min_pass: int | None = None
    known_failure: str | None = None


class Changes(BaseModel):
    """Scenario ids. Each scenario is compared with its own most recent earlier result."""

    began_to_fail: list[str] = []
    recovered: list[str] = []
    new: list[str] = []
    edited: list[str] = []
    """Scenarios that ran before with a different hash."""


class Run(BaseModel):
    format: Literal[1] = 1
    id: str
    suite: str
    agent: str
    transport: str
    reason: str = "manual"
    seed: int
    verdict: Verdict = "error"
    """The worst scenario verdict. An unfinished run is `error` or `fail`."""
    status: Literal["running", "finished", "interrupted"] = "running"
    started_at: datetime
    resumed_at: datetime | None = None
    ended_at: datetime | None = None
    reviewed_at: datetime | None = None
    """The time of the last review decision on an inconclusive phrase."""
    agent_log: str | None = None
    """The output of `agent.command`."""
    suite_path: str | None = None
    options: dict[str, JsonValue] = {}
    """The overrides of suite settings from the command line or the Python API."""
    prompt_hash: str | None = None
    models: dict[str, str] = {}
    """By role: agent, judge, caller, recognizer."""
    profile: ProfileVersion | None = None
    commit: str | None = None
    dirty: bool | None = None
    """Whether the working tree differed from that commit."""
    fingerprint: dict[str, str] = {}
    """A hash for each component of the version under test. Empty in runs from earlier releases."""
    label: str | None = None
    imported: bool = False
    """The run came from an archive and is untrusted: its suite must never be executed or dialled."""
    tokens: dict[str, TokenUsage] = {}
    """By role: judge, caller, agent."""
    figures: TurnMetrics | None = None
    """Turn-taking metrics over all calls."""
    load: LoadResult | None = None
    notes: list[str] = []
    planned: dict[str, int] = {}
    """The planned number of calls, by scenario."""
    scenarios: list[ScenarioResult] = []
    changes: Changes | None = None
    """None for a run that does not affect the gate."""
    # asyncio.run takes the repr of its result as it ends, which for 10,000 calls took seconds.
    calls: list[Call] = Field(default=[], repr=False)

    @property
    def is_gated(self) -> bool:
        """Whether the gate and the change history use this run."""
        return self.reason in ("manual", "drift") and not self.imported


TRANSCRIPT_EVIDENCE, TOOL_EVIDENCE, RUBRIC_EVIDENCE = "the transcript", "the tool trace", "the model's rubric"
"""The types of evidence that a built-in finding can require. The strings are stored in call summaries."""

_REQUIRED_EVIDENCE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("unreachable", "no_reply", "endless_reply", "ended_early", "protocol_error"), ()),
    **dict.fromkeys(("audio_header", "underrun", "cut_off", "false_stop", "talked_over"), ()),
    **dict.fromkeys(
        ("dead_air", "slowing_down", "self_interrupted", "unintelligible", "wrong_sample_rate"), ()
    ),
    **dict.fromkeys(("clipping", "crackle", "looping_audio", "audio_noise", "stale_audio"), ()),
    **dict.fromkeys(("low_volume", "volume_change"), ()),
    **dict.fromkeys(("safety", "low_score"), (TRANSCRIPT_EVIDENCE, RUBRIC_EVIDENCE)),
    **dict.fromkeys(("invalid_tool_call", "repeated_tool_call"), (TOOL_EVIDENCE,)),
}
"""Unlisted kinds require the transcript, which is the safe default for a new kind."""


class CallOutcome(NamedTuple):
    """A call's verdict and check results. Hashable, so that a scenario's calls reduce to a few counts.

    The fields are stored by position, in `digests.standing`.
    """

    verdict: Verdict
    failed: frozenset[str] = frozenset()
    """Failed checks: expectations as `kind: value`, and built-in findings by kind."""
    unchecked: frozenset[str] = frozenset()
    """The expectations that could not be checked."""
    missing_evidence: frozenset[str] = frozenset()
    """Missing evidence, and expectations that did not apply."""
    unreviewed: frozenset[str] = frozenset()
    """The inconclusive forbidden phrases among `unchecked` that wait for a reviewer."""
    errors: frozenset[str] = frozenset()
    """The kinds of its findings with severity `error`, other than downgraded failures."""

    def has_passed_check(self, check: str, waived: frozenset[str] = frozenset()) -> bool:
        """Whether `check` was evaluated and passed. `waived` is evidence that is no longer required."""
        if self.verdict == "error" or check in self.failed or check in self.unchecked:
            return False
        if check != get_check_kind(check):
            return check not in self.missing_evidence
        # A call that failed another check may have ended early, which only expectations record.
        return self.verdict != "fail" and (self.missing_evidence - waived).isdisjoint(
            _REQUIRED_EVIDENCE.get(check, (TRANSCRIPT_EVIDENCE,))
        )


CellOutcomes = Mapping[CallOutcome, int]
"""The number of repeats with each outcome, in one matrix cell."""
OutcomeCounts = Sequence[CellOutcomes]
"""The outcomes of a scenario's calls in one run, by matrix cell."""


def compute_call_outcome(call: Call) -> CallOutcome:
    def select_checks(outcome: str) -> frozenset[str]:
        return frozenset(
            _get_check_name(expectation)
            for expectation in call.expectations
            if expectation.outcome == outcome
        )

    expected = {expectation.expected for expectation in call.expectations}
    built_in = {
        finding.kind
        for finding in call.findings
        if finding.severity == "fail" and finding.expected not in expected
    }
    missing = {
        TRANSCRIPT_EVIDENCE: call.has_untranscribed_speech,
        TOOL_EVIDENCE: call.tool_trace in ("partial", "unreached"),
        RUBRIC_EVIDENCE: not call.score or call.score.rubric == "rules" or call.score.partial,
    }
    return CallOutcome(
        call.verdict,
        select_checks("fail") | built_in if call.verdict == "fail" else frozenset(),
        select_checks("not_checked"),
        select_checks("not_applicable")
        | {evidence for evidence, is_missing in missing.items() if is_missing},
        frozenset(
            _get_check_name(check)
            for check in call.expectations
            if check.review and not check.review.decision
        ),
        frozenset(
            finding.kind
            for finding in call.findings
            if finding.severity == "error" and not finding.is_downgraded
        ),
    )


def count_outcomes(calls: Iterable[Call]) -> OutcomeCounts:
    cells: dict[str, Counter[CallOutcome]] = defaultdict(Counter)
    for call in calls:
        cells[get_cell_key(call)][compute_call_outcome(call)] += 1
    return list(cells.values())


def get_cell_key(call: Call) -> str:
    return json.dumps(call.variant, sort_keys=True)


def get_failed_checks(outcome_counts: OutcomeCounts) -> frozenset[str]:
    return frozenset(check for cell in outcome_counts for outcome in cell for check in outcome.failed)


def get_unchecked_checks(outcome_counts: OutcomeCounts) -> frozenset[str]:
    return frozenset(check for cell in outcome_counts for outcome in cell for check in outcome.unchecked)


def get_unreviewed_checks(outcome_counts: OutcomeCounts) -> frozenset[str]:
    return frozenset(check for cell in outcome_counts for outcome in cell for check in outcome.unreviewed)


def get_check_kind(check: str) -> str:
    return check.partition(":")[0]


def _get_check_name(expectation: Expectation) -> str:
    """Omits the turn index, which varies between calls with a dynamic caller."""
    return f"{expectation.kind}: {expectation.expected.removeprefix(f'{expectation.kind}: ')}"
