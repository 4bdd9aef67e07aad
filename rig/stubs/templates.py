"""Jinja templates inside JSON values. A string that is a single expression keeps the result's type.

The sandbox allows no loops and no Python calls, and limits the size of the output.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from jinja2 import (
    ChainableUndefined,
    Template,
    TemplateError,
    Undefined,
    UndefinedError,
    meta,
    nodes,
    pass_context,
)
from jinja2.exceptions import SecurityError
from jinja2.filters import do_round, sync_do_map
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rig.stubs import messages
from rig.stubs.messages import MAX_BODY_BYTES, StubError, parse_json
from rig.text.formatting import to_text

_SAFE_FILTERS = (
    *("abs", "capitalize", "count", "default", "first", "float", "int", "last", "length", "list", "lower"),
    *("max", "min", "reject", "rejectattr", "reverse", "select", "selectattr", "sort", "string", "sum"),
    *("title", "trim", "unique", "upper"),
)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=ChainableUndefined, keep_trailing_newline=True)
        self.globals.clear()
        self.filters = {name: self.filters[name] for name in _SAFE_FILTERS}
        self.filters |= {
            "from_json": _from_json_filter,
            "join": _join_filter,
            "map": _map_filter,
            "replace": _replace_filter,
            "round": _round_filter,
        }

    def getitem(self, obj: Any, argument: Any) -> Any:
        try:
            return obj[argument]
        except TypeError, LookupError:
            return self.undefined(obj=obj, name=argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up keys only, so that `args.items` is the argument and not the dict method."""
        return self.getitem(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str | list | tuple) or isinstance(right, str | list | tuple):
            raise SecurityError(f"{operator} takes numbers. Convert text with | int or | float")
        # A float power overflows, where an integer power would exhaust memory.
        return super().call_binop(context, operator, float(left) if operator == "**" else left, right)


def _check_length(character_count: int) -> None:
    if character_count > MAX_BODY_BYTES:
        raise SecurityError(f"the text would be over {MAX_BODY_BYTES:,} characters")


def _from_json_filter(text: Any) -> Any:
    return parse_json(str(text))


def _join_filter(items: Any, separator: str = "") -> str:
    texts = [to_text(item) for item in items if not isinstance(item, Undefined)]
    _check_length(sum(map(len, texts)) + len(texts) * len(separator))
    return separator.join(texts)


def _replace_filter(value: Any, old: Any, new: Any) -> str:
    text, old, new = str(value), str(old), str(new)
    _check_length(len(text) + text.count(old) * len(new))
    return text.replace(old, new)


def _round_filter(value: float, precision: int = 0, method: Any = "common") -> float:
    return do_round(value, max(-20, min(precision, 20)), method)


@pass_context
def _map_filter(context: Context, items: Any, name: str | None = None, **by_attribute: Any) -> Any:
    """Pass no arguments to the mapped filter: with arguments, every item could grow to the size limit."""
    return sync_do_map(context, items, name) if name else sync_do_map(context, items, **by_attribute)


VARIABLE_NAMES = ("args", "context", "state")

_MAX_CHARACTERS = 10_000
_SANDBOX = Sandbox()


def render_templates(value: Any, variables: Mapping[str, Any]) -> Any:
    """Render every template in `value`. Raise StubError if one fails."""
    try:
        return messages.copy_json(_render_value(value, variables))
    except Exception as error:
        raise StubError(
            f"a template failed: {error}. If the arguments are at fault, set `parameters`"
        ) from error


def evaluate_condition(condition: str, variables: Mapping[str, Any]) -> bool:
    """Return False if the condition uses an undefined value. Raise StubError for other errors."""
    try:
        return bool(render_templates(condition.strip(), variables))
    except StubError as failure:
        if isinstance(failure.__cause__, UndefinedError):
            return False
        raise


def validate_templates(value: Any, names: tuple[str, ...] = VARIABLE_NAMES) -> Iterator[str]:
    """Yield validation errors. This also fills the compilation cache before the first request."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from validate_templates(item, names)
    elif _is_template(value):
        try:
            _compile_template(value)
        except (TemplateError, RecursionError) as error:
            fix = "A template is an expression in braces, such as {{ args.size | default(1) }}."
            yield f"{value!r:.60} is not a valid template: {str(error).rstrip('.')}. {fix}"
            return
        for name in sorted(meta.find_undeclared_variables(_SANDBOX.parse(value)) - set(names)):
            yield f"a template cannot see {name!r}. Start from {', '.join(names)}, as in args.{name}."


def is_single_expression(text: str) -> bool:
    return len(_parse_expressions(text.strip())) == 1


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and "{{" in value


def _render_value(value: Any, variables: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {name: _render_value(item, variables) for name, item in value.items()}
    if isinstance(value, list):
        return [_render_value(item, variables) for item in value]
    if not _is_template(value):
        return value
    parts = _to_json_value(vars(_compile_template(value).make_module(dict(variables)))["parts"])
    if len(parts) == 1:
        return parts[0]
    return "".join(to_text(part) for part in parts if part is not None)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Undefined):
        return None
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_to_json_value, value))
    return value


def _parse_expressions(text: str) -> list[nodes.Expr]:
    if len(text) > _MAX_CHARACTERS:
        raise TemplateError(f"it is over {_MAX_CHARACTERS:,} characters")
    tree = _SANDBOX.parse(text)
    outputs = [node for node in tree.body if isinstance(node, nodes.Output)]
    if len(outputs) < len(tree.body):
        raise TemplateError("{% %} statements are not supported")
    if tree.find(nodes.Call):
        raise TemplateError("nothing can be called; use a filter, such as | upper")
    return [part for output in outputs for part in output.nodes]


@cache
def _compile_template(text: str) -> Template:
    """Compile to an assignment of the expressions to a list; rendering would convert them to strings."""
    assignment = nodes.Assign(nodes.Name("parts", "store"), nodes.List(_parse_expressions(text)), lineno=1)
    tree = nodes.Template([assignment], lineno=1)
    tree.set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree)
