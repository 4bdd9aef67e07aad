"""Uses of the judge's model outside a run: calibration on labelled calls, and analysis of a comparison."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from rig.analysis.compare import build_llm_summary
from rig.analysis.intervals import compute_agreements
from rig.api.rerun import load_stored_suite
from rig.errors import BadInput
from rig.judge.llm.calibration_case import (
    CalibrationEvaluator,
    LabelledSet,
    build_labelled_call,
    load_labelled_set,
)
from rig.judge.llm.judge import LlmJudge
from rig.judge.llm.prompt import AgentContext, JudgeInput
from rig.judge.llm.versions import build_rubric
from rig.llm.client import TokenBudget
from rig.llm.endpoint import ModelError
from rig.observer import Observer
from rig.record import Run
from rig.record.comparison import Analysis, Comparison
from rig.record.judgement import Calibration, CalibrationCase
from rig.runner.evaluator import load_agent_context, read_stored_prompt
from rig.runner.models import DEFAULT_CONCURRENCY, create_model, open_models
from rig.runner.preflight import validate_llm, validate_models
from rig.store.store import Store
from rig.suite.agent import Llm, merge_llm_settings
from rig.suite.expectations import ALL_STARTERS, Judge, Probe, expand_probes
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.parser import Document
from rig.suite.secrets import Secrets
from rig.text.files import read_prose

DEFAULT_LABELLED_SET = Path(__file__).parents[1] / "judge" / "llm" / "calibration_set" / "calls.yaml"

_MIN_REPEATS = 3


async def calibrate_async(
    labels: str | Path | None = None,
    *,
    suite: str | Path | None = None,
    url: str | None = None,
    model: str | None = None,
    repeats: int | None = None,
    home: str | Path | None = None,
    observer: Observer | None = None,
) -> Calibration:
    """Measure the judge of `suite`, or the model at `url`, on a labelled set or the shipped one."""
    labelled, document = load_labelled_set(Path(labels) if labels else DEFAULT_LABELLED_SET)
    source = load_suite(Path(suite)) if suite else None
    llm, judge = _resolve_llm(source, url, model), source.suite.judge if source else Judge()
    secrets = source.secrets if source else Secrets({})
    probes = expand_probes([Probe(name=ALL_STARTERS), *(source.suite.probes if source else ())])
    repeats = repeats or max(judge.repeats, _MIN_REPEATS)
    with closing(Store(home)) as store:
        judge_inputs = list(_build_judge_inputs(labelled, document, source, store))
    async with aclosing(
        create_model(llm, store.home, TokenBudget(llm.token_cap), DEFAULT_CONCURRENCY["judge"])
    ) as judge_model:
        llm_judge, deciding_repeats = (
            LlmJudge(judge_model, repeats, judge.max_tokens),
            min(repeats, judge.repeats),
        )
        calibrator = CalibrationEvaluator(
            llm_judge, build_rubric(judge), {probe.name: probe for probe in probes}, deciding_repeats
        )
        _check_labels(calibrator, labelled, document)
        cases, failures = await _judge_all_calls(calibrator, labelled, judge_inputs, observer or Observer())
    return Calibration(
        set=str(labels or "planted faults"),
        description=labelled.description,
        model=judge_model.name,
        rubric=calibrator.rubric.version,
        repeats=repeats,
        calls=len(labelled.calls),
        failures=secrets.add_request(llm.url or "", {}).mask_data(failures),
        groups=compute_agreements(cases, lambda case: case.group),
        labels=compute_agreements(
            (case for case in cases if case.group != "statements"), lambda case: case.name
        ),
        quotes=calibrator.quote_counts.total(),
        quotes_found=calibrator.quote_counts[True],
        tokens=judge_model.tokens,
        cases=cases,
    )


def _resolve_llm(source: SuiteFile | None, url: str | None, model: str | None) -> Llm:
    try:
        overrides = Llm.model_validate(
            {name: value for name, value in (("base_url", url), ("model", model)) if value}
        )
    except ValidationError as error:
        raise BadInput(f"--url or --model: {error.errors()[0]['ctx']['error']}.") from None
    if source and not url:
        source.raise_validation_error(list(validate_models(source.suite, [], transcribe=True)))
    llm = merge_llm_settings(
        merge_llm_settings(source.suite.llm, source.suite.judge.llm) if source else None, overrides
    )
    if not (llm and llm.url):
        raise BadInput(
            "there is no judge to measure. Name a suite with `llm:` by --suite, or a server by --url."
        )
    for _, problem in validate_llm((), llm):
        raise BadInput(f"{problem} That goes under `llm:`, in a suite named by --suite.")
    return llm


def _build_judge_inputs(
    labelled: LabelledSet, document: Document, source: SuiteFile | None, store: Store
) -> Iterator[JudgeInput]:
    """Use the labelled set's prompt if it has one, and otherwise the context of the suite's agent."""
    try:
        labelled_context = (
            AgentContext(read_prose(labelled.prompt), tools=labelled.tools) if labelled.prompt else None
        )
    except BadInput as error:
        raise BadInput(document.format_error(("prompt",), str(error))) from error
    agent_context = labelled_context or (load_agent_context(source) if source else AgentContext())
    agent_context = replace(agent_context, tools=labelled.tools or agent_context.tools)
    load_calls = cache(lambda run_id: {call.id: call for call in store.load(run_id).calls})
    run_ids = set(store.run_ids())
    for index, (name, labelled_call) in enumerate(zip(labelled.names, labelled.calls, strict=True)):
        if not labelled_call.call:
            yield JudgeInput(agent_context, build_labelled_call(name, labelled_call))
            continue
        run_id = labelled_call.call.rpartition("-")[0]
        if run_id not in run_ids or not (call := load_calls(run_id).get(labelled_call.call)):
            problem = (
                f"there is no call {labelled_call.call!r} in {store.home}. "
                "Give a call's `id` from a run's JSON."
            )
            raise BadInput(document.format_error(("calls", index, "call"), problem))
        yield JudgeInput(
            replace(
                agent_context, prompt=read_stored_prompt(store.folder_of(run_id)) or agent_context.prompt
            ),
            call,
        )


def _check_labels(calibrator: CalibrationEvaluator, labelled: LabelledSet, document: Document) -> None:
    for index, labelled_call in enumerate(labelled.calls):
        for name, label in labelled_call.labels.items():
            if problem := calibrator.get_label_error(name, label):
                raise BadInput(document.format_error(("calls", index, "labels", name), problem))


async def _judge_all_calls(
    calibrator: CalibrationEvaluator,
    labelled: LabelledSet,
    judge_inputs: list[JudgeInput],
    observer: Observer,
) -> tuple[list[CalibrationCase], dict[str, str]]:
    names = labelled.names
    cases: dict[str, list[CalibrationCase]] = {}
    failures: dict[str, str] = {}
    pending = zip(names, labelled.calls, judge_inputs, strict=True)

    async def judge_pending_calls() -> None:
        for name, labelled_call, judge_input in pending:
            observer.preparing(f"Judging: {len(cases) + len(failures):,} of {len(names):,} calls done")
            try:
                cases[name] = await calibrator.evaluate_call(name, labelled_call, judge_input)
            except ModelError as failure:
                failures[name] = f"the judge {failure}"

    await asyncio.gather(*(judge_pending_calls() for _ in range(calibrator.llm_judge.model.concurrency)))
    return [case for name in names for case in cases.get(name, ())], failures


_INSTRUCTIONS = """\
You explain a comparison of test runs of a voice agent to the engineer who must decide what to ship. \
Run A is the baseline. In at most 120 words of plain prose, say what differs systematically between the \
runs, for which callers and scenarios, and what to look at first. Call a run worse or better only where the \
summary does. Use only figures that stand in the summary, as they stand there. Do not guess at causes."""
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


async def add_model_analysis(
    comparison: Comparison, store: Store, judged_run: Run | None, suite: Path | None = None
) -> Comparison:
    """Add an analysis by the model of `suite`, or else of `judged_run`. On failure, add a note instead."""
    source = load_suite(suite) if suite else None
    try:
        if not source and judged_run and not judged_run.imported:
            source = load_stored_suite(judged_run, store.load_suite_text(judged_run.id), {})
        outcome = await _generate_analysis(build_llm_summary(comparison), source, store.home)
    except BadInput as error:
        outcome = f"the run's suite cannot be read ({str(error).rstrip('.')})"
    if isinstance(outcome, Analysis):
        return comparison.model_copy(update={"analysis": outcome})
    note = f"No model wrote an analysis: {outcome}."
    return comparison.model_copy(update={"notes": [*comparison.notes, note]})


async def _generate_analysis(summary: str, source: SuiteFile | None, home: Path) -> Analysis | str:
    """Return the analysis, or the reason why there is none."""
    if not source:
        return "no local suite names one"
    async with open_models(source, home) as models:
        if not models.judge:
            return "the suite has no `llm`"
        try:
            answer = await models.judge.generate_response(
                _INSTRUCTIONS, [{"role": "user", "content": summary}], max_tokens=600
            )
        except ModelError as failure:
            return source.secrets.mask(f"the judge's model {failure}")
    text = source.secrets.mask(answer.text.strip())
    if not text or answer.is_truncated:
        return "the judge's model did not finish its answer"
    if invented := sorted(_extract_numbers(text) - _extract_numbers(summary)):
        return f"the judge's model gave a figure, {invented[0]:g}, that is not in the comparison"
    return Analysis(text=text, model=models.judge.name)


def _extract_numbers(text: str) -> set[float]:
    without_numbering = re.sub(r"(?m)^\s*\d+[.)] ", "", text)
    return set(map(float, _NUMBER.findall(re.sub(r"(?<=\d),(?=\d{3})", "", without_numbering))))
