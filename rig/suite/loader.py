"""Loads and validates a suite. Each validation error gives the file, the line, the cause and the fix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ForwardRef, get_args, get_origin
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rig.errors import BadInput, suggest_name
from rig.suite.callers import get_context_names
from rig.suite.expectations import Expect
from rig.suite.includes import (
    bundle_files,
    iter_standalone_strings,
    load_included_documents,
    merge_documents,
    unbundle_files,
)
from rig.suite.parser import Document, KeyPath, pause_gc, read_document
from rig.suite.scenario import Scenario
from rig.suite.schema import Suite, iter_credential_candidates
from rig.suite.secrets import Secrets
from rig.text.formatting import join_truncated

_MAX_NAMES = 10
_DRAFT_FIX = "Bring matchers in with `rig cases import`, or write them and remove `draft`."


def parse_resource_name(reference: str) -> str:
    """A reference is either a name or a full resource path that ends in the name."""
    return unquote(reference.rpartition("/")[2])


def format_missing_references(scenario: Scenario) -> str:
    return ", ".join(map(parse_resource_name, scenario.draft))


def describe_draft(scenario: Scenario) -> str:
    return f"{scenario.id!r} is a draft, which lacks {format_missing_references(scenario)}. {_DRAFT_FIX}"


def describe_skipped_drafts(ids: Sequence[str]) -> str:
    return f"Skipped as drafts: {join_truncated(ids, _MAX_NAMES)}. `rig cases list` says what they lack."


_TYPE_MISMATCH_ERRORS = (
    "model_type",
    "dict_type",
    "list_type",
    "string_type",
    "int_type",
    "float_type",
    "bool_type",
)


def format_validation_errors(
    errors: list[ErrorDetails], root: type[BaseModel], document: Document
) -> list[tuple[KeyPath, str]]:
    # A misspelt key is also reported as a missing one. Keep only the first error.
    misspelt_parents = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    errors = [
        error
        for error in errors
        if not (error["type"] == "missing" and error["loc"][:-1] in misspelt_parents)
    ]
    # Every branch of a union reports an error. Type mismatches are the least informative of them.
    informative_paths = [
        document.to_source_path(error["loc"])
        for error in errors
        if error["type"] not in _TYPE_MISMATCH_ERRORS
    ]
    explained = {key_path[:length] for key_path in informative_paths for length in range(len(key_path) + 1)}
    problems = []
    for error in errors:
        key_path = document.to_source_path(error["loc"])
        is_type_mismatch = error["type"] in _TYPE_MISMATCH_ERRORS and key_path != error["loc"]
        if not (is_type_mismatch and key_path in explained):
            problems.append((error["loc"], _format_error(error, root, document)))
        if is_type_mismatch:
            explained.add(key_path)
    return problems


def _format_error(error: ErrorDetails, root: type[BaseModel], document: Document) -> str:
    key_path, value, context = error["loc"], error["input"], error.get("ctx", {})
    source_path = (
        key_path
        if error["type"] in ("missing", "extra_forbidden")
        else document.to_source_path(key_path) or key_path
    )
    name = next((part for part in reversed(source_path) if isinstance(part, str)), document.path.name)
    if (
        len(key_path) == 2 and key_path[0] == "agent"
    ):  # a command-line option may have set it, and not the file
        name = str(key_path[1])
    match error["type"]:
        case "extra_forbidden" if value == "" and not suggest_name(
            name, _list_valid_keys(root, key_path[:-1])
        ).startswith("Did"):
            return f"{name!r} has no value. If it is the end of a text with a comma, put that text in quotes."
        case "extra_forbidden":
            return (
                f"there is no setting named {name!r} here. "
                f"{suggest_name(name, _list_valid_keys(root, key_path[:-1]))}"
            )
        case "missing":
            return f"`{name}` is missing. Add it."
        case "value_error":
            return f"{name}: {context['error']}.".replace("?.", "?")
        case _ if value == "":
            return f"{name}: this is blank. Give it a value (in quotes, if it has a #), or remove it."
        case "literal_error":
            choices = [choice.strip("' ") for choice in context["expected"].replace(" or ", ",").split(",")]
            return f"{name}: {value!r:.60} is not a choice. {suggest_name(str(value), choices)}"
        case "int_parsing":
            return f"{name}: {value!r:.60} is not a whole number. Write digits alone, as in 1500."
        case "model_type" if key_path[-2:-1] == ("faults",):
            return f"faults: these go under a stub's name, as in `faults: {{NAME: {{{name}: {value}}}}}`."
        case "model_type":
            names = ", ".join(_list_valid_keys(root, key_path)[:8])
            return f"{name}: found {value!r:.60} where `name: value` belongs. The names here include {names}."
        case "dict_type":
            return f"{name}: this takes `name: value` pairs, with no dash or quotes around a pair."
        case "list_type":
            return f"{name}: this takes a list. Begin each item with a dash."
        case "string_type" if isinstance(value, list):
            fix = (
                "Use says_all or says_any"
                if name == "says"
                else "Give one value, in quotes if it has brackets"
            )
            return f"{name}: this does not take a list. {fix}."
        case "string_type":
            return f"{name}: this takes text. Put it in quotes."
    return f"{name}: {error['msg'].removeprefix('Input ').removeprefix('String ')}, but is {value!r:.60}."


def _list_valid_keys(root: type[BaseModel], key_path: KeyPath) -> list[str]:
    """Return the valid keys of the section at `key_path`, across all branches of a union."""
    types: list[Any] = [root]
    for part in (part for part in key_path if isinstance(part, str)):
        nested_types = [
            nested_type for candidate in types for nested_type in _iter_field_types(candidate, part)
        ]
        # A component that is not a field names a branch of a union.
        types = (
            nested_types
            or [candidate for candidate in types if getattr(candidate, "__name__", "") in part]
            or types
        )
    names = [
        field.alias or name
        for section in filter(_is_model, types)
        for name, field in sorted(
            section.model_fields.items(), key=lambda item: item[0] not in section.__annotations__
        )
    ]
    return list(dict.fromkeys(names))


def _iter_field_types(parent_type: Any, name: str) -> Iterator[Any]:
    if get_origin(parent_type) is dict:
        yield from _iter_container_types(get_args(parent_type)[1], parent_type)
    elif _is_model(parent_type):
        for field_name, field_info in parent_type.model_fields.items():
            if name in (field_name, field_info.alias):
                yield from _iter_container_types(field_info.annotation, parent_type)


def _iter_container_types(annotation: Any, owner: Any) -> Iterator[Any]:
    """Yield the model and dict types in `annotation`, including those of list items."""
    if isinstance(annotation, ForwardRef):  # a recursive model
        yield owner
    elif _is_model(annotation) or get_origin(annotation) is dict:
        yield annotation
    else:
        for argument in get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]:
            yield from _iter_container_types(argument, owner)


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


Problem = tuple[KeyPath, str]

_MAX_PROBLEMS = 10
_PLACEHOLDER_AGENT = {"url": "ws://agent.invalid"}


class SuiteValidationError(BadInput):
    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = problems
        """The first `_MAX_PROBLEMS` errors, each with its key path in the suite."""


@dataclass(frozen=True)
class SuiteFile:
    suite: Suite
    document: Document
    secrets: Secrets
    included: dict[str, Document] = field(default_factory=dict)
    """Keyed by path, relative to the suite's directory."""

    @property
    def directory(self) -> Path:
        return self.document.path.absolute().parent

    @property
    def stored_text(self) -> str:
        """The text to store with a run: the suite and its included files, with literal credentials masked."""
        included = {name: document.text for name, document in self.included.items()}
        return self.secrets.select_literals().mask(bundle_files(self.document.text, included))

    def raise_validation_error(self, problems: list[Problem]) -> None:
        """Raise BadInput if `problems` is not empty."""
        if problems:
            raise _build_validation_error(self.document, self.secrets, problems)


