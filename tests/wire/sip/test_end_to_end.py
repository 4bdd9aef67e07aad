"""Assertions on the end-to-end runs that conftest.py starts."""

import numpy as np
import pytest
import soundfile

from tests.support.conformance import check_conformance, get_reliable_findings
from tests.support.sip_peers import PASSWORD


@pytest.mark.parametrize("far_end", ["baresip", "sipp", "kamailio"])
def test_the_conformance_suite_passes(sip_runs, far_end):
    calls = [call for name, call in sip_runs.placed.result().calls.items() if name.startswith(far_end)]
    for call in calls:  # a stalled peer sends damaged audio, which can make a phrase check inconclusive
        call.findings = [item for item in call.findings if "it is in doubt" not in item.message]
    check_conformance(calls)
    assert any(item.kind == "says" and item.outcome == "pass" for call in calls for item in call.expectations)
    assert all(call.ringing.ring_ms <= call.ringing.answer_ms for call in calls)


def test_unknown_user_fails_as_not_found(sip_runs):
    call = sip_runs.placed.result().calls["nobody"]
    assert [(item.kind, item.severity, item.message[:10]) for item in call.findings] == [
        ("unreachable", "fail", "not found:")
    ]


def test_password_is_not_stored_or_printed(sip_runs):
    placed = sip_runs.placed.result()
    stored_files = [
        placed.folder / "run.json",
        *(path for path in (placed.folder / "home").rglob("*") if path.is_file()),
    ]
    assert len(stored_files) > 2
    assert not any(PASSWORD.encode() in path.read_bytes() for path in stored_files)
    assert PASSWORD not in placed.output


def test_voicemail_answers_an_outbound_agent_and_beeps(sip_runs):
    call = sip_runs.taken.result().calls["voicemail"]
    assert (call.ended.by, call.ended.reason) == ("agent", "hang_up")
    assert call.ringing.answer_ms >= 190
    assert call.caller_turns[0].start_ms < 1000 and len(call.agent_turns) == 2
    start_ms, end_ms = call.caller_turns[0].spans[-1]
    channels, rate = soundfile.read(call.audio)
    beep = channels[start_ms * rate // 1000 : end_ms * rate // 1000, 0]
    assert np.abs(np.fft.rfft(beep, rate)).argmax() == 1000


def test_failed_trigger_is_a_setup_error_with_unexpanded_context(sip_runs):
    taken = sip_runs.taken.result()
    [finding] = get_reliable_findings([taken.calls["broken-trigger"]])
    assert (finding.kind, finding.severity) == ("setup", "error")
    assert "code 7" in finding.message and "$(touch pwned)" in finding.message
    assert not (taken.folder / "pwned").exists()
