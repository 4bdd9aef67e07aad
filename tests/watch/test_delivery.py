import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from rig.config import Settings
from rig.errors import BadInput
from rig.quality.calculation import Period
from rig.record.quality import Alert
from rig.store.quality import list_reports
from rig.store.store import Store
from rig.store.watch import list_recent_alerts
from rig.watch.delivery import enqueue_alert, open_channel, send_alert, send_test_alert
from rig.watch.operations import create_and_send_report
from tests.support.watching import START, serve_smtp

ONCALL = "oncall@example.com"


def enqueue_test_alert(watched, title, body="So.", kind="alarm"):
    with watched.store.transaction() as connection:
        enqueue_alert(connection, watched.watcher.settings, watched.now, kind, "topic", title, body)


def test_failed_channel_is_retried_in_order_without_duplicates(watched, caplog):
    caplog.set_level(logging.INFO, "rig")
    caplog.handler.addFilter(logging.Filter("rig"))
    watched.write_settings("")
    watched.hook.status = 500
    enqueue_test_alert(watched, "First")
    watched.run_jobs()
    watched.hook.status = 200
    enqueue_test_alert(watched, "Second", kind="recovery")
    watched.run_jobs(seconds=1)
    assert not watched.hook.received
    assert "500" in list_recent_alerts(watched.store)[-1].deliveries[-1].problem
    assert "s3cret" not in caplog.text + str(list_recent_alerts(watched.store))

    watched.watcher = watched.create_watcher()
    watched.run_jobs(minutes=1)
    watched.run_jobs(hours=1)
    assert (
        [alert["title"] for alert in watched.hook.received]
        == watched.mailbox.get_subjects(ONCALL)
        == ["First", "Second"]
    )


def test_mail_escapes_text_and_masks_secrets(watched):
    watched.write_settings("")
    enqueue_test_alert(watched, "Café\r\nBcc: other@example.com", f"<b>bold</b> \x1b[2J {watched.hook.url}")
    watched.run_jobs()
    (mail,) = watched.mailbox.mails
    assert mail["Bcc"] is None and mail["Subject"] == "Café\\r Bcc: other@example.com"
    assert mail.get_content_type() == "text/plain"
    assert mail.get_content().strip() == "<b>bold</b> \\x1b[2J ${PAGER_URL}"


def test_slack_mentions_are_escaped(watched):
    url = "https://hooks.slack.com/services/T00000000/B00000000/XXXXXXXXXXXXXXXXXXXXXXXX"
    slack = open_channel(Settings.model_validate({"alerts": {"channels": {"slack": url}}}), "slack")
    slack.webhook_url = watched.hook.url
    watched.hook.response_body = "ok"
    send_alert(
        slack, Alert(number=1, at=START, kind="alarm", topic="", title="<!here>", body="<!channel>"), None
    )
    assert "&lt;!channel&gt;" in str(watched.hook.received) and "<!" not in str(watched.hook.received)


def test_mail_logs_in_with_the_password_from_the_environment(monkeypatch):
    from aiosmtpd.smtp import AuthResult

    def authenticate(server, session, envelope, mechanism, credentials):
        return AuthResult(success=credentials.password == b"p@ss/w%20rd", handled=False)

    with serve_smtp(authenticator=authenticate, auth_require_tls=False) as mailbox:
        mail = {
            "host": "127.0.0.1",
            "port": mailbox.port,
            "username": "rig@example.com",
            "password": "${SMTP}",
        }
        settings = Settings.model_validate({"mail": mail, "alerts": {"to": ONCALL}})
        assert "needs the environment variable SMTP" in send_test_alert(settings)
        monkeypatch.setenv("SMTP", "wrong-password")
        assert "Authentication credentials invalid" in send_test_alert(settings)
        monkeypatch.setenv("SMTP", "p@ss/w%20rd")
        assert send_test_alert(settings) is None
        tls_settings = Settings.model_validate(
            {"mail": mail | {"security": "starttls"}, "alerts": {"to": ONCALL}}
        )
        assert send_test_alert(tls_settings)
    assert len(mailbox.mails) == 1


def test_on_demand_report_lists_failed_recipients_and_retries(watched):
    watched.write_settings('[report]\nto = ["ops@example.com", "lead@example.com"]')
    watched.mailbox.rejected_addresses = {"lead@example.com"}
    _, delivery_error = create_and_send_report(
        watched.store, watched.watcher.settings, Period.parse("2020-01")
    )
    assert "lead@example.com" in delivery_error and "ops@example.com" not in delivery_error
    watched.mailbox.rejected_addresses, watched.now = set(), datetime.now(UTC)
    watched.run_jobs(hours=1)
    assert [mail["To"] for mail in watched.mailbox.mails] == ["ops@example.com", "lead@example.com"]
    with pytest.raises(BadInput, match=r"under \[mail\]"):
        create_and_send_report(
            watched.store, Settings.model_validate({"report": {"to": ONCALL}}), Period.parse("2020-01")
        )


def test_scheduled_reports_use_project_time_zone_and_catch_up(watched):
    watched.write_settings(
        '[project]\ntimezone = "America/Los_Angeles"\n[report]\nschedule = ["monthly", "quarterly"]'
    )
    watched.run_jobs("reports")
    watched.now = datetime(2026, 11, 1, 6, 59, tzinfo=UTC)
    watched.run_jobs("reports")
    assert not list_reports(watched.store)
    watched.run_jobs("reports", minutes=20)
    assert [report.period for report in list_reports(watched.store)] == ["2026-10"]
    watched.run_jobs("reports", days=70)
    assert sorted(report.period for report in list_reports(watched.store)) == [
        "2026-10",
        "2026-11",
        "2026-12",
        "2026-Q4",
    ]
    assert not watched.mailbox.mails


@pytest.mark.parametrize("watched", ["sqlite", "postgres"], indirect=True)
def test_two_watchers_on_one_store_send_once(watched):
    watched.write_settings(
        "[alarms]\nhandoff_rate = 0.5\nmin_sample = 2\n"
        '[report]\nschedule = "monthly"\nto = "ops@example.com"\n'
        '[drift]\nenabled = true\nsuites = "suite.yaml"'
    )
    watched.run_jobs("reports", "drift")
    watched.now += timedelta(31)
    watched.outcomes = {"combo": "fail"}
    watched.ingest_calls(2, ended="transfer")
    with closing(Store()) as other, ThreadPoolExecutor() as threads:
        watchers = watched.watcher, watched.create_watcher(other)
        for job in ("alarms", "drift", "reports", "outbox", "outbox"):
            assert all(threads.map(lambda watcher, job=job: watcher.run_job(job), watchers))
    assert watched.hook.kinds == ["alarm", "drift"]
    assert len(watched.mailbox.mails) == 3 and len(watched.notes) == 2
