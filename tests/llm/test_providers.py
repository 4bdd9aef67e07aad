import asyncio
import json
import pickle
import socket
import ssl
import time
from contextlib import aclosing

import pytest
import trustme

from rig.llm.endpoint import MAX_RESPONSE_BYTES, Endpoint, ModelError
from rig.llm.providers import Completion, LanguageModel, ToolUse
from tests.support.local_llm import get_local_llm_url
from tests.support.servers import serve_http

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
HELLO = [{"role": "user", "content": "Say hello."}]
ORDER = {
    "name": "order",
    "description": "Place an order.",
    "parameters": {"type": "object", "properties": {}},
}


async def request_completion(
    url, messages=HELLO, *, model=None, headers=None, tls=TLS, timeout_s=20, **options
):
    async with aclosing(LanguageModel(Endpoint(url, model, headers or {}, tls, timeout_s))) as llm:
        return await llm.create_completion(messages, **options)


def request_completion_sync(url, *messages, **options):
    return asyncio.run(request_completion(url, *messages, **options))


def build_response(**message):
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})


def run_exchange(*responses, path="/v1", user="", **options):
    """Return the completion or the error, and the requests that the server received."""
    requests = []

    def respond(request):
        requests.append(request)
        return responses[len(requests) - 1]

    with serve_http(respond) as port:
        try:
            return request_completion_sync(f"http://{user}127.0.0.1:{port}{path}", **options), requests
        except ModelError as failure:
            return failure, requests


@pytest.mark.parametrize("path", ["/v1?api-version=1", "/v1/chat/completions/?api-version=1"])
def test_request_includes_configured_model_key_tools_and_fields(path):
    fields = {"temperature": 0, "top_k": 3, "stream": True}
    completion, [request] = run_exchange(
        build_response(content="Hi."),
        path=path,
        model="m",
        headers={"api-key": "k"},
        tools=[ORDER],
        fields=fields,
    )
    assert completion == Completion("Hi.", [], "stop")
    assert completion.message == {"role": "assistant", "content": "Hi."}
    assert (request.path, request.headers["api-key"]) == ("/v1/chat/completions?api-version=1", "k")
    tools = [{"type": "function", "function": ORDER}]
    assert json.loads(request.body) == {
        "model": "m",
        "messages": HELLO,
        "temperature": 0,
        "top_k": 3,
        "tools": tools,
    }


def test_environment_variables_do_not_affect_request(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: ambient\nX-Other: ambient")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serve_http(lambda _: build_response(content="the wrong server")) as port:
        for name in ("OPENAI_BASE_URL", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        completion, [request] = run_exchange(build_response(content="Hi."))
    assert completion.text == "Hi."
    assert set(request.headers) == {"Host", "Content-Type", "Content-Length", "User-Agent"}
    assert json.loads(request.body)["model"]


def test_url_credentials_are_sent_as_basic_auth():
    _, [request] = run_exchange(build_response(content="Hi."), user="a:b@")
    assert request.headers["Authorization"] == "Basic YTpi"


def test_reasoning_fields_are_returned_with_tool_call():
    call = {"id": "c1", "type": "function", "function": {"name": "order", "arguments": "{}"}}
    call["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    message = {"content": None, "tool_calls": [call], "reasoning_content": "They want food."}
    completion, _ = run_exchange(build_response(**message, annotations=[]))
    assert completion.message == {"role": "assistant", **message}


def test_tool_calls_are_normalized_for_history():
    call = {"id": "a", "type": "function", "function": {"name": "order", "arguments": '{"n": 2}'}}
    nonstandard_call = {"function": {"name": "order", "arguments": {"n": 3}}}
    completion, _ = run_exchange(build_response(content=None, tool_calls=[call, nonstandard_call]))
    first, second = completion.tool_uses
    assert first == ToolUse("a", "order", '{"n": 2}')
    assert second.id and second.arguments == '{"n": 3}'
    assert completion.message["tool_calls"][0] == call


def test_content_parts_are_joined_without_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]
    assert run_exchange(build_response(content=parts))[0].text == "Hi."


@pytest.mark.parametrize(
    ("answer", "kind", "status", "words"),
    [
        ((401, '{"error": {"message": "Bad key sk-123456789."}}'), "status", 401, "401: Bad key ***"),
        ((500, "Oops\n" * 1000), "status", 500, "Oops Oops"),
        ((307, "", {"Location": "/elsewhere"}), "status", 307, "redirect"),
        ((200, "<html>"), "garbage", None, "<html>"),
        ((200, '{"choices": [], "error": "overloaded"}'), "garbage", None, "overloaded"),
        (build_response(content=7), "garbage", None, "chat completion"),
        ((200, " " * (MAX_RESPONSE_BYTES + 1)), "garbage", None, "more than 4 MB"),
    ],
)
def test_error_has_kind_status_and_short_detail(answer, kind, status, words):
    failure, requests = run_exchange(answer, headers={"Authorization": "Bearer sk-123456789"})
    failure = pickle.loads(pickle.dumps(failure))
    assert (failure.kind, failure.status, len(requests)) == (kind, status, 1)
    assert words in str(failure) and len(str(failure)) < 400


def test_http_429_is_retried():
    completion, _ = run_exchange(
        (429, "", {"Retry-After-Ms": "10"}), build_response(content="Hi."), retries=1
    )
    assert completion.text == "Hi."


def iter_cause_types(error):
    while error := error.__cause__ or error.__context__:
        yield type(error)


def test_connection_error_preserves_cause():
    with socket.socket() as bound_socket, pytest.raises(ModelError) as raised:
        bound_socket.bind(("127.0.0.1", 0))
        request_completion_sync(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    assert raised.value.kind == "connection"
    assert ConnectionRefusedError in iter_cause_types(raised.value)


def test_slow_response_over_private_tls_times_out():
    authority, server_tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client_tls)

    async def send_slowly(_, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not writer.is_closing():
            writer.write(b" ")
            await asyncio.sleep(0.02)

    async def capture_error(tls):
        async with await asyncio.start_server(send_slowly, "127.0.0.1", 0, ssl=server_tls) as server:
            with pytest.raises(ModelError) as raised:
                await request_completion(
                    f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", tls=tls, timeout_s=0.5
                )
        return raised.value

    assert ssl.SSLCertVerificationError in iter_cause_types(asyncio.run(capture_error(TLS)))
    started = time.monotonic()
    assert asyncio.run(capture_error(client_tls)).kind == "timeout"
    assert time.monotonic() - started < 5


def test_real_server_accepts_tools_and_results():
    url, fields = get_local_llm_url(), {"temperature": 0, "max_tokens": 8}
    assert request_completion_sync(url, fields=fields).text
    used = Completion("", [ToolUse("call_1", "order", "{}")], "tool_calls")
    history = [*HELLO, used.message, {"role": "tool", "tool_call_id": "call_1", "content": "done"}]
    assert request_completion_sync(url, history, tools=[ORDER], fields=fields).finish_reason


def test_real_server_reports_context_overflow():
    with pytest.raises(ModelError, match="context") as raised:
        request_completion_sync(get_local_llm_url(), [{"role": "user", "content": "one two " * 150_000}])
    assert raised.value.status == 400
