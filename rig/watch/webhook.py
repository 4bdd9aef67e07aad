"""The watcher's HTTP server: authenticated call ingestion at /calls, and Prometheus metrics at /metrics."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from queue import SimpleQueue
from threading import Thread

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from rig.config import Settings
from rig.config.watch import WatchSettings, substitute_variables
from rig.errors import BadInput, RigError
from rig.quality.calculation import compute_quality_by_agent
from rig.record import Call
from rig.record.quality import AlarmState, Incident, Quality
from rig.store.store import Store
from rig.store.watch import list_unsent_alerts, load_states
from rig.watch.watcher import Watcher

_MIN_TOKEN_LENGTH = 16
_RETELL_SIGNATURE = re.compile(r"v=([0-9]{1,15}),d=([0-9a-f]{64})")
_ELEVENLABS_TIME = re.compile(r"(?:^|,)t=([0-9]{1,12})(?=,|$)")
_ELEVENLABS_DIGEST = re.compile(r"(?:^|,)v0=([0-9a-f]{64})(?=,|$)")
_RETELL_MAX_AGE_S, _ELEVENLABS_MAX_AGE_S = 5 * 60, 30 * 60
"""The maximum signature ages that the vendors' own libraries accept."""

Headers = Mapping[str, str]
"""A case-insensitive mapping."""


@dataclass(frozen=True, repr=False)
class Credentials:
    token: str
    metrics_token: str
    retell_key: str
    elevenlabs_secret: str

    @staticmethod
    def from_settings(settings: WatchSettings) -> Credentials:
        """Raises BadInput if a token is invalid or an environment variable is unset."""
        names = "token", "metrics_token", "retell_key", "elevenlabs_secret"
        values = {
            name: substitute_variables(getattr(settings, name) or "", f"watch.{name}") for name in names
        }
        values["metrics_token"] = values["metrics_token"] or values["token"]
        if invalid := [
            name for name in names[:2] if not re.fullmatch(rf"[!-~]{{{_MIN_TOKEN_LENGTH},}}", values[name])
        ]:
            raise BadInput(
                f"watch.{invalid[0]} needs {_MIN_TOKEN_LENGTH} ASCII characters or more, and no space."
            )
        return Credentials(**values)

    def can_read_metrics(self, headers: Headers) -> bool:
        return _has_token(headers, self.metrics_token)

    def can_post_calls(self, headers: Headers) -> bool:
        return _has_token(headers, self.token)

    def expects_signature(self, headers: Headers) -> bool:
        """The body of a request without a token is read only if this is true."""
        by_retell = self.retell_key and "X-Retell-Signature" in headers
        return bool(by_retell or (self.elevenlabs_secret and "ElevenLabs-Signature" in headers))

    def is_signed(self, headers: Headers, body: bytes, now_s: float) -> bool:
        if match := _RETELL_SIGNATURE.fullmatch(headers.get("X-Retell-Signature", "")):
            is_fresh = abs(now_s - int(match[1]) / 1000) <= _RETELL_MAX_AGE_S
            return is_fresh and _is_valid_signature(self.retell_key, body + match[1].encode(), [match[2]])
        signature = headers.get("ElevenLabs-Signature", "")
        if match := _ELEVENLABS_TIME.search(signature):
            is_fresh, signed = (
                abs(now_s - int(match[1])) <= _ELEVENLABS_MAX_AGE_S,
                f"{match[1]}.".encode() + body,
            )
            return is_fresh and _is_valid_signature(
                self.elevenlabs_secret, signed, _ELEVENLABS_DIGEST.findall(signature)
            )
        return False


def _has_token(headers: Headers, token: str) -> bool:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    candidates = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("X-Vapi-Secret", "")
    return any(candidate.isascii() and hmac.compare_digest(candidate, token) for candidate in candidates)


def _is_valid_signature(key: str, message: bytes, digests: list[str]) -> bool:
    expected = hmac.new(key.encode(), message, hashlib.sha256).hexdigest()
    return bool(key) and any(hmac.compare_digest(digest, expected) for digest in digests)


IngestCounts = dict[str, int]
"""A payload's call counts by outcome: `new`, `known`, `richer` or `forgotten`."""

_MAX_BATCH_SIZE, _MAX_QUEUE_SIZE = 100, 5000
_BACKLOG_THRESHOLD, _JUDGING_PAUSE_S = 40, 5


