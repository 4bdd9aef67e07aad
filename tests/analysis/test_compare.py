import json
import random
from pathlib import Path

import pytest

from rig.analysis.alignment import summarize_call, summarize_run
from rig.analysis.compare import build_comparison, build_llm_summary
from rig.errors import BadInput
from rig.record import Ending, Expectation, Finding, Run, Score, ToolCall
from rig.record.call import Caller
from rig.record.comparison import Comparison
from rig.record.judgement import JudgeResult, ProbeAnswer
from tests.support.runs import compare_sides, create_call, create_repeats, create_run


def get_significant_verdicts(comparison):
    return {
        (difference.metric, difference.persona or difference.scenario or difference.probe): difference.verdict
        for difference in comparison.differences
        if difference.verdict != "unclear"
    }


def test_each_run_gets_a_scorecard_and_one_for_each_persona_type():
    busy, confused = Caller(type="busy"), Caller(type="confused")
    calls = [
        create_call("a", "pass", 100, latencies=[400, 600], caller=busy),
        create_call("b", "warn", 80, latencies=[800], caller=busy),
        create_call(
            "c", "fail", 30, caller=confused, findings=[Finding(kind="says", severity="fail", message="")] * 2
        ),
    ]
    first = compare_sides(calls, calls).runs[0]
    card = first.scorecard
    assert (card.calls, card.pass_rate.hits, card.score, card.findings) == (3, 2, 70, {"says": 1})
    assert (card.latency_ms.p50, card.latency_ms.p95, card.stop_ms) == (600, 780, None)
    assert {name: scorecard.score for name, scorecard in first.by_persona.items()} == {
        "busy": 90,
        "confused": 30,
    }


def test_scenarios_are_sorted_by_score_range():
    scores = {"narrow": (80, 70, 75), "wide": (50, 95, 20), "level": (60, 60, 60)}
    comparison = compare_sides(
        *([create_call(name, score=run_scores[n]) for name, run_scores in scores.items()] for n in range(3))
    )
    assert [(row.id, row.spread) for row in comparison.scenarios] == [
        ("wide", 75),
        ("narrow", 10),
        ("level", 0),
    ]


def test_range_uses_pass_percentage_without_scores():
    assert compare_sides(create_repeats("a", 4, 0), create_repeats("a", 1, 3)).scenarios[0].spread == 75


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ([], "not in B"),
        ([create_call("odd", "fail", 0, scenario_hash="edited")], "edited between the runs"),
        ([create_call("odd", "error", 0)], "only the rig's own errors in B"),
    ],
)
def test_scenario_missing_from_one_run_is_not_comparable(other, why):
    comparison = compare_sides(
        [create_call("odd", score=100), create_call(score=60)], [*other, create_call(score=60)]
    )
    row = comparison.scenarios[-1]
    assert (row.id, row.comparable, row.why_not, row.spread, row.divergence) == (
        "odd",
        False,
        why,
        None,
        None,
    )
    assert [run.scorecard.score for run in comparison.runs] == [60, 60]
    assert [difference.change for difference in comparison.differences] == [0, 0]
    assert "1 of 2" in comparison.notes[0]


def test_runs_with_nothing_in_common_get_scorecards_and_no_verdict():
    comparison = compare_sides(create_repeats("a", 30, 0), create_repeats("b", 0, 30))
    assert [run.scorecard.pass_rate.hits for run in comparison.runs] == [30, 0]
    assert (comparison.differences, comparison.scenarios[0].outcomes[1]) == ([], None)


def test_production_calls_are_compared_unpaired():
    def build_production_run(name, verdict):
        calls = [
            create_call(f"{name}{n}", verdict).model_copy(update={"source": "imported"}) for n in range(20)
        ]
        return create_run(calls)

    assert get_significant_verdicts(
        compare_sides(build_production_run("a", "pass"), build_production_run("b", "fail"))
    ) == {("pass_rate", None): "worse"}


def test_rig_errors_do_not_count_as_failures():
    valid_calls = create_repeats("a", 20, 0, score=90, latencies=[500])
    comparison = compare_sides(
        valid_calls, valid_calls + [create_call("a", "error", 0, latencies=[9000])] * 20
    )
    card = comparison.runs[1].scorecard
    assert (card.errors, card.pass_rate.share, card.score, card.latency_ms.p95) == (20, 1, 90, 500)
    assert not comparison.regressed and not comparison.scenarios[0].outcomes[1].flaky


def test_skipping_failed_check_is_not_an_improvement():
    def build_expectations(outcome):
        return [Expectation(kind="says", outcome=outcome, reason="", expected="says: cola")]

    failing = create_repeats("a", 0, 10, expectations=build_expectations("fail"))
    unchecked = compare_sides(
        failing, [create_call("a", "warn", expectations=build_expectations("not_checked"))] * 10
    )
    assert (get_significant_verdicts(unchecked), unchecked.scenarios[0].comparable) == ({}, False)
    recovered = compare_sides(failing, create_repeats("a", 10, 0, expectations=build_expectations("pass")))
    assert get_significant_verdicts(recovered) == {("pass_rate", None): "better"}


