"""Writes suite files: the YAML emitter, in-place editing of YAML text, and atomic saves.

The emitter quotes every string that a YAML 1.1 or 1.2 parser could read as another type. An edit preserves
comments and the formatting of unchanged entries. A save never overwrites a concurrent change.
"""

import fcntl
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from typing import Any

from rig.errors import BadInput, RigError
from rig.files import replace_atomically
from rig.suite.fields import Unquoted, coerce_scalars
from rig.suite.parser import VARIABLE, Document, Node, parse_yaml
from rig.text.files import read_text

_PLAIN = re.compile(r"[^\W\d_](?:[\w ./'!()+-]*[\w./'!()+-])?")
_RESERVED_SCALAR = re.compile(r"(?i)y|n|yes|no|on|off|true|false|null")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_MAX_FLOW_LIST_LENGTH = 80


class VerbatimItem(dict[str, Any]):
    """A list item with its source text, from the dash onwards and with comments, to be emitted verbatim."""

    text: str


def has_verbatim_items(data: Any) -> bool:
    """A list with source text must be emitted again even if its data is unchanged."""
    return isinstance(data, list) and any(isinstance(item, VerbatimItem) for item in data)


def escape_variables(data: Any) -> Any:
    """Escape each `${NAME}` in `data`, so that the loader does not substitute it."""
    if isinstance(data, dict):
        return {name: escape_variables(item) for name, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(escape_variables, data))
    if isinstance(data, str) and "${" in data:
        return VARIABLE.sub(r"$\g<0>", data)
    return data


def to_json_data(data: Any) -> Any:
    """Convert unquoted scalars such as `12` and `true` to JSON values, if they serialize back identically."""
    if type(data) is str or isinstance(data, VerbatimItem):
        return data
    if isinstance(data, dict):
        return {name: to_json_data(item) for name, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(to_json_data, data))
    if isinstance(data, float):
        data = Unquoted(data)
    if isinstance(data, Unquoted) and not isinstance(value := coerce_scalars(data), str):
        return value if json.dumps(value) == data else data
    return data


def emit_block(data: Any, column: int = 0) -> str:
    """Emit block style at `column`, with no indentation on the first line and no final newline."""
    new_line = "\n" + " " * column
    if isinstance(data, dict) and data:
        return new_line.join(
            f"{emit_flow(name)}:{emit_mapping_value(item, column)}" for name, item in data.items()
        )
    if isinstance(data, list) and data:
        return new_line.join(
            re.sub(r"\n(?=.)", new_line, item.text)
            if isinstance(item, VerbatimItem)
            else f"- {emit_block(item, column + 2)}"
            for item in data
        )
    return emit_flow(data)


def emit_mapping_value(value: Any, column: int) -> str:
    """Emit the text after the colon of a key that starts at `column`."""
    if not (value and isinstance(value, dict | list)):
        return f" {emit_flow(value)}"
    is_scalar_list = isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)
    if is_scalar_list and len(flow_text := emit_flow(value)) <= _MAX_FLOW_LIST_LENGTH:
        return f" {flow_text}"
    return "\n" + " " * (column + 2) + emit_block(value, column + 2)


def emit_flow(data: Any, *, quoted: bool = False) -> str:
    """Emit flow style. With `quoted`, the result is also valid JSON."""
    if isinstance(data, dict):
        pairs = (
            f"{emit_flow(name, quoted=quoted)}: {emit_flow(item, quoted=quoted)}"
            for name, item in data.items()
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(data, list):
        return f"[{', '.join(emit_flow(item, quoted=quoted) for item in data)}]"
    if isinstance(data, Unquoted) and not isinstance(coerce_scalars(data), str):
        return data
    if (
        isinstance(data, str)
        and not quoted
        and _PLAIN.fullmatch(data)
        and not _RESERVED_SCALAR.fullmatch(data)
    ):
        return data
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(data, ensure_ascii=False))


