"""Run results for CI: one outcome per scenario, rendered as JUnit XML or as Markdown for a pull request.

In Markdown, text from a suite or an agent appears only in code spans and blocks. Only there do GitHub
and GitLab ignore mentions, issue numbers and bare URLs; backslash escapes do not disable those.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC
from io import StringIO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.console import Console, RenderableType

from rig.record import Call, Finding, Run
from rig.record.judgement import BEST_TO_WORST, Verdict
from rig.record.metrics import LoadResult
from rig.record.run import Changes, ScenarioResult
from rig.report.call import describe_call
from rig.report.formatting import format_count, sanitize_text
from rig.report.history import format_commit
from rig.report.run import describe_load, describe_metrics
from rig.text.formatting import join_truncated, truncate_text

_MAX_EXAMPLES = 3
_MAX_REASON_LENGTH = 300
_TEXT_WIDTH = 110


@dataclass(frozen=True)
class ScenarioOutcome:
    result: ScenarioResult
    calls: list[Call]

    @property
    def is_known_failure(self) -> bool:
        return self.result.verdict == "warn" and (self.result.note or "").startswith("a known failure")

    @property
    def is_clean(self) -> bool:
        return self.result.verdict == "pass" and not self.result.note

    @property
    def finding(self) -> Finding | None:
        """The first finding whose severity equals the verdict, or else the most severe one."""
        findings = [finding for call in self.calls for finding in call.findings]
        return max(
            findings,
            key=lambda finding: (
                finding.severity == self.result.verdict,
                BEST_TO_WORST.index(finding.severity),
            ),
            default=None,
        )

    @property
    def reason(self) -> str:
        """A one-line explanation of the verdict."""
        finding = self.finding
        parts = self.result.note, f"{finding.kind}: {finding.message}" if finding else None
        return to_single_line("; ".join(filter(None, parts)) or self.result.verdict)

    def format_evidence(self, max_characters: int, *, with_transcript: bool) -> str:
        """Render one call for each distinct failure, worst first."""
        calls_by_signature: dict[object, list[Call]] = defaultdict(list)
        for call in sorted(self.calls, key=lambda call: -BEST_TO_WORST.index(call.verdict)):
            if call.verdict != "pass":
                calls_by_signature[
                    call.verdict, frozenset((finding.kind, finding.step) for finding in call.findings)
                ].append(call)
        examples = [calls[0] for calls in calls_by_signature.values()][:_MAX_EXAMPLES]
        parts = [to_single_line(self.result.note)] if self.result.note else []
        for call in examples:
            rendered = render_as_text(describe_call(call, with_transcript=with_transcript))
            parts.append(_truncate_middle(rendered, max_characters // len(examples)))
        if len(self.calls) > 1 and examples:
            passed = sum(call.verdict == "pass" for call in self.calls)
            omitted_count = len(self.calls) - passed - len(examples)
            parts.append(
                f"Of {format_count(len(self.calls), 'call')}, {passed:,} passed with no finding."
                + f" Not shown: {omitted_count:,} more with findings." * bool(omitted_count)
            )
        return "\n\n".join(parts)


def get_scenario_outcomes(run: Run) -> list[ScenarioOutcome]:
    calls = defaultdict(list)
    for call in run.calls:
        calls[call.scenario, call.scenario_hash if call.origin else None].append(call)
    # Imported calls are named after their files, so two can share a scenario id.
    return [
        ScenarioOutcome(result, calls[result.id, None] or calls[result.id, result.hash])
        for result in run.scenarios
    ]


def describe_interruption(run: Run | None, error_message: str | None) -> str | None:
    """Return why the run did not finish, or None. `error_message` is the error that stopped the command."""
    if run and run.status != "finished":
        return (
            f"The run was interrupted after {format_count(len(run.calls), 'call')}. {error_message or ''}"
        ).strip()
    return error_message


def render_as_text(*parts: RenderableType) -> str:
    """Render `parts` as the terminal does, without colour."""
    text = StringIO()
    Console(file=text, width=_TEXT_WIDTH, force_terminal=False, color_system=None, highlight=False).print(
        *parts
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def to_single_line(text: str) -> str:
    return truncate_text(
        sanitize_text(" ".join(text.split())[: _MAX_REASON_LENGTH + 1]).plain, _MAX_REASON_LENGTH
    )


def _truncate_middle(text: str, max_length: int) -> str:
    """Keep the start and the end, since a call's findings follow its transcript."""
    if len(text) <= max_length:
        return text
    start, end = text[: max_length // 2].rpartition("\n")[0], text[-max_length // 2 :].partition("\n")[2]
    return f"{start}\n  […]\n{end}"


RUN_TEST_CASE_NAME = "(the run)"

_NOT_CALLED_MESSAGE = "The run was interrupted before this scenario had a result."
_MAX_JUNIT_EVIDENCE_LENGTH = 20_000
_MAX_JUNIT_TOTAL_LENGTH = 6_000_000  # characters, which keeps the file under GitLab's 30 MB
_MAX_TRANSCRIPTS = 200
_INVALID_XML_CHARACTERS = re.compile(
    "[\ufffe\uffff]"
)  # invalid in XML, like the control characters that `sanitize_text` escapes


def render_junit_xml(run: Run | None, error_message: str | None = None) -> str:
    """`error_message` is the error that stopped the command. If `run` is None, it is the only content."""
    name = run.suite if run else "voicerig"
    root = Element("testsuites", name=_sanitize_xml_text(name))
    suite = SubElement(root, "testsuite", name=_sanitize_xml_text(name))
    if run:
        _add_run(suite, run)
    if unfinished := describe_interruption(run, error_message):
        case = _add_element(suite, "testcase", classname=name, name=RUN_TEST_CASE_NAME, time="0")
        _add_element(case, "error", unfinished, type="unfinished", message=to_single_line(unfinished))
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        root.attrib[attribute] = suite.attrib[attribute] = str(len(suite.findall(path)))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    duration_s = (run.ended_at - run.started_at).total_seconds() if run and run.ended_at else 0
    root.attrib["time"] = suite.attrib["time"] = f"{duration_s:.3f}"
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}'


