"""Replaying imported calls on a chat, from the store to the comparison."""

import asyncio
import json
import re
from contextlib import closing
from datetime import UTC, datetime
from io import StringIO

import numpy as np
import pytest
from rich.console import Console

from rig import judge_run, run_suite
from rig.analysis.stored import compare_runs
from rig.api.rerun import plan_rerun
from rig.audio.files import encode_stereo_flac
from rig.errors import BadInput
from rig.observer import Observer
from rig.production.calls import compute_recording_key
from rig.record import Call, Ending, Run, ToolCall, Turn
from rig.record.call import Origin
from rig.replay import loader
from rig.replay.loader import load_original_calls
from rig.report.call import describe_call
from rig.runner.plan import make_plan
from rig.store.store import Store
from rig.stubs.call_state import RecordedResults
from rig.stubs.log import RecordedResult
from rig.stubs.messages import ToolInvocation
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite
from tests.support.chat_agent import serve_chat_agent, take_order
from tests.support.sounds import create_silence, overlay_clips, synthesize_speech

NOW = datetime.now(UTC)
STUBS = {"tools": {"place_order": {"response": {"order_id": "A17"}}}}
FAILED_TOOL_CALL = ToolCall(
    name="place_order",
    arguments={"items": ["cheeseburger"]},
    status=503,
    response={"error": "the kitchen is closed"},
    start_ms=1000,
    end_ms=1040,
    step=1,
    turns_before=3,
)


