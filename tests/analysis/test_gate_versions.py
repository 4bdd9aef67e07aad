"""The gate accepts only results of the current version."""

import json
import random
import subprocess

import pytest

from rig.analysis.fingerprint import compute_fingerprint, list_changed_components
from rig.analysis.gate import build_history_key, find_failing_scenarios, list_review_items, store_decision
from rig.errors import RigError
from rig.suite.loader import load_suite
from tests.support.chat_agent import serve_chat_agent
from tests.support.command import run_rig

SUITE = """
agent:
  url: ws://127.0.0.1:${PORT}/ws?token=${URL_TOKEN}
  command: python agent.py --port ${PORT}
  bearer_token: ${BEARER}
  prompt: prompt.md
  parameters: {model: "${MODEL}"}
  env: {OPENAI_API_KEY: "${OPENAI_API_KEY}"}
scenarios: [{id: hours, turns: [say: Hello.], expect: [python: "checks.py:check"]}]
"""
ENVIRONMENT = {
    "PORT": "41001",
    "URL_TOKEN": "url-token-1111",
    "BEARER": "bearer-token-1111",
    "MODEL": "ft-a1b2c3d4e5f6a7b8c9",
    "OPENAI_API_KEY": "sk-1111111111111111",
}
FILES = {"prompt.md": "Be kind.", "agent.py": "", "checks.py": "import helpers", "helpers.py": ""}


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


@pytest.fixture
def get_fingerprint(tmp_path, monkeypatch, rig_home):
    (directory := tmp_path / "calls").mkdir()
    for name, text in (FILES | {"suite.yaml": SUITE}).items():
        (directory / name).write_text(text)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return lambda: compute_fingerprint(load_suite(directory / "suite.yaml"), rig_home)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("MODEL", "ft-b1b2c3d4e5f6a7b8c0", ["agent.parameters"]),
        ("PORT", "41002", []),
        ("URL_TOKEN", "url-token-2222", []),
        ("BEARER", "bearer-token-2222", []),
        ("OPENAI_API_KEY", "sk-2222222222222222", []),
        ("prompt.md", "Be quick.", ["agent.prompt"]),
        ("agent.py", "x = 1", ["agent script"]),
        ("checks.py", "import helpers, os", ["custom checks"]),
        ("helpers.py", "x = 1", ["custom checks"]),
    ],
)
def test_fingerprint_changes_only_with_the_agent(
    get_fingerprint, tmp_path, monkeypatch, name, value, expected
):
    before = get_fingerprint()
    if name in FILES:
        (tmp_path / "calls" / name).write_text(value)
    else:
        monkeypatch.setenv(name, value)
    assert list_changed_components(before, get_fingerprint()) == expected


def test_tracked_files_count_by_content_in_the_whole_repository(get_fingerprint, tmp_path, rig_home):
    rig_home.mkdir()
    (code := tmp_path / "bot.py").write_text("v1")
    (database := rig_home / "rig.db").write_text("v1")
    run_git(tmp_path, "init")
    run_git(tmp_path, "add", ".")
    first = get_fingerprint()
    run_git(tmp_path, "commit", "-m", "first")
    database.write_text("v2")
    (tmp_path / "untracked.txt").write_text("notes")
    assert get_fingerprint() == first
    code.write_text("v2")
    second = get_fingerprint()
    assert list_changed_components(first, second) == ["tracked files"]
    run_git(tmp_path, "commit", "-am", "second")
    assert get_fingerprint() == second
    code.unlink()
    assert get_fingerprint() not in (first, second)
    code.write_text("v1")
    assert get_fingerprint() == first


def test_an_unreadable_repository_is_an_error(history, tmp_path):
    (tmp_path / ".git").write_text("gitdir: missing")
    history.add_run()
    with pytest.raises(RigError, match="git cannot read"):
        history.evaluate_gate()
    assert history.evaluate_gate(any_version=True).exit_code == 0


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["unauthorized"], 2),
        (["unauthorized", "error"], 2),
        (["untranscribed"], 2),
        (["inconclusive"], 2),
        (["pass", "inconclusive", "error"], 2),
        (["fail", "unauthorized"], 1),
        (["error"], 0),
        (["unauthorized", "pass"], 0),
        (["inconclusive", "pass"], 0),
        (["pass", "untranscribed", "unauthorized"], 0),
    ],
)
def test_exit_code_on_one_version(history, runs, expected):
    for outcome in runs:
        history.add_run(outcome)
    assert history.evaluate_gate().exit_code == expected


def test_an_earlier_pass_counts_only_with_any_version(history):
    passed = history.add_run()
    history.write_suite(agent="model: large")
    assert (history.evaluate_gate().exit_code, history.evaluate_gate(any_version=True).exit_code) == (2, 0)
    assert history.get_combo_entry().notes == [f"changed since run {passed.id}: agent.model"]
    assert history.get_combo_entry(any_version=True).run == passed.id


