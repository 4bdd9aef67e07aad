from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

from rig.config import Settings
from rig.quality.calculation import Period, build_overview, list_unsupported_answers
from rig.quality.operations import create_report
from rig.store.quality import admit_report_request, load_spreadsheet
from rig.store.store import Store
from tests.support.fake_judge import serve_fake_judge
from tests.support.production_calls import NOON, build_production_call, judge_literally, store_calls


def test_quality_and_reports_are_the_same_on_postgresql(postgres, tmp_path):
    (menu := tmp_path / "menu.md").write_text("A burger is 5 dollars.")
    november, overviews = Period.parse("2026-11"), []
    calls = [
        build_production_call(latency_ms=700),
        build_production_call("Price?", "It is 6.", agent="other", ended="transfer"),
    ]
    with serve_fake_judge(judge_literally) as (llm, _):
        quality = {"llm": llm, "sample": 1, "documents": [menu], "agents": {"other": {"documents": [menu]}}}
        settings = Settings.model_validate({"quality": quality})
        for url in (None, postgres):
            with closing(Store(tmp_path / "home", url)) as store:
                store_calls(store, *calls)
                report = create_report(store, settings, november, scheduled=True)
                overviews.append(build_overview(store, settings, november))
                assert overviews[-1].agents == report.agents
                assert load_spreadsheet(store, report.id).startswith(b"PK")
                assert len(list_unsupported_answers(store, settings, november, None, 5)) == 1
                assert request_twenty_reports(tmp_path / "home", url).count(None) == 10
    assert overviews[0] == overviews[1]
    assert overviews[0].project.hallucinated.share == 0.5


def request_twenty_reports(data_directory, url):
    with (
        closing(Store(data_directory, url)) as first_store,
        closing(Store(data_directory, url)) as second_store,
        ThreadPoolExecutor(4) as pool,
    ):
        return list(
            pool.map(
                lambda store: admit_report_request(store, NOON, 10, timedelta(hours=1)),
                [first_store, second_store] * 10,
            )
        )
