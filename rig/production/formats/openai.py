"""OpenAI chat messages, and the items of its Responses API."""

from typing import Any

from pydantic import Field

from rig.production.formats.base import ROLES, JsonFormat, VendorModel, extract_text, has_keys
from rig.production.transcript import Transcript


class _Function(VendorModel):
    name: str = ""
    arguments: Any = None


class OpenAiToolCall(VendorModel):
    id: str | None = None
    function: _Function = Field(default_factory=_Function)


class _Message(_Function):
    role: str = ""
    content: Any = None
    refusal: str | None = None
    audio: Any = None
    tool_calls: tuple[OpenAiToolCall, ...] = ()
    tool_call_id: str | None = None
    function_call: _Function | None = None
    type: str = "message"
    call_id: str | None = None
    output: Any = None


class _Chat(VendorModel):
    id: str | None = None
    messages: list[_Message]


def matches_format(data: Any) -> bool:
    messages = data["messages"] if has_keys(data, "messages") else data
    return isinstance(messages, list) and any(has_keys(message, "role", "content") for message in messages)


def parse_call(data: Any) -> Transcript:
    chat = _Chat.model_validate({"messages": data} if isinstance(data, list) else data)
    transcript = Transcript("openai", chat.id, is_id_unique=False)
    for message in chat.messages:
        if speaker := ROLES.get(message.role.lower()):
            transcript.add_utterance(
                speaker, extract_text(message.content) or message.refusal or extract_text(message.audio)
            )
        elif message.role in ("tool", "function"):
            result = extract_text(message.content) or message.content
            transcript.add_tool_result(
                message.tool_call_id if message.role == "tool" else message.name, result
            )
        elif message.type == "function_call":
            transcript.add_tool_call(message.call_id, message.name, message.arguments)
        elif message.type == "function_call_output":
            transcript.add_tool_result(message.call_id, message.output)
        for tool in message.tool_calls:
            transcript.add_tool_call(tool.id, tool.function.name, tool.function.arguments)
        if function := message.function_call:
            transcript.add_tool_call(function.name, function.name, function.arguments)
    return transcript


FORMATS = (JsonFormat(matches_format, parse_call, title="OpenAI chat"),)