class WebhookIngestor:
    """Stores payloads on one thread. Payloads that are queued together share a commit."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._writer = watcher, ThreadPoolExecutor(1, "reception")
        self._queue: SimpleQueue[tuple[bytes, Future[IngestCounts]]] = SimpleQueue()

    def close(self) -> None:
        self._writer.shutdown()

    def submit_payload(self, body: bytes) -> Future[IngestCounts]:
        """The future completes when the payload's calls are committed."""
        if (queue_size := self._queue.qsize()) >= _BACKLOG_THRESHOLD:
            self._watcher.judging_paused_until_s = time.monotonic() + _JUDGING_PAUSE_S
        if queue_size >= _MAX_QUEUE_SIZE:
            raise RigError(f"{queue_size:,} payloads are waiting to be stored.")
        result = Future[IngestCounts]()
        result.set_running_or_notify_cancel()  # so that a client's disconnect cannot cancel it
        self._queue.put((body, result))
        self._writer.submit(self._store_batch)
        return result

    def _store_batch(self) -> None:
        inbox, batch = self._watcher.inbox, list[tuple[list[Call], Future[IngestCounts]]]()
        for _ in range(min(self._queue.qsize(), _MAX_BATCH_SIZE)):
            body, result = self._queue.get()
            try:
                batch.append((inbox.prepare_calls(_parse_payload(body)), result))
            except Exception as error:
                result.set_exception(error)
        stored = iter(inbox.store_calls([call for calls, _ in batch for call in calls]))
        for calls, result in batch:
            futures = list(islice(stored, len(calls)))
            if failure := next(filter(None, (future.exception() for future in futures)), None):
                result.set_exception(failure)
            else:
                result.set_result(
                    {"new": 0, "known": 0} | Counter(future.result().outcome for future in futures)
                )


def _parse_payload(body: bytes) -> object:
    try:
        return orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        raise BadInput("this is not JSON. Send a call as its vendor does, in UTF-8.") from None


GaugeSample = tuple[str, str, dict[str, str], float]
"""(gauge name, help text, labels, value)."""

_RATE_HELP = {
    "no_person_asked": "Calls that ended without anyone asking for a person",
    "handed_off": "Calls that were handed off",
    "resolved": "Calls that were resolved without escalation",
    "supported": "Judged answers that the documents support",
    "hallucinated": "Judged answers that the documents do not support",
    "negative_ratings": "Rated calls that were rated negative",
    "intent_matched": "Requests that matched an intent",
}


def render_metrics(store: Store, settings: Settings, now: datetime) -> bytes:
    """Render the metrics of the alarm window. A metric that was not measured is omitted."""
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()
    for name, help_text, labels, value in _collect_samples(store, settings, now):
        if name not in gauges:
            gauges[name] = Gauge(f"rig_{name}", help_text, list(labels), registry=registry)
        (gauges[name].labels(**labels) if labels else gauges[name]).set(value)
    return generate_latest(registry)


def _collect_samples(store: Store, settings: Settings, now: datetime) -> Iterator[GaugeSample]:
    window = settings.alarms.window
    project, agents = compute_quality_by_agent(store, settings, now - window, now)
    yield "window_seconds", "How far back the figures of calls go.", {}, window.total_seconds()
    yield from _collect_quality_samples(project, "project", {})
    for quality in agents:
        yield from _collect_quality_samples(quality, "agent", {"agent": quality.agent or ""})
    for alarm in load_states(store, AlarmState).values():
        if alarm.is_firing or not alarm.doubt:
            labels = {"agent": alarm.agent, "alarm": alarm.metric}
            yield "alarm_firing", "1 while an alarm is raised.", labels, alarm.is_firing
    yield "outbox_waiting", "Messages that some channel has yet to get.", {}, len(list_unsent_alerts(store))
    yield "watcher_troubles", "Jobs that the watcher cannot do now.", {}, len(load_states(store, Incident))


def _collect_quality_samples(quality: Quality, scope: str, labels: dict[str, str]) -> Iterator[GaugeSample]:
    yield f"{scope}_calls", "Production calls that began in the window.", labels, quality.calls
    for name, help_text in _RATE_HELP.items():
        if rate := getattr(quality, name):
            yield f"{scope}_{name}_ratio", f"{help_text}, as a share.", labels, rate.share
            yield f"{scope}_{name}_sample", "How many that share is of.", labels, rate.of
    if latency := quality.latency:
        for name, value_ms in (("p50", latency.p50_ms), ("p95", latency.p95_ms)):
            yield (
                f"{scope}_latency_{name}_seconds",
                "Of replies that waited for no tool.",
                labels,
                value_ms / 1000,
            )
        yield f"{scope}_latency_sample", "How many replies were timed.", labels, latency.replies
    if sentiment := quality.sentiment:
        for end, value in (("start", sentiment.start), ("end", sentiment.end)):
            yield f"{scope}_sentiment", "The caller's mood, from -1 to 1.", labels | {"at": end}, value
    for topic, rate in quality.topics.items():
        yield (
            f"{scope}_topic_ratio",
            "Calls about a topic, as a share.",
            labels | {"topic": topic},
            rate.share,
        )


