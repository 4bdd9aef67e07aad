"""What a call needs before it is dialled: its caller, its connection parameters and its secrets."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rig.call.session import list_call_control_tools
from rig.caller.call_handle import CallerRequest, ResponseRequest
from rig.caller.policy import CallerController, CallerPolicy
from rig.caller.script import Script, ScriptWriter
from rig.caller.synthesis import TurnSynthesizer
from rig.errors import BadInput, RigError
from rig.hooks import CallSetup, HookError
from rig.llm.client import ModelClient
from rig.privacy.redaction import redact_log
from rig.record import Call
from rig.record.call import Caller
from rig.runner.connection import create_connection_params
from rig.runner.plan import (
    CallerSource,
    InteractiveCall,
    Plan,
    PlannedCall,
    RepeatedCall,
    create_caller_policy,
    create_planned_caller,
)
from rig.speech.live_transcript import LiveTranscript, TranscriptRequest
from rig.stubs.log import RecordedResult, StubCallConfig
from rig.suite.agent import Answer
from rig.suite.fields import PLACEHOLDER
from rig.suite.scenario import Scenario
from rig.suite.secrets import Secrets
from rig.wire.sip.message import parse_url
from rig.wire.transport import Dial, parse_agent_origin
from rig.workers.agent_process import start_command
from rig.workers.call_worker import CallSlot
from rig.workers.speech_worker import SpeechWorker, add_turn_timings
from rig.workers.stub_server import StubServerClient


@dataclass
class SecretRegistry:
    """The suite's secrets, plus the credentials that hooks and webhooks add to connections."""

    secrets: Secrets
    parent: SecretRegistry | None = None
    """A call's registry also adds to the run's, which masks the logs."""

    def add_credentials(self, connection: Dial) -> None:
        parameters = {name: str(value) for name, value in connection.parameters.items()}
        self.secrets = self.secrets.add_request(connection.url, parameters).add_headers(connection.headers)
        if self.parent:
            self.parent.add_credentials(connection)

    def mask_log(self, text: str) -> str:
        return redact_log(self.secrets.for_logs.mask(text))


@dataclass(frozen=True)
class CallerFactory:
    plan: Plan
    writer: ScriptWriter
    model: ModelClient | None
    speech_workers: Sequence[SpeechWorker]
    _synthesis_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def create_script(self, planned: PlannedCall, source: CallerSource | None) -> Script:
        """Raises BadInput."""
        scenario, repeat = planned.scenario, planned.repeat
        if source:
            write = partial(self.writer.write_replay, scenario, repeat, source.part)
        else:
            caller, is_interactive = create_planned_caller(planned), isinstance(planned, InteractiveCall)
            write = partial(self.writer.write, scenario, repeat, caller, is_interactive=is_interactive)
            if not (planned.has_noise or isinstance(planned, RepeatedCall)):
                return write()  # the speech is already synthesized, so this does not block
        try:
            async with self._synthesis_lock:
                return await asyncio.to_thread(write)
        except BadInput as error:
            raise BadInput(self.plan.source.document.format_error(planned.key_path, str(error))) from error

    def create_session(self, planned: PlannedCall, caller: Caller) -> CallerSession:
        voice = self.writer.create_synthesizer(planned.scenario, planned.repeat, caller)
        policy = create_caller_policy(planned, self.plan, self.model, voice)
        worker = min(self.speech_workers, key=lambda worker: worker.caller_count, default=None)
        return CallerSession(policy, voice, worker)


class CallerSession:
    """One dynamic caller's work in the runner. In a chat it has no speech worker."""

    def __init__(self, policy: CallerPolicy, voice: TurnSynthesizer, worker: SpeechWorker | None) -> None:
        self.controller = CallerController(
            policy, voice, worker.run_function if worker else asyncio.to_thread
        )
        self._language, self._worker = voice.scenario.language, worker
        if worker:
            worker.caller_count += 1

    async def transcribe_speech(self, request: TranscriptRequest) -> LiveTranscript:
        assert self._worker
        return await self._worker.transcribe_speech(request, self._language)

    async def answer_query(self, query: CallerRequest) -> object:
        assert self._worker
        if isinstance(query, ResponseRequest) and query.capture:
            query = await self._worker.run_function(add_turn_timings, query, self._language)
        return await self.controller.handle_request(query)

    def close(self) -> None:
        if self._worker:
            self._worker.caller_count -= 1


