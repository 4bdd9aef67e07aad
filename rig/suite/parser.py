"""Parses YAML into plain data, with the source line of each value, and substitutes `${NAME}`.

Scalars stay strings, so `No` is a word and `0123` is four DTMF digits. Unquoted scalars that YAML would
silently misread are rejected.
"""

import gc
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from rig.errors import BadInput
from rig.suite.fields import Unquoted
from rig.text.files import read_text


@contextmanager
def pause_gc(*, freeze: bool = False) -> Iterator[None]:
    """Pause the garbage collector, which would otherwise take half the time of loading a large suite.

    With `freeze`, for a command that is about to exit, the objects created are never scanned afterwards.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()


MAX_DEPTH = 40
MAX_VALUES = 500_000

# ruamel.yaml (YAML 1.2) defines the accepted syntax and reports every error. libyaml is a fast path: with it,
# `load_suite` takes 0.22 s of CPU for 1,000 three-turn scenarios (296 kB), against 1.21 s without. libyaml
# implements YAML 1.1, so it is skipped for text that matches these patterns, which 1.2 may parse differently.
_VERSION_DEPENDENT_CHARACTER = re.compile("[\t\x85\u2028\u2029\ufeff]")
_VERSION_DEPENDENT_SYNTAX = re.compile(r"[\s\[{,][&*][\w-]+[?:%@`]|[\[{,]\s*[:?]|[|>][-+\d]*#|^%|\n%|!!\s")


@dataclass(slots=True)
class Node:
    kind: Literal["scalar", "list", "mapping"]
    value: Any
    """A scalar's text, a list's items, or a mapping's keys and values alternately."""
    start: int
    end: int
    line: int
    style: str | None = None
    """A scalar's quote character or block indicator, or `flow` for a flow collection."""
    tag: str | None = None
    is_alias: bool = False
    """For an alias, `start` and `end` locate the alias, and the other fields are those of the anchor."""

    @property
    def pairs(self) -> Iterable[tuple[Node, Node]]:
        return zip(self.value[::2], self.value[1::2], strict=True)


class YamlSyntaxError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line, self.problem = line, problem


class DocumentTooLargeError(Exception):
    """The document exceeds MAX_DEPTH, MAX_VALUES or MAX_CHARACTERS."""

    def __init__(self, line: int) -> None:
        self.line = line


def compose_yaml(text: str) -> Node | None:
    """Return None for an empty document. Raises YamlSyntaxError or DocumentTooLargeError."""
    if not (_VERSION_DEPENDENT_CHARACTER.search(text) or _VERSION_DEPENDENT_SYNTAX.search(text)):
        with suppress(yaml.YAMLError, UnicodeError, YamlSyntaxError):  # ruamel.yaml may accept the text
            return _build_tree(yaml.parse(text, yaml.CBaseLoader))
    return compose_with_ruamel(text)


def compose_with_ruamel(text: str) -> Node | None:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    try:
        return _build_tree(YAML(typ="safe", pure=True).parse(text))
    except MarkedYAMLError as error:
        problem = str(error.problem)
        is_unclosed = "stream end" in problem or "end of stream" in problem
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        raise YamlSyntaxError(mark.line + 1, problem) from error
    except ReaderError as error:
        raise YamlSyntaxError(text.count("\n", 0, error.position) + 1, "a control character") from error
    except (AssertionError, ValueError, OverflowError) as error:
        raise YamlSyntaxError(1, "an unknown %YAML version, or an escape that is no character") from error


def _build_tree(events: Iterable[Any]) -> Node | None:
    """Accepts the events of PyYAML and of ruamel.yaml, whose classes have the same names."""
    root = Node("list", [], 0, 0, 1)
    open_nodes, anchors, value_count = [root], dict[str, Node](), 0
    for event in events:
        name, mark, end = type(event).__name__, event.start_mark, event.end_mark.index
        if name == "ScalarEvent":
            node = Node("scalar", event.value, mark.index, end, mark.line + 1, event.style or None, event.tag)
        elif name in ("MappingStartEvent", "SequenceStartEvent"):
            style = "flow" if event.flow_style else None
            node = Node("mapping" if name[0] == "M" else "list", [], mark.index, end, mark.line + 1, style)
        elif name in ("MappingEndEvent", "SequenceEndEvent"):
            open_nodes.pop().end = end
            continue
        elif name == "AliasEvent":
            if event.anchor not in anchors:
                raise YamlSyntaxError(mark.line + 1, f"found undefined alias {event.anchor!r}")
            node = replace(anchors[event.anchor], start=mark.index, end=end, is_alias=True)
        elif name == "DocumentStartEvent" and root.value:
            raise YamlSyntaxError(mark.line + 1, "but found another document")
        else:
            continue
        parent = open_nodes[-1]
        value_count += parent.kind == "list" or len(parent.value) % 2
        if len(open_nodes) > MAX_DEPTH or value_count > MAX_VALUES:
            raise DocumentTooLargeError(mark.line + 1)
        parent.value.append(node)
        if not node.is_alias:
            if event.anchor:
                anchors[event.anchor] = node
            if node.kind != "scalar":
                open_nodes.append(node)
    return next(iter(root.value), None)


