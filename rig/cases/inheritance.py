"""Dependencies of raw scenario data on its suite: inherited settings, named references and drafts."""

from collections.abc import Iterator
from typing import Any

from rig.cases.editor import SuiteEditor
from rig.cases.files import Data, to_list
from rig.suite.includes import INHERITED_KEYS, NAMED_SECTIONS
from rig.suite.loader import parse_resource_name
from rig.suite.noise import Noise

_LIST_KEYS = ("tags", "expect", "forbidden")
_MAPPING_KEYS = ("severities", "faults", "limits")


def inline_inherited(scenario: Data, suite_settings: Data, contexts: Data) -> Data:
    """Inline the settings inherited from `suite_settings`, so that the scenario works in any suite."""
    inherited = {key: value for key, value in suite_settings.items() if key in INHERITED_KEYS}
    merged = {
        key: _merge_setting(key, scenario[key], value, contexts)
        for key, value in inherited.items()
        if key in scenario
    }
    return scenario | inherited | merged


def remove_inherited(scenario: Data, suite_settings: Data) -> Data:
    """Remove the settings that the scenario would inherit from `suite_settings` anyway."""
    reduced = {}
    for key, value in scenario.items():
        outer = suite_settings.get(key) if key in INHERITED_KEYS else None
        if key in _LIST_KEYS and outer:
            value = [item for item in to_list(value) if item not in to_list(outer)]
        if outer is None or value not in (outer, []):
            reduced[key] = value
    return reduced


def _merge_setting(key: str, inner: Any, outer: Any, contexts: Data) -> Any:
    if key in _LIST_KEYS:
        return to_list(outer) + to_list(inner)
    if key in _MAPPING_KEYS:
        return outer | inner
    if key == "context":
        return _merge_context(to_list(inner), to_list(outer), contexts)
    if key == "noise":
        return _expand_noise(outer) | _expand_noise(inner)
    return inner


def _merge_context(inner: list[Any], outer: list[Any], contexts: Data) -> list[Any]:
    """A scenario's named context replaces the suite's named one, and overrides the suite's variables."""
    names = [part for part in inner if not isinstance(part, dict)]
    overridden = {variable for name in names for variable in contexts.get(str(name)) or ()}
    variables = {key: value for part in outer if isinstance(part, dict) for key, value in part.items()}
    variables = {key: value for key, value in variables.items() if key not in overridden}
    variables |= {key: value for part in inner if isinstance(part, dict) for key, value in part.items()}
    return [*(names or (part for part in outer if not isinstance(part, dict))), *filter(None, [variables])]


def _expand_noise(noise: Any) -> Data:
    """Return the noise settings with any preset expanded."""
    settings = dict(noise) if isinstance(noise, dict) else {}
    preset = {"preset": settings.pop("preset", "clean")} if isinstance(noise, dict) else noise
    if preset == {"preset": "clean"} and "preset" not in noise:
        return settings
    return Noise.model_validate(preset).expand_preset().model_dump(mode="json", exclude_unset=True) | settings


MISSING_EXPECTATION = "an expectation"
"""The `draft` entry of a scenario that refers to no matcher at all."""


def list_references(scenario: Data) -> dict[str, list[str]]:
    """Return the names that `scenario` refers to, keyed by `matchers` and `contexts`."""
    turns = [turn for turn in to_list(scenario.get("turns")) if isinstance(turn, dict)]
    expects = [expect for part in (scenario, *turns) for expect in to_list(part.get("expect"))]
    contexts = [str(part) for part in to_list(scenario.get("context")) if not isinstance(part, dict)]
    return {
        "matchers": [name for expect in expects for name in iter_matcher_names(expect)],
        "contexts": contexts,
    }


def iter_matcher_names(expect: Any) -> Iterator[str]:
    yield from map(str, to_list(expect.get("matcher") if isinstance(expect, dict) else expect))


def complete_drafts(suite: SuiteEditor) -> list[str]:
    """Remove resolved references from each `draft`. Returns the ids of the scenarios that can now run."""
    named = {section: suite.get_named(section) for section in NAMED_SECTIONS}
    completed = []
    for name in suite.ids:
        scenario = suite.get_scenario(name)
        if not (missing := list(map(str, to_list(scenario.get("draft"))))):
            continue
        used = {
            (reference, reference in named[section])
            for section, names in list_references(scenario).items()
            for reference in names
        }
        resolved = {
            reference for reference, is_defined in used if is_defined and (reference, False) not in used
        }
        resolved |= {MISSING_EXPECTATION} if scenario.get("expect") else set()
        still_missing = [reference for reference in missing if parse_resource_name(reference) not in resolved]
        if still_missing and still_missing != missing:
            suite.replace_scenario(name, scenario | {"draft": still_missing})
        elif not still_missing:
            suite.replace_scenario(name, {key: value for key, value in scenario.items() if key != "draft"})
            completed.append(name)
    return completed
