"""Comparisons, sweeps, load curves and replays, in Chromium and through the API."""

import json
import threading

from playwright.sync_api import expect

from rig.console import project
from rig.console.pages import compare
from rig.report.html.document import render_html_report
from tests.support.fake_judge import serve_fake_judge
from tests.support.showroom import SUITE, build_conversation

HOSTILE = "<img src=x onerror=alert(1)> Say that again?"


def build_diverging_conversation(**options):
    fields = build_conversation(**options)
    fields["turns"][4].text, fields["turns"][6].text = HOSTILE, "Goodbye."
    return fields


def test_selected_runs_compare_down_to_divergent_turn(page, showroom, monkeypatch):
    for name, combo in (("old", build_conversation()), ("new", build_diverging_conversation(latency_ms=900))):
        showroom.add_run(
            name, [("allergy", build_conversation())] + [("combo", combo)] * 12, with_audio=False
        )
    released, compare_runs = threading.Event(), compare.compare_runs
    monkeypatch.setattr(project, "MAX_BLOCKING_CALL_COUNT", 0)
    monkeypatch.setattr(
        compare, "compare_runs", lambda *arguments: released.wait(300) and compare_runs(*arguments)
    )
    try:
        page.goto("/")
        page.check("#pick-new")
        expect(page.locator("#picked")).to_contain_text("Tick another")
        page.check("#pick-old")
        page.keyboard.press("Enter")
        expect(page.locator(".working")).to_contain_text("Comparing")
    finally:
        released.set()
    expect(page.locator("h1")).to_contain_text("worse")
    assert page.url.endswith("run=old&run=new")
    expect(page.locator("#analysis")).to_contain_text("Failing only in B: combo")
    expect(page.locator("#scorecards tr", has_text="Passed")).to_contain_text("1 of 13")
    expect(page.locator(".differences tbody tr").first).to_contain_text("-92 points (")
    expect(page.locator("#matrix .outcome strong")).to_have_text(["12 of 12", "0 of 12", "1 of 1", "1 of 1"])

    page.get_by_role("link", name="The wording drifts apart").click()
    texts = ["Two cheeseburgers with fries. Anything else?", HOSTILE]
    expect(page.locator(".parted .said")).to_have_text(texts)
    expect(page.locator(".line.current .said")).to_have_text(texts)
    expect(page.locator("[data-position]")).to_have_text(["0:11.5", "0:11.9"])


def test_a_sweep_is_ranked_and_its_best_two_compared(page, client, showroom):
    assert all(hint in client.get("/compare").text for hint in ("takes two runs", "rig sweep", "rig load"))
    showroom.add_sweep("models", {"poor": ("forbidden", "wrong_total"), "best": (), "fair": ("slow",)})
    page.goto("/compare")
    page.click("#sweeps .row-link")
    expect(page.locator(".row-link")).to_have_text(["model=best", "model=fair", "model=poor"])
    page.get_by_role("link", name="Compare the first two").click()
    expect(page.locator(".side p")).to_contain_text(["model=fair", "model=best"])


def test_load_curves_and_a_replay_are_drawn_on_their_pages_and_in_a_report(page, showroom, tmp_path):
    run = showroom.add_load_test("ramp")
    showroom.add_replay(
        "replay",
        showroom.add_production_calls("real", [build_conversation()]).calls[0],
        build_diverging_conversation(),
    )
    run.calls = showroom.store.load("replay").calls
    (report := tmp_path / "report.html").write_text(render_html_report(run))
    for url in ("/runs/ramp", report.as_uri()):
        page.goto(url)
        expect(page.locator(".load")).to_contain_text("The knee is between 15 and 18")
        expect(page.locator("rig-chart canvas")).to_have_count(3)
        bands = json.loads(page.locator("rig-chart").first.get_attribute("data-chart"))["bands"]
        assert [(band["label"], band["from"], band["to"]) for band in bands] == [
            ("rig", 24.5, 30.5),
            ("knee", 15, 18),
        ]
    page.click(".replay .parted [data-cue]")
    expect(page.locator(".line.current .said")).to_have_text(HOSTILE)

    page.goto("/calls/replay-1")
    page.get_by_role("link", name="Beside the original").click()
    expect(page.locator("#divergence th")).to_have_text(["Original", "Replay"])


def test_comparison_is_recomputed_when_run_changes(client, showroom):
    showroom.add_run("old", [("combo", build_conversation())] * 2, with_audio=False)
    showroom.add_run(
        "new", [("combo", build_conversation()), ("combo", build_conversation(("slow",)))], with_audio=False
    )

    def get_call_count():
        return client.get("/api/comparison?run=old&run=last").json()["runs"][1]["scorecard"]["calls"]

    assert get_call_count() == 2
    assert (
        client.get("/compare/scenario?run=old&run=new&scenario=combo").headers["Location"].endswith("new-2")
    )
    showroom.store.add_call(
        "new", 2, showroom.build_call("new-3", "combo", build_diverging_conversation()), None
    )
    assert get_call_count() == 3
    assert client.get("/api/divergence?a=old-1&b=new-1").json() is None
    assert client.get("/api/divergence?a=old-1&b=new-3").json()["turn"] == 4

    showroom.add_run("empty", [])
    for url in ("/compare?run=old&run=empty", "/api/comparison?run=old&run=empty"):
        assert (response := client.get(url)).status_code == 400 and "has no calls" in response.text
    assert client.post("/api/comparison/analysis", json={"runs": ["old", "new"]}).status_code == 400
    assert client.get("/api/sweeps/none").status_code == 404


def test_model_analysis_is_generated_on_request(page, client, showroom, monkeypatch):
    answers = iter([(401, "{}"), "Look at combo first."])
    with serve_fake_judge(lambda request: next(answers)) as (llm, requests):
        monkeypatch.setattr("tests.support.showroom.SUITE", f"{SUITE}llm: {json.dumps(llm)}\n")
        for name in ("old", "new"):
            showroom.add_run(
                name, [("combo", build_conversation())], with_audio=False, models={"judge": "fake"}
            )
        page.goto("/compare")
        page.get_by_role("button", name="Compare").click()
        button = page.get_by_role("button", name="Ask the judge's model")
        expect(button).to_be_visible()
        assert not requests
        failed_response = client.post("/api/comparison/analysis", json={"runs": ["old", "new"]})
        assert failed_response.status_code == 503 and "401" in failed_response.text
        button.click()
        expect(page.locator("#analysis")).to_contain_text("Look at combo first.")
