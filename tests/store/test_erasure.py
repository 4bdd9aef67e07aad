from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import count

import psycopg
import pytest
from typer.testing import CliRunner

from rig.api.rerun import plan_rerun
from rig.cli.main import app
from rig.errors import BadInput
from rig.judge.metrics import compute_metrics
from rig.llm.client import ResponseCache
from rig.privacy.redaction import redact_call
from rig.production.erasure import apply_retention, forget_calls
from rig.record import Call, Ending, Finding, Run, ToolCall, Turn
from rig.record.call import Origin, ReplayMetadata, Review, WrongAnswer
from rig.record.judgement import CriterionScore, JudgeResult
from rig.record.run import ScenarioResult
from rig.record.turn import Sentence
from rig.store.production import CallFilter, list_production_calls
from rig.store.store import SpooledCall, Store
from rig.store.tables import PRODUCTION

_run_numbers = count()
SUITE = """name: shop
scenarios:
  - id: own
    turns: [say: Hello.]
  - id: made
    source: {{call: {id}}}
    turns:
      - audio: real-calls/{id}/turn-01.flac  # "zebulon"
        example_response: Hello, zebulon.
"""


def build_call(word, number=None, days=0, **overrides):
    """Build a call with `word` in every free-text field."""
    sentence = Sentence(text=word, start_ms=1700, end_ms=2500)
    fields = {
        "scenario": f"from-{word}",
        "scenario_hash": "hash",
        "origin": Origin(format="audio", key=str(hash(word)), file=f"{word}.wav", end_reason=word),
        "started_at": datetime.now(UTC) - timedelta(days),
        "from_number": number,
        "verdict": "fail",
        "context": {word: word},
        "turns": [
            Turn(speaker="caller", text=f"I am {word}. " * 400, start_ms=0, end_ms=1000, step=0),
            Turn(
                speaker="agent", text=word, start_ms=1700, end_ms=2500, latency_ms=700, sentences=[sentence]
            ),
        ],
        "tool_calls": [
            ToolCall(name="look_up", arguments={"a": [word]}, response=word, problem=word, step=5)
        ],
        "findings": [Finding(kind="loop", severity="fail", message=word, heard=word, expected=word)],
        "opinion": JudgeResult(marks={"safety": [CriterionScore(score=4, evidence=word)]}),
        "review": Review(rating="negative", wrong=[WrongAnswer(turn=1, note=word)]),
        "ended": Ending(by="agent", reason="transfer", at_ms=3000, target=word),
        "notes": [word],
    }
    return Call(id="", **fields | overrides)


def add_run_with_calls(store, reason, *calls, suite=""):
    transport = PRODUCTION if calls[0].origin else "twilio"
    fields = {"suite": "s", "agent": "a", "transport": transport, "seed": 0, "started_at": datetime.now(UTC)}
    run = Run(id=f"20270101-{next(_run_numbers):06}-ab", reason=reason, status="finished", **fields)
    run.scenarios = [ScenarioResult(id=call.scenario, hash="hash", verdict="fail") for call in calls]
    store.add_run(run, suite)
    ids = [f"{run.id}-{position + 1}" for position in range(len(calls))]
    for position, (call, call_id) in enumerate(zip(calls, ids, strict=True)):
        word = call.turns[1].text
        store.update_call(
            store.add_call(run.id, position, call.model_copy(update={"id": call_id}), word.encode())
        )
        (store.folder_of(run.id) / f"{call_id}-clip-1.flac").write_text(word)
        ResponseCache(store.home).put(ResponseCache.compute_key(call_id), call_id, word)
    return ids


