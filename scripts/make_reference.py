"""Generate docs/reference.md from the field docstrings of the suite models."""

import json
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rig.suite.noise import Matrix, Noise
from rig.suite.reference import read_field_descriptions
from rig.suite.scenario import CallSettings, Scenario, Step, TurnSettings
from rig.suite.schema import Suite
from rig.suite.stubs import Faults, Stubs

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

_EXCLUDED_MODELS = {Noise, Stubs, Faults, Matrix}
_BASE_MODELS = {Suite: CallSettings, Scenario: CallSettings, CallSettings: TurnSettings, Step: TurnSettings}
_TITLES = {
    Suite: "A suite",
    Scenario: "A scenario",
    CallSettings: "On a suite or a scenario",
    Step: "A turn",
    TurnSettings: "On a suite, a scenario or a turn",
}


def get_declared_fields(model):
    inherited = _BASE_MODELS[model].model_fields if model in _BASE_MODELS else {}
    return {name: field for name, field in model.model_fields.items() if name not in inherited}


def find_models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from find_models(argument)


def collect_sections():
    """Map each model to its heading: the main models first, then nested ones under their shortest path."""
    titles, queue = dict(_TITLES), [(model, "") for model in _TITLES]
    for model, path in queue:
        for name, field in get_declared_fields(model).items():
            for nested_model in find_models(field.annotation):
                if nested_model not in titles and nested_model not in _EXCLUDED_MODELS:
                    titles[nested_model] = f"`{path}{name}`"
                    queue.append((nested_model, f"{path}{name}."))
    return titles


def format_default(name, field):
    if field.is_required():
        return "" if name == "name" else "required"
    if field.default in (None, [], {}) or isinstance(field.default, BaseModel):
        return ""
    return f"`{json.dumps(to_jsonable_python(field.default)).strip(chr(34))}`"


def render_reference():
    lines = [
        "# Suite reference",
        "",
        "Every setting of a suite, except those of [noise](noise.md) and [stubs](stubs.md).",
        "`scripts/make_reference.py` generates this page, and `rig schema` prints the same as JSON Schema.",
    ]
    for model, title in collect_sections().items():
        lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        descriptions = read_field_descriptions(model)
        for name, field in get_declared_fields(model).items():
            description = " ".join(descriptions.get(name, "").split())
            lines.append(f"| `{field.alias or name}` | {format_default(name, field)} | {description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_reference())
