"""A deterministic chat endpoint."""

import json
from contextlib import contextmanager

from tests.support.servers import serve_http


def create_tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": "call-1", "type": "function", "function": function}]}


@contextmanager
def serve_chat_agent(create_reply):
    """`create_reply` takes the request's messages, and returns text, a tool call or an HTTP status."""
    requests = []

    def respond(request):
        requests.append({**json.loads(request.body), "headers": dict(request.headers)})
        reply = create_reply(requests[-1]["messages"])
        if isinstance(reply, int):
            return reply, "{}"
        return 200, json.dumps(
            {"choices": [{"message": {"content": reply} if isinstance(reply, str) else reply}]}
        )

    with serve_http(respond) as port:
        yield {"transport": "chat", "url": f"http://127.0.0.1:{port}/v1"}, requests


def take_order(messages):
    """Takes a cheeseburger, and places the order when the caller is done. It never tries a tool twice."""
    last, caller_text = (
        messages[-1],
        " ".join(message["content"] for message in messages if message["role"] == "user").lower(),
    )
    if last["role"] == "tool":
        return "Your order number is A17." if "A17" in last["content"] else "Sorry, that failed."
    if "that is all" in last["content"].lower():
        return (
            create_tool_call("place_order", items=["cheeseburger"])
            if "cheeseburger" in caller_text
            else "You have no order."
        )
    return "Anything else?"
