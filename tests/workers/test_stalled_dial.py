"""A stall in the rig while it dials explains a connection timeout, but not a rejected call."""

import asyncio

import pytest

from rig.wire.transport import CallRejectedError, Dial, DialFailed
from rig.workers import call_worker


@pytest.mark.parametrize(
    ("error_type", "stall_ms", "is_agents_fault"),
    [(DialFailed, 0, True), (DialFailed, 1e9, False), (CallRejectedError, 1e9, True)],
)
def test_stall_downgrades_only_an_unanswered_dial(monkeypatch, error_type, stall_ms, is_agents_fault):
    async def run_session(send_request, request):
        monkeypatch.setattr(call_worker._state, "total_stall_ms", stall_ms)
        raise error_type("no call")

    monkeypatch.setattr(call_worker, "_run_session", run_session)
    connection = Dial("sip:127.0.0.1", "c", from_number="+12025550100", to_number="+12025550199")
    request = call_worker.CallRequest("sip", connection, None, is_transcribed=False, reports_turns=False)
    with pytest.raises(DialFailed) as raised:
        asyncio.run(call_worker._run_call(None, request))
    assert raised.value.is_agents_fault == is_agents_fault
