"""Queuing alerts in the outbox and delivering them through Apprise, and alerts for failing jobs."""

import logging
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, quote

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyLogEntry
from apprise.attachment.memory import AttachMemory
from apprise.plugins.custom_json import NotifyJSON
from apprise.plugins.email import NotifyEmail
from sqlalchemy import Connection

from rig.config import Settings
from rig.config.watch import VARIABLE, MailSettings, substitute_variables
from rig.errors import BadInput, RigError
from rig.record.quality import Alert, AlertKind, Delivery, Incident
from rig.report.formatting import sanitize_text
from rig.store.quality import load_report, load_spreadsheet
from rig.store.store import Store
from rig.store.watch import (
    add_alert,
    edit_states,
    list_unsent_alerts,
    load_states,
    try_job_lock,
    update_delivery,
)
from rig.suite.secrets import Secrets

_NOTIFY_TYPES: dict[AlertKind, str] = {
    "alarm": "failure",
    "drift": "failure",
    "trouble": "warning",
    "recovery": "success",
    "mended": "success",
}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_XLSX_MIME_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_TIMEOUT_S = 20
"""With Apprise's default of 4 s, a slow channel would be retried and receive duplicates."""

# Apprise's log messages may contain a URL with a token. The relevant entries are read from its result.
_apprise_log = logging.getLogger("apprise")
_apprise_log.propagate = False
_apprise_log.setLevel(logging.DEBUG)


def open_channel(settings: Settings, channel: str) -> NotifyBase:
    """`channel` is a name under `[alerts.channels]` or an email address. Opens no connection."""
    service = (
        _open_mail_channel(settings.mail, channel)
        if "@" in channel
        else _open_named_channel(settings, channel)
    )
    service.socket_connect_timeout = service.socket_read_timeout = _TIMEOUT_S
    return service


def send_alert(service: NotifyBase, alert: Alert, spreadsheet: tuple[str, bytes] | None) -> None:
    """`spreadsheet` is (file name, content). Raises RigError, whose message may contain a secret."""
    if isinstance(service, NotifyJSON):
        service.payload_extras |= {"id": alert.number, "kind": alert.kind, "at": alert.at.isoformat()}
    attachment = None
    if spreadsheet:
        attachment = AttachMemory(content=spreadsheet[1], name=spreadsheet[0], mimetype=_XLSX_MIME_TYPE)
    with Apprise(service, asset=service.asset).notify(
        title=" ".join(sanitize_text(alert.title).plain.split()),
        body=sanitize_text(alert.body).plain,
        body_format=NotifyFormat.TEXT,
        notify_type=_NOTIFY_TYPES.get(alert.kind, "info"),
        attach=attachment,
        log_level=logging.DEBUG,
    ) as result:
        if not result:
            raise RigError(
                _extract_error_message(list(result.logs()), is_mail=isinstance(service, NotifyEmail))
            )


def _extract_error_message(entries: list[NotifyLogEntry], *, is_mail: bool) -> str:
    """An SMTP response is only in the debug log. For other channels, that log may contain the URL."""
    messages = [entry.message.rstrip(".") for entry in entries if entry.level in ("WARNING", "ERROR")][:1]
    details = (entry.message.partition("Socket Exception: ")[2] for entry in entries if is_mail)
    return ": ".join([*messages, *filter(None, details)]) or "It was not accepted."


def _open_named_channel(settings: Settings, name: str) -> NotifyBase:
    setting = f"alerts.channels.{name}"
    url = substitute_variables(settings.alerts.channels[name], setting)
    service = _create_service(url)
    if not service and url.startswith(("http://", "https://")):  # a generic webhook
        address, _, query = url.partition("?")  # Apprise would parse the query as its own options
        if isinstance(service := _create_service(address.replace("http", "json", 1)), NotifyJSON):
            service.params = dict(parse_qsl(query, keep_blank_values=True))
    if not service:
        fix = "Give a webhook's https:// address, or one of Apprise's, such as slack://…"
        raise BadInput(f"rig.toml: {setting} is not the URL of a channel. {fix}")
    return service


