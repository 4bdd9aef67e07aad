"""One short call as each vendor would export it: a question, a tool call and an answer."""

from datetime import UTC, datetime

from rig.production.calls import DEFAULT_LABELS, build_call
from rig.production.formats import parse_json_export

QUESTION, ANSWER = "A table for two?", "It is booked."
START_TIME_S = 1_790_000_000
_TOOL = {"id": "t1", "function": {"name": "book", "arguments": '{"size": 2}'}}


def build_vapi_export(id="v1", question=QUESTION, **fields):
    def build_message(seconds, **entry):
        return {"time": (START_TIME_S + seconds) * 1000, "secondsFromStart": seconds, **entry}

    messages = [
        build_message(0, role="system", message="You book tables."),
        build_message(2, role="user", message=question, endTime=START_TIME_S * 1000 + 3200),
        build_message(3.5, role="tool_calls", message="", toolCalls=[_TOOL]),
        build_message(4, role="tool_call_result", toolCallId="t1", result="held"),
        build_message(4.5, role="bot", message=ANSWER, endTime=START_TIME_S * 1000 + 5400),
    ]
    call = {"id": id, "status": "ringing", "customer": {"number": "+14155550123"}}
    report = {"type": "end-of-call-report", "endedReason": "customer-ended-call", "call": call}
    return {"message": report | {"artifact": {"messages": messages}} | fields}


def build_retell_export(event="call_ended", **fields):
    entries = [
        {
            "role": "user",
            "content": QUESTION,
            "words": [{"start": 2, "end": 2.5}, {"start": 2.5, "end": 3.2}],
        },
        {"role": "node_transition"},
        {"role": "tool_call_invocation", "tool_call_id": "t1", "name": "book", "arguments": '{"size": 2}'},
        {"role": "tool_call_result", "tool_call_id": "t1", "content": "held"},
        {"role": "agent", "content": ANSWER, "words": [{"start": 4.5, "end": 5.4}], "metadata": None},
    ]
    call = {"call_id": "r1", "agent_id": "a", "call_status": "ended", "disconnection_reason": "agent_hangup"}
    speech = {"transcript_with_tool_calls": entries, "transcript_object": [entries[0], entries[-1]]}
    return {"event": event, "call": call | speech | fields}


def build_elevenlabs_export(**metadata):
    request = {"request_id": "t1", "tool_name": "book", "params_as_json": '{"size": 2}'}
    entries = [
        {"role": "user", "message": QUESTION, "time_in_call_secs": 2, "tool_calls": None},
        {"role": "agent", "message": None, "time_in_call_secs": 4, "tool_calls": [request]},
        {"role": "agent", "message": None, "tool_results": [{"request_id": "t1", "result_value": "held"}]},
        {"role": "agent", "message": ANSWER, "time_in_call_secs": 4},
    ]
    call = {"conversation_id": "e1", "agent_id": "a", "transcript": entries, "metadata": metadata}
    return {"type": "post_call_transcription", "data": call}


def build_livekit_export():
    def build_message(role, text, start_s, end_s):
        metrics = {"started_speaking_at": START_TIME_S + start_s, "stopped_speaking_at": START_TIME_S + end_s}
        return {"type": "message", "role": role, "content": [text], "metrics": metrics}

    items = [
        build_message("user", QUESTION, 2, 3.2),
        {"type": "function_call", "call_id": "t1", "name": "book", "arguments": '{"size": 2}'},
        {"type": "function_call_output", "call_id": "t1", "output": "held"},
        {"type": "agent_handoff"},
        build_message("assistant", ANSWER, 4.5, 5.4),
    ]
    close = {"type": "close", "reason": "user_initiated"}
    return {"job_id": "j1", "events": [close], "chat_history": {"items": items}}


def build_contact_lens_export():
    people = [
        {"ParticipantId": "a", "ParticipantRole": "CUSTOMER"},
        {"ParticipantId": "b", "ParticipantRole": "AGENT"},
    ]
    turns = [
        {"ParticipantId": participant, "Content": text, "BeginOffsetMillis": start, "EndOffsetMillis": end}
        for participant, text, start, end in (("b", ANSWER, 4500, 5400), ("a", QUESTION, 2000, 3200))
    ]
    return {"Participants": people, "Transcript": turns}


def build_google_export(collection="sessionRecords"):
    tool = {"input": {"payload": {"size": 2}}, "output": {"payload": "held"}}
    interactions = [
        {"turnPosition": "10", "agentUtterance": {"text": ANSWER, "createTime": "2026-03-17T12:00:05Z"}},
        {"turnPosition": "8", "userUtterance": {"text": QUESTION, "createTime": "2026-03-17T12:00:03Z"}},
        {"turnPosition": "9", "resolveOrder": tool},
    ]
    return {"name": f"projects/p/locations/l/brands/b/{collection}/s1", "interactions": interactions}


def build_openai_export():
    return [
        {"role": "system", "content": "You book tables."},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [_TOOL]},
        {"role": "tool", "tool_call_id": "t1", "content": "held"},
        {"role": "assistant", "content": ANSWER},
    ]


def build_native_export(*turns, **fields):
    """Each turn is (speaker, text, optional start and end in seconds), or a tool call as a dict."""

    def build_entry(speaker, text, *seconds):
        times = zip(("start_ms", "end_ms"), seconds, strict=False)
        return {"speaker": speaker, "text": text} | {name: offset_s * 1000 for name, offset_s in times}

    return {"turns": [turn if isinstance(turn, dict) else build_entry(*turn) for turn in turns], **fields}


def parse_call(data):
    [result] = parse_json_export(data)
    if isinstance(result, Exception):
        raise result
    return build_call(result, DEFAULT_LABELS, "name", None, datetime.now(UTC))
