"""Threshold alarms on each agent's quality metrics, and the watcher's status."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from rig.config import Settings
from rig.config.watch import AlarmSettings
from rig.quality.calculation import compute_quality_by_agent
from rig.record.quality import AlarmState, Alert, DriftState, Heartbeat, Incident, Quality, Rate
from rig.report.formatting import format_count
from rig.store.store import Store
from rig.store.watch import edit_states, list_recent_alerts, load_states
from rig.watch.delivery import enqueue_alert

_RECOVERY_RATIO = 0.75
"""Hysteresis: above this fraction of its threshold, a metric must stay below it for a full window."""


@dataclass(frozen=True)
class AlarmMetric:
    label: str
    field_name: str
    """The field of `Quality`."""
    unit: str
    """The unit of the sample size."""
    format_value: Callable[[float], str]


def _format_percent(ratio: float) -> str:
    return f"{round(ratio * 100, 2):g}%"


ALARM_METRICS = {
    "hallucination_rate": AlarmMetric(
        "hallucination rate", "hallucinated", "judged answers", _format_percent
    ),
    "handoff_rate": AlarmMetric("hand-off rate", "handed_off", "calls", _format_percent),
    "latency_p95_ms": AlarmMetric("p95 latency", "latency", "replies", "{:,.0f} ms".format),
}
"""Keyed by the setting that has the threshold."""


def check_alarms(store: Store, settings: Settings, now: datetime) -> None:
    alarms = settings.alarms
    thresholds = {
        name: threshold for name in ALARM_METRICS if (threshold := getattr(alarms, name)) is not None
    }
    agents = compute_quality_by_agent(store, settings, now - alarms.window, now)[1] if thresholds else []
    qualities = {quality.agent: quality for quality in agents if quality.agent is not None and quality.calls}
    with edit_states(store, AlarmState) as (states, connection):
        for metric, threshold in thresholds.items():
            for agent in qualities:
                states.setdefault(
                    f"{metric} {agent}", AlarmState(metric=metric, agent=agent, ceiling=threshold)
                )
        for topic, state in list(states.items()):
            if state.metric not in thresholds or not (state.agent in qualities or state.is_firing):
                del states[topic]
                continue
            state.ceiling = thresholds[state.metric]
            _record_measurement(state, qualities.get(state.agent), alarms)
            if kind := update_alarm_state(state, alarms, now):
                enqueue_alert(connection, settings, now, kind, topic, *_format_alert(state, alarms))


def update_alarm_state(
    state: AlarmState, alarms: AlarmSettings, now: datetime
) -> Literal["alarm", "recovery"] | None:
    """Update `state` from its newest value. A sample below `min_sample` causes no transition."""
    if state.doubt or state.value is None:
        return None
    is_over = state.value > state.ceiling
    if is_over == state.is_firing:
        state.calm_since = None
        return None
    if state.is_firing and state.value > state.ceiling * _RECOVERY_RATIO:
        state.calm_since = state.calm_since or now
        if now - state.calm_since < alarms.window:
            return None
    state.is_firing, state.since, state.calm_since = is_over, now, None
    return "alarm" if is_over else "recovery"


def _record_measurement(state: AlarmState, quality: Quality | None, alarms: AlarmSettings) -> None:
    metric = ALARM_METRICS[state.metric]
    if not quality or not (measurement := getattr(quality, metric.field_name)):
        state.value, state.sample = None, 0
        state.doubt = quality.not_measured[metric.field_name] if quality else "There were no calls."
        return
    is_rate = isinstance(measurement, Rate)
    state.value, state.sample = (
        (measurement.share, measurement.of) if is_rate else (measurement.p95_ms, measurement.replies)
    )
    state.doubt = (
        None if state.sample >= alarms.min_sample else f"It needs {alarms.min_sample:,} {metric.unit}."
    )


def _format_alert(state: AlarmState, alarms: AlarmSettings) -> tuple[str, str]:
    assert state.value is not None
    metric, hours = ALARM_METRICS[state.metric], alarms.window_hours
    value, threshold = metric.format_value(state.value), metric.format_value(state.ceiling)
    window = format_count(int(hours), "hour") if hours % 1 == 0 else f"{hours:g} hours"
    return (
        f"{'Alarm' if state.is_firing else 'Recovered'}: the {metric.label} of {state.agent} is {value}",
        f"That is {'over' if state.is_firing else 'back within'} its ceiling of {threshold}, "
        f"among {state.sample:,} {metric.unit} in the last {window}.",
    )


_HEARTBEAT_TIMEOUT = timedelta(seconds=100)


class WatcherStatus(BaseModel):
    is_running: bool
    seen_at: datetime | None
    alarms: list[AlarmState]
    drift: dict[str, DriftState]
    troubles: dict[str, Incident]
    alerts: list[Alert]


def get_watcher_status(store: Store, now: datetime) -> WatcherStatus:
    heartbeat_at = max((heartbeat.at for heartbeat in load_states(store, Heartbeat).values()), default=None)
    return WatcherStatus(
        is_running=bool(heartbeat_at and now - heartbeat_at < _HEARTBEAT_TIMEOUT),
        seen_at=heartbeat_at,
        alarms=sorted(
            load_states(store, AlarmState).values(), key=lambda alarm: (not alarm.is_firing, alarm.agent)
        ),
        drift=load_states(store, DriftState),
        troubles=load_states(store, Incident),
        alerts=list_recent_alerts(store),
    )
