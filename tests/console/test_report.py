"""Which calls the HTML report embeds, and the position at which a call opens."""

import re

from typer.testing import CliRunner

from rig.cli.main import app
from rig.record import Finding
from rig.report.formatting import format_percent
from rig.report.html import document
from rig.report.html.call_view import PositionLocator, SeekPosition
from tests.support.runs import create_call
from tests.support.showroom import build_conversation


def test_large_report_prioritizes_distinct_failures(showroom, monkeypatch):
    good, slow, rude = (build_conversation(faults) for faults in ((), ("slow",), ("forbidden",)))
    run = showroom.add_run("run", [("combo", fields) for fields in (good, good, slow, slow, rude)])
    size = (showroom.store.folder_of("run") / "run-3.flac").stat().st_size
    monkeypatch.setattr(document, "MAX_AUDIO_BYTES", 2.5 * size)
    monkeypatch.setattr(document, "MAX_CALLS", 4)
    html = document.render_html_report(run)
    embedded = re.findall(r'<div id="run-(\d)">(.*?)</rig-call>', html, re.DOTALL)
    assert [(number, "data:audio" in view) for number, view in embedded] == [
        ("3", True),
        ("5", True),
        ("4", False),
        ("1", False),
    ]
    assert "4 of 5 calls" in html


def test_latency_is_shown_with_uncertainty(showroom):
    run = showroom.add_run("run", [("combo", build_conversation())])
    next(turn for turn in run.calls[0].turns if turn.latency_ms).latency_doubt_ms = 110
    assert "ms (±110 in noise)" in document.render_html_report(run)


def test_html_report_is_written_without_a_run(showroom, monkeypatch, tmp_path):
    showroom.add_run("run", [("combo", build_conversation())])
    monkeypatch.setenv("RIG_HOME", str(showroom.store.home))
    report = tmp_path / "report.html"
    assert CliRunner().invoke(app, ["show", "run", "--html", str(report)]).exit_code == 0
    assert "data:audio/flac" in report.read_text()
    assert CliRunner().invoke(app, ["judge", "no-such-run", "--html", str(report)]).exit_code == 2
    assert "No run was made" in report.read_text() and "no-such-run" in report.read_text()


def test_initial_position_is_worst_finding_or_slowest_reply():
    def locate(*findings):
        call_findings = [
            Finding(kind="k", message="", severity=severity, at_ms=ms) for severity, ms in findings
        ]
        return PositionLocator(create_call(findings=call_findings, **build_conversation())).locate_worst()

    assert locate(("warn", 400), ("fail", 13000), ("fail", 12600), ("fail", None)) == SeekPosition(11600, 4)
    assert locate(("fail", None), ("warn", 3900)) == SeekPosition(3900, 1)
    assert locate(("fail", 21200)) == SeekPosition(17800, 6)
    assert locate() == SeekPosition(17800 - 1700 - 1000, 6)


def test_judge_quote_is_located_despite_label():
    locate_quote = PositionLocator(create_call(**build_conversation())).locate_quote
    assert locate_quote('[11.5 s] agent: "two cheeseburgers with fries … else"').turn == 4
    assert locate_quote("caller: two cheeseburgers with").turn == 3
    assert locate_quote('tool: "place_order" with {"items": ["cheeseburger"').ms == 16400
    assert not locate_quote("Your order will be free") and not locate_quote("…")


def test_percent_rounds_to_0_or_100_only_when_exact():
    assert [format_percent(fraction, 0) for fraction in (0, 0.0001, 0.9999, 1)] == ["0%", "1%", "99%", "100%"]
