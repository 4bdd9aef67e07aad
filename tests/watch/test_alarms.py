from datetime import timedelta

from rig.config.watch import AlarmSettings
from rig.record.quality import AlarmState
from rig.watch.alarms import get_watcher_status, update_alarm_state
from tests.support.watching import START


def collect_transitions(*hourly_values):
    state, transitions = AlarmState(metric="handoff_rate", agent="a", ceiling=0.2), []
    for hour, state.value in enumerate(hourly_values):
        transitions += filter(
            None, [update_alarm_state(state, AlarmSettings(window_hours=3), START + timedelta(hours=hour))]
        )
    return transitions


def test_metric_oscillating_near_threshold_does_not_flap():
    assert collect_transitions(0.1, 0.2, 0.19) == []
    assert collect_transitions(*[0.21, 0.19, 0.19] * 10) == ["alarm"]
    assert collect_transitions(0.21, 0.19, 0.19, 0.2, 0.19) == ["alarm", "recovery"]
    assert collect_transitions(0.3, 0.1, 0.1, 0.3) == ["alarm", "recovery", "alarm"]


def test_too_few_calls_neither_raise_an_alarm_nor_clear_one(watched):
    watched.write_settings("[alarms]\nhandoff_rate = 0.2\nhallucination_rate = 0\nmin_sample = 3")
    watched.ingest_calls(2, ended="transfer")
    watched.ingest_calls(20, agent="tacos")
    watched.run_jobs("alarms")
    assert not watched.hook.received
    watched.ingest_calls(1)
    watched.run_jobs("alarms")
    assert [item["title"] for item in watched.hook.received] == [
        "Alarm: the hand-off rate of burgers is 66.67%"
    ]
    unmeasured = [
        alarm
        for alarm in get_watcher_status(watched.store, watched.now).alarms
        if alarm.metric == "hallucination_rate"
    ]
    assert [item.value for item in unmeasured] == [None, None]

    watched.run_jobs("alarms", days=2)
    watched.ingest_calls(2)
    watched.run_jobs("alarms")
    assert watched.hook.kinds == ["alarm"]
    watched.ingest_calls(1)
    watched.run_jobs("alarms")
    assert watched.hook.kinds == ["alarm", "recovery"]


def test_watcher_reloads_settings_and_retains_last_valid(watched):
    watched.write_settings("[alarms]\nlatency_p95_ms = 3000\nmin_sample = 2")
    watched.ingest_calls(2, latency_ms=2000)
    watched.run_jobs("alarms")
    watched.write_settings("[alarms]\nlatency_p95_ms = 1500\nmin_sample = 2")
    watched.run_jobs("settings", "alarms")
    assert [alert["title"] for alert in watched.hook.received] == [
        "Alarm: the p95 latency of burgers is 2,000 ms"
    ]

    watched.write_settings("[alarms]\nlatency = 1")
    watched.run_jobs("settings", "alarms")
    assert watched.hook.kinds == ["alarm"]
    watched.run_jobs("settings", "alarms", minutes=20)
    watched.run_jobs("settings", "alarms", minutes=20)
    assert (
        watched.hook.kinds == ["alarm", "trouble"] and "latency_p95_ms" in watched.hook.received[1]["message"]
    )


def test_expired_calls_are_erased_and_still_counted(watched):
    watched.write_settings(
        "[privacy]\nretention_days = 1\n[alarms]\nhandoff_rate = 0\nmin_sample = 1\nwindow_hours = 99"
    )
    (result,) = watched.ingest_calls(1, ended="transfer")
    watched.run_jobs("retention", "alarms", days=2)
    assert watched.store.load_call(result.call.id).origin.forgotten
    assert watched.hook.kinds == ["alarm"]
