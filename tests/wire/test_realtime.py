import asyncio
import json
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.call.playout import Playout
from rig.wire.events import Audio, Clear, Fault, ToolRequest
from rig.wire.realtime import Realtime
from rig.wire.transport import Dial
from tests.support.realtime_agent import parse_client_event, serialize_server_event
from tests.support.servers import serve_websocket

SESSION = serialize_server_event("session.created", session={"type": "realtime"})
STARTED = serialize_server_event("input_audio_buffer.speech_started", item_id="turn", audio_start_ms=0)
STOPPED = serialize_server_event("input_audio_buffer.speech_stopped", item_id="turn", audio_end_ms=1)
FOLLOW_UP = {"type": "response.create", "event_id": "rig_follow_up"}


def build_response_created(response="r1"):
    return serialize_server_event("response.created", response={"id": response})


def build_response_done(response="r1", status="completed", **fields):
    return serialize_server_event("response.done", response={"id": response, "status": status, **fields})


def build_position_fields(item, response):
    return {"item_id": item, "response_id": response, "output_index": 0, "content_index": 0}


def build_audio_delta(ms, item="a", response="r1", bytes_per_ms=48):
    audio = b64encode(b"\1" * round(ms * bytes_per_ms)).decode()
    return serialize_server_event(
        "response.output_audio.delta", delta=audio, **build_position_fields(item, response)
    )


def build_function_call(call_id, status="completed"):
    return {"type": "function_call", "call_id": call_id, "name": "order", "arguments": "{}", "status": status}


def build_function_call_done(call_id, status="completed"):
    item = build_function_call(call_id, status)
    return serialize_server_event("response.output_item.done", response_id="r1", output_index=0, item=item)


def build_error(code, type="invalid_request_error", **fields):
    return serialize_server_event("error", error={"type": type, "code": code, "message": "No.", **fields})


def build_response_failed(**reason):
    return build_response_done(status="failed", status_details={"type": "failed", "error": reason})


def build_truncate(item, ms):
    return {"type": "conversation.item.truncate", "item_id": item, "content_index": 0, "audio_end_ms": ms}


class Client:
    """The dialect with a real playout queue. Every sent event is validated against OpenAI's SDK types."""

    def __init__(self, **settings):
        dial = Dial("ws://127.0.0.1", **settings)
        self.dialect = Realtime.dialect(dial, Realtime().codec(dial))
        self.playout = Playout(self.dialect.codec.rate)
        self.opening = [parse_client_event(text) for text in self.dialect.opening()]
        self.receive_messages(SESSION)

    def receive_messages(self, *messages, at_ms=0):
        """Deliver `messages` as one batch, and return the events sent in response."""
        self.events = [event for message in messages for event in self.dialect.read(message)]
        sent, self.dialect.replies = self.dialect.replies, []
        for event in self.events:
            if isinstance(event, Audio):
                self.playout.enqueue_audio(event.pcm, at_ms, gate=0)
            elif isinstance(event, Clear):
                dropped_ms = max(0, self.playout.end_ms - at_ms)
                sent += self.dialect.cleared(self.playout.clear(at_ms), dropped_ms)
        return [parse_client_event(text) for text in sent]

    def answer_tool(self, call_id):
        """Return the events sent after the tool output."""
        output, *rest = map(parse_client_event, self.dialect.answer_tool(call_id, "ok"))
        assert output["item"] == {"type": "function_call_output", "call_id": call_id, "output": "ok"}
        return rest


def build_turn_detection(value):
    return {"audio": {"input": {"turn_detection": value}}}


def test_openai_type_validation_rejects_invalid_events():
    for event in (
        {"type": "session.update", "session": {"type": "realtime", "voice": "x"}},
        build_truncate("a", 1.5),
    ):
        with pytest.raises(ValueError):
            parse_client_event(json.dumps(event))


@pytest.mark.parametrize(
    ("url", "model", "routed"),
    [
        ("ws://h/rt", "a b", "ws://h/rt?model=a+b"),
        ("ws://h/rt?x=1", "m", "ws://h/rt?x=1&model=m"),
        ("ws://h/rt?model=own", "m", "ws://h/rt?model=own"),
        ("ws://h/rt", None, "ws://h/rt"),
    ],
)
def test_the_model_goes_in_the_url(url, model, routed):
    assert asyncio.run(Realtime().route(Dial(url, model=model))).dial.url == routed


def test_the_session_has_the_suites_prompt_tools_and_parameters():
    tool = {"name": "order", "description": "Place it.", "parameters": {"type": "object"}}
    fields = build_turn_detection({"silence_duration_ms": 200})
    update, greet = Client(prompt="Be brief.", tools=[tool], request_fields=fields, speaks_first=True).opening
    assert greet == {"type": "response.create"}
    assert update["session"]["instructions"] == "Be brief."
    assert update["session"]["tools"] == [{"type": "function", **tool}]
    assert update["session"]["audio"]["input"] == {
        "format": {"type": "audio/pcm", "rate": 24000},
        "turn_detection": {"type": "server_vad", "silence_duration_ms": 200},
    }


