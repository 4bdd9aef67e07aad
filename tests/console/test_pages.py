"""The history and a run's page, in Chromium."""

import json
import threading

from playwright.sync_api import expect

from rig.report.history import describe_runs
from rig.store.queries import list_runs
from tests.support.browser import TOKEN, fail_on_page_errors
from tests.support.chat_agent import serve_chat_agent
from tests.support.showroom import build_conversation


def test_token_link_opens_empty_project(page, console):
    with fail_on_page_errors(page.context.browser.new_page(viewport={"width": 390, "height": 800})) as page:
        assert page.goto(console.url).status == 401
        page.goto(f"{console.url}/?token={TOKEN}")
        expect(page.locator("#runs")).to_contain_text("rig init")
        assert page.url == f"{console.url}/"
        page.get_by_role("button", name="Warn").click()
        expect(page.locator("#mode-warn")).to_have_attribute("aria-pressed", "true")
        assert console.project.read_settings().gate.mode == "warn"

        page.get_by_label("Switch between light and dark").click()
        page.get_by_role("link", name="API").click()
        expect(page.locator("main")).to_contain_text("/api/jobs/{job_id}/cancel")
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 390


def test_history_links_to_failed_call(page, client, showroom):
    showroom.add_run(
        "old", [(name, build_conversation()) for name in showroom.scenarios], with_audio=False, reason="drift"
    )
    calls = [("combo", build_conversation())] * 51 + [("allergy", build_conversation(("forbidden",)))]
    showroom.add_run("new", calls, with_audio=False)
    page.goto("/")
    expect(page.locator("#runs tbody tr").first).to_contain_text("began to fail allergy")
    expect(page.locator("#runs tbody tr").first).to_contain_text("98%")
    expect(page.locator("#gate summary")).to_contain_text("blocked")
    expect(page.locator("rig-chart").first).to_contain_text("98.1%")
    page.select_option("select[name=reason]", "manual")
    expect(page.locator("#runs tbody tr")).to_have_count(1)

    assert client.get("/runs/last?page=2").text.count('data-pick="call"') == 2
    page.click("#runs .row-link")
    page.click("#scenarios .row-link:has-text('allergy')")
    expect(page.locator("#calls tbody tr")).to_have_count(1)
    page.click("#calls .row-link")
    expect(page.locator(".findings")).to_contain_text("guaranteed refund")


def test_run_of_selected_scenarios_can_be_cancelled(page, console):
    released = threading.Event()

    def answer(messages):
        if "hang" in messages[-1]["content"]:
            released.wait(300)
        return "Hello."

    with serve_chat_agent(answer) as (agent, _):
        turn = {"reply_timeout_ms": 120_000}
        scenarios = [{"id": name, "turns": [turn | {"say": name}]} for name in ("skipped", "quick", "hang")]
        suite = {"agent": agent, "expect": [{"says": "hello"}], "scenarios": scenarios}
        (console.directory / "chat.yaml").write_text(
            "".join(f"{key}: {json.dumps(suite[key])}\n" for key in suite)
        )
        page.goto("/")
        page.get_by_role("button", name="Run a suite").click()
        page.get_by_label("All 3 scenarios").uncheck()
        page.get_by_role("button", name="Run", exact=True).click()
        expect(page.locator("dialog .problem")).to_contain_text("at least 1")
        for name in ("quick", "hang"):
            page.get_by_label(name).check()
        page.get_by_label("Label").fill("--help")
        page.get_by_role("button", name="Run", exact=True).click()
        try:
            expect(page.locator("#runs")).to_contain_text("1 of 2 calls")
            assert "409" in page.evaluate(
                "() => callApi('POST', '/api/runs', {suite: 'chat.yaml'}).catch((e) => `${e.status}`)"
            )
            page.click("#job a")
            page.get_by_role("button", name="Cancel run").click()
            expect(page.locator("h1")).to_contain_text("interrupted")
        finally:
            released.set()
    run = console.store.load(console.store.resolve_run_id("last"))
    assert (run.label, [call.scenario for call in run.calls]) == ("--help", ["quick"])


def test_history_shows_failed_load_limit(page, showroom):
    load = showroom.add_load_test("loaded").load
    assert [limit.outcome for limit in load.limits] == ["fail", "pass"]
    page.goto("/")
    terminal = "\n".join(line.plain for line in describe_runs(list_runs(showroom.store)))
    for shown in (page.locator("#runs tbody tr").first.inner_text(), terminal):
        assert [limit.reason in shown for limit in load.limits] == [True, False]
