"""Lint diagnostics, and their aggregation into a score per axis."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from rig.record.judgement import AXES, Axis, Highlight, LintLevel, Passage

_HALF_SCORE_WEIGHT = 2.0


class HasSpan(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


@dataclass(frozen=True)
class Span:
    start: int
    end: int


@dataclass(frozen=True)
class Diagnostic:
    axis: Axis
    kind: str
    span: HasSpan
    weight: float
    message: str
    suggestion: str
    other_span: HasSpan | None = None


class DiagnosticCollector:
    """Collects the diagnostics for one text. Of overlapping spans on one axis, the first is retained."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._line_offsets = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text))]
        self._covered: dict[Axis, bytearray] = {axis: bytearray(len(text)) for axis in AXES}
        self._highlights: list[Highlight] = []

    def add_diagnostics(self, level: LintLevel, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            covered, start, end = self._covered[diagnostic.axis], diagnostic.span.start, diagnostic.span.end
            if any(covered[start:end]):
                continue
            covered[start:end] = b"\1" * (end - start)
            highlight = Highlight(
                **dict(self._build_passage(diagnostic.span)),
                axis=diagnostic.axis,
                kind=diagnostic.kind,
                level=level,
                weight=round(diagnostic.weight, 2),
                message=diagnostic.message,
                suggestion=diagnostic.suggestion,
                other=self._build_passage(diagnostic.other_span) if diagnostic.other_span else None,
            )
            self._highlights.append(highlight)

    def get_highlights(self) -> list[Highlight]:
        return sorted(self._highlights, key=lambda highlight: highlight.start)

    def compute_scores(self) -> dict[Axis, float]:
        """Map each axis's total weight to a score in [0, 1) that reaches 0.5 at `_HALF_SCORE_WEIGHT`."""
        total_weights = {
            axis: sum(highlight.weight for highlight in self._highlights if highlight.axis == axis)
            for axis in AXES
        }
        return {
            axis: round(weight / (weight + _HALF_SCORE_WEIGHT), 3) for axis, weight in total_weights.items()
        }

    def _build_passage(self, span: HasSpan) -> Passage:
        start, end = span.start, span.end
        line = bisect_right(self._line_offsets, start)
        column = start - self._line_offsets[line - 1] + 1
        return Passage(start=start, end=end, line=line, column=column, text=self._text[start:end])
