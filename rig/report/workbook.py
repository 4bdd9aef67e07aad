"""The operations report as a spreadsheet. Text is never interpreted as a formula or a link."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial, reduce
from io import BytesIO
from textwrap import wrap
from typing import Any, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from xlsxwriter import Workbook

from rig.record.quality import OperationsReport, PeriodRun, Quality, Rate
from rig.report.operations import METRIC_LABELS, NOT_MEASURED, format_counts, format_dates, get_display_name

Item = TypeVar("Item")
CellValue = str | float | date | None

COUNT_FORMAT, PERCENT_FORMAT, SENTIMENT_FORMAT = "#,##0", "0.0%", "+0.00;-0.00;0.00"
TEXT_COLOR, DIM_COLOR, PASS_COLOR, FAIL_COLOR = "#1F2A44", "#667085", "#067647", "#B42318"
_ROW_BORDER = {"bottom": 1, "bottom_color": "#D0D5DD"}
_LINE_HEIGHT_POINTS = 14


class Column[Item](NamedTuple):
    title: str
    value: Callable[[Item], CellValue]
    number_format: str | None = None
    """None for text."""
    width: int = 13


class Sheet:
    def __init__(self, book: Any, name: str) -> None:
        self._book, self.worksheet, self.row = book, book.add_worksheet(name), 0
        self._formats: dict[str, Any] = {}
        self.worksheet.hide_gridlines(2)
        self.worksheet.set_landscape()
        self.worksheet.set_paper(9)
        self.worksheet.fit_to_pages(1, 0)
        self.worksheet.set_margins(0.4, 0.4, 0.5, 0.6)
        self.worksheet.set_footer("&L&A&R&P / &N")

    def write_cell(self, column: int, value: CellValue, **style: Any) -> None:
        if value is None:
            value, style = NOT_MEASURED, style | {"italic": True, "bold": False, "font_color": DIM_COLOR}
        if (key := repr(style)) not in self._formats:
            self._formats[key] = self._book.add_format(
                {"valign": "vcenter", "font_color": TEXT_COLOR} | style
            )
        if isinstance(value, str) and value.endswith("</r>"):  # XlsxWriter could treat it as rich-text markup
            value += " "
        write = self.worksheet.write_string if isinstance(value, str) else self.worksheet.write
        write(self.row, column, value, self._formats[key])

    def write_line(self, text: str, **style: Any) -> None:
        self.worksheet.set_row(self.row, style.get("font_size", 11) * 1.6)
        self.write_cell(0, text, **style)
        self.row += 1

    def write_table(
        self, columns: Sequence[Column[Item]], items: Sequence[Item], *, first_is_total: bool = False
    ) -> None:
        heading = {"bold": True, "font_color": "#FFFFFF", "bg_color": TEXT_COLOR, "text_wrap": True}
        for column_index, column in enumerate(columns):
            self.worksheet.set_column(column_index, column_index, column.width)
            self.write_cell(column_index, column.title, **heading, **_get_alignment(column))
        self._end_row(columns, [column.title for column in columns])
        for row_index, item in enumerate(items):
            emphasis = {"bold": True, "bg_color": "#F2F4F7"} if first_is_total and not row_index else {}
            values = [column.value(item) for column in columns]
            for column_index, (column, value) in enumerate(zip(columns, values, strict=True)):
                self.write_cell(
                    column_index, value, text_wrap=True, **_ROW_BORDER, **_get_alignment(column), **emphasis
                )
            self._end_row(columns, values)

    def write_filterable_table(self, columns: Sequence[Column[Item]], items: Sequence[Item]) -> None:
        """Write a table that fills the sheet, with a frozen header and an autofilter."""
        self.worksheet.freeze_panes(1, 1)
        self.worksheet.repeat_rows(0)
        self.worksheet.autofilter(0, 0, len(items), len(columns) - 1)
        self.write_table(columns, items)

    def _end_row(self, columns: Sequence[Column[Item]], values: Sequence[CellValue]) -> None:
        """Set the row's height, since spreadsheet programs do not auto-fit rows when opening a file."""
        lines = [
            len(wrap(value, column.width - 1))
            for column, value in zip(columns, values, strict=True)
            if isinstance(value, str)
        ]
        self.worksheet.set_row(self.row, min(400, 6 + _LINE_HEIGHT_POINTS * max([1, *lines])))
        self.row += 1


def _get_alignment[Item](column: Column[Item]) -> dict[str, Any]:
    if column.number_format is None:
        return {"align": "left", "indent": 1}
    return {"align": "right", "indent": 1, "num_format": column.number_format}


