"""The tables of `rig.toml` for `rig watch`: ingestion, alarms, drift, alerts and mail."""

import os
import re
from datetime import time, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from rig.config.quality import CASE_INSENSITIVE, ONE_OR_MORE, Addresses, Fraction, Name, ProjectPath, Section
from rig.errors import BadInput

VARIABLE = re.compile(r"\$\{(\w+)\}")
_YEAR_HOURS = 366 * 24


def substitute_variables(text: str, setting: str) -> str:
    """Called only on use, so that other commands run without the watcher's secrets."""

    def read_variable(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1], "").strip()):
            raise BadInput(f"rig.toml: {setting} needs the environment variable {match[1]}. Set it.")
        return value

    return VARIABLE.sub(read_variable, text)


def _parse_time_of_day(value: object) -> object:
    if isinstance(value, time):
        return value
    if not (match := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(:00)?", str(value).strip())):
        raise ValueError('this is no time of day. Write it as in "03:00" or "22:30"')
    return time(int(match[1]), int(match[2]))


def _validate_not_blank(path: object) -> object:
    if not str(path).strip():
        raise ValueError("this is empty. Name a directory, or remove it")
    return path


def _validate_channel_names(channels: object) -> object:
    if not isinstance(channels, dict) or not all(re.fullmatch(r"[\w -]{1,40}", name) for name in channels):
        raise ValueError('each needs a short name. Write it as in channels = {slack = "${URL}"}')
    return channels


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Secret = Annotated[Text | None, Field(repr=False)]
"""May contain `${NAME}`."""


class WatchSettings(Section):
    folder: Annotated[ProjectPath, BeforeValidator(_validate_not_blank)] | None = None
    """The directory from which new recordings and transcripts are imported."""
    settle_s: Annotated[float, Field(strict=True, ge=0, le=3600)] = 10
    """How long a file must stay unchanged to count as completely written."""
    transcript_wait_s: Annotated[float, Field(strict=True, ge=0, le=86_400)] = 60
    """How long a recording waits for its transcript."""
    suite: ProjectPath | None = None
    """The suite whose expectations are checked on incoming calls."""
    agent: Name | None = None
    """The agent name for incoming calls. It overrides the suite's and the vendor's."""
    caller_channel: Literal[0, 1] = 0
    port: Annotated[int, Field(strict=True, ge=0, le=65_535)] | None = None
    """The port of the webhook and the metrics. If it is not set, no server is started."""
    host: Text = "127.0.0.1"
    token: Annotated[Text, Field(repr=False)] = "${RIG_WATCH_TOKEN}"
    metrics_token: Secret = None
    """Replaces `token` for the metrics endpoint."""
    retell_key: Secret = None
    elevenlabs_secret: Secret = None
    max_payload_mb: Annotated[float, Field(strict=True, gt=0, le=200)] = 10


class AlarmSettings(Section):
    hallucination_rate: Fraction | None = None
    handoff_rate: Fraction | None = None
    latency_p95_ms: Annotated[int, Field(strict=True, ge=1, le=3_600_000)] | None = None
    window_hours: Annotated[float, Field(strict=True, gt=0, le=_YEAR_HOURS)] = 24
    min_sample: Annotated[int, Field(strict=True, ge=1)] = 50
    """With fewer answers, calls or replies in the window, an alarm keeps its state."""

    @property
    def window(self) -> timedelta:
        return timedelta(hours=self.window_hours)


class DriftSettings(Section):
    enabled: Annotated[bool, Field(strict=True)] = False
    suites: Annotated[list[ProjectPath], ONE_OR_MORE] = []
    every_hours: Annotated[int, Field(strict=True, ge=0, le=_YEAR_HOURS)] = 24
    """With 0, only a change in the provider's models starts a run."""
    at: Annotated[time, BeforeValidator(_parse_time_of_day)] = time(3)
    """The time of day from which `every_hours` is counted."""
    max_drop: Fraction = 0.05
    models_url: Secret = None
    models_token: Secret = None

    @model_validator(mode="after")
    def _validate_suites(self) -> Self:
        if self.enabled and not self.suites:
            raise ValueError('`enabled` is true, but `suites` is empty. Write suites = ["suite.yaml"]')
        return self


class AlertSettings(Section):
    to: Addresses = []
    channels: Annotated[dict[str, Text], BeforeValidator(_validate_channel_names), Field(repr=False)] = {}
    """Apprise URLs, by name."""


class MailSettings(Section):
    host: Text | None = None
    port: Annotated[int, Field(strict=True, ge=1, le=65_535)] | None = None
    security: Annotated[Literal["starttls", "ssl", "none"], CASE_INSENSITIVE] | None = None
    """Defaults to `ssl` on port 465, `none` on loopback, and otherwise `starttls`."""
    username: Text | None = None
    password: Secret = None
    sender: Text | None = Field(None, alias="from")
    """Defaults to `username`."""
