"""Whether compilers on this machine would disturb a key's devices."""

import itertools
from socket import AF_INET, AF_INET6

import psutil

from tunefleet_protocol.status import Facts, FleetStatus
from tunefleet_system.address import Address, ip_of, parse_address

from .._tracker.keys import devices_of


def shares_this_host(fleet: FleetStatus, key: str, tracker: Address) -> bool:
    """Whether a device of `key` may run on this machine's processors."""
    entries = itertools.chain(*psutil.net_if_addrs().values())
    ours = {entry.address for entry in entries if entry.family in (AF_INET, AF_INET6)}

    def is_here(host: str, if_loopback: bool) -> bool:
        ip = ip_of(host)
        return if_loopback if (ip.is_loopback if ip else host == "localhost") else host in ours

    tracker_is_here = is_here(tracker.host, if_loopback=True)
    return any(
        is_here(parse_address(each.address).host, if_loopback=tracker_is_here)
        for each in devices_of(fleet, key)
        if each.address and not (each.facts and _is_behind_gateway(each.facts))
    )


def _is_behind_gateway(facts: Facts) -> bool:
    """The first release's gateways serve only phones, and do not say that they are gateways."""
    return facts.behind_gateway or (facts.os or "").startswith("Android")