class ChangedOnDisk(BadInput):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has changed since it was read, so nothing was written. Read it again.")


@dataclass(frozen=True)
class Rewrite:
    path: Path
    old: str | None
    """The file's text when it was read, or None if the file must not exist."""
    new: str


def save_files(rewrites: Sequence[Rewrite]) -> None:
    """Write and check all temporary files before the first rename. Files are replaced in the given order."""
    targets = [pending.path.resolve() for pending in rewrites]
    try:
        with ExitStack() as stack:
            for directory in sorted({target.parent for target in targets}):
                directory.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(directory, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX)
            for rewrite in reversed(rewrites):  # the stack unwinds in reverse order
                content = _encode_text(rewrite)
                stack.enter_context(replace_atomically(rewrite.path)).write_bytes(content)
            for pending in rewrites:
                if (read_text(pending.path) if pending.path.exists() else None) != pending.old:
                    raise ChangedOnDisk(pending.path)
    except OSError as error:
        names = " and ".join(str(pending.path) for pending in rewrites)
        raise RigError(f"could not write {names}: {error.strerror}. The content is unchanged.") from error


def _encode_text(rewrite: Rewrite) -> bytes:
    """Keep the file's byte order mark. Raises OSError if the file is read-only."""
    if not rewrite.path.exists():
        return rewrite.new.encode()
    with rewrite.path.open("r+b") as file:
        return BOM_UTF8 * (file.read(len(BOM_UTF8)) == BOM_UTF8) + rewrite.new.encode()


_DASH = re.compile(r"(?:#.*|[^-#&]|&\S+)*-")
_COLON = re.compile(r"\s*:")
_COMMENT_LINE = re.compile(r"(?:\n[ ]*)*\n([ ]*)#.*")
_COMMENT = re.compile(r"#.*")


@dataclass(frozen=True)
class Entry:
    key: Node | None
    value: Node
    comment_start: int
    """The offset of the comment lines directly above the entry."""
    start: int
    """The offset of the entry's dash or key."""
    end: int
    """The end offset, including the rest of the last line and any comments indented below the entry."""


class Layout:
    """Locates list and mapping entries in YAML text. The text must have LF line endings."""

    def __init__(self, text: str) -> None:
        self.text = text

    def get_column(self, offset: int) -> int:
        return offset - self.text.rfind("\n", 0, offset) - 1

    def list_entries(self, node: Node) -> list[Entry]:
        if node.style == "flow":
            return [
                Entry(key, value, (key or value).start, (key or value).start, self.get_span(value)[1])
                for key, value in _list_children(node)
            ]
        entries: list[Entry] = []
        for key, value in _list_children(node):
            start = key.start if key else self._find_dash(entries[-1].end if entries else node.start)
            entries.append(
                Entry(
                    key,
                    value,
                    self._find_comment_start(start, entries),
                    start,
                    self._find_entry_end(key, value, start),
                )
            )
        return entries

    def get_span(self, node: Node) -> tuple[int, int]:
        if is_block(node):
            entries = self.list_entries(node)
            return entries[0].comment_start, entries[-1].end
        return node.start, node.start + len(self.text[node.start : node.end].rstrip())

    def find_indicator_end(self, entry: Entry) -> int:
        """Return the offset just after the entry's colon or dash."""
        if not entry.key:
            return entry.start + 1
        colon = _COLON.match(self.text, entry.key.end)
        return colon.end() if colon else entry.key.end

    def list_comments(self, entry: Entry) -> list[str]:
        """Return the comments between `entry.start` and `entry.end`."""
        comments, offset = [], entry.start
        if self.text.find("#", offset, entry.end) < 0:
            return []
        for scalar in (*filter(None, [entry.key]), *_iter_scalars(entry.value)):
            if offset <= scalar.start < entry.end:
                comments += _COMMENT.findall(self.text, offset, scalar.start)
                offset = scalar.end
        return comments + _COMMENT.findall(self.text, offset, entry.end)

    def _find_dash(self, offset: int) -> int:
        dash = _DASH.match(self.text, offset)
        assert dash
        return dash.end() - 1

    def _find_comment_start(self, start: int, previous_entries: list[Entry]) -> int:
        column, min_offset = self.get_column(start), previous_entries[-1].end if previous_entries else 0
        if self.text[start - column : start].strip():
            return start
        while (above := self.text.rfind("\n", 0, max(0, start - column - 1)) + 1) > min_offset:
            if not self.text.startswith(" " * column + "#", above):
                break
            start = above + column
        return start

    def _find_entry_end(self, key: Node | None, value: Node, start: int) -> int:
        while is_block(value):
            key, value = (value.value[-2] if value.kind == "mapping" else None), value.value[-1]
        is_blank = value.start == value.end
        end = (key.end if key else value.start) if is_blank else self.get_span(value)[1]
        end = len(self.text) if (line_end := self.text.find("\n", end)) < 0 else line_end
        column = self.get_column(start)
        while (comment := _COMMENT_LINE.match(self.text, end)) and len(comment[1]) > column:
            end = comment.end()
        return end


