"""The parameters that `rig stress` can vary. The CLI imports this at start-up, so it must stay light."""

from typing import NamedTuple


class StressParameter(NamedTuple):
    easy: float
    hard: float
    step: float
    """The resolution of the failure threshold."""
    bounds: tuple[float, float]


STRESS_PARAMETERS = {
    "snr_db": StressParameter(30, -10, 2, (-30, 80)),
    "text": StressParameter(0, 1, 0.05, (0, 1)),
    "packet_loss": StressParameter(0, 0.64, 0.02, (0, 1)),
    "tool_latency_ms": StressParameter(0, 16_000, 500, (0, 3_600_000)),
}
