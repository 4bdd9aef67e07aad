import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from rig.errors import BadInput
from rig.production.erasure import forget_calls
from rig.quality.calculation import Period, build_overview, compute_quality, list_periods_with_calls
from rig.stats import compute_percentile, compute_wilson_interval
from rig.store.production import rate_call
from tests.support.production_calls import NOON, build_production_call, store_calls

Q4 = Period.parse("2026-Q4")
INTENTS = '[quality.intents]\nrefund = ["money back", "refund"]\nhours = "are you open"\n'


def get_counts(rate):
    return rate and (rate.count, rate.of)


def test_each_metric_has_expected_numerator_and_denominator(store, configure):
    store_calls(
        store,
        build_production_call("I want my MONEY back!", "Done.", rating="positive"),
        build_production_call("Are you open?", "Yes.", rating="negative"),
        build_production_call("Refund. Get me a human.", "No."),
        build_production_call(ended="transfer", agent="other"),
        build_production_call("Refundable?", "I'll transfer you now.", ended="unknown"),
        build_production_call(ended="error"),
        build_production_call(None, None, ended="unknown"),
        build_production_call("Haluan puhua ihmiselle", "Ei.", language="fi"),
    )
    overview = build_overview(store, configure(INTENTS + "[report]\ntarget = 0.5"), Q4)
    project = overview.project
    assert project.calls == 8
    assert get_counts(project.no_person_asked) == (3, 6)
    assert (project.no_person_asked.low, project.no_person_asked.high) == compute_wilson_interval(3, 6)
    assert overview.is_target_met
    assert get_counts(project.handed_off) == (2, 7)
    assert get_counts(project.resolved) == (1, 6)
    assert get_counts(project.negative_ratings) == (1, 2)
    assert get_counts(project.intent_matched) == (3, 7)
    assert (project.top_topic, get_counts(project.intents["refund"])) == ("refund", (2, 7))
    assert [(quality.agent, quality.calls) for quality in overview.agents] == [("bot", 7), ("other", 1)]
    assert set(project.not_measured) == {"supported", "hallucinated", "sentiment", "latency"}
    assert project.supported is project.sentiment is None

    finnish = configure('[quality]\nperson_phrases = "puhua ihmiselle"\n[report]\ntarget = 0.5')
    overview = build_overview(store, finnish, Q4)
    assert (get_counts(overview.project.no_person_asked), overview.is_target_met) == ((3, 7), False)


def test_periods_follow_the_time_zone(store, configure):
    boundary = datetime(2027, 1, 1, 5, tzinfo=UTC)
    store_calls(
        store, build_production_call(at=boundary - timedelta(seconds=1)), build_production_call(at=boundary)
    )
    assert build_overview(store, configure(), Q4).project.calls == 0
    overview = build_overview(store, configure('[project]\ntimezone = "america/new york"'), Q4, now=boundary)
    assert (overview.project.calls, len(overview.trend), overview.trend[-1].calls) == (1, 92, 1)
    assert overview.trend[31].until - overview.trend[31].since == timedelta(hours=25)
    store_calls(store, build_production_call(at=boundary.replace(year=2065)))
    names = [period.name for period in list_periods_with_calls(store, ZoneInfo("America/New_York"), boundary)]
    assert names == ["2027-01", "2026-12", "2027-Q1", "2026-Q4"]
    assert Period.parse("2027-q1").previous == Q4
    for name in ("2026-13", "2026-Q5", "2026", "Q4", "0000-01"):
        with pytest.raises(BadInput, match="invalid period"):
            Period.parse(name)


def test_any_window_matches_direct_count(store, configure):
    rng, settings = random.Random(1), configure('[project]\ntimezone = "Asia/Kathmandu"')

    def sample_time():
        return NOON + timedelta(hours=rng.randrange(120), minutes=15)

    def sample_call():
        ended, agent = rng.choice(("transfer", "hang_up")), rng.choice("ab")
        return build_production_call(
            at=sample_time(), agent=agent, ended=ended, latency_ms=rng.randrange(3000)
        )

    calls = []
    for _ in range(15):
        calls += store_calls(store, *(sample_call() for _ in range(8)))
        (since, until), agent = sorted((sample_time(), sample_time())), rng.choice(("a", None))
        within = [
            call for call in calls if since <= call.started_at < until and agent in (None, call.origin.agent)
        ]
        quality = compute_quality(store, settings, since, until, agent)
        assert quality.calls == len(within)
        if within:
            assert quality.handed_off.count == sum(call.ended.reason == "transfer" for call in within)
            assert quality.latency.p95_ms == pytest.approx(
                compute_percentile([call.latencies_ms[0] for call in within], 95), abs=0.06
            )


def test_changes_invalidate_cache_and_erased_call_retains_counts(store, configure):
    def compute_project_quality(text=INTENTS):
        return build_overview(store, configure(text), Q4).project

    [retained] = store_calls(store, build_production_call("A refund, please.", "Done."))
    assert get_counts(compute_project_quality().intent_matched) == (1, 1)
    rate_call(store, retained.id, "negative")
    assert get_counts(compute_project_quality().negative_ratings) == (1, 1)

    [erased] = store_calls(store, build_production_call("Zebulon here. A refund, or get me a human.", "No."))
    forget_calls([erased.id])
    assert (
        get_counts(compute_project_quality().no_person_asked),
        get_counts(compute_project_quality().intent_matched),
    ) == ((1, 2), (2, 2))
    assert not any(b"zebulon" in path.read_bytes().lower() for path in store.home.glob("rig.db*"))

    changed = compute_project_quality('[quality.intents]\nrefund = "money back"')
    assert (get_counts(changed.no_person_asked), get_counts(changed.intent_matched)) == ((1, 2), (0, 1))
    assert "matched against other intents, left out of those: 1." in changed.notes[0]


def test_read_limit_selects_newest_calls(store, configure):
    endings = ["hang_up"] * 3 + ["transfer"] * 3
    store_calls(
        store,
        *(
            build_production_call(at=NOON + timedelta(hours=7 * n), ended=ending)
            for n, ending in enumerate(endings)
        ),
    )
    assert not build_overview(store, configure("[quality]\nread_limit = 6"), Q4).project.is_limited
    overview = build_overview(store, configure("[quality]\nread_limit = 3"), Q4)
    for quality in (overview.project, *overview.agents):
        assert (quality.is_limited, get_counts(quality.handed_off)) == (True, (3, 3))
    assert [day.is_limited for day in overview.trend if day.calls] == [True]
