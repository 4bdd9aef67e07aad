import json

import pytest

from rig.diagnostics.checkup import SUITE, parse_agent_settings, resolve_agent_settings
from rig.diagnostics.report_card import build_report_card
from rig.errors import BadInput
from rig.record import Finding, Run
from rig.runner.plan import make_plan
from rig.suite.loader import load_suite
from rig.wire.events import Clear
from rig.workers.agent_process import find_free_port
from tests.support.command import run_rig
from tests.support.simulation import Simulation
from tests.support.sounds import LONG, synthesize_speech

CHECKUP_SUITE = load_suite(SUITE).suite


def test_built_in_suite_can_be_planned():
    assert len(make_plan(load_suite(SUITE)).calls) == len(CHECKUP_SUITE.scenarios) + 1


@pytest.mark.parametrize(
    ("reply", "clears", "grade", "remark"),
    [
        (LONG, True, "pass", "stopped in"),
        (LONG, False, "warn", "talked on for"),
        ("One moment.", False, "untested", "not speaking"),
    ],
)
def test_barge_in_is_graded_only_if_it_overlapped_speech(reply, clears, grade, remark):
    def simulate_agent(call, turn):
        if turn.step and clears:
            call.schedule_event(turn.start_ms + 200, Clear())
        call.send_burst(turn.end_ms + 700, synthesize_speech() if turn.step else synthesize_speech(reply))

    turns = [
        {"say": "What is there?"},
        {"say": "Wait a moment, when are you open?", "interrupt_after_ms": 2500},
    ]
    # The fixture's speech is trimmed to its last loud sample, so it has no decay.
    simulation = Simulation(turns, simulate_agent, severities={"truncated_reply": "off"})
    call = simulation.run().model_copy(update={"scenario": "barge-in-late"})
    run = Run(
        id="r", suite="s", agent="a", transport="twilio", seed=0, started_at=call.started_at, calls=[call]
    )
    row, audio = build_report_card(run, CHECKUP_SUITE, {})
    assert (row.id, row.grade, audio.id) == ("barge-in-late", grade, "audio")
    assert remark in row.remark

    stall_findings = {"underrun": "warn", "no_reply": "error", "rig_slipped": "error"}
    call.findings = [
        Finding(kind=kind, severity=severity, message=kind) for kind, severity in stall_findings.items()
    ]
    assert [row.remark for row in build_report_card(run, CHECKUP_SUITE, {})] == [
        "rig_slipped (also no_reply)",
        "a call in which the rig stalled has underrun",
    ]


def test_unreachable_agent_ends_checkup_after_first_call(tmp_path):
    result = run_rig(
        "checkup", f"ws://127.0.0.1:{find_free_port()}/ws", "--json", "-", "--html", tmp_path / "card.html"
    )
    assert "refused the connection" in (tmp_path / "card.html").read_text()
    run = json.loads(result.stdout)
    assert (result.returncode, run["reason"], len(run["calls"])) == (1, "checkup", 1)
    assert "The rest not tested: the first call got no answer" in " ".join(result.stderr.split())


def test_the_suite_can_be_written_out_for_an_agent(tmp_path):
    path = tmp_path / "mine.yaml"
    assert (
        run_rig("checkup", "ws://127.0.0.1:9/a?b=1", "--transport", "telnyx", "--write", path).returncode == 0
    )
    suite = load_suite(path).suite
    assert (suite.agent.url, suite.agent.transport) == ("ws://127.0.0.1:9/a?b=1", "telnyx")
    assert suite.scenarios == CHECKUP_SUITE.scenarios
    assert run_rig("checkup", "ws://127.0.0.1:9", "--write", path).returncode == 2


def test_agent_settings_reach_the_suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", "a: #1")
    assignments = ["rest_port=8099", "agent.keep_origin=true", "bearer_token=${TOKEN}", "headers.X-Id=007"]
    assignments += ["allow_origins=[wss://a.example]", "ca_file=ca.pem", "password=0123"]
    settings = resolve_agent_settings(parse_agent_settings(assignments, substitutes_variables=True), SUITE)
    agent = load_suite(SUITE, settings).suite.agent
    assert (agent.rest_port, agent.keep_origin, agent.bearer_token) == (8099, True, "a: #1")
    assert (agent.headers, agent.allow_origins) == ({"X-Id": "007"}, ["wss://a.example"])
    assert (agent.ca_file, agent.password) == (tmp_path / "ca.pem", "0123")

    options = [f"--set={assignment}" for assignment in assignments]
    assert run_rig("checkup", agent.url, *options, "--write", "mine.yaml").returncode == 0
    assert "${TOKEN}" in (tmp_path / "mine.yaml").read_text()
    assert load_suite(tmp_path / "mine.yaml").suite.agent == agent


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("rest_prot=1", "Did you mean"),
        ("rest_port", "NAME=VALUE"),
        ("rest_port=0", "--set rest_port"),
        ("command=python bot.py", "--write"),
    ],
)
def test_invalid_agent_setting_is_rejected(assignment, message):
    with pytest.raises(BadInput, match=message):
        resolve_agent_settings(parse_agent_settings([assignment], substitutes_variables=True), SUITE)
