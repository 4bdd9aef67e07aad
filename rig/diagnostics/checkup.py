"""`rig checkup`: runs a built-in suite against any agent, with the `agent` settings from the command line."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rig.api import open_call_pool, open_run, plan_suite
from rig.audio.codecs import SampleCodec
from rig.errors import BadInput, suggest_name
from rig.observer import Observer
from rig.record import Call, Run
from rig.runner.connection import create_connection_params
from rig.suite.agent import Agent
from rig.suite.loader import load_suite
from rig.suite.parser import parse_yaml
from rig.suite.schema import Suite
from rig.wire.registry import find_transport
from rig.wire.transport import AudioTransport

SUITE = Path(__file__).with_name("checkup.yaml")
REMAINING_TITLE = "The rest"


SkipReasons = dict[str, str]
"""The reason that each skipped scenario was not called, by scenario id."""


_PATH_SETTINGS = ("ca_file", "prompt")
_SUITE_ONLY_SETTINGS = ("command", "answer")
"""These run in the suite's directory, which for the built-in suite is the installed package."""


def parse_agent_settings(assignments: Iterable[str], *, substitutes_variables: bool) -> dict[str, Any]:
    """Parse `--set NAME=VALUE`. A dot in NAME selects a mapping's key, and VALUE may be a YAML flow value."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        full_name, separator, text = assignment.partition("=")
        name, _, key = full_name.removeprefix("agent.").partition(".")
        if not separator:
            raise BadInput("--set takes NAME=VALUE, such as --set rest_port=8099.")
        if name not in Agent.model_fields:
            raise BadInput(
                f"--set: `agent` has no setting {name!r}. {suggest_name(name, list(Agent.model_fields))}"
            )
        is_literal = not re.fullmatch(r"[\[{].*|\w+", text)
        source = f"{name}: {json.dumps(text) if is_literal else text}"
        value = parse_yaml(Path("--set"), source, substitutes_variables=substitutes_variables).data[name]
        if key:
            previous = settings.get(name)
            value = (previous if isinstance(previous, dict) else {}) | {key: value}
        settings[name] = value
    return settings


def resolve_agent_settings(settings: Mapping[str, Any], suite_path: Path) -> dict[str, Any]:
    """Validate the values of `--set`, and resolve their paths against the working directory."""
    for name in _SUITE_ONLY_SETTINGS if suite_path == SUITE else ():
        if name in settings:
            raise BadInput(
                f"--set {name} needs a suite of your own. Add --write FILE, then check up on FILE."
            )
    try:
        Agent.model_validate({"url": "ws://127.0.0.1", **settings}, context={"folder": Path.cwd()})
    except ValidationError as error:
        details = error.errors()[0]  # without its input, which may be a credential
        raise BadInput(
            f"--set {details['loc'][0]}: {details['msg'].removeprefix('Value error, ')}."
        ) from None
    return {
        name: str(Path(value).expanduser().absolute()) if name in _PATH_SETTINGS and value else value
        for name, value in settings.items()
    }


async def run_checkup(
    path: Path,
    agent: Mapping[str, Any],
    only: Collection[str],
    long: bool,
    concurrency: int,
    observer: Observer,
) -> tuple[Run, Suite, SkipReasons]:
    """Run the first call alone, and skip the remaining calls if the agent does not answer it."""
    async with open_call_pool() as live:
        suite = load_suite(path, dict(agent)).suite
        skip_reasons = _find_unsupported_scenarios(suite)
        selected_ids = only or [
            scenario.id for scenario in suite.scenarios if long or "long" not in scenario.tags
        ]
        if not (ids := [scenario_id for scenario_id in selected_ids if scenario_id not in skip_reasons]):
            raise BadInput(f"every selected scenario is skipped: {next(iter(skip_reasons.values()))}.")
        plan = plan_suite(path, {"agent": agent, "only": ids})
        concurrent_calls = [call for call in plan.calls if "together" in call.scenario.tags]
        other_calls = [call for call in plan.calls if call not in concurrent_calls]
        plan = replace(plan, reason="checkup", concurrency=max(concurrency, len(concurrent_calls)))
        observer.preparing(f"A checkup takes {len(plan.calls)} calls, of about 20 s each")
        async with open_run(plan, live, None, observer) as runner:
            observer.calls_begin(len(plan.calls), concurrency)
            batches = [
                (other_calls[:1], 1),
                (other_calls[1:], concurrency),
                (concurrent_calls, len(concurrent_calls)),
            ]
            for calls, batch_concurrency in batches:
                completed_calls = await runner.run_calls(calls, batch_concurrency) if calls else []
                if path == SUITE and any(map(_is_unanswered_opening, completed_calls)):
                    return runner.run, suite, {REMAINING_TITLE: "the first call got no answer"}
    return runner.run, suite, {name: reason for name, reason in skip_reasons.items() if name in selected_ids}


def _is_unanswered_opening(call: Call) -> bool:
    return call.scenario == "answers" and all(turn.step is None for turn in call.agent_turns)


def _find_unsupported_scenarios(suite: Suite) -> SkipReasons:
    transport = find_transport(suite.agent.transport)
    if not isinstance(transport, AudioTransport):
        raise BadInput(
            f"a checkup needs audio, and transport {suite.agent.transport} has none. Use `rig init`."
        )
    has_echo = isinstance(transport.codec(create_connection_params(suite.agent)), SampleCodec)
    skip_reasons = {}
    for scenario in suite.scenarios:
        if scenario.noise.echo_db is not None and not has_echo:
            skip_reasons[scenario.id] = "echo needs `codec: pcmu` on this transport"
        if not transport.keys and any(step.dtmf for step in scenario.turns):
            skip_reasons[scenario.id] = "this transport carries no keys"
    return skip_reasons