@pause_gc()
def load_suite(
    path: Path, agent: dict[str, Any] | None = None, text: str | None = None, *, for_editing: bool = False
) -> SuiteFile:
    """Load a suite. `agent` overrides the file's agent settings, and `text` replaces the file's content.

    With `for_editing`, the suite need not have an agent or a scenario yet.
    """
    text, copies = (None, {}) if text is None else unbundle_files(text)
    document = read_document(path, text)
    included = load_included_documents(document, copies)
    data: dict[str, Any] = {"name": path.stem, **({"agent": _PLACEHOLDER_AGENT} if for_editing else {})}
    data |= merge_documents(document, included)
    if agent and isinstance(data.setdefault("agent", {}), dict):
        data["agent"] = data["agent"] | agent
    secrets = get_environment_secrets(document)
    try:
        suite = Suite.model_validate(data, context={"folder": path.absolute().parent})
    except ValidationError as error:
        errors = error.errors()
        for (
            error_details
        ) in errors:  # mask first: a secret that a message has truncated would not be recognized
            error_details["input"] = secrets.mask_data(error_details["input"])
        raise _build_validation_error(
            document, secrets, format_validation_errors(errors, Suite, document)
        ) from None
    for name, value in iter_standalone_strings(included):  # the run stores a copy of those files
        secrets = secrets.add_request(value, {name: value})
    loaded = SuiteFile(suite, document, _add_suite_credentials(secrets, suite), included)
    if not (suite.scenarios or for_editing):
        loaded.raise_validation_error(
            [(("scenarios",), "this suite has no scenario. Add one under `scenarios:`.")]
        )
    loaded.raise_validation_error(list(_find_unknown_references(suite)))
    loaded.raise_validation_error(list(_validate_scenarios(suite)))
    return loaded


def get_environment_secrets(document: Document) -> Secrets:
    return Secrets.from_variables(document.variables)


