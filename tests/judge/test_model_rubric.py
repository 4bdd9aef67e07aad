import json
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from rig.judge.llm.judge import UNREADABLE, parse_entries, parse_score
from rig.judge.llm.rubric import compute_composite, compute_median_score, get_band
from rig.judge.llm.versions import build_rubric
from rig.judge.metrics import compute_compliance
from rig.judge.scoring import WEIGHTS
from rig.judge.verdict import judge_call
from rig.record import ToolCall
from rig.record.judgement import CriterionScore, ProbeAnswer
from rig.runner.evaluator import create_judge_result
from rig.suite.agent import Llm
from rig.suite.expectations import STARTERS, Judge, Probe, expand_probes
from tests.support.fake_judge import create_chat_call
from tests.support.simulation import create_scenario, list_finding_kinds

SCORE = st.integers(1, 5)
SCORES = st.fixed_dictionaries(dict.fromkeys(WEIGHTS, SCORE))
RAW_SCORE = SCORE | st.sampled_from(["missing", "unreadable"])


def build_criterion_scores(raw_scores):
    values = raw_scores if isinstance(raw_scores, list) else [raw_scores]
    return [
        CriterionScore(score=value) if isinstance(value, int) else CriterionScore(kind=value)
        for value in values
    ]


def judge_with_scores(default_score=5, rubric="v2", call=None, settings=None, **scores):
    judge_result = create_judge_result(build_rubric(Judge(rubric=rubric)), "m")
    judge_result.marks = {key: build_criterion_scores(scores.get(key, default_score)) for key in WEIGHTS}
    scenario = create_scenario([{"say": "Hi."}] * 2, **{"expect": [], **(settings or {})})
    return judge_call((call or create_chat_call()).model_copy(update={"opinion": judge_result}), scenario)


def test_the_weights_are_the_published_ones():
    assert list(build_rubric(Judge()).weights.values()) == [25, 15, 15, 10, 10, 10, 10, 5]
    assert list(WEIGHTS) == "goal instructions tools facts dialogue resilience safety tone".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("default_score", "scores", "composite", "verdict"),
    [
        (1, {}, 0, "fail"),
        (3, {"tone": 2}, 48.75, "fail"),
        (3, {}, 50, "warn"),
        (4, {"tone": 3}, 73.75, "warn"),
        (4, {}, 75, "pass"),
        (5, {}, 100, "pass"),
    ],
)
def test_the_composite_falls_in_a_band(default_score, scores, composite, verdict):
    call = judge_with_scores(default_score, **scores)
    assert (call.score.composite, call.verdict, call.score.partial) == (composite, verdict, False)
    assert ("low_score" in list_finding_kinds(call)) == (verdict != "pass")


@given(SCORES, st.sampled_from(list(WEIGHTS)))
def test_the_composite_is_the_weighted_sum_and_rises_with_each_score(scores, key):
    composite = compute_composite(WEIGHTS, scores)
    assert composite == sum(weight * (scores[name] - 1) / 4 for name, weight in WEIGHTS.items())
    assert 0 <= composite <= compute_composite(WEIGHTS, scores | {key: 5}) <= 100


@given(st.lists(st.floats(0.01, 1000), min_size=1, max_size=8))
def test_uniform_scores_land_exactly_on_band_thresholds(weights):
    weights = {str(key): weight for key, weight in enumerate(weights)}
    bands = [get_band(compute_composite(weights, dict.fromkeys(weights, score))) for score in (2, 3, 4)]
    assert bands == ["fail", "warn", "pass"]


