import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from rig.analysis.stored import compare_runs
from rig.cli.main import app
from rig.errors import BadInput
from rig.experiments.reevaluation import judge_run
from rig.production.api import CallInbox, import_calls, judge_pending_calls
from rig.production.erasure import forget_calls
from rig.store.archive import export_run, import_run
from rig.store.production import (
    CallFilter,
    count_production_calls,
    list_production_calls,
    load_production_call,
    mark_answer,
    rate_call,
)
from rig.store.store import Store
from tests.support import exports, runs
from tests.support.fake_judge import serve_fake_judge
from tests.support.sounds import synthesize_speech

CARD = "4111 1111 1111 1111"


@pytest.fixture
def store(history, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Store()) as store:
        yield store


@pytest.fixture(params=["store", "postgres"])
def parametrized_store(request):
    request.getfixturevalue(request.param)
    with closing(Store()) as store:
        yield store


@pytest.fixture
def write_export(tmp_path):
    def write_export(name, data):
        (path := tmp_path / "calls" / name).parent.mkdir(exist_ok=True)
        path.write_text(data if isinstance(data, str) else json.dumps(data))
        return path

    return write_export


def read_store_bytes(store):
    return b"".join(path.read_bytes() for path in store.home.rglob("*") if path.is_file())


def test_import_reports_invalid_file_and_imports_others(store, write_export, tmp_path):
    write_export("bad.json", "{")
    write_export("started.json", exports.build_retell_export("call_started", call_status="ongoing"))
    directory = write_export("good.json", exports.build_vapi_export(question=f"My card is {CARD}.")).parent
    result = CliRunner().invoke(
        app, ["import", str(directory), "--json", "r.json", "--junit", "r.xml", "--agent", "Bo"]
    )
    assert result.exit_code == 2, result.output
    assert "bad.json:1: this is not valid JSON" in result.output
    run = store.load(store.resolve_run_id("last"))
    assert (run.reason, run.agent, run.verdict, run.is_gated) == ("import", "Bo", "pass", False)
    assert (
        [scenario.id for scenario in run.scenarios]
        == [call["scenario"] for call in json.loads((tmp_path / "r.json").read_text())["calls"]]
        == ["v1"]
    )
    assert ElementTree.parse("r.xml").getroot().get("errors") == "1"
    assert b"4111 1111" not in read_store_bytes(store)


def test_concurrent_imports_and_webhooks_store_each_call_once(parametrized_store, write_export):
    path = write_export("many.json", [exports.build_vapi_export(f"v{number}") for number in range(8)])
    inbox = CallInbox(parametrized_store, ["cards"])
    with ThreadPoolExecutor(8) as pool:
        imports = [pool.submit(import_calls, path) for _ in range(2)]
        results = list(
            pool.map(
                inbox.ingest_payload,
                [exports.build_vapi_export(f"v{number // 2}") for number in range(8, 24)],
            )
        )
    new_count = sum(len(future.result().run.calls) for future in imports) + sum(
        result.outcome == "new" for [result] in results
    )
    assert new_count == count_production_calls(parametrized_store) == 12
    assert all(parametrized_store.load(run_id).calls for run_id in parametrized_store.run_ids())


def test_calls_are_searched_filtered_and_reviewed(parametrized_store, write_export):
    questions = ["Is the café open?", "Open the door, café!", "请问几点开门"]
    import_calls(
        write_export(
            "a.json", [exports.build_vapi_export(f"v{index}", text) for index, text in enumerate(questions)]
        )
    )

    def search_calls(**filters):
        return [row.vendor_id for row in list_production_calls(parametrized_store, CallFilter(**filters))]

    assert search_calls(text="CAFE open") == search_calls(text="caf") == ["v1", "v0"]
    assert (search_calls(text='"cafe open"'), search_calls(text="开门"), search_calls(text="v1")) == (
        ["v0"],
        ["v2"],
        ["v1"],
    )
    assert search_calls(text="NOT ' * \" (:") == search_calls(caller_number="555 0199") == []
    assert len(search_calls(caller_number="(415) 555-0123")) == 3
    rate_call(parametrized_store, "v1", "negative")
    mark_answer(
        parametrized_store, load_production_call(parametrized_store, "v1").id[-5:], 1, note="It was shut."
    )
    assert search_calls(rating="negative") == search_calls(has_wrong_answers=True, text="door") == ["v1"]
    with pytest.raises(BadInput, match="not the agent's"):
        mark_answer(parametrized_store, "v1", 0)


def test_a_call_is_found_by_its_printed_name_and_never_by_a_bare_number(store, write_export):
    [call] = import_calls(write_export("4711.txt", "Agent: Hello.")).run.calls
    assert [load_production_call(store, name).id for name in ("4711", call.id[-8:])] == [call.id] * 2
    with pytest.raises(BadInput, match="no imported call '1'"):
        forget_calls(["1"])