def find_files_containing(directory, word):
    return [path for path in directory.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RIG_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store(history, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return history.store


def store_call_with_copies(store):
    """Store one call in every location that can hold a copy, among calls that must remain."""
    [erased_id, *_] = add_run_with_calls(
        store, "import", build_call("zebulon", "+14155550123"), *(build_call(f"other{n}") for n in range(11))
    )
    add_run_with_calls(store, "judge", build_call("zebulon"), build_call("other0"))
    replay_fields = {"origin": None, "scenario": "own"}
    add_run_with_calls(
        store,
        "manual",
        build_call("zebulon", replayed=ReplayMetadata(call_id=erased_id), **replay_fields),
        build_call("other1", **replay_fields),
    )
    add_run_with_calls(
        store, "manual", build_call("zebulon", origin=None, scenario="made"), suite=SUITE.format(id=erased_id)
    )
    store.spool.add_call(
        SpooledCall(run_id="elsewhere", position=0, call=build_call("zebulon").model_copy(update={"id": "w"}))
    )
    return erased_id


def test_erasure_removes_all_text_and_retains_counts_and_other_calls(store, tmp_path):
    erased_id = store_call_with_copies(store)
    (suite := tmp_path / "shop.yaml").write_text(SUITE.format(id=erased_id))
    (clips := tmp_path / "real-calls" / erased_id).mkdir(parents=True)
    [row] = list_production_calls(store, CallFilter(text="zebulon"))
    metrics, others = (
        compute_metrics([store.load_call(erased_id)]),
        find_files_containing(store.home / "runs", "other"),
    )

    assert forget_calls([erased_id], dry_run=True).audio_files == 8
    assert len(find_files_containing(store.home, "zebulon")) > 12
    result = CliRunner().invoke(app, ["forget", erased_id])

    assert "Forgot 1 call and 8 audio files" in result.output and "4 other calls" in result.output
    assert f"  {clips}\n  {suite}\n" in result.output
    assert (
        find_files_containing(store.home, "zebulon") == find_files_containing(store.home, "4155550123") == []
    )
    assert find_files_containing(store.home / "runs", "other") == others
    assert len(find_files_containing(store.home / "answers", "other")) == 13
    assert len(list_production_calls(store, CallFilter(text="other3"))) == 1
    [after] = list_production_calls(store, CallFilter(is_forgotten=True))
    for name in ("key", "verdict", "findings", "latencies_ms", "rating", "is_handed_off", "duration_ms"):
        assert getattr(after, name) == getattr(row, name)
    call = store.load_call(erased_id)
    assert compute_metrics([call]) == metrics and call.opinion.marks["safety"][0].score == 4
    assert "id: own" in store.load_suite_text(store.run_ids()[0])
    assert forget_calls([erased_id]).calls == [erased_id]


def test_erasure_removes_recording_name_from_replay_suites(store):
    erased_id, other = add_run_with_calls(store, "import", build_call("zebulon"), build_call("other"))
    suite = """scenarios:
      - {id: by-file, replay: calls/zebulon.wav}
      - {id: renamed, replay: {audio: zebulon-copy.wav, timing: original}}
      - {id: by-name, replay: {call: from-zebulon}}
      - {id: stays, replay: other.wav}
    """

    def build_replay(call_id, scenario):
        return build_call("hello", origin=None, scenario=scenario, replayed=ReplayMetadata(call_id=call_id))

    add_run_with_calls(
        store, "manual", build_replay(erased_id, "renamed"), build_replay(other, "stays"), suite=suite
    )
    namesake = "scenarios: [{id: namesake, replay: elsewhere/zebulon.wav}]"
    add_run_with_calls(store, "manual", build_replay(other, "namesake"), suite=namesake)

    assert len(forget_calls([erased_id]).copies) == 1
    namesake_text, replay_text = map(store.load_suite_text, store.run_ids()[:2])
    assert namesake_text == namesake
    assert "zebulon" not in replay_text and "other.wav" in replay_text
    run = store.load(store.run_ids()[1])
    store.update_run(run.model_copy(update={"suite_path": "suite.yaml"}))
    with pytest.raises(BadInput, match="'renamed' is derived from a call that has been forgotten"):
        plan_rerun(run.id, None, {}, None, store.home)


def test_erasure_purges_postgres_data_files(postgres, rig_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def find_tables_containing(word):
        """Search the server's data files, which include overwritten rows."""
        query = """SELECT relname FROM pg_class WHERE relfilenode > 0 AND oid >= 16384
            AND position(%s::bytea IN pg_read_binary_file(pg_relation_filepath(oid))) > 0"""
        with psycopg.connect(postgres, autocommit=True) as connection:
            connection.execute("CHECKPOINT")
            return {name for (name,) in connection.execute(query, [word])}

    with closing(Store()) as store:
        store_call_with_copies(store)
        assert {"calls", "spoken", "runs"} <= find_tables_containing("zebulon")
        assert len(forget_calls(callers=["415 555 0123"]).copies) == 4
        assert (
            find_tables_containing("zebulon")
            == find_tables_containing("4155550123")
            == set()
            != find_tables_containing("other3")
        )
        assert find_files_containing(rig_home, "zebulon") == []


@pytest.mark.parametrize("details", [["cards"], ["phones"]])
def test_caller_is_found_in_any_number_format(store, details):
    numbers = (
        "+14155550123",
        "(415) 555-0123",
        "sip:+14155550123@10.0.0.1",
        "+16155550123",
        "07700 900123",
        None,
    )
    ids = add_run_with_calls(
        store,
        "import",
        *(redact_call(build_call(f"w{n}", number), details) for n, number in enumerate(numbers)),
    )
    for formatted_number in ("+1 (415) 555-0123", "415.555.0123", "1-415-555-0123", "0014155550123"):
        assert forget_calls(callers=[formatted_number], dry_run=True).calls == ids[:3]
    assert forget_calls(callers=["+44 (0)7700 900123"], dry_run=True).calls == [ids[4]]
    assert forget_calls(callers=["+44 415 555 0124"], dry_run=True).calls == []


def test_retention_erases_expired_calls(store, tmp_path):
    old, new = add_run_with_calls(
        store, "import", build_call("zebulon", days=31), build_call("other", days=29)
    )
    assert apply_retention(store).calls == []
    (tmp_path / "rig.toml").write_text("[privacy]\nretention_days = 30")
    assert apply_retention(store).calls == [old] and find_files_containing(store.home, "zebulon") == []
    assert apply_retention(store).calls == []
    assert forget_calls(older_than_days=7).calls == [new]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "which calls"),
        ({"callers": ["0123"]}, "too short"),
        ({"older_than_days": float("nan")}, "older_than_days is nan"),
        ({"ids": ["nothing"], "older_than_days": 0}, "no imported call 'nothing'"),
    ],
)
def test_invalid_arguments_erase_nothing(store, arguments, message):
    add_run_with_calls(store, "import", build_call("zebulon"))
    with pytest.raises(BadInput, match=message):
        forget_calls(**arguments)
    assert len(list_production_calls(store)) == 1
