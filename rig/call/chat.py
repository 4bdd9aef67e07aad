"""A text conversation with a model behind an OpenAI-compatible chat endpoint."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from rig.call.session import parse_call_control
from rig.caller.call_handle import CALLER_ERROR, EarlyActionRequest, PreparedTurn, ResponseRequest
from rig.caller.policy import CallerController
from rig.caller.script import Script
from rig.caller.synthesis import Utterance
from rig.clock import now_ms
from rig.llm.endpoint import Endpoint, ModelError
from rig.llm.providers import LanguageModel
from rig.record import Ending, Finding, Turn
from rig.record.call import Caller
from rig.record.judgement import TokenUsage
from rig.suite.scenario import Step, build_step
from rig.wire.events import ToolRequest, Transfer
from rig.wire.transport import (
    Dial,
    DialFailed,
    SetupError,
    classify_connection_error,
    classify_http_status,
    get_tls_context,
)

_MAX_TOOL_ROUNDS = 10
_GREETING_PROMPT = "(The call has connected. Greet the caller.)"


@dataclass
class ChatSession:
    connection: Dial
    script: Script
    run_tool: Callable[[ToolRequest], Awaitable[str]]
    on_turn: Callable[[Turn], None]
    tokens: dict[str, TokenUsage]
    """The run's token counts. The agent's usage is added if its server reports it."""
    controller: CallerController | None = None
    turns: list[Turn] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _messages: list[dict[str, Any]] = field(default_factory=list)
    _has_answered: bool = False
    _turn_count: int = 0
    _agent_time_ms: float = 0

    async def run(self) -> Ending:
        """Raises DialFailed if the endpoint never responds, or for a set-up error."""
        connection, scenario = self.connection, self.script.scenario
        endpoint = Endpoint(
            connection.url,
            connection.model,
            connection.headers,
            get_tls_context(connection.ca_file),
            scenario.max_reply_ms / 1000,
        )
        if connection.prompt:
            self._messages.append({"role": "system", "content": connection.prompt})
        async with aclosing(LanguageModel(endpoint)) as model:
            has_no_turns = not (scenario.turns or self.controller)
            if (connection.speaks_first or has_no_turns) and (
                ending := await self._request_reply(model, None, _GREETING_PROMPT)
            ):
                return ending
            for step, utterance in zip(scenario.turns, self.script.utterances, strict=True):
                if ending := await self._send_turn(model, step, utterance):
                    return ending
            if self.controller and self.script.dynamic_caller:
                return await self._run_dynamic_turns(model, self.controller, self.script.dynamic_caller)
        return Ending(by="caller", reason="script_done")

    async def _run_dynamic_turns(
        self, model: LanguageModel, controller: CallerController, caller: Caller
    ) -> Ending:
        while True:
            prepared = await controller.prepare_early_action(
                EarlyActionRequest([turn for turn in self.turns if turn.speaker == "caller"])
            )
            if not isinstance(prepared, PreparedTurn):
                prepared = await controller.prepare_response(
                    ResponseRequest(list(self.turns), self._agent_time_ms)
                )
            if prepared.error_message:
                self.findings.append(
                    Finding(kind=CALLER_ERROR, severity="error", message=prepared.error_message)
                )
                return Ending(by="rig", reason=CALLER_ERROR)
            if prepared.turn and prepared.utterance:
                caller.turns.append(prepared.turn)
                step = build_step(self.script.scenario, prepared.turn)
                if ending := await self._send_turn(model, step, prepared.utterance):
                    return ending
            if prepared.end_reason:
                return Ending(by="caller", reason=prepared.end_reason)

    async def _send_turn(self, model: LanguageModel, step: Step, utterance: Utterance) -> Ending | None:
        index, self._turn_count = self._turn_count, self._turn_count + 1
        self._add_turn(
            Turn(
                speaker="caller",
                kind=step.kind,
                text=utterance.text,
                intended=step.intended_text,
                edits=utterance.edits,
                step=index,
            )
        )
        if step.kind == "backchannel":  # it needs no reply, and a model replies to every message
            return None
        start_ms = now_ms()
        ending = await self._request_reply(model, index, utterance.text or "")
        self._agent_time_ms += now_ms() - start_ms
        return ending

    async def _request_reply(self, model: LanguageModel, step: int | None, text: str) -> Ending | None:
        self._messages.append({"role": "user", "content": text})
        for _ in range(_MAX_TOOL_ROUNDS):
            try:
                reply = await model.create_completion(
                    self._messages, tools=self.connection.tools, fields=self.connection.request_fields
                )
            except ModelError as failure:
                return self._handle_model_error(failure, step)
            self._has_answered = True
            if reply.input_tokens or reply.output_tokens:
                tokens = self.tokens.setdefault("agent", TokenUsage())
                tokens.requests += 1
                tokens.input += reply.input_tokens
                tokens.output += reply.output_tokens
            self._messages.append(reply.message)
            if reply.text.strip():
                self._add_turn(Turn(speaker="agent", text=reply.text.strip(), step=step))
            if not reply.tool_uses:
                return None
            for tool_use in reply.tool_uses:
                request = ToolRequest(tool_use.id, tool_use.name, tool_use.arguments)
                if isinstance(action := parse_call_control(request), Transfer):
                    return Ending(by="agent", reason="transfer", target=action.target)
                if action:
                    return Ending(by="agent", reason="hang_up")
                self._messages.append(
                    {"role": "tool", "tool_call_id": tool_use.id, "content": await self.run_tool(request)}
                )
        message = f"the agent called tools {_MAX_TOOL_ROUNDS} times over without giving way"
        self.findings.append(Finding(kind="endless_reply", severity="fail", step=step, message=message))
        return Ending(by="caller", reason="endless_reply")

    def _add_turn(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.on_turn(turn)

    def _handle_model_error(self, failure: ModelError, step: int | None) -> Ending:
        error = _to_dial_error(failure, self.connection.url)
        if not self._has_answered or not error.is_agents_fault:
            raise error from failure
        self.findings.append(Finding(kind="protocol_error", severity="fail", step=step, message=str(error)))
        return Ending(by="agent", reason="protocol_error")


def _to_dial_error(failure: ModelError, url: str) -> DialFailed:
    if failure.kind == "connection":
        return classify_connection_error(failure, url)
    message = f"the chat endpoint {failure}."
    if failure.status and not classify_http_status(failure.status, "").is_agents_fault:
        error = SetupError(f"{message} Check `agent.bearer_token`, or make fewer calls at once.")
        error.status = failure.status
        return error
    if failure.status and failure.status < 500:
        return SetupError(f"{message} Check `agent.url`, `transport`, `model` and `parameters`.")
    return DialFailed(message)
