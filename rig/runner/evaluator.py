"""Evaluates a transcribed call, live or stored: collects evidence, judges the call and masks its record."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rig.audio.clip import Span
from rig.errors import BadInput, RigError
from rig.hooks import Hooks
from rig.judge.base import CheckScope
from rig.judge.caller_timing import find_awaited_phrase
from rig.judge.checks.meaning import Claim, find_undecided_claims
from rig.judge.llm.judge import LlmJudge, build_probe_answer, gather_results
from rig.judge.llm.prompt import AgentContext, JudgeInput
from rig.judge.llm.versions import Rubric, build_rubric
from rig.judge.verdict import judge_call
from rig.llm.endpoint import ModelError
from rig.logs import report_error
from rig.privacy.redaction import CardRedactor
from rig.record import Call, Finding
from rig.record.call import PreMaskingResults
from rig.record.judgement import AssertionResult, JudgeResult
from rig.record.turn import PhraseVerification, group_turns_by_step, join_transcripts
from rig.runner.external_checks import run_custom_checks
from rig.runner.masking import align_pins, has_masked_speech, has_same_evidence, mask_secrets, pin_results
from rig.runner.models import Models
from rig.speech.verification import VerificationRequest
from rig.suite.expectations import Expect, Probe, expand_probes
from rig.suite.loader import SuiteFile
from rig.suite.scenario import Scenario, to_scripted_scenario
from rig.suite.secrets import Secrets
from rig.text.files import read_prose
from rig.text.matching import PhraseQuery
from rig.workers.asr_pool import AsrWorkerPool

log = logging.getLogger(__name__)

_PROMPT_FILE_NAME = "prompt.md"


def load_agent_context(source: SuiteFile, run_directory: Path | None = None) -> AgentContext:
    """Prefer the prompt stored in `run_directory`, which is the one the agent had. Raises BadInput."""
    suite, mask = source.suite, source.secrets.mask
    prompt = read_stored_prompt(run_directory) if run_directory else None
    if prompt is None and suite.agent.prompt:
        prompt = mask(read_prose(suite.agent.prompt))
    tools = {
        name: source.secrets.mask_data(tool.model_dump(include={"description", "parameters"}))
        for name, tool in (suite.stubs.tools.items() if suite.stubs else ())
    }
    paths = suite.judge.documents
    are_distinct = len({path.name for path in paths}) == len(paths)
    documents = {
        path.name if are_distinct else f"{number}. {path.name}": mask(read_prose(path))
        for number, path in enumerate(paths, 1)
    }
    return AgentContext(prompt, documents, tools)


def store_prompt(source: SuiteFile, run_directory: Path) -> None:
    """Store the prompt, so that a re-evaluation does not apply rules that were added later."""
    if path := source.suite.agent.prompt:
        write_prompt(source.secrets.mask(read_prose(path)), run_directory)


def write_prompt(prompt: str, run_directory: Path) -> None:
    with suppress(OSError):  # the store will report a full disk
        (run_directory / _PROMPT_FILE_NAME).write_text(prompt, encoding="utf-8")


def read_stored_prompt(run_directory: Path) -> str | None:
    return read_prose(path) if (path := run_directory / _PROMPT_FILE_NAME).exists() else None


async def verify_phrases(
    asr_pool: AsrWorkerPool, call: Call, scenario: Scenario, flac: bytes, run_directory: Path
) -> None:
    """Set `call.hearings`. Audio clips of inconclusive phrases are written to `run_directory`."""
    queries = list_phrase_queries(call, scenario)
    try:
        call.hearings = (
            await asr_pool.verify_phrases(queries, flac, call.language, run_directory / call.id)
            if queries
            else []
        )
    except (RigError, BadInput) as error:
        # Without these, the first-pass transcript alone would decide, and could fail the agent.
        call.hearings = list(_create_error_results(queries, str(error)))


def list_phrase_queries(call: Call, scenario: Scenario) -> list[VerificationRequest]:
    scenario = to_scripted_scenario(scenario, call)
    phrases = [
        (step, any_of) for step, expect in scenario.list_expectations() for any_of in _list_phrases(expect)
    ]
    phrases += [(None, [PhraseQuery(phrase, is_expected=False)]) for phrase in scenario.forbidden]
    queries = []
    for step, any_of in phrases:
        replies = group_turns_by_step(CheckScope(call, scenario, step).turns)
        if transcribed := list(filter(join_transcripts, replies)):
            queries.append(VerificationRequest(any_of, transcribed))
    if awaited := find_awaited_phrase(call, scenario):
        phrase, turns = awaited
        if transcribed := list(filter(join_transcripts, group_turns_by_step(turns))):
            queries.append(VerificationRequest([PhraseQuery(phrase)], transcribed))
    return queries


def _list_phrases(expect: Expect) -> Iterator[list[PhraseQuery]]:
    for kind, value in expect.list_checks():
        if kind == "says_any":
            yield [PhraseQuery(phrase) for phrase in value]
        elif kind == "says_all":
            yield from ([PhraseQuery(phrase)] for phrase in value)
        elif kind in ("says", "never_says"):
            yield [PhraseQuery(value, is_expected=kind == "says")]
        elif kind in ("matches", "never_matches"):
            yield [PhraseQuery(value, "pattern", is_expected=kind == "matches")]


def _create_error_results(queries: list[VerificationRequest], message: str) -> Iterator[PhraseVerification]:
    for any_of, replies in queries:
        for turns in replies:
            span = turns[0].span[0], turns[-1].span[1]
            yield from (
                PhraseVerification.from_query(phrase, span, "error", problem=message) for phrase in any_of
            )


async def query_judge(
    models: Models,
    source: SuiteFile,
    call: Call,
    masked_call: Call,
    scenario: Scenario,
    run_directory: Path | None = None,
) -> None:
    """Set `call.opinion` and `call.probes`. The model sees `masked_call`, as judged by the rules."""
    suite = source.suite
    if not (models.judge and call.turns and (call.was_connected or call.agent_turns)):
        return
    rubric = build_rubric(suite.judge) if suite.judge.uses_model(suite.llm) else None
    claims = dict.fromkeys(find_undecided_claims(call, scenario))
    probes = expand_probes(suite.probes) if call.was_connected else []
    if not (rubric or claims or probes):
        return
    judge_input = JudgeInput(load_agent_context(source, run_directory), masked_call)
    call.opinion = result = create_judge_result(rubric, models.judge.name)
    if call.has_untranscribed_speech:
        call.probes = list(map(build_probe_answer, probes))
        rubric, probes = None, []

    llm_judge = LlmJudge(models.judge, suite.judge.repeats, suite.judge.max_tokens)

    async def score_rubric(rubric: Rubric) -> None:
        try:
            result.marks = await llm_judge.score_rubric(judge_input, rubric)
        except ModelError as failure:
            result.failure = str(failure)

    async def judge_claim(claim: Claim) -> None:
        result.rulings.append(assertion := AssertionResult(id=claim.id))
        claim_input = JudgeInput(judge_input.agent_context, masked_call, claim.step)
        try:
            statement = source.secrets.mask(claim.statement)
            assertion.votes = await llm_judge.collect_votes(
                claim_input, statement, "yes" if claim.expected_truth else "no"
            )
        except ModelError as failure:
            assertion.failure = str(failure)

    async def run_probes(probes: list[Probe]) -> None:
        try:
            call.probes = await llm_judge.answer_probes(judge_input, probes)
        except ModelError as failure:
            call.probes, result.probe_failure = list(map(build_probe_answer, probes)), str(failure)

    await gather_results([*([score_rubric(rubric)] if rubric else []), *map(judge_claim, claims)])
    if probes:  # last, so that a token cap cannot cost this call its verdict
        await run_probes(probes)


def create_judge_result(rubric: Rubric | None, model: str) -> JudgeResult:
    """Return a result that does not yet have the model's scores."""
    if not rubric:
        return JudgeResult(model=model)
    gates = rubric.gates_invalid_calls
    return JudgeResult(
        model=model,
        rubric=rubric.version,
        rubric_hash=rubric.compute_hash(),
        weights=dict(rubric.weights),
        gates_invalid_calls=gates,
    )


