"""`rig watch` as a subprocess, with its scheduler, its HTTP server and a real drift run."""

import json
import re
import subprocess
from datetime import UTC, datetime

import httpx2

from rig.quality.calculation import Period
from rig.record.quality import NextReport
from rig.store.production import CallFilter, count_production_calls
from rig.store.watch import edit_states
from tests.support.browser import wait_until
from tests.support.chat_agent import serve_chat_agent
from tests.support.command import RIG
from tests.support.watching import build_call_payload

TOKEN = "the-token-of-the-watcher"
SETTINGS = """
[watch]
folder = "calls"
settle_s = 0
port = 0
[alarms]
handoff_rate = 0.1
min_sample = 1
[drift]
enabled = true
suites = "suite.yaml"
[report]
schedule = "monthly"
to = "ops@example.com"
"""


def test_rig_watch_does_each_of_its_jobs_and_stops_cleanly(watched, monkeypatch):
    monkeypatch.setenv("RIG_WATCH_TOKEN", TOKEN)
    watched.now, suite, log = datetime.now(UTC), watched.directory / "suite.yaml", watched.directory / "log"
    (watched.directory / "calls").mkdir()
    watched.write_settings(SETTINGS)
    watched.ingest_calls(1, ended="transfer")
    (watched.directory / "calls/one.json").write_text(json.dumps(build_call_payload(watched.now)))
    last_month = Period.from_timestamp(watched.now, UTC, "monthly").previous
    with edit_states(watched.store, NextReport) as (upcoming, _):
        upcoming["monthly"] = NextReport(period=last_month.previous.name)

    with serve_chat_agent(
        lambda messages: "Pardon?" if "salad" in messages[-1]["content"] else "Which drink?"
    ) as (
        agent,
        _,
    ):
        suite.write_text(suite.read_text().replace("http://127.0.0.1:1/v1", agent["url"]))
        watched.run_suite(suite, "", reason="manual")
        with log.open("w") as output, subprocess.Popen([RIG, "watch"], stderr=output) as process:
            try:
                url = wait_until(lambda: re.search(r"http://127.0.0.1:\d+/calls", log.read_text()))[0]
                options = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "trust_env": False, "timeout": 90}
                assert httpx2.post(url, json=build_call_payload(watched.now), **options).json()["new"] == 1
                wait_until(
                    lambda: (
                        len(watched.hook.received) >= 2 and watched.mailbox.get_subjects("ops@example.com")
                    )
                )
                wait_until(lambda: count_production_calls(watched.store, CallFilter(is_pending=False)) == 3)
            finally:
                process.terminate()

    assert process.returncode == 0
    assert sorted(watched.hook.kinds) == ["alarm", "drift"]
    assert "Began to fail: salad." in str(watched.hook.received)
    (run,) = (run for run in map(watched.store.load, watched.store.run_ids()) if run.reason == "drift")
    assert run.notes[0].endswith("drift detection was turned on.")
    assert not re.search(f"Traceback|s3cret|{TOKEN}", log.read_text()), log.read_text()
