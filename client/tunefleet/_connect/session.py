"""Carries one session's bytes, unread, so that every TVM release and every report passes."""

import asyncio
import logging

from tunefleet_protocol.errors import ProtocolError
from tunefleet_system import tcp
from tunefleet_system.joined import JoinedEnd

from .._session.dialling import open_session
from .._tracker.ticket import Ticket

log = logging.getLogger(__name__)


async def carry_session(client: asyncio.Transport, greeting: bytes, ticket: Ticket) -> None:
    """Returns once the two are joined. If the device cannot be dialled, TVM asks for another."""
    near, far = JoinedEnd.pair()
    near.connection_made(client)
    try:
        device, _ = await open_session(ticket, lambda: far)
    except (OSError, ProtocolError) as error:
        reason = tcp.reason_of(error)
        log.warning("cannot connect to %s at %s: %s", ticket.device, ticket.address, reason)
        client.close()
        return
    far.send(greeting)  # Even for a client that has left: the device is then free at once.
    if client.is_closing():
        device.close()
    else:
        tcp.tune(client.get_extra_info("socket"), tcp.SESSION_UNACKNOWLEDGED_S)
        client.set_protocol(near)
        client.resume_reading()
