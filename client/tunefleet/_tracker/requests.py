"""What to ask a tracker for, how long to wait, and why the wait was in vain."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet_protocol.report import Kind, make_report
from tunefleet_protocol.tracker.extension import MAX_NAME_CHARS

from .._failure import SessionFailed
from .broker import Broker
from .inquiries import status_or_reason
from .keys import describe_key as describe_key
from .keys import devices_of as devices_of
from .ticket import Ticket

MIN_WAIT_S = 1.0
MAX_SECONDS = 1e9


@dataclass(frozen=True)
class LeaseRequest:
    """A `timeout` of None or 0, and a `wait` of None, set no limit."""

    key: str
    priority: float
    timeout: float | None
    wait: float | None

    def __post_init__(self) -> None:
        if not (0 < len(self.key) <= 2 * MAX_NAME_CHARS and self.key.isprintable()):
            raise ValueError(f"{self.key!r} is not a device key")
        if not math.isfinite(self.priority):
            raise ValueError(f"priority must be a finite number, not {self.priority}")
        for name, seconds in (("timeout", self.timeout), ("wait", self.wait)):
            if seconds is not None and not 0 <= seconds <= MAX_SECONDS:
                raise ValueError(f"{name} must be a number of seconds or None, not {seconds}")


class WaitRanOut(SessionFailed):
    pass


async def request_ticket(
    broker: Broker, request: LeaseRequest, avoid: Sequence[str] = ()
) -> Ticket:
    wait_s = None if request.wait is None else max(request.wait, MIN_WAIT_S)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            return await broker.request(request.key, request.priority, avoid)
    fleet = await status_or_reason(broker.tracker)
    if not broker.tracker.reached:
        raise ConnectionError(fleet)
    why = fleet if isinstance(fleet, str) else describe_key(fleet, request.key)
    if broker.rejection and broker.rejection not in why:
        why = f"{broker.rejection}; {why}"
    message = f"no device was granted within {wait_s:g} s: {why}"
    raise WaitRanOut(make_report(Kind.NO_DEVICE, message, key=request.key, elapsed_s=wait_s))
