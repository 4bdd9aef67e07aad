"""Scenarios from real calls, and from answers that were confirmed wrong."""

import subprocess
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from rig.cases.from_call import from_call
from rig.cases.reports import from_reports, read_reports
from rig.cli.main import app
from rig.errors import BadInput
from rig.record import Call, Run, Turn
from rig.record.call import Ending, Origin, Review, WrongAnswer
from rig.runner.plan import make_plan
from rig.store.store import Store
from rig.suite.loader import load_suite

SUITE = "agent: {url: ws://127.0.0.1:9}\nmatchers: {polite: {says: please}}\ncontexts: {noon: {store: 1}}\n"
TURNS = [
    ("agent", "Welcome.", 0, 500),
    ("caller", "Is ${PATH} free?", 1000, 1600),
    ("agent", "Yes, all of it is free.", 2000, 4200),
    ("caller", "Uh-huh", 2400, 2700),
    ("caller", "No", 3500, 4000),
    ("agent", "Sorry.", 4800, 5300),
]
CSV = """\
question,wrong_answer,status
"Is it free, or not?",It is free for ${PATH}.,confirmed
0123,No,Confirmed
"""


@pytest.fixture
def call(tmp_path):
    tracks, turns = np.zeros((48_000, 2)), []
    for speaker, text, start, end in TURNS:
        tone = np.sin(np.arange((end - start) * 8) * (0.2 if speaker == "caller" else 0.7))
        tracks[start * 8 : end * 8, int(speaker == "agent")] = 0.3 * tone
        kind = "backchannel" if text == "Uh-huh" else "speech"
        turns.append(
            Turn(speaker=speaker, kind=kind, text=text, start_ms=start, end_ms=end, spans=[(start, end)])
        )
    soundfile.write(audio := tmp_path / "call.flac", tracks, 8000)
    return Call(
        id="c0ffee12",
        scenario="imported",
        scenario_hash="",
        source="imported",
        origin=Origin(format="audio", key="k"),
        review=Review(wrong=[WrongAnswer(turn=2, note="It costs money.")]),
        started_at=datetime(2030, 1, 1, tzinfo=UTC),
        ended=Ending(by="caller", reason="hung_up"),
        audio=str(audio),
        turns=turns,
    )


def list_untracked_files(directory):
    subprocess.run(["git", "init", "-q"], cwd=directory, check=True)
    return subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=directory, text=True
    )


def test_call_converts_to_ignored_clips_with_barge_ins(call, write_suite):
    suite = write_suite(SUITE)
    from_call(call, suite, context=["noon", {"lane": "2"}], expect=["polite"])
    scenario = make_plan(load_suite(suite)).calls[0].scenario
    assert [(step.backchannel_after_ms, step.interrupt_after_ms) for step in scenario.turns] == [
        (None, None),
        (400, None),
        (None, 1500),
    ]
    assert [round(soundfile.info(step.audio).duration, 1) for step in scenario.turns] == [0.8, 0.5, 0.7]
    assert (scenario.source, scenario.context) == ({"call": call.id}, {"store": "1", "lane": "2"})
    assert scenario.turns[0].expect[0].never_repeat == "Yes, all of it is free."
    assert [step.example_response for step in scenario.turns] == [None, None, "Sorry."]
    assert '# "Uh-huh"' in suite.read_text()
    assert "turn-01" not in list_untracked_files(suite.parent)
    from_call(call, suite, id="shared", file=suite.parent / "cases/own.yaml", commit_audio=True)
    assert load_suite(suite).suite.scenarios[1].turns[0].audio.is_file()
    assert "clips/c0ffee12/turn-01.flac" in list_untracked_files(suite.parent)


def test_call_converts_to_text_or_replay(call, write_suite):
    suite = write_suite(SUITE)
    from_call(call, suite, mode="text", id="words")
    from_call(call, suite, mode="replay", id="whole")
    text_scenario, replay_scenario = load_suite(suite).suite.scenarios
    assert [step.say for step in text_scenario.turns] == ["Is ${PATH} free?", "Uh-huh", "No"]
    assert (text_scenario.turns[2].interrupt_after_ms, replay_scenario.replay.call) == (1500, call.id)
    assert not (suite.parent / "real-calls").exists()


