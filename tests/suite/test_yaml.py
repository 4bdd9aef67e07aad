"""The two YAML parsers, the emitter and in-place editing."""

import copy
import re
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.suite.parser import YamlSyntaxError, compose_with_ruamel, compose_yaml, read_document
from rig.suite.writer import emit_block, escape_variables, parse_raw, rewrite_document

TEXT = """\
# c0
list:   # c1
# c2
- name: x   # c3
  turns:
  # c4
  - say: héllo😀 # c5
    # c6
  -   say: |
        two
        lines
      with: [1, {b: c}, says: x]  # c7

  # c8
- blank:
  nested:
    - - 1
      - 2
    -
    - k
flow: {a: 1,  # c9
    b: [ ], c: "q"}
"""
VALUES = ["No", "0123", 12, 1.5, True, None, "a: b #c", "", [], {}, ["x", "y, z"], {"k": [{"m": "é\n"}]}]


def summarize_node(node):
    if node is None or node.kind == "scalar":
        return node and (node.value, node.style, node.value and (node.line, node.start))
    return node.kind, node.line, [summarize_node(child) for child in node.value]


@settings(max_examples=100)
@given(st.integers(0, len(TEXT)), st.integers(0, 2), st.text(":-[]{}#&*!|>'\"%@`?,\n a<\\", max_size=3))
def test_libyaml_fast_path_agrees_with_ruamel(offset, deleted_count, inserted):
    text = TEXT[:offset] + inserted + TEXT[offset + deleted_count :]
    try:
        expected = summarize_node(compose_with_ruamel(text))
    except YamlSyntaxError:
        return
    assert summarize_node(compose_yaml(text)) == expected


def mutate_data(data, rng):
    key = rng.choice(list(data) if isinstance(data, dict) else range(len(data))) if data else None
    value, action = copy.deepcopy(rng.choice(VALUES)), rng.choice(["add", "remove", "set"])
    if key is not None and isinstance(data[key], dict | list) and rng.random() < 0.75:
        mutate_data(data[key], rng)
    elif key is None or action == "add":
        data.insert(rng.randint(0, len(data)), value) if isinstance(data, list) else data.update(new=value)
    elif action == "remove":
        del data[key]
    else:
        data[key] = value


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_rewrite_preserves_every_comment(rng):
    document = parse_raw(Path("suite"), TEXT + "last: 1\n")
    expected = copy.deepcopy(document.data)
    for _ in range(2):
        mutate_data(expected, rng)
    text = rewrite_document(document, expected)
    assert parse_raw(Path("suite"), text).data == expected
    assert sorted(re.findall(r"# c\d", text)) == re.findall(r"# c\d", TEXT)


def test_rewrite_modifies_only_changed_values():
    document = parse_raw(Path("suite"), TEXT)
    expected = copy.deepcopy(document.data)
    expected["list"][0]["turns"][0]["say"], expected["flow"]["c"] = "No", "r"
    assert rewrite_document(document, expected) == TEXT.replace("héllo😀", '"No"').replace('"q"', "r")


@settings(max_examples=100)
@given(st.text() | st.lists(st.sampled_from([*"$${}:-# ,'\"\n", "PATH", "No", "0123", "~"])).map("".join))
def test_emitted_string_round_trips_in_both_parsers(text):
    data = {"say": text, "forbidden": [text]}
    assert read_document(Path("suite"), emit_block(escape_variables(data))).data == data
    assert yaml.safe_load(emit_block(data)) == data
