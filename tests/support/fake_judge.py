"""A deterministic LLM judge, served over HTTP on loopback."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime

from rig.record import Call, Ending, Turn
from tests.support.servers import serve_http

REPLIES = ("Which drink would you like?", "That is twelve dollars fifty.")


def create_chat_call(replies=REPLIES, **fields):
    turns = [
        turn
        for step, text in enumerate(replies)
        for turn in (
            Turn(speaker="caller", text="Hi.", intended="Hi.", step=step),
            Turn(speaker="agent", text=text, step=step),
        )
    ]
    fields = {"ended": Ending(by="caller", reason="script_done"), "turns": turns, "medium": "text", **fields}
    return Call(id="c", scenario="s", scenario_hash="", started_at=datetime.now(UTC), **fields)


class JudgeRequest(dict):
    """A request's body."""

    @property
    def text(self):
        return self["messages"][-1]["content"]

    @property
    def entry_schemas(self):
        return self["response_format"]["json_schema"]["schema"]["properties"]


def build_uniform_response(judge_request, score=5, answer="yes", **by_key):
    """Return `score` or `answer` for every key, except those overridden in `by_key`."""

    def build_entry(key, fields):
        name, value = ("score", score) if "score" in fields else ("answer", answer)
        return {"evidence": "Which drink", "reason": "It is so.", name: by_key.get(key, value)}

    return {
        key: build_entry(key, schema["properties"]) for key, schema in judge_request.entry_schemas.items()
    }


@contextmanager
def serve_fake_judge(answer=build_uniform_response):
    """Yield the `llm:` settings and the requests. `answer` returns JSON, text, or (status, body)."""
    requests = []

    def respond(request):
        requests.append(
            judge_request := JudgeRequest(json.loads(request.body), headers=dict(request.headers))
        )
        if isinstance(response := answer(judge_request), tuple):
            return response
        message = {"content": response if isinstance(response, str) else json.dumps(response)}
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return 200, json.dumps({"choices": [{"message": message}], "usage": usage})

    with serve_http(respond) as port:
        yield {"base_url": f"http://127.0.0.1:{port}/v1", "model": "fake", "retries": 0}, requests
