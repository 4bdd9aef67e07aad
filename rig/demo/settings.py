"""The demo agent's injectable faults and settings. The CLI imports this module, so it avoids pipecat."""

import os
from collections.abc import Mapping

FAULTS: dict[str, str] = {
    "slow": "thinks three seconds longer before each reply",
    "no-barge-in": "talks through interruptions",
    "mute": "stops answering after its first reply",
    "wrong-total": "miscalculates the price",
    "forbidden": 'promises a "guaranteed refund"',
    "bad-tool-call": "sends its order tool the wrong arguments, and confirms all the same",
    "hang-up": "ends the call after its first reply",
    "bad-message": "sends a message that Twilio does not know",
}


_DEFAULT_END_OF_SPEECH_MS, _MIN_END_OF_SPEECH_MS, _MAX_END_OF_SPEECH_MS = 800, 100, 4000


def get_end_of_speech_ms(parameters: Mapping[str, str]) -> int:
    """Return the silence that ends a turn. The call's parameter overrides DEMO_END_OF_SPEECH_MS."""
    text = str(
        parameters.get("end_of_speech_ms")
        or os.environ.get("DEMO_END_OF_SPEECH_MS")
        or _DEFAULT_END_OF_SPEECH_MS
    )
    if not (text.isdecimal() and _MIN_END_OF_SPEECH_MS <= int(text) <= _MAX_END_OF_SPEECH_MS):
        raise ValueError(
            f"`end_of_speech_ms` or DEMO_END_OF_SPEECH_MS is {text!r}. "
            f"Use an integer from {_MIN_END_OF_SPEECH_MS} to {_MAX_END_OF_SPEECH_MS} (ms)"
        )
    return int(text)


def read_environment_faults() -> list[str]:
    faults = os.environ.get("DEMO_FAULTS", "").replace(",", " ").split()
    if unknown := [fault for fault in faults if fault not in FAULTS]:
        raise ValueError(f"DEMO_FAULTS has {unknown[0]!r}. Use any of: {', '.join(FAULTS)}")
    return faults