_RATE_METRICS = (
    "no_person_asked",
    "resolved",
    "handed_off",
    "supported",
    "negative_ratings",
    "intent_matched",
)
_READ_LIMIT_NOTE = "Hit the read limit: lower bounds, over the newest calls"

RateRow = tuple[Quality, str, Rate | None]


def build_workbook(report: OperationsReport) -> bytes:
    file, qualities = BytesIO(), [report.project, *report.agents]
    with Workbook(file, {"in_memory": True}) as book:
        book.set_properties({"title": f"Operations report {report.period}"})
        summary = Sheet(book, "Summary")
        _write_summary(summary, report)
        rates = [(quality, label, rate) for quality in qualities for label, rate in _list_rates(quality)]
        Sheet(book, "Rates").write_filterable_table(_build_rate_columns("Figure"), rates)
        for name in ("topics", "intents"):
            if rows := [
                (quality, label, rate)
                for quality in qualities
                for label, rate in getattr(quality, name).items()
            ]:
                Sheet(book, name.title()).write_filterable_table(_build_rate_columns(name.title()[:-1]), rows)
        zone = ZoneInfo(report.timezone)
        day = Column[Quality](
            "Day", lambda quality: quality.since.astimezone(zone).date(), "ddd d mmm yyyy", 17
        )
        Sheet(book, "By day").write_filterable_table(
            [day, *_build_metric_columns(), *_build_limit_column(report)], report.trend
        )
        Sheet(book, "Test runs").write_filterable_table(_build_run_columns(zone), report.runs)
        _write_notes(Sheet(book, "Notes"), report)
        _insert_call_chart(book, summary, report)
    return file.getvalue()


def _write_summary(sheet: Sheet, report: OperationsReport) -> None:
    rate, is_met = report.project.no_person_asked, report.is_target_met
    sheet.write_line(f"Operations report {report.period}", bold=True, font_size=18)
    sheet.write_line(format_dates(report), font_color=DIM_COLOR)
    sheet.row += 1
    sheet.write_line("Calls that ended without anyone asking for a person", bold=True, font_size=13)
    colour = {True: PASS_COLOR, False: FAIL_COLOR, None: TEXT_COLOR}[is_met]
    large = {"bold": True, "num_format": PERCENT_FORMAT, "align": "left"}
    sheet.worksheet.set_row(sheet.row, 42)
    sheet.write_cell(
        0, rate.share if rate else None, font_size=30 if rate else 14, font_color=colour, **large
    )
    sheet.write_cell(1, "Target", font_color=DIM_COLOR, align="right", indent=1)
    sheet.write_cell(2, "not set" if report.target is None else report.target, font_size=16, **large)
    if is_met is not None:
        outcome = f"{'Met' if is_met else 'Not met'}{'' if report.is_over else ' so far'}"
        sheet.write_cell(3, outcome, font_size=16, font_color=colour, **large)
    sheet.row += 1
    sheet.write_line(
        format_counts(rate) if rate else report.project.not_measured["no_person_asked"], font_color=DIM_COLOR
    )
    sheet.row += 1
    columns = [
        Column[Quality]("Agent", get_display_name, width=24),
        *_build_metric_columns(),
        Column[Quality]("Test runs", lambda quality: sum(quality.test_runs.values()), COUNT_FORMAT, 10),
        Column[Quality](
            "Test runs failed", lambda quality: quality.test_runs.get("fail", 0), COUNT_FORMAT, 10
        ),
        *_build_limit_column(report),
    ]
    sheet.write_table(columns, [report.project, *report.agents], first_is_total=True)
    sheet.row += 1
    for note in (*report.problems, *report.project.notes):
        sheet.write_line(note, font_color=FAIL_COLOR if note in report.problems else DIM_COLOR)
    sheet.write_line(
        "Rates has the counts and the 95% interval of each share. Notes says what each means.",
        font_color=DIM_COLOR,
    )


def _build_metric_columns() -> list[Column[Quality]]:
    def build_column(title: str, path: str, number_format: str | None, width: int = 15) -> Column[Quality]:
        return Column(title, partial(_get_nested_attribute, path), number_format, width)

    return [
        build_column(METRIC_LABELS["calls"].label, "calls", COUNT_FORMAT, 12),
        *(build_column(METRIC_LABELS[name].label, f"{name}.share", PERCENT_FORMAT) for name in _RATE_METRICS),
        build_column("Sentiment at the start", "sentiment.start", SENTIMENT_FORMAT),
        build_column("Sentiment at the end", "sentiment.end", SENTIMENT_FORMAT),
        build_column(METRIC_LABELS["top_topic"].label, "top_topic", None, 24),
        build_column("Latency p50 (ms)", "latency.p50_ms", COUNT_FORMAT),
        build_column("Latency p95 (ms)", "latency.p95_ms", COUNT_FORMAT),
    ]


