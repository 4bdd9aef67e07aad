import copy
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.errors import BadInput
from rig.judge.verdict import judge_call
from rig.production import formats
from rig.production.calls import compute_transcript_key
from rig.production.discovery import ImportFiles, read_export
from rig.production.formats import parse_json_export
from rig.production.formats.base import TextFormat
from rig.production.runs import load_expectations
from rig.production.transcript import NotACallError, Transcript
from rig.record import Call
from tests.support import exports
from tests.support.exports import ANSWER, QUESTION, parse_call

MANUAL = (Path(__file__).parents[2] / "docs/production.md").read_text()
EXPECTATIONS = load_expectations(None)
FORMATS = {
    "vapi": (exports.build_vapi_export(), "reported", "caller_left"),
    "retell": (exports.build_retell_export(), "reported", "hang_up"),
    "elevenlabs": (exports.build_elevenlabs_export(), "coarse", "unknown"),
    "livekit": (exports.build_livekit_export(), "reported", "hang_up"),
    "contact-lens": (exports.build_contact_lens_export(), "reported", "unknown"),
    "google": (exports.build_google_export(), "coarse", "unknown"),
    "openai": (exports.build_openai_export(), "none", "unknown"),
}


def write_and_parse(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return list(read_export(tmp_path / name))


@pytest.mark.parametrize("name", FORMATS)
def test_all_formats_parse_to_same_call(name):
    data, times, ending = FORMATS[name]
    call = parse_call(data)
    assert (call.origin.format, call.origin.times, call.ended.reason) == (name, times, ending)
    assert [(turn.speaker, turn.text, turn.step) for turn in call.turns] == [
        ("caller", QUESTION, 0),
        ("agent", ANSWER, 0),
    ]
    assert call.turns[1].latency_ms == (1300 if times == "reported" else None)
    assert (call.turns[1].end_ms is None) == (times != "reported")
    tools = [(tool.arguments, tool.response, tool.step, tool.turns_before) for tool in call.tool_calls]
    assert tools == ([] if name == "contact-lens" else [({"size": 2}, "held", 0, 1)])


def test_untimed_tool_call_has_no_times_or_dead_air():
    [timed], [untimed] = (
        parse_call(data).tool_calls for data in (exports.build_vapi_export(), exports.build_retell_export())
    )
    assert (timed.start_ms, timed.end_ms, timed.dead_air_ms) == (3500, 4000, 1000)
    assert (untimed.start_ms, untimed.end_ms, untimed.dead_air_ms) == (None, None, None)


@pytest.mark.parametrize(
    ("reason", "ending"),
    [
        ("assistant-forwarded-call", "transfer"),
        ("pipeline-error-openai-llm-failed", "error"),
        ("customer-did-not-answer", "not_connected"),
        ("assistant-request-returned-no-assistant", "error"),
        ("assistant-request-returned-forwarding-phone-number", "transfer"),
        ("call.ending.hook-executed-transfer", "transfer"),
        ("something-new", "unknown"),
    ],
)
def test_vendor_end_reason_is_mapped_and_preserved(reason, ending):
    call = parse_call(exports.build_vapi_export(endedReason=reason))
    assert (call.origin.end_reason, call.ended.reason) == (reason, ending)


@pytest.mark.parametrize(
    ("status", "reason"), [("not_connected", "invalid_destination"), ("error", "concurrency_limit_reached")]
)
def test_retell_status_is_fallback_for_unknown_reason(status, reason):
    assert (
        parse_call(exports.build_retell_export(call_status=status, disconnection_reason=reason)).ended.reason
        == status
    )


def test_retell_pre_session_tool_calls_are_imported():
    invocation = {"role": "tool_call_invocation", "tool_call_id": "t0", "name": "find", "time_sec": 9}
    result = {"role": "tool_call_result", "tool_call_id": "t0", "content": "Dana"}
    first, _ = parse_call(
        exports.build_retell_export(pre_session_transcript_with_tool_calls=[invocation, result])
    ).tool_calls
    assert (first.name, first.response, first.turns_before, first.start_ms) == ("find", "Dana", 0, None)


def test_livekit_node_history_is_parsed_without_prosody_tags():
    marked = '<expr type="expression" label="glad"/> It is <expr type="prosody" label="slow">booked</expr>.'
    times = {
        "startedSpeakingAt": exports.START_TIME_S,
        "stoppedSpeakingAt": exports.START_TIME_S + 1,
        "e2eLatency": 0.9,
    }
    items = [
        {"type": "function_call", "callId": "t1", "name": "book", "args": '{"size": 2}'},
        {"type": "function_call_output", "callId": "t1", "output": "full", "isError": True},
        {"type": "message", "role": "assistant", "content": [marked], "metrics": times},
    ]
    [transcript] = parse_json_export({"items": items})
    [tool], [turn] = transcript.tool_calls, transcript.turns
    assert (tool.arguments, tool.response, tool.status) == ({"size": 2}, "full", 500)
    assert (turn.text, turn.end_ms, turn.latency_ms) == ("It is booked.", 1000, 900)


def test_the_customer_of_an_outbound_call_is_its_caller():
    assert (
        parse_call(
            exports.build_retell_export(direction="outbound", from_number="1", to_number="2")
        ).from_number
        == "2"
    )


def test_dislike_maps_to_negative_rating():
    assert (
        parse_call(exports.build_elevenlabs_export(feedback={"overall_score": "dislike"})).review.rating
        == "negative"
    )


@pytest.mark.parametrize(
    "data",
    [
        exports.build_vapi_export(type="status-update"),
        {"id": "a1", "orgId": "o1", "name": "An assistant", "firstMessage": "Hello."},
        exports.build_retell_export("call_started", call_status="ongoing"),
        {"type": "post_call_audio", "data": {}},
        exports.build_google_export("evaluationCases"),
    ],
)
def test_non_call_payload_raises_not_a_call_error(data):
    with pytest.raises(NotACallError):
        parse_call(data)


def test_documented_formats_parse_identically_in_all_encodings(tmp_path):
    results = []
    for language, suffix in (("json", "json"), ("csv", "csv"), ("text", "txt")):
        text = re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1].replace("Two", "Café")
        for encoding in ("utf-8-sig", "utf-16", "cp1252"):
            [transcript] = write_and_parse(tmp_path, f"call.{suffix}", text.replace("\n", "\r\n"), encoding)
            results.append([(turn.speaker, turn.text, turn.span) for turn in transcript.turns])
    assert results[0][1] == ("caller", "Café burgers, please.", (2100, 3300))
    assert results == results[:1] * 9


