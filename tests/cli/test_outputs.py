"""An output option replaces only an earlier output of the same kind."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rig
from rig.cli.main import app
from rig.files import replace_atomically, write_atomically
from rig.outputs import check_output, write_output
from rig.record.comparison import Ranking
from rig.report.ci import render_junit_xml, render_markdown_summary
from rig.report.html.document import render_html_report

SUITE = """\
agent: {url: "ws://127.0.0.1:9/ws"}
scenarios: [{id: a, turns: [{say: Hi}], expect: [{says: hello}]}]
"""
TRANSCRIPT = json.dumps({"turns": [{"speaker": "caller", "text": "Hi"}, {"speaker": "agent", "text": "Yes"}]})
USER_TEXT = "## Rules\n\nNever promise a refund.\n"
RUN_OPTIONS = ("--json", "--junit", "--markdown", "--html")
OFFLINE_COMMANDS = [
    *(f"judge last {option}" for option in RUN_OPTIONS),
    "show last --html",
    "runs --json",
    "compare last last --json",
    "gate suite.yaml --mode off --json",
    "lint prompt.md --level rules --json",
    "cases list suite.yaml --json",
    "cases export suite.yaml --force -o",
    "cases export suite.yaml --shape google --force -o",
    "report 2026-12 --out",
    "report 2026-12 --json",
]
OTHER_COMMANDS = [
    *(
        f"{command} {option}"
        for command in ("run suite.yaml", "rerun last", "load suite.yaml --calls 1", "import call.json")
        for option in RUN_OPTIONS
    ),
    *(f"checkup ws://127.0.0.1:9/ws {option}" for option in ("--json", "--html", "--write")),
    "show last --json",
    "stress suite.yaml --json",
    "sweep suite.yaml --json",
    "calibrate --json",
    "shrink last a -o",
    "runs export last",
    "cases from-call call -o",
    "init -o",
]


def invoke_cli(command):
    return CliRunner().invoke(app, command.split())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIG_HOME", str(tmp_path / ".rig"))
    for name, text in {"suite.yaml": SUITE, "prompt.md": USER_TEXT, "call.json": TRANSCRIPT}.items():
        Path(name).write_text(text)


@pytest.fixture
def stored_run():
    return rig.import_calls("call.json").run


@pytest.mark.parametrize("command", OFFLINE_COMMANDS + OTHER_COMMANDS)
def test_a_user_file_is_rejected_and_unchanged(stored_run, command):
    Path("notes").write_text(USER_TEXT)
    result = invoke_cli(f"{command} notes")
    assert (result.exit_code, Path("notes").read_text()) == (2, USER_TEXT)
    assert "notes exists" in result.output


@pytest.mark.parametrize("command", OFFLINE_COMMANDS)
def test_only_an_output_of_the_same_kind_is_replaced_and_its_symlink_and_mode_stay(stored_run, command):
    Path("other.txt").write_text("Caller: Hello\nAgent: Goodbye")
    command = command.replace("compare last", f"compare {rig.import_calls('other.txt').run.id}")
    command = command.replace("last", stored_run.id)
    (target := Path("target")).touch()
    target.chmod(0o640)
    Path("link").symlink_to(target)
    for _ in range(2):
        os.utime(target, (0, 0))
        result = invoke_cli(f"{command} link")
        assert result.exit_code == 0, result.output
        assert target.stat().st_mtime and target.stat().st_size
        assert Path("link").is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640
    content = target.read_bytes()
    other_command = "show last --json" if command.startswith("runs") else "runs --json"
    assert (invoke_cli(f"{other_command} link").exit_code, target.read_bytes()) == (2, content)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("markdown", render_markdown_summary(None)),
        ("markdown", render_markdown_summary(None, "Bad suite.")),
        ("junit", render_junit_xml(None, "Bad suite.")),
        ("html", render_html_report(None, "Bad suite.")),
        ("sweep", Ranking().model_dump_json(indent=1)),
        ("stress", json.dumps({"format": 1, "scenarios": [{"holds_at": 1}]}, indent=1)),
    ],
    ids=range(6),
)
def test_outputs_without_a_stored_run_are_recognized_as_their_own_kind_only(kind, text):
    (path := Path("earlier")).write_text(text + "\n")
    check_output(path, kind)
    with pytest.raises(rig.BadInput, match="not an earlier JSON result of a run"):
        check_output(path, "run")


def test_the_junit_report_of_another_tool_is_not_replaced(stored_run):
    Path("junit.xml").write_text('<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"/>')
    assert invoke_cli("judge last --junit junit.xml").exit_code == 2


def test_a_shell_glob_after_json_does_not_replace_the_first_transcript():
    Path("second.json").write_text(TRANSCRIPT)
    assert invoke_cli("import --json call.json second.json").exit_code == 2
    assert Path("call.json").read_text() == TRANSCRIPT


def test_an_input_of_the_same_kind_is_not_replaced(stored_run):
    assert invoke_cli("show last --json calls/result.json").exit_code == 0
    assert "is an input" in invoke_cli("import calls --json calls/result.json").output
    assert invoke_cli("cases export suite.yaml -o part.yaml").exit_code == 0
    Path("main.yaml").write_text("agent: {url: 'ws://127.0.0.1:9/ws'}\ninclude: [part.yaml]\n")
    assert "is an input" in invoke_cli("cases export main.yaml --force -o part.yaml").output


def test_init_replaces_only_its_own_schema():
    assert [invoke_cli(f"init -o {name}.yaml").exit_code for name in "ab"] == [0, 0]
    Path("suite.schema.json").write_text('{"$schema": "mine"}')
    assert invoke_cli("init -o c.yaml").exit_code == 2
    assert not Path("c.yaml").exists() and "mine" in Path("suite.schema.json").read_text()


def test_the_python_api_does_not_replace_a_user_file():
    with pytest.raises(rig.BadInput, match="not an earlier operations spreadsheet"):
        rig.operations_report("2026-12", out="prompt.md")
    assert Path("prompt.md").read_text() == USER_TEXT


def test_redirected_stdout_is_appended_to(stored_run):
    (log := Path("log")).write_text(USER_TEXT)
    with log.open("a") as stdout:
        command = [Path(sys.executable).with_name("rig"), "show", "--json", "/dev/stdout"]
        subprocess.run(command, stdout=stdout, check=True)
    assert json.loads(log.read_text()[len(USER_TEXT) :])["id"] == stored_run.id


def test_a_named_pipe_is_written_in_place():
    os.mkfifo(pipe := Path("pipe"))
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_output(pipe, "run")
        write_output(pipe, b"result")
        assert (reader.read(), pipe.is_fifo()) == (b"result", True)


def test_a_failed_write_leaves_the_file_unchanged_and_no_temporary_file(tmp_path):
    paths = set(tmp_path.iterdir())
    with pytest.raises(OSError, match="disk full"), replace_atomically(Path("prompt.md")) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("disk full")
    assert (Path("prompt.md").read_text(), set(tmp_path.iterdir())) == (USER_TEXT, paths)


def test_concurrent_writers_do_not_share_a_temporary_file():
    with replace_atomically(path := Path("x" * 255)) as temporary_path:
        temporary_path.write_text("first")
        write_atomically(path, b"second")
    assert path.read_text() == "first"
