"""Sets up a run: its record, its worker processes, its servers and its call pipeline."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex

from rig.analysis.fingerprint import compute_fingerprint, get_git_head, list_changed_components
from rig.audio.codecs import Codec
from rig.caller.script import ScriptWriter
from rig.caller.synthesis import TurnSynthesizer
from rig.errors import BadInput
from rig.observer import Observer
from rig.record import Run
from rig.record.call import GeneratedTurn
from rig.runner.call_setup import CallerFactory, ConnectionFactory, SecretRegistry
from rig.runner.call_task import CallPipeline, Dialer
from rig.runner.connection import create_connection_params
from rig.runner.evaluator import CallEvaluator
from rig.runner.models import open_models
from rig.runner.plan import CallerSource, Plan, PlannedCall, create_planned_caller, has_dynamic_caller
from rig.speech.live_transcript import TranscriptRequest
from rig.store.store import Store
from rig.suite.hashing import compute_prompt_hash, describe_stale_personas
from rig.suite.loader import SuiteFile, describe_skipped_drafts
from rig.suite.scenario import apply_persona_voice, build_step
from rig.wire.transport import AudioTransport, parse_agent_origin
from rig.workers.agent_process import AgentProcess, get_ready_url, is_listening, start_agent
from rig.workers.asr_pool import create_asr_pool, start_asr_worker
from rig.workers.call_pool import CallWorkerPool
from rig.workers.call_worker import WorkerConfig
from rig.workers.process import HIGH_CONCURRENCY
from rig.workers.speech_worker import SpeechWorker, count_speech_workers
from rig.workers.stub_server import StubServerClient, start_stub_worker

MAX_LABEL_LENGTH = 200
_VERSION_FIELDS = {
    "commit": "the git commit",
    "prompt_hash": "the prompt",
    "models": "a model",
    "profile": "its profile",
    "agent": "the agent",
    "transport": "the transport",
    "seed": "the seed",
}
"""The fields of Run that must be unchanged to resume it, with their descriptions."""

type CallerSourceLoader = Callable[[Plan, Store, Observer], Awaitable[Mapping[str, CallerSource]]]
"""Returns the source of each replayed scenario, by scenario id. Raises BadInput."""


@dataclass(frozen=True)
class RunContext:
    """What the scheduler needs for one run. A call gets only `pipeline`."""

    plan: Plan
    run: Run
    store: Store
    observer: Observer
    call_pool: CallWorkerPool
    pipeline: CallPipeline


@asynccontextmanager
async def open_run_context(
    plan: Plan,
    call_pool: CallWorkerPool,
    home: Path | None,
    observer: Observer,
    load_caller_sources: CallerSourceLoader,
) -> AsyncIterator[RunContext]:
    """Synthesize the callers' speech, load the models, and start the stubs and the agent."""
    source, suite, transport = plan.source, plan.source.suite, plan.transport
    await _validate_environment(plan)
    codec = (
        transport.codec(create_connection_params(suite.agent))
        if isinstance(transport, AudioTransport)
        else None
    )
    concurrency, dynamic_calls = get_max_concurrency(plan), list(filter(has_dynamic_caller, plan.calls))
    async with AsyncExitStack() as stack:
        # The processes start first, so that their imports overlap with speech synthesis.
        asr_worker, asr_pool, speech_workers, stubs = None, None, [], None
        if codec:
            await stack.enter_async_context(call_pool.start_workers(_create_worker_config(plan), concurrency))
            if plan.transcribe:
                asr_worker = await stack.enter_async_context(aclosing(start_asr_worker()))
            for _ in range(count_speech_workers(get_max_concurrency(plan, dynamic_calls))):
                speech_workers.append(await stack.enter_async_context(aclosing(SpeechWorker())))
        elif call_pool.cluster:
            raise BadInput(
                f"--cluster needs an audio transport, not {suite.agent.transport}. Drop --cluster."
            )
        if suite.stubs:
            stubs = StubServerClient(
                suite.stubs, await stack.enter_async_context(aclosing(start_stub_worker()))
            )

        writer = ScriptWriter(suite.agent, codec, keys_as_tones=transport.keys == "tones")
        await _synthesize_speech(plan, writer, observer)
        if asr_worker:
            asr_pool = await stack.enter_async_context(
                aclosing(await create_asr_pool(asr_worker, source, observer))
            )
        store = stack.enter_context(closing(Store(home)))
        caller_sources = await load_caller_sources(plan, store, observer)
        models = await stack.enter_async_context(open_models(source, store.home))
        run = create_run_record(plan, store, models.get_names())
        if dynamic_calls:
            run.notes += filter(
                None, [describe_stale_personas(source, {call.scenario.id for call in dynamic_calls})]
            )

        if models.caller and any(call.scenario.persona for call in dynamic_calls):
            await models.caller.warm_up()
        if codec:
            for worker in speech_workers:
                worker.recognizer = asr_pool.recognizer if asr_pool else None
            await asyncio.gather(
                *([asr_pool.prepare_model(concurrency, len(call_pool.local_processes))] if asr_pool else []),
                *(_warm_up_speech_worker(worker, dynamic_calls, source, codec) for worker in speech_workers),
            )
            await call_pool.wait_until_ready()

        directory = store.folder_of(run.id)
        connections = ConnectionFactory(plan, stubs, SecretRegistry(source.secrets.with_inherited), directory)
        agent = await _start_servers(stack, run, connections, call_pool, observer)
        callers = CallerFactory(plan, writer, models.caller, speech_workers)
        dialer = Dialer(plan, observer, callers, connections, asr_pool, agent, run.tokens)
        evaluator = CallEvaluator(source, plan.hooks, models, asr_pool, directory)
        pipeline = CallPipeline(plan, run.id, caller_sources, dialer, evaluator)
        yield RunContext(plan, run, store, observer, call_pool, pipeline)


