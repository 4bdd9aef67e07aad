import pytest

from rig.api import get_agent_overrides
from rig.cli.onboarding import write_starter_suite
from rig.runner.preflight import validate_agent as agent_problems
from rig.suite.agent import Agent
from rig.suite.loader import load_suite
from rig.wire.sip.outbound import get_first_hop


def validate_agent(**settings):
    return [
        error_message
        for _, error_message in agent_problems(Agent(**{"url": "sip:agent@127.0.0.1"} | settings))
    ]


@pytest.mark.parametrize(
    "url",
    [
        "sip:pbx",
        "SIP:+1555@[::1]:5062;transport=TCP",
        "sips://a@my_pbx.example.com",
        "sip:*98#@pbx;user=phone",
    ],
)
def test_a_sip_url_needs_no_other_setting(url):
    assert validate_agent(url=url) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"url": "sip:ann:hunter22@pbx"}, "`agent.password`"),
        ({"url": "sip:ann@pbx:99999"}, "port"),
        ({"url": "sip:ann@pbx;transport=ws"}, "udp, tcp or tls"),
        ({"url": "sip:ann@pbx>\r\nVia: x"}, "sip:user@host:port"),
        ({"url": "ws://pbx", "transport": "sip"}, "takes sip: or sips:"),
        ({"transport": "twilio"}, "takes ws://"),
        ({"password": "hunter22"}, "go together"),
        ({"proxy": "pbx:5060"}, "sip:host:port"),
        ({"url": "sips:pbx", "proxy": "sip:edge;transport=udp"}, "asks for TLS"),
        ({"headers": {"Call-ID": "x"}}, "writes the Call-ID header"),
        ({"url": "sip:0.0.0.0:5070", "answer": {}}, "answer.allow"),
        ({"url": "sip:pbx.example.com", "answer": {}}, "where the rig listens"),
    ],
)
def test_invalid_sip_setting_is_reported_in_preflight(settings, expected):
    [error_message] = validate_agent(**settings)
    assert expected in error_message and "hunter22" not in error_message


def test_a_proxy_does_not_drop_tls():
    hop = get_first_hop("sips:agent@pbx", "sip:edge")
    assert (hop.host, hop.port, hop.transport) == ("edge", 5061, "TLS")


def test_init_and_the_agent_option_choose_the_transport(tmp_path):
    write_starter_suite("sip:agent@127.0.0.1", None, tmp_path / "sip.yaml")
    write_starter_suite("ws://127.0.0.1", None, tmp_path / "ws.yaml")
    assert load_suite(tmp_path / "sip.yaml").suite.agent.transport == "sip"
    assert (
        load_suite(tmp_path / "ws.yaml", get_agent_overrides({"agent": "sip:pbx"})).suite.agent.transport
        == "sip"
    )
