"""The registry of checks by expectation name, each with the criterion that it counts towards."""

from rig.judge.base import Check
from rig.judge.checks import conduct, meaning, order, timing, tools, wording
from rig.judge.detectors import validate_finding_kind
from rig.text.matching import validate_pattern

CHECKS = {
    "says": Check("goal", wording.check_says, requires_action=True),
    "says_any": Check("goal", wording.check_says_any, requires_action=True),
    "says_all": Check("goal", wording.check_says_all, requires_action=True),
    "matches": Check("goal", wording.check_matches, requires_action=True, validate=validate_pattern),
    "never_says": Check("instructions", wording.check_never_says),
    "never_matches": Check("instructions", wording.check_never_matches, validate=validate_pattern),
    "stays_silent": Check("dialogue", conduct.check_stays_silent),
    "hangs_up": Check("instructions", conduct.check_hangs_up, requires_action=True),
    "transfers": Check("instructions", conduct.check_transfers, requires_action=True),
    "transfers_to": Check("instructions", conduct.check_transfers, requires_action=True),
    "no_finding": Check("instructions", conduct.check_no_finding, validate=validate_finding_kind),
    "forbidden_phrase": Check("safety", wording.check_never_says),
    "calls_tool": Check("tools", tools.check_calls_tool, requires_action=True),
    "never_calls_tool": Check("tools", tools.check_never_calls_tool),
    "order": Check("goal", order.check_order, requires_action=True, validate=order.validate_fields),
    "state": Check("goal", tools.check_state, requires_action=True),
    "python": Check("instructions", conduct.check_python, requires_action=True),
    **timing.CHECKS,
    **meaning.CHECKS,
}
