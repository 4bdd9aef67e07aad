"""A quarter on a fake clock, in which a model change degrades the agent for a week."""

from datetime import UTC, date, datetime, timedelta
from io import BytesIO

from openpyxl import load_workbook

from rig.store.quality import list_reports
from tests.support.fake_judge import serve_fake_judge

SETTINGS = """
[project]
timezone = "America/New_York"
[quality]
documents = "menu.md"
sample = 1
llm = {{base_url = "{base_url}", model = "fake"}}
[alarms]
hallucination_rate = 0.2
handoff_rate = 0.3
latency_p95_ms = 1500
window_hours = 240
min_sample = 2
[drift]
enabled = true
suites = "suite.yaml"
every_hours = 168
[report]
schedule = "monthly"
to = "ops@example.com"
"""
REGRESSION_START, REGRESSION_END = date(2026, 11, 10), date(2026, 11, 18)
DOWNTIME = date(2026, 11, 28), date(2026, 12, 4)


def judge_call(request):
    answers = {"topic": "other", "start": "neutral", "end": "neutral"}
    support = "unsupported" if "It is free" in request.text else "supported"
    return {key: {"reason": "So.", "answer": answers.get(key, support)} for key in request.entry_schemas}


def test_a_quarter_with_a_regression_gives_one_alarm_one_recovery_one_drift_alert_and_three_reports(watched):
    (watched.directory / "menu.md").write_text("A combo costs nine dollars.")
    call_count = 0
    with serve_fake_judge(judge_call) as (llm, _):
        watched.write_settings(SETTINGS.format(**llm))
        while watched.now < datetime(2027, 1, 8, tzinfo=UTC):
            today = watched.now.date()
            is_worse = REGRESSION_START <= today < REGRESSION_END
            watched.write_suite("cheap" if is_worse else "small")
            watched.outcomes = {"salad": "fail", "fries": "fail"} if is_worse else {}
            watched.hook.status = 503 if REGRESSION_START <= today < REGRESSION_START + timedelta(4) else 200
            if not DOWNTIME[0] <= today < DOWNTIME[1]:
                call_count += len(
                    watched.ingest_calls(2, answer="It is free." if is_worse else "It costs nine dollars.")
                )
                watched.run_jobs("assessing", "alarms", "drift", "reports")
                watched.watcher = watched.create_watcher()  # a restart
                watched.run_jobs("alarms", "reports")
            watched.now += timedelta(7)

    assert sorted(watched.hook.kinds) == ["alarm", "drift", "recovery"]
    alerts_by_kind = {item["kind"]: item for item in watched.hook.received}
    assert watched.hook.kinds[-1] == "recovery"
    assert alerts_by_kind["alarm"]["title"].startswith("Alarm: the hallucination rate of burgers is")
    assert alerts_by_kind["drift"]["title"] == "Drift: burgers fell from 100% to 50% on suite"
    assert "Began to fail: salad, fries." in alerts_by_kind["drift"]["message"]
    assert "models changed (model from small to cheap)" in alerts_by_kind["drift"]["message"]
    assert sorted(watched.mailbox.get_subjects("oncall@example.com")) == sorted(
        alert["title"] for alert in alerts_by_kind.values()
    )

    files = [
        next(mail.iter_attachments()) for mail in watched.mailbox.mails if mail["To"] == "ops@example.com"
    ]
    assert [item.get_filename() for item in files] == [
        f"operations-2026-{month}.xlsx" for month in (10, 11, 12)
    ]
    assert all(load_workbook(BytesIO(item.get_content())).sheetnames for item in files)
    reports = list_reports(watched.store)
    assert len(reports) == 3
    assert sum(item.project.calls for item in reports) == call_count - 2  # two calls are in January
