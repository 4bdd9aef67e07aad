"""Generates personas into a suite, and regenerates the stale ones."""

import asyncio
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rig.caller.persona import PERSONA_PROFILES, PersonaProfile, generate_persona
from rig.caller.policy import CallerError
from rig.errors import BadInput
from rig.observer import Observer
from rig.runner.models import open_models
from rig.suite.callers import Persona
from rig.suite.hashing import compute_prompt_hash, is_stale, is_unedited_persona, read_prompt
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.parser import read_document
from rig.suite.scenario import Scenario
from rig.suite.writer import Rewrite, append_scenarios, replace_setting, save_files

DEFAULT_COUNT = 6
_MINIMAL_EXPECTATION = {"expect": [{"no_finding": "no_reply"}]}
_PLACEHOLDER = {"id": "(none yet)", "turns": [], **_MINIMAL_EXPECTATION}


@dataclass
class GenerationResult:
    """Scenario ids, grouped by outcome."""

    added: dict[str, Persona] = field(default_factory=dict)
    renewed: dict[str, Persona] = field(default_factory=dict)
    fresh: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    """Stale personas that the user has edited, which are not regenerated."""
    failed: dict[str, str] = field(default_factory=dict)
    """Maps each id to its error message."""


async def write_personas(
    path: Path, count: int | None = None, observer: Observer | None = None
) -> GenerationResult:
    """Generate personas until there are `count`: by default the current number, or else DEFAULT_COUNT."""
    source = _load_with_placeholder(path)
    suite, prompt, result = source.suite, read_prompt(source), GenerationResult()
    prompt_hash = compute_prompt_hash(source)
    local_scenarios = [
        scenario
        for index, scenario in enumerate(suite.scenarios)
        if ("scenarios", index) not in source.document.parts
    ]
    generated = [scenario for scenario in local_scenarios if scenario.generated and scenario.persona]
    requested = _select_new_kinds(source, (count or len(generated) or DEFAULT_COUNT) - len(generated))
    stale = {scenario.id: scenario for scenario in generated if is_stale(scenario, prompt_hash)}
    result.fresh = [scenario.id for scenario in generated if scenario.id not in stale]
    result.edited = [name for name, scenario in stale.items() if not is_unedited_persona(scenario)]
    requested = {
        name: _get_kind(scenario) for name, scenario in stale.items() if name not in result.edited
    } | requested
    if requested and not os.access(path, os.W_OK):
        raise BadInput(f"cannot write {path}. Make it writable, or work on a copy.")
    async with open_models(source, source.directory) as models:
        if not models.caller:
            problem = "personas are made by a language model. Add `llm: {base_url: …}`."
            raise BadInput(source.document.format_error(("llm",), problem))
        # Unseeded, so that a retry of a failed persona sends a different request.
        tasks = {
            name: asyncio.create_task(
                generate_persona(models.caller, prompt, kind, suite.language, random.getrandbits(31))
            )
            for name, kind in requested.items()
        }
        try:
            for done_count, (name, task) in enumerate(tasks.items()):
                (observer or Observer()).preparing(f"Making personas: {done_count + 1} of {len(tasks)}")
                try:
                    _write_persona(path, name, await task, prompt_hash, result)
                except CallerError as failure:
                    result.failed[name] = source.secrets.mask(str(failure))
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
    return result


def _load_with_placeholder(path: Path) -> SuiteFile:
    """A suite that will contain only generated personas has no scenario yet, so add a placeholder."""
    document = read_document(path)
    if document.data.get("scenarios"):
        return load_suite(path, text=document.text)
    return load_suite(path, text=append_scenarios(document.text, [_PLACEHOLDER]))


def _select_new_kinds(source: SuiteFile, count: int) -> dict[str, PersonaProfile]:
    used_ids = {scenario.id for scenario in source.suite.scenarios}
    used_kinds = {
        _get_kind(scenario) for scenario in source.suite.scenarios if scenario.generated and scenario.persona
    }
    available = [
        (name, kind)
        for kind in PERSONA_PROFILES
        if (name := "-".join(map(str, kind))) not in used_ids and kind not in used_kinds
    ]
    return dict(available[: max(0, count)])


def _get_kind(scenario: Scenario) -> PersonaProfile:
    assert scenario.persona
    return scenario.persona.type, scenario.persona.outcome, scenario.persona.difficulty


def _write_persona(
    path: Path, name: str, persona: Persona, prompt_hash: str | None, result: GenerationResult
) -> None:
    """Read the file again, since the user may have edited it while the model was generating."""
    suite, text = _load_with_placeholder(path).suite, read_document(path).text
    settings = {
        "persona": persona.model_dump(exclude_none=True),
        "generated": {"prompt": prompt_hash, "persona": persona.fingerprint},
    }
    index = next(
        (position for position, candidate in enumerate(suite.scenarios) if candidate.id == name), None
    )
    if index is None:
        has_suite_checks = suite.expect or suite.forbidden or suite.judge.uses_model(suite.llm)
        scenario = {"id": name, **settings, **({} if has_suite_checks else _MINIMAL_EXPECTATION)}
        _verify_and_save(path, text, name, persona, lambda: append_scenarios(text, [scenario]))
        result.added[name] = persona
    elif is_unedited_persona(suite.scenarios[index]):

        def replace_persona() -> str:
            changed = replace_setting(text, index, "persona", settings["persona"])
            return replace_setting(changed, index, "generated", settings["generated"])

        _verify_and_save(path, text, name, persona, replace_persona)
        result.renewed[name] = persona
    else:
        result.edited.append(name)


def _verify_and_save(path: Path, old_text: str, name: str, persona: Persona, edit: Callable[[], str]) -> None:
    """Write atomically, and only if the rest of the suite parses to the same data as before."""
    try:
        after = load_suite(path, text=(text := edit()))
        is_valid = any(
            scenario.id == name and scenario.persona == persona for scenario in after.suite.scenarios
        )
    except BadInput:
        is_valid = False
    if not is_valid or _exclude_scenario(name, after.document.data) != _exclude_scenario(
        name, read_document(path).data
    ):
        raise CallerError("it cannot be written without changing others. Is part of it a YAML anchor?")
    save_files([Rewrite(path, old_text, text)])


def _exclude_scenario(name: str, data: dict[str, Any]) -> dict[str, Any]:
    return data | {
        "scenarios": [scenario for scenario in data.get("scenarios") or [] if scenario["id"].strip() != name]
    }
