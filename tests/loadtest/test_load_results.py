"""A load test's knee, limits and verdict, from synthetic calls to agents of known capacity."""

import random
from datetime import UTC, datetime, timedelta
from io import StringIO
from xml.etree.ElementTree import fromstring

import pytest
from rich.console import Console

from rig.loadtest.results import compute_load_result, compute_load_verdict
from rig.loadtest.samples import LoadSamples
from rig.record import Call, Ending, Finding, Run, ToolCall, Turn
from rig.report.ci import render_junit_xml
from rig.report.run import describe_load
from rig.suite.schema import Load

START_TIME = datetime(2027, 1, 4, tzinfo=UTC)
CALL_S, RAMP_S = 6, 60


def simulate_ramp(
    latency=lambda concurrency, step: 700,
    lag=lambda concurrency: 1,
    finding=lambda concurrency: None,
    max_concurrency=60,
    tools=(),
    **limits,
):
    """Calls of three turns each, with concurrency ramping from 0 to `max_concurrency`."""
    samples, starts_s = LoadSamples(START_TIME), []
    for caller in range(max_concurrency):
        starts_s += [
            offset_s + caller * RAMP_S / max_concurrency
            for offset_s in range(0, int(RAMP_S - caller * RAMP_S / max_concurrency), CALL_S)
        ]
    starts_s.sort()

    def count_concurrent(at_s):
        return sum(start_s <= at_s < start_s + CALL_S - 0.01 for start_s in starts_s)

    for index, start_s in enumerate(starts_s):
        turns = []
        for step, asked_ms in enumerate((500, 2500, 4500)):
            concurrency = count_concurrent(start_s + asked_ms / 1000)
            ms = latency(concurrency, step) + lag(concurrency)
            times = {"start_ms": round(asked_ms + ms), "end_ms": round(asked_ms + ms + 100)}
            turns.append(
                Turn(speaker="agent", step=step, latency_ms=ms, latency_slip_ms=lag(concurrency), **times)
            )
        kind, severity = finding(count_concurrent(start_s + 3)) or (None, "pass")
        call = Call(
            id="c",
            scenario="s",
            scenario_hash="h",
            started_at=START_TIME + timedelta(seconds=start_s),
            ended=Ending(by="caller", reason="script_done", at_ms=CALL_S * 1000 - 10),
            turns=turns,
            tool_calls=list(tools),
            verdict=severity,
            findings=[Finding(kind=kind, severity=severity, at_ms=3000, message="")] if kind else [],
        )
        samples.record_dial(start_s)
        samples.add_call(index, call)
    return compute_load_result(
        Load(calls=max_concurrency, ramp_s=RAMP_S, hold_s=0, **limits), samples, RAMP_S + CALL_S
    )


def get_limit_outcomes(result):
    return {limit.kind: limit.outcome for limit in result.limits}


@pytest.mark.parametrize("capacity", [15, 30, 48])
def test_the_knee_brackets_the_capacity_of_a_noisy_agent(capacity):
    rng = random.Random(capacity)
    result = simulate_ramp(lambda concurrency, _: rng.gauss(700, 80) + 600 * (concurrency > capacity))
    assert result.knee.by == "latency"
    assert capacity - 5 <= result.knee.holds <= capacity < result.knee.gives_way <= capacity + 5


def test_a_knee_in_the_tail_alone_is_found():
    rng = random.Random(1)
    result = simulate_ramp(lambda concurrency, _: 700 + 2000 * (concurrency > 30 and rng.random() < 0.25))
    assert 25 <= result.knee.holds <= 35


def test_an_agent_that_is_only_erratic_has_no_knee():
    for seed in range(12):
        rng = random.Random(seed)
        result = simulate_ramp(
            lambda *_, rng=rng: rng.lognormvariate(6.5, 0.4),
            finding=lambda _, rng=rng: ("no_reply", "fail") if rng.random() < 0.05 else None,
            max_concurrency=36,
        )
        assert result.knee is None, seed


def test_constant_latency_has_no_knee_and_passes():
    result = simulate_ramp(latency_p95_ms=800)
    assert (
        result.conclusion.startswith("No knee up to 60 calls")
        and compute_load_verdict(result, is_complete=True) == "pass"
    )
    assert compute_load_verdict(result, is_complete=False) == "error"
    assert (
        sum(level.calls for level in result.levels)
        == sum(bucket.calls for bucket in result.timeline)
        == result.calls
    )
    assert max(bucket.live for bucket in result.timeline) == result.most_live == 60


def test_a_turn_that_is_always_slow_is_no_knee():
    assert simulate_ramp(lambda _, step: 2000 if step == 2 else 500).knee is None