def test_session_omits_unconfigured_prompt_and_tools():
    [update] = Client().opening
    assert update["session"].keys() == {"type", "audio"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (build_turn_detection(None), "turn_detection"),
        (build_turn_detection({"create_response": False}), "turn_detection"),
        ({"output_modalities": ["text"]}, "chat"),
        ({"audio": {"output": {"format": {"type": "audio/pcmu"}}}}, "agent.codec"),
    ],
)
def test_incompatible_parameters_are_rejected_in_preflight(fields, expected):
    assert expected in Realtime().check(Dial("", request_fields=fields))
    assert Realtime().check(Dial("", request_fields=build_turn_detection({"type": "semantic_vad"}))) is None


@pytest.mark.parametrize(("codec", "bytes_per_ms"), [("pcm", 48), ("pcmu", 8), ("pcma", 8)])
def test_barge_in_cancels_and_truncates_the_response(codec, bytes_per_ms):
    client = Client(codec=codec)
    assert client.opening[0]["session"]["audio"]["output"]["format"]["type"] == f"audio/{codec}"
    parse_client_event(*client.dialect.audio(client.dialect.codec.encode_silence()))
    client.receive_messages(
        build_response_created(), build_audio_delta(2000, bytes_per_ms=bytes_per_ms), at_ms=100
    )
    cancel, cut = client.receive_messages(STARTED, build_audio_delta(500), at_ms=940)
    assert (cancel["type"], cancel["response_id"], cut) == ("response.cancel", "r1", build_truncate("a", 840))
    assert client.events == [Clear()]
    client.receive_messages(
        build_response_done(status="cancelled"),
        STOPPED,
        build_response_created("r2"),
        build_audio_delta(100, "b", "r2"),
        at_ms=2000,
    )
    assert [type(event) for event in client.events] == [Audio]


def test_only_unplayed_items_are_truncated():
    client = Client()
    client.receive_messages(
        build_response_created(),
        build_audio_delta(500, "a"),
        build_audio_delta(500, "b"),
        build_audio_delta(500, "c"),
        build_response_done(),
    )
    assert client.receive_messages(STARTED, at_ms=700) == [
        {"type": "conversation.item.delete", "item_id": "c"},
        build_truncate("b", 200),
    ]


def test_audio_after_the_interruption_in_the_same_burst_is_not_counted():
    client = Client()
    client.receive_messages(build_response_created(), build_audio_delta(1000), build_response_done())
    assert client.receive_messages(
        STARTED, STOPPED, build_response_created("r2"), build_audio_delta(900, "b", "r2"), at_ms=300
    ) == [build_truncate("a", 300)]


def test_turn_after_playout_ends_sends_no_event():
    client = Client()
    client.receive_messages(build_response_created(), build_audio_delta(1000), build_response_done())
    assert client.receive_messages(STARTED, at_ms=1500) == []


def test_stalled_item_is_truncated_at_its_last_audio():
    client = Client()
    client.receive_messages(build_response_created(), build_audio_delta(300))
    assert client.receive_messages(STARTED, at_ms=1000)[1:] == [build_truncate("a", 300)]


def test_audio_continues_when_interrupt_response_is_false():
    client = Client(request_fields=build_turn_detection({"interrupt_response": False}))
    assert (
        client.receive_messages(
            build_response_created(), build_audio_delta(1000), STARTED, build_audio_delta(1000)
        )
        == []
    )
    assert [type(event) for event in client.events] == [Audio, Audio]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 20_000)), min_size=1), st.integers(0, 3000))
