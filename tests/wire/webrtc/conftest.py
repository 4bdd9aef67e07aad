from http.server import BaseHTTPRequestHandler

import aioice.ice
import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """aioice would otherwise make the test agents listen on every non-loopback address."""
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda use_ipv4, use_ipv6: ["127.0.0.1"])


@pytest.fixture(autouse=True)
def http_server_with_delete(monkeypatch):
    monkeypatch.setattr(BaseHTTPRequestHandler, "do_DELETE", lambda self: self.do_POST(), raising=False)
