"""Reviewing an inconclusive phrase on the call's page."""

from io import BytesIO

import numpy as np
import soundfile

from tests.support.history import HistoryBuilder


def test_a_decision_on_the_page_changes_the_gate(console, client, page):
    history, recording = HistoryBuilder(console.store, console.directory / "suite.yaml"), BytesIO()
    soundfile.write(recording, np.zeros((24_000, 2)), 8000, format="FLAC")
    run = history.add_run("inconclusive", flac=recording.getvalue())
    soundfile.write(console.store.folder_of(run.id) / "clip.wav", np.zeros(8000), 8000)

    def get_decision():
        return client.get("/api/gate", params={"suite": "suite.yaml"}).json()["decision"]

    assert get_decision() == "no_run" and "needs review" in client.get("/parts/gate").text
    assert "phrase-reviews" not in client.get(f"/calls/{run.calls[1].id}").text
    assert client.put(f"/api/calls/{run.calls[0].id}/reviews/0", json={"decision": "said"}).is_client_error
    page.goto(f"/calls/{run.calls[0].id}")
    assert client.get(page.locator("#phrase-reviews audio").get_attribute("src")).content.startswith(b"RIFF")
    for label, decision in (("Said", "blocked"), ("Not said", "go")):
        with page.expect_navigation():
            page.get_by_role("button", name=label, exact=True).click()
        assert get_decision() == decision
