"""A run as one self-contained HTML file, with embedded audio and no network requests."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from secrets import token_urlsafe

from markupsafe import Markup

from rig.record import Call, Run
from rig.record.judgement import BEST_TO_WORST
from rig.report.ci import describe_interruption
from rig.report.html.call_view import PEAKS_PER_S, CallView, Recording, compute_peaks, read_recording_info
from rig.report.html.environment import (
    STATIC_DIRECTORY,
    VerdictCounts,
    build_scenario_rows,
    create_environment,
)

MAX_AUDIO_BYTES = 13_000_000
"""The audio stays lossless: a lossy codec would add or hide the faults that it is evidence of."""
MAX_CALLS = 200
MAX_TURNS = 5000
MAX_SCENARIOS = 1000
_FONT = "vendor/inter/inter-latin-wght-normal.woff2"
_AUDIO_OMITTED_MESSAGE = "Its recording was left out to keep this file small. `rig serve` plays it."


def render_html_report(run: Run | None, error_message: str | None = None) -> str:
    """`error_message` is the error that stopped the command, if any."""
    calls = run.calls if run else []
    counts_by_scenario: dict[str, VerdictCounts] = defaultdict(VerdictCounts)
    for call in calls:
        counts_by_scenario[call.scenario][call.verdict] += 1
    views = list(_build_views(sort_by_relevance(calls)))
    page = create_environment().get_template("report.html")
    return page.render(
        run=run,
        error_message=describe_interruption(run, error_message),
        tally=VerdictCounts(call.verdict for call in calls),
        scenarios=build_scenario_rows(run, counts_by_scenario) if run else [],
        max_scenarios=MAX_SCENARIOS,
        views=views,
        anchors={view.call.scenario: f"#{view.call.id}" for view in reversed(views)},
        omitted_audio_count=sum(view.no_audio_reason == _AUDIO_OMITTED_MESSAGE for view in views),
        nonce=token_urlsafe(),
        inline=_inline_static_file,
    )


def sort_by_relevance(calls: Sequence[Call]) -> list[Call]:
    """Sort by verdict, worst first. Each failure signature appears once before any repeats."""
    seen: Counter[object] = Counter()

    def get_sort_key(call: Call) -> tuple[int, int]:
        signature = call.scenario, call.verdict, frozenset(finding.kind for finding in call.findings)
        seen[signature] += 1
        return -BEST_TO_WORST.index(call.verdict), seen[signature]

    return sorted(calls, key=get_sort_key)


def _build_views(calls: Sequence[Call]) -> Iterator[CallView]:
    remaining_bytes, turn_count = MAX_AUDIO_BYTES, 0
    for call in calls[:MAX_CALLS]:
        if turn_count > MAX_TURNS:
            return
        turn_count += len(call.turns)
        path = Path(call.audio) if call.audio else None
        if not path or path.is_symlink() or not (recording_info := read_recording_info(path)):
            yield CallView(call)
        elif (
            size := path.stat().st_size + 2 * PEAKS_PER_S * recording_info.duration_ms // 1000
        ) > remaining_bytes:
            yield CallView(call, no_audio_reason=_AUDIO_OMITTED_MESSAGE)
        else:
            remaining_bytes -= size
            peaks = [_to_data_url(compute_peaks(path, part)) for part in range(recording_info.parts)]
            yield CallView(
                call, Recording(_to_data_url(path.read_bytes(), "audio/flac"), peaks, recording_info)
            )


def _inline_static_file(name: str) -> Markup:
    text = (STATIC_DIRECTORY / name).read_text(encoding="utf-8")
    return Markup(
        text.replace(f"../{_FONT}", _to_data_url((STATIC_DIRECTORY / _FONT).read_bytes(), "font/woff2"))
    )


def _to_data_url(content: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
