"""A watched project on a fake clock, with a loopback SMTP server and webhook that receive its alerts."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from itertools import count

from aiosmtpd.smtp import SMTP

from rig.judge.scoring import compute_scenario_results
from rig.record import Run, get_worst_verdict
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import load_suite
from rig.watch.watcher import Watcher
from tests.support.history import build_judged_call
from tests.support.servers import serve_http

START = datetime(2026, 10, 1, 12, tzinfo=UTC)
SCENARIOS = ("combo", "salad", "shake", "fries")
_WEBHOOK_PATH = "/hooks/s3cret-of-the-hook?key=s3cret&format=short"
_numbers = count()


class Mailbox:
    def __init__(self):
        self.mails, self.rejected_addresses, self.port = [], set(), None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.rejected_addresses:
            return "450 Try later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    def get_subjects(self, address):
        return [mail["Subject"] for mail in self.mails if mail["To"] == address]


@contextmanager
def serve_smtp(**options):
    mailbox, loop = Mailbox(), asyncio.new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))
    mailbox.port = listener.getsockname()[1]
    serving = loop.create_server(lambda: SMTP(mailbox, hostname="mail", loop=loop, **options), sock=listener)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    server = asyncio.run_coroutine_threadsafe(serving, loop).result()
    try:
        yield mailbox
    finally:
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class WebhookReceiver:
    def __init__(self):
        self.received, self.status, self.response_body, self.url = [], 200, "{}", None

    def respond(self, request):
        if self.status == 200 and request.path.startswith(_WEBHOOK_PATH):
            self.received.append(json.loads(request.body))
        return self.status, self.response_body

    @property
    def kinds(self):
        return [alert["kind"] for alert in self.received]


@contextmanager
def serve_alert_webhook():
    with serve_http((hook := WebhookReceiver()).respond) as port:
        hook.url = f"http://127.0.0.1:{port}{_WEBHOOK_PATH}"
        yield hook


def build_call_payload(at, agent="burgers", ended="caller", answer="It costs nine dollars.", latency_ms=700):
    """Build a call in the rig's native import format."""
    turns = [
        {"speaker": "caller", "text": "How much is a combo?", "start_ms": 0, "end_ms": 1000},
        {"speaker": "agent", "text": answer, "start_ms": 1000 + latency_ms, "end_ms": 2000 + latency_ms},
    ]
    metadata = {"id": f"call-{next(_numbers)}", "agent": agent, "started_at": at.isoformat(), "ended": ended}
    return metadata | {"turns": turns}


class WatchedProject:
    """Stores drift runs as the runner does, with the outcome of each scenario taken from `outcomes`."""

    def __init__(self, directory, store, mailbox, hook):
        self.directory, self.store, self.mailbox, self.hook = directory, store, mailbox, hook
        self.now, self.outcomes, self.notes, self.watcher = START, {}, [], None
        self.write_suite()

    def write_settings(self, settings):
        channels = '[alerts]\nto = "oncall@example.com"\n[alerts.channels]\npager = "${PAGER_URL}"\n'
        mail = f'[mail]\nhost = "127.0.0.1"\nport = {self.mailbox.port}\nfrom = "rig@example.com"\n'
        (self.directory / "rig.toml").write_text(f"{settings}\n{channels}{mail}")
        self.watcher = self.watcher or self.create_watcher()

    def create_watcher(self, store=None):
        return Watcher(self.directory / "rig.toml", store or self.store, lambda: self.now, self.run_suite)

    def run_jobs(self, *jobs, **elapsed):
        self.now += timedelta(**elapsed)
        for job in (*jobs, "outbox"):
            self.watcher.run_job(job)

    def ingest_calls(self, call_count, **fields):
        return self.watcher.inbox.ingest_payload(
            [build_call_payload(self.now - timedelta(minutes=1), **fields) for _ in range(call_count)]
        )

    def write_suite(self, model="small", edited=()):
        lines = [f'agent: {{name: burgers, transport: chat, url: "http://127.0.0.1:1/v1", model: {model}}}']
        lines += ["scenarios:"] + [
            f"  - {{id: {name}, turns: [say: A {name}{' now' * (name in edited)}.], expect: [says: drink]}}"
            for name in SCENARIOS
        ]
        (self.directory / "suite.yaml").write_text("\n".join(lines))

    def run_suite(self, path, note, progress=None, reason="drift", only=SCENARIOS):
        self.notes.append(note)
        source = load_suite(path)
        scenarios = {
            item.id: source.suite.resolve_scenario(item) for item in source.suite.scenarios if item.id in only
        }
        fields = {
            "suite": "suite",
            "agent": "burgers",
            "transport": "chat",
            "reason": reason,
            "notes": [note],
        }
        started_at = self.now + timedelta(microseconds=len(self.notes))
        run = Run(id=f"{self.now:%Y%m%d-%H%M%S}-{next(_numbers):06}", seed=0, started_at=started_at, **fields)
        self.store.add_run(run, source.stored_text)
        run.calls = [
            build_judged_call(
                item,
                self.outcomes.get(name, "pass"),
                compute_scenario_hash(item, source),
                id=f"{run.id}-{name}",
            )
            for name, item in scenarios.items()
        ]
        self.store.add_calls(run.id, enumerate(run.calls))
        run.status, run.ended_at, run.scenarios = (
            "finished",
            started_at,
            compute_scenario_results(run.calls, scenarios),
        )
        run.verdict = get_worst_verdict(item.verdict for item in run.scenarios)
        self.store.update_run(run)
        return ""
