"""Validates a suite against its transport, models, stubs, voices and hooks before any call is made."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from rig.audio.codecs import SampleCodec
from rig.audio.files import read_mono
from rig.caller.text_noise import validate_text_noise
from rig.errors import BadInput, suggest_name
from rig.hooks import Hooks
from rig.judge.checks import CHECKS
from rig.judge.checks.meaning import needs_llm
from rig.judge.detectors import validate_adjustable_kind
from rig.judge.llm.versions import DESCRIPTIONS
from rig.runner.connection import create_connection_params
from rig.speech.asr import check_language
from rig.speech.voices import choose_voice
from rig.suite.agent import Agent, Llm, merge_llm_settings
from rig.suite.expectations import Expect
from rig.suite.fields import PLACEHOLDER
from rig.suite.hashing import compute_audio_hash
from rig.suite.loader import Problem
from rig.suite.noise import BACKGROUNDS, SOUNDS, Noise
from rig.suite.order import CALL_PLACEHOLDERS
from rig.suite.parser import KeyPath
from rig.suite.scenario import CallSettings, Scenario, Step, TurnSettings, build_sample_turns
from rig.suite.schema import Suite
from rig.suite.stubs import Faults, Stubs
from rig.text.files import read_prose
from rig.wire.registry import find_transport, list_transport_names
from rig.wire.transport import (
    AudioTransport,
    Transport,
    get_tls_context,
    get_url_prefix,
    parse_agent_origin,
    parse_origin,
)


def validate_agent(agent: Agent) -> list[Problem]:
    return [(("agent", name), message) for name, message in _validate_agent_settings(agent)]


def _validate_agent_settings(agent: Agent) -> Iterator[tuple[str, str]]:
    try:
        transport = find_transport(agent.transport)
    except Exception as error:
        if agent.transport in list_transport_names():
            yield (
                "transport",
                f"the {agent.transport} transport cannot be loaded: {error!r}. Check its package.",
            )
        else:
            hint = suggest_name(agent.transport, list_transport_names())
            yield "transport", f"there is no transport named {agent.transport!r}. {hint}"
        return
    errors = [
        *_validate_urls(agent, transport),
        *_validate_audio_format(agent, transport),
        *_validate_agent_files(agent),
    ]
    yield from errors
    if not errors and (message := transport.check(create_connection_params(agent))):
        yield "transport", message


def _validate_urls(agent: Agent, transport: Transport) -> Iterator[tuple[str, str]]:
    urls = [("url", agent.url), *(("allow_origins", origin) for origin in agent.allow_origins)]
    urls += [("ready_url", agent.ready_url)] if agent.ready_url else []
    for name, url in urls:
        try:
            scheme = (parse_origin if name == "allow_origins" else parse_agent_origin)(url).scheme
        except ValueError as error:
            default_scheme = "http" if name == "ready_url" else transport.schemes[0]
            form = "sip:user@host:port" if default_scheme == "sip" else f"{default_scheme}://host:port/path"
            yield name, f"this is not a URL: {error}. Write it as {form}."  # it may hold a password
            continue
        if name == "url" and scheme not in transport.schemes:
            schemes = " or ".join(map(get_url_prefix, transport.schemes))
            yield name, f"the {agent.transport} transport takes {schemes}. Change the URL or the transport."


def _validate_audio_format(agent: Agent, transport: Transport) -> Iterator[tuple[str, str]]:
    for name, choices in (("sample_rate", transport.sample_rates), ("codec", transport.codecs)):
        if len(choices) > 1 and getattr(agent, name) not in (None, *choices):
            offered = ", ".join(map(str, choices))
            yield name, f"the {agent.transport} transport's choices of {name} are {offered}. Use one of them."


def _validate_agent_files(agent: Agent) -> Iterator[tuple[str, str]]:
    try:
        if agent.ca_file:
            get_tls_context(agent.ca_file)
    except OSError as error:
        yield "ca_file", f"cannot read {agent.ca_file}: {error.strerror}. Name a PEM file."
    try:
        if agent.prompt:
            read_prose(agent.prompt)
    except BadInput as error:
        yield "prompt", str(error)


def _validate_callers(suite: Suite, scenario_indices: list[int], *, transcribe: bool) -> Iterator[Problem]:
    """A persona's model is checked later, during set-up, because a rerun needs none."""
    transport = find_transport(suite.agent.transport)
    for index in scenario_indices:
        scenario, key_path = suite.scenarios[index], ("scenarios", index)
        if scenario.has_dynamic_caller and isinstance(transport, AudioTransport) and not transcribe:
            fix = "Drop --no-transcribe, or leave the scenario out with --only or --tag."
            yield (
                (*key_path, "persona" if scenario.persona else "answers"),
                f"this caller must hear words. {fix}",
            )
        if scenario.has_dynamic_caller and len(scenario.turns) >= (
            limit := suite.resolve_scenario(scenario).max_turns
        ):
            yield (*key_path, "turns"), f"these turns use up all of `max_turns: {limit}`. Raise it."
        for answer_index, answer in enumerate(scenario.answers):
            if answer.dtmf and not transport.keys:
                message = f"the {suite.agent.transport} transport cannot carry dtmf. Use `say` here."
                yield (*key_path, "answers", answer_index, "dtmf"), message


