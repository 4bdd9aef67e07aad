"""A timing check is inconclusive when its limit is within the measurement's uncertainty."""

from datetime import UTC, datetime

import pytest

from rig.judge.base import CheckScope
from rig.judge.checks.timing import check_answer_latency, check_barge_in_stop, check_dead_air, check_latency
from rig.record import Call, Ending, Turn
from tests.support.simulation import create_scenario


def create_scope(uncertainty_ms):
    """The agent stops 800 ms into an interruption, and answers it 800 ms after its end."""
    turns = [
        Turn(speaker="caller", text="Hi.", start_ms=0, end_ms=500, step=0),
        Turn(speaker="agent", text="So.", start_ms=700, end_ms=3800, step=0, latency_ms=200, stop_ms=800),
        Turn(speaker="caller", text="Wait.", start_ms=3000, end_ms=5000, step=1),
        Turn(speaker="agent", text="Yes?", start_ms=5800, end_ms=7000, step=1, latency_ms=800),
    ]
    turns[1].stop_doubt_ms = turns[3].latency_doubt_ms = uncertainty_ms
    call = Call(
        ended=Ending(by="caller", reason="script_done"),
        id="c",
        scenario="s",
        scenario_hash="",
        started_at=datetime.now(UTC),
        source="imported",
        turns=turns,
    )
    return CheckScope(call, create_scenario([{"say": "Hi."}, {"say": "Wait."}]))


def check_max_latency(scope, limit_ms):
    return check_latency(scope, limit_ms, rank=100)


@pytest.mark.parametrize(
    "check", [check_max_latency, check_answer_latency, check_dead_air, check_barge_in_stop]
)
def test_limit_within_the_uncertainty_is_not_checked(check):
    def get_outcomes(uncertainty_ms):
        return [check(create_scope(uncertainty_ms), limit_ms).outcome for limit_ms in (690, 750, 850, 900)]

    assert get_outcomes(None) == ["fail", "fail", "pass", "pass"]
    assert get_outcomes(100) == ["fail", "not_checked", "not_checked", "pass"]
    inconclusive = check(create_scope(100), 750)
    assert "700 to 900 ms" in inconclusive.reason and not inconclusive.is_lag_affected
