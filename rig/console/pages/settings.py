"""The settings page: alarms, drift, reports, alerts, and the watcher's status."""

import hashlib
import os
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import HTTPException
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from rig.config import Settings
from rig.console.project import Project, update_settings
from rig.console.web import Page, ProjectDependency, Visit
from rig.errors import BadInput
from rig.watch.alarms import ALARM_METRICS, WatcherStatus, get_watcher_status
from rig.watch.delivery import list_alert_channels, send_test_alert

Percent = Annotated[float, Field(ge=0, le=100)]

page = Page("Settings", "/settings", "settings")


class SectionForm(BaseModel, extra="forbid"):
    """A section of `rig.toml`. A field `X_percent` stands for the setting `X`, which is a fraction."""

    version: str | None = None
    """The hash of the section when it was read. If it has changed, the route returns 409."""


class AlarmsForm(SectionForm):
    hallucination_rate_percent: Percent | None = None
    handoff_rate_percent: Percent | None = None
    latency_p95_ms: int | None = None
    window_hours: int | float
    min_sample: int


class DriftForm(SectionForm):
    enabled: bool
    suites: list[str] = []
    every_hours: int
    at: str
    max_drop_percent: Percent


class ReportForm(SectionForm):
    target_percent: Percent | None = None
    schedule: list[Literal["monthly", "quarterly"]] = []
    to: str = ""


class AlertsForm(SectionForm):
    to: str = ""


class SettingsForms(BaseModel):
    alarms: AlarmsForm
    drift: DriftForm
    report: ReportForm
    alerts: AlertsForm


@page.api.get("/watch")
def get_watcher_state(project: ProjectDependency) -> WatcherStatus:
    """The alarms' state, the last drift runs, and recent alerts with their deliveries."""
    return get_watcher_status(project.store, datetime.now(UTC))


@page.api.get("/settings")
def get_settings(project: ProjectDependency) -> SettingsForms:
    """The settings that the console can change. Channels and secrets are set only in `rig.toml`."""
    settings = project.read_settings()
    values: dict[str, dict[str, Any]] = {}
    for section, field in SettingsForms.model_fields.items():
        assert field.annotation
        section_settings = getattr(settings, section)
        names = [name for name in field.annotation.model_fields if name != "version"]
        form_values = {name: _to_form_value(section_settings, name) for name in names}
        values[section] = form_values | {
            "version": hashlib.sha256(repr(form_values).encode()).hexdigest()[:16]
        }
    suites = [os.path.relpath(path, project.root) for path in settings.drift.suites]
    values["drift"] |= {"suites": suites, "at": f"{settings.drift.at:%H:%M}"}
    return SettingsForms.model_validate(values)


@page.api.put("/settings/alarms")
def set_alarms(project: ProjectDependency, form: AlarmsForm) -> SettingsForms:
    """An omitted threshold is removed. A running watcher applies the change within seconds."""
    return _save_section(project, "alarms", form)


@page.api.put("/settings/drift")
def set_drift(project: ProjectDependency, form: DriftForm) -> SettingsForms:
    """`suites` are paths in the project."""
    for name in set(form.suites) - set(get_settings(project).drift.suites):
        project.suite(name)
    return _save_section(project, "drift", form)


@page.api.put("/settings/report")
def set_report(project: ProjectDependency, form: ReportForm) -> SettingsForms:
    """`to` is a comma-separated list of email addresses."""
    return _save_section(project, "report", form)


@page.api.put("/settings/alerts")
def set_alerts(project: ProjectDependency, form: AlertsForm) -> SettingsForms:
    """`to` is a comma-separated list of the email addresses that receive alerts."""
    return _save_section(project, "alerts", form)


@page.api.post("/settings/alerts/test")
def test_alert_channels(project: ProjectDependency) -> list[str]:
    """Send a test alert to each channel, and return the channels' names."""
    if error_message := send_test_alert(settings := project.read_settings()):
        raise BadInput(error_message)
    return list_alert_channels(settings)


@page.html.get("/settings")
def render_settings(visit: Visit) -> HTMLResponse:
    project = visit.project
    forms, settings = get_settings(project), project.read_settings()
    return visit.render(
        "settings.html",
        forms=forms,
        watcher=get_watcher_state(project),
        metrics=ALARM_METRICS,
        suites=sorted({*project.list_suite_paths(), *forms.drift.suites}),
        channels=list(settings.alerts.channels),
        timezone=settings.project.timezone,
        has_model=settings.quality.has_model,
    )


def _to_form_value(section: BaseModel, name: str) -> Any:
    value = getattr(section, name.removesuffix("_percent"))
    if name.endswith("_percent") and value is not None:
        return round(value * 100, 8)
    return ", ".join(value) if name == "to" else value


def _save_section(project: Project, section: str, form: SectionForm) -> SettingsForms:
    """Write only the changed values, so that the rest of the section keeps its formatting."""
    before, changes = dict(getattr(get_settings(project), section)), {}
    if form.version not in (None, before["version"]):
        raise HTTPException(
            409,
            f"[{section}] has changed in rig.toml meanwhile, so nothing was written. Load the page again.",
        )
    for name, value in form:
        if name != "version" and value != before[name]:
            changes[name.removesuffix("_percent")] = _to_toml_value(name, value)
    if changes.get("to"):
        _require_mail_server(project.read_settings())
    if changes:
        update_settings(project, section, changes)
    return get_settings(project)


def _to_toml_value(name: str, value: Any) -> Any:
    if name.endswith("_percent") and value is not None:
        return round(value / 100, 10)
    return re.findall(r"[^\s,;]+", value) if name == "to" else value


def _require_mail_server(settings: Settings) -> None:
    if not settings.mail.host:
        raise BadInput("There is no mail server yet. Add `host` and `from` under [mail] in rig.toml.")
