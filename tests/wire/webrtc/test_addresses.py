import asyncio

import aioice.ice
import pytest

from rig.wire.addresses import AddressScope, resolve_address_scope


@pytest.mark.parametrize(
    ("host", "allowed_for"),
    [
        ("127.0.0.1", {"LOOPBACK"}),
        ("::1", {"LOOPBACK"}),
        ("::ffff:127.0.0.1", {"LOOPBACK"}),
        ("10.0.0.5", {"LOOPBACK", "PRIVATE"}),  # patched in as the local address
        ("10.0.0.6", {"PRIVATE"}),
        ("100.64.0.1", {"PRIVATE"}),
        ("fd12::1", {"PRIVATE"}),
        ("93.184.216.34", {"PRIVATE", "PUBLIC"}),
        ("169.254.169.254", set()),
        ("::ffff:169.254.169.254", set()),
        ("fd00:ec2::254", set()),
        ("168.63.129.16", set()),
        ("fe80::1", set()),
        ("224.0.0.251", set()),
        ("255.255.255.255", set()),
        ("0.0.0.0", set()),
        ("abc.local", set()),
    ],
)
def test_address_scope_determines_allowed_media_hosts(host, allowed_for, monkeypatch):
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda use_ipv4, use_ipv6: ["10.0.0.5"])
    assert {scope.name for scope in AddressScope if scope.allows(host)} == allowed_for


@pytest.mark.parametrize(
    ("host", "reach"),
    [("localhost", "LOOPBACK"), ("[::1]", "LOOPBACK"), ("10.1.2.3", "PRIVATE"), ("93.184.216.34", "PUBLIC")],
)
def test_address_scope_is_resolved_from_the_url(host, reach):
    assert asyncio.run(resolve_address_scope(f"http://{host}/offer")).name == reach