def is_block(node: Node) -> bool:
    return node.kind != "scalar" and node.style != "flow" and not node.is_alias


def _list_children(node: Node) -> list[tuple[Node | None, Node]]:
    return list(node.pairs) if node.kind == "mapping" else [(None, item) for item in node.value]


def _iter_scalars(node: Node) -> Iterator[Node]:
    if node.kind == "scalar" or node.is_alias:
        yield node
    else:
        for part in node.value:
            yield from _iter_scalars(part)


Pairing = list[tuple[Any, int | None]]
"""Each key or index of the new data, in output order, with the index of its old entry or None if new."""


def parse_raw(path: Path, text: str) -> Document:
    """Parse without substituting `${NAME}`, so that the data contains no value from the environment."""
    document = parse_yaml(path, text.replace("\r\n", "\n"), substitutes_variables=False)
    document.data = to_json_data(document.data)
    return document


def rewrite_document(document: Document, data: Any, removed_ids: Collection[str] = ()) -> str:
    """Return the text of a `parse_raw` document, edited so that it parses to `data`.

    Comments are kept, except those inside a removed scenario and those above a scenario in `removed_ids`.
    """
    assert document.root
    editor, root = _Editor(document.text, removed_ids, is_json=document.root.style == "flow"), document.root
    start, end = editor.get_span(root)
    return (
        document.text[:start]
        + editor.rewrite_collection(root, document.data, to_json_data(data))
        + document.text[end:]
    )


def append_scenarios(text: str, scenarios: Sequence[Mapping[str, Any]]) -> str:
    """Append `scenarios` to the suite in `text`."""
    document = parse_raw(Path("suite"), text)
    all_scenarios = [*(document.data.get("scenarios") or ()), *escape_variables(scenarios)]
    return match_line_endings(text, rewrite_document(document, document.data | {"scenarios": all_scenarios}))


def replace_setting(text: str, index: int, name: str, value: Mapping[str, Any]) -> str:
    """Replace the setting `name` of the scenario at `index`."""
    document = parse_raw(Path("suite"), text)
    scenarios = list(document.data["scenarios"])
    scenarios[index] = scenarios[index] | {name: escape_variables(value)}
    return match_line_endings(text, rewrite_document(document, document.data | {"scenarios": scenarios}))


def match_line_endings(original: str, text: str) -> str:
    return text.replace("\n", "\r\n") if "\r\n" in original else text