def test_failure_persists_on_its_version_and_until_check_passes_elsewhere(history):
    history.add_run("fail")
    history.write_suite(agent="model: large")
    history.add_run("error")
    assert history.evaluate_gate().exit_code == 1
    history.add_run()
    assert history.evaluate_gate().exit_code == 0
    history.write_suite()
    assert (history.evaluate_gate().exit_code, history.evaluate_gate(any_version=True).exit_code) == (1, 1)
    assert find_failing_scenarios(history.store, history.source, build_history_key(history.source)) == [
        "combo"
    ]


def test_a_known_failure_of_another_version_does_not_hide_setup_errors(history):
    history.write_suite("known_failure: later")
    history.add_run("fail")
    history.write_suite("known_failure: later", agent="model: large")
    history.add_run("unauthorized")
    assert history.evaluate_gate().exit_code == 2


def test_versions_and_reviews_on_postgres(postgres, history):
    run = history.add_run("inconclusive")
    assert history.evaluate_gate().exit_code == 2
    [item] = list_review_items(run.calls)
    store_decision(history.store, item.call.id, item.expectation_index, "not_said")
    assert history.evaluate_gate().exit_code == 0
    history.write_suite(agent="model: large")
    assert history.evaluate_gate().exit_code == 2


SAYS, LATENCY, FORBIDDEN = "says", "latency", "forbidden"
ALL_PASSED = dict.fromkeys((SAYS, LATENCY, FORBIDDEN), True)
CHECKS_MADE = {
    "pass": ALL_PASSED,
    "fail": ALL_PASSED | {SAYS: False},
    "slow": ALL_PASSED | {LATENCY: False},
    "forbidden": ALL_PASSED | {FORBIDDEN: False},
    "inconclusive": {SAYS: True, LATENCY: True},
    "untranscribed": {LATENCY: True},
    "untranscribed_slow": {LATENCY: False},
    "error": {},
    "unauthorized": {},
}
"""For each outcome of a call, whether each check that it makes passes."""


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_ships_a_version_whose_newest_check_failed(history, seed):
    rng = random.Random(seed)
    version, newest_checks, exit_codes = ("a", "drink"), {}, set()
    history.write_suite(agent="model: a")
    for _ in range(40):
        if rng.random() < 0.3:
            version = rng.choice("abc"), rng.choice(["drink", "Drink"])
            history.write_suite(agent=f"model: {version[0]}", says=version[1])
        else:
            outcome = rng.choice([*CHECKS_MADE, "pass", "pass", "pass"])
            reason = rng.choice(["manual", "manual", "manual", "drift", "rerun"])
            status = rng.choice(["finished"] * 5 + ["interrupted", "running"])
            run = history.add_run(outcome, reason=reason, status=status)
            checks = dict(CHECKS_MADE[outcome])
            if outcome == "inconclusive" and status != "running" and rng.random() < 0.7:
                [item], checks[FORBIDDEN] = list_review_items(run.calls), rng.random() < 0.5
                decision = "not_said" if checks[FORBIDDEN] else "said"
                store_decision(history.store, item.call.id, item.expectation_index, decision)
            if reason != "rerun":
                newest_checks[version] = newest_checks.get(version, {}) | checks
        exit_code = history.evaluate_gate().exit_code
        exit_codes.add(exit_code)
        if not all(newest_checks.get(version, {}).values()):
            assert (exit_code, history.evaluate_gate(any_version=True).exit_code) == (1, 1)
        elif version not in newest_checks:
            assert exit_code != 0
    assert {0, 1} <= exit_codes


def test_the_commands_agree_on_the_version(tmp_path):
    (directory := tmp_path / "calls").mkdir()
    (directory / "suite.yaml").write_text(
        "agent: {transport: chat, url: 'http://127.0.0.1:1/v1', model: small}\n"
        "profiles: {careful: {model: large, parameters: {reasoning.effort: high}}}\n"
        "scenarios: [{id: hours, turns: [say: When do you open?], expect: [says: nine]}]\n"
    )
    (directory / "summary.md").touch()
    run_git(tmp_path, "init")
    run_git(tmp_path, "add", ".")
    result_path = tmp_path / "gate.json"
    with serve_chat_agent(lambda _: "At nine.") as (agent, _):
        options = ["--agent", agent["url"], "--profile", "careful"]
        assert (
            run_rig("run", "suite.yaml", *options, "--markdown", "summary.md", cwd=directory).returncode == 0
        )
    assert run_rig("gate", "calls/suite.yaml", *options, "--json", result_path, cwd=tmp_path).returncode == 0
    assert json.loads(result_path.read_text())["decision"] == "go"
    other_url = run_rig("gate", "suite.yaml", "--profile", "careful", cwd=directory)
    assert other_url.returncode == 2 and ": agent.url\n" in other_url.stdout
    assert (
        run_rig("gate", "suite.yaml", "--profile", "careful", "--any-version", cwd=directory).returncode == 0
    )
    assert run_rig("gate", "missing.yaml", "--json", result_path, cwd=tmp_path).returncode == 2
    assert not result_path.exists()