def test_a_temporary_slowdown_is_no_knee():
    result = simulate_ramp(lambda concurrency, _: 1500 if 20 < concurrency <= 35 else 700)
    assert result.knee is None and "not steadily" in result.conclusion


def test_scheduling_lag_is_excluded_from_the_knee_limits_and_metrics():
    result = simulate_ramp(lag=lambda concurrency: 180 if concurrency > 30 else 1, latency_p95_ms=800)
    assert result.knee is None
    assert "up to 30 calls" in result.conclusion and "the rig itself ran too late" in result.conclusion
    assert result.latency_ms.max == 701 and result.doubtful_replies > result.latency_ms.count
    assert (get_limit_outcomes(result)["latency_p95_ms"], compute_load_verdict(result, is_complete=True)) == (
        "not_checked",
        "error",
    )


def test_lag_does_not_hide_a_larger_slowdown():
    result = simulate_ramp(
        lambda concurrency, _: 700 + 900 * (concurrency > 30), lag=lambda _: 40, latency_p95_ms=1000
    )
    assert (result.knee.holds, compute_load_verdict(result, is_complete=True)) == (30, "fail")


def test_failures_have_a_knee_and_the_rigs_errors_do_not():
    failing = simulate_ramp(finding=lambda concurrency: ("no_reply", "fail") if concurrency > 40 else None)
    assert (failing.knee.by, failing.failures) == ("failures", {"no_reply": failing.failed})
    assert 30 < failing.knee.holds <= 40 < failing.knee.gives_way <= 45
    erring = simulate_ramp(finding=lambda concurrency: ("rig_error", "error") if concurrency > 40 else None)
    assert (erring.knee, compute_load_verdict(erring, is_complete=True)) == (None, "error")


@pytest.mark.parametrize(
    ("kind", "failure_rate", "verdict"),
    [("no_reply", 0, "fail"), ("no_reply", 0.5, "warn"), ("forbidden_phrase", 0.5, "fail")],
)
def test_failure_rate_allows_failures_except_hard_gates(kind, failure_rate, verdict):
    result = simulate_ramp(
        finding=lambda concurrency: (kind, "fail") if concurrency == 5 else None,
        max_concurrency=12,
        failure_rate=failure_rate,
    )
    assert result.failed and compute_load_verdict(result, is_complete=True) == verdict


def test_a_test_in_which_no_call_ended_checks_nothing_and_can_be_shown():
    result = compute_load_result(Load(calls=5, latency_p95_ms=900), LoadSamples(START_TIME), 0)
    assert get_limit_outcomes(result) == {"latency_p95_ms": "not_checked", "failure_rate": "not_checked"}
    console = Console(record=True, file=StringIO(), width=120)
    console.print(*describe_load(result))
    assert "No knee is named" in console.export_text()


@pytest.mark.parametrize(
    ("limit_ms", "rig_limit", "expected_problems"),
    [
        (800, None, {}),
        (600, None, {"latency_p95_ms": "failure"}),
        (700, None, {"latency_p95_ms": "error"}),
        (800, "The rig was the limit.", {"(the load)": "error"}),
    ],
)
def test_junit_reports_each_load_limit(limit_ms, rig_limit, expected_problems):
    result = simulate_ramp(
        finding=lambda concurrency: ("no_reply", "fail") if concurrency > 8 else None,
        max_concurrency=10,
        latency_p95_ms=limit_ms,
        failure_rate=0.5,
    )
    result.rig_limit = rig_limit
    fields = {
        "id": "r",
        "suite": "s",
        "agent": "a",
        "transport": "twilio",
        "seed": 0,
        "started_at": START_TIME,
    }
    verdict = compute_load_verdict(result, is_complete=not rig_limit)
    run = Run.model_construct(**fields, status="finished", verdict=verdict, load=result)
    cases = {case.get("name"): case[0].tag for case in fromstring(render_junit_xml(run)).iter("testcase")}
    assert (
        result.failed
        and cases == {"latency_p95_ms": "system-out", "failure_rate": "system-out"} | expected_problems
    )


@pytest.mark.parametrize("extra_ms", [0, 600])
def test_replies_that_call_tools_have_a_knee_too_but_no_part_in_the_limits(extra_ms):
    tools = [ToolCall(name="add", status=200, valid=True, step=step) for step in range(3)]
    result = simulate_ramp(
        lambda concurrency, _: 700 + extra_ms * (concurrency > 15),
        max_concurrency=30,
        tools=tools,
        latency_p95_ms=5000,
    )
    assert ("latency with tools went from" if extra_ms else "No knee up to") in result.conclusion
    assert result.latency_ms is None and get_limit_outcomes(result)["latency_p95_ms"] == "not_checked"
