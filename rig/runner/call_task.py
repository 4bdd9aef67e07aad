"""One attempt at a planned call, as a sequence of stages that each return a value.

    prepare_script → Script → dial → DialResult → evaluate → CallResult

The scheduler runs the stages separately, because a call needs a worker slot only while it is dialled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from rig.call.session import fault_to_finding
from rig.caller.script import Script
from rig.clock import now_ms
from rig.errors import BadInput, RigError
from rig.hooks import HookError
from rig.judge.verdict import STUB_CRASH
from rig.observer import Observer
from rig.privacy.redaction import CardRedactor
from rig.record import Call, Ending, Finding, Turn
from rig.record.call import Retry
from rig.record.judgement import TokenUsage
from rig.runner.call_record import (
    AgentStartError,
    CallLog,
    apply_analysis,
    apply_call_log,
    create_call_record,
    create_error_finding,
)
from rig.runner.call_setup import CallerFactory, CallerSession, ConnectionFactory, SecretRegistry
from rig.runner.evaluator import CallEvaluator
from rig.runner.external_checks import fetch_carts
from rig.runner.plan import CallerSource, InteractiveCall, Plan, PlannedCall
from rig.speech.analysis import AudioAnalysis
from rig.speech.capture import CallCapture
from rig.speech.live_transcript import LiveTranscript, TranscriptRequest
from rig.suite.fields import PLACEHOLDER
from rig.suite.secrets import Secrets
from rig.wire.events import ToolRequest
from rig.wire.transport import AudioTransport, Dial, DialFailed
from rig.workers.agent_process import AgentProcess
from rig.workers.asr_pool import AsrWorkerPool
from rig.workers.call_worker import CallRequest, CallSlot, SessionRequest
from rig.workers.stub_server import StubServerClient, ToolTrace

_REDIAL_KINDS = (STUB_CRASH, "rig_error", "rig_slipped", "caller_error", "collision")
"""The rig's own errors that invalidate the conversation, so that the call is dialled again."""
_REEVALUATION_KINDS = ("judge_error",)
"""The rig's own errors that leave the conversation valid, so that only its evaluation is repeated."""
_TOOL_TIMEOUT_OUTPUT = '{"error": "The tool did not answer in time."}'
_UNKNOWN_TOOL_OUTPUT = '{"error": "There is no such tool."}'


@dataclass(frozen=True)
class DialResult:
    call: Call
    """An audio call has no turns yet."""
    capture: CallCapture | None
    slot: CallSlot | None
    secrets: Secrets
    is_retryable: bool
    """False after an error in the set-up, which a retry would repeat."""


@dataclass(frozen=True)
class CallResult:
    call: Call
    """Judged and masked, ready to store."""
    flac: bytes | None
    evidence: Call
    """Unjudged and unmasked, for `CallTask.judge_call`."""
    secrets: Secrets
    redial: Retry | None


@dataclass(frozen=True)
class CallPipeline:
    """The stages that a run's calls pass through."""

    plan: Plan
    run_id: str
    caller_sources: Mapping[str, CallerSource]
    """By scenario id."""
    dialer: Dialer
    evaluator: CallEvaluator


