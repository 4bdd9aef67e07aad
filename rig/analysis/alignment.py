"""Aligning runs for comparison: the same rubric, the same scenarios and the same checks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from rig.errors import BadInput
from rig.record import Call, Run

CallJson = dict[str, Any]
"""A `Call` as JSON data. Records from earlier releases lack the newer fields."""


@dataclass(slots=True)
class CallSummary:
    """The fields that a comparison needs, read from JSON. Validating thousands of calls is too slow."""

    record: CallJson
    scenario: str
    cell: tuple[str, str, bytes]
    """(scenario id, scenario hash, matrix variant). Calls with the same cell are repeats."""
    persona: str | None
    is_error: bool
    passed: bool | None
    """None if the call is an error, or skipped a check that failed in another call."""
    rubric: str | None
    score: float | None
    rubric_hash: str | None
    """None for a score from an earlier release, whose rubric's content is unknown."""
    latency_ms: list[float]
    tool_latency_ms: list[float]
    stop_ms: list[float]


@dataclass(frozen=True)
class RunSummary:
    run: Run
    calls: list[CallSummary]


def summarize_run(run: Run, records: Iterable[str] | None = None) -> RunSummary:
    """`records` are the run's calls as stored JSON. The default is `run.calls`."""
    if records is None:
        records = map(Call.model_dump_json, run.calls)
    return RunSummary(run, [summarize_call(orjson.loads(record)) for record in records])


def summarize_call(record: CallJson) -> CallSummary:
    is_error = record["verdict"] == "error"
    score = None if is_error else record.get("score")
    variant = orjson.dumps(record.get("variant"), option=orjson.OPT_SORT_KEYS)
    call = CallSummary(
        record=record,
        scenario=record["scenario"],
        cell=(record["scenario"], record["scenario_hash"], variant),
        persona=(record.get("caller") or {}).get("type"),
        is_error=is_error,
        passed=None if is_error else record["verdict"] != "fail",
        rubric=score["rubric"] if score else None,
        # A partial LLM score counts unscored criteria as zero, which is not the agent's fault.
        score=score["composite"] if score and (score["rubric"] == "rules" or not score["partial"]) else None,
        # The name of a custom rubric has always ended in its hash.
        rubric_hash=(score["rubric"].partition("@")[2] or score.get("rubric_hash")) if score else None,
        latency_ms=[],
        tool_latency_ms=[],
        stop_ms=[],
    )
    if call.rubric == "rules" and (requested_rubric := (record.get("opinion") or {}).get("rubric")):
        call.rubric, call.score = requested_rubric, None  # the LLM judge failed, and `rules` was the fallback
    if record["ended"]["reason"] == "unreachable" and not is_error:
        call.rubric, call.score = None, 0.0  # as under any rubric
    tools = record["tool_calls"]
    for turn in () if is_error else record["turns"]:
        if (latency_ms := turn["latency_ms"]) is not None:
            used_tool = tools and any(
                tool["step"] == turn["step"] and (tool["start_ms"] or 0) <= (turn["end_ms"] or 0)
                for tool in tools
            )
            (call.tool_latency_ms if used_tool else call.latency_ms).append(latency_ms)
        if turn["stop_ms"] is not None and not turn.get("stop_is_doubtful"):
            call.stop_ms.append(turn["stop_ms"])
    return call


@dataclass(frozen=True)
class AlignedRuns:
    """Each list has one entry per run."""

    runs: list[Run]
    rubric: str | None
    scenarios: dict[str, list[list[CallSummary]]]
    exclusion_reasons: dict[str, str]
    """The reason that each non-comparable scenario is excluded."""
    calls: list[list[CallSummary]]
    """The calls of the comparable scenarios, or all calls if no scenario is comparable."""
    has_mixed_rubrics: bool = False
    """The rubric's content differs between the runs, or is unknown, so all scores are left out."""

    @property
    def is_paired(self) -> bool:
        return len(self.exclusion_reasons) < len(self.scenarios)


