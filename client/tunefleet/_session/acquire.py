"""From a request to a started session."""

import asyncio
import logging
import time
from collections.abc import Sequence

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.report import Kind, make_report
from tunefleet_system import tcp

from .._tracker.broker import Broker
from .._tracker.inquiries import session_record, status_or_reason
from .._tracker.requests import LeaseRequest, describe_key, devices_of, request_ticket
from .._tracker.ticket import Ticket
from .breaks import release_in
from .lease import Lease

log = logging.getLogger("tunefleet")

MAX_DEAD_TICKETS = 5
CHECK_KEY_AFTER_S = 0.5


async def acquire(
    broker: Broker,
    request: LeaseRequest,
    avoid: Sequence[str] = (),
    look_up: tuple[str, ...] = (),
    *,
    for_tvm: bool = False,
) -> Lease:
    """A started session. A ticket for a device that does not let us in is replaced by another."""
    dead: list[str] = []
    while True:
        ticket = await _ticket(broker, request, [*avoid, *dead])
        lease = Lease(broker.tracker, request, ticket, look_up)
        try:
            await lease.dial(for_tvm=for_tvm)
            await lease.greet()
            await lease.start()
        except (OSError, ProtocolError) as error:  # `start` reports its own.
            lease.close()
            # A release voids the match key.
            if release := release_in(await session_record(broker.tracker, ticket.session)):
                raise lease.failure(release) from None
            dead.append(ticket.device)
            if len(dead) == MAX_DEAD_TICKETS:
                message = f"cannot connect to {ticket.address}: {tcp.reason_of(error)}"
                hint = f"`tunefleet doctor --key {request.key}` checks each hop to each device."
                raise lease.failure(make_report(Kind.DEVICE_LOST, message, hint=hint)) from None
        except BaseException:
            lease.close()
            raise
        else:
            return lease


async def _ticket(broker: Broker, request: LeaseRequest, avoid: Sequence[str]) -> Ticket:
    if not broker.waits.is_new(request.key):
        return await request_ticket(broker, request, avoid)
    checking = asyncio.create_task(_check_key(broker, request.key))
    try:
        return await request_ticket(broker, request, avoid)
    finally:
        checking.cancel()


async def _check_key(broker: Broker, key: str) -> None:
    """A stock tracker, or one of our first release, does not say that it has never seen a key."""
    await asyncio.sleep(CHECK_KEY_AFTER_S)
    if broker.waits.was_mentioned(key, time.monotonic()):
        return
    fleet = await status_or_reason(broker.tracker)
    if isinstance(fleet, str) or devices_of(fleet, key):
        return
    if notice := broker.waits.notice(key, describe_key(fleet, key), time.monotonic()):
        log.warning("%s", notice)
