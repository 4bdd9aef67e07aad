"""Request and response formats of OpenAI-compatible servers and of Anthropic's Messages API.

Judges and personas use them through `rig.llm.client`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from uuid import uuid4

import orjson

from rig.llm.endpoint import PLACEHOLDER_MODEL, Endpoint, ModelError

_PATH = "/chat/completions"
_REASONING_FIELDS = ("extra_content", "reasoning_content", "reasoning_details")
"""Gemini, DeepSeek and OpenRouter reject a tool result unless these fields are returned with its call."""


@dataclass(frozen=True)
class ToolUse:
    id: str
    name: str
    arguments: str
    """JSON text, not validated."""
    reasoning: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Completion:
    text: str
    tool_uses: list[ToolUse]
    finish_reason: str | None
    input_tokens: int = 0
    """As reported by the server; 0 if not reported."""
    output_tokens: int = 0
    reasoning: Mapping[str, Any] = field(default_factory=dict)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to the history."""
        if not self.tool_uses:
            return {"role": "assistant", "content": self.text}
        calls = [
            {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.arguments}}
            | dict(use.reasoning)
            for use in self.tool_uses
        ]
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls, **self.reasoning}


class LanguageModel:
    def __init__(self, endpoint: Endpoint) -> None:
        from openai import AsyncOpenAI

        self._endpoint = endpoint
        self._client = AsyncOpenAI(**endpoint.build_client_options(_PATH))

    async def create_completion(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        fields: Mapping[str, Any] = {},
        retries: int = 0,
    ) -> Completion:
        """Each tool has a `name`, a `description` and `parameters`. Raises ModelError."""
        import openai

        body = {"model": self._endpoint.model or PLACEHOLDER_MODEL, **fields, "messages": list(messages)}
        for streaming in ("stream", "stream_options"):
            body.pop(streaming, None)
        if tools:
            functions = [{"type": "function", "function": remove_nulls(tool)} for tool in tools]
            body["tools"] = [*body.get("tools", ()), *functions]
        with self._endpoint.translate_errors(openai):
            response = await self._client.post(
                _PATH, cast_to=bytes, body=body, options={"max_retries": retries}
            )
        try:
            return _parse_completion(orjson.loads(response))
        except ValueError as error:
            raise self._endpoint.create_malformed_error("a chat completion", response) from error

    async def aclose(self) -> None:
        await self._client.close()


def get_token_count(response: Any, name: str) -> int:
    count = usage.get(name) if isinstance(usage := response.get("usage"), dict) else None
    return count if isinstance(count, int) and count > 0 else 0


def remove_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _parse_completion(response: object) -> Completion:
    match response:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            calls, reason = message.get("tool_calls") or [], choice.get("finish_reason")
            if isinstance(calls, list) and isinstance(reason, str | None):
                text = extract_text(message.get("content") or message.get("refusal") or "")
                counts = (
                    get_token_count(response, "prompt_tokens"),
                    get_token_count(response, "completion_tokens"),
                )
                return Completion(
                    text, list(map(_parse_tool_use, calls)), reason, *counts, _extract_reasoning(message)
                )
    raise ValueError("not a chat completion")


def extract_text(content: object) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(
                extract_text(part) for part in parts if isinstance(part, dict) and part.get("type") == "text"
            )
    raise ValueError("the content is not text")