def _get_nested_attribute(path: str, record: Any) -> CellValue:
    value: CellValue = reduce(lambda parent, name: parent and getattr(parent, name), path.split("."), record)
    return value


def _build_limit_column(report: OperationsReport) -> list[Column[Quality]]:
    column = Column[Quality](
        "Read limit", lambda quality: _READ_LIMIT_NOTE if quality.is_limited else "", width=32
    )
    return [column] if report.project.is_limited else []


def _list_rates(quality: Quality) -> Iterator[tuple[str, Rate | None]]:
    yield from ((METRIC_LABELS[name].label, getattr(quality, name)) for name in _RATE_METRICS)
    sentiment = quality.sentiment
    yield "Sentiment improved", sentiment.improved if sentiment else None
    yield "Sentiment worsened", sentiment.worsened if sentiment else None


def _build_rate_columns(title: str) -> list[Column[RateRow]]:
    def build_column(title: str, name: str, number_format: str) -> Column[RateRow]:
        missing = None if name == "share" else ""
        return Column(title, lambda row: getattr(row[2], name, missing), number_format, 15)

    return [
        Column(
            "Agent",
            lambda row: get_display_name(row[0]) + (" (hit the read limit)" * row[0].is_limited),
            width=26,
        ),
        Column(title, lambda row: row[1], width=44),
        build_column("Share", "share", PERCENT_FORMAT),
        build_column("Count", "count", COUNT_FORMAT),
        build_column("Out of", "of", COUNT_FORMAT),
        build_column("95% from", "low", PERCENT_FORMAT),
        build_column("95% to", "high", PERCENT_FORMAT),
    ]


def _build_run_columns(zone: ZoneInfo) -> list[Column[PeriodRun]]:
    return [
        Column(
            "Started",
            lambda run: run.started_at.astimezone(zone).replace(tzinfo=None),
            "d mmm yyyy hh:mm",
            19,
        ),
        Column("Agent", lambda run: run.agent, width=24),
        Column("Suite", lambda run: run.suite, width=24),
        Column("Why", lambda run: run.reason),
        Column("Verdict", lambda run: run.verdict),
        Column("Scenarios", lambda run: run.scenarios, COUNT_FORMAT),
        Column("Passed", lambda run: run.passed, COUNT_FORMAT),
        Column("Began to fail", lambda run: ", ".join(run.began_to_fail), width=40),
        Column("Run", lambda run: run.id, width=28),
    ]


def _write_notes(sheet: Sheet, report: OperationsReport) -> None:
    made_at = report.made_at.astimezone(ZoneInfo(report.timezone))
    rows = [
        (
            "This report",
            f"{report.id}, made {report.trigger.replace('_', ' ')} on {made_at:%-d %B %Y, %H:%M %Z}.",
        )
    ]
    rows += [(metric.label, metric.meaning) for metric in METRIC_LABELS.values()]
    for quality in (report.project, *report.agents):
        missing = [
            (METRIC_LABELS[name].label, reason)
            for name, reason in quality.not_measured.items()
            if name in METRIC_LABELS
        ]
        notes = [f"{label}: not measured. {reason}" for label, reason in missing] if quality.calls else []
        rows += [(get_display_name(quality), note) for note in (*notes, *quality.notes)]
    subject_column = Column[tuple[str, str]]("About", lambda row: row[0], width=44)
    sheet.write_table([subject_column, Column("Note", lambda row: row[1], width=120)], rows)


def _insert_call_chart(book: Any, sheet: Sheet, report: OperationsReport) -> None:

    if not report.project.calls:
        return
    days = len(report.trend)
    chart = book.add_chart({"type": "column"})
    cells = {"categories": ["By day", 1, 0, days, 0], "values": ["By day", 1, 1, days, 1]}
    chart.add_series(cells | {"fill": {"color": "#5B6CDB"}, "gap": 40})
    chart.set_title({"name": "Calls handled, by day", "name_font": {"size": 12, "color": TEXT_COLOR}})
    chart.set_legend({"none": True})
    chart.set_x_axis({"date_axis": True, "num_format": "d mmm", "major_unit": 7, "major_unit_type": "days"})
    chart.set_y_axis(
        {"min": 0, "line": {"none": True}, "major_gridlines": {"visible": True, "line": {"color": "#E4E7EC"}}}
    )
    chart.set_chartarea({"border": {"none": True}})
    chart.set_size({"width": 1100, "height": 280})
    sheet.worksheet.insert_chart(sheet.row + 1, 0, chart)
