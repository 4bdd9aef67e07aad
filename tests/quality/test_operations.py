import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path

import pytest
from openpyxl import load_workbook

from rig.errors import BadInput
from rig.quality.calculation import Period
from rig.quality.operations import ReportRateLimitError, create_report
from rig.record.run import ScenarioResult
from rig.store.quality import list_reports, load_spreadsheet
from rig.store.store import Store
from tests.support.command import run_rig
from tests.support.production_calls import NOON, build_production_call, store_calls
from tests.support.runs import create_run

NOVEMBER, NOW = Period.parse("2026-11"), datetime(2026, 12, 5, 9, tzinfo=UTC)


def test_report_command_writes_spreadsheet_without_formulas(store, configure):
    configure(
        '[report]\ntarget = 0.8\n[quality]\nread_limit = 2\nintents = {"=1+1" = "burger", "<r>&</r>" = "x"}'
    )
    store_calls(
        store,
        build_production_call(at=NOON - timedelta(1)),
        build_production_call(agent="=cmd()"),
        build_production_call(ended="transfer"),
    )
    scenarios = [ScenarioResult(id=verdict, hash=verdict, verdict=verdict) for verdict in ("pass", "fail")]
    for reason, at in (("drift", NOON), ("stress", NOON), ("manual", NOW)):
        tested = create_run([], reason=reason, verdict="fail", scenarios=scenarios)
        store.add_run(tested.model_copy(update={"started_at": at}), "")

    result = run_rig("report", "2026-11", "--out", "out/report.xlsx", "--json", "report.json")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(
        "50.0% of calls ended without anyone asking for a person (target 80.0%: not met)"
    )
    assert json.loads(Path("report.json").read_text())["project"]["test_runs"] == {"fail": 1}
    workbook = load_workbook("out/report.xlsx")
    rows = list(workbook["Summary"].values)
    assert rows[4][:4] == (0.5, "Target", 0.8, "Not met")
    assert [row[0] for row in rows[8:11]] == ["Project", "=cmd()", "bot"]
    assert all("lower bounds" in row[-1] for row in rows[8:11])
    assert dict(zip(*rows[7:9], strict=True))["Answers supported by documents"] == "not measured"
    assert [row[3:7] for row in workbook["Test runs"].values][1:] == [("drift", "fail", 2, 1)]
    assert not [cell for sheet in workbook for row in sheet for cell in row if cell.data_type == "f"]


def test_rate_limit_applies_only_to_on_demand_reports(store, configure):
    settings = configure()
    create_report(store, settings, NOVEMBER.previous, scheduled=True, now=NOW)
    with pytest.raises(BadInput, match="has not begun"):
        create_report(store, settings, NOVEMBER.next.next, now=NOW)
    with closing(Store()) as other:
        for minute in range(10):
            create_report((store, other)[minute % 2], settings, NOVEMBER, now=NOW + timedelta(minutes=minute))
    with pytest.raises(ReportRateLimitError, match="Try again in 40 minutes, at 10:00:00 UTC"):
        create_report(store, settings, NOVEMBER, now=NOW + timedelta(minutes=20))
    create_report(store, settings, NOVEMBER, scheduled=True, now=NOW + timedelta(minutes=20))
    assert not create_report(store, settings, NOVEMBER.next, now=NOW + timedelta(hours=1)).is_over
    reports = list_reports(store)
    assert len(reports) == 13
    assert {report.period for report in reports if report.trigger == "scheduled"} == {"2026-10", "2026-11"}


def test_scheduled_report_is_stored_and_queued_atomically_once(store, configure):
    mails = []

    def create_scheduled(
        settings, period=NOVEMBER, send=lambda connection, mail: mails.append(mail), **options
    ):
        return create_report(store, settings, period, scheduled=True, send=send, now=NOW, **options)

    create_scheduled(configure(), NOVEMBER.previous)
    assert not mails
    store_calls(store, build_production_call())
    settings = configure('[report]\nto = "ops@example.com"')
    with pytest.raises(ZeroDivisionError):
        create_scheduled(settings, send=lambda connection, mail: 1 / 0)
    store_calls(store, build_production_call())
    concurrent_reports = []
    report = create_scheduled(
        settings,
        progress=lambda text: concurrent_reports or concurrent_reports.append(create_scheduled(settings)),
    )
    assert report == concurrent_reports[0] == create_scheduled(settings)
    [mail] = mails
    assert (mail.to, mail.spreadsheet) == (["ops@example.com"], load_spreadsheet(store, report.id))
    assert load_workbook(BytesIO(mail.spreadsheet))["Summary"]["B9"].value == 2