def test_rubric_versions_are_never_mixed():
    with pytest.raises(BadInput, match=r"one rubric version.*has v1.*has v2"):
        compare_sides([create_call(score=50, rubric="v1")], [create_call(score=50, rubric="v2")])
    with pytest.raises(BadInput, match="one rubric version"):
        compare_sides([create_call(score=50)], [create_call(score=50, rubric="v2")])


def test_llm_rubric_counts_only_complete_scores():
    partial = create_call().model_copy(update={"score": Score(rubric="v2", composite=10, partial=True)})
    unjudged = create_call(verdict="fail", score=20)
    unreachable = create_call(verdict="fail", score=0, ended=Ending(by="agent", reason="unreachable"))
    judged = create_call(score=80, rubric="v2")
    comparison = compare_sides([judged, partial, unjudged], [judged, unreachable], [unreachable])
    assert (comparison.rubric, [run.scorecard.score for run in comparison.runs]) == ("v2", [80, 40, 0])


def test_judge_outage_is_not_a_rubric_mismatch():
    unjudged = create_call(verdict="fail", score=20, opinion=JudgeResult(rubric="v2", failure="was down"))
    assert compare_sides([create_call(score=80, rubric="v2")], [unjudged]).runs[1].scorecard.score is None


def test_flaky_means_that_repeats_of_one_cell_disagree():
    by_cell = [
        create_call("cells", "pass", variant={"snr_db": 30}),
        create_call("cells", "fail", variant={"snr_db": 0}),
    ]
    calls = [*create_repeats("flaky", 3, 1), *create_repeats("broken", 0, 4), *by_cell]
    comparison = compare_sides(calls, calls)
    assert [row.id for row in comparison.scenarios if row.outcomes[0].flaky] == ["flaky"]
    assert "Flaky in B: flaky." in comparison.analysis.text


def test_divergence_uses_contrasting_calls_of_best_and_worst_runs():
    def build_calls(score, *verdicts):
        words = {"pass": "Here it is", "fail": "No such luck"}
        return [
            create_call("a", verdict, score, says=["Hi", words[verdict]], repeat=n)
            for n, verdict in enumerate(verdicts)
        ]

    worst, best = build_calls(40, "pass", "fail"), build_calls(90, "pass", "pass")
    divergence = compare_sides(build_calls(60, "pass", "pass"), worst, best).scenarios[0].divergence
    assert [(compared_call.run, compared_call.call) for compared_call in divergence.calls] == [
        ("B", worst[1].id),
        ("C", best[1].id),
    ]
    assert (divergence.turn, divergence.reason) == (1, "wording")


def build_probed_calls(answers, wording="h1", good="yes"):
    return [
        create_call(probes=[ProbeAnswer(name="why", hash=wording, answer=answer, good=good)])
        for answer in answers
    ]


def test_probe_compliance_excludes_inapplicable_answers():
    answers = ["no", "no", "no", "yes", "not_applicable", None]
    rate = (
        compare_sides(build_probed_calls(answers, good="no"), build_probed_calls(answers, good="no"))
        .probes[0]
        .compliance[0]
    )
    assert (rate.hits, rate.total, round(rate.low, 2), round(rate.high, 2)) == (3, 4, 0.30, 0.95)


def test_a_probe_is_compared_only_while_its_wording_is_the_same():
    assert get_significant_verdicts(
        compare_sides(build_probed_calls(["yes"] * 9), build_probed_calls(["no"] * 9))
    ) == {("probe", "why"): "worse"}
    reworded = compare_sides(build_probed_calls(["yes"] * 9), build_probed_calls(["no"] * 9, "h2"))
    assert (reworded.probes[0].comparable, get_significant_verdicts(reworded)) == (False, {})


def test_one_new_failure_is_reported_and_five_are_a_regression():
    once = compare_sides(create_repeats("a", 2, 0), create_repeats("a", 1, 1))
    assert not once.regressed
    assert "Failing only in B: a." in once.analysis.text and "--repeat" in once.analysis.text
    steady = create_repeats("b", 5, 0)
    assert compare_sides(create_repeats("a", 5, 0) + steady, create_repeats("a", 0, 5) + steady).regressed


def test_persona_regression_is_not_offset_by_another_persona():
    def build_calls(busy, confused):
        return create_repeats("a", *busy, caller=Caller(type="busy")) + create_repeats(
            "b", *confused, caller=Caller(type="confused")
        )

    comparison = compare_sides(build_calls((10, 0), (0, 10)), build_calls((0, 10), (10, 0)))
    assert get_significant_verdicts(comparison) == {
        ("pass_rate", "busy"): "worse",
        ("pass_rate", "a"): "worse",
        ("pass_rate", "confused"): "better",
        ("pass_rate", "b"): "better",
    }
    assert "worse than A in pass rate with busy callers" in comparison.analysis.text