def _open_mail_channel(mail: MailSettings, address: str) -> NotifyBase:
    raw_settings = mail.model_dump(by_alias=True, include={"host", "username", "password", "sender"})
    host, username, password, sender = (
        raw_settings[name] and substitute_variables(raw_settings[name], f"mail.{name}")
        for name in ("host", "username", "password", "from")
    )
    if not host:
        raise BadInput(f"rig.toml: there is no server to mail {address} through. Add `host` under [mail].")
    if "@" not in (sender := sender or username or ""):
        raise BadInput('rig.toml: mail needs a sender. Add one under [mail], as in from = "rig@example.com".')
    security = mail.security or (
        "ssl" if mail.port == 465 else "none" if host in _LOOPBACK_HOSTS else "starttls"
    )
    login = {"user": username and quote(username), "password": password and quote(password)}  # as in a URL
    server = {"host": host, "smtp_host": host, "port": mail.port, **login}
    mode = {"secure": security != "none", "secure_mode": "insecure" if security == "none" else security}
    envelope = {"from_addr": sender, "targets": [address], "format": "text"}
    if not (service := _create_service({"schema": "mailto", **server, **mode, **envelope})):
        raise BadInput("rig.toml: the settings under [mail] cannot be used. Check `host` and `from`.")
    return service


def _create_service(specification: str | dict[str, Any]) -> NotifyBase | None:
    # Redirects and logos would contact hosts that the user did not configure.
    options: dict[str, Any] = {
        "http_redirects": False,
        "image_url_mask": "",
        "image_url_logo": "",
        "app_url": "",
    }
    asset = AppriseAsset(app_id="voicerig", app_desc="voicerig", async_mode=False, **options)
    return Apprise.instantiate(specification, asset=asset)


_URL_TOKEN = re.compile(r"(?=[\w-]*\d)[\w-]{9,}|[\w-]{20,}")
"""Matches tokens in a URL's path, as Slack uses. A library may log one without the rest of the URL."""


def collect_secrets(settings: Settings) -> Secrets:
    watch, drift = settings.watch, settings.drift
    keys = [watch.token, watch.metrics_token, watch.retell_key, watch.elevenlabs_secret]
    keys += [drift.models_token, settings.mail.password]
    urls = [*settings.alerts.channels.values(), drift.models_url or ""]
    mail = settings.mail.host, settings.mail.username, settings.mail.sender
    names = VARIABLE.findall(" ".join(filter(None, [*keys, *urls, *mail])))
    secrets = Secrets.from_variables({name: os.environ.get(name, "").strip() for name in names})
    for url in map(_expand_variables, urls):
        tokens = _URL_TOKEN.findall(url.partition("://")[2].partition("/")[2])
        secrets = secrets.add_values(url, *tokens).add_request(url, {})
    return secrets.add_values(*map(_expand_variables, filter(None, keys)))


def _expand_variables(text: str) -> str:
    return VARIABLE.sub(lambda match: os.environ.get(match[1], "").strip(), text)


_INITIAL_BACKOFF_S, _MAX_BACKOFF_S = 15, 900
_REMOVED_CHANNEL_RETENTION = timedelta(days=1)
"""The channel may be missing only while rig.toml is being edited."""

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # outside a watcher, `describe_pending_deliveries` reports errors


def list_alert_channels(settings: Settings) -> list[str]:
    return [*settings.alerts.channels, *settings.alerts.to]


def enqueue_alert(
    connection: Connection,
    settings: Settings,
    now: datetime,
    kind: AlertKind,
    topic: str,
    title: str,
    body: str,
) -> None:
    title, body = map(collect_secrets(settings).mask, (title, body))
    log.warning("%s. %s", title, body)
    add_alert(connection, list_alert_channels(settings), now, kind, topic, title, body)


def deliver_alerts(
    store: Store, settings: Settings, now: datetime, progress: Callable[[str], None] = lambda text: None
) -> None:
    """Attempt each due delivery once. Does nothing if another process has the outbox lock."""
    if not list_unsent_alerts(store):
        return
    with try_job_lock(store, "outbox") as is_acquired:
        failed_channels: set[str] = set()
        blocked_topics: set[tuple[str, str]] = set()
        for alert in list_unsent_alerts(store) if is_acquired else ():
            for delivery in alert.deliveries:
                if (
                    delivery.state != "waiting"
                    or delivery.channel in failed_channels
                    or (delivery.channel, alert.topic) in blocked_topics
                ):
                    continue
                if delivery.next_at <= now:
                    progress(f"Sending to {delivery.channel}")
                    _attempt_delivery(store, settings, now, alert, delivery)
                    update_delivery(store, alert, delivery)
                    failed_channels |= {delivery.channel} if delivery.state == "waiting" else set()
                if delivery.state == "waiting":
                    blocked_topics.add((delivery.channel, alert.topic))


