import asyncio
import json
import threading
from contextlib import aclosing

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase

from rig.llm.client import ResponseCache, TokenBudget
from rig.llm.endpoint import ModelError
from rig.runner.models import create_model, open_models
from rig.suite.agent import Llm, merge_llm_settings
from rig.suite.loader import load_suite
from tests.support.fake_judge import serve_fake_judge
from tests.support.local_llm import get_local_llm_url
from tests.support.servers import serve_http

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 5}},
    "required": ["a"],
    "additionalProperties": False,
}


def build_messages(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def send_prompts(rig_home):
    """Returns the response or the error for each text in order, and the token usage."""

    async def run(llm, texts, options):
        results = []
        async with aclosing(create_model(llm, rig_home, TokenBudget(llm.token_cap), 4)) as model:
            for text in texts:
                try:
                    results.append(
                        await model.generate_response("Be brief.", build_messages(text), **options)
                    )
                except ModelError as failure:
                    results.append(failure)
        return results, model.tokens

    return lambda llm, *texts, **options: asyncio.run(run(Llm(**llm), texts, options))


def test_response_is_cached_until_its_call_is_erased(send_prompts, rig_home):
    with serve_fake_judge(lambda request: f"You said {request.text}") as (llm, requests):
        _, tokens = send_prompts(llm, "my card", "my card", call_id="call-1")
        assert tokens.model_dump() == {"input": 100, "output": 10, "requests": 1, "cached": 1}
        send_prompts(llm, "my card", call_id="call-2")
        send_prompts(llm, "other", call_id="call-3")
        ResponseCache(rig_home).erase("call-2")
        assert not any(b"my card" in file.read_bytes() for file in rig_home.rglob("*.json"))
        send_prompts(llm, "my card", "other")
        send_prompts(llm | {"model": "another"}, "other")
        send_prompts(llm, "junk", "junk", is_usable=lambda _: False)
    assert [request.text for request in requests] == ["my card", "other", "my card", "other", "junk", "junk"]


def test_token_cap_is_never_exceeded(send_prompts):
    with serve_fake_judge(lambda _: "Hi.") as (llm, _):
        results, tokens = send_prompts(llm | {"token_cap": 300}, *"abcd", max_tokens=120)
    assert [getattr(result, "kind", None) for result in results] == [None, None, "token_cap", "token_cap"]
    assert tokens.input + tokens.output == 220


def test_concurrent_requests_cannot_exceed_token_cap():
    async def run():
        budget = TokenBudget(250)

        async def spend():
            async with budget.reserve_tokens(100):
                await asyncio.sleep(0)
                budget.spent += 70

        results = await asyncio.gather(*(spend() for _ in range(6)), return_exceptions=True)
        return budget.spent, results.count(None)

    assert asyncio.run(run()) == (210, 3)


def test_circuit_breaker_opens_after_retries_keep_failing(send_prompts):
    retry_headers = {"Retry-After-Ms": "1"}
    answers = iter([(429, "", retry_headers), (503, "", retry_headers), "Hi."])
    with serve_fake_judge(lambda _: next(answers, (500, "down", retry_headers))) as (llm, requests):
        [answer, *failures], _ = send_prompts(llm | {"retries": 2}, *"abcdefghij")
    assert answer.text == "Hi." and all("HTTP 500: down" in str(result) for result in failures)
    assert len(requests) == 3 + 5 * 3


def test_rejected_fields_are_omitted_from_later_requests(send_prompts):
    def answer(request):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        if "temperature" in request:
            return 400, "Unsupported value: 'temperature' does not support 0.1 with this model."
        return (400, "'maxLength' is not permitted.") if "maxLength" in json.dumps(request) else "Hi."

    with serve_fake_judge(answer) as (llm, requests):
        answers, _ = send_prompts(llm, "a", "b", schema=SCHEMA, max_tokens=9)
    assert [result.text for result in answers] == ["Hi."] * 2
    assert (len(requests), requests[-1]["max_completion_tokens"]) == (5, 9)


@pytest.mark.parametrize(("context", "words"), [(2048, 2100), (1500, 9000), (None, 2046)])
def test_silent_prompt_truncation_is_detected(send_prompts, context, words):
    def answer(request):
        length = sum(len(message["content"].split()) for message in request["messages"])
        usage = {"prompt_tokens": min(length, context or length)}
        return 200, json.dumps({"choices": [{"message": {"content": "Hi."}}], "usage": usage})

    with serve_fake_judge(answer) as (llm, _):
        [result], _ = send_prompts(llm, "word " * words)
    assert result.kind == "context" if context else result.text == "Hi."


def test_full_judge_queue_does_not_block_persona(write_suite, rig_home):
    released = threading.Event()

    async def run(source, requests):
        async with open_models(source, rig_home) as models:
            backlog = asyncio.gather(
                *(models.judge.generate_response("", build_messages(f"judge {n}")) for n in range(6))
            )
            while len(requests) < 2:
                await asyncio.sleep(0.01)
            await models.caller.generate_response("", build_messages("caller"))
            seen = [request["model"] for request in requests]
            released.set()
            await backlog
            return seen, {role: tokens.requests for role, tokens in models.get_token_usage().items()}

    with serve_fake_judge(lambda request: str(request.text == "caller" or released.wait(20))) as (
        llm,
        requests,
    ):
        suite = {"agent": {"url": "ws://127.0.0.1:9"}, "scenarios": [{"id": "a", "turns": []}]}
        suite |= {"llm": llm | {"concurrency": 2}, "personas": {"llm": {"model": "small"}}}
        result = asyncio.run(run(load_suite(write_suite(json.dumps(suite))), requests))
    assert result == (["fake", "fake", "small"], {"caller": 1, "judge": 6})


def test_role_on_another_server_inherits_no_credentials():
    shared = Llm(base_url="http://127.0.0.1:1", api_key="k", headers={"a": "b"}, retries=7)
    assert merge_llm_settings(shared, Llm(model="m")).api_key == "k"
    for override in (Llm(base_url="http://127.0.0.1:2"), Llm(provider="anthropic")):
        role = merge_llm_settings(shared, override)
        assert (role.api_key, role.headers, role.retries, role.url) == (None, {}, 7, override.url)


@pytest.mark.parametrize("path", ["", "/v1"])
def test_anthropic_request_has_only_supported_configured_fields(send_prompts, monkeypatch, path):
    for name in ("API_KEY", "AUTH_TOKEN", "PROFILE"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "ambient")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Other: ambient")
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]
    usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 2}
    answers = [
        (529, "", {"Retry-After-Ms": "1"}),
        (200, json.dumps({"content": blocks, "usage": usage})),
        (400, json.dumps({"error": {"message": "prompt is too long: 300000 tokens > 200000 maximum"}})),
    ]
    requests = []
    with serve_http(lambda request: requests.append(request) or answers.pop(0)) as port:
        llm = {"provider": "anthropic", "base_url": f"http://127.0.0.1:{port}{path}", "api_key": "mine"}
        [answer, overflow], _ = send_prompts(llm, "a", "b", schema=SCHEMA, seed=1)
    assert (answer.text, answer.input_tokens, answer.output_tokens, overflow.kind) == ("Hi.", 7, 2, "context")
    request, body = requests[0], json.loads(requests[0].body)
    assert (request.path, request.headers["Authorization"]) == ("/v1/messages", "Bearer mine")
    assert request.headers["anthropic-version"] and "ambient" not in str(request.headers)
    assert {"model", "system", "max_tokens"} <= set(body) <= set(MessageCreateParamsBase.__annotations__)
    assert body["output_config"]["format"]["schema"]["required"] == ["a"]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_real_server_reports_usage_and_overflow(send_prompts, provider):
    llm = {"provider": provider, "base_url": get_local_llm_url()}
    [answer, overflow], tokens = send_prompts(
        llm, "Hello.", "one two " * 150_000, schema=SCHEMA, max_tokens=30
    )
    assert answer.text and tokens.input == answer.input_tokens > 0 and overflow.kind == "context"
    assert provider == "anthropic" or answer.text.lstrip().startswith("{")


def test_echoed_api_key_is_masked_in_response_and_cache(send_prompts, rig_home):
    def echo(request):
        return 200, json.dumps({"choices": [{"message": {"content": request.headers["Authorization"]}}]})

    with serve_http(echo) as port:
        [answer], _ = send_prompts({"base_url": f"http://127.0.0.1:{port}", "api_key": "sk-0123456789"}, "a")
    [cached] = rig_home.rglob("*.json")
    assert answer.text == json.loads(cached.read_text()) == "Bearer ***"