class CallTask:
    def __init__(
        self,
        pipeline: CallPipeline,
        position: int,
        planned: PlannedCall,
        *,
        timed_only: bool = False,
        retries: Sequence[Retry] = (),
    ) -> None:
        plan = pipeline.plan
        self.position, self.planned = position, planned
        self._plan, self._dialer, self._evaluator = plan, pipeline.dialer, pipeline.evaluator
        self._source = pipeline.caller_sources.get(planned.scenario.id)
        self._initial_call = create_call_record(
            plan, pipeline.run_id, position, planned, self._source
        ).model_copy(update={"timed_only": timed_only, "retries": list(retries)})
        self.carrier_call_id = self._initial_call.carrier_call_id or ""
        self._script: Script | None = None

    async def prepare_script(self) -> Script:
        """The script is cached until the call is dialled."""
        self._script = self._script or await self._dialer.callers.create_script(self.planned, self._source)
        return self._script

    async def dial(self, slot: CallSlot | None) -> DialResult:
        """Run the call until hang-up. Any error becomes a finding."""
        secrets = SecretRegistry(self._plan.source.secrets.with_inherited, self._dialer.connections.secrets)
        log = await self._dialer.run_call(
            self._initial_call, self.planned, self._source, self.prepare_script, slot, secrets
        )
        self._script = None
        call, error = apply_call_log(self._initial_call, log, self._plan), log.error
        if not error or isinstance(error, DialFailed):
            try:
                call = await fetch_carts(call, self.planned.scenario)
            except Exception as fetch_error:
                call, error = _add_error(call, fetch_error), fetch_error
        return DialResult(
            call, log.capture, slot, secrets.secrets, not isinstance(error, HookError | BadInput)
        )

    async def evaluate(self, dialled: DialResult) -> CallResult:
        """Analyze the audio, collect the evidence, judge the call and run the `after_call` hook."""
        scenario, secrets = self.planned.scenario, dialled.secrets
        is_retryable = self._plan.reason != "load" and not isinstance(self.planned, InteractiveCall)
        max_retries = scenario.retries if is_retryable and dialled.is_retryable else 0

        analysis = await self._analyze_audio(dialled)
        tool_trace = self._get_tool_trace(dialled.call)
        call = apply_analysis(
            dialled.call, self.planned, self._source, dialled.capture, analysis, tool_trace, secrets
        )
        flac = analysis.flac if isinstance(analysis, AudioAnalysis) else None
        call, flac = await self._evaluator.collect_evidence(call, scenario, flac, secrets)
        judged = self.judge_call(call, secrets)
        while not _find_redial(judged, max_retries) and (
            retry := _find_retry(judged, _REEVALUATION_KINDS, max_retries)
        ):
            update = {"retries": [*call.retries, retry], "tool_trace": judged.tool_trace}
            call, _ = await self._evaluator.collect_evidence(
                call.model_copy(update=update), scenario, flac, secrets
            )
            judged = self.judge_call(call, secrets)
        if scenario.after_call:
            try:
                await self._plan.hooks.run_function(scenario.after_call, judged.model_copy(deep=True))
            except RigError as error:
                call, max_retries = _add_error(call, error), 0
                judged = self.judge_call(call, secrets)
        return CallResult(judged, flac, call, secrets, _find_redial(judged, max_retries))

    def judge_call(self, evidence: Call, secrets: Secrets) -> Call:
        """Judge with the run's current tool trace status, which later calls can change."""
        call = evidence.model_copy(update={"tool_trace": self._get_tool_trace(evidence)})
        return self._evaluator.judge_call(call, self.planned.scenario, secrets)

    async def _analyze_audio(self, dialled: DialResult) -> AudioAnalysis | RigError | None:
        if not (dialled.capture and dialled.slot):
            return None
        call, asr_pool = dialled.call, self._evaluator.asr_pool
        try:
            if asr_pool and not call.timed_only:
                languages = dict(enumerate(step.language for step in self.planned.scenario.turns))
                for turn in dialled.capture.caller_turns:
                    turn.language = None if turn.step is None else languages.get(turn.step)
                return await asr_pool.analyze_audio(dialled.capture, call.language)
            return await dialled.slot.analyze_audio(call.language)
        except RigError as error:
            return error

    def _get_tool_trace(self, call: Call) -> ToolTrace | None:
        if not (stubs := self._dialer.connections.stubs):
            return None
        if call.has_finding(STUB_CRASH):
            return "partial"
        is_in_band = self._plan.transport.is_model and not stubs.unrouted_requests
        return "whole" if is_in_band else stubs.tool_trace


