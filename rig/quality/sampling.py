"""Running the LLM judge over the sample of production calls."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any

from rig.config import FILE_NAME, Settings
from rig.config.quality import QualitySettings
from rig.errors import BadInput
from rig.judge.llm.judge import gather_results
from rig.llm.client import ModelClient, TokenBudget
from rig.llm.endpoint import ModelError
from rig.production.classification import classify_calls, compute_text_checksum
from rig.production.runs import load_expectations
from rig.quality.assessment import AssessmentConfig, UnjudgeableCallError, check_answer_support, classify_call
from rig.record.quality import AssessmentProgress
from rig.runner.models import DEFAULT_CONCURRENCY, create_model
from rig.store.quality import PendingJudgement, find_calls_to_judge, save_judgement
from rig.store.store import Store
from rig.suite.loader import SuiteFile


def assess_calls(
    store: Store,
    settings: Settings,
    since: datetime | None = None,
    until: datetime | None = None,
    *,
    progress: Callable[[str], None] = lambda text: None,
) -> AssessmentProgress:
    """Judge up to `judge_limit` sampled calls with missing or stale results. Does nothing without a model."""
    if not settings.quality.has_model:
        return AssessmentProgress()

    classify_calls(store, settings.quality, since, until, progress)
    try:
        return SampleJudge(store, settings.quality, progress).judge_sample(since, until)
    except BadInput as error:
        return AssessmentProgress(problem=str(error))


_MAX_UNJUDGEABLE_CALLS = 10
"""After this many unjudgeable calls and no success, the model is assumed to be at fault."""


def _load_judge_suite(settings: QualitySettings) -> SuiteFile:
    if not settings.llm:
        return load_expectations(settings.suite).source
    text = json.dumps({"name": "quality", "llm": settings.llm.model_dump(exclude_none=True)})
    try:
        return load_expectations(Path(FILE_NAME), text).source
    except BadInput as error:
        raise BadInput(str(error).replace(f"{FILE_NAME}:1:", f"{FILE_NAME}, under [quality.llm]:")) from None


class SampleJudge:
    """One pass over the sample. Raises BadInput if the settings are invalid."""

    def __init__(self, store: Store, settings: QualitySettings, progress: Callable[[str], None]) -> None:
        self._store, self._config, self._progress = store, AssessmentConfig(settings), progress
        source = _load_judge_suite(settings)
        self._suite, self._mask = source.suite, source.secrets.mask
        self._result = AssessmentProgress()
        self._unjudgeable: list[tuple[PendingJudgement, dict[str, Any]]] = []
        self._last_error = ""

    def judge_sample(self, since: datetime | None, until: datetime | None) -> AssessmentProgress:
        asyncio.run(self._judge_all(since, until))
        error_message = self._result.problem or self._config.get_document_error(None)
        return self._result.model_copy(update={"problem": error_message and self._mask(error_message)})

    async def _judge_all(self, since: datetime | None, until: datetime | None) -> None:
        config, assessed = self._config, self._result
        if not (llm := self._suite.get_llm("judge")):
            raise BadInput(
                f"{config.settings.suite} has no `llm`. Add one, or use [quality.llm] in rig.toml."
            )
        model = create_model(llm, self._store.home, TokenBudget(llm.token_cap), DEFAULT_CONCURRENCY["judge"])
        cache_keys = self._mask(model.name), config.topics_hash, config.documents_hashes
        limit = config.settings.judge_limit
        pending_calls, assessed.waiting = find_calls_to_judge(
            self._store, config.sample, *cache_keys, since, until, limit
        )
        queue = iter(pending_calls)

        async def run_worker() -> None:
            while not assessed.problem and (pending_call := next(queue, None)):
                try:
                    await self._judge_call(model, pending_call)
                except ModelError as failure:
                    assessed.problem = f"The model {failure}."
                self._progress(
                    f"Judging the sample: {assessed.judged:,} of {len(pending_calls):,} calls done"
                )

        async with aclosing(model):
            await gather_results(run_worker() for _ in range(model.concurrency))
        if assessed.judged:  # the model works, so unjudgeable calls are not retried
            for pending_call, judgement in self._unjudgeable:
                self._save_judgement(pending_call, judgement)
        elif self._unjudgeable:
            assessed.problem = assessed.problem or self._last_error

    async def _judge_call(self, model: ModelClient, pending: PendingJudgement) -> None:
        call, max_tokens = self._store.load_call(pending.call_id), self._suite.judge.max_tokens
        if (
            compute_text_checksum(turn.text for turn in call.turns) != pending.transcript_hash
        ):  # replaced or erased since the query
            return
        config, previous = self._config, pending.judgement
        judgement = previous | {"model": self._mask(model.name)}

        async def apply_result(request: Awaitable[dict[str, Any]], **defaults: str | None) -> None:
            judgement.update(defaults)
            try:
                judgement.update(await request)
            except UnjudgeableCallError as failure:
                self._last_error = f"The model {failure}."

        if previous.get("topics_basis") != config.topics_hash or previous["topic"] is None:
            request = classify_call(model, call, config.topics, max_tokens)
            await apply_result(request, topics_basis=config.topics_hash, topic=None)
        documents = config.get_documents(pending.agent)
        if documents and (
            previous.get("documents_basis") != documents.content_hash or previous["supported"] is None
        ):
            request = check_answer_support(model, call, documents, max_tokens)
            await apply_result(
                request, documents_basis=documents.content_hash, supported=None, unsupported=None
            )
        if judgement["topic"] is not None and not (documents and judgement["supported"] is None):
            self._save_judgement(pending, judgement)
            self._result.judged += 1
            return
        self._unjudgeable.append((pending, judgement))
        if len(self._unjudgeable) >= _MAX_UNJUDGEABLE_CALLS and not self._result.judged:
            self._result.problem = self._last_error

    def _save_judgement(self, pending: PendingJudgement, judgement: dict[str, Any]) -> None:
        save_judgement(self._store, pending.number, pending.transcript_hash, judgement)
        self._result.waiting -= 1