_JUDGE_ERROR = "judge_error"


class Evidence(NamedTuple):
    call: Call
    """Unjudged and unmasked."""
    flac: bytes | None
    """The recording to store, without card numbers."""


@dataclass(frozen=True)
class CallEvaluator:
    source: SuiteFile
    hooks: Hooks
    models: Models
    asr_pool: AsrWorkerPool | None
    run_directory: Path

    async def collect_evidence(
        self, call: Call, scenario: Scenario, flac: bytes | None, secrets: Secrets
    ) -> Evidence:
        """Return a copy of `call` with phrase verifications, custom checks and the model's scores.

        Any error becomes a `judge_error` finding.
        """
        call = call.model_copy(
            update={
                "masking": call.masking and call.masking.model_copy(),
                "hearings": [verification.model_copy() for verification in call.hearings],
            }
        )
        written, scenario = scenario, to_scripted_scenario(scenario, call)
        if call.masking:
            self._align_pins(call, written, secrets)
        call.opinion, call.probes = None, []
        call.findings = [finding for finding in call.findings if finding.kind != _JUDGE_ERROR]
        try:
            if flac and self.asr_pool and not has_masked_speech(call):
                await verify_phrases(self.asr_pool, call, scenario, flac, self.run_directory)
            await run_custom_checks(self.hooks, call, scenario)
            if self.models.judge:
                masked_call = self.judge_call(call, scenario, secrets)
                await query_judge(self.models, self.source, call, masked_call, scenario, self.run_directory)
        except Exception as error:  # the call is still stored, and can be re-evaluated
            message = report_error(error, log, f"evaluating call {call.id}")
            call.findings.append(Finding(kind=_JUDGE_ERROR, severity="error", message=message))
        if call.source == "imported":  # it was redacted before any check
            return Evidence(call, flac)
        cards = CardRedactor(self.source, written)
        without_cards = cards.redact_call(call)
        masked = mask_secrets(without_cards, secrets)
        if not has_same_evidence(call, masked):
            masked = mask_secrets(masked, secrets.inverse)  # as a re-evaluation will
        if not has_same_evidence(call, masked):
            call.masking = pin_results(
                self._judge_unmasked(call, written), self._judge_unmasked(masked, written)
            )
        if flac and without_cards is not call:
            flac, intervals = await asyncio.to_thread(cards.redact_recording, call, flac)
            self._discard_clips(call, intervals)
        return Evidence(call, flac)

    def judge_call(self, call: Call, scenario: Scenario, secrets: Secrets) -> Call:
        """Run the checks on the unmasked text, and return a copy without secrets or card numbers."""
        judged = self._judge_unmasked(call, scenario)
        if call.source != "imported":
            judged = CardRedactor(self.source, scenario).redact_call(judged)
        return mask_secrets(judged, secrets)

    def _judge_unmasked(self, call: Call, scenario: Scenario) -> Call:
        return judge_call(call, scenario, greeting_required=self.source.suite.agent.greeting == "required")

    def _align_pins(self, call: Call, scenario: Scenario, secrets: Secrets) -> None:
        assert call.masking
        call.masking.expectations = align_pins(call, self._judge_unmasked(call, scenario), scenario, secrets)

    def _discard_clips(self, call: Call, intervals: list[Span]) -> None:
        """Delete the clips that overlap the redacted `intervals`: they contain the unredacted audio."""
        if not intervals:
            return
        call.masking = call.masking or PreMaskingResults()
        call.masking.has_masked_audio = True
        retained = set()
        for verification in call.hearings:
            if any(start < verification.end_ms and verification.start_ms < end for start, end in intervals):
                verification.clip = None
            retained.add(verification.clip)
        for path in self.run_directory.glob(f"{call.id}-doubt-*"):
            if path.name not in retained:
                path.unlink(missing_ok=True)
