"""The language model client, with its concurrency limit, token cap, circuit breaker and response cache."""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson

from rig.files import prepare_data_directory, write_atomically
from rig.llm.endpoint import PLACEHOLDER_MODEL, Endpoint, ModelError
from rig.llm.providers import PROVIDERS, ModelRequest, ModelResponse, Provider
from rig.record.judgement import TokenUsage


class ResponseCache:
    """Responses on disk, under RIG_HOME because they quote callers. An I/O error counts as a miss."""

    def __init__(self, data_directory: Path) -> None:
        self._directory = data_directory / "answers"

    @staticmethod
    def compute_key(*request: object) -> str:
        return hashlib.sha256(orjson.dumps(request)).hexdigest()

    def get(self, key: str, call_id: str | None) -> str | None:
        with suppress(OSError, ValueError):
            if isinstance(text := orjson.loads(self._get_entry_path(key).read_bytes()), str):
                self._add_to_index(key, call_id)
                return text
        return None

    def put(self, key: str, call_id: str | None, text: str) -> None:
        with suppress(OSError):
            prepare_data_directory(self._directory.parent)  # `rig lint` and `rig calibrate` open no store
            self._add_to_index(key, call_id)  # index first, so that `erase` can find every stored response
            entry = self._get_entry_path(key)
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(entry, orjson.dumps(text))

    def erase(self, call_id: str | None) -> None:
        """Delete every response stored or read for `call_id`. None selects those that belong to no call."""
        if (index_path := self._get_index_path(call_id)).exists():
            for key in filter(str.isalnum, index_path.read_text().split()):
                self._get_entry_path(key).unlink(missing_ok=True)
            index_path.unlink()

    def _add_to_index(self, key: str, call_id: str | None) -> None:
        self._get_index_path(call_id).parent.mkdir(parents=True, exist_ok=True)
        with self._get_index_path(call_id).open("a") as index_file:
            index_file.write(f"{key}\n")

    def _get_entry_path(self, key: str) -> Path:
        return self._directory / key[:2] / f"{key}.json"

    def _get_index_path(self, call_id: str | None) -> Path:
        return self._directory / "calls" / self.compute_key(call_id)


class TokenBudget:
    def __init__(self, cap: int | None) -> None:
        self.spent = 0
        self._cap, self._reserved = cap, 0
        self._released = asyncio.Event()

    @asynccontextmanager
    async def reserve_tokens(self, max_tokens: int) -> AsyncIterator[None]:
        """Reserve a request's maximum cost, so that concurrent requests cannot exceed the cap."""
        while self._cap is not None and self.spent + self._reserved + max_tokens > self._cap:
            if self.spent + max_tokens > self._cap:
                raise ModelError(
                    f"was not asked: up to {max_tokens:,} more tokens, after {self.spent:,}, "
                    f"could pass the `token_cap` of {self._cap:,}",
                    "token_cap",
                )
            self._released.clear()
            await self._released.wait()
        self._reserved += max_tokens
        try:
            yield
        finally:
            self._reserved -= max_tokens
            self._released.set()


_CONTEXT_OVERFLOW = re.compile(
    r"(?i)context[ _](size|length|window|limit)|(prompt|input) is too long|maximum (prompt|model) length"
    r"|input token count"
)
_BYTES_PER_TOKEN = 3
"""Prose has about 4 bytes per token, so this overestimates the token count."""
_MIN_CONTEXT_TOKENS = 1000
_BREAKER_FAILURE_COUNT = 5
_BREAKER_COOLDOWN_S = 30