def get_max_concurrency(plan: Plan, calls: list[PlannedCall] | None = None) -> int:
    """Return how many of `calls`, by default the plan's, can be live together. A load test repeats them."""
    calls = plan.calls if calls is None else calls
    return plan.concurrency if calls and plan.reason == "load" else min(plan.concurrency, len(calls))


async def _validate_environment(plan: Plan) -> None:
    """Check what preflight cannot: a rerun needs no caller model, and a port's state changes."""
    source, agent = plan.source, plan.source.suite.agent
    if agent.command and (url := get_ready_url(agent)) and await is_listening(url):
        message = (
            f"something already listens on {parse_agent_origin(url)}, and would get the calls. "
            "Stop it, or remove `command` to call it as it is."
        )
        source.raise_validation_error([(("agent", "command"), message)])
    if not source.suite.get_llm("caller"):
        message = "a persona is played by a language model. Add `llm: {base_url: …}`, or use `answers`."
        key_paths = dict.fromkeys(call.key_path for call in plan.calls if call.scenario.persona)
        source.raise_validation_error([((*key_path, "persona"), message) for key_path in key_paths])


def _create_worker_config(plan: Plan) -> WorkerConfig:
    agent = plan.source.suite.agent
    return WorkerConfig(
        agent.transport,
        create_connection_params(agent),
        ca_certificates=agent.ca_file.read_bytes() if agent.ca_file else None,
        has_untranscribed_calls=not plan.transcribe or plan.reason == "load",
        is_high_concurrency=get_max_concurrency(plan) >= HIGH_CONCURRENCY,
    )


async def _synthesize_speech(plan: Plan, writer: ScriptWriter, observer: Observer) -> None:
    calls = list({id(call.scenario): call for call in plan.calls}.values())
    for number, call in enumerate(calls, 1):
        if isinstance(plan.transport, AudioTransport):
            observer.preparing(f"Preparing the caller's speech: scenario {number} of {len(calls)}")
        caller = create_planned_caller(call)
        for index, step in enumerate(
            apply_persona_voice(call.scenario).turns[: caller.opening if caller else None]
        ):
            try:
                await asyncio.to_thread(writer.synthesize_clean, step, call.scenario.language)
            except BadInput as error:
                plan.source.raise_validation_error([((*call.key_path, "turns", index), str(error))])


async def _warm_up_speech_worker(
    worker: SpeechWorker, calls: list[PlannedCall], source: SuiteFile, codec: Codec
) -> None:
    """Run each voice and the recognizer once, because a model's first inference is its slowest."""
    by_voice = {}
    for call in {id(call.scenario): call for call in calls}.values():
        step = build_step(call.scenario, GeneratedTurn(say="Hello."))
        by_voice[call.scenario.language, step.voice] = call, step
    for call, step in by_voice.values():
        try:
            speech, _ = await worker.run_function(
                TurnSynthesizer(call.scenario, codec, caches_speech=False).synthesize_clean, step
            )
        except BadInput as error:
            source.raise_validation_error([(call.key_path, str(error))])
    assert speech
    await worker.transcribe_speech(TranscriptRequest(speech), call.scenario.language)


