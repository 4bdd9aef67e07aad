"""Interactive calls, in which the user's Python code supplies each caller turn."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rig.api import apply_named_profile, get_agent_overrides, open_call_pool, open_run
from rig.caller.call_handle import ResponseRequest
from rig.caller.policy import CallerAction, CallerPolicy
from rig.errors import BadInput, RigError
from rig.observer import Observer
from rig.record import Call, Run, Turn
from rig.record.call import GeneratedTurn
from rig.record.turn import join_transcripts
from rig.runner.plan import InteractiveCall, Plan, make_plan
from rig.suite.loader import load_suite
from rig.suite.parser import read_document
from rig.suite.scenario import Scenario, Step
from rig.suite.writer import append_scenarios
from rig.text.matching import contains_phrase
from rig.wire.transport import Transport


class CallOver(AssertionError):
    """The agent was unreachable or has ended the call."""


@dataclass(frozen=True)
class Reply:
    """Everything that the agent said before the caller's next turn."""

    text: str
    """Empty if the agent said nothing."""
    latency_ms: float | None = None
    """None in a chat, for a greeting, and if there was no reply."""
    stop_ms: float | None = None
    """How long the agent took to stop speaking, if the turn interrupted it."""
    language: str = "en"

    def says(self, phrase: str) -> bool:
        """Match as the `says` expectation does: whole words, with numbers in any written form."""
        return contains_phrase(self.text, phrase, self.language)


class _InteractivePolicy(CallerPolicy):
    """Takes its actions from a queue. A future in the queue is a request for the turns so far."""

    has_limits = False

    def __init__(self) -> None:
        self.commands: asyncio.Queue[CallerAction | asyncio.Future[list[Turn]]] = asyncio.Queue()
        self._pending_turns: asyncio.Future[list[Turn]]

    async def choose_early_action(self, own_turns: list[Turn]) -> CallerAction | None:
        if isinstance(command := await self.commands.get(), CallerAction):
            return command
        self._pending_turns = command
        return None

    async def choose_response(self, question: ResponseRequest) -> CallerAction:
        self._pending_turns.set_result(question.turns)
        action = await self.commands.get()
        assert isinstance(action, CallerAction)
        return action


