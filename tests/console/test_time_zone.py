"""Production dates and times use the project's time zone, as on the dashboard."""

from datetime import UTC, datetime

import pytest

from rig.config import read_settings
from rig.errors import BadInput
from rig.watch.watcher import Watcher
from tests.support.watching import build_call_payload


def test_production_list_uses_project_time_zone(console, client):
    (path := console.directory / "rig.toml").write_text('[project]\ntimezone = "Pacific/Honolulu"')
    Watcher(path, console.store).inbox.ingest_payload(
        [build_call_payload(datetime(2026, 12, 1, 9, 59, tzinfo=UTC))]
    )
    for day, total in (("2026-11-30", 1), ("2026-12-01", 0)):
        assert client.get(f"/api/production?since={day}&until={day}").json()["total"] == total
    assert "2026-11-30 23:59 HST" in client.get("/production").text

    path.write_text("[projet]\ntimezone = 1")
    assert client.get("/production").status_code == 200
    with pytest.raises(BadInput, match=r"no section named `\[projet\]`. Did you mean `\[project\]`"):
        read_settings(path)