@dataclass(frozen=True)
class Dialer:
    """Runs the runner's side of a call, from set-up to hang-up. It only reads the Call."""

    plan: Plan
    observer: Observer
    callers: CallerFactory
    connections: ConnectionFactory
    asr_pool: AsrWorkerPool | None
    agent: AgentProcess | None
    tokens: dict[str, TokenUsage]
    """The run's token counts, to which a chat adds the agent's."""

    async def run_call(
        self,
        call: Call,
        planned: PlannedCall,
        source: CallerSource | None,
        get_script: Callable[[], Awaitable[Script]],
        slot: CallSlot | None,
        secrets: SecretRegistry,
    ) -> CallLog:
        scenario, log, stubs = planned.scenario, CallLog(), self.connections.stubs
        caller, is_registered = None, False
        self.observer.call_began(call.id, call.scenario)
        try:
            if self.agent and (failure := self.agent.failure):
                raise AgentStartError(failure)
            script = await get_script()
            caller = (
                self.callers.create_session(planned, script.dynamic_caller) if script.dynamic_caller else None
            )
            connection = await self.connections.create_connection(call, scenario, secrets)
            log.phone_numbers = connection.from_number, connection.to_number
            for name in dict.fromkeys(PLACEHOLDER.findall(connection.prompt or "")):
                log.notes.append(f"The prompt has {{{{{name}}}}}, which `context` does not fill in.")
            recorded_results = source.list_tool_results(scenario) if source else ()
            await self.connections.register_call(connection, call, scenario, recorded_results)
            is_registered = True
            handler = _SessionHandler(
                call,
                log.findings,
                _Captions(call.id, self.observer, CardRedactor(self.plan.source, scenario), secrets)
                if self.plan.concurrency == 1
                else None,
                caller,
                self.asr_pool,
                stubs,
                scenario.reply_timeout_ms,
            )
            if slot:
                await self._run_audio_call(slot, connection, script, handler, secrets, log)
            else:
                await self._run_chat(connection, script, handler, log)
        except Exception as error:
            log.error = error
        finally:
            if caller:
                caller.close()
            if stubs and is_registered:
                log.tool_log = await stubs.close_call(call.id)
        return log

    async def _run_audio_call(
        self,
        slot: CallSlot,
        connection: Dial,
        script: Script,
        handler: _SessionHandler,
        secrets: SecretRegistry,
        log: CallLog,
    ) -> None:
        plan, call = self.plan, handler.call
        assert isinstance(plan.transport, AudioTransport)
        route = await plan.transport.route(connection)
        secrets.add_credentials(route.dial)
        log.notes += route.notes
        log.findings += map(fault_to_finding, route.faults)
        request = CallRequest(
            plan.source.suite.agent.transport,
            route.dial,
            script,
            is_transcribed=plan.transcribe and not call.timed_only,
            reports_turns=handler.captions is not None,
        )
        async with self.connections.trigger_outbound_call(slot, call, route.dial):
            log.capture, log.caller = await slot.run_call(request, handler.handle_request)
        log.audio_started_at = datetime.now(UTC) - timedelta(milliseconds=now_ms() - log.capture.zero_ms)

    async def _run_chat(
        self, connection: Dial, script: Script, handler: _SessionHandler, log: CallLog
    ) -> None:
        from rig.call.chat import ChatSession

        def record_turn(turn: Turn) -> None:
            log.chat_turns.append(turn)
            turn_times_ms.append(now_ms())
            handler.show_turn(turn)

        turn_times_ms = log.chat_turn_times_ms = list[float]()
        log.caller = script.dynamic_caller
        sections = (script.scenario, *script.scenario.turns)
        if any(names[0] != "text" for section in sections for names in section.noise.list_conditions()):
            log.notes.append("Audio noise does nothing on a text chat.")
        controller = handler.caller.controller if handler.caller else None
        chat = ChatSession(connection, script, handler.run_tool, record_turn, self.tokens, controller)
        try:
            log.chat_ending = await chat.run()
        except Exception as error:
            if any(turn.speaker == "agent" for turn in log.chat_turns):  # so those turns are evaluated
                reason = error.kind if isinstance(error, DialFailed) else "rig_error"
                log.chat_ending = Ending(by="rig", reason=reason)
            raise
        finally:
            log.findings += chat.findings