class OpenCall:
    run: Run
    """The run that stores this call."""

    def __init__(self, scenario: Scenario, transport: Transport) -> None:
        self.policy = _InteractivePolicy()
        self._scenario, self._transport = scenario, transport
        self._turn_count = 0
        self._pending_turns: asyncio.Future[list[Turn]] | None = None
        """The turns up to the end of the latest reply, once `listen` has requested them."""
        self._call_task: asyncio.Task[list[Call]]

    def attach_task(self, run: Run, task: asyncio.Task[list[Call]]) -> asyncio.Task[list[Call]]:
        self.run, self._call_task = run, task
        return task

    @property
    def record(self) -> Call:
        """The judged call, once it is over."""
        if not self._call_task.done():
            raise BadInput("the call is still going. Read `record` after the block, or after `hang_up()`.")
        return self._call_task.result()[0]

    async def greeting(self) -> Reply:
        """Return what the agent says when it answers."""
        if self._turn_count:
            raise BadInput("the greeting is over. Ask for it before the first turn.")
        return await self.listen()

    async def say(self, text: str, *, interrupt_after_ms: int | None = None) -> Reply:
        """Speak after the agent finishes, or `interrupt_after_ms` into its reply. Return its next reply."""
        await self.speak(text, interrupt_after_ms=interrupt_after_ms)
        return await self.listen()

    async def press(self, keys: str, *, interrupt_after_ms: int | None = None) -> Reply:
        if not self._transport.keys:
            raise BadInput("this transport cannot carry key presses. Use `say`.")
        self._enqueue_turn(dtmf=keys, interrupt_after_ms=interrupt_after_ms)
        return await self.listen()

    async def speak(
        self, text: str, *, interrupt_after_ms: int | None = None, backchannel_after_ms: int | None = None
    ) -> None:
        """Like `say`, but do not wait for the reply, so that the next turn can interrupt it."""
        self._enqueue_turn(
            say=text, interrupt_after_ms=interrupt_after_ms, backchannel_after_ms=backchannel_after_ms
        )

    async def listen(self) -> Reply:
        """Wait for the end of the reply to the last turn, and return it."""
        if self._pending_turns is None:
            self._pending_turns = asyncio.Future()
            self.policy.commands.put_nowait(self._pending_turns)
        pending_turns = self._pending_turns
        futures: list[asyncio.Future[Any]] = [pending_turns, self._call_task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return _get_last_reply(
            pending_turns.result() if pending_turns.done() else self._get_final_turns(),
            self._scenario.language,
        )

    async def hang_up(self) -> Call:
        """Let the agent finish, end the call, and return it judged."""
        self.policy.commands.put_nowait(CallerAction(end_reason="caller_done"))
        return (await self._call_task)[0]

    def _enqueue_turn(self, **settings: Any) -> None:
        try:
            step = Step.model_validate({name: value for name, value in settings.items() if value is not None})
        except ValidationError as error:
            raise BadInput(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
        if self._call_task.done():
            raise self._create_call_over_error()
        if self._pending_turns is not None and step.overlap_after_ms is not None:
            raise BadInput("that reply is over, so it cannot be cut into. Give the turn before with `speak`.")
        self._pending_turns = None
        self._turn_count += 1
        self.policy.commands.put_nowait(CallerAction(GeneratedTurn(**step.model_dump(exclude_unset=True))))

    def _get_final_turns(self) -> list[Turn]:
        """Return the record's turns if the agent ended the call after its reply. Otherwise raise."""
        call = self.record
        spoken_count = sum(turn.kind != "silence" for turn in call.caller_turns)
        if (
            spoken_count < self._turn_count
            or call.ended.reason not in ("hang_up", "transfer")
            or call.ended.by == "rig"
        ):
            raise self._create_call_over_error()
        return call.turns

    def _create_call_over_error(self) -> Exception:
        call = self.record
        causes = "".join(
            f"; {finding.kind}: {finding.message}" for finding in call.findings if finding.severity != "warn"
        )
        error_type = RigError if call.ended.by == "rig" else CallOver
        return error_type(f"the call is over ({call.ended.reason}){causes}")


def _get_last_reply(turns: Sequence[Turn], language: str) -> Reply:
    prompt = next(
        (turn for turn in reversed(turns) if turn.kind != "backchannel" and _is_caller_input(turn)), None
    )
    step = prompt.step if prompt else None
    replies = [turn for turn in turns if turn.speaker == "agent" and turn.step == step]
    before = [turn for turn in turns[: turns.index(prompt) if prompt else 0] if turn.speaker == "agent"]
    was_interrupted = prompt and before and (before[-1].end_ms or 0) > (prompt.start_ms or 0)
    return Reply(
        join_transcripts(replies),
        replies[0].latency_ms if replies else None,
        before[-1].stop_ms if was_interrupted and not before[-1].stop_is_doubtful else None,
        language,
    )


def _is_caller_input(turn: Turn) -> bool:
    return turn.speaker == "caller" and turn.kind != "silence"


__all__ = ["CallOver", "OpenCall", "Reply", "open_call"]

REASON = "by_hand"


@asynccontextmanager
async def open_call(
    to: str | Path | Mapping[str, Any],
    *,
    agent: str | Mapping[str, Any] | None = None,
    profile: str | None = None,
    id: str = "by-hand",
    home: str | Path | None = None,
    observer: Observer | None = None,
    **settings: Any,
) -> AsyncIterator[OpenCall]:
    """Dial an agent, given by its URL, its settings or a suite's path. Exiting the block hangs up.

    A suite supplies its agent, stubs and settings, but not its scenarios; `agent` overrides its agent.
    `settings` are those of a scenario, such as `noise`, `context` and `expect`. The finished call is judged
    and stored even if the block raises, and is then in `record`. `profile` names one of the suite's profiles.
    """
    async with open_call_pool() as call_pool:
        plan = _plan_interactive_call(to, get_agent_overrides({"agent": agent}), {"id": id, **settings})
        plan = apply_named_profile(plan, profile) if profile else plan
        first = plan.calls[0]
        call = OpenCall(first.scenario, plan.transport)
        plan = replace(plan, calls=[InteractiveCall(**vars(first), policy=call.policy)])
        async with open_run(plan, call_pool, Path(home) if home else None, observer or Observer()) as runner:
            task = call.attach_task(runner.run, asyncio.create_task(runner.run_calls(plan.calls)))
            try:
                yield call
            except asyncio.CancelledError, KeyboardInterrupt:
                task.cancel()
                await asyncio.wait([task])
                raise
            finally:
                if not task.cancelled():
                    await call.hang_up()


def _plan_interactive_call(
    to: str | Path | Mapping[str, Any], agent: dict[str, Any], scenario: dict[str, Any]
) -> Plan:
    if isinstance(to, Mapping) or "://" in str(to):
        agent = get_agent_overrides({"agent": to if isinstance(to, Mapping) else str(to)}) | agent
        path, text = Path.cwd() / "by-hand", '{"agent": {}}'
    else:
        path, text = Path(to), read_document(Path(to)).text
    # Convert values such as paths to strings, as they would be in a suite file.
    agent, scenario = json.loads(json.dumps([agent, scenario], default=str))
    scenario = {"expect": [{"no_finding": "no_reply"}], **scenario, "turns": []}
    source = load_suite(path, agent, append_scenarios(text, [scenario]))
    added_scenario = source.suite.scenarios[len(source.document.data["scenarios"]) - 1]
    plan = make_plan(source, only=[added_scenario.id], repeat=1, concurrency=1)
    return replace(plan, options=plan.options | {"agent": agent}, reason=REASON)
