"""The pages of suites and scenarios, in Chromium, and what they leave in the files."""

import json
import threading

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.chat_agent import serve_chat_agent
from tests.support.lunch_suite import LITERAL_API_KEY, LUNCH, read_scenarios, write_suites
from tests.support.showroom import build_conversation

SUITE, EDIT = "/suite?suite=lunch.yaml", "/suite/edit?suite=lunch.yaml"


@pytest.fixture
def lunch(console):
    return write_suites(console.directory)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def get_field(page, label):
    return page.get_by_label(label, exact=True).last


def expect_toast(page, text):
    expect(page.locator("#toasts")).to_contain_text(text)
    page.wait_for_load_state()


def test_form_creates_suite_and_complete_scenario(page, console):
    (console.directory / "hi.wav").touch()
    page.goto("/suites")
    click_button(page, "Make the first suite")
    page.keyboard.insert_text("Late night")
    page.keyboard.press("Enter")
    expect(page.locator("label:has([name=url]) .problem")).to_contain_text("agent's address")
    page.keyboard.insert_text("ws://127.0.0.1:9/ws")
    page.keyboard.press("Enter")
    expect_toast(page, "Wrote late-night.yaml")
    page.get_by_role("link", name="Write the first scenario").click()
    get_field(page, "Name").fill("first")
    get_field(page, "Tags").fill("smoke, late")
    get_field(page, "Words of turn 1").fill("No")
    for kind, value in (("clip", "hi.wav"), ("keys", "12x"), ("silence", "")):
        click_button(page, f"Add a turn: {kind}")
        page.keyboard.insert_text(value)
    get_field(page, "Timing of turn 2").select_option(label="Interrupting the reply")
    page.keyboard.press("Control+s")
    expect(page.locator(".turn:nth-child(3) .problem")).to_contain_text("not a DTMF sequence")
    expect(page.locator("[aria-label=Expectations] .problem")).to_contain_text("no expectation")
    assert not read_scenarios(path := console.directory / "late-night.yaml")

    get_field(page, "Keys of turn 3").fill("012#")
    click_button(page, "Move turn 4 up")
    click_button(page, "Add an expectation")
    assert "whole words" in get_field(page, "Says").get_attribute("placeholder")
    page.keyboard.insert_text("thank you")
    click_button(page, "Add a persona")
    page.keyboard.insert_text("Order a wrap")
    page.get_by_label("Temper").select_option(label="Busy")
    page.get_by_label("Packet loss").fill("0.05")
    click_button(page, "Add a variable")
    page.keyboard.insert_text("lane")
    for key in ("Tab", "2", "Enter"):
        page.keyboard.press(key)
    expect_toast(page, "Saved first")
    turns = [
        {"say": "No"},
        {"audio": "hi.wav", "interrupt_after_ms": 600},
        {"silence_ms": 3000},
        {"dtmf": "012#"},
    ]
    assert read_scenarios(path)["first"] == {
        "id": "first",
        "tags": ["smoke", "late"],
        "turns": turns,
        "expect": [{"says": "thank you"}],
        "persona": {"goal": "Order a wrap", "type": "busy"},
        "noise": {"packet_loss": 0.05},
        "context": {"lane": "2"},
    }


def test_save_conflict_preserves_both_edits(page, lunch):
    page.goto(f"{EDIT}&name=combo")
    get_field(page, "Words of turn 1").fill("Two combos")
    click_button(page, "YAML")
    expect(page.locator("#yaml")).to_be_visible()
    assert "- say: Two combos  # no drink" in page.input_value("#yaml")
    click_button(page, "Form")
    expect(get_field(page, "Keys of turn 2")).to_be_visible()
    lunch.write_text(disk_text := LUNCH.replace("wait_ms: 50", "wait_ms: 70").replace("A cola", "A tea"))
    for _ in range(2):
        click_button(page, "Save")
        expect(page.locator("#conflict")).to_contain_text("wait_ms: 70")
    expect(get_field(page, "Words of turn 1")).to_have_value("Two combos")
    assert lunch.read_text() == disk_text
    click_button(page, "Replace that with mine")
    expect_toast(page, "Saved combo")
    assert lunch.read_text() == LUNCH.replace("One combo", "Two combos").replace("A cola", "A tea")
    expect(page.locator("tbody")).to_contain_text("<img src=x")


