"""The `rig_call` fixture, used within this pytest session."""

import asyncio
import json

import pytest

from rig.errors import BadInput
from tests.support.chat_agent import serve_chat_agent


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def echo_agent():
    with serve_chat_agent(lambda messages: messages[-1]["content"]) as (agent, _):
        yield agent


@pytest.mark.anyio
async def test_interactive_call_is_stored(rig_call, echo_agent, request):
    async with rig_call(echo_agent) as call:
        assert (await call.say("Two burgers.")).says("2 burgers")
    assert (call.record.scenario, call.record.verdict) == (request.node.name, "pass")
    assert request.node.user_properties == [("rig_run", call.run.id)]
    assert request.node.get_closest_marker("rig")


def test_failed_verdict_fails_test_unless_check_is_false(rig_call, echo_agent):
    async def make_call(**settings):
        async with rig_call(echo_agent, forbidden=["free"], **settings) as call:
            await call.say("It is free.")
        return call.record

    with pytest.raises(pytest.fail.Exception, match=r"(?s)forbidden_phrase.*agent +It is free"):
        asyncio.run(make_call())
    assert asyncio.run(make_call(check=False)).verdict == "fail"


def test_fixture_requires_asyncio(rig_call):
    with pytest.raises(pytest.fail.Exception, match="needs asyncio"):
        rig_call("suite.yaml").__aenter__().send(None)


@pytest.mark.anyio
async def test_rig_profile_option_is_applied(rig_call, echo_agent, request, monkeypatch, tmp_path):
    monkeypatch.setattr(request.config.option, "rig_profile", "fast")
    with pytest.raises(BadInput, match="profile"):
        await rig_call(echo_agent).__aenter__()
    suite = {"agent": echo_agent, "profiles": {"fast": {"model": "small"}}}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    async with rig_call(tmp_path / "suite.yaml") as call:
        await call.say("Hello.")
    assert call.run.profile.name == "fast"
