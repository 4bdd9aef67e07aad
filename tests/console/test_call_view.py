"""The call view, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from rig.audio.clip import Clip
from rig.audio.files import encode_stereo_flac
from rig.record import Finding
from rig.report.html.document import render_html_report
from tests.support.showroom import build_conversation, build_judge_fields, strip_timestamps
from tests.support.tones import generate_position_tones, measure_playback_second

HOSTILE = "<img src=x onerror=alert(1)></script>\"'{{ 7*7 }}"
FAILING_CALL = build_conversation(("deaf", "wrong_total")) | build_judge_fields()


def get_playback_start(page, action):
    """Return the audio position at which `play()` was called, which scheduling delays cannot affect."""
    page.evaluate("""() => {
        window.startedAt = null;
        const audio = document.querySelector("audio");
        audio.pause();
        const play = HTMLAudioElement.prototype.play.bind(audio);
        audio.play = () => ((window.startedAt = audio.currentTime), play());
    }""")
    action()
    page.wait_for_function("() => document.querySelector('audio').currentTime > startedAt")
    return page.evaluate("() => (document.querySelector('audio').pause(), startedAt)")


def open_call(page, url):
    page.goto(url)
    page.wait_for_selector("rig-call[ready]")


def test_view_opens_at_worst_finding_and_seeks_on_click(page, showroom):
    showroom.add_run("run", [("combo", FAILING_CALL)])
    open_call(page, "/calls/run-1")
    expect(page.locator("[data-position]")).to_have_text("0:08.5")
    expect(page.locator(".line.current .said")).to_have_text(
        "Um, I'd like two cheeseburgers with flies, please."
    )
    expect(page.locator(".line.current ins")).to_have_text(["Um,", "flies,"])
    expect(page.locator(".line.current del")).to_have_text(["fries,"])
    expect(page.locator(".mark.gap")).to_have_text(["700 ms", "700 ms", "1,700 ms"])
    expect(page.locator(".mark:is(.cut-in, .noise, .tool)")).to_have_text(
        ["stopped in 1,900 ms", "packet loss", "place_order"]
    )
    expect(page.locator(".expectations li").first).to_contain_text("did not say '$12.50'")
    expect(page.locator("blockquote", has_text="Have a fine day")).to_contain_text("not in the call")

    for selector, seconds in {
        ".play": 8.5,
        ".line:has-text('on the menu')": 3.9,
        ".findings li:has-text('12.50')": 17.8,
        ".criteria blockquote:has-text('Two cheeseburgers')": 11.5,
        ".probes blockquote": 11.5,
        ".mark.tool > span": 16.4,
        ".mark.turn > span:has-text('Welcome')": 0.4,
    }.items():
        assert get_playback_start(page, page.locator(selector).click) == pytest.approx(seconds, abs=0.002), (
            selector
        )

    box = page.locator(".marks").bounding_box()
    halfway = get_playback_start(page, lambda: page.mouse.click(box["x"] + box["width"] / 2, box["y"] + 45))
    assert halfway == pytest.approx(21.2 / 2, abs=0.1)


def test_the_keyboard_steps_zooms_and_plays(page, showroom):
    showroom.add_run("run", [("combo", FAILING_CALL)])
    open_call(page, "/calls/run-1?t=4")
    position, marks = page.locator("[data-position]"), page.locator(".marks")
    for key, timecode in (
        ("j", "06.1"),
        ("ArrowRight", "08.1"),
        ("k", "03.9"),
        ("Home", "00.0"),
        ("w", "04.0"),
    ):
        page.keyboard.press(key)
        expect(position).to_have_text(f"0:{timecode}")
    full_width = marks.bounding_box()["width"]
    page.keyboard.press("+")
    assert marks.bounding_box()["width"] == pytest.approx(1.6 * full_width, abs=3)
    page.keyboard.press("0")
    assert marks.bounding_box()["width"] == full_width
    assert get_playback_start(page, lambda: page.keyboard.press(" ")) == pytest.approx(4)
    assert get_playback_start(page, lambda: page.keyboard.press("n")) == pytest.approx(17.8)


def test_seek_plays_requested_second(page, showroom, console, tmp_path):
    """Each second of the recording has a distinct pitch, which is measured at the browser's output."""
    run = showroom.add_run("run", [("combo", build_conversation())])
    tones = Clip(generate_position_tones(300, 8000), 8000)
    console.project.resolve_stored_file(run.calls[0].audio).write_bytes(encode_stereo_flac(tones, tones))
    (report := tmp_path / "report.html").write_text(render_html_report(run))
    for url in ("/calls/run-1", report.as_uri()):
        open_call(page, url)
        page.click("h1")
        for second in (299, 141):
            assert measure_playback_second(page, second) == second


def test_calls_without_audio_or_timestamps_are_navigable(page, showroom):
    showroom.add_run(
        "run",
        [("combo", FAILING_CALL), ("combo", strip_timestamps(FAILING_CALL) | {"medium": "text"})],
        with_audio=False,
    )
    open_call(page, "/calls/run-1")
    expect(page.locator(".player")).to_contain_text("no recording")
    page.click(".findings li:has-text('12.50')")
    expect(page.locator("[data-position]")).to_have_text("0:17.8")

    page.get_by_label("The next call").click()
    expect(page.locator(".line.current")).to_contain_text("Your total is $21.50")
    expect(page.locator(".player")).to_have_count(0)
    page.click(".criteria blockquote:has-text('Two cheeseburgers')")
    expect(page.locator(".line.current")).to_contain_text("Anything else?")


def test_a_report_plays_two_calls_from_a_file_with_no_network(page, showroom, tmp_path):
    run = showroom.add_run("run", [("combo", build_conversation()), ("allergy", FAILING_CALL)])
    (report := tmp_path / "report.html").write_text(render_html_report(run))
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    open_call(page, report.as_uri())
    assert get_playback_start(page, page.locator(".play").first.click) == pytest.approx(8.5)

    page.click(".row-link:has-text('combo')")
    expect(page.locator("rig-call[ready]")).to_have_count(2)
    page.evaluate("() => void Object.assign(document.querySelector('audio'), {loop: true}).play()")
    page.locator("#run-1 .line").first.click()
    expect(page.locator(".play").first).to_have_attribute("aria-label", "Play")
    page.wait_for_function("() => document.querySelector('#run-1 audio').played.length")
    assert [url for url in fetched if not re.match("data:|blob:", url)] == [report.as_uri()]


def test_names_and_transcripts_are_html_escaped(page, client, showroom, tmp_path):
    fields = build_conversation()
    fields["turns"][0].text = fields["tool_calls"][0].name = HOSTILE
    fields["findings"] = [Finding(kind=HOSTILE, severity="fail", message=HOSTILE, at_ms=400)]
    run = showroom.add_run("run", [("combo", fields)], suite=HOSTILE, agent=HOSTILE, label=HOSTILE)
    (report := tmp_path / "report.html").write_text(render_html_report(run, HOSTILE))
    for url in ("/", "/runs/run", f"/runs/run?scenario={HOSTILE}", "/compare?run=run&run=run"):
        assert "&lt;img src=x" in (html := client.get(url).text) and "<img src=x" not in html
    for url in ("/calls/run-1", report.as_uri()):
        page.goto(url)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        expect(page.locator("main img")).to_have_count(0)
    expect(page.locator(".mark.turn").first).to_have_text(HOSTILE)
