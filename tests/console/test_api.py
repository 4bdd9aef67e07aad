"""The API and its guards, over a real socket."""

from io import BytesIO

import pytest
import soundfile

from rig.console.jobs import Job
from tests.support.browser import TOKEN, wait_until
from tests.support.showroom import SUITE, build_conversation

WARN = {"json": {"mode": "warn"}}


def test_every_route_requires_token(client, console):
    paths = [*client.get("/api/openapi.json").json()["paths"], "/", "/static/js/api.js", "/docs", "/nowhere"]
    for bearer in ("Bearer wrong", "Bearer", TOKEN):
        assert {client.get(path, headers={"Authorization": bearer}).status_code for path in paths} == {401}
    del client.headers["Authorization"]
    assert client.get("/?token=wrong").status_code == 401 and not client.cookies


def test_cookie_grants_read_access_only(client, console):
    del client.headers["Authorization"]
    cookie = client.get(f"/?token={TOKEN}").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie and TOKEN not in cookie
    assert client.get("/api/runs").status_code == 200
    (key,) = client.cookies.values()
    assert client.put("/api/gate/mode", **WARN).status_code == 401
    assert client.put("/api/gate/mode", headers={"Authorization": f"Bearer {key}"}, **WARN).status_code == 401
    assert not (console.directory / "rig.toml").exists()


def test_foreign_host_or_origin_is_rejected(client, console):
    hosts = [
        {"Host": name} for name in ("example.test", "127.0.0.1.example.test", "localhost:1@example.test")
    ]
    origins = [{"Origin": name} for name in ("http://example.test", "null", "http://127.0.0.1:1")]
    for headers in hosts + origins:
        assert client.put("/api/gate/mode", headers=headers, **WARN).status_code == 403
        assert client.get("/", headers=headers).status_code == 403
    response = client.put("/api/gate/mode", headers={"Origin": console.url}, **WARN)
    assert response.status_code == 200 and "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_nothing_outside_the_project_is_run_served_or_written(client, console, showroom, tmp_path):
    (outside := tmp_path / "outside.yaml").write_text(SUITE)
    (console.directory / "link.yaml").symlink_to(outside)
    for name in ("../outside.yaml", str(outside), "link.yaml", "a\0.yaml"):
        assert client.post("/api/runs", json={"suite": name}).status_code == 403
    assert console.project.list_suite_paths() == ["burger-line.yaml"]
    (console.directory / "wide.yaml").write_text("agent: {url: 'ws://127.0.0.1:1'}\ninclude: link.yaml\n")
    assert client.get("/api/gate?suite=wide.yaml").status_code == 403

    recording = console.project.resolve_stored_file(
        showroom.add_run("run", [("combo", build_conversation())]).calls[0].audio
    )
    recording.symlink_to(recording.rename(tmp_path / "moved.flac"))
    for name in ("audio.flac", "audio.wav", "peaks/0"):
        assert client.get(f"/api/calls/run-1/{name}").status_code == 404
    assert "data:audio" not in client.get("/api/runs/run/report").text
    assert client.get("/static/%2e%2e/guard.py").status_code == 404

    (settings := tmp_path / "outside.toml").touch()
    (console.directory / "rig.toml").symlink_to(settings)
    assert client.put("/api/gate/mode", **WARN).status_code == 403 and not settings.read_text()


def test_the_mode_is_written_with_the_comments_kept(client, console, showroom):
    showroom.add_run("run", [("combo", build_conversation(("forbidden",)))], with_audio=False)
    (path := console.directory / "rig.toml").write_bytes(b'# ours\r\n[gate]\r\nmode = "block"  # why\r\n')
    assert client.get("/api/gate?suite=burger-line.yaml").json()["decision"] == "blocked"
    client.put("/api/gate/mode", **WARN)
    assert path.read_bytes() == b'# ours\r\n[gate]\r\nmode = "warn"  # why\r\n'
    assert client.get("/api/gate?suite=burger-line.yaml").json()["decision"] == "go"

    path.write_text("[gate\n")
    assert "not valid TOML" in client.put("/api/gate/mode", **WARN).json()["detail"]
    assert path.read_text() == "[gate\n"


def test_calls_come_worst_first_across_pages(client, showroom):
    showroom.add_run(
        "run", [("combo", build_conversation(("forbidden",) * (n % 2))) for n in range(5)], with_audio=False
    )
    pages = [client.get(f"/api/runs/last/calls?skip={skip}&limit=3").json() for skip in (0, 3, 6)]
    assert [call["id"][-1] for response in pages for call in response["calls"]] == list("24135")
    assert client.get("/api/runs/run/calls?verdict=fail&scenario=combo").json()["total"] == 2
    assert client.get("/api/runs").json()[0]["verdicts"] == {"fail": 2, "pass": 3}


def test_audio_range_requests_return_matching_bytes(client, showroom):
    showroom.add_run("run", [("combo", build_conversation())])
    wav, flac = (client.get(f"/api/calls/run-1/audio.{kind}").content for kind in ("wav", "flac"))
    assert (soundfile.read(BytesIO(wav))[0] == soundfile.read(BytesIO(flac))[0]).all()
    spans = {
        "0-1": wav[:2],
        "41-300000": wav[41:300001],
        "20003-": wav[20003:],
        "-7": wav[-7:],
        "9999999-": b"",
    }
    for span, content in spans.items():
        response = client.get("/api/calls/run-1/audio.wav", headers={"Range": f"bytes={span}"})
        assert (response.status_code, response.content) == (206 if content else 416, content)


def test_run_that_cannot_start_reports_error(client, console):
    (console.directory / "suite.yaml").write_text(SUITE)
    response = client.post("/api/runs", json={"suite": "suite.yaml", "only": ["cambo"]})
    assert response.status_code == 400 and "'combo'" in response.json()["detail"]

    job = console.project.jobs.start("A run", ["run", "--no-such-option"])
    wait_until(lambda: not Job(**client.get(f"/api/jobs/{job.id}").json()).is_live)
    assert "no-such-option" in client.get("/").text


@pytest.mark.parametrize(
    "path", ["/runs/none", "/calls/none", "/?page=0", "/api/runs?limit=x", "/api/jobs/none"]
)
def test_invalid_url_returns_descriptive_error(client, path):
    response = client.get(path)
    assert response.status_code in (404, 422) and (
        "none" in response.text or "Input should be" in response.text
    )
