"""The names, stored records, hashes and seeds of version 0.3.0. The files in `data` never change."""

import inspect
import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import rig
from tests.golden import internals
from tests.golden.surface import describe_commands, describe_schema, find_record_models, resolve_path
from tests.support.command import RIG

DATA_DIRECTORY = Path(__file__).with_name("data")
CALLER_AUDIO = Path(__file__).parents[2] / "audio_fixtures/caller-order.flac"


def read_golden(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


def copy_suite(name, directory):
    shutil.copy(CALLER_AUDIO, directory / "caller.flac")
    return Path(shutil.copy(DATA_DIRECTORY / name, directory))


def run_command(*arguments):
    result = subprocess.run([RIG, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout


def select_expected_keys(actual, expected):
    """`actual` without the keys that later releases have added."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected, strict=False))
    return actual


@pytest.mark.parametrize("record_name", read_golden("record-schemas"))
def test_a_stored_record_keeps_its_fields_types_and_defaults(record_name):
    expected = set(read_golden("record-schemas")[record_name])
    schemas = [describe_schema(model.model_json_schema()) for model in find_record_models()]
    actual = min(schemas, key=lambda lines: (len(expected - lines), len(lines)))
    assert expected - actual == set()
    released_paths = {"$", *expected, *(line.partition(" ")[0] for line in expected)}
    newly_required = [
        line
        for line in actual - expected
        if line.endswith(" is required") and line.rpartition(".")[0] in released_paths
    ]
    assert newly_required == []


def test_scenario_hashes_are_unchanged(tmp_path):
    hashes = internals.compute_scenario_hashes(copy_suite("every-field.yaml", tmp_path))
    assert hashes == read_golden("scenario-hashes")


def test_each_seeded_stream_gives_the_same_output(tmp_path):
    actual = internals.sample_random_streams(copy_suite("seeded.yaml", tmp_path))
    expected = read_golden("random-streams")
    for utterances in expected["audio_noise"].values():
        for utterance in utterances:  # floating-point rounding differs between CPUs
            utterance["rms"] = pytest.approx(utterance["rms"], rel=0.005, abs=1)
    assert actual == expected


@pytest.mark.parametrize(("path", "expected_parameters"), read_golden("python-api").items())
def test_a_documented_python_name_keeps_its_path_and_parameters(path, expected_parameters):
    target = resolve_path(path)
    assert target is not None or expected_parameters is None
    if expected_parameters is not None:
        parameters = list(inspect.signature(target).parameters)
        assert [name for name in parameters if name in expected_parameters] == expected_parameters


def test_each_command_and_option_exists():
    assert set(read_golden("commands")) - describe_commands(internals.get_cli()) == set()


def test_each_suite_key_exists():
    actual = describe_schema(json.loads(run_command("schema")), with_types=False)
    assert set(read_golden("suite-keys")) - actual == set()


def test_each_settings_key_exists():
    actual = describe_schema(internals.SETTINGS_MODEL.model_json_schema(), with_types=False)
    assert set(read_golden("settings-keys")) - actual == set()


def read_tables(database):
    database.row_factory = sqlite3.Row
    names = [row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    return {name: list(map(dict, database.execute(f'SELECT * FROM "{name}"'))) for name in names}


@pytest.fixture
def released_tables(rig_home):
    """The rows of a store at revision 0006, which is left in RIG_HOME with its recordings' paths in place."""
    rig_home.mkdir()
    shutil.copy(DATA_DIRECTORY / "revision-0006.db", rig_home / "rig.db")
    with closing(sqlite3.connect(rig_home / "rig.db")) as database:
        tables = read_tables(database)
    for row in tables["calls"]:
        if audio := json.loads(row["record"])["audio"]:
            (rig_home / audio).parent.mkdir(parents=True, exist_ok=True)
            (rig_home / audio).touch()
    return tables


def test_every_kind_of_stored_run_opens_field_for_field(released_tables, rig_home):
    expected_runs = read_golden("revision-0006-runs")
    assert {run["reason"] for run in expected_runs} == {
        *(
            "manual",
            "rerun",
            "judge",
            "shrink",
            "stress",
            "sweep",
            "load",
            "checkup",
            "by_hand",
            "import",
            "drift",
        )
    }
    with closing(rig.Store()) as store:
        assert store.run_ids() == [run["id"] for run in expected_runs]
        for expected in expected_runs:
            actual = json.loads(
                store.load(expected["id"]).model_dump_json().replace(str(rig_home), "RIG_HOME")
            )
            assert select_expected_keys(actual, expected) == expected


def test_opening_a_store_keeps_every_row_that_cannot_be_derived_again(released_tables, rig_home):
    rig.Store().close()
    with closing(sqlite3.connect(rig_home / "rig.db")) as database:
        tables = read_tables(database)
    for name in ("runs", "calls", "production", "assessments", "reports", "watch_memory", "alerts", "outbox"):
        assert released_tables[name], name
        assert select_expected_keys(tables[name], released_tables[name]) == released_tables[name], name


def test_the_history_lists_every_stored_run(released_tables):
    listed_ids = set(re.findall(r'"id": ?"([^"]+)"', run_command("runs", "--limit", "100", "--json", "-")))
    assert {row["id"] for row in released_tables["runs"]} <= listed_ids