def test_each_item_is_truncated_to_its_played_duration(segments, at_ms):
    client = Client()
    client.receive_messages(
        build_response_created(),
        *(build_audio_delta(samples / 24, item) for item, samples in segments),
        build_response_done(),
    )
    queue = "".join(item * samples for item, samples in segments)
    played, dropped = queue[: at_ms * 24], queue[at_ms * 24 :]
    cuts = {
        sent["item_id"]: sent.get("audio_end_ms", 0) for sent in client.receive_messages(STARTED, at_ms=at_ms)
    }
    assert cuts == {item: played.count(item) // 24 for item in set(dropped)}


def test_beta_audio_delta_is_decoded():
    from openai.types.beta.realtime import ResponseAudioDeltaEvent

    event = ResponseAudioDeltaEvent(
        type="response.audio.delta", event_id="e", delta="AQA=", **build_position_fields("a", "r1")
    )
    assert Client().dialect.read(event.to_json()) == [Audio(b"\1\0", 24000)]


@pytest.mark.parametrize("ends_first", [True, False])
def test_one_follow_up_is_requested_after_all_tool_outputs(ends_first):
    client, ending = (
        Client(),
        build_response_done(output=[build_function_call("x"), build_function_call("y")]),
    )
    client.receive_messages(
        build_response_created(),
        build_function_call_done("x"),
        build_function_call_done("y"),
        build_function_call_done("z", "incomplete"),
    )
    assert client.events == [ToolRequest("x", "order", "{}"), ToolRequest("y", "order", "{}")]
    assert client.answer_tool("x") == []
    steps = [lambda: client.receive_messages(ending), lambda: client.answer_tool("y")]
    assert [step() for step in (steps if ends_first else steps[::-1])] == [[], [FOLLOW_UP]]
    assert client.events == []
    assert client.receive_messages(build_response_created("r2"), build_response_done("r2")) == []


def test_no_follow_up_is_requested_while_the_caller_speaks():
    client = Client()
    client.receive_messages(
        build_response_created(), build_function_call_done("x"), build_response_done(), STARTED
    )
    assert client.answer_tool("x") == []
    assert client.receive_messages(STOPPED, build_response_created("r2"), build_response_done("r2")) == []


def test_follow_up_is_retried_after_an_active_response_error():
    client = Client()
    client.receive_messages(build_response_created(), build_function_call_done("x"), build_response_done())
    assert client.answer_tool("x") == [FOLLOW_UP]
    busy = build_error("conversation_already_has_active_response", event_id=FOLLOW_UP["event_id"])
    assert client.receive_messages(build_response_created("r2"), busy, build_response_done("r2")) == [
        FOLLOW_UP
    ]
    assert client.events == []


OTHER_CODEC = {"type": "realtime", "audio": {"output": {"format": {"type": "audio/pcmu"}}}}


@pytest.mark.parametrize(
    ("message", "is_setup", "expected"),
    [
        (build_error("invalid_api_key"), True, "agent.bearer_token"),
        (build_error("model_not_found"), True, "agent.model"),
        (build_error("unknown_parameter", param="session.temperature"), True, "agent.parameters"),
        (build_error(None, event_id="rig_session"), True, "agent.parameters"),
        (build_error("unknown_parameter", param="session.type"), True, "beta"),
        (build_response_failed(type="insufficient_quota"), True, "quota"),
        (serialize_server_event("session.updated", session=OTHER_CODEC), True, "agent.codec"),
        (build_error(None, "server_error"), False, "No"),
        (build_response_failed(type="server_error", message="It broke."), False, "It broke"),
        (
            build_response_done(status="incomplete", status_details={"reason": "content_filter"}),
            False,
            "content_filter",
        ),
        ("hello", False, "hello"),
    ],
)
def test_server_error_is_classified_as_setup_or_agent_fault(message, is_setup, expected):
    [fault] = Client().dialect.read(message)
    assert (fault.is_setup, fault.fatal) == (is_setup, False)
    assert expected in fault.message


def test_redundant_cancel_error_is_ignored():
    client = Client()
    client.receive_messages(
        build_error("response_cancel_not_active"), build_error(None, event_id="rig_cancel")
    )
    assert client.events == []


def collect_first_events(server):
    async def run_call(port):
        events = []
        connection = await Realtime().connect(Dial(f"ws://127.0.0.1:{port}", connect_timeout_ms=500))
        connection.start(lambda event, _: events.append(event))
        await asyncio.sleep(0.6)
        await connection.close()
        return events

    with serve_websocket(server) as port:
        return asyncio.run(run_call(port))


@pytest.mark.parametrize(
    "server", [list, lambda socket: socket.recv(), lambda socket: socket.send('{"event": "media"}')]
)
def test_non_realtime_server_is_a_fatal_fault(server):
    fault = collect_first_events(server)[0]
    assert fault.fatal and "not a Realtime server" in fault.message


def test_idle_session_causes_no_fault():
    assert collect_first_events(lambda socket: (socket.send(SESSION), list(socket))) == []


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)
VALID = [
    *(
        SESSION,
        STARTED,
        STOPPED,
        build_response_created(),
        build_audio_delta(3),
        build_function_call_done("x"),
        build_response_done(output=[build_function_call("y")]),
    ),
    *(
        build_error("odd", param="p", event_id="e"),
        build_response_failed(type="t"),
        serialize_server_event("session.updated", session=OTHER_CODEC),
    ),
]


def corrupt_value(draw, value):
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 4:
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = corrupt_value(draw, value[key])
    return value


@st.composite
def draw_corrupt_message(draw):
    return json.dumps(corrupt_value(draw, json.loads(draw(st.sampled_from(VALID)))))


@given(
    st.lists(
        st.sampled_from(VALID) | draw_corrupt_message() | st.text() | st.binary(), min_size=20, max_size=40
    )
)
def test_arbitrary_input_never_raises_or_sends_invalid_events(messages):
    client = Client()
    for turn, message in enumerate(messages):
        client.receive_messages(message, at_ms=turn)
        for event in client.events:
            assert isinstance(event, Audio | Clear | Fault | ToolRequest)
            if isinstance(event, ToolRequest):
                client.answer_tool(event.id)
