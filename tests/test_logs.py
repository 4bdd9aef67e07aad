"""Each run's log file, and `--log-level`."""

import asyncio
import json
import logging

import pytest

import rig
from rig.errors import RigError
from rig.logs import open_run_log
from rig.workers.process import Worker
from tests.support import command
from tests.support.chat_agent import serve_chat_agent

SECRET = "sk-0123456789abcdef"


@pytest.fixture
def suite_path(write_suite):
    with serve_chat_agent(lambda _: "Hello there.") as (agent, _):
        scenario = {"id": "greet", "turns": [{"say": "Hi"}], "expect": [{"says": "hello"}]}
        suite = {"agent": agent | {"bearer_token": SECRET}, "retries": 0, "scenarios": [scenario]}
        yield write_suite(json.dumps(suite))


def test_an_unexpected_exception_is_logged_with_its_traceback_and_without_secrets(
    suite_path, rig_home, monkeypatch, caplog
):
    async def raise_error(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr("rig.runner.evaluator.run_custom_checks", raise_error)
    run = rig.run_suite(suite_path)
    text = (rig_home / "runs" / run.id / "rig.log").read_text()
    assert "raised KeyError" in run.calls[0].findings[0].message
    assert "Traceback" in text and "in raise_error" in text
    assert SECRET not in text + caplog.text + run.model_dump_json()


def test_the_log_is_printed_only_with_log_level(suite_path):
    assert "Dialling call 1" not in command.run_rig("run", suite_path).stderr
    assert "Dialling call 1" in command.run_rig("--log-level", "INFO", "run", suite_path).stderr


def test_a_workers_traceback_reaches_the_runs_log(tmp_path):
    async def run_failing_job():
        with open_run_log() as run_log:
            run_log.start_writing(tmp_path, str)
            worker = Worker("test", dict)
            with pytest.raises(RigError, match="raised JSONDecodeError"):
                await worker.run(json.loads, "{")
            await worker.aclose()

    asyncio.run(run_failing_job())
    text = (tmp_path / "rig.log").read_text()
    assert "Started the test worker" in text and "Traceback" in text and "json/decoder.py" in text


def test_concurrent_runs_have_separate_logs_and_text_cannot_forge_a_record(tmp_path):
    async def write_log(name):
        with open_run_log() as run_log:
            await asyncio.sleep(0)
            logging.getLogger("rig.test").info("%s\n\x1b[2J", name)
            (tmp_path / name).mkdir()
            run_log.start_writing(tmp_path / name, str)

    async def write_both_logs():
        await asyncio.gather(write_log("first"), write_log("second"))

    asyncio.run(write_both_logs())
    for name in ("first", "second"):
        assert (tmp_path / name / "rig.log").read_text().partition("rig.test: ")[
            2
        ] == f"{name}\n    \\x1b[2J\n"
