from datetime import UTC, datetime

import pytest

from rig.judge.detectors import detect_faults
from rig.record import Call, Ending, Turn
from rig.suite.scenario import Scenario


@pytest.mark.parametrize(("start_ms", "is_too_soon"), [(100, True), (400, True), (3000, True), (4600, False)])
def test_an_agent_that_speaks_before_the_beep_has_talked_over_it(start_ms, is_too_soon):
    greeting = Turn(speaker="caller", start_ms=300, end_ms=4000, spans=[(300, 1000), (3500, 4000)], step=0)
    message = Turn(speaker="agent", start_ms=start_ms, end_ms=start_ms + 2000)
    call = Call(
        id="1",
        scenario="voicemail",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="agent", reason="hang_up"),
        turns=sorted([greeting, message], key=lambda turn: turn.start_ms),
    )
    scenario = Scenario(id="voicemail", turns=[{"say": "Leave a message.", "beep": True}])
    findings = detect_faults(call, scenario, greeting_required=False)
    assert [finding.kind for finding in findings].count("talked_over") == is_too_soon
