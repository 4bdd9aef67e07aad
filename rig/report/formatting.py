"""Formatting shared by all outputs: sanitized text, badges, times, counts and turn-taking metrics."""

import unicodedata

from rich.text import Text

from rig.record.metrics import Percentiles, Ratio, TurnMetrics


def build_metric_rows(metrics: TurnMetrics | None) -> list[tuple[str, str]]:
    """Return a (label, text) row for each metric that was measured."""
    if not metrics:
        return []
    voice = [
        metrics.words_per_minute and f"{metrics.words_per_minute:.0f} words a minute",
        metrics.loudness_db is not None and f"{metrics.loudness_db:.0f} dBFS",
        (metrics.clipped or 0) >= 0.001 and f"up to {metrics.clipped:.1%} clipped",
    ]
    first_audio_ms = None if metrics.first_audio_ms == metrics.greeting_ms else metrics.first_audio_ms
    rows = (
        ("first audio", _format_percentiles(first_audio_ms, "call", "calls")),
        ("greeting", _format_percentiles(metrics.greeting_ms, "call", "calls")),
        ("latency", _format_percentiles(metrics.latency_ms, "reply", "replies")),
        ("with tools", _format_percentiles(metrics.tool_latency_ms, "reply", "replies")),
        ("past fillers", _format_percentiles(metrics.answer_ms, "reply", "replies")),
        ("stop time", _format_percentiles(metrics.stop_ms, "interruption", "interruptions")),
        ("yielded", _format_ratio(metrics.interruptions_yielded, "interruptions, within a second")),
        ("recovery", _format_percentiles(metrics.recovery_ms, "reply", "replies")),
        ("talked on", _format_ratio(metrics.backchannels_talked_through, "backchannels")),
        ("talk-over", metrics.talk_over_ms and f"{metrics.talk_over_ms / 1000:.1f} s in all"),
        ("dead air", metrics.dead_air_ms and f"{metrics.dead_air_ms / 1000:.1f} s at the longest"),
        ("voice", ", ".join(part for part in voice if part)),
    )
    return [(label, text) for label, text in rows if text]


def _format_percentiles(percentiles: Percentiles | None, singular: str, plural: str) -> str | None:
    if not percentiles or percentiles.count == 1:
        return f"{percentiles.max:.0f} ms, in one {singular}" if percentiles else None
    summary = f"p50 {percentiles.p50:.0f} ms, p95 {percentiles.p95:.0f} ms, longest {percentiles.max:.0f} ms"
    return f"{summary}, in {percentiles.count:,} {plural}"


def _format_ratio(ratio: Ratio | None, noun: str) -> str | None:
    return f"{ratio.held:,} of {ratio.of:,} {noun}" if ratio else None


SPEAKER_STYLES = {"caller": "cyan", "agent": "blue", "tool": "magenta"}
_VERDICT_STYLES = {"pass": "bold green", "warn": "bold yellow", "error": "bold magenta", "fail": "bold red"}


def sanitize_text(text: str, style: str = "") -> Text:
    """Wrap untrusted text. Markup is ignored, and control and bidirectional characters are escaped."""
    escaped = (
        character
        if character == "\n" or not _is_control_character(character)
        else character.encode("unicode_escape").decode()
        for character in text
    )
    return Text("".join(escaped), style)


def _is_control_character(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs") or character in "\u202d\u202e\u2066\u2067\u2068"


def render_badge(verdict: str) -> Text:
    return Text(verdict.upper().ljust(5), _VERDICT_STYLES[verdict])


def format_timecode(ms: int | None) -> str:
    """Format a position in a recording as m:ss.t."""
    if ms is None:
        return ""
    minutes, tenths = divmod(ms // 100, 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format a fraction. Only exactly 0 and exactly 1 round to 0% and 100%."""
    step = 0.01 / 10**decimals
    return f"{min(max(fraction, step), 1 - step) if 0 < fraction < 1 else fraction:.{decimals}%}"
