"""Finding, reviewing and converting production calls, in Chromium and through the API."""

from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from rig.cases.listing import read_cases
from rig.console.server import run_retention_thread
from rig.production.erasure import forget_calls
from tests.support.browser import wait_until
from tests.support.showroom import SUITE, build_conversation

NOTE = "<img src=x onerror=alert(1)> no refunds"


def test_answer_marked_wrong_is_imported_as_scenario(page, client, showroom, console):
    assert "No production calls yet" in client.get("/production").text
    showroom.add_production_calls(
        "real", [build_conversation(("forbidden",))] + [build_conversation()] * 26, with_audio=False
    )
    page.goto("/production")
    page.click("[rel=next]")
    expect(page.locator("#calls tbody tr")).to_have_count(2)
    page.get_by_role("searchbox").fill("“guaranteed refund”")
    page.keyboard.press("Enter")
    expect(page.locator("#calls h2")).to_have_text("1 call")
    page.get_by_role("link", name="guaranteed refund").click()

    page.get_by_label("Rate it negative").click()
    expect(page.get_by_label("Rate it negative")).to_have_attribute("aria-pressed", "true")
    for turn in (2, 4):
        page.press(f"#mark-{turn}", "Enter")
        page.get_by_label("What is wrong with it").fill(NOTE)
        page.keyboard.press("Enter")
        expect(page.locator(f"#answer-{turn}")).to_contain_text(NOTE)
        expect(page.locator(f"#mark-{turn}")).to_be_focused()
    page.click("#mark-2")
    expect(page.locator(".marking.fail")).to_have_count(1)

    page.goto("/production?rating=negative")
    expect(page.locator("#calls tbody tr")).to_contain_text(["wrong answer"])
    page.get_by_role("button", name="Import wrong answers").click()
    page.select_option("dialog select", "")
    page.get_by_label("New suite's file").press("Enter")
    expect(page.locator("dialog h2")).to_have_text("Added 1 scenario to regressions.yaml")
    [case] = read_cases(console.directory / "regressions.yaml").scenarios
    assert case.written["description"] == NOTE
    assert "guaranteed refund" in case.written["turns"][0]["expect"][0]["never_repeat"]


def test_a_call_becomes_a_scenario_with_its_audio_or_as_text(page, showroom):
    showroom.add_production_calls("real", [build_conversation() | {"context": {"store": "${HOME}"}}])
    page.goto("/calls/real-1")
    page.click("#convert")
    for label in ("lunchtime", "gives-total", "Keep the call's variables"):
        page.get_by_label(label).check()
    page.get_by_label("Scenario's id").fill("combo")
    page.keyboard.press("Enter")
    expect(page.locator("dialog .problem")).to_contain_text("combo")
    page.get_by_label("Scenario's id").fill("with-audio")
    page.keyboard.press("Enter")
    expect(page.locator("dialog .notes")).to_contain_text("git ignores")
    page.get_by_role("button", name="Done").click()

    page.click("#convert")
    page.check("[value=text]")
    page.get_by_label("The agent must say").fill("see you")
    page.keyboard.press("Enter")
    expect(page.locator("dialog h2")).to_contain_text("Added 1 scenario")
    audio, text = (case.written for case in read_cases(showroom.path).scenarios[-2:])
    assert (showroom.path.parent / audio["turns"][0]["audio"]).is_file()
    assert (audio["context"], audio["expect"]) == (["lunchtime", {"store": "$${HOME}"}], ["gives-total"])
    assert (text["turns"][0]["say"], text["expect"]) == ("What's on the menu?", [{"says": "see you"}])


def test_production_api_filters_calls_and_rejects_invalid_requests(client, showroom, console, tmp_path):
    showroom.add_production_calls(
        "real", [build_conversation(("forbidden",)), build_conversation()], with_audio=False
    )
    today = datetime.now(UTC).astimezone().date()
    totals = {
        "text=&verdict=&since=": 2,
        "verdict=fail&finding=forbidden_phrase&agent=burger-bot": 1,
        "only=recorded": 0,
        f"since={today - timedelta(1)}&until={today}": 2,
        f"until={today - timedelta(2)}": 0,
    }
    assert {query: client.get(f"/api/production?{query}").json()["total"] for query in totals} == totals
    assert client.get("/api/production?until=9999-12-31").status_code == 422
    assert client.put("/api/production/real-1/wrong/1").status_code == 400  # the caller's turn
    assert client.put("/api/production/none/rating", json={"rating": None}).status_code == 404

    (other := console.directory / "compose.yaml").write_text("services: {}\n")
    for suite, status in {"../out.yaml": 403, "compose.yaml": 400, "notes.txt": 400}.items():
        for job in ("real-1/scenario", "wrong-answers/scenarios"):
            assert client.post(f"/api/production/{job}", json={"suite": suite}).status_code == status
    stale = {"suite": "burger-line.yaml", "version": "old"}
    assert client.post("/api/production/real-1/scenario", json=stale).status_code == 409
    assert (other.read_text(), showroom.path.read_text()) == ("services: {}\n", SUITE)
    assert not (tmp_path / "out.yaml").exists()


def test_erased_call_transcript_is_never_served(client, showroom, console):
    replay_fields = build_conversation()
    replay_fields["turns"][4].text = "Pardon?"
    showroom.add_replay(
        "replay", showroom.add_production_calls("real", [build_conversation()]).calls[0], replay_fields
    )
    urls = (
        "/calls/real-1",
        "/calls/replay-1",
        "/compare/calls?a=real-1&b=replay-1",
        "/api/comparison?run=real&run=replay",
        "/api/divergence?a=real-1&b=replay-1",
        "/production",
    )
    assert all("on the menu" in client.get(url).text for url in urls)
    forget_calls(["real-1"], home=console.store.home)
    assert not any("on the menu" in client.get(url).text for url in urls)
    for url in (*urls[:3], "/production?only=forgotten"):
        assert "has been forgotten" in client.get(url).text
    assert "Mark wrong" not in client.get("/calls/real-1").text


def test_retention_is_applied_while_serving(showroom, console, monkeypatch):
    old = showroom.add_production_calls("real", [build_conversation()] * 2, with_audio=False).calls[0]
    console.store.update_call(old.model_copy(update={"started_at": old.started_at - timedelta(40)}))
    monkeypatch.chdir(console.directory)
    with run_retention_thread(console.store, interval_s=0.02):
        (console.directory / "next.toml").write_text("[privacy]\nretention_days = 30\n")
        (console.directory / "next.toml").rename("rig.toml")
        wait_until(lambda: console.store.load_call("real-1").origin.forgotten)
    assert not console.store.load_call("real-2").origin.forgotten
