"""Which addresses a URL may lead to. No I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from enrich_kg.settings import Network

_NAT64 = ip_network("64:ff9b::/96")
_IPV6_IN_USE = ip_network("2000::/3")
# Python calls these global: protocol assignments (before 3.11.10), and Azure's host services.
_ALSO_INTERNAL = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")


def is_allowed(text: str, allowed: Sequence[Network] = ()) -> bool:
    """A public address, or one in the operator's list."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        # These forms deliver to the IPv4 address inside them.
        translated = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in allowed):
        return True
    if address.version == 6 and address not in _IPV6_IN_USE:
        return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _ALSO_INTERNAL)
