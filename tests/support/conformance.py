"""Assertions for real-time calls, with explicit and reported allowances for an overloaded test machine."""

import warnings
from pathlib import Path

SUITE = Path(__file__).parents[2] / "configs/conformance.yaml"
STALL_MS = 20
MAX_RERUNS = 2


class MachineStallWarning(UserWarning):
    """A failure was tolerated because the machine stalled. It appears in pytest's warnings summary."""


def is_stalled(call):
    return (call.pacing_max_ms or 0) >= STALL_MS


def get_reliable_findings(calls):
    """Omit `rig_slipped`. Omit `underrun` only after a measured stall, which also starves the agent."""
    findings = []
    for call in calls:
        for finding in call.findings:
            if finding.kind == "underrun" and is_stalled(call):
                message = (
                    f"{call.scenario}: ignored an underrun after {call.pacing_max_ms} ms of scheduling lag"
                )
                warnings.warn(message, MachineStallWarning, stacklevel=2)
            elif finding.kind != "rig_slipped":
                findings.append(finding)
    return findings


def check_with_stall_reruns(check, run, rerun):
    """Call `check(run)`. If it fails after a measured stall, warn and rerun, up to `MAX_RERUNS` times."""
    for _ in range(MAX_RERUNS):
        try:
            return check(run)
        except AssertionError as error:
            if not any(map(is_stalled, run.calls)):
                raise
            lag_ms = max(call.pacing_max_ms or 0 for call in run.calls)
            message = f"repeating a run that failed with {lag_ms} ms of scheduling lag: {error}"
            warnings.warn(message, MachineStallWarning, stacklevel=2)
        run = rerun()
    return check(run)


def check_conformance(calls, *, has_audio=True):
    assert not (findings := get_reliable_findings(calls)), findings
    assert [(call.ended.by, call.ended.reason) for call in calls[:2]] == [
        ("agent", "hang_up"),
        ("caller", "script_done"),
    ]
    assert [turn.speaker for turn in calls[0].turns] == ["agent", *["caller", "agent"] * 3]
    assert len(calls[0].stops_ms) == has_audio
