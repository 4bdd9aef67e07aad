"""Masks secrets in a judged call's record.

Results that depend on masked text are pinned, so that re-evaluating the stored call reproduces them.
"""

import re
from collections import Counter
from typing import Any

from pydantic import BaseModel

from rig.judge.base import CheckScope
from rig.judge.detectors import BUILT_IN
from rig.record import Call, Expectation
from rig.record.call import PreMaskingResults
from rig.record.turn import contains_redaction
from rig.suite.scenario import Scenario
from rig.suite.secrets import REDACTED, Secrets

_NEGATIVE_KINDS = {"never_says", "never_matches", "forbidden_phrase", "never_calls_tool"}
_SPEECH_KINDS = {"says", "says_any", "says_all", "matches", "never_says", "never_matches", "forbidden_phrase"}
_DATA_KINDS = {"calls_tool", "never_calls_tool", "state", "order"}
_MASKED_TEXT_REASON = (
    "it may depend on text that was masked before the call was stored. Call again with `rig run`"
)


def has_same_evidence(call: Call, masked: Call) -> bool:
    """Whether masking changed nothing that a check reads."""
    carts = [record.observed.carts if record.observed else None for record in (call, masked)]
    names = "turns", "tool_calls", "state", "ended"
    return carts[0] == carts[1] and all(getattr(call, name) == getattr(masked, name) for name in names)


def has_masked_speech(call: Call) -> bool:
    """If so, stored phrase verifications are reused: the audio or transcript that they need is gone."""
    if not call.masking:
        return False
    return call.masking.has_masked_audio or any(REDACTED in (turn.text or "") for turn in call.agent_turns)


def pin_results(original: Call, masked: Call) -> PreMaskingResults:
    """`original` and `masked` are the same judged call. Pins from an earlier evaluation are retained."""
    masking = original.masking.model_copy(deep=True) if original.masking else PreMaskingResults()
    for before, after in zip(original.expectations, masked.expectations, strict=True):
        # A custom check cannot be run again without side effects, so it is assumed to read the masked text.
        is_custom = before.kind == "python" and before.outcome in ("pass", "fail")
        if (is_custom or before.outcome != after.outcome) and not masking.find_expectation(*before.key):
            masking.expectations.append(before)
    counts = [
        Counter(finding.kind for finding in call.findings if not finding.expected)
        for call in (original, masked)
    ]
    for kind in BUILT_IN:
        if counts[0][kind] != counts[1][kind]:
            found = [
                finding for finding in original.findings if finding.kind == kind and finding.origin == "judge"
            ]
            masking.findings[kind] = found
    return masking


def align_pins(stored: Call, rejudged: Call, scenario: Scenario, secrets: Secrets) -> list[Expectation]:
    """Return the pins of `stored` that apply to `scenario`, plus one per new check that needs masked text."""
    assert stored.masking
    evaluated = {_mask_key(result, secrets) for result in stored.expectations}
    pins = {_mask_key(result, secrets): result for result in stored.masking.expectations}
    aligned = []
    for expectation in rejudged.expectations:
        key = _mask_key(expectation, secrets)
        if key in pins:
            aligned.append(pins[key].model_copy(update={"expected": expectation.expected}))
        elif key not in evaluated and _needs_masked_text(expectation, stored, scenario, secrets):
            aligned.append(
                expectation.model_copy(update={"outcome": "not_checked", "reason": _MASKED_TEXT_REASON})
            )
    return aligned


def _mask_key(expectation: Expectation, secrets: Secrets) -> tuple[int | None, str]:
    return expectation.step, secrets.mask(expectation.expected)


def _needs_masked_text(expectation: Expectation, call: Call, scenario: Scenario, secrets: Secrets) -> bool:
    """Whether the outcome depends on a pattern, number or secret being absent from masked text."""
    kind, expected, scope = (
        expectation.kind,
        expectation.expected,
        CheckScope(call, scenario, expectation.step),
    )
    if expectation.outcome != ("pass" if kind in _NEGATIVE_KINDS else "fail"):
        return False
    if not (kind.endswith("matches") or re.search(r"\d", expected) or secrets.mask(expected) != expected):
        return False
    if kind in _SPEECH_KINDS:
        evidence = str([text for _, text in scope.replies])
    else:
        evidence = str([scope.tool_calls, call.state, call.observed]) if kind in _DATA_KINDS else ""
    return REDACTED in evidence or contains_redaction(evidence)


_UNMASKED_FIELDS = {
    "speaker",
    "kind",
    "outcome",
    "severity",
    "origin",
    "by",
    "name",
    "verdict",
    "source",
    "medium",
}
_UNMASKED_FIELDS |= {
    "id",
    "scenario",
    "scenario_hash",
    "variant",
    "language",
    "carrier_call_id",
    "audio",
    "clip",
}
_UNMASKED_FIELDS |= {"tool_trace", "rubric", "type", "answer", "good", "unreliable"}
"""Fields that the rig's own logic reads, and that contain no external data."""
_AGENT_JSON_FIELDS = {"arguments", "response", "state"}
"""Fields in which a PIN or an account number may be a JSON number."""


def mask_secrets(call: Call, secrets: Secrets) -> Call:
    if not secrets.placeholders:
        return call
    masked: Call = _mask_value(call, secrets)
    masked.ended.reason = call.ended.reason
    return masked


def _mask_value(value: Any, secrets: Secrets, key: str = "", *, masks_numbers: bool = False) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(
            update={
                name: _mask_value(item, secrets, masks_numbers=name in _AGENT_JSON_FIELDS)
                for name, item in value
                if name not in _UNMASKED_FIELDS
            }
        )
    if isinstance(value, dict):
        return {
            secrets.mask_key(name): _mask_value(item, secrets, name, masks_numbers=masks_numbers)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_mask_value(item, secrets, key, masks_numbers=masks_numbers) for item in value]
    if masks_numbers and type(value) is int and (masked := secrets.mask(str(value))) != str(value):
        return masked
    return secrets.mask_data(value, key)