def _add_suite_credentials(secrets: Secrets, suite: Suite) -> Secrets:
    agent = suite.agent
    tokens = agent.auth_token, agent.bearer_token, *(server.credential for server in agent.ice_servers)
    secrets = secrets.add_values(*tokens, agent.password, suite.stubs.token if suite.stubs else None)
    for llm in filter(None, (suite.llm, suite.judge.llm, suite.personas.llm)):
        secrets = secrets.add_values(llm.api_key).add_request(llm.base_url or "", {}).add_headers(llm.headers)
    parameters = {name: value for name, value in agent.parameters.items() if isinstance(value, str)}
    contexts = [section.context for section in (suite, *suite.scenarios)]
    secrets = secrets.add_headers(agent.headers)
    for environment in (agent.env, *(profile.env for profile in suite.profiles.values())):
        secrets = secrets.add_environment(environment)
    for variables in (
        parameters,
        *contexts,
        *(context.get_variables() for context in suite.contexts.values()),
    ):
        secrets = secrets.add_request(agent.url, variables)
    for name, value in iter_credential_candidates(agent, suite.sweep, *suite.profiles.values()):
        secrets = secrets.add_request("", {name: value})
    for _, expect in _iter_expectations(suite):
        if expect.order and expect.order.url:
            secrets = secrets.add_request(expect.order.url, {}).add_headers(expect.order.headers)
    return secrets


def _iter_expectations(suite: Suite) -> Iterator[tuple[KeyPath, Expect]]:
    lists: list[tuple[KeyPath, list[Expect]]] = [(("expect",), suite.expect)]
    lists += [(("matchers", name), expects) for name, expects in suite.matchers.items()]
    for index, scenario in enumerate(suite.scenarios):
        lists.append((("scenarios", index, "expect"), scenario.expect))
        lists += [
            (("scenarios", index, "turns", turn_index, "expect"), step.expect)
            for turn_index, step in enumerate(scenario.turns)
        ]
    return (
        ((*key_path, index), expect) for key_path, expects in lists for index, expect in enumerate(expects)
    )


def _find_unknown_references(suite: Suite) -> Iterator[Problem]:
    drafts = {("scenarios", index) for index, scenario in enumerate(suite.scenarios) if scenario.draft}
    for key_path, expect in _iter_expectations(suite):
        for name in () if key_path[:2] in drafts else expect.matcher or ():
            if key_path[0] == "matchers" and name in suite.matchers:
                yield (
                    key_path,
                    f"a matcher cannot use another, such as {name!r}. Name both where they are used.",
                )
            elif name not in suite.matchers:
                fix = "Write an expectation as `says: thank you`, or add this under `matchers:`."
                hint = suggest_name(name, list(suite.matchers)) if suite.matchers else fix
                yield key_path, f"there is no matcher named {name!r:.80}. {hint}"
    for key_path, section in [
        ((), suite),
        *((("scenarios", index), scenario) for index, scenario in enumerate(suite.scenarios)),
    ]:
        for name in get_context_names(section.context):
            if name not in suite.contexts and key_path not in drafts:
                fix = "Write variables as `name: value`, or add this under `contexts:`."
                hint = suggest_name(name, list(suite.contexts)) if suite.contexts else fix
                yield (*key_path, "context"), f"there is no context named {name!r:.80}. {hint}"


def _build_validation_error(document: Document, secrets: Secrets, problems: list[Problem]) -> BadInput:
    lines = list(
        dict.fromkeys(document.format_error(key_path, secrets.mask(text)) for key_path, text in problems)
    )
    if len(lines) > _MAX_PROBLEMS:
        lines[_MAX_PROBLEMS:] = [f"…and {len(lines) - _MAX_PROBLEMS} more."]
    masked_problems = [(key_path, secrets.mask(text)) for key_path, text in problems[:_MAX_PROBLEMS]]
    return SuiteValidationError("\n".join(lines), masked_problems)


def _validate_scenarios(suite: Suite) -> Iterator[Problem]:
    seen_ids = set()
    has_suite_checks = suite.expect or suite.forbidden or suite.judge.uses_model(suite.llm)
    for index, scenario in enumerate(suite.scenarios):
        key_path = ("scenarios", index)
        if scenario.id in seen_ids:
            yield (*key_path, "id"), f"two scenarios have the id {scenario.id!r}. Rename one."
        seen_ids.add(scenario.id)
        if not (has_suite_checks or scenario.list_expectations() or scenario.forbidden or scenario.draft):
            fix = "Add one, such as `expect: [{latency_p95_ms: 1500}]`."
            yield key_path, f"scenario {scenario.id!r} has no expectation, so it checks nothing. {fix}"
        if (
            scenario.turns
            and scenario.turns[0].overlap_after_ms is not None
            and suite.agent.greeting == "none"
        ):
            yield (
                (*key_path, "turns", 0),
                "with `greeting: none` the first turn has no speech to barge in on. Add a turn before it.",
            )
