from datetime import UTC, datetime

from playwright.sync_api import expect

from rig.store.watch import list_recent_alerts
from rig.watch.watcher import Watcher
from tests.support.watching import build_call_payload

SETTINGS = """# Ours.
[alarms]
handoff_rate = 0.9  # agreed with support
min_sample = 1

[alerts.channels]
pager = "json://127.0.0.1:1/s3cret-of-the-hook"
"""


def test_settings_edit_keeps_comments_and_reaches_watcher(console, page):
    (path := console.directory / "rig.toml").write_text(SETTINGS)
    watcher, now = Watcher(path, console.store), datetime.now(UTC)
    watcher.inbox.ingest_payload(
        [build_call_payload(now, "<b>bot</b>", ended) for ended in ("caller", "transfer")]
    )
    watcher.run_job("alarms")
    page.goto("/settings")
    expect(page.locator("#watcher")).to_contain_text("within")
    assert "s3cret" not in page.content()

    alarms = page.locator("#alarms")
    alarms.get_by_label("Window, hours").fill("0")
    alarms.get_by_role("button", name="Save").click()
    expect(alarms.get_by_role("alert")).to_contain_text("greater than 0")
    alarms.get_by_label("Window, hours").fill("24")
    alarms.get_by_label("Hand-off rate").fill("7")
    alarms.get_by_role("button", name="Save").click()
    expect(page.locator(".toast")).to_contain_text("Saved")
    assert path.read_text() == SETTINGS.replace("0.9", "0.07")

    assert watcher.run_job("settings") and watcher.run_job("alarms") and list_recent_alerts(console.store)
    page.reload()
    expect(page.locator("#watcher")).to_contain_text("firing")
    expect(page.locator("#recent-alerts")).to_contain_text("hand-off rate of <b>bot</b> is 50%")


def test_drift_and_reports_are_set_within_the_project(console, client):
    (console.directory / "suite.yaml").write_text(
        'agent: {url: "ws://127.0.0.1:1"}\nscenarios: [{id: a, turns: [say: Hi], expect: [says: Hi]}]'
    )
    drift = client.get("/api/settings").json()["drift"] | {"enabled": True, "at": "22:30"}
    assert client.put("/api/settings/drift", json=drift).status_code == 400
    assert client.put("/api/settings/drift", json=drift | {"suites": ["../suite.yaml"]}).status_code == 403
    assert client.put("/api/settings/drift", json=drift | {"suites": ["suite.yaml"]}).status_code == 200
    assert "[mail]" in client.put("/api/settings/report", json={"to": "ops@example.com"}).text
    client.put("/api/settings/report", json={"schedule": ["monthly"], "target_percent": 80})
    settings = console.project.read_settings()
    assert (settings.drift.suites, settings.drift.at.hour) == ([console.directory / "suite.yaml"], 22)
    assert (settings.report.schedule, settings.report.target) == (["monthly"], 0.8)


def test_stale_form_does_not_overwrite_change_on_disk(console, page):
    (path := console.directory / "rig.toml").write_text(SETTINGS)
    page.goto("/settings")
    expect(page.locator("nav [aria-current]")).to_have_text("Settings")
    alarms = page.locator("#alarms")
    for rate in ("7", "8"):
        alarms.get_by_label("Hand-off rate").fill(rate)
        alarms.get_by_role("button", name="Save").click()
        expect(alarms).not_to_have_attribute("aria-busy", "true")
        assert f"0.0{rate}" in path.read_text()
    path.write_text(disk_text := SETTINGS.replace("min_sample = 1", "min_sample = 11"))
    alarms.get_by_role("button", name="Save").click()
    expect(alarms.get_by_role("alert")).to_contain_text("nothing was written")
    assert path.read_text() == disk_text