_PHRASE_LIST_KEYS = ("forbidden", "says_any", "says_all")
_OPENING_QUOTES, _CLOSING_QUOTES = tuple("\u201c\u2018\u201e"), tuple("\u201d\u2019\u201c")
_VERBATIM_KEYS = {"context", "contexts", "stubs", "profiles", "sweep", "headers", "api_key", "tags"}
_VERBATIM_KEYS |= {"calls_tool", "never_calls_tool", "state", "matches", "never_matches"}
"""Keys whose values are used verbatim. Other values are spoken, so curly quotes there are harmless."""


def check_unquoted_scalar(node: Node, key_path: tuple[str | int, ...], text: str) -> str | None:
    """Return an error message if YAML would misread this unquoted scalar. `text` is the whole file."""
    if node.value.startswith(_OPENING_QUOTES) and _is_misquoted(node, key_path, text):
        return "YAML takes curly quotes for part of the text. Type straight ones."
    if node.value.endswith(".000") and len(node.value) < 8 and str(key_path[-1]).endswith("_ms"):
        return f"{node.value} would be read as {node.value[:-4]}. Write digits alone, as in 1500."
    following_text = text[node.end : node.end + 40] if text.startswith((" #", ","), node.end) else ""
    if not (following_text or "," in node.value or "$" in node.value):
        return None
    name = next((part for part in reversed(key_path) if isinstance(part, str)), "")
    is_phrase_list = name in _PHRASE_LIST_KEYS
    if re.match(r" #\d", following_text) or (
        name == "dtmf" and re.match(r" #[\d*# ]*\r?(\n|$)", following_text)
    ):
        return "YAML takes the # here for a comment. Put the text in quotes."
    if is_phrase_list and node.value[-1:].isdigit() and re.match(r",\d{3}\b", following_text):
        return "YAML splits this number at its comma. Put it in quotes."
    if is_phrase_list and key_path[-1] == name and "," in node.value:
        return "is this one phrase or several? Put one in quotes, and several in [brackets]."
    if node.value[:1] == "$" and node.value[1:] in os.environ:
        return (
            f"to use the environment variable, write ${{{node.value[1:]}}}. For the text, put it in quotes."
        )
    return None


def _is_misquoted(node: Node, key_path: tuple[str | int, ...], text: str) -> bool:
    if node.value.endswith(_CLOSING_QUOTES):
        return key_path[0] == "agent" or not _VERBATIM_KEYS.isdisjoint(key_path)
    return text.startswith(",", node.end)  # in a flow collection, the comma splits the quoted phrase


KeyPath = tuple[str | int, ...]

MAX_CHARACTERS = 50_000_000
"""Counted after aliases are expanded."""

VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_QUOTING_HINT = (
    "Put text that holds a colon, or begins with a symbol, in straight quotes, and check the indentation"
)