def test_unequal_repeat_counts_cause_no_difference():
    easy, hard = {"latencies": [400]}, {"latencies": [2000]}
    mostly_easy = create_repeats("easy", 30, 0, **easy) + create_repeats("hard", 0, 3, **hard)
    mostly_hard = create_repeats("easy", 3, 0, **easy) + create_repeats("hard", 0, 30, **hard)
    assert [difference.change for difference in compare_sides(mostly_easy, mostly_hard).differences] == [0, 0]


def build_timed_calls(rng, added_ms=0, call_sigma_ms=0):
    offsets_ms = [rng.gauss(added_ms, call_sigma_ms) for _ in range(10)]
    return [
        create_call(f"s{n}", latencies=[rng.lognormvariate(6.65, 0.246) + offset_ms for _ in range(5)])
        for n, offset_ms in enumerate(offsets_ms)
    ]


def test_latency_test_has_low_false_positive_rate_and_high_power():
    rng = random.Random(0)
    assert (
        sum(
            compare_sides(build_timed_calls(rng, 0, 150), build_timed_calls(rng, 0, 150)).regressed
            for _ in range(100)
        )
        <= 5
    )
    assert (
        sum(compare_sides(build_timed_calls(rng), build_timed_calls(rng, 150)).regressed for _ in range(100))
        >= 88
    )


def test_latency_change_below_measurement_accuracy_is_not_significant():
    def compute_change(added_ms):
        old, new = ([create_call(latencies=[700 + n / 10 + ms]) for n in range(5)] for ms in (0, added_ms))
        latency = compare_sides(old, new).differences[-1]
        return round(latency.change), latency.verdict

    assert [compute_change(ms) for ms in (150, -150, 4)] == [(150, "worse"), (-150, "better"), (4, "unclear")]


def test_one_call_per_run_gives_no_interval():
    latency = compare_sides(
        [create_call(latencies=[500] * 50)], [create_call(latencies=[900] * 50)]
    ).differences[-1]
    assert (latency.change, latency.low, latency.verdict) == (400, None, "unclear")


def test_alpha_is_divided_among_runs():
    calls = create_repeats("a", 1, 1, latencies=[500])
    assert [difference.confidence for difference in compare_sides(calls, calls).differences] == [0.98, 0.95]
    assert [difference.confidence for difference in compare_sides(calls, calls, calls).differences] == [
        0.99,
        0.975,
    ] * 2


def test_small_sample_latency_reuses_alpha_of_constant_pass_rate():
    few, many = (create_repeats("a", number, 0, latencies=[500]) for number in (7, 8))
    assert [compare_sides(calls, calls).differences[-1].confidence for calls in (few, many)] == [0.93, 0.95]


def test_asr_error_in_one_repeat_does_not_hide_systematic_divergence():
    def build_calls(verdict, last, *middles):
        return [
            create_call("a", verdict, says=["Hi", text, "Yes", last], repeat=n)
            for n, text in enumerate(middles)
        ]

    comparison = compare_sides(
        build_calls("pass", "Ten", "Got it", "Got it"), build_calls("fail", "Six", "Gotta", "Got it")
    )
    assert comparison.scenarios[0].divergence.turn == 3


def test_llm_summary_is_deterministic_and_omits_transcripts():
    def build_summary():
        return build_llm_summary(
            compare_sides(*([create_call(score=n, says=[f"secret {n}"])] for n in (90, 40)))
        )

    assert (
        build_summary() == build_summary()
        and "secret" not in build_summary()
        and "mean score 40" in build_summary()
    )


def test_call_summary_times_match_record():
    record = create_call(latencies=[100, 200, 300], tool_calls=[ToolCall(name="t", step=1)])
    record.turns[0].stop_ms, record.turns[2].stop_ms, record.turns[2].stop_is_doubtful = 50, 60, True
    summary = summarize_call(json.loads(record.model_dump_json()))
    assert [summary.latency_ms, summary.tool_latency_ms, summary.stop_ms] == [[100, 300], [200], [50]]
    assert [record.latencies_ms, record.tool_latencies_ms, record.stops_ms] == [[100, 300], [200], [50]]


def test_format_1_run_compares_and_result_round_trips():
    stored = json.loads((Path(__file__).parents[1] / "store/format-1.json").read_text())
    side = summarize_run(Run.model_validate(stored), map(json.dumps, stored["calls"]))
    comparison = build_comparison([side, side])
    assert comparison.scenarios[0].comparable and not comparison.regressed
    assert Comparison.model_validate_json(comparison.model_dump_json()) == comparison