def _parse_tool_use(call: Any) -> ToolUse:
    """Some servers omit the id, or send the arguments as an object."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            return ToolUse(
                str(call.get("id") or f"call_{uuid4().hex[:24]}"),
                name,
                arguments if isinstance(arguments, str) else json.dumps(arguments),
                _extract_reasoning(call),
            )
    raise ValueError("a tool call names no function")


def _extract_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    return remove_nulls({name: message.get(name) for name in _REASONING_FIELDS})


@dataclass(frozen=True)
class ModelRequest:
    system: str
    messages: Sequence[Mapping[str, str]]
    schema: Mapping[str, Any] | None
    temperature: float
    max_tokens: int
    seed: int | None

    @property
    def text(self) -> str:
        return "\n".join([self.system, *(message["content"] for message in self.messages)])


@dataclass(frozen=True)
class ModelResponse:
    text: str
    input_tokens: int = 0
    output_tokens: int = 0
    is_truncated: bool = False
    """Generation stopped at `max_tokens`."""
    is_cached: bool = False


class Provider(Protocol):
    def __init__(self, endpoint: Endpoint, fields: Mapping[str, Any]) -> None:
        """`fields` override the defaults in each request body. A null value removes the field."""

    async def send_request(self, request: ModelRequest, retries: int) -> ModelResponse: ...

    async def aclose(self) -> None: ...


class OpenAi:
    def __init__(self, endpoint: Endpoint, fields: Mapping[str, Any]) -> None:
        self._model, self._fields = LanguageModel(endpoint), fields
        self._rejected_fields: set[str] = set()

    async def send_request(self, request: ModelRequest, retries: int) -> ModelResponse:
        system = [{"role": "system", "content": request.system}] if request.system else []
        while True:
            fields, known_rejected = self._build_fields(request), set(self._rejected_fields)
            try:
                completion = await self._model.create_completion(
                    [*system, *request.messages], fields=fields, retries=retries
                )
            except ModelError as failure:
                if not (rejected := self._find_rejected_fields(failure, fields) - known_rejected):
                    raise
                self._rejected_fields |= rejected
            else:
                return ModelResponse(
                    completion.text,
                    completion.input_tokens,
                    completion.output_tokens,
                    completion.finish_reason == "length",
                )

    async def aclose(self) -> None:
        await self._model.aclose()

    def _build_fields(self, request: ModelRequest) -> dict[str, Any]:
        is_renamed = "max_tokens" in self._rejected_fields or "max_completion_tokens" in self._fields
        limit_field = "max_completion_tokens" if is_renamed else "max_tokens"
        defaults: dict[str, Any] = {"temperature": request.temperature, "seed": request.seed}
        defaults = {name: value for name, value in defaults.items() if name not in self._rejected_fields}
        if request.schema:
            schema = (
                _remove_max_length(request.schema)
                if "response_format" in self._rejected_fields
                else request.schema
            )
            json_schema = {"name": "answer", "strict": True, "schema": schema}
            defaults["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return remove_nulls({**defaults, limit_field: request.max_tokens, **self._fields})

    def _find_rejected_fields(self, failure: ModelError, sent: Mapping[str, Any]) -> set[str]:
        """Reasoning models reject `temperature` and `max_tokens`; others reject `seed` or `maxLength`."""
        markers = {"temperature": "temperature", "seed": "seed", "max_tokens": "Use 'max_completion_tokens'"}
        markers["response_format"] = "maxLength"
        named = {name for name, marker in markers.items() if marker in str(failure)}
        return named & sent.keys() - self._fields.keys() if failure.status in (400, 422) else set()


def _remove_max_length(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    return {name: _remove_max_length(part) for name, part in schema.items() if name != "maxLength"}


class Anthropic:
    """The Messages API accepts neither a temperature nor a seed."""

    _PATH = "/v1/messages"

    def __init__(self, endpoint: Endpoint, fields: Mapping[str, Any]) -> None:
        from anthropic import AsyncAnthropic

        headers: dict[str, str] = {}
        self._endpoint = replace(endpoint, headers=headers)
        self._client = AsyncAnthropic(**self._endpoint.build_client_options(self._PATH), open_telemetry=False)
        # The endpoint's transport sends only `headers`, so copy the API version from the client.
        headers["anthropic-version"] = str(self._client.default_headers["anthropic-version"])
        headers.update(endpoint.headers)
        self._fields = fields

    async def send_request(self, request: ModelRequest, retries: int) -> ModelResponse:
        import anthropic

        body: dict[str, Any] = {
            "model": self._endpoint.model or PLACEHOLDER_MODEL,
            "max_tokens": request.max_tokens,
            "system": request.system or None,
            **self._fields,
            "messages": list(request.messages),
            "stream": None,
        }
        if request.schema:
            output_format = {
                "type": "json_schema",
                "schema": anthropic.transform_schema(dict(request.schema)),
            }
            body["output_config"] = {"format": output_format, **(body.get("output_config") or {})}
        with self._endpoint.translate_errors(anthropic):
            reply = await self._client.post(
                self._PATH, cast_to=bytes, body=remove_nulls(body), options={"max_retries": retries}
            )
        try:
            return _parse_message(orjson.loads(reply))
        except ValueError as error:
            raise self._endpoint.create_malformed_error("a message", reply) from error

    async def aclose(self) -> None:
        await self._client.close()


def _parse_message(response: Any) -> ModelResponse:
    match response:
        case {"stop_reason": "model_context_window_exceeded"}:
            raise ModelError("has too small a context for this, and stopped short", "context")
        case {"content": list(blocks)}:
            input_fields = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
            return ModelResponse(
                extract_text(blocks),
                sum(get_token_count(response, name) for name in input_fields),
                get_token_count(response, "output_tokens"),
                response.get("stop_reason") == "max_tokens",
            )
    raise ValueError("not a message")


PROVIDERS: Mapping[str, type[Provider]] = {"openai": OpenAi, "anthropic": Anthropic}
