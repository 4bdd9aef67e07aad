"""A call's stub configuration and request log. The runner imports this, so keep its imports light."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from rig.suite.stubs import Faults


@dataclass(frozen=True)
class RecordedResult:
    """A tool result recorded on a production call."""

    name: str
    arguments: JsonValue
    status: int
    response: JsonValue
    delay_ms: int | None


@dataclass(frozen=True)
class StubCallConfig:
    id: str
    carrier_call_id: str | None = None
    from_number: str | None = None
    context: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0
    scenario: str = ""
    repeat: int = 0
    faults: Mapping[str, Faults] = field(default_factory=dict)
    """Overrides by tool name. Only explicitly set fields replace the tool's settings."""
    recorded: Sequence[RecordedResult] = ()


@dataclass
class RequestLogEntry:
    name: str
    arguments: JsonValue
    valid: bool = True
    problem: str | None = None
    """The validation error, if the arguments are invalid."""
    status: int | None = None
    """None if no response was sent."""
    response: JsonValue = None
    fault: str | None = None
    """The injected error: `status 503`, `hang`, `reset` or `malformed`."""
    added_latency_ms: float = 0
    start_ms: float = 0
    end_ms: float | None = None
    """Time of the response, reset or client disconnect. None if still pending when the call ended."""
    error: str | None = None
    """An error in the stub itself. It is never attributed to the agent."""


@dataclass
class ToolLog:
    requests: list[RequestLogEntry] = field(default_factory=list)
    state: dict[str, JsonValue] = field(default_factory=dict)