def test_duplicate_delivery_merges_and_never_restores_erased_call(store, write_export):
    [first] = import_calls(
        write_export("1.json", exports.build_retell_export(transcript_with_tool_calls=None))
    ).run.calls
    rate_call(store, "r1", "negative")
    [richer] = import_calls(write_export("2.json", exports.build_retell_export())).run.calls
    analysed = write_export(
        "3.json", exports.build_retell_export("call_analyzed", call_analysis={"user_sentiment": "Positive"})
    )
    reimported = import_calls(analysed.parent)
    assert (richer.id, reimported.known, reimported.run.calls, len(store.run_ids())) == (
        first.id,
        [first.id],
        [],
        1,
    )
    call = load_production_call(store, "r1")
    assert (len(call.tool_calls), call.origin.sentiment, call.review.rating) == (1, "positive", "negative")
    forget_calls(["r1"])
    assert import_calls(analysed.parent).run.calls == []
    assert CallInbox(store, []).ingest_payload(exports.build_retell_export())[0].outcome == "forgotten"
    assert b"booked" not in read_store_bytes(store)


def test_expired_call_is_erased_on_import(store, write_export, tmp_path):
    (tmp_path / "rig.toml").write_text("[privacy]\nretention_days = 30")
    run = import_calls(
        write_export("a.json", exports.build_vapi_export(startedAt="2020-01-01T00:00:00Z"))
    ).run
    assert run.calls[0].origin.forgotten
    assert "booked" not in run.model_dump_json()


def test_payload_is_stored_immediately_and_judged_later(store, write_suite):
    inbox = CallInbox(store, ["cards"])
    assert inbox.ingest_payload(exports.build_vapi_export(type="status-update")) == []
    with pytest.raises(BadInput):
        inbox.ingest_payload([exports.build_vapi_export(), {"turns": 3}])
    [result] = inbox.ingest_payload(exports.build_vapi_export(question=f"It is {CARD}."))
    assert (
        count_production_calls(store, CallFilter(is_pending=True)),
        CARD in result.call.turns[0].text,
    ) == (
        1,
        False,
    )
    suite = write_suite("forbidden: [booked]")
    assert [call.verdict for call in asyncio.run(judge_pending_calls(store, suite))] == ["fail"]
    assert (asyncio.run(judge_pending_calls(store, suite)), store.load(result.run_id).verdict) == ([], "fail")


def test_imported_run_supports_judging_comparison_and_export(store, write_export, write_suite, tmp_path):
    path = write_export("a.json", exports.build_vapi_export(question=f"It is {CARD}."))
    with serve_fake_judge() as (llm, requests):
        suite = write_suite(
            f"llm: {json.dumps(llm)}\nprobes: [{{name: sure, question: Sure}}]\njudge: {{repeats: 1}}"
        )
        run = import_calls(path, suite=suite).run
        suite.unlink()
        assert judge_run(run.id).calls[0].score == run.calls[0].score
    assert (run.calls[0].score.rubric, run.calls[0].probes[0].answer) == ("v2", "yes")
    assert requests and not any("4111" in request.text for request in requests)
    reevaluated = judge_run(run.id, suite=write_suite("expect: [{says: sorry}]"))
    assert (store.load(reevaluated.id).scenarios[0].verdict, count_production_calls(store)) == ("fail", 1)
    simulated = runs.create_run([runs.create_call(score=80)], id="1-simulated")
    store.add_run(simulated, "")
    store.add_calls(simulated.id, enumerate(simulated.calls))
    assert [row.comparable for row in compare_runs(store, [reevaluated.id, simulated.id]).scenarios] == [
        False
    ] * 2
    export_run(store, run.id, tmp_path / "run.zip")
    with closing(Store(tmp_path / "other")) as other:
        import_run(other, tmp_path / "run.zip")
        assert import_calls(path, home=other.home).known == [run.calls[0].id]
        export_run(store, reevaluated.id, tmp_path / "copy.zip")
        forget_calls(["v1"], home=other.home)
        import_run(other, tmp_path / "copy.zip")
        assert b"booked" not in read_store_bytes(other)


def test_recording_is_deduplicated_across_rename_and_transcript(store, write_export):
    transcript, clip = write_export("a.json", exports.build_openai_export()), synthesize_speech()
    track = np.concatenate([clip.samples, np.zeros(clip.rate)])
    channels = np.column_stack([np.pad(track, (len(track), 0)), np.pad(track, (0, len(track)))])
    soundfile.write(audio := transcript.with_suffix(".wav"), channels, clip.rate)
    with pytest.raises(BadInput, match="cards are redacted by their words"):
        import_calls(audio, transcribe=False)
    options = {"transcribe": False, "redact": ["none"], "caller_channel": 1}
    [recording_only] = import_calls(audio, **options).run.calls
    assert [turn.speaker for turn in recording_only.turns] == ["caller", "agent"]
    [joined] = import_calls([audio, transcript], **options).run.calls
    assert (joined.id, joined.audio, joined.origin.times) == (
        recording_only.id,
        recording_only.audio,
        "measured",
    )
    assert [tool.name for tool in joined.tool_calls] == ["book"]
    renamed = shutil.copy(audio, audio.with_stem("b"))
    assert import_calls([renamed, transcript], **options).known == [recording_only.id]