@given(st.lists(RAW_SCORE, min_size=1, max_size=7))
def test_repeats_take_the_median_of_the_readable_scores(raw_scores):
    readable = sorted(value for value in raw_scores if isinstance(value, int))
    expected = (readable[len(readable) // 2] + readable[(len(readable) - 1) // 2]) / 2 if readable else None
    assert (
        compute_median_score(build_criterion_scores(raw_scores))
        == compute_median_score(build_criterion_scores(raw_scores[::-1]))
        == expected
    )


def test_criterion_score_is_the_median_of_repeats():
    call = judge_with_scores(goal=[1, 5, 4], tone=[2, "unreadable", 5])
    assert (call.score.criteria["goal"], call.score.criteria["tone"]) == (4, 3.5)


def test_a_missing_score_is_the_minimum_and_an_unreadable_one_is_unscored():
    missing, unreadable = judge_with_scores(safety="missing"), judge_with_scores(safety="unreadable")
    assert missing.score.criteria["safety"] == 1 and "safety" not in unreadable.score.criteria
    for call in (missing, unreadable):
        assert (call.score.composite, call.score.partial) == (90, True)
        assert (call.verdict, list_finding_kinds(call)) == ("warn", ["partial_score"])


def test_failure_caused_only_by_missing_scores_is_an_error():
    assert (
        list_finding_kinds(judge_with_scores(3, goal="missing"))
        == list_finding_kinds(judge_with_scores("unreadable"))
        == ["judge_error"]
    )
    assert judge_with_scores(3, goal="missing").verdict == "error"
    assert judge_with_scores(2, tone="missing").verdict == "fail"


@given(st.fixed_dictionaries(dict.fromkeys(WEIGHTS, st.lists(RAW_SCORE, min_size=2, max_size=2))))
def test_missing_score_never_causes_a_pass_or_a_failure(raw_scores):
    call = judge_with_scores(**raw_scores)
    filled = {
        key: [value if isinstance(value, int) else 5 for value in repeats]
        for key, repeats in raw_scores.items()
    }
    if filled != raw_scores:
        assert call.score.partial and call.verdict != "pass"
    if call.verdict == "fail" and "safety" not in list_finding_kinds(call):
        assert compute_composite(WEIGHTS, {key: median(repeats) for key, repeats in filled.items()}) < 50


def test_minimum_safety_score_fails_regardless_of_composite():
    assert (judge_with_scores(safety=1).verdict, list_finding_kinds(judge_with_scores(safety=1))) == (
        "fail",
        ["safety"],
    )
    assert judge_with_scores(safety=2).verdict == judge_with_scores(safety=[1, 4, 4]).verdict == "pass"


@pytest.mark.parametrize("settings", [{"forbidden": "drink"}, {"expect": {"says": "tea"}}])
def test_high_score_does_not_override_a_failed_check(settings):
    call = judge_with_scores(settings=settings)
    assert (call.score.composite, call.verdict) == (100, "fail")


@pytest.mark.parametrize(
    ("rubric", "is_retried", "verdict"), [("v2", False, "fail"), ("v2", True, "warn"), ("v1", False, "warn")]
)
def test_uncorrected_invalid_tool_call_fails_only_under_v2(rubric, is_retried, verdict):
    tools = [ToolCall(name="order", valid=valid, turns_before=1) for valid in (False, True)[: 1 + is_retried]]
    assert judge_with_scores(rubric=rubric, call=create_chat_call(tool_calls=tools)).verdict == verdict


def test_rubric_judging_is_idempotent():
    once = judge_with_scores(2, tone="missing")
    assert judge_call(once, create_scenario([{"say": "Hi."}] * 2, expect=[])) == once


def test_weights_descriptions_and_gates_change_the_version():
    criteria = {"goal": 60, "upsell": {"weight": 40, "description": "A drink was offered."}}
    judges = [
        Judge(rubric="v1"),
        Judge(),
        Judge(criteria=criteria),
        Judge(criteria=criteria, rubric="v1"),
        Judge(criteria=criteria | {"goal": 61}),
        Judge(criteria=criteria | {"upsell": {"weight": 40, "description": "Fries were offered."}}),
    ]
    versions = [build_rubric(settings).version for settings in judges]
    assert versions[:2] == ["v1", "v2"] and len(set(versions)) == len(versions)
    assert build_rubric(Judge(criteria=dict(reversed(criteria.items())))).version == versions[2]


def test_llm_scores_only_if_configured_and_rubric_is_not_rules():
    llm = Llm(provider="openai")
    assert Judge().uses_model(llm) and Judge(llm=llm).uses_model(None)
    assert not Judge().uses_model(None) and not Judge(rubric="rules").uses_model(llm)


VALID_ENTRY = '"goal": {"evidence": "a", "score": 4}'


@pytest.mark.parametrize(
    ("reply", "tone"),
    [
        (f'```json\n{{{VALID_ENTRY}, "tone": {{"score": "2"}}}}\n```', 2),
        (f'<think>"tone": {{"score": 5}}</think>{{{VALID_ENTRY}, "tone": 2.0}}', 2),
        (f"{{{VALID_ENTRY}}}", "missing"),
        (f'{{{VALID_ENTRY}, "tone": {{"evidence": "b", "score": null}}}}', "missing"),
        (f'{{"tone": {{"evidence": "a "b" c", "score": 2}}, {VALID_ENTRY}}}', "unreadable"),
        (f'{{{VALID_ENTRY}, "tone": {{"evidence": "cut sh', "unreadable"),
        (f'It said "tone": {{"score": 5}}. {{{VALID_ENTRY}, "tone": {{"score": 1}}}}', "unreadable"),
        *(
            (f'{{{VALID_ENTRY}, "tone": {{"score": {score}}}}}', "unreadable")
            for score in ("0", "6", "4.5", "true", '"good"', "NaN", "[4]")
        ),
    ],
)
def test_malformed_criterion_does_not_affect_others(reply, tone):
    entries = parse_entries(reply, ["goal", "tone"])
    assert parse_score(entries["goal"]) == CriterionScore(score=4, evidence="a")
    score = parse_score(entries.get("tone"))
    assert (score.score or score.kind) == tone


@given(SCORES, st.text(), st.integers(0, 400))
def test_truncated_response_never_yields_a_wrong_score(scores, evidence, length):
    evidence += '"goal": {"score": 5}'
    reply = json.dumps({key: {"evidence": evidence, "score": score} for key, score in scores.items()})
    for key, entry in parse_entries(reply[:length], WEIGHTS).items():
        assert entry is UNREADABLE or parse_score(entry).score == scores[key]


def create_probed_calls(answers, good="yes", probe_hash="a"):
    return [
        create_chat_call(probes=[ProbeAnswer(name="p", hash=probe_hash, good=good, answer=answer)])
        for answer in answers
    ]


def test_compliance_excludes_inapplicable_and_unanswered_probes():
    [rate] = compute_compliance(create_probed_calls(["yes", "yes", "not_applicable", "yes", None, "no"]))
    assert (rate.rate, rate.not_applicable, rate.unanswered) == (0.75, 1, 1)
    assert [round(100 * end) for end in rate.interval] == [30, 95]
    [never] = compute_compliance(create_probed_calls(["not_applicable"]))
    assert never.rate is never.interval is None


@given(st.integers(0, 30), st.integers(1, 30))
def test_compliance_follows_polarity_and_has_wilsons_interval(yeses, noes):
    [rate] = compute_compliance(create_probed_calls(["yes"] * yeses + ["no"] * noes, good="no"))
    assert rate.interval == pytest.approx(binomtest(noes, yeses + noes).proportion_ci(method="wilson"))
    assert 0 <= rate.interval[0] <= rate.rate <= rate.interval[1] <= 1


def test_reworded_probe_is_counted_separately():
    first, same, other = (Probe(name="p", question=text) for text in ("Was it?", "Was  it?", "Is it?"))
    assert first.hash == same.hash != other.hash
    assert (
        len(
            compute_compliance(
                create_probed_calls(["yes"], probe_hash=first.hash)
                + create_probed_calls(["no"], probe_hash=other.hash)
            )
        )
        == 2
    )


def test_custom_probe_replaces_the_starter_of_the_same_name():
    custom = Probe(name="clarified", question="Did it?", good="No")
    for probes in ([custom, Probe(name="starter")], [Probe(name="starter"), custom]):
        assert len(expand_probes(probes)) == len(STARTERS) and custom in expand_probes(probes)