def _check_stub_exists(name: str, stubs: Stubs | None) -> str | None:
    tools = list(stubs.tools) if stubs else []
    hint = suggest_name(name, tools) if tools else "Add it under `stubs: {tools: …}`."
    return None if name in tools else f"there is no stub named {name!r}. {hint}"


def validate_references(expect: Expect, stubs: Stubs | None, hooks: Hooks) -> Iterator[tuple[str, str]]:
    """Yield each error message with the kind of expectation that it concerns."""
    order = expect.order and expect.order.with_source(stubs)
    tools = [("calls_tool", use.name) for use in (expect.calls_tool.uses if expect.calls_tool else ())]
    tools += [("never_calls_tool", expect.never_calls_tool.name)] if expect.never_calls_tool else []
    tools += [("order", order.tool)] if order and order.tool else []
    states = [("state", name) for name in expect.state or ()]
    states += [("order", order.state)] if order and order.state else []
    yield from ((kind, message) for kind, name in tools if (message := _check_stub_exists(name, stubs)))
    yield from ((kind, message) for kind, name in states if (message := _check_state_exists(name, stubs)))
    if order and not order.has_source:
        fix = "Write `order: {items: […], tool: place_order}`, or `state` or `url` in place of `tool`."
        yield "order", f"it is not clear where this cart comes from. {fix}"
    if expect.python and (message := _check_signature(expect.python, hooks)):
        yield "python", message


def _validate_final_state_checks(scenario: Scenario, concurrency: int) -> Iterator[str]:
    """`scenario` must be resolved."""
    for step, expect in scenario.list_expectations():
        order = expect.order
        is_last = step is None or (step == len(scenario.turns) - 1 and not scenario.has_dynamic_caller)
        if step is not None and not is_last and (expect.state or (order and not order.tool)):
            kind, fix = "state" if expect.state else "order", "Move it to the scenario's own `expect`."
            yield f"turn {step + 1} expects `{kind}`, which is known only when the call ends. {fix}"
        if order and order.url:
            known, used = [*CALL_PLACEHOLDERS, *scenario.context], PLACEHOLDER.findall(order.url)
            for name in (name for name in used if name not in known):
                yield f"nothing fills in {{{{ {name} }}}} in the cart's URL. {suggest_name(name, known)}"
            if concurrency > 1 and set(used).isdisjoint(CALL_PLACEHOLDERS):
                fix = "Put {{ call_id }} in it, or make one call at a time."
                yield f"calls that run at once would read one another's cart from the same URL. {fix}"


def _check_state_exists(name: str, stubs: Stubs | None) -> str | None:
    stubs = stubs or Stubs()
    names = [*stubs.initial_state, *(tool.state_name for tool in stubs.tools.values() if tool.state_name)]
    if name in names or any(tool.python for tool in stubs.tools.values()):
        return None
    hint = suggest_name(name, sorted(set(names))) if names else "Add a stub with `cart`, `store` or `python`."
    return f"the stubs keep no state named {name!r}. {hint}"


def _check_signature(name: str, hooks: Hooks) -> str | None:
    try:
        inspect.signature(hooks.find_function(name)).bind(None)
    except BadInput as error:
        return str(error)
    except TypeError, ValueError:
        return f"{name} must take one argument, the call. Write it as `def check(call):`."
    return None