@dataclass(frozen=True)
class ConnectionFactory:
    plan: Plan
    stubs: StubServerClient | None
    secrets: SecretRegistry
    """The run's."""
    log_directory: Path
    rest_connections: dict[str, Dial] = field(default_factory=dict)
    """By carrier call id, for the stub of the carrier's REST API."""

    async def create_connection(self, call: Call, scenario: Scenario, secrets: SecretRegistry) -> Dial:
        """Combine the agent's settings, the scenario's context and the `before_call` hook's changes."""
        assert call.carrier_call_id and call.from_number and call.to_number
        connection = create_connection_params(self.plan.source.suite.agent)
        connection.call_id = call.carrier_call_id
        connection.from_number, connection.to_number = call.from_number, call.to_number
        connection.parameters |= scenario.context
        if scenario.before_call:
            try:
                await self._run_hook(scenario.before_call, call, connection)
            finally:  # a hook's error message may quote a credential that the hook had already set
                secrets.add_credentials(connection)
        if connection.prompt:
            connection.prompt = PLACEHOLDER.sub(
                lambda match: connection.parameters.get(match[1], match[0]), connection.prompt
            )
        return connection

    async def register_call(
        self, connection: Dial, call: Call, scenario: Scenario, recorded_results: Sequence[RecordedResult]
    ) -> None:
        """Open the call on the stub servers, and add their URLs and tools to `connection`."""
        if self.stubs:
            key = StubCallConfig(
                id=call.id,
                carrier_call_id=connection.call_id,
                from_number=connection.from_number or "",
                context=dict(connection.parameters),
                seed=scenario.seed,
                scenario=scenario.id,
                repeat=call.repeat,
                faults=scenario.faults,
                recorded=recorded_results,
            )
            connection.parameters |= await self.stubs.open_call(key)
        if self.plan.transport.is_model:
            tools = list_call_control_tools(scenario) + (
                self.stubs.list_tool_definitions() if self.stubs else []
            )
            connection.tools = list({tool["name"]: tool for tool in tools}.values())
        if self.plan.source.suite.agent.rest_port:
            self.rest_connections[connection.call_id] = connection

    def evict_connections(self, max_count: int, is_live: Callable[[str], bool]) -> None:
        connections = self.rest_connections
        while len(connections) > max_count:
            del connections[next(call_id for call_id in connections if not is_live(call_id))]

    @asynccontextmanager
    async def trigger_outbound_call(
        self, slot: CallSlot, call: Call, connection: Dial
    ) -> AsyncIterator[None]:
        """With `agent.answer`, listen for the agent's call and run the trigger that makes it dial.

        The trigger runs concurrently with the call, because it may block until the call is answered or ends.
        """
        settings = self.plan.source.suite.agent.answer
        if not (settings and connection.answer):
            yield
            return

        async def run_trigger() -> None:
            setup = _create_call_setup(call, connection)
            setup.url = str(replace(parse_url(connection.url), user=connection.to_number))
            try:
                await self._run_trigger(settings, setup)
            except RigError as error:
                await slot.cancel_inbound_call(connection, str(error))

        await slot.reserve_inbound_call(connection)
        task = asyncio.create_task(run_trigger())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _run_trigger(self, settings: Answer, setup: CallSetup) -> None:
        """Raises RigError."""
        if settings.hook:
            await self.plan.hooks.run_function(settings.hook, setup)
        if not settings.command:
            return
        # Values go in the environment, so that the shell never parses a scenario's text.
        env = {"RIG_URL": setup.url, "RIG_TO": setup.to_number, "RIG_FROM": setup.from_number}
        env |= {"RIG_CALL_ID": setup.carrier_call_id, "RIG_CONTEXT": json.dumps(setup.parameters)}
        source, log_path = self.plan.source, self.log_directory / f"{setup.id}-trigger.log"
        env |= source.suite.agent.env
        async with start_command(
            settings.command, env, source.directory, log_path, self.secrets.mask_log
        ) as process:
            if code := await process.wait_for_exit():
                raise RigError(
                    f"answer.command exited with code {code}. Its last output: {process.last_output}"
                )
            await asyncio.Future()  # a child process that the command left running may be making the call

    async def _run_hook(self, hook: str, call: Call, connection: Dial) -> None:
        setup = _create_call_setup(call, connection)
        if isinstance(result := await self.plan.hooks.run_function(hook, setup), Mapping):
            setup.parameters |= result
        try:
            if (scheme := parse_agent_origin(setup.url).scheme) not in self.plan.transport.schemes:
                raise ValueError(f"the transport does not take {scheme}")
        except ValueError as error:
            raise HookError(f"the hook {hook} set a URL that cannot be dialled: {error}") from error
        connection.url, connection.from_number, connection.to_number = (
            setup.url,
            setup.from_number,
            setup.to_number,
        )
        connection.headers = {name: str(value) for name, value in setup.headers.items()}
        connection.parameters = {name: str(value) for name, value in setup.parameters.items()}


def _create_call_setup(call: Call, connection: Dial) -> CallSetup:
    return CallSetup(
        id=call.id,
        scenario=call.scenario,
        repeat=call.repeat,
        carrier_call_id=connection.call_id,
        url=connection.url,
        headers=connection.headers,
        parameters=connection.parameters,
        from_number=connection.from_number,
        to_number=connection.to_number,
    )
