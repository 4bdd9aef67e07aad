"""Converts a suite's `agent` settings to connection parameters, and generates a call's phone numbers."""

import json

from rig.stats import create_rng
from rig.suite.agent import Agent
from rig.text.files import read_prose
from rig.wire.registry import find_transport
from rig.wire.transport import Dial

_TRANSPORT_SPECIFIC_SETTINGS = (
    *("auth_token", "webhook_method", "allow_origins", "keep_origin", "rest_port"),
    *("ice_servers", "model", "options"),
    *("username", "password", "proxy", "ring_timeout_ms", "early_media", "answer"),
)


def create_connection_params(agent: Agent) -> Dial:
    same_names = Dial.__dataclass_fields__.keys() - {"parameters", "prompt", *list_unused_settings(agent)}
    connection = Dial(**agent.model_dump(include=same_names), speaks_first=agent.greeting == "required")
    if agent.bearer_token:
        connection.headers["Authorization"] = f"Bearer {agent.bearer_token}"
    if find_transport(agent.transport).is_model:
        connection.request_fields = dict(agent.parameters)
        connection.prompt = read_prose(agent.prompt) if agent.prompt else None
    else:
        connection.parameters = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in agent.parameters.items()
        }
    return connection


def list_unused_settings(agent: Agent) -> list[str]:
    """Return the settings that the transport ignores. Allowing them lets a suite change only `transport`."""
    transport = find_transport(agent.transport)
    unused = [name for name in _TRANSPORT_SPECIFIC_SETTINGS if name not in transport.options]
    if len(transport.sample_rates) < 2 and agent.sample_rate not in transport.sample_rates:
        unused.append("sample_rate")
    if len(transport.codecs) < 2 and agent.codec not in transport.codecs:
        unused.append("codec")
    return [name for name in unused if name in agent.model_fields_set]


# Real area codes, so that an agent which validates numbers accepts them.
_AREA_RANGES = "201-210 212-219 301-310 312-321 401-410 501-510 512-520 601-610 701-709 712-721 901-910"
_AREA_CODES = [code for run in _AREA_RANGES.split() for code in range(int(run[:3]), int(run[4:]) + 1)]
PHONE_NUMBER_COUNT = len(_AREA_CODES) * 100


def generate_phone_numbers(run_id: str, position: int) -> tuple[str, str]:
    """Return from and to numbers in 555-0100 to 555-0199, which North America reserves for fiction.

    They differ between runs, so that an agent does not recognize a returning caller.
    """
    first = create_rng(0, run_id, "numbers").randrange(PHONE_NUMBER_COUNT) + position
    return _format_phone_number(first), _format_phone_number(first + PHONE_NUMBER_COUNT // 2)


def _format_phone_number(index: int) -> str:
    area, line = divmod(index % PHONE_NUMBER_COUNT, 100)
    return f"+1{_AREA_CODES[area]}55501{line:02d}"