def _add_run(suite: Element, run: Run) -> None:
    suite.set("timestamp", f"{run.started_at.astimezone(UTC):%Y-%m-%dT%H:%M:%S}")
    properties = SubElement(suite, "properties")
    for name in ("id", "verdict", "agent", "transport", "seed", "commit", "label"):
        if (value := getattr(run, name)) is not None:
            _add_element(properties, "property", name=f"rig.{name}", value=str(value))
    if run.load:
        _add_limits(suite, run, run.load)
    else:
        _add_scenarios(suite, run)
    if run.notes:
        _add_element(suite, "system-out", "\n".join(run.notes))


def _add_limits(suite: Element, run: Run, load: LoadResult) -> None:
    """Add a test case per limit. Limits decide a load test's verdict, and may allow some calls to fail."""
    evidence = render_as_text(*describe_load(load))
    for limit in load.limits:
        case = _add_element(suite, "testcase", classname=run.suite, name=limit.kind, time="0")
        if tag := {"fail": "failure", "not_checked": "error"}.get(limit.outcome):
            _add_element(case, tag, evidence, type=limit.kind, message=limit.reason)
        else:
            _add_element(case, "system-out", evidence)
    for coverage in load.incomplete_coverage:
        case = _add_element(suite, "testcase", classname=run.suite, name=coverage.kind, time="0")
        _add_element(case, "skipped", coverage.caption, type="not_checked", message=coverage.caption)
    if run.verdict == "error" and run.status == "finished" and load.rig_limit:
        case = _add_element(suite, "testcase", classname=run.suite, name="(the load)", time="0")
        _add_element(case, "error", evidence, type="rig_limit", message=load.rig_limit)


