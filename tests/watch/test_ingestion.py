import hashlib
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rig.store.production import CallFilter, count_production_calls, list_production_calls
from rig.watch.directory import WatchedDirectory
from rig.watch.webhook import serve_webhook
from tests.support import exports
from tests.support.watching import START, build_call_payload

TOKEN = "the-token-of-the-watcher"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def client(watched, monkeypatch):
    monkeypatch.setenv("RIG_WATCH_TOKEN", TOKEN)
    watched.write_settings(
        '[watch]\nretell_key = "key_retell"\nelevenlabs_secret = "wsec_eleven"\nmax_payload_mb = 0.1'
    )
    with (
        serve_webhook(watched.watcher, "127.0.0.1", 0) as port,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=90
        ) as client,
    ):
        yield client


def count_stored_calls(watched, **filters):
    return count_production_calls(watched.store, CallFilter(**filters))


def sign_retell_payload(body, key="key_retell", age_s=0):
    timestamp = int((time.time() - age_s) * 1000)
    digest = hmac.new(key.encode(), f"{body}{timestamp}".encode(), hashlib.sha256).hexdigest()
    return {"X-Retell-Signature": f"v={timestamp},d={digest}"}


def sign_elevenlabs_payload(body, key="wsec_eleven", age_s=0):
    timestamp = int(time.time() - age_s)
    digest = hmac.new(key.encode(), f"{timestamp}.{body}".encode(), hashlib.sha256).hexdigest()
    return {"ElevenLabs-Signature": f"t={timestamp},v0={digest}"}


def test_webhook_accepts_only_valid_vendor_credentials(watched, client):
    for payload, sign in (
        (exports.build_retell_export(), sign_retell_payload),
        (exports.build_elevenlabs_export(), sign_elevenlabs_payload),
    ):
        body = json.dumps(payload)
        for invalid_headers in (
            sign(body, key="other"),
            sign(body, age_s=3600),
            sign(f"{body} "),
            {},
            {"X-Vapi-Secret": ""},
        ):
            assert client.post("/calls", content=body, headers=invalid_headers).status_code == 401
        assert client.post("/calls", content=body, headers=sign(body)).json() == {"new": 1, "known": 0}
    assert (
        client.post("/calls", json=exports.build_vapi_export(), headers={"X-Vapi-Secret": TOKEN}).json()[
            "new"
        ]
        == 1
    )
    assert count_stored_calls(watched) == 3


def test_a_call_is_stored_redacted_and_once_and_is_judged_after_a_restart(watched, client):
    payload = exports.build_vapi_export(question="My card number is 4242 4242 4242 4242.")
    with ThreadPoolExecutor() as threads:
        responses = list(
            threads.map(lambda _: client.post("/calls", json=payload, headers=BEARER).json(), range(6))
        )
    assert sum(response["new"] for response in responses) == count_stored_calls(watched, is_pending=True) == 1
    watched.create_watcher().run_job("judging")
    (row,) = list_production_calls(watched.store, CallFilter(is_pending=False))
    assert watched.store.load_call(row.call_id).turns[0].text == "My card number is [card number]."


def test_webhook_rejects_or_ignores_non_call_requests(watched, client):
    def post_payload(**body):
        return client.post("/calls", headers=BEARER, **body).status_code

    assert post_payload(json={"message": {"type": "status-update", "call": {"id": "v1"}}}) == 200
    assert post_payload(content="{") == post_payload(json={"weather": "fine"}) == 400
    assert post_payload(content=" " * 100_001) == post_payload(content=iter([b" " * 60_000] * 2)) == 413
    assert {client.get(path, headers=BEARER).status_code for path in ("/", "/settings", "/api/runs")} == {404}
    assert not count_stored_calls(watched)


def test_metrics_require_token_and_omit_unmeasured_values(watched, client):
    agent = 'the "best" bot'
    watched.ingest_calls(3, agent=agent)
    watched.ingest_calls(1, agent=agent, ended="transfer")
    assert client.get("/metrics").status_code == 401
    families = text_string_to_metric_families(client.get("/metrics", headers=BEARER).text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["rig_agent_handed_off_ratio"][1:3] == ({"agent": agent}, 0.25)
    assert samples["rig_project_latency_p95_seconds"].value == 0.7
    assert not [name for name in samples if "hallucinated" in name or "negative" in name]


def test_partial_file_is_deferred_and_invalid_file_is_logged_once(watched, caplog):
    (calls := watched.directory / "calls").mkdir()
    watched.write_settings('[watch]\nfolder = "calls"')
    text = json.dumps(build_call_payload(START))
    (calls / "bad.json").write_text("{")
    with (calls / "good.json").open("w") as file:
        file.write(text[:50])
        file.flush()
        watched.run_jobs("folder")
        watched.run_jobs("folder", minutes=5)
        file.write(text[50:])
    watched.run_jobs("folder", seconds=1)
    assert not count_stored_calls(watched)
    watched.run_jobs("folder", seconds=10)
    watched.watcher = watched.create_watcher()
    watched.run_jobs("folder")
    watched.run_jobs("folder", minutes=5)
    assert count_stored_calls(watched) == 1
    assert caplog.text.count("bad.json") == 1 and "good.json" not in caplog.text


def test_recording_and_transcript_are_paired_in_either_order(watched):
    (calls := watched.directory / "calls").mkdir()
    watched.write_settings('[watch]\nfolder = "calls"')
    directory, settings = WatchedDirectory(watched.store), watched.watcher.settings.watch

    def scan_after(seconds, *new):
        for name in new:
            (calls / name).write_text(json.dumps(exports.build_vapi_export(id=f"id-{name[0]}")))
        directory.find_ready_files(settings, watched.now)
        watched.now += timedelta(seconds=seconds)
        directory.mark_imported(ready := directory.find_ready_files(settings, watched.now))
        return sorted(path.name for path in ready)

    assert scan_after(20, "a.wav") == []
    assert scan_after(20, "a.json") == ["a.json", "a.wav"]
    assert scan_after(20, "b.json") == ["b.json"]
    assert scan_after(20, "id-b.wav") == ["b.json", "id-b.wav"]
    assert scan_after(70, "c-caller.wav", "c-agent.wav") == ["c-agent.wav", "c-caller.wav"]
    assert scan_after(20, "c.json") == ["c-agent.wav", "c-caller.wav", "c.json"]
    assert scan_after(70) == []


def test_future_dated_call_uses_arrival_time(watched):
    watched.write_settings("")
    watched.watcher.inbox.ingest_payload([build_call_payload(START.replace(year=2165))])
    assert count_stored_calls(watched, before=START.replace(year=2100)) == 1
