"""The run history commands, through the CLI."""

import json
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from rig.analysis.fingerprint import get_git_head
from rig.api.rerun import plan_resumed_run
from rig.cli.main import app
from rig.errors import BadInput
from rig.runner.context import create_run_record
from rig.runner.plan import make_plan
from rig.store.store import Store
from tests.support.chat_agent import serve_chat_agent
from tests.support.command import RIG

SUITE = """
name: burgers
agent: {{transport: chat, url: "{url}", model: small, prompt: prompt.md}}
scenarios:
  - {{id: combo, turns: [say: A combo.], expect: [says: drink]}}
  - {{id: skipped, turns: [say: Hello.], expect: [says: drink]}}
  - {{id: salad, turns: [say: A salad.], expect: [says: drink]}}
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, result.output


def run_git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def test_killed_run_resumes_and_its_failure_blocks_until_fixed(history, tmp_path, write_suite):
    is_blocked, can_respond, prompts = threading.Event(), threading.Event(), []

    def respond(messages):
        prompts.append(messages[-1]["content"])
        if len(prompts) == 3:
            is_blocked.set()
            can_respond.wait(60)
        return "Pardon?" if len(prompts) == 1 else "Which drink?"

    with serve_chat_agent(respond) as (agent, _):
        suite, prompt = write_suite(SUITE.format(**agent)), write_suite("Sell burgers.", "prompt.md")
        run_git("init")
        run_git("add", "prompt.md")
        run_git("commit", "-m", "Sell burgers")
        options = "--repeat", "2", "--label", "v1", "--only", "combo", "salad"
        with subprocess.Popen([RIG, "run", suite, *options], stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("combo (repeat 2)" in line for line in process.stderr) and is_blocked.wait(60)
                assert "RUNNING" in invoke_cli("runs")[1]
            finally:
                process.kill()
                can_respond.set()
        assert "INTERRUPTED burgers: 2 of 4 calls, 1 pass, 1 fail" in invoke_cli("runs")[1]
        assert "rig run --resume" in invoke_cli("show")[1]

        prompt.write_text("Sell salads.")
        assert get_git_head(tmp_path)[1] is True
        with pytest.raises(BadInput, match="the prompt has changed"):
            other = Store()
            create_run_record(plan_resumed_run(None, suite, {}), other, {})
        other.close()
        prompt.write_text("Sell burgers.")

        assert invoke_cli("run", "--resume", "--json", "run.json")[0] == 1
        run = json.loads((tmp_path / "run.json").read_text())
        assert [call["id"] for call in run["calls"]] == [f"{run['id']}-{number}" for number in (1, 2, 3, 4)]
        assert prompts == ["A combo."] * 2 + ["A salad."] * 3
        assert (run["status"], run["label"], run["models"]["agent"]) == ("finished", "v1", "small")
        assert (run["commit"], run["dirty"]) == get_git_head(tmp_path) and len(run["commit"]) >= 40
        with pytest.raises(BadInput, match="has finished"):
            plan_resumed_run(run["id"], None, {})

        exit_code, output = invoke_cli("gate", suite, "--commit", "HEAD")
        assert (
            exit_code == 1 and f"combo  run {run['id']}, commit {run['commit'][:7]}, v1, just now" in output
        )
        assert invoke_cli("run", suite, "--failed")[0] == 0
        assert prompts[5:] == ["A combo."]
        assert "recovered: combo" in invoke_cli("runs", "-n", "1")[1]
        exit_code, output = invoke_cli("gate", suite)
        assert exit_code == 2 and "never run     skipped" in output


def test_gate_mode_defaults_to_project_setting(history, write_suite):
    failed = history.add_run("fail", label="\x1b[2J[bold]")
    assert invoke_cli("gate", history.path)[0] == 1
    write_suite('[gate]\nmode = "warn"', "rig.toml")
    exit_code, output = invoke_cli("gate", history.path)
    assert (
        exit_code == 0 and f"1 scenario failed, in run {failed.id}" in output and r"\x1b[2J[bold]" in output
    )
    assert invoke_cli("gate", history.path, "--mode", "block")[0] == 1
    assert (
        f"`rig run {history.path} --label v9"
        in invoke_cli("gate", history.path, "--mode", "block", "--label", "v9")[1]
    )
    assert invoke_cli("gate", history.path, "--mode", "off") == (0, "The gate is off: runs only inform.\n")
    for invalid_option in (("--label", ""), ("--commit", "main"), ("--profile", "fast")):
        assert invoke_cli("gate", history.path, "--mode", "block", *invalid_option)[0] == 2


def test_the_gate_imports_no_audio_or_model_code(history):
    history.add_run()
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import rig.cli.main as m; m.app()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "gate", history.path], capture_output=True, text=True
    )
    assert result.returncode == 0 and "2 passed" in result.stdout
    assert not {"numpy", "alembic", "rig.audio", "rig.llm", "rig.wire", "rig.speech"} & set(
        result.stdout.split()
    )


def test_a_run_is_shown_exported_imported_and_pruned(history, tmp_path, monkeypatch):
    run = history.add_run("fail", flac=b"audio")
    assert "Pardon?" in invoke_cli("show", run.id[9:], "combo")[1]
    assert invoke_cli("show", "last", "kombo")[0] == invoke_cli("show", "last~1")[0] == 2
    assert invoke_cli("show", "--suite")[1] == history.path.read_text()
    assert json.loads(CliRunner().invoke(app, ["runs", "--json", "-"]).stdout)["runs"][0]["id"] == run.id
    assert [invoke_cli("runs", "export", "last", "run.zip")[0] for _ in range(2)] == [0, 2]
    assert invoke_cli("runs", "prune")[0] == 2
    assert "Would delete 2 audio files" in invoke_cli("runs", "prune", "last", "--dry-run")[1]
    assert "Deleted 2 audio files" in invoke_cli("runs", "prune", "--older-than", "30")[1]

    monkeypatch.setenv("RIG_HOME", str(tmp_path / "other"))
    assert (invoke_cli("runs", "import", history.path)[0], invoke_cli("runs", "import", "run.zip")[0]) == (
        2,
        0,
    )
    assert "manual, imported" in invoke_cli("runs")[1]
    assert invoke_cli("gate", history.path)[0] == 2
    exit_code, output = invoke_cli("rerun", run.id)
    assert exit_code == 2 and "--suite" in output
    with pytest.raises(BadInput, match="was imported"):
        plan_resumed_run(run.id, None, {})


def test_min_pass_above_repeat_is_rejected(history):
    history.write_suite("min_pass: 2")
    with pytest.raises(BadInput, match=r"suite.yaml:6: min_pass is 2, but repeat is 1"):
        make_plan(history.source)
    assert len(make_plan(history.source, repeat=2).calls) == 4