def test_an_imported_draft_is_completed_by_the_order_form_and_exported(page, lunch):
    case = {
        "name": "brands/b/evaluationCases/ramen",
        "evaluationMatchers": ["brands/b/evaluationMatchers/bowl"],
        "staticTextTurnCase": {"textTurns": [{"userTextInput": "Two ramen"}]},
    }
    page.goto(SUITE)
    click_button(page, "Import")
    page.set_input_files(
        "[name=files]",
        {"name": "cases.json", "mimeType": "application/json", "buffer": json.dumps([case]).encode()},
    )
    expect(page.locator("dialog")).to_contain_text("Drafts (1)")
    assert lunch.read_text() == LUNCH
    click_button(page, "Import")
    expect_toast(page, "Imported: 1 new")
    expect(page.locator("tbody tr").last).to_contain_text("Lacks bowl")
    page.get_by_role("link", name="ramen").click()
    page.get_by_role("link", name="bowl").click()
    get_field(page, "Kind of expectation").select_option(label="Order")
    get_field(page, "Name of item 1").fill("ramen")
    get_field(page, "Quantity of item 1").fill("2")
    click_button(page, "Add a modifier to item 1")
    page.keyboard.insert_text("tea")
    get_field(page, "Group of modifier 1.1").fill("Drink")
    click_button(page, "Add a modifier to modifier 1.1")
    page.keyboard.insert_text("ice")
    get_field(page, "Action of modifier 1.1.1").select_option(label="No")
    click_button(page, "Save")
    expect_toast(page, "Saved bowl")
    tea = {"name": "tea", "group": "Drink", "modifiers": [{"name": "ice", "action": "no"}]}
    assert yaml.safe_load(lunch.read_text())["matchers"]["bowl"] == [
        {"order": [{"item": "ramen", "quantity": 2, "modifiers": [tea]}]}
    ]
    assert "draft" not in read_scenarios(lunch)["ramen"]

    click_button(page, "Export")
    page.select_option("[name=shape]", "google")
    with page.expect_download() as download:
        click_button(page, "Download")
    exported = download.value.path().read_text()
    assert "modifierGroupId: Drink" in exported and LITERAL_API_KEY not in exported


def test_scenarios_are_moved_by_keyboard_and_by_dragging_then_duplicated_and_deleted(page, lunch):
    dinner = lunch.with_name("dinner.yaml")
    page.goto(SUITE)
    get_field(page, "Select combo").focus()
    for key in ("ArrowDown", "Space", "m", "Tab", "Enter"):
        page.keyboard.press(key)
    expect_toast(page, "Moved fries to dinner.yaml")
    assert "# Sides." in dinner.read_text() and "# Sides." not in lunch.read_text()
    page.locator("tr:has-text('drink') .grip").drag_to(page.locator("[data-target]"))
    expect_toast(page, "Moved drink")
    assert (list(read_scenarios(lunch)), list(read_scenarios(dinner))) == (["combo"], ["fries", "drink"])

    get_field(page, "Select combo").check()
    click_button(page, "Duplicate")
    expect_toast(page, "Duplicated combo")
    get_field(page, "Select combo-copy").check()
    assert read_scenarios(lunch)["combo-copy"] == read_scenarios(lunch)["combo"] | {"id": "combo-copy"}
    page.keyboard.press("Delete")
    click_button(page, "Delete")
    expect_toast(page, "Deleted combo-copy")
    assert list(read_scenarios(lunch)) == ["combo"]


def test_invalid_yaml_is_editable_with_secrets_masked(page, lunch):
    lunch.write_text(LUNCH.replace("wait_ms: 50", "wait_ms: 5: 0"))
    page.goto(SUITE)
    expect(page.locator(".notice").first).to_contain_text("lunch.yaml:15")
    page.get_by_role("link", name="Mend the file").click()
    expect(page.locator(".numbered pre")).to_contain_text("15")
    assert LITERAL_API_KEY not in page.content()
    page.fill("#yaml", page.input_value("#yaml").replace("5: 0", "50"))
    click_button(page, "Save")
    expect_toast(page, "Saved lunch.yaml")
    expect(page.locator(".notice")).to_contain_text("Not set: LUNCH_TOKEN")
    page.goto(f"{EDIT}&kind=contexts&name=noon")
    assert LITERAL_API_KEY not in page.content()
    get_field(page, "Store").fill("Airport")
    click_button(page, "Save")
    expect_toast(page, "Saved noon")
    assert lunch.read_text() == LUNCH.replace("Downtown", "Airport")


def test_a_selection_runs_and_shows_its_result_and_a_run_is_cancelled(page, console):
    released = threading.Event()

    def answer(messages):
        if "hang" in messages[-1]["content"]:
            released.wait(300)
        return "Hello."

    with serve_chat_agent(answer) as (agent, _):
        scenarios = [
            {"id": name, "turns": [{"say": name, "reply_timeout_ms": 120_000}]} for name in ("hang", "quick")
        ]
        suite = {"agent": agent, "expect": [{"says": "hello"}], "scenarios": scenarios}
        (console.directory / "lunch.yaml").write_text(yaml.safe_dump(suite))
        page.goto(SUITE)
        get_field(page, "Select quick").check()
        click_button(page, "Run")
        expect(page.locator("tbody tr .badge")).to_have_text(["pass"])
        expect(page.locator("#job")).to_contain_text("has ended")
        expect(page.locator("tbody tr").first).to_contain_text("Never run")
        try:
            click_button(page, "Run suite")
            click_button(page, "Cancel run")
            expect(page.locator("#job")).to_contain_text("was cancelled")
        finally:
            released.set()


def test_suite_list_shows_last_counting_run_of_that_file(showroom, client):
    showroom.add_run("its-own", [("combo", build_conversation())], with_audio=False)
    showroom.add_run("a-search", [("combo", build_conversation())], with_audio=False, reason="shrink")
    showroom.path.with_name("copy.yaml").write_text(showroom.path.read_text())
    listed = client.get("/suites").text
    assert (listed.count("/runs/its-own"), listed.count("/runs/a-search")) == (1, 0) and "copy.yaml" in listed