class _Editor(Layout):
    def __init__(self, text: str, removed_ids: Collection[str], *, is_json: bool) -> None:
        super().__init__(text)
        self._removed_ids, self._is_json = removed_ids, is_json

    def rewrite_collection(self, node: Node, old: Any, new: Any) -> str:
        """Return the text that replaces the span of `node`."""
        entries = self.list_entries(node)
        pairing = _pair_keys(entries, old, new) if isinstance(new, dict) else _pair_items(old, new)
        return (self._rewrite_block if is_block(node) else self._rewrite_flow)(
            node, entries, pairing, old, new
        )

    def _rewrite_block(self, _: Node, entries: list[Entry], pairing: Pairing, old: Any, new: Any) -> str:
        column = self.get_column(entries[0].start)
        new_line = "\n" + " " * column
        gaps = [
            self.text[previous.end : following.comment_start] for previous, following in pairwise(entries)
        ]
        default_gap = "\n" + new_line if gaps and all(gap.startswith("\n\n") for gap in gaps) else new_line
        gaps, kept_indexes = [default_gap, *gaps], {index for _, index in pairing}
        orphaned_comments: dict[
            int, str
        ] = {}  # the comments of removed entries, by the index of the next kept entry
        pending_comments = ""
        for index, entry in enumerate(entries):
            if index in kept_indexes:
                orphaned_comments[index], pending_comments = pending_comments, ""
            else:
                comments = self._find_orphaned_comments(
                    entry, old[entry.key.value if entry.key else index], gaps[index]
                )
                pending_comments += "".join(new_line + comment for comment in comments)
        parts = []
        for key, old_index in pairing:
            if old_index is None:
                parts += [
                    default_gap,
                    emit_block({key: new[key]} if isinstance(new, dict) else [new[key]], column),
                ]
                continue
            entry = entries[old_index]
            if isinstance(new[key], VerbatimItem):
                parts += [orphaned_comments[old_index], gaps[old_index], emit_block([new[key]], column)]
                continue
            parts += [
                orphaned_comments[old_index],
                gaps[old_index],
                self.text[entry.comment_start : entry.start],
            ]
            old_value = old.get(key) if isinstance(old, dict) else old[old_index]
            if key == "<<" or (old_value == new[key] and not has_verbatim_items(new[key])):
                parts.append(self.text[entry.start : entry.end])
            else:
                body = self._rewrite_block_entry(entry, old_value, new[key], column)
                parts += [
                    *(
                        comment + new_line
                        for comment in self._find_lost_comments(entry, old_value, new[key], body)
                    ),
                    body,
                ]
        return ("".join(parts) + pending_comments).lstrip()

    def _find_lost_comments(self, entry: Entry, old: Any, new: Any, body: str) -> list[str]:
        """Return the comments of `entry` that are missing from its replacement, `body`."""
        if is_block(entry.value) and _can_patch_collection(entry.value, old, new):
            return []
        if is_block(entry.value) and new == [] and isinstance(old, list):
            items = self.list_entries(entry.value)
            boundaries = [self.find_indicator_end(entry), *(item.end for item in items), entry.end]
            gaps = (
                self.text[after : item.comment_start] for after, item in zip(boundaries, items, strict=False)
            )
            orphaned_comments = [
                comment
                for removed in zip(items, old, gaps, strict=True)
                for comment in self._find_orphaned_comments(*removed)
            ]
            return orphaned_comments + re.findall("#.*", self.text[boundaries[-2] : boundaries[-1]])
        return [comment for comment in self.list_comments(entry) if comment not in body]

    def _find_orphaned_comments(self, entry: Entry, value: Any, gap: str) -> list[str]:
        name = _get_item_id(value)
        above = gap if name in self._removed_ids else gap + self.text[entry.comment_start : entry.start]
        return re.findall("#.*", above) + ([] if name else self.list_comments(entry))

    def _rewrite_block_entry(self, entry: Entry, old: Any, new: Any, column: int) -> str:
        node, is_nonempty_collection = entry.value, isinstance(new, dict | list) and new
        start, end = self.get_span(node)
        if _can_patch_collection(node, old, new):
            inner = self.rewrite_collection(node, old, new)
        elif not (is_nonempty_collection or is_block(node) or start == end):
            inner = emit_flow(new)
        else:
            indicator = self.text[entry.start : self.find_indicator_end(entry)]
            return indicator + (
                emit_mapping_value(new, column) if entry.key else f" {emit_block(new, column + 2)}"
            )
        return self.text[entry.start : start] + inner + self.text[end : entry.end]

    def _rewrite_flow(self, node: Node, entries: list[Entry], pairing: Pairing, old: Any, new: Any) -> str:
        start, end = self.get_span(node)
        parts = [self.text[start : entries[0].start if entries else end - 1]]
        for position, (key, old_index) in enumerate(pairing):
            if position:
                parts.append(
                    self.text[entries[old_index - 1].end : entries[old_index].start] if old_index else ", "
                )
            if old_index is None:
                is_pair = isinstance(new, dict)
                parts.append(
                    emit_flow({key: new[key]} if is_pair else [new[key]], quoted=self._is_json)[1:-1]
                )
                continue
            entry, old_value = entries[old_index], old.get(key) if isinstance(old, dict) else old[old_index]
            parts.append(self.text[entry.start : entry.value.start])
            if key == "<<" or old_value == new[key]:
                parts.append(self.text[entry.value.start : entry.end])
            elif _can_patch_collection(entry.value, old_value, new[key]):
                parts.append(self.rewrite_collection(entry.value, old_value, new[key]))
            else:
                parts.append(emit_flow(new[key], quoted=self._is_json))
        return "".join(parts) + self.text[entries[-1].end if entries else end - 1 : end]