@dataclass
class Document:
    path: Path
    text: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that were substituted, with their values."""
    source_texts: dict[str, str] = field(default_factory=dict)
    """Maps each substituted string to its source text, which contains `${…}`."""
    parts: dict[KeyPath, tuple[Document, KeyPath]] = field(default_factory=dict, repr=False)
    """The source document and key path of each included or top-level scenario, matcher and context."""
    root: Node | None = field(default=None, repr=False)
    substitutes_variables: bool = True
    """Whether `${…}` is substituted."""
    value_count: int = 0
    character_count: int = 0
    """Both counts are taken after aliases are expanded."""

    def format_error(self, key_path: KeyPath, problem: str) -> str:
        document, key_path = self.find_source(key_path)
        return f"{document.path}:{document.lines.get(document._filter_existing_path(key_path), 1)}: {problem}"

    def find_source(self, key_path: KeyPath) -> tuple[Document, KeyPath]:
        """Map a key path in the merged suite to its source document and its key path there."""
        document, start = self.parts.get(key_path[:2], (self, key_path[:2]))
        return document, (*start, *key_path[2:])

    def to_source_path(self, key_path: KeyPath) -> KeyPath:
        """Drop the components that the file lacks: a lone item's index, a union's branch, a missing key."""
        if key_path[:2] not in self.parts:
            return self._filter_existing_path(key_path)
        document, start = self.parts[key_path[:2]]
        return (*key_path[:2], *document._filter_existing_path((*start, *key_path[2:]))[len(start) :])

    def _filter_existing_path(self, key_path: KeyPath) -> KeyPath:
        existing_path: KeyPath = ()
        for part in key_path:
            if (*existing_path, part) in self.lines:
                existing_path = (*existing_path, part)
        return existing_path


def read_document(path: Path, text: str | None = None) -> Document:
    if text is None:
        text = read_text(path, "Name a suite's YAML file; `rig init` writes one.")
    document = parse_yaml(path, text)
    if not isinstance(document.data, dict):
        raise BadInput(f"{path}:1: this is not a suite. It needs `agent:` and `scenarios:`; see `rig init`.")
    return document


@pause_gc()
def parse_yaml(path: Path, text: str, *, substitutes_variables: bool = True) -> Document:
    """Parse YAML with a root of any kind. `data` is None for a scalar or empty document."""
    document = Document(path, text, substitutes_variables=substitutes_variables)
    try:
        root = document.root = compose_yaml(text)
        if root and root.kind != "scalar":
            document.data = _convert_node(root, (), document)
    except YamlSyntaxError as error:
        nearby_lines = "\n".join(text.split("\n")[max(0, error.line - 2) : error.line])
        raise BadInput(
            f"{path}:{error.line}: {_describe_syntax_error(error.problem, nearby_lines)}."
        ) from error
    except DocumentTooLargeError as error:
        limits = f"{MAX_DEPTH} deep, {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
        fix = "Flatten it, use fewer aliases, or split the file."
        raise BadInput(f"{path}:{error.line}: this is over {limits}. {fix}") from None
    return document


def _describe_syntax_error(problem: str, nearby_lines: str) -> str:
    if "control character" in problem:
        return "there is a control character here. Remove it"
    if "\\t" in problem:
        return "YAML does not allow a tab here. Use spaces"
    if ":\xa0" in nearby_lines:
        return "a colon here, or just above, has a non-breaking space after it. Type a plain space"
    if "escape" in problem:
        return "a backslash in double quotes is an escape. Use single quotes"
    return f"this is not valid YAML ({problem}). {_QUOTING_HINT}"


def _convert_node(node: Node, key_path: KeyPath, document: Document) -> Any:
    document.lines.setdefault(key_path, node.line)
    if len(key_path) > MAX_DEPTH:
        raise DocumentTooLargeError(node.line)
    _add_to_size(document, node, 1, len(node.value) if node.kind == "scalar" else 0)
    if node.kind == "scalar":
        return _convert_scalar(node, key_path, document)
    if node.kind == "mapping":
        mapping = {}
        for name, (key, value) in _resolve_entries(node, document, depth=0).items():
            document.character_count += len(name)
            document.lines[child_path := (*key_path, name)] = key.line
            mapping[name] = _convert_node(value, child_path, document)
        return mapping
    return [_convert_node(item, (*key_path, index), document) for index, item in enumerate(node.value)]


def _add_to_size(document: Document, node: Node, value_count: int, character_count: int = 0) -> None:
    """Count expanded sizes, since a few lines of nested aliases can expand exponentially."""
    document.value_count += value_count
    document.character_count += character_count
    if document.value_count > MAX_VALUES or document.character_count > MAX_CHARACTERS:
        raise DocumentTooLargeError(node.line)


def _resolve_entries(node: Node, document: Document, depth: int) -> dict[str, tuple[Node, Node]]:
    """Return a mapping's entries, including those merged with `<<`, which its own entries override."""
    path = document.path
    if node.kind != "mapping" or depth > 4:
        raise BadInput(f"{path}:{node.line}: `<<` merges mappings, at most four deep. Write this out.")
    entries: dict[str, tuple[Node, Node]] = {}
    merged: list[dict[str, tuple[Node, Node]]] = []
    for key, value in node.pairs:
        if key.kind != "scalar":
            raise BadInput(f"{path}:{key.line}: a key must be a scalar. Put a {{{{ template }}}} in quotes.")
        if key.value == "<<":
            sources = value.value if value.kind == "list" else [value]
            _add_to_size(document, key, len(sources))
            for source in {id(source.value): source for source in sources}.values():
                merged.append(_resolve_entries(source, document, depth + 1))
        elif key.value in entries:
            problem = f"{key.value!r} is already on line {entries[key.value][0].line}"
            raise BadInput(f"{path}:{key.line}: {problem}. Remove one, or add a dash.")
        else:
            entries[key.value] = (key, value)
    if not merged:
        return entries
    _add_to_size(document, node, sum(map(len, merged)))
    return {name: entry for mapping in (*reversed(merged), entries) for name, entry in mapping.items()}


def _convert_scalar(node: Node, key_path: KeyPath, document: Document) -> str:
    if node.tag and node.tag != "!" and node.tag.startswith("!"):
        raise BadInput(document.format_error(key_path, f"YAML takes a leading ! for a tag. {_QUOTING_HINT}."))
    if not node.style and (problem := check_unquoted_scalar(node, key_path, document.text)):
        raise BadInput(document.format_error(key_path, problem))
    text: str = node.value
    if node.style == '"' and not text.isascii():  # JSON escapes an emoji as a surrogate pair
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = (
        _substitute_variables(text, key_path, document)
        if document.substitutes_variables and "${" in text
        else text
    )
    return text if node.style else Unquoted(text)


def _substitute_variables(source_text: str, key_path: KeyPath, document: Document) -> str:
    def substitute_match(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if value := os.environ.get(name):
            document.variables[name] = value
            return value
        if default is None:
            problem = f"the environment variable {name} is not set. Set it, or write ${{{name}:-default}}."
            raise BadInput(document.format_error(key_path, problem))
        return default

    end = source_text.rfind("}") + 1  # otherwise each unclosed ${ would scan to the end of the text
    text = VARIABLE.sub(substitute_match, source_text[:end]) + source_text[end:]
    if text != source_text:
        document.source_texts[text.strip()] = source_text
    return text
