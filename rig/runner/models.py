"""The language models of a run."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rig.llm.client import ModelClient, ResponseCache, TokenBudget
from rig.llm.endpoint import Endpoint
from rig.record.judgement import TokenUsage
from rig.suite.agent import Llm, merge_llm_settings
from rig.suite.loader import SuiteFile
from rig.wire.transport import get_tls_context

DEFAULT_CONCURRENCY = {"caller": 32, "judge": 4}


@dataclass(frozen=True)
class Models:
    caller: ModelClient | None = None
    judge: ModelClient | None = None

    def get_names(self) -> dict[str, str]:
        return {role: model.name for role, model in self._index_by_role().items()}

    def get_token_usage(self) -> dict[str, TokenUsage]:
        """Return the usage of each role that made a request."""
        return {
            role: model.tokens.model_copy()
            for role, model in self._index_by_role().items()
            if model.tokens != TokenUsage()
        }

    def _index_by_role(self) -> dict[str, ModelClient]:
        return {role: model for role, model in (("caller", self.caller), ("judge", self.judge)) if model}


@asynccontextmanager
async def open_models(source: SuiteFile, home: Path) -> AsyncIterator[Models]:
    """Nothing is imported or sent until a model is warmed up or queried."""
    suite = source.suite
    shared_budget = TokenBudget(suite.llm.token_cap if suite.llm else None)
    opened = {}
    async with AsyncExitStack() as stack:
        for role, role_settings in (("caller", suite.personas.llm), ("judge", suite.judge.llm)):
            if (llm := merge_llm_settings(suite.llm, role_settings)) and llm.url:
                budget = (
                    TokenBudget(role_settings.token_cap)
                    if role_settings and role_settings.token_cap
                    else shared_budget
                )
                model = create_model(llm, home, budget, DEFAULT_CONCURRENCY[role])
                opened[role] = await stack.enter_async_context(aclosing(model))
        yield Models(**opened)


def create_model(llm: Llm, home: Path, budget: TokenBudget, default_concurrency: int) -> ModelClient:
    assert llm.url
    auth_headers = {"Authorization": f"Bearer {llm.api_key}"} if llm.api_key else {}
    endpoint = Endpoint(
        llm.url, llm.model, auth_headers | llm.headers, get_tls_context(llm.ca_file), llm.timeout_ms / 1000
    )
    cache = ResponseCache(home) if llm.cache else None
    return ModelClient(
        llm.api,
        endpoint,
        budget,
        cache,
        llm.concurrency or default_concurrency,
        llm.retries,
        llm.request_fields,
    )