_ADD_LLM_HINT = "Add `llm: {base_url: …, model: …}`"
_PUBLIC_HOSTS = ("api.openai.com", "api.anthropic.com")


def validate_models(suite: Suite, scenario_indices: list[int], *, transcribe: bool) -> Iterator[Problem]:
    for role, role_settings in (("judge", suite.judge.llm), ("personas", suite.personas.llm)):
        # If each role has its own model, the shared `llm` may be incomplete.
        is_used = (
            role_settings or not (suite.judge.llm or suite.personas.llm) or (suite.llm and suite.llm.url)
        )
        if is_used and (llm := merge_llm_settings(suite.llm, role_settings)):
            yield from validate_llm((role, "llm") if role_settings else ("llm",), llm)
    yield from _validate_judge(suite)
    if not suite.get_llm("judge"):
        yield from _find_model_requirements(suite, scenario_indices)
    elif not transcribe and suite.agent.transport != "chat":
        for index in scenario_indices:
            scenario = suite.resolve_scenario(suite.scenarios[index])
            if not (scenario.list_expectations() or scenario.forbidden):
                fix = "Drop --no-transcribe, or add one such as `latency_p95_ms: 1500`."
                yield ("scenarios", index), f"this has no expectation, and the judge needs the words. {fix}"


def validate_llm(key_path: KeyPath, llm: Llm) -> Iterator[Problem]:
    if not llm.url:
        yield key_path, "this names no server. Add `base_url`, or `provider: openai` or `anthropic`."
    elif (host := urlsplit(llm.url).hostname) in _PUBLIC_HOSTS:
        if not llm.model:
            yield key_path, f"{host} serves many models. Add `model`."
        if not (llm.api_key or llm.headers):
            yield key_path, f"{host} needs a key, and none is read unasked. Add `api_key: ${{NAME}}`."
    if not all(text.isascii() and text.isprintable() for text in (llm.api_key or "", *llm.headers.values())):
        yield key_path, "a key or a header has a line break or a letter outside ASCII. Copy it again."
    if llm.ca_file:
        try:
            get_tls_context(llm.ca_file)
        except OSError as error:
            yield (*key_path, "ca_file"), f"cannot use {llm.ca_file}: {error.strerror}. Name a PEM file."


def _validate_judge(suite: Suite) -> Iterator[Problem]:
    for key, criterion in suite.judge.criteria.items():
        if not criterion.description and key not in DESCRIPTIONS:
            message = f"{key!r} is no built-in criterion, so it needs a `description`."
            yield ("judge", "criteria", key), f"{message} {suggest_name(key, list(DESCRIPTIONS))}"
    for index, path in enumerate(suite.judge.documents):
        try:
            read_prose(path)
        except BadInput as error:
            yield ("judge", "documents", index), str(error)
    probe_counts: Counter[str] = Counter()
    for index, probe in enumerate(suite.probes):
        probe_counts[probe.name] += bool(probe.question)
        if probe_counts[probe.name] > 1:
            yield ("probes", index), f"two probes are named {probe.name!r}. Rename one."


def _find_model_requirements(suite: Suite, scenario_indices: list[int]) -> Iterator[Problem]:
    if suite.judge.uses_model(suite.llm):
        yield (
            ("judge",),
            f"a model scores this rubric, and there is none. {_ADD_LLM_HINT}, or `rubric: rules`.",
        )
    if suite.probes:
        yield ("probes",), f"a model answers probes, and there is none. {_ADD_LLM_HINT}, or remove them."
    sections: list[tuple[KeyPath, CallSettings | Step]] = [((), suite)]
    for index in scenario_indices:
        scenario = suite.scenarios[index]
        sections.append((("scenarios", index), scenario))
        sections += [(("scenarios", index, "turns", n), step) for n, step in enumerate(scenario.turns)]
    for key_path, section in sections:
        for index, expect in enumerate(section.expect):
            named = (expectation for name in expect.matcher or () for expectation in suite.matchers[name])
            for kind, value in (
                pair for expectation in (expect, *named) for pair in expectation.list_checks()
            ):
                if needs_llm(kind, value):
                    message = f"only a model can check this `{kind}`, and there is none."
                    yield (*key_path, "expect", index, kind), f"{message} {_ADD_LLM_HINT}, or use `says`."


_NEVER_FAILS = "this says how the stub fails, but not when. Add `error_rate: 1` or `fail_first: 1`."