def send_test_alert(settings: Settings) -> str | None:
    """Send a test alert to each channel, bypassing the outbox. Return the errors, or None."""
    if not (channels := list_alert_channels(settings)):
        raise BadInput("there is no channel to send to. Add one under [alerts] in rig.toml.")
    title, body = "A test from voicerig", "The watcher's alerts will arrive here."
    alert = Alert(number=0, at=datetime.now(UTC), kind="test", topic="test", title=title, body=body)
    errors = []
    for channel in channels:
        try:
            send_alert(open_channel(settings, channel), alert, None)
        except (BadInput, RigError) as error:
            errors.append(f"{channel}: {error}")
    return collect_secrets(settings).mask("\n".join(errors)) or None


def describe_pending_deliveries(store: Store, topic: str) -> str | None:
    """Explain why alerts with `topic` are undelivered. Return None if all were delivered."""
    causes = [
        f"{delivery.channel}: {delivery.problem or 'It waits behind other messages.'}"
        for alert in list_unsent_alerts(store)
        for delivery in alert.deliveries
        if alert.topic == topic and delivery.state == "waiting"
    ]
    if not causes:
        return None
    return "\n".join(
        ["It has not been sent to all. It stays in the outbox, and `rig watch` tries again.", *causes]
    )


def _attempt_delivery(
    store: Store, settings: Settings, now: datetime, alert: Alert, delivery: Delivery
) -> None:
    channel, spreadsheet = delivery.channel, None
    try:
        if channel not in (settings.report.to if alert.report_id else list_alert_channels(settings)):
            delivery.state = "dropped" if now - alert.at > _REMOVED_CHANNEL_RETENTION else "waiting"
            raise BadInput("It is no longer in rig.toml.")
        if alert.report_id and (report := load_report(store, alert.report_id)):
            spreadsheet = report.file_name, load_spreadsheet(store, report.id)
        send_alert(open_channel(settings, channel), alert, spreadsheet)
    except (BadInput, RigError) as error:
        backoff_s = min(_MAX_BACKOFF_S, _INITIAL_BACKOFF_S * 2 ** min(delivery.attempts, 10))
        delivery.next_at = now + timedelta(seconds=backoff_s)
        delivery.problem = f"{collect_secrets(settings).mask(str(error)).rstrip('.')}."
        retry_note = f"Trying again in {backoff_s} s." if delivery.state == "waiting" else "It is dropped."
        log.warning("Could not send to %s: %s %s", channel, delivery.problem, retry_note)
    else:
        delivery.state, delivery.problem = "sent", None
        log.info("Sent to %s: %s", channel, alert.title)
    delivery.attempts += 1


INCIDENT_GRACE_PERIOD = timedelta(minutes=15)
"""A job must keep failing for this long before an alert is sent."""
_MAX_ERROR_LENGTH = 1500


def update_incident(
    store: Store,
    settings: Settings,
    now: datetime,
    task: str,
    error_message: str | None,
    grace_period: timedelta = INCIDENT_GRACE_PERIOD,
) -> None:
    """Open, update or resolve an incident. `task` completes "The watcher cannot"; no error resolves it."""
    if not error_message and task not in load_states(store, Incident):
        return
    with edit_states(store, Incident) as (incidents, connection):
        if not error_message:
            _resolve_incident(connection, settings, now, task, incidents.pop(task, None))
            return
        error_message = collect_secrets(settings).mask(error_message)[:_MAX_ERROR_LENGTH]
        incident = incidents.setdefault(task, Incident(since=now, problem=""))
        has_changed, incident.problem = error_message != incident.problem, error_message
        if not incident.is_told and now - incident.since >= grace_period:
            incident.is_told = True
            enqueue_alert(
                connection, settings, now, "trouble", task, f"The watcher cannot {task}", error_message
            )
        elif has_changed:
            log.warning("Cannot %s: %s", task, error_message)


def delete_incidents(store: Store, is_obsolete: Callable[[str], bool]) -> None:
    """Delete, without an alert, the incidents of tasks that are no longer configured."""
    if any(map(is_obsolete, load_states(store, Incident))):
        with edit_states(store, Incident) as (incidents, _):
            for task in list(filter(is_obsolete, incidents)):
                del incidents[task]


def _resolve_incident(
    connection: Connection, settings: Settings, now: datetime, task: str, incident: Incident | None
) -> None:
    if incident and incident.is_told:
        body = f"It could not from {incident.since.astimezone(settings.project.zone):%Y-%m-%d %H:%M %Z}."
        enqueue_alert(connection, settings, now, "mended", task, f"The watcher can {task} again", body)
