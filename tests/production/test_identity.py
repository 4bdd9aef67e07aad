"""Distinct files are distinct calls, and the same file is stored once."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rig import Store, forget_calls, import_calls
from rig.cli.main import app
from rig.production.api import CallInbox
from rig.production.ingestion import KeyResolver
from rig.store.production import CallFilter, count_production_calls
from tests.support import exports

GREETING = "Hello there."
CARDS = ["My card number is 4111 1111 1111 1111.", "My card number is 5105 1051 0510 1111."]
PHONES = ["Call me on 415 555 0123.", "Call me on 415 555 0199."]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIG_CACHE", str(tmp_path / "cache"))


def create_payload(text, **fields):
    return exports.build_native_export(("caller", text), ("agent", "Thank you."), **fields)


def write_calls(name, *texts, **fields):
    (path := Path("calls", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(create_payload(text, **fields))}\n" for text in texts))
    return path


def count_calls():
    with closing(Store()) as store:
        return count_production_calls(store, CallFilter(is_forgotten=None))


@pytest.mark.parametrize("texts", [[GREETING] * 2, CARDS])
@pytest.mark.parametrize("names", [("a.json", "b.json"), ("1/call.json", "2/call.json")])
@pytest.mark.parametrize("is_one_import", [True, False])
def test_distinct_files_are_distinct_calls_and_each_is_stored_once(texts, names, is_one_import):
    paths = [write_calls(name, text) for name, text in zip(names, texts, strict=True)]
    for batch in [paths] if is_one_import else paths:
        import_calls(batch)
    assert count_calls() == 2
    for name, text in zip(names, texts, strict=True):
        os.utime(write_calls(name, text), (0, 0))
    assert (len(import_calls(paths[::-1]).known), count_calls()) == (2, 2)


def test_each_line_of_a_growing_log_is_one_call():
    import_calls(write_calls("log.jsonl", *CARDS, GREETING))
    imported = import_calls(write_calls("log.jsonl", *CARDS, GREETING, GREETING))
    assert (len(imported.known), len(imported.run.calls), count_calls()) == (3, 1, 4)


def test_rewritten_file_is_new_call_if_stored_text_differs():
    for text in PHONES:
        import_calls(write_calls("call.json", text))
    assert count_calls() == 2


@pytest.mark.parametrize("settings", [("none", "all"), ("all", None), (None, "phones")])
def test_other_redaction_settings_do_not_store_a_file_again(settings):
    path = write_calls("a.json", f"{CARDS[0]} {PHONES[0]}")
    for setting in settings:
        import_calls(path, redact=setting and [setting])
    assert count_calls() == 1


def test_erased_call_is_not_reimported_after_file_moves():
    [call] = import_calls(write_calls("a.json", CARDS[0])).run.calls
    forget_calls([call.id])
    Path("calls").rename("archive")
    assert import_calls("archive").run.notes == ["Forgotten before, and left out: 1."]
    assert len(import_calls(write_calls("new.json", CARDS[1])).run.calls) == 1


@pytest.mark.parametrize(
    "texts",
    [
        [CARDS[0], "My card number is 4242 4242 4242 4242."],
        [f"{CARDS[0]} The security code is {code}." for code in (123, 987)],
        [f"My card number is four {f'{digit} ' * 15}" for digit in ("one", "two")],
    ],
)
@pytest.mark.parametrize("fields", [{}, {"id": 1}])
def test_nothing_stored_depends_on_redacted_digits(texts, fields):
    records = []
    for index, text in enumerate(texts):
        os.utime(path := write_calls("a.json", text, **fields), (0, 0))
        [call] = import_calls(path, home=f"store-{index}").run.calls
        records.append(call.model_dump(exclude={"id"}))
    assert records[0] == records[1]


@pytest.mark.parametrize("text", [GREETING, CARDS[0]])
def test_calls_that_an_earlier_release_stored_are_recognized_and_can_be_forgotten(text, monkeypatch):
    paths = [write_calls(name, text) for name in ("a.json", "b.json")]
    with monkeypatch.context() as patch:
        patch.setattr(KeyResolver, "assign_keys", lambda _, offers: offers)
        [old_call] = import_calls(paths).run.calls
    imported = import_calls(paths)
    assert (imported.known, [call.origin.file for call in imported.run.calls]) == ([old_call.id], ["b.json"])
    assert forget_calls([old_call.id]).calls == [old_call.id]
    assert (import_calls(paths).run.calls, count_calls()) == ([], 2)


def test_the_summary_counts_every_duplicate():
    original = write_calls("a.json", GREETING, id=7)
    assert "Duplicates" not in CliRunner().invoke(app, ["import", "calls"]).output
    write_calls("other.json", GREETING, GREETING, id=8)
    shutil.copy(original, "calls/copy.json")
    output = CliRunner().invoke(app, ["import", "calls"]).output
    assert "not stored separately: 2." in output and "not stored again: 1," in output
    assert count_calls() == 2


def test_webhook_calls_that_differ_in_redacted_digits_are_distinct_and_a_retry_is_not():
    with closing(Store()) as store:
        inbox = CallInbox(store, ["cards"])
        results = [inbox.ingest_payload(create_payload(text))[0] for text in (*CARDS, CARDS[0])]
    assert [result.outcome for result in results] == ["new", "new", "known"]
    assert (
        exports.parse_call(create_payload(CARDS[0])).origin.key[:12] not in results[0].call.model_dump_json()
    )