def _can_patch_collection(node: Node, old: Any, new: Any) -> bool:
    is_same_type = any(
        isinstance(old, collection_type) and isinstance(new, collection_type)
        for collection_type in (dict, list)
    )
    # In `[says: hi]` the mapping is an implicit single pair, with no braces.
    is_implicit_pair = (
        node.style == "flow" and node.kind == "mapping" and node.value and node.value[0].start == node.start
    )
    return bool(is_same_type and old and new and not node.is_alias and not is_implicit_pair)


def _pair_keys(entries: list[Entry], old: dict[str, Any], new: dict[str, Any]) -> Pairing:
    """Existing keys keep their order. A new key goes after the key that precedes it in `new`."""
    index_by_key = {entry.key.value: index for index, entry in enumerate(entries) if entry.key}
    following: dict[str | None, Pairing] = {}
    last = None
    for key, value in new.items():
        if key in index_by_key:
            last = key
        elif key not in old or old[key] != value:  # otherwise a `<<` merge supplies it
            following.setdefault(last, []).append((key, None))
    pairing = following.get(None, [])
    for key, index in index_by_key.items():
        pairing += [(key, index), *following.get(key, ())] if key in new or key == "<<" else []
    return pairing


def _pair_items(old: list[Any], new: list[Any]) -> Pairing:
    """Pair scenarios by id, and any other changed item with the old item at its position in the diff."""
    old_keys, new_keys = ([_get_item_id(item) or repr(item) for item in items] for items in (old, new))
    sources: dict[int, int] = {}
    if all(map(_get_item_id, (*old, *new))):
        index_by_id = {name: old_index for old_index, name in enumerate(old_keys)}
        sources = {index: index_by_id.pop(name) for index, name in enumerate(new_keys) if name in index_by_id}
        if len(old) == len(new) and list(index_by_id.values()) == [
            position for position in range(len(new)) if position not in sources
        ]:
            sources |= {old_index: old_index for old_index in index_by_id.values()}  # renamed
    else:
        for _, first, last, new_first, new_last in SequenceMatcher(
            None, old_keys, new_keys, False
        ).get_opcodes():
            sources |= zip(range(new_first, new_last), range(first, last), strict=False)
    return [(index, sources.get(index)) for index in range(len(new))]


def _get_item_id(item: Any) -> str | None:
    return str(item["id"]) if isinstance(item, dict) and "id" in item else None