def _add_scenarios(suite: Element, run: Run) -> None:
    outcomes = get_scenario_outcomes(run)
    unclean_count = sum(not outcome.is_clean for outcome in outcomes)
    max_length = min(_MAX_JUNIT_EVIDENCE_LENGTH, _MAX_JUNIT_TOTAL_LENGTH // max(unclean_count, 1))
    for outcome in outcomes:
        evidence = outcome.format_evidence(max_length, with_transcript=unclean_count <= _MAX_TRANSCRIPTS)
        _add_scenario(suite, run, outcome, evidence)
    called = {outcome.result.id for outcome in outcomes}
    for name in (name for name in run.planned if name not in called):
        case = _add_element(suite, "testcase", classname=run.suite, name=name, time="0")
        _add_element(case, "skipped", _NOT_CALLED_MESSAGE, type="not_called", message=_NOT_CALLED_MESSAGE)


def _add_scenario(suite: Element, run: Run, outcome: ScenarioOutcome, evidence: str) -> None:
    duration_s = sum(call.ended.at_ms or 0 for call in outcome.calls) / 1000
    case = _add_element(
        suite, "testcase", classname=run.suite, name=outcome.result.id, time=f"{duration_s:.3f}"
    )
    verdict, finding = outcome.result.verdict, outcome.finding
    # GitLab shows an element's text but not its `message`, so the text must be self-contained.
    if verdict in ("fail", "error"):
        tag = "failure" if verdict == "fail" else "error"
        _add_element(case, tag, evidence, type=finding.kind if finding else verdict, message=outcome.reason)
    elif outcome.is_known_failure:
        _add_element(case, "skipped", evidence, type="known_failure", message=outcome.reason)
    elif evidence:
        _add_element(case, "system-out", evidence)


def _add_element(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: _sanitize_xml_text(value) for name, value in attributes.items()})
    element.text = _sanitize_xml_text(text)
    return element


def _sanitize_xml_text(text: str) -> str:
    # Jenkins and GitLab interpret [[ATTACHMENT|path]] in test output, and an agent could say that.
    return re.sub(r"\[(?=\[[A-Z])", "[ ", _INVALID_XML_CHARACTERS.sub("\ufffd", sanitize_text(text).plain))


MAX_MARKDOWN_BYTES = 60_000
"""A GitHub comment holds at most 65,536 characters."""

_MAX_MARKDOWN_EVIDENCE_LENGTH = 3000
_MAX_DETAILED_SCENARIOS = 20
_MAX_NAMES = 15
_MAX_NOTES = 5
_VERDICT_EMOJI = {"fail": "❌", "error": "🛠️", "warn": "⚠️", "pass": "✅"}
_VERDICT_PHRASES: dict[Verdict, str] = {
    "fail": "failed",
    "error": "hit the rig's own error",
    "warn": "passed with warnings",
    "pass": "passed",
}


def render_markdown_summary(run: Run | None, error_message: str | None = None) -> str:
    """`error_message` is the error that stopped the command. If `run` is None, it is the only content."""
    unfinished = describe_interruption(run, error_message)
    if not run:
        return (
            f"## {_VERDICT_EMOJI['error']} No calls were made\n\n{_format_code_block(error_message)}"
            if error_message
            else "## Nothing to call"
        )
    outcomes = sorted(
        get_scenario_outcomes(run), key=lambda outcome: list(_VERDICT_EMOJI).index(outcome.result.verdict)
    )
    head = list(_render_header(run, outcomes, unfinished))
    tail = [*(_render_changes(run.changes) if run.changes else ()), *_render_metrics(run)]
    if passed := [outcome.result.id for outcome in outcomes if outcome.is_clean]:
        tail.append(f"{_VERDICT_EMOJI['pass']} Passed: {_format_names(passed)}")
    tail.append(_render_provenance(run))
    remaining_bytes = MAX_MARKDOWN_BYTES - _count_bytes(*head, *tail) - 200
    body = _render_outcomes([outcome for outcome in outcomes if not outcome.is_clean], remaining_bytes)
    return "\n\n".join([*head, *body, *tail])


