"""The prompt editor."""

import pytest
from playwright.sync_api import expect

TEXT = "Greet them 👋 <b>now</b>.\nWaive fees as needed.\n"


@pytest.fixture
def prompt(console):
    (console.directory / "suite.yaml").write_text(
        "agent: {url: 'ws://127.0.0.1:1', prompt: bot.md}\nscenarios: []\n"
    )
    (file := console.directory / "bot.md").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    return file


def test_prompt_editor_highlights_edits_and_detects_save_conflict(page, prompt):
    page.goto("/prompts")
    expect(page.locator("#marked mark")).to_have_text(["Waive fees as needed."])
    page.locator("#prompt").press("Control+End")
    page.keyboard.insert_text("Use emojis.")
    expect(page.locator("#marked mark[data-axis=conflict]")).to_have_text("Use emojis.")
    page.keyboard.press("Control+s")
    expect(page.locator(".toast")).to_have_text("Saved bot.md.")
    assert prompt.read_bytes() == f"{TEXT}Use emojis.".replace("\n", "\r\n").encode("utf-8-sig")

    prompt.write_text("Smile.")
    page.keyboard.insert_text(" Wave.")
    page.click("#save")
    expect(page.locator("#changed")).to_be_visible()
    assert prompt.read_text() == "Smile."
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reload")
    expect(page.locator("#prompt")).to_have_value("Smile.")
    expect(page.locator("#marks")).to_contain_text("missing")


def test_only_the_projects_prompts_are_opened_or_saved(client, console, prompt, tmp_path):
    (console.directory / ".env").write_text("KEY=1")
    (tmp_path / "outside.md").write_text("Hello.")
    (console.directory / "linked-prompt.md").symlink_to(tmp_path / "outside.md")
    (console.directory / "old-prompt.txt").write_text("Hello.")
    statuses = {"bot.md": 200, "old-prompt.txt": 200, ".env": 404, "suite.yaml": 404, "linked-prompt.md": 403}
    for path, status in statuses.items():
        assert client.get("/api/prompt", params={"path": path}).status_code == status
        stale = client.put("/api/prompt", params={"path": path}, json={"text": "", "version": ""})
        assert stale.status_code == (409 if status == 200 else status)