SettingScopes = list[tuple[KeyPath, TurnSettings]]
"""The sections in which a setting may be written, innermost first."""


def validate_suite(
    suite: Suite,
    scenario_indices: list[int],
    hooks: Hooks,
    *,
    transcribe: bool,
    concurrency: int | None = None,
) -> Iterator[Problem]:
    """`chosen` are the indices of the scenarios that will run."""
    if agent_errors := validate_agent(suite.agent):
        yield from agent_errors
        return
    validator = _SuiteValidator(suite, hooks, concurrency or suite.concurrency)
    yield from validate_models(suite, scenario_indices, transcribe=transcribe)
    yield from _validate_callers(suite, scenario_indices, transcribe=transcribe)
    yield from validator.validate_stubs()
    if suite.agent.answer and suite.agent.answer.hook:
        yield from catch_validation_error(
            ("agent", "answer", "hook"), hooks.find_function, suite.agent.answer.hook
        )
    yield from validator.validate_section((), suite)
    for name, expects in suite.matchers.items():
        yield from validator.validate_expectations(("matchers", name), expects)
    for index in scenario_indices:
        yield from validator.validate_scenario(("scenarios", index), suite.scenarios[index], transcribe)


class _SuiteValidator:
    def __init__(self, suite: Suite, hooks: Hooks, concurrency: int) -> None:
        self._suite, self._hooks, self._concurrency = suite, hooks, concurrency
        self._transport = transport = find_transport(suite.agent.transport)
        self._codec = (
            transport.codec(create_connection_params(suite.agent))
            if isinstance(transport, AudioTransport)
            else None
        )
        self._tools = list(suite.stubs.tools) if suite.stubs else []
        self._is_readable = cache(lambda path: bool(read_mono(Path(path))))

    def validate_stubs(self) -> Iterator[Problem]:
        if not self._suite.stubs:
            return
        from rig.stubs.tools import validate_tool

        for name, tool in self._suite.stubs.tools.items():
            key_path = ("stubs", "tools", name)
            yield from (((*key_path, setting), message) for setting, message in validate_tool(tool))
            sections = (self._suite, *self._suite.scenarios)
            changes = [section.faults[name] for section in sections if name in section.faults]
            if _has_error_type(tool) and not any(map(_has_error_trigger, (tool, *changes))):
                yield key_path, _NEVER_FAILS
            if tool.python:
                yield from catch_validation_error(
                    (*key_path, "python"), self._hooks.find_function, tool.python
                )

    def validate_expectations(self, key_path: KeyPath, expects: list[Expect]) -> Iterator[Problem]:
        for index, expect in enumerate(expects):
            for kind, message in validate_references(expect, self._suite.stubs, self._hooks):
                yield (*key_path, index, kind), message
            for kind, value in expect.list_checks():
                if validate := CHECKS[kind].validate:
                    yield from catch_validation_error((*key_path, index, kind), validate, value)
                if kind.startswith("tool_") and not self._tools:
                    yield (*key_path, index, kind), f"{kind} needs stubs to time. Add `stubs:`."

    def validate_section(self, key_path: KeyPath, written: CallSettings | Step) -> Iterator[Problem]:
        """Validate the patterns, finding kinds and stubs that a section's own settings refer to."""
        yield from self.validate_expectations((*key_path, "expect"), written.expect)
        for kind in written.severities if isinstance(written, CallSettings) else ():
            yield from catch_validation_error((*key_path, "severities", kind), validate_adjustable_kind, kind)
        for name, faults in written.faults.items() if isinstance(written, CallSettings) else ():
            if message := _check_stub_exists(name, self._suite.stubs):
                yield (*key_path, "faults", name), message
            tool = self._suite.stubs.tools.get(name) if self._suite.stubs else None
            if (
                tool
                and _has_error_type(faults)
                and not (_has_error_trigger(faults) or _has_error_trigger(tool))
            ):
                yield (*key_path, "faults", name), _NEVER_FAILS

    def validate_scenario(self, key_path: KeyPath, written: Scenario, transcribe: bool) -> Iterator[Problem]:
        scenario = self._suite.resolve_scenario(written)
        scopes: SettingScopes = [(key_path, written), ((), self._suite)]
        yield from self.validate_section(key_path, written)
        yield from (
            (key_path, message) for message in _validate_final_state_checks(scenario, self._concurrency)
        )
        if scenario.replay and scenario.replay.audio:
            yield from catch_validation_error(
                (*key_path, "replay"), compute_audio_hash, scenario.replay.audio
            )
        for name in ("before_call", "after_call"):
            if hook := getattr(scenario, name):
                yield from catch_validation_error(
                    _locate_setting(name, scopes), self._hooks.find_function, hook
                )
        if (transcribe and self._codec) or (scenario.replay and scenario.replay.audio):
            yield from catch_validation_error(
                _locate_setting("language", scopes), check_language, scenario.language
            )
        for index, step in enumerate(scenario.turns):
            turn_key_path = (*key_path, "turns", index)
            yield from self.validate_section(turn_key_path, step)
            yield from self._validate_turn(
                step, scenario.language, [(turn_key_path, written.turns[index]), *scopes]
            )
        for step in build_sample_turns(scenario):
            yield from self._validate_turn(step, scenario.language, scopes)
        for axis, values in scenario.matrix:
            for value in values:
                in_cell = scenario.apply_cell({axis: value})
                axis_key_path = (*_locate_setting("matrix", scopes), axis)
                for step in (*in_cell.turns, *build_sample_turns(in_cell)):
                    yield from (
                        (axis_key_path, text)
                        for _, text in self._validate_turn(step, scenario.language, scopes)
                    )
                if axis == "snr_db" and not (in_cell.noise.background or _has_background_axis(scenario)):
                    yield (
                        axis_key_path,
                        "snr_db changes nothing without a background. Add `noise: {background: cafe}`.",
                    )

    def _validate_turn(self, step: Step, language: str, scopes: SettingScopes) -> Iterator[Problem]:
        key_path, transport_name = scopes[0][0], self._suite.agent.transport
        language = step.language or language
        if step.language and self._codec:
            yield from catch_validation_error((*key_path, "language"), check_language, language)
        for action in ("dtmf", "audio", "sound", "silence_ms", "side_talk", "hold_music_ms"):
            is_carried = self._transport.keys if action == "dtmf" else self._codec
            if getattr(step, action) is not None and not is_carried:
                fix = "Remove this turn, or leave the scenario out with --only or --tag."
                yield (*key_path, action), f"the {transport_name} transport cannot carry {action}. {fix}"
        if (step.say or step.side_talk) and self._codec:
            yield from catch_validation_error(
                _locate_setting("voice" if step.voice else "language", scopes),
                choose_voice,
                language,
                step.voice,
            )
        if step.audio:
            yield from catch_validation_error((*key_path, "audio"), self._is_readable, step.audio)
        yield from self._validate_noise(step.noise, language, _locate_setting("noise", scopes))

    def _validate_noise(self, noise: Noise, language: str, key_path: KeyPath) -> Iterator[Problem]:
        if message := validate_text_noise(noise, language):
            yield (*key_path, "text"), message
        for name, sound in (("background", noise.background), ("sound", noise.sound)):
            if sound and sound not in (*BACKGROUNDS, *SOUNDS):
                yield from catch_validation_error((*key_path, name), self._is_readable, sound)
        if noise.echo_db is not None and self._codec and not isinstance(self._codec, SampleCodec):
            fix = "Set `codec: pcmu` under `agent`, or `echo_db: off` here."
            yield (*key_path, "echo_db"), f"echo is mixed live, which Opus leaves no time for. {fix}"


def _has_error_type(faults: Faults) -> bool:
    return bool(faults.model_fields_set & {"error_kind", "error_status"})


def _has_error_trigger(faults: Faults) -> bool:
    """Also true if failures are explicitly disabled, as by `error_rate: 0`."""
    return bool(faults.model_fields_set & {"error_rate", "fail_first"})


def _has_background_axis(scenario: Scenario) -> bool:
    return bool(scenario.matrix.model_fields_set & {"background", "noise"})


def _locate_setting(name: str, scopes: SettingScopes) -> KeyPath:
    return next(((*key_path, name) for key_path, section in scopes if name in section.model_fields_set), ())


def catch_validation_error(
    key_path: KeyPath, check: Callable[..., object], *arguments: object
) -> Iterator[Problem]:
    try:
        check(*arguments)
    except BadInput as error:
        yield key_path, str(error)