def test_rejected_scenario_writes_no_audio(call, write_suite):
    suite = write_suite(SUITE)
    with pytest.raises(BadInput, match="Did you mean 'polite'"):
        from_call(call, suite, expect=["polit"])
    with pytest.raises(BadInput, match="has no recording"):
        from_call(call.model_copy(update={"audio": None}), suite, mode="clips")
    assert suite.read_text() == SUITE and not (suite.parent / "real-calls").exists()


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        ("Reports\r\n\r\n" + CSV.replace(",c", ";c").replace(",C", ";C").replace("\n", "\r\n"))
        .replace("question,wrong_answer,", "Question;Wrong Answer;")
        .replace('",', '";')
        .replace("3,", "3;")
        .encode("utf-16"),
        b'{"question": "Is it free, or not?", "answer": "It is free for ${PATH}."}\n\n'
        b'{"question": "0123", "wrongAnswer": "No", "confirmed": true}\n'
        b'{"question": "A", "confirmed": false}',
    ],
    ids=["csv", "spreadsheet", "jsonl"],
)
def test_report_import_is_idempotent(write_suite, content):
    suite, reports = write_suite(SUITE), write_suite(content, "reports")
    first = from_reports([reports], suite)
    turns = [scenario.turns[0] for scenario in load_suite(suite).suite.scenarios]
    assert [(turn.say, turn.expect[0].never_repeat) for turn in turns] == [
        ("Is it free, or not?", "It is free for ${PATH}."),
        ("0123", "No"),
    ]
    suite.write_text(edited := suite.read_text().replace(first.added[0], "mine").replace("or not", "please"))
    second = from_reports([reports, reports], suite)
    assert (second.added, set(second.unchanged), suite.read_text()) == ([], {"mine", first.added[1]}, edited)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "reports:1: no line names the columns"),
        (CSV + "Why, then?,Because.,confirmed", "reports:4: this row has more cells"),
        (CSV + "Why?,,confirmed", "reports:4: this report has no wrong answer"),
        (CSV + "Why?,Because.,maybe", "reports:4: it is not clear whether 'maybe'"),
        (CSV + '"Why?,Because.', "reports:4: this is not valid CSV"),
        ('{"question": "A", "answer": "B"}\n{"question": ', "reports:2: this is not JSON"),
        (CSV + "Why?," + "So " * 2000 + ",yes", "reports:4: never_repeat"),
    ],
    ids=["header", "cells", "blank", "status", "quote", "json", "long"],
)
def test_invalid_report_error_names_its_line(write_suite, text, message):
    suite = write_suite(SUITE)
    with pytest.raises(BadInput, match=message):
        from_reports([write_suite(text, "reports")], suite)
    assert suite.read_text() == SUITE


def test_cases_commands_read_calls_from_the_store(call, write_suite):
    suite = str(write_suite(SUITE))
    fields = dict.fromkeys(("id", "suite", "agent", "transport", "reason"), "import")
    with closing(Store()) as store:
        store.add_run(Run(**fields, seed=0, started_at=call.started_at, status="finished"), "")
        store.add_call("import", 0, call.model_copy(update={"audio": None}), None)

    def run_cases_command(*arguments):
        result = CliRunner().invoke(app, ["cases", *arguments])
        assert result.exit_code == 0, result.output
        return result.output

    assert "1: wrong-is-path-free" in run_cases_command("from-reports", "--suite", suite)
    assert "Nothing to change." in run_cases_command("from-reports", "--suite", suite, "--call", "ee12")
    run_cases_command(
        "from-call", "ee12", "--suite", suite, "--expect", "says: 5: ok", "--expect", "says_any: [a, b]"
    )
    assert "2 scenarios" in run_cases_command("list", suite)
    exported = run_cases_command("export", suite, "--only", "call-c0ffee12")
    assert '- says: "5: ok"' in exported and "says_any: [a, b]" in exported and "wrong-is" not in exported


def test_card_number_in_report_is_redacted(tmp_path):
    rows = "question,wrong_answer\nCard 4242 4242 4242 4242?,Order 123456 was paid with 4242424242424242.\n"
    (tmp_path / "reports.csv").write_text(rows)
    from_reports([tmp_path / "reports.csv"], tmp_path / "suite.yaml")
    suite_text = (tmp_path / "suite.yaml").read_text()
    assert "4242" not in suite_text and "Order 123456 was paid with [card number]" in suite_text


def test_report_parser_strips_controls_and_rejects_duplicate_keys(write_suite):
    row = '{"question": "\\u001b[32mOpen?\\ud83d", "wrong_answer": "No"'
    assert read_reports(write_suite(row + "}", "a.jsonl"))[0].question == "Open??"
    with pytest.raises(BadInput, match=":1: 'question' is here twice"):
        read_reports(write_suite(row + ', "question": "Shut?"}', "a.jsonl"))
