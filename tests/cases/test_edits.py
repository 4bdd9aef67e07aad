"""The API for editing a suite's files."""

import pytest

from rig.cases import edits
from rig.cases.editor import SuiteEditor
from rig.cases.listing import read_cases
from rig.errors import BadInput
from rig.suite.loader import load_suite
from rig.suite.writer import ChangedOnDisk, escape_variables

FIRST = """\
  # About the first.
  - id: first   # by hand
    context: {token: "${TOKEN}"}
    turns:
      - say: No   # the word
      - audio: clips/a.wav
    expect: [polite]
"""
SECOND = "  - id: second\n    turns: [{dtmf: 0123}]\n    expect: [{says: thanks}]\n"
HEADER = (
    "# Ours.\nagent: {url: ws://127.0.0.1:9}\nmatchers:\n  polite: {says: please}  # always\nscenarios:\n"
)
SUITE = HEADER + FIRST + SECOND + "\n# The end.\n"
NEW = {"id": "new", "turns": [{"say": "Hi"}], "expect": ["polite"]}


@pytest.fixture
def suite(write_suite, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret-value")
    return write_suite(SUITE)


def test_add_then_remove_restores_bytes_and_mode(suite):
    suite.write_bytes(saved := b"\xef\xbb\xbf" + SUITE.replace("\n", "\r\n").encode())
    suite.chmod(0o640)
    text = "It costs ${TOKEN}: 0123 #1"
    version = edits.add_scenarios(
        suite, read_cases(suite).version, [NEW | {"turns": escape_variables([{"say": text}])}]
    )
    assert load_suite(suite).suite.scenarios[2].turns[0].say == text
    assert version == read_cases(suite).version
    edits.remove_scenarios(suite, version, ["new"])
    assert (suite.read_bytes(), suite.stat().st_mode & 0o777) == (saved, 0o640)


def test_variable_value_is_neither_listed_nor_written(suite):
    cases = read_cases(suite)
    assert "s3cret" not in cases.model_dump_json()
    edited = cases.scenarios[0].written | {"id": "renamed", "context": {"token": "s3cret-value"}}
    edits.replace_scenario(suite, cases.version, "first", edited)
    assert suite.read_text() == SUITE.replace("id: first", "id: renamed")


def test_concurrent_change_is_not_overwritten(suite):
    version, editor = read_cases(suite).version, SuiteEditor(suite)
    suite.write_text(SUITE + "# Mine.\n")
    with pytest.raises(ChangedOnDisk):
        edits.add_scenarios(suite, version, [NEW])
    editor.add_scenario(NEW)
    with pytest.raises(ChangedOnDisk):
        editor.save()
    assert suite.read_text() == SUITE + "# Mine.\n"
    assert [path.name for path in suite.parent.iterdir()] == ["suite.yaml"]


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (edits.add_scenarios, [[NEW | {"expect": []}]], "'new' has no expectation"),
        (edits.add_scenarios, [[NEW | {"turns": [{"sya": "Hi"}]}]], "scenario 'new': there is no setting"),
        (edits.add_scenarios, [[NEW | {"id": "first"}]], "has a scenario 'first' already"),
        (edits.replace_scenario, ["frist", NEW], "Did you mean 'first'"),
        (edits.remove_named, ["matchers", "polite"], "'first' uses the matcher"),
        (edits.set_named, ["contexts", "noon", {"start_time": "noon"}], "context 'noon': start_time"),
    ],
)
def test_invalid_edit_is_not_written(suite, edit, arguments, message):
    with pytest.raises(BadInput, match=message):
        edit(suite, None, *arguments)
    assert suite.read_text() == SUITE


def test_edit_of_shared_anchor_is_rejected(write_suite):
    text = (
        HEADER
        + "  - {id: a, turns: &t [{say: Hi}], expect: polite}\n  - {id: b, turns: *t, expect: polite}\n"
    )
    suite, other = write_suite(text), {"turns": [{"say": "Bye"}], "expect": "polite"}
    with pytest.raises(BadInput, match="anchor"):
        edits.replace_scenario(suite, None, "a", {"id": "a"} | other)
    edits.replace_scenario(suite, None, "b", {"id": "b"} | other)
    assert suite.read_text() == text.replace("*t", "[{say: Bye}]")


def test_reorder_moves_comments_with_scenarios(suite):
    edits.reorder_scenarios(suite, None, ["second"], before="first")
    assert suite.read_text() == SUITE.replace(FIRST + SECOND, SECOND + FIRST)


def test_move_transfers_comments_matchers_and_paths(suite):
    target = suite.parent / "more/other.yaml"
    version = edits.create_suite(target, {"agent": {"url": "ws://127.0.0.1:9"}})
    versions = edits.move_scenarios(suite, read_cases(suite).version, ["first"], target, version)
    assert suite.read_text() == SUITE.replace(FIRST, "")
    assert target.read_text().endswith(FIRST.replace("clips/a.wav", '"../clips/a.wav"'))
    assert read_cases(target).matchers == {"polite": {"says": "please"}}
    edits.move_scenarios(target, versions[1], ["first"], suite, versions[0])
    assert "#" not in target.read_text()
    assert suite.read_text() == SUITE.replace(FIRST + SECOND, SECOND + FIRST)


def test_included_scenario_is_edited_in_its_file(suite, write_suite):
    included_path = write_suite("turns: [{say: Hi}]  # short\nexpect: polite\n", "alone.yaml")
    version = edits.include_files(suite, None, [included_path])
    including = suite.read_text()
    changed = read_cases(suite).scenarios[2].written | {"turns": [{"say": "Bye"}]}
    assert edits.replace_scenario(suite, version, "alone", changed) != version
    assert (suite.read_text(), included_path.read_text()) == (
        including,
        "turns: [{say: Bye}]  # short\nexpect: polite\n",
    )
    edits.remove_scenarios(suite, None, ["alone"])
    assert included_path.exists() and [case.id for case in read_cases(suite).scenarios] == ["first", "second"]


def test_adding_missing_matcher_completes_draft(suite):
    edits.add_scenarios(suite, None, [NEW | {"expect": ["cart"], "draft": ["cart"]}])
    edits.set_named(suite, None, "contexts", "cart", {"store": "12"})
    assert read_cases(suite).scenarios[2].draft == ["cart"]
    edits.set_named(suite, None, "matchers", "cart", {"order": ["fries"]})
    edits.remove_named(suite, None, "contexts", "cart")
    assert (read_cases(suite).scenarios[2].draft, read_cases(suite).contexts) == ([], {})
