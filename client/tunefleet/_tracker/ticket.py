"""What a tracker grants."""

from typing import NamedTuple

from tunefleet_protocol.session.values import Dialect
from tunefleet_system.address import Address
from tunefleet_system.tls.dialling import Trust

from .relay import Relay


class Ticket(NamedTuple):
    """The right to one session. A stock tracker names neither the session nor the device."""

    address: Address
    match_key: str
    device: str
    session: str | None = None
    dialect: Dialect | None = None
    """Known only of a tunefleet server."""
    trust: Trust | None = None
    """Set if the session uses TLS."""
    relay: Relay | None = None
    """Set if the session passes through the tracker."""
