import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from rich.console import Console

from rig.diagnostics.doctor import synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig
from rig.record import Finding, Run
from rig.report.run import summarize_run
from rig.workers.agent_process import find_free_port
from tests.support.command import RIG, run_rig


def test_help_imports_nothing_heavy():
    code = (
        "import sys, rig.cli.main; print([name in sys.modules for name in ('numpy', 'pydantic', 'asyncio')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[False, False, False]\n"


def test_starter_suite_fails_for_unreachable_agent(tmp_path):
    assert run_rig("init", f"ws://127.0.0.1:{find_free_port()}/ws", cwd=tmp_path).returncode == 0
    assert run_rig("init", cwd=tmp_path).returncode == 2  # never over the user's file
    result = run_rig("run", "suite.yaml", "--no-transcribe", "--json", "-", cwd=tmp_path)
    (call,) = json.loads(result.stdout)["calls"]
    assert (result.returncode, call["findings"][0]["kind"], call["audio"]) == (1, "unreachable", None)
    assert call["carrier_call_id"] in result.stderr


def test_a_typo_exits_2_with_no_traceback_and_no_run(tmp_path, rig_home):
    (tmp_path / "a.yaml").write_text("agent:\n  ulr: ws://127.0.0.1:1\nscenarios: [{id: a, turns: []}]\n")
    result = run_rig("run", "a.yaml", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        2,
        "a.yaml:2: there is no setting named 'ulr' here. Did you mean 'url'?\n",
    )
    assert not rig_home.exists()


def test_rig_error_exits_3(tmp_path, rig_home):
    rig_home.write_text("a file, where a folder belongs")
    run_rig("init", cwd=tmp_path)
    result = run_rig("run", "suite.yaml", "--no-transcribe", cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (3, False)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_keeps_finished_calls_and_leaves_no_process(tmp_path, rig_home, stop_signal):
    agent_config = ReferenceAgentConfig(
        8000, synthesize_replies(["en_US-kristin-medium"], 8000), 0.5, 0.3, False, None, False
    )
    scenarios = [
        {"id": "short", "turns": [{"silence_ms": 100}]},
        {"id": "long", "turns": [{"silence_ms": 600_000}]},
    ]
    suite = write_suite(tmp_path, agent_config, scenarios=scenarios)
    process = psutil.Popen([RIG, "run", suite, "--no-transcribe", "--json", "-"], stdout=subprocess.PIPE)
    while not list(rig_home.glob("runs/*/*.flac")):
        assert process.poll() is None
        time.sleep(0.1)
    children = process.children(recursive=True)
    process.send_signal(stop_signal)
    output, _ = process.communicate(timeout=30)
    _, alive = psutil.wait_procs(children, timeout=10)
    assert len(children) >= 3
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    if stop_signal != signal.SIGKILL:
        run = json.loads(output)
        assert (process.returncode, run["status"], run["verdict"]) == (130, "interrupted", "error")
        assert [call["scenario"] for call in run["calls"]] == ["short"]


def test_control_characters_in_agent_text_are_escaped():
    run = Run.model_validate_json((Path(__file__).parents[1] / "store/format-1.json").read_text())
    hostile = "[bold]\x1b[2J\x1b]0;title\x07[/nothing]"
    run.calls[0].turns[0].text = hostile
    run.calls[0].findings = [Finding(kind="says", severity="fail", message=hostile, heard=hostile)]
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*summarize_run(run))
    assert capture.get().count(r"[bold]\x1b[2J\x1b]0;title\x07[/nothing]") == 3
