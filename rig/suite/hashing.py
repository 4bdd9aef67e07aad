"""Hashes that identify a scenario or a prompt across runs, and detection of stale generated personas."""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rig.errors import BadInput
from rig.suite.loader import SuiteFile
from rig.suite.scenario import Scenario
from rig.suite.secrets import Secrets
from rig.text.files import read_prose
from rig.text.formatting import join_truncated

_UNHASHED_FIELDS = {
    "seed",
    "repeat",
    "first_repeat",
    "tags",
    "description",
    "min_pass",
    "retries",
    "known_failure",
    "generated",
}
_DOCUMENTATION_FIELDS = {"draft", "source"}
_DEPLOYMENT_FIELDS = ("context", "url", "headers", "before_call", "after_call")
"""Settings in which a variable describes the deployment (a token, a cart's URL), not the scenario."""


def compute_scenario_hash(scenario: Scenario, source: SuiteFile) -> str:
    """Hash the scenario's behaviour and expectations. Credentials, paths, seed and repeats are excluded."""
    content = _get_hashed_content(scenario)
    if not source.document.variables:
        return _hash_content(content, source, source.secrets)
    return _hash_content(_mask_deployment_values(content, source), source, source.secrets.select_literals())


def compute_legacy_scenario_hash(scenario: Scenario, source: SuiteFile) -> str:
    """Return the hash with every environment variable's value masked, as 0.2.0 and earlier computed it.

    `rig rerun` and `rig shrink` need this for runs that those versions stored of a suite with `${NAME}`.
    A migration cannot replace it: the current hash depends on the variables' values, which are never stored.
    """
    return _hash_content(_get_hashed_content(scenario), source, source.secrets)


def compute_prompt_hash(source: SuiteFile) -> str | None:
    if not (prompt := source.suite.agent.prompt):
        return None
    # Git may check the same file out with either line ending.
    return hashlib.sha256(prompt.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def compute_audio_hash(path: Path) -> str:
    """Raises BadInput if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Paths are relative to the suite.") from error


def _get_hashed_content(scenario: Scenario) -> dict[str, Any]:
    content = scenario.model_dump(
        exclude_defaults=True, exclude=_UNHASHED_FIELDS | _DOCUMENTATION_FIELDS | {"timing"}
    )
    if replay := scenario.resolved_replay:
        audio = {"audio": compute_audio_hash(replay.audio)} if replay.audio else {}
        content["replay"] = replay.model_dump(exclude_defaults=True) | audio
    for step in content.setdefault("turns", []):
        step.pop("example_response", None)
        if "audio" in step:
            step["audio"] = compute_audio_hash(step["audio"])
    return content


def _hash_content(content: dict[str, Any], source: SuiteFile, secrets: Secrets) -> str:
    text = json.dumps(content, sort_keys=True).replace(str(source.directory), "")
    return hashlib.sha256(secrets.verbatim.mask(text).encode()).hexdigest()[:16]


def _mask_deployment_values(data: Any, source: SuiteFile, keys: tuple[str, ...] = ()) -> Any:
    """Restore `${NAME}` for the value of each credential, and of any variable in `_DEPLOYMENT_FIELDS`."""
    if isinstance(data, dict):
        return {key: _mask_deployment_values(item, source, (*keys, key)) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_mask_deployment_values(item, source, keys) for item in data]
    if not isinstance(data, str) or (masked := source.secrets.verbatim.mask(data)) == data:
        return data
    document = source.document
    if any(key in _DEPLOYMENT_FIELDS for key in keys):
        literal_pattern = rf"""{re.escape(keys[-1])}["']?\s*:\s*["']?{re.escape(data)}(?!\w)"""
        return data if re.search(literal_pattern, document.text) else masked
    if data not in document.source_texts:
        return data
    credentials = Secrets({}).add_request("", document.variables).verbatim.placeholders
    placeholders = {
        value: placeholder
        for value, placeholder in source.secrets.placeholders.items()
        if value in credentials
    }
    return Secrets(placeholders).mask(data)


def read_prompt(source: SuiteFile) -> str:
    path, key_path = source.suite.agent.prompt, ("agent", "prompt")
    try:
        prompt = read_prose(path).strip() if path else ""
    except BadInput as error:
        raise BadInput(source.document.format_error(key_path, str(error))) from error
    if not prompt:
        source.raise_validation_error(
            [(key_path, "personas are made from the agent's prompt. Name its file in `agent.prompt`.")]
        )
    return prompt


def is_unedited_persona(scenario: Scenario) -> bool:
    """False for a persona that the user wrote or edited."""
    persona, generated = scenario.persona, scenario.generated
    return bool(persona and generated and generated.persona == persona.fingerprint)


def is_stale(scenario: Scenario, prompt_hash: str | None) -> bool:
    return bool(scenario.persona and scenario.generated and scenario.generated.prompt != prompt_hash)


def describe_stale_personas(source: SuiteFile, ids: Collection[str]) -> str | None:
    generated = [
        scenario
        for scenario in source.suite.scenarios
        if scenario.id in ids and is_unedited_persona(scenario)
    ]
    if not (generated and source.suite.agent.prompt):
        return None
    prompt_hash = compute_prompt_hash(source)
    if not (stale := [scenario.id for scenario in generated if is_stale(scenario, prompt_hash)]):
        return None
    stale_names = join_truncated(stale, 5)
    return (
        "The prompt has changed since these personas were made: "
        f"{stale_names}. `rig personas` makes them anew."
    )
