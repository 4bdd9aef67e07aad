"""Validation of the media addresses that an agent names in SDP and ICE candidates."""

import asyncio
import socket
from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_address

from rig.network import is_loopback, parse_ip_address
from rig.wire.transport import classify_connection_error, parse_origin

LOOPBACK = ("127.0.0.1", "::1")

# The cloud metadata services that are not link-local.
_METADATA_ADDRESSES = frozenset(
    map(ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254"))
)


class AddressScope(Enum):
    """The network of the agent's signalling address. Each value states which media addresses it permits."""

    LOOPBACK = "an agent on loopback may name only this machine's own addresses"
    PRIVATE = "an agent on a private network may not name loopback or link-local addresses"
    PUBLIC = "an agent on the internet may name only public addresses"

    def allows(self, host: str) -> bool:
        """Whether media may go to `host`. Hostnames are rejected, since mDNS resolution sends multicast."""
        address = parse_ip_address(host)
        if address is None or address in _METADATA_ADDRESSES:
            return False
        if address.is_link_local or address.is_multicast or address.is_unspecified:
            return False
        if self is AddressScope.LOOPBACK:
            return address.is_loopback or _is_local_address(address)
        if address.is_loopback or address.is_reserved:
            return False
        return address.is_global or self is AddressScope.PRIVATE


async def resolve_address_scope(url: str) -> AddressScope:
    """Raises DialFailed if the hostname of `url` does not resolve."""
    hosts = [parse_origin(url).host]
    if not parse_ip_address(hosts[0]):
        try:
            address_infos = await asyncio.get_running_loop().getaddrinfo(
                hosts[0], None, type=socket.SOCK_STREAM
            )
        except OSError as error:
            raise classify_connection_error(error, url) from error
        hosts = [str(entry[4][0]) for entry in address_infos]
    return get_address_scope(hosts)


def get_address_scope(hosts: list[str]) -> AddressScope:
    if any(is_loopback(host, is_peer=True) for host in hosts):
        return AddressScope.LOOPBACK
    return AddressScope.PUBLIC if any(map(AddressScope.PUBLIC.allows, hosts)) else AddressScope.PRIVATE


def is_port_unbound(host: str, port: int) -> bool:
    """Whether `host` is local and its UDP `port` is not bound. The check sends no packet."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((host, port))
    except OSError:
        return False
    return True


def _is_local_address(address: IPv4Address | IPv6Address) -> bool:
    from aioice.ice import get_host_addresses

    return address in map(parse_ip_address, get_host_addresses(use_ipv4=True, use_ipv6=True))