def test_invalid_row_fails_only_its_call(tmp_path):
    table = "Calls of May\nCall ID;Role;Message;Start\n1;Bot;Hi;0,5\n2;Sam;Hi;\n3;user;Yes;\n;bot;Good;\n"
    first, bad, last = write_and_parse(tmp_path, "calls.csv", table)
    assert (first.turns[0].start_ms, len(last.turns)) == (500, 2)
    assert "calls.csv:4: speaker: this is no speaker" in str(bad)
    lines = [json.dumps(exports.build_vapi_export()), '{"cut', json.dumps(exports.build_retell_export())]
    first, bad, last = write_and_parse(tmp_path, "calls.jsonl", "\n".join(lines))
    assert (first.format, last.format) == ("vapi", "retell")
    assert "calls.jsonl:2: this is not valid JSON" in str(bad)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "Agent: Hi.\nSam: My card is 4111.", "a.txt:2: it is not clear who says this"),
        ("a.csv", "speaker,text\ncaller,Yes, 4111", "a.csv:2: this row has more cells than the header"),
        (
            "a.csv",
            "speaker,text,started_at\ncaller,4111,01/02/2027",
            "a.csv:2: started_at: this is not a date",
        ),
        (
            "a.json",
            '{"turns": [{"speaker": "caller", "start_ms": "x4111"}]}',
            "turns[0].start_ms: this is not",
        ),
        ("a.json", '{"name": 4111}', "no format that is known"),
    ],
)
def test_error_gives_location_without_value(tmp_path, name, text, message):
    [error] = write_and_parse(tmp_path, name, text)
    assert message in str(error)
    assert "4111" not in str(error).removeprefix(str(tmp_path))


