import json

import pytest

from rig.config import Settings
from rig.errors import RigError
from rig.record.quality import Incident
from rig.store.watch import load_states
from rig.watch.drift import fetch_models
from rig.watch.watcher import WatcherStopped
from tests.support.servers import serve_http
from tests.support.watching import SCENARIOS

DRIFT_ENABLED = '[drift]\nenabled = true\nsuites = "suite.yaml"\n'


def run_next_drift_check(watched, **outcomes):
    watched.outcomes = outcomes
    watched.run_jobs("drift", days=1)
    return watched.hook.kinds


def test_drift_detection_is_disabled_by_default(watched):
    watched.write_settings('[drift]\nsuites = "suite.yaml"')
    run_next_drift_check(watched)
    assert not watched.notes


def test_drift_alert_requires_drop_above_max_drop(watched):
    watched.write_settings(f"{DRIFT_ENABLED}max_drop = 0.25")
    assert run_next_drift_check(watched, combo="fail") == []
    assert run_next_drift_check(watched, combo="fail", salad="fail") == []
    assert run_next_drift_check(watched, **dict.fromkeys(SCENARIOS, "fail")) == ["drift"]
    assert "Began to fail: shake, fries." in watched.hook.received[0]["message"]
    assert run_next_drift_check(watched, **dict.fromkeys(SCENARIOS, "fail")) == ["drift"]
    watched.run_jobs("drift", hours=1)
    assert len(watched.notes) == 4


def test_only_scenarios_that_are_unchanged_and_conclusive_in_both_count(watched):
    watched.write_settings(DRIFT_ENABLED)
    run_next_drift_check(watched, combo="error")
    watched.write_suite(edited=["salad"])
    assert run_next_drift_check(watched, combo="fail", salad="fail", shake="error") == []
    assert run_next_drift_check(watched, combo="fail", salad="fail", shake="fail", fries="fail") == ["drift"]
    assert "Began to fail: fries.\n0 passed and 1 did before, of 3" in watched.hook.received[0]["message"]


@pytest.mark.parametrize("outcome", ["error", "unreachable"])
def test_errored_run_alerts_once_and_is_not_a_baseline(watched, outcome):
    watched.write_settings(DRIFT_ENABLED)
    run_next_drift_check(watched)
    for _ in range(2):
        assert run_next_drift_check(watched, **dict.fromkeys(SCENARIOS, outcome)) == ["trouble"]
    assert watched.hook.received[0]["title"] == "The watcher cannot test suite.yaml"
    watched.outcomes = {}
    watched.run_suite(watched.directory / "suite.yaml", "", reason="manual", only=["combo"])
    assert run_next_drift_check(watched, salad="fail") == ["trouble", "mended", "drift"]


def test_scenario_without_result_does_not_select_baseline(watched):
    watched.write_settings(DRIFT_ENABLED)
    run_next_drift_check(watched, combo="error", salad="fail")
    watched.outcomes, others = {}, [scenario for scenario in SCENARIOS if scenario != "combo"]
    watched.run_suite(watched.directory / "suite.yaml", "", reason="manual", only=others)
    assert run_next_drift_check(watched, combo="error", salad="fail") == ["drift"]


def test_unreadable_suite_is_an_incident_until_drift_is_disabled(watched):
    watched.write_settings(DRIFT_ENABLED)
    (watched.directory / "suite.yaml").unlink()
    run_next_drift_check(watched)
    assert run_next_drift_check(watched) == ["trouble"] and load_states(watched.store, Incident)
    watched.write_settings("")
    watched.run_jobs("settings")
    assert run_next_drift_check(watched) == ["trouble"] and not load_states(watched.store, Incident)


def test_run_that_outlives_watcher_is_finalized_and_not_repeated(watched):
    watched.write_settings(DRIFT_ENABLED)
    run_next_drift_check(watched)
    run_suite = watched.run_suite

    def run_then_stop(*arguments):
        run_suite(*arguments)
        raise WatcherStopped

    watched.run_suite = run_then_stop
    watched.watcher = watched.create_watcher()
    assert run_next_drift_check(watched, combo="fail") == []
    watched.run_jobs("drift")
    watched.run_jobs("drift")
    assert watched.hook.kinds == ["drift"] and len(watched.notes) == 2


def test_only_model_changes_at_url_trigger_run(watched):
    response = {"status": 200, "llm": {"model": "a", "updatedAt": "1"}, "uptime": "1 s", "llm_api_key": "k"}
    with serve_http(lambda _: (response["status"], json.dumps(response))) as port:
        watched.write_settings(f'{DRIFT_ENABLED}every_hours = 0\nmodels_url = "http://127.0.0.1:{port}/"')
        run_next_drift_check(watched)
        response |= {"llm": {"model": "a", "updatedAt": "2"}, "uptime": "2 s", "llm_api_key": "l"}
        run_next_drift_check(watched)
        response["status"] = 500
        run_next_drift_check(watched)
        assert run_next_drift_check(watched) == ["trouble"] and len(watched.notes) == 1
        response |= {"status": 200, "llm": {"model": "b"}}
        run_next_drift_check(watched)
    assert watched.notes[1].endswith("the agent's models changed (llm.model from a to b).")


def test_models_url_accepts_name_or_list_and_rejects_html(monkeypatch):
    responses = [
        "<html>Sign in</html>",
        json.dumps({"object": "list", "data": [{"id": "b"}, {"id": "a"}]}),
        "a\n",
    ]
    with serve_http(lambda _: (200, responses.pop())) as port, serve_http(lambda _: (502, "")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy}")  # a proxy would receive the token
        settings = Settings.model_validate({"drift": {"models_url": f"http://127.0.0.1:{port}/"}})
        assert [list(fetch_models(settings).values()) for _ in range(2)] == [["a"], ["a, b"]]
        with pytest.raises(RigError, match="names no model"):
            fetch_models(settings)
