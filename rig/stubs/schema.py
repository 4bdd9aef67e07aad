"""JSON Schema validation of tool arguments, with a bounded matching time for regular expressions."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import re2
import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from rig.stubs.messages import Arguments, StubError, parse_json_or_text

BACKTRACKING_LIMIT_S = 0.25


@cache
def create_safe_validator(draft: Any) -> Any:
    """Override jsonschema's pattern keywords, which use `re` and can take exponential time."""

    def validate_additional_properties(
        validator: Any, allowed: Any, instance: Any, schema: Any
    ) -> Iterator[ValidationError]:
        if isinstance(instance, dict) and (patterns := schema.get("patternProperties")):
            matched = (
                name for name in instance if any(_search_pattern(pattern, name) for pattern in patterns)
            )
            schema = {"properties": dict.fromkeys([*schema.get("properties", ()), *matched])}
        yield from draft.VALIDATORS["additionalProperties"](validator, allowed, instance, schema)

    overrides = {
        "pattern": _validate_pattern,
        "patternProperties": _validate_pattern_properties,
        "additionalProperties": validate_additional_properties,
    }
    return validators.extend(draft, overrides)  # type: ignore[no-untyped-call]


def strip_dialect(schema: Any) -> Any:
    """Remove `$schema`. jsonschema reverts to its default keywords there, as through `$ref: "#"`."""
    if isinstance(schema, list):
        return list(map(strip_dialect, schema))
    if not isinstance(schema, dict):
        return schema
    entries = (
        (name, item) for name, item in schema.items() if name != "$schema" or not isinstance(item, str)
    )
    return {name: strip_dialect(item) for name, item in entries}


def _validate_pattern(validator: Any, expression: str, text: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(text, str) and not _search_pattern(expression, text):
        yield ValidationError(f"{text!r} does not match {expression!r}")


def _validate_pattern_properties(
    validator: Any, patterns: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    for name, value in instance.items() if isinstance(instance, dict) else ():
        for expression, subschema in patterns.items():
            if _search_pattern(expression, name):
                yield from validator.descend(value, subschema, path=name, schema_path=expression)


def _search_pattern(expression: str, text: str) -> bool:
    """RE2 takes linear time, but lacks the lookaheads that generated schemas often have."""
    if re2_pattern := _compile_re2(expression):
        return bool(re2_pattern.search(text))
    try:
        return bool(regex.search(expression, text, timeout=BACKTRACKING_LIMIT_S))
    except TimeoutError:
        fix = "Write it with no lookaround or backreference"
        raise TimeoutError(
            f"the pattern {expression!r:.60} took over {BACKTRACKING_LIMIT_S} s. {fix}"
        ) from None


@cache
def _compile_re2(expression: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(expression, options)
    except re2.error:
        return None


# The default registry would fetch a $ref over the network.
_NO_REMOTE_REFS: Registry[Any] = Registry()
_TYPES = {"integer": (int,), "number": (int, float), "boolean": (bool,), "object": (dict,), "array": (list,)}


class ArgumentSchema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        validator = create_safe_validator(_get_validator_class(schema))
        self._validator = validator(strip_dialect(schema), registry=_NO_REMOTE_REFS)
        self.properties: Mapping[str, Any] = schema.get("properties", {})

    def validate_arguments(
        self, arguments: Any, is_unknown: Callable[[object], bool] = lambda value: False
    ) -> str | None:
        """Return the most relevant validation error, ignoring values for which `is_unknown` is true.

        Raises StubError if the schema cannot be applied.
        """
        if not isinstance(arguments, dict):
            return f"the arguments must be a JSON object, not {arguments!r:.60}"
        try:
            error = best_match(
                candidate
                for candidate in self._validator.iter_errors(arguments)
                if not (
                    (candidate.context or isinstance(candidate.instance, str))
                    and is_unknown(candidate.instance)
                )
            )
        except Exception as failure:
            raise StubError(f"the schema could not be applied: {failure!s:.200}") from failure
        if error is None:
            return None
        key_path = ".".join(map(str, error.absolute_path))
        message = error.message if len(error.message) < 300 else f"…{error.message[-300:]}"
        return f"{key_path:.100}: {message}" if key_path else message

    def coerce_fields(self, fields: list[tuple[str, str]]) -> Arguments:
        """Convert string fields from a path, query or form to the types that the schema declares."""
        grouped: dict[str, list[str]] = {}
        for name, text in fields:
            grouped.setdefault(name, []).append(text)
        return {name: _coerce_values(texts, self.properties.get(name)) for name, texts in grouped.items()}


def validate_schema(schema: Mapping[str, Any]) -> Iterator[str]:
    try:
        _get_validator_class(schema).check_schema(schema)
    except SchemaError as error:
        key_path = ".".join(map(str, error.absolute_path))
        fix = 'Correct it; text such as "null" or "1" needs quotes.'
        yield f"this is not a valid JSON Schema at `{key_path}`: {error.message:.200}. {fix}"
        return
    if schema.get("type", "object") != "object":
        yield "arguments are always an object. Write `type: object`, and list them under `properties`."
    root = DRAFT202012.create_resource(schema)
    pending = [(root, _NO_REMOTE_REFS.resolver_with_root(root))]
    keywords: set[str] = set()
    while pending:
        resource, resolver = pending.pop()
        keywords.update(resource.contents)
        pending += [
            (subschema, resolver.in_subresource(subschema)) for subschema in _get_subschemas(resource)
        ]
        if isinstance(resource.contents, dict) and (ref := resource.contents.get("$ref")):
            try:
                resolver.lookup(ref)
            except Unresolvable, ValueError:
                yield f"the $ref {ref!r:.80} is not in this schema, and none is fetched. Copy it into $defs."
    if keywords >= {"unevaluatedProperties", "patternProperties"}:
        yield "unevaluatedProperties runs patternProperties with no time limit. Use additionalProperties."


def _get_subschemas(resource: Any) -> list[Any]:
    # Older drafts allow a list under `items`.
    return [subschema for subschema in resource.subresources() if isinstance(subschema.contents, dict)]


def _get_validator_class(schema: Mapping[str, Any]) -> Any:
    if not isinstance(schema.get("$schema"), str):
        return Draft202012Validator
    return validators.validator_for(schema, default=Draft202012Validator)


def _iter_types(schema: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(schema, dict):
        kinds = schema.get("type", [])
        yield from ((kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds))
        for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from _iter_types(choice)


def _coerce_values(texts: list[str], schema: Any) -> Any:
    choices = dict(_iter_types(schema))
    if len(texts) == 1 and "string" not in choices:
        value = parse_json_or_text(texts[0].lower() if texts[0] in ("True", "False") else texts[0])
        if any(type(value) in _TYPES.get(kind, ()) for kind in choices):
            return value
    if "array" in choices:
        return [_coerce_values([text], choices["array"].get("items")) for text in texts]
    return texts[0] if len(texts) == 1 else texts