def get_run_letter(index: int) -> str:
    """A run's name in a comparison: A to Z, then AA."""
    return (get_run_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def group_calls[Key: Hashable](
    sides: Sequence[Iterable[CallSummary]], key: Callable[[CallSummary], Key]
) -> dict[Key, list[list[CallSummary]]]:
    groups: dict[Key, list[list[CallSummary]]] = defaultdict(lambda: [[] for _ in sides])
    for index, calls in enumerate(sides):
        for call in calls:
            groups[key(call)][index].append(call)
    return dict(groups)


def align_runs(sides: Sequence[RunSummary]) -> AlignedRuns:
    """Raises BadInput where the runs were scored under different rubric versions."""
    rubric = _get_common_rubric(sides)
    # Under an LLM rubric, a call that the model did not score has a `rules` score, which is dropped.
    calls = [
        [call if call.rubric in (rubric, None) else replace(call, score=None) for call in side.calls]
        for side in sides
    ]
    if has_mixed_rubrics := _has_mixed_rubrics(sides, calls):
        calls = [[replace(call, score=None) for call in run_calls] for run_calls in calls]
    scenarios = {
        name: _exclude_unchecked_passes(by_run)
        for name, by_run in group_calls(calls, lambda call: call.scenario).items()
    }
    exclusion_reasons = {
        name: reason for name, by_run in scenarios.items() if (reason := _get_exclusion_reason(by_run))
    }
    included = [by_run for name, by_run in scenarios.items() if name not in exclusion_reasons] or [
        *scenarios.values()
    ]
    calls = [[call for by_run in included for call in by_run[index]] for index in range(len(sides))]
    return AlignedRuns(
        [side.run for side in sides], rubric, scenarios, exclusion_reasons, calls, has_mixed_rubrics
    )


def _has_mixed_rubrics(sides: Sequence[RunSummary], calls: list[list[CallSummary]]) -> bool:
    """A score without a hash compares only within its own run or sweep, which one release judged."""
    versions = {
        call.rubric_hash or (side.run.profile and side.run.profile.sweep) or side.run.id
        for side, run_calls in zip(sides, calls, strict=True)
        for call in run_calls
        if call.rubric and call.score is not None
    }
    return len(versions) > 1


def _get_common_rubric(sides: Sequence[RunSummary]) -> str | None:
    runs_by_rubric: dict[str, str] = {}
    for side in sides:
        rubrics = {call.rubric for call in side.calls if call.rubric}
        for rubric in sorted(rubrics - {"rules"} or rubrics):
            runs_by_rubric.setdefault(rubric, side.run.id)
    if len(runs_by_rubric) > 1:
        details = " and ".join(f"run {run} has {rubric}" for rubric, run in runs_by_rubric.items())
        fix = "Score one again under the other's rubric with `rig judge`, and compare the run that it makes."
        raise BadInput(f"scores compare only within one rubric version, but {details}. {fix}")
    return next(iter(runs_by_rubric), None)


def _exclude_unchecked_passes(by_run: list[list[CallSummary]]) -> list[list[CallSummary]]:
    """Exclude a passing call that skipped a check which another call failed."""
    failed = {
        check
        for calls in by_run
        for call in calls
        if call.passed is False
        for check in _get_checks(call, "fail")
    }
    if not failed:
        return by_run
    return [
        [
            replace(call, passed=None, score=None)
            if call.passed and not failed.isdisjoint(_get_checks(call, "not_checked"))
            else call
            for call in calls
        ]
        for calls in by_run
    ]


def _get_checks(call: CallSummary, outcome: str) -> list[str]:
    return [
        expectation["expected"]
        for expectation in call.record["expectations"]
        if expectation["outcome"] == outcome
    ]


def _get_exclusion_reason(by_run: list[list[CallSummary]]) -> str | None:
    def list_run_letters(predicate: Callable[[list[CallSummary]], bool]) -> str:
        return ", ".join(get_run_letter(index) for index, calls in enumerate(by_run) if predicate(calls))

    if not all(by_run):
        return f"not in {list_run_letters(lambda calls: not calls)}"
    if len({frozenset(call.cell[1] for call in calls) for calls in by_run}) > 1:
        return "edited between the runs"
    if runs := list_run_letters(lambda calls: all(call.is_error for call in calls)):
        return f"only the rig's own errors in {runs}"
    if runs := list_run_letters(lambda calls: all(call.passed is None for call in calls)):
        return f"what failed was not checked in {runs}"
    return None


REPLAY_PAIRING_NOTE = (
    "An imported call is paired with its replays, though each was judged by its own suite's expectations."
)


def pair_with_replays(sides: Sequence[RunSummary]) -> list[RunSummary] | None:
    """Copy each imported call into every scenario that replays it. Return None if there is no such pair."""
    cells: dict[str, dict[str, tuple[str, str, bytes]]] = {}
    for call in (call for side in sides for call in side.calls):
        if original := (call.record.get("replayed") or {}).get("call_id"):
            cells.setdefault(original, {}).setdefault(call.scenario, call.cell)

    def map_to_replay_cells(call: CallSummary) -> list[CallSummary]:
        replay_cells = cells.get(call.record["id"], {})
        return [replace(call, scenario=name, cell=cell) for name, cell in replay_cells.items()] or [call]

    if not any(call.record["id"] in cells for side in sides for call in side.calls):
        return None
    return [
        RunSummary(
            side.run, [paired_call for call in side.calls for paired_call in map_to_replay_cells(call)]
        )
        for side in sides
    ]