@dataclass
class _Captions:
    """Shows a call's turns to the observer, with secrets and card numbers masked."""

    call_id: str
    observer: Observer
    redactor: CardRedactor
    registry: SecretRegistry
    history: list[tuple[str, str]] = field(default_factory=list)

    def show_turn(self, turn: Turn) -> None:
        self.history.append((turn.speaker, turn.caption))
        caption = self.redactor.redact_caption(self.history)
        self.observer.spoke(self.call_id, turn.speaker, self.registry.secrets.mask(caption))


@dataclass(frozen=True)
class _SessionHandler:
    """Serves the requests that a call session makes while the call is in progress."""

    call: Call
    findings: list[Finding]
    captions: _Captions | None
    caller: CallerSession | None
    asr_pool: AsrWorkerPool | None
    stubs: StubServerClient | None
    tool_timeout_ms: int

    async def handle_request(self, request: SessionRequest) -> object:
        match request:
            case ToolRequest():
                return await self.run_tool(request)
            case TranscriptRequest():
                return await self._transcribe_speech(request)
            case Turn():
                self.show_turn(request)
                return None
        assert self.caller
        return await self.caller.answer_query(request)

    def show_turn(self, turn: Turn) -> None:
        if self.captions:
            self.captions.show_turn(turn)

    async def run_tool(self, request: ToolRequest) -> str:
        """Execute a model's tool call. As with a real client, a timeout leaves the tool running."""
        if not (self.stubs and self.stubs.has_tool(request.name)):
            message = f"the agent called a tool named {request.name!r:.80}, which it was never offered"
            self.findings.append(Finding(kind="invalid_tool_call", severity="warn", message=message))
            return _UNKNOWN_TOOL_OUTPUT
        task = asyncio.create_task(self.stubs.invoke_tool(self.call.id, request.name, request.arguments))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        done, _ = await asyncio.wait([task], timeout=self.tool_timeout_ms / 1000)
        return task.result() if done else _TOOL_TIMEOUT_OUTPUT

    async def _transcribe_speech(self, request: TranscriptRequest) -> LiveTranscript:
        assert self.asr_pool
        if self.caller:
            transcript = await self.caller.transcribe_speech(request)
        else:
            transcript = await self.asr_pool.transcribe_live_speech(request, self.call.language)
        if transcript.text:
            self.show_turn(Turn(speaker="agent", text=transcript.text))
        return transcript


def has_inconclusive_prohibition(call: Call) -> bool:
    """Whether the agent may have said a prohibited phrase. Dialling again would discard that evidence."""
    return any(expectation.review for expectation in call.expectations)


def _find_redial(call: Call, max_retries: int) -> Retry | None:
    return None if has_inconclusive_prohibition(call) else _find_retry(call, _REDIAL_KINDS, max_retries)


def _find_retry(call: Call, kinds: Sequence[str], max_retries: int) -> Retry | None:
    """Return a record of the error of one of `kinds` for which the judged `call` is to be retried."""
    if call.verdict != "error" or len(call.retries) >= max_retries or call.has_finding("setup"):
        return None
    errors = [finding for finding in call.findings if finding.severity == "error" and finding.kind in kinds]
    if not errors:
        return None
    error = min(errors, key=lambda finding: kinds.index(finding.kind))
    return Retry(kind=error.kind, message=error.message, carrier_call_id=call.carrier_call_id)


def _add_error(call: Call, error: Exception) -> Call:
    return call.model_copy(update={"findings": [*call.findings, create_error_finding(error)]})