@dataclass
class ModelClient:
    """The client for one role. Each role has its own queue, so a persona never waits for the judge."""

    provider: str
    endpoint: Endpoint
    budget: TokenBudget
    cache: ResponseCache | None = None
    concurrency: int = 4
    retries: int = 3
    fields: Mapping[str, Any] = field(default_factory=dict)
    tokens: TokenUsage = field(default_factory=TokenUsage)

    def __post_init__(self) -> None:
        self._client: Provider | None = None
        self._startup_lock, self._semaphore = asyncio.Lock(), asyncio.Semaphore(self.concurrency)
        self._failures: list[ModelError] = []
        self._cooldown_until_s = 0.0

    @property
    def name(self) -> str:
        return self.endpoint.model or PLACEHOLDER_MODEL

    async def warm_up(self) -> None:
        """Import the provider's library, which takes about a second. No request is sent."""
        async with self._startup_lock:
            if not self._client:
                self._client = await asyncio.to_thread(PROVIDERS[self.provider], self.endpoint, self.fields)

    async def generate_response(
        self,
        system: str,
        messages: Sequence[Mapping[str, str]],
        *,
        schema: Mapping[str, Any] | None = None,
        temperature: float = 0.0,
        max_tokens: int = 1024,
        seed: int | None = None,
        cache: bool = True,
        call_id: str | None = None,
        is_usable: Callable[[str], bool] = bool,
    ) -> ModelResponse:
        """Raises ModelError.

        Every object in `schema` must require all of its properties and allow no others. Some servers ignore
        `schema`, so also describe the format in the prompt and validate the response. A response is cached
        only if `is_usable` accepts it, and is erased with the call `call_id`.
        """
        request = ModelRequest(
            system, [dict(message) for message in messages], schema, temperature, max_tokens, seed
        )
        response_cache = self.cache if cache else None
        key = ResponseCache.compute_key(self.provider, self.endpoint.url, self.name, self.fields, request)
        if response_cache and (text := response_cache.get(key, call_id)) is not None:
            self.tokens.cached += 1
            return ModelResponse(text, is_cached=True)
        await self.warm_up()
        async with self._semaphore:
            response = await self._send_request(request)
            await self._check_prompt_truncation(request, response)
        if response_cache and not response.is_truncated and is_usable(response.text):
            response_cache.put(key, call_id, response.text)
        return response

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()

    async def _send_request(self, request: ModelRequest) -> ModelResponse:
        assert self._client
        if (
            time.monotonic() < self._cooldown_until_s
        ):  # otherwise every call of a run would wait for its retries
            last_failure = self._failures[-1]
            raise ModelError(
                f"was not asked, since it keeps failing: it {last_failure}",
                last_failure.kind,
                last_failure.status,
            )
        estimated_tokens = _estimate_tokens(request.text)
        async with self.budget.reserve_tokens(estimated_tokens + request.max_tokens):
            try:
                response = await self._client.send_request(request, self.retries)
            except ModelError as failure:
                if failure.status == 413 or (
                    failure.status != 429 and _CONTEXT_OVERFLOW.search(str(failure))
                ):
                    message = f"has too small a context for this: it {failure}"
                    raise ModelError(message, "context", failure.status) from failure
                self._record_failure(failure)
                raise
            self._failures, self._cooldown_until_s = [], 0.0
            input_tokens, output_tokens = (
                response.input_tokens or estimated_tokens,
                response.output_tokens or _estimate_tokens(response.text),
            )
            self.tokens.requests += 1
            self.tokens.input += input_tokens
            self.tokens.output += output_tokens
            self.budget.spent += input_tokens + output_tokens
        return replace(response, text=self.endpoint.mask_credentials(response.text))

    def _record_failure(self, failure: ModelError) -> None:
        if failure.kind in ("connection", "timeout") or (failure.status or 0) >= 500:
            self._failures = [*self._failures, failure][-_BREAKER_FAILURE_COUNT:]
            if len(self._failures) == _BREAKER_FAILURE_COUNT:
                self._cooldown_until_s = time.monotonic() + _BREAKER_COOLDOWN_S

    async def _check_prompt_truncation(self, request: ModelRequest, response: ModelResponse) -> None:
        """Detect Ollama's silent prompt truncation: a longer prompt then reports no more input tokens."""
        input_tokens = response.input_tokens
        is_round = min(input_tokens % 1024, -input_tokens % 1024) <= 2
        if input_tokens < _MIN_CONTEXT_TOKENS or not (
            is_round or input_tokens < len(re.findall(r"[^\W_]+", request.text))
        ):
            return
        longer_request = replace(request, system=request.system + " Read it all." * 8, max_tokens=16)
        if (await self._send_request(longer_request)).input_tokens <= input_tokens:
            message = (
                "has too small a context for this: "
                f"it read only {input_tokens:,} tokens, and dropped the rest"
            )
            raise ModelError(message, "context")


def _estimate_tokens(text: str) -> int:
    return len(text.encode()) // _BYTES_PER_TOKEN
