from datetime import timedelta

import pytest
from openpyxl import load_workbook
from playwright.sync_api import expect

from rig.quality.sampling import assess_calls
from tests.support.fake_judge import serve_fake_judge
from tests.support.production_calls import NOON, build_production_call, judge_literally, store_calls

AGENT = "=<b>night</b>"


@pytest.fixture
def production(console):
    store_calls(
        console.store,
        build_production_call(
            "An awful refund.", "It is 5 dollars.", "Thanks.", rating="positive", latency_ms=700
        ),
        build_production_call(
            "Get me a human.", "<i>It is 6.</i>", ended="transfer", rating="negative", latency_ms=1900
        ),
        build_production_call(at=NOON + timedelta(1), agent=AGENT),
    )
    (console.directory / "menu.md").write_text("A burger is 5 dollars.")
    with serve_fake_judge(judge_literally) as (llm, _):
        (console.directory / "rig.toml").write_text(
            '[report]\ntarget = 0.6\n[quality]\nsample = 1\ndocuments = "menu.md"\n'
            f'intents.refund = "refund"\nllm.base_url = "{llm["base_url"]}"'
        )
        assert assess_calls(console.store, console.project.read_settings()).judged == 3


def format_summary_row(row):
    """A row of the spreadsheet's summary, as the dashboard's table writes it."""

    def format_cell(template, *values):
        return values[0] if values[0] == "not measured" else template.format(*values)

    agent, calls, *shares, intents, start, end, topic, median, high, runs, _ = row
    return [
        *(agent, str(calls), *(format_cell("{:.1%}", rate) for rate in shares)),
        *(format_cell("{:+.2f} to {:+.2f}", start, end), topic, format_cell("{:.1%}", intents)),
        *(format_cell("{:,.0f} / {:,.0f} ms", median, high), str(runs)),
    ]


def test_the_downloaded_spreadsheet_agrees_with_the_dashboard(production, page, tmp_path):
    page.goto("/dashboard")
    expect(page.locator("#no_person_asked")).to_contain_text("target 60.0%: met")
    expect(page.locator("#unsupported a")).to_have_text("<i>It is 6.</i>")
    expect(page.locator("rig-chart canvas")).to_have_count(4)
    table = [row.locator("td").all_inner_texts() for row in page.locator("#agents tbody tr").all()]
    calls, *cards = page.locator(".stat strong").all_inner_texts()
    project = ["Project", calls, page.locator(".headline strong").inner_text(), *cards]

    page.get_by_role("link", name=AGENT).click()
    expect(page.locator("#latency")).to_contain_text("not measured")
    page.get_by_role("button", name="Make a report").click()
    page.get_by_role("button", name="Make it").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "operations-2026-11.xlsx"
    download.value.save_as(tmp_path / "report.xlsx")
    rows = list(load_workbook(tmp_path / "report.xlsx")["Summary"].values)
    assert list(map(format_summary_row, rows[8:11])) == [project, *table]


def test_quality_api_reports_invalid_input_and_rate_limit(client):
    assert "No production calls yet" in client.get("/dashboard").text
    assert client.get("/api/quality", params={"since": NOON, "until": NOON}).json()["handed_off"] is None
    backwards = client.get("/api/quality?since=2026-12-01T00:00:00Z&until=2026-11-01T00:00:00")
    assert backwards.status_code == 400 and "later than" in backwards.text
    assert client.get("/api/quality/overview?period=soon").status_code == 400
    assert client.get("/api/reports/none/xlsx").status_code == 404
    assert client.post("/api/reports", json={"period": "2026-11", "send": True}).status_code == 400
    responses = [client.post("/api/reports", json={"period": "2026-11"}) for _ in range(11)]
    assert [response.status_code for response in responses] == [201] * 10 + [429]
    assert 0 < int(responses[-1].headers["Retry-After"]) <= 3600
    assert client.get(f"/api/reports/{responses[0].json()['id']}").json() == responses[0].json()