def create_imported_call(name, **origin):
    lines = ["A cheeseburger.", "Anything else?", "That is all.", "Thanks, it is on its way."]
    return Call(
        id=f"import-{name}",
        scenario=name,
        scenario_hash=name,
        source="imported",
        origin=Origin(format="vapi", key=name, vendor_id=name, redacted=["cards"], **origin),
        started_at=NOW,
        medium="text",
        ended=Ending(by="unknown", reason="unknown"),
        verdict="fail",
        turns=[
            Turn(speaker=("caller", "agent")[index % 2], text=text, step=index // 2)
            for index, text in enumerate(lines)
        ],
        tool_calls=[FAILED_TOOL_CALL],
        tool_trace="whole",
    )


def write_replay_suite(directory, agent, scenario, **settings):
    suite = {"agent": agent, "expect": [{"says": "sorry"}], "scenarios": [{"id": "tuesday", **scenario}]}
    (path := directory / "suite.yaml").write_text(json.dumps(suite | settings, indent=1))
    return path


@pytest.fixture(scope="module")
def replay_run(tmp_path_factory):
    """The data directory, the suite, and a run that replayed a call with its recorded tool results."""
    directory = tmp_path_factory.mktemp("replay")
    home = directory / "home"
    with serve_chat_agent(take_order) as (agent, _):
        run = Run(id="import", suite="", agent="", transport="", reason="import", seed=0, started_at=NOW)
        with closing(Store(home)) as store:
            store.add_run(run.model_copy(update={"status": "finished"}), "")
            (directory / "gone.wav").write_bytes(b"a recording")
            erased = create_imported_call(
                "gone", forgotten=True, recording_key=compute_recording_key([directory / "gone.wav"])
            )
            store.add_calls("import", enumerate([create_imported_call("4711"), erased]))
        suite = write_replay_suite(
            directory, agent, {"replay": {"call": "4711", "tools": "recorded"}}, stubs=STUBS
        )
        return home, suite, run_suite(suite, home=home)


def test_replay_uses_the_original_text_and_tool_results(replay_run):
    [call] = replay_run[2].calls
    assert (call.source, call.replayed.call_id, call.verdict) == ("replay", "import-4711", "pass")
    assert [turn.text for turn in call.caller_turns] == ["A cheeseburger.", "That is all."]
    [tool] = call.tool_calls
    assert (tool.status, tool.response, tool.added_latency_ms) == (503, FAILED_TOOL_CALL.response, 40)


def test_report_and_comparison_show_the_divergence(replay_run):
    home, _, run = replay_run
    divergence = run.calls[0].replayed.divergence
    assert (divergence.turn, divergence.reason) == (3, "wording")
    Console(file=(output := StringIO()), width=200).print(describe_call(run.calls[0], with_transcript=False))
    assert "agent: Thanks, it is on its way." in output.getvalue()
    with closing(Store(home)) as store:
        row = compare_runs(store, ["import", run.id]).scenarios[0]
    assert (row.id, row.comparable, row.divergence.turn) == ("tuesday", True, 3)


def test_replay_can_be_reevaluated_and_rerun(replay_run):
    home, _, run = replay_run
    [reevaluated] = judge_run(run.id, home=home).calls
    assert (reevaluated.verdict, reevaluated.replayed) == ("pass", run.calls[0].replayed)
    plan, _ = plan_rerun(run.id, None, {}, None, home)
    assert plan.calls[0].scenario.replay.call == "4711"


@pytest.mark.parametrize(
    ("replay", "problem"),
    [
        ({"call": "4712"}, "there is no imported call '4712'"),
        ({"call": "gone"}, "has been forgotten"),
        ({"call": "4711", "tools": "recorded"}, "tools that have no stub: place_order"),
        ("copy.wav", "is the recording of call import-gone, which has been forgotten"),
        ("missing.wav", "cannot read"),
    ],
)
def test_invalid_replay_is_rejected_before_dialling(replay_run, tmp_path, replay, problem):
    (tmp_path / "copy.wav").write_bytes(b"a recording")
    with serve_chat_agent(take_order) as (agent, requests), pytest.raises(BadInput) as raised:
        run_suite(write_replay_suite(tmp_path, agent, {"replay": replay}), home=replay_run[0])
    assert problem in str(raised.value) and "suite.yaml:" in str(raised.value) and not requests


def test_hash_depends_only_on_audio_content_and_timing(tmp_path):
    def hash_scenario(**scenario):
        source = load_suite(write_replay_suite(tmp_path, {"url": "ws://127.0.0.1"}, scenario))
        return compute_scenario_hash(source.suite.resolve_scenario(source.suite.scenarios[0]), source)

    for name, content in (("a.wav", b"one"), ("b.wav", b"one"), ("c.wav", b"two")):
        (tmp_path / name).write_bytes(content)
    assert hash_scenario(replay="a.wav") == hash_scenario(
        replay="b.wav", timing="retimed", source={"call": "4711"}
    )
    assert hash_scenario(replay="a.wav") != hash_scenario(replay="c.wav")
    original = hash_scenario(replay="a.wav", timing="original")
    assert (
        original
        == hash_scenario(replay={"audio": "a.wav", "timing": "original"})
        != hash_scenario(replay="a.wav")
    )


def test_recorded_results_match_by_arguments_then_by_order():
    recordings = RecordedResults(
        [RecordedResult("find", {"id": name}, 200, index, None) for index, name in enumerate("abbc")]
    )
    taken = [recordings.take_result(ToolInvocation("find", {"id": name})) for name in "bbbxxx"]
    assert [result and result.response for result in taken] == [1, 2, 2, 0, 3, None]
    assert recordings.take_result(ToolInvocation("other", {})) is None


def test_recording_is_cached_and_replayed_without_its_card_number(tmp_path, monkeypatch):
    card = synthesize_speech(
        "My card number is four one one one, one one one one, one one one one, one one one one."
    )
    length_ms = 4500 + card.duration_ms
    question, answer = (
        overlay_clips(create_silence(length_ms), (200, synthesize_speech("What is your card number?"))),
        (3500, card),
    )
    (tmp_path / "call.flac").write_bytes(
        encode_stereo_flac(question, overlay_clips(create_silence(length_ms), answer))
    )
    replay = {"audio": "call.flac", "caller_channel": "right"}
    plan = make_plan(
        load_suite(write_replay_suite(tmp_path, {"url": "ws://127.0.0.1"}, {"replay": replay})),
        transcribe=False,
    )
    with closing(Store(tmp_path / "home")) as store:
        first = asyncio.run(load_original_calls(plan, store, Observer()))["tuesday"]
        monkeypatch.setattr(loader, "start_asr_worker", None)
        cached = asyncio.run(load_original_calls(plan, store, Observer()))["tuesday"]
    [text], [excerpt] = cached.part.texts, cached.part.excerpts
    assert first.part.texts == [text] and "card" in text.lower()
    [cache_path] = (store.home / loader.REPLAY_CACHE_DIRECTORY).glob("*.json")
    assert not re.search(r"(?i)((1|one)\W*){8}", cache_path.read_text())
    from_ms = excerpt.spans[0].start_ms
    sent, spoken = excerpt.clip.slice_ms(from_ms + 2000, from_ms + 3000), card.slice_ms(2000, 3000)
    similarity = np.correlate(sent.samples, spoken.samples[800:-800]).max() / spoken.samples.dot(
        spoken.samples
    )
    assert similarity < 0.3