def _render_header(run: Run, outcomes: list[ScenarioOutcome], unfinished: str | None) -> Iterator[str]:
    verdict = "error" if unfinished and run.verdict != "fail" else run.verdict
    yield (
        f"## {_VERDICT_EMOJI[verdict]} {_format_code_span(run.suite)} "
        f"{_VERDICT_PHRASES[verdict] if not unfinished else 'did not finish'}"
    )
    verdicts = Counter(outcome.result.verdict for outcome in outcomes if not outcome.is_known_failure)
    count_phrases = [
        f"{verdicts[name]:,} {phrase}" for name, phrase in _VERDICT_PHRASES.items() if name in verdicts
    ]
    if known_failure_count := len(outcomes) - verdicts.total():
        count_phrases.append(format_count(known_failure_count, "known failure"))
    if outcomes:
        totals = f"{format_count(len(outcomes), 'scenario')} in {format_count(len(run.calls), 'call')}"
        yield f"{totals}: {', '.join(count_phrases)}."
    if run.load:
        yield _format_code_block("\n".join(map(render_as_text, describe_load(run.load))))
    if notes := [*filter(None, [unfinished]), *map(to_single_line, run.notes[:_MAX_NOTES])]:
        yield _format_code_block("\n".join(notes))


def _render_outcomes(outcomes: list[ScenarioOutcome], remaining_bytes: int) -> Iterator[str]:
    """Fit outcomes into `remaining_bytes`: first with evidence, then one line each, then only a count."""
    for shown_count, outcome in enumerate(outcomes):
        emoji, name = _VERDICT_EMOJI[outcome.result.verdict], _format_code_span(outcome.result.id)
        part = f"{emoji} {name}: {_format_code_span(outcome.reason)}"
        if shown_count < _MAX_DETAILED_SCENARIOS and outcome.finding:
            detailed = f"### {emoji} {name}\n\n{_render_evidence(outcome)}"
            part = detailed if _count_bytes(detailed) < remaining_bytes - MAX_MARKDOWN_BYTES // 5 else part
        remaining_bytes -= _count_bytes(part)
        if remaining_bytes < 0:
            yield (
                f"…and {len(outcomes) - shown_count:,} more that did not simply pass. "
                "`rig show` has them all."
            )
            return
        yield part


def _render_evidence(outcome: ScenarioOutcome) -> str:
    findings = _format_code_block(
        outcome.format_evidence(_MAX_MARKDOWN_EVIDENCE_LENGTH, with_transcript=False)
    )
    if outcome.result.verdict != "fail" or not any(call.turns for call in outcome.calls):
        return findings
    with_transcript = _format_code_block(
        outcome.format_evidence(_MAX_MARKDOWN_EVIDENCE_LENGTH, with_transcript=True)
    )
    return f"{findings}\n\n<details><summary>The conversation</summary>\n\n{with_transcript}\n\n</details>"


def _render_changes(changes: Changes) -> Iterator[str]:
    yield "### Since the run before"
    lines = [
        f"- {change_kind.replace('_', ' ').capitalize()}: {_format_names(names)}"
        for change_kind, names in changes
        if names
    ]
    yield "\n".join(lines) or "No scenario began to fail, recovered or is new."


def _render_metrics(run: Run) -> Iterator[str]:
    if metrics := render_as_text(*describe_metrics(run)):
        yield from ("### Figures", _format_code_block(metrics))


def _render_provenance(run: Run) -> str:
    fields: dict[str, str | None] = {
        "Run": run.id,
        "agent": run.agent,
        "over": run.transport,
        "seed": str(run.seed),
    }
    fields |= {"commit": format_commit(run.commit, run.dirty), "label": run.label}
    fields |= {"profile": run.profile.name if run.profile else None}
    return ", ".join(f"{name} {_format_code_span(value)}" for name, value in fields.items() if value) + "."


def _format_names(names: Sequence[str]) -> str:
    return join_truncated([_format_code_span(name[:80]) for name in names], _MAX_NAMES)


def _format_code_span(text: str) -> str:
    return "`{}`".format(to_single_line(text).replace("`", "'") or " ")


def _format_code_block(text: str) -> str:
    """Use an indented block, since the content could close a fenced one."""
    return "\n".join(
        f"    {line}".rstrip()
        for line in sanitize_text(text[: 2 * _MAX_MARKDOWN_EVIDENCE_LENGTH]).plain.splitlines()
    )


def _count_bytes(*parts: str) -> int:
    return sum(len(part.encode()) + 2 for part in parts)