def test_key_depends_on_content_but_not_full_card_number():
    def compute_key(text, **fields):
        return compute_transcript_key(
            *parse_json_export(exports.build_native_export(("caller", text), **fields))
        )

    assert compute_key("Order 12345", id=1) != compute_key("Order 12346", id=1)
    assert compute_key("Yes", id=1) == compute_key("Yes", id=1, rating="negative") != compute_key("Yes", id=2)
    assert (
        compute_key("4111 1111 1111 1111")
        == compute_key("5105 1051 0510 1111")
        != compute_key("4111 1111 1111 2222")
    )


def test_recordings_are_paired_with_transcripts_by_name(tmp_path):
    names = ["a.wav", "a-transcript.json", "b_customer.wav", "b_bot.wav", "c/caller.mp3", "c/agent.mp3"]
    names += ["c/transcript.txt", "audio/ID9.wav", "many.json", "many.wav", "x/1.json", "y/1.json", "z/1.wav"]
    for name in (*names, ".hidden.wav", "notes.pdf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files = ImportFiles([tmp_path, tmp_path / "a.wav"])

    def claim_recording_name(name, vendor_id=None, is_alone=True):
        audio = files.claim_recording(tmp_path / name, vendor_id, is_only_call=is_alone)
        return audio and audio.path.name

    assert (claim_recording_name("a-transcript.json"), claim_recording_name("c/transcript.txt")) == (
        "a.wav",
        "caller.mp3",
    )
    assert (
        claim_recording_name("many.json", "id9", False),
        claim_recording_name("many.json", "other", False),
    ) == ("ID9.wav", None)
    assert claim_recording_name("x/1.json") is None
    unclaimed = {
        (audio.path.name, audio.agent_path and audio.agent_path.name)
        for audio in files.get_unclaimed_recordings()
    }
    assert unclaimed == {("b_customer.wav", "b_bot.wav"), ("many.wav", None), ("1.wav", None)}


def iter_key_paths(data, key_path=()):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield (*key_path, key)
        yield from iter_key_paths(data[key], (*key_path, key))


INVALID_VALUES = st.sampled_from(
    [None, "", "x", "\0", -1, 0, 1e300, 10**18, True, [], [None], {}, {"type": []}, "[" * 300 + "]" * 300]
)
VALID_EXPORTS = [data for data, *_ in FORMATS.values()] + [
    exports.build_native_export(("caller", "Hi", 1, 2), {"tool": "a"}, ended="agent")
]


@pytest.mark.parametrize("sound", VALID_EXPORTS, ids=[*FORMATS, "json"])
@given(data=st.data())
def test_corrupted_export_is_rejected_or_judgeable(sound, data):
    part = damaged = copy.deepcopy(sound)
    *path, last = data.draw(st.sampled_from(list(iter_key_paths(sound))))
    for key in path:
        part = part[key]
    part[last] = data.draw(INVALID_VALUES)
    try:
        call = parse_call(damaged)
    except BadInput:
        return
    EXPECTATIONS.prepare_call(call)
    assert (
        Call.model_validate_json(judge_call(call, EXPECTATIONS.scenario).model_dump_json()).verdict != "error"
    )


def test_registered_text_format_is_selected_by_suffix(tmp_path, monkeypatch):
    captions = TextFormat((".vtt",), lambda text: [Transcript("vtt", text)])
    monkeypatch.setattr(formats, "_TEXT_FORMATS", [captions, *formats._TEXT_FORMATS])
    assert write_and_parse(tmp_path, "call.VTT", "Agent: Hi.")[0].format == "vtt"
    assert write_and_parse(tmp_path, "call.txt", "Agent: Hi.")[0].format == "text"
