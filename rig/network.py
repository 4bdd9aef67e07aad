"""Classification of host addresses, shared by listeners and transports. No name is resolved."""

from ipaddress import IPv4Address, IPv6Address, ip_address


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return None for a host name. An IPv4-mapped IPv6 address is returned as IPv4."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def is_loopback(host: str, *, is_peer: bool = False) -> bool:
    """`0.0.0.0` and `::` count only with `is_peer`: as a bind address, each exposes every interface."""
    if address := parse_ip_address(host):
        return address.is_loopback or (is_peer and address.is_unspecified)
    return host.lower() == "localhost"
