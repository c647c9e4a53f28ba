"""A connection to a granted device, for carrying a session that is someone else's."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from tunefleet_system import tcp
from tunefleet_system.tls.dialling import take_over

from .._tracker.ticket import Ticket

_Protocol = TypeVar("_Protocol", bound=asyncio.Protocol)


async def open_session(
    ticket: Ticket, protocol_factory: Callable[[], _Protocol]
) -> tuple[asyncio.Transport, _Protocol]:
    """By TLS if the ticket says so. The caller sends the greeting. Raises `OSError`."""
    sock = await tcp.dial(ticket.address)
    if ticket.relay:
        ticket.relay.watch(sock)
    return await take_over(sock, ticket.trust, protocol_factory)