_BODY_TIMEOUT_S, _SHUTDOWN_TIMEOUT_S, _MIN_LOG_INTERVAL_S = 60, 5, 60
_AUTH_HINT = (
    "Send `Authorization: Bearer TOKEN`. For Retell or ElevenLabs, set its key under [watch] in rig.toml."
)

log = logging.getLogger(__name__)


@contextmanager
def serve_webhook(watcher: Watcher, host: str, port: int) -> Iterator[int]:
    """Serve on a dedicated thread, and yield the bound port."""
    Credentials.from_settings(watcher.settings.watch)
    with _bind_socket(host, port) as listener, closing(WebhookIngestor(watcher)) as ingestor:
        routes, app, loop = _Routes(watcher, ingestor), web.Application(), asyncio.new_event_loop()
        app.add_routes([web.post("/calls", routes.post_calls), web.get("/metrics", routes.get_metrics)])
        server_logger = logging.Logger(
            "aiohttp", logging.CRITICAL
        )  # aiohttp would log a bad request's headers
        runner = web.AppRunner(
            app, access_log=None, logger=server_logger, shutdown_timeout=_SHUTDOWN_TIMEOUT_S
        )
        (thread := Thread(target=loop.run_forever, name="webhook")).start()
        try:
            asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
            asyncio.run_coroutine_threadsafe(
                web.SockSite(runner, listener, backlog=1024).start(), loop
            ).result()
            yield listener.getsockname()[1]
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "no such address"
        raise BadInput(f"cannot listen on {host}, port {port}: {cause}. Name another in rig.toml.") from error


class _Routes:
    def __init__(self, watcher: Watcher, ingestor: WebhookIngestor) -> None:
        self._watcher, self._ingestor = watcher, ingestor
        self._scrape_lock = asyncio.Lock()
        self._logged_at_s: dict[int, float] = {}

    async def post_calls(self, request: web.Request) -> web.Response:
        settings, headers = self._watcher.settings.watch, request.headers
        try:
            credentials = Credentials.from_settings(settings)
        except BadInput as error:
            return self._respond_unavailable(error)
        if not ((has_token := credentials.can_post_calls(headers)) or credentials.expects_signature(headers)):
            return self._reject_request(401, f"this needs the watcher's token, or a signature. {_AUTH_HINT}")
        try:
            body = await _read_body(request, int(settings.max_payload_mb * 1e6))
            if not (has_token or credentials.is_signed(headers, body, time.time())):
                return self._reject_request(
                    401, "this signature is wrong or too old. Check the key, and the clocks."
                )
            outcomes = await asyncio.wrap_future(self._ingestor.submit_payload(body))
        except web.HTTPRequestEntityTooLarge:
            return self._reject_request(
                413, f"this is over {settings.max_payload_mb:g} MB. See watch.max_payload_mb."
            )
        except TimeoutError, ConnectionError, web.RequestPayloadError:
            return self._reject_request(400, "the body did not arrive whole. Send it again.")
        except BadInput as error:
            return self._reject_request(400, str(error))
        except Exception as error:
            return self._respond_unavailable(error)
        return web.json_response(outcomes)

    async def get_metrics(self, request: web.Request) -> web.Response:
        watcher = self._watcher
        try:
            if not Credentials.from_settings(watcher.settings.watch).can_read_metrics(request.headers):
                return self._reject_request(401, "the metrics need `Authorization: Bearer TOKEN`.")
            async with self._scrape_lock:
                body = await asyncio.to_thread(
                    render_metrics, watcher.store, watcher.settings, watcher.clock()
                )
        except Exception as error:
            return self._respond_unavailable(error)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _respond_unavailable(self, error: Exception) -> web.Response:
        """The cause is logged, and never sent to the client."""
        cause = str(error) if isinstance(error, BadInput | RigError) else f"a fault: {type(error).__name__}"
        return self._reject_request(503, "the watcher cannot do this now. Try again.", cause)

    def _reject_request(self, status: int, detail: str, cause: str | None = None) -> web.Response:
        if time.monotonic() >= self._logged_at_s.get(status, -_MIN_LOG_INTERVAL_S) + _MIN_LOG_INTERVAL_S:
            self._logged_at_s[status] = time.monotonic()
            log.warning("Refused a request with %d: %s", status, cause or detail)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "10"}}.get(status)
        return web.json_response({"detail": detail}, status=status, headers=headers)


async def _read_body(request: web.Request, max_bytes: int) -> bytes:
    if (request.content_length or 0) > max_bytes:
        raise web.HTTPRequestEntityTooLarge(max_bytes, request.content_length or 0)
    async with asyncio.timeout(_BODY_TIMEOUT_S):
        return await request.clone(client_max_size=max_bytes).read()