async def _start_servers(
    stack: AsyncExitStack,
    run: Run,
    connections: ConnectionFactory,
    call_pool: CallWorkerPool,
    observer: Observer,
) -> AgentProcess | None:
    """Start the stub server, the stub of the carrier's REST API and `agent.command`, as configured."""
    plan, notify = connections.plan, call_pool.notify_session
    agent, suite_directory = plan.source.suite.agent, plan.source.directory
    if connections.stubs:
        await stack.enter_async_context(connections.stubs.start_server(suite_directory, notify))
    if agent.rest_port and "rest_port" in plan.transport.options:
        from rig.wire.twilio import serve_rest_stub

        await stack.enter_async_context(
            serve_rest_stub(agent.rest_port, connections.rest_connections, notify)
        )
    if not agent.command:
        return None
    observer.preparing("Starting the agent")
    run.agent_log = str(log_path := connections.log_directory / "agent.log")
    return await stack.enter_async_context(
        start_agent(agent, suite_directory, log_path, connections.secrets.mask_log)
    )


def create_run_record(plan: Plan, store: Store, models: dict[str, str]) -> Run:
    """Return a new run's record, or the interrupted run that `plan` resumes, with its calls."""
    suite, secrets, now = plan.source.suite, plan.source.secrets, datetime.now(UTC)
    commit, dirty = get_git_head(plan.source.directory)
    is_transcribed = plan.transcribe and isinstance(plan.transport, AudioTransport)
    suite_models = {
        "agent": suite.agent.model if plan.transport.is_model else None,
        "recognizer": suite.recognition.model if is_transcribed else None,
    }
    has_fixed_calls = plan.reason not in ("shrink", "stress", "load")
    run = Run(
        id=generate_run_id(now),
        suite=suite.name,
        agent=suite.agent.name or suite.name,
        transport=suite.agent.transport,
        reason=plan.reason,
        seed=plan.seed,
        started_at=now,
        suite_path=str(plan.source.document.path.absolute()),
        options=secrets.mask_data(plan.options),
        prompt_hash=compute_prompt_hash(plan.source),
        models={role: name for role, name in (suite_models | models).items() if name},
        profile=plan.profile,
        commit=commit,
        dirty=dirty,
        label=resolve_label(plan.label),
        notes=[describe_skipped_drafts(plan.drafts)] if plan.drafts else [],
        planned=Counter(call.scenario.id for call in plan.calls) if has_fixed_calls else {},
    )
    if run.is_gated:
        run.fingerprint = compute_fingerprint(plan.source, store.home)
    return _reopen_run(plan.resumes, run, plan, store) if plan.resumes else run


def generate_run_id(now: datetime) -> str:
    return f"{now:%Y%m%d-%H%M%S}-{token_hex(3)}"


def resolve_label(label: str | None) -> str | None:
    label = label or os.environ.get("RIG_LABEL") or None
    if label and len(label) > MAX_LABEL_LENGTH:
        raise BadInput(f"the label has {len(label):,} characters. Keep it to {MAX_LABEL_LENGTH}.")
    return label


def create_resume_error(run: Run, changed: str) -> BadInput:
    cause = f"{changed} has changed since, and a run tests one version"
    return BadInput(f"run {run.id} cannot be resumed: {cause}. Revert the change, or start a new run.")


def _reopen_run(run_id: str, current: Run, plan: Plan, store: Store) -> Run:
    """`current` is the record that a new run of `plan` would have."""
    store.acquire_run_lock(run_id)
    run = store.load(run_id)
    if run.status == "finished":
        raise BadInput(f"run {run.id} was finished meanwhile. `rig show {run.id}` shows it.")
    for name, description in _VERSION_FIELDS.items():
        if getattr(run, name) != getattr(current, name):
            raise create_resume_error(run, description)
    hashes = {call.scenario.id: call.scenario_hash for call in plan.calls}
    if changed := [call.scenario for call in run.calls if hashes.get(call.scenario) != call.scenario_hash]:
        raise create_resume_error(run, f"scenario {changed[0]!r}")
    if run.fingerprint and (components := list_changed_components(run.fingerprint, current.fingerprint)):
        raise create_resume_error(run, f"the version ({', '.join(components)})")
    run.status, run.resumed_at, run.ended_at = "running", current.started_at, None
    run.dirty = run.dirty or current.dirty
    run.scenarios, run.changes = [], None
    return run
