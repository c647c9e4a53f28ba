"""One session on one device: reaching it, bounding it, and explaining its failure."""

import asyncio
import contextlib
import difflib
import math
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from tunefleet_protocol.caller import Caller, RemoteError, greet
from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.explain import explain
from tunefleet_protocol.extension import MAX_NAME_CHARS
from tunefleet_protocol.report import Blame, Kind, Report, find_report, make_report
from tunefleet_protocol.status import DeviceStatus, FleetStatus, Outcome, SessionRecord
from tunefleet_protocol.values import Value
from tunefleet_system import tcp

from ._broker import Broker, Ticket
from ._channel import Channel
from ._failure import SessionFailed
from ._tracker import STOCK, Tracker

GREETING_S = 10.0
STARTUP_S = 60.0
"""For a worker to answer its first packet. A stock server may have to import TVM first."""
OVERTIME_S = 5.0
"""How long past the session's timeout we wait for the server's own report."""
MIN_WAIT_S = 1.0
MAX_SECONDS = 1e9
MAX_DEAD_TICKETS = 5
INQUIRY_S = 3.0
"""For asking the tracker what went wrong."""
_INQUIRY_PAUSE_S = 0.2
_INQUIRY_ROUNDS = 5


@dataclass(frozen=True)
class Terms:
    """What to ask for. A `timeout` of None or 0, and a `wait` of None, set no limit."""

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


class Lease:
    """Call `dial`, `greet` and `start` in turn, and `close` in any case."""

    socket: socket.socket
    caller: Caller

    def __init__(self, tracker: Tracker, terms: Terms, ticket: Ticket) -> None:
        self.ticket = ticket
        self.operation: str | None = None
        self.in_kernel = False
        self._tracker = tracker
        self._terms = terms
        self._began = time.monotonic()
        self._cleanup = contextlib.ExitStack()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def remaining_s(self) -> float | None:
        """Until we give up on the server, which should have ended the session by then."""
        timeout = self._terms.timeout
        return math.ceil(timeout) + OVERTIME_S - self.elapsed_s if timeout else None

    @property
    def expired(self) -> bool:
        return self.elapsed_s >= (self._terms.timeout or math.inf)

    async def dial(self) -> None:
        self.socket = self._cleanup.enter_context(await tcp.dial(self.ticket.address))
        self._channel = Channel(self.socket)

    async def greet(self) -> None:
        self._began = time.monotonic()
        async with asyncio.timeout(GREETING_S):
            await greet(self._channel, self.ticket.match_key, self._terms.timeout)

    async def start(self) -> None:
        self.operation = "start the session"
        async with self.reporting(), asyncio.timeout(STARTUP_S):
            self.caller = await Caller.start(self._channel)
        self.operation = None

    async def ask(self, requests: Sequence[tuple[str, bytes]]) -> list[Value]:
        """Send packets together, each named by its operation, and return their results."""
        self.operation = requests[0][0]
        await self._channel.send(b"".join(packet for _, packet in requests))
        results = []
        for position, (self.operation, _) in enumerate(requests, start=1):
            try:
                results.append(await self.caller.next_result())
            except RemoteError:
                # Hanging up with requests open would go on record as a client that vanished.
                with contextlib.suppress(OSError, ProtocolError):
                    for _ in requests[position:]:
                        with contextlib.suppress(RemoteError):
                            await self.caller.next_result()
                raise
        return results

    def cut(self) -> None:
        """End the connection, even if TVM or a forked child holds the socket too."""
        with contextlib.suppress(OSError, AttributeError):  # It may never have been dialled.
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        self._cleanup.close()

    @contextlib.asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Bounds the block, and turns each way in which it can fail into `SessionFailed`."""
        try:
            async with asyncio.timeout(self.remaining_s):
                yield
        except RemoteError as error:
            raise self.failure(self.read_error(str(error))) from None
        except (OSError, ProtocolError) as error:
            raise self.failure(await self.explain_break(error)) from None

    def failure(self, report: Report) -> SessionFailed:
        """With what we know, where the report does not say."""
        known = {
            "session": self.ticket.session,
            "key": self._terms.key,
            "device": self.ticket.device,
            "operation": self.operation,
            "elapsed_s": round(self.elapsed_s, 3),
        }
        gaps = {name: value for name, value in known.items() if getattr(report, name) is None}
        return SessionFailed(report.model_copy(update=gaps))

    def read_error(self, text: str) -> Report:
        """Our servers put a report in their errors. A stock server's have to be diagnosed."""
        return find_report(text) or explain(text) or make_report(Kind.RUNTIME_ERROR, text.strip())

    async def explain_break(self, error: Exception) -> Report:
        """The connection broke, or fell silent, and no error came over it."""
        overdue = (left_s := self.remaining_s) is not None and left_s < 1
        expired = self.expired
        self.cut()
        if overdue:
            message = f"no answer within {OVERTIME_S:g} s of the session's {self._limit} timeout"
            hint = "The server should have ended the session. Check that it is not frozen."
            return make_report(Kind.TIMEOUT, message, blame=Blame.DEVICE, hint=hint)
        report = await self._report_at_tracker()
        # When the link fails, the server believes that the client has left.
        if report and (report.kind, report.blame) != (Kind.CANCELLED, Blame.CLIENT):
            return report
        if expired:  # `tvm_rpc` just hangs up.
            return make_report(Kind.TIMEOUT, f"the session ran past its {self._limit} timeout")
        if self.in_kernel and isinstance(error, ConnectionError) and await self._server_lives():
            # Taking this kernel elsewhere would cost a stock Python server each time.
            message = "the connection closed but the server lives, so the kernel probably crashed"
            return make_report(Kind.CONNECTION_LOST, message, blame=Blame.WORKLOAD)
        reason = tcp.reason_of(error).strip().rpartition("\n")[2]
        return make_report(Kind.CONNECTION_LOST, f"the connection to the device broke: {reason}")

    @property
    def _limit(self) -> str:
        return f"{self._terms.timeout:g} s"

    async def _report_at_tracker(self) -> Report | None:
        """The server's report travels by another road, and may be a moment behind."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(INQUIRY_S):
                for _ in range(_INQUIRY_ROUNDS if self.ticket.session else 0):
                    session = str(self.ticket.session)
                    record = await self._tracker.get(SessionRecord, "sessions", session)
                    if record.report or record.outcome != Outcome.RUNNING:
                        return record.report
                    await asyncio.sleep(_INQUIRY_PAUSE_S)
        return None

    async def _server_lives(self) -> bool:
        """Whether it is a stock server that the tracker still lists."""
        await asyncio.sleep(_INQUIRY_PAUSE_S)
        fleet = await _status_or_reason(self._tracker)
        return isinstance(fleet, FleetStatus) and any(
            (device.name, device.server) == (self.ticket.device, STOCK) for device in fleet.devices
        )


async def request_ticket(broker: Broker, terms: Terms, avoid: Sequence[str] = ()) -> Ticket:
    wait_s = None if terms.wait is None else max(terms.wait, MIN_WAIT_S)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            return await broker.request(terms.key, terms.priority, avoid)
    fleet = await _status_or_reason(broker.tracker)
    if not broker.tracker.reached:
        raise ConnectionError(fleet)
    why = fleet if isinstance(fleet, str) else describe_key(fleet, terms.key)
    message = f"no device was granted within {wait_s:g} s: {why}"
    raise WaitRanOut(make_report(Kind.NO_DEVICE, message, key=terms.key, elapsed_s=wait_s))


async def acquire(broker: Broker, terms: Terms, avoid: Sequence[str] = ()) -> Lease:
    """A started session. A ticket for a device that does not let us in is replaced by another."""
    dead: list[str] = []
    while True:
        lease = Lease(broker.tracker, terms, await request_ticket(broker, terms, [*avoid, *dead]))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lease.close)
            try:
                await lease.dial()
                await lease.greet()
            except (OSError, ProtocolError) as error:
                dead.append(lease.ticket.device)
                if len(dead) < MAX_DEAD_TICKETS:
                    continue
                message = f"cannot connect to {lease.ticket.address}: {tcp.reason_of(error)}"
                hint = f"`tunefleet doctor --key {terms.key}` checks each hop to each device."
                report = make_report(Kind.DEVICE_LOST, message, hint=hint)
                raise lease.failure(report) from None
            await lease.start()
            cleanup.pop_all()
            return lease


def devices_of(fleet: FleetStatus, key: str) -> list[DeviceStatus]:
    """Only a tunefleet tracker understands `KEY@NAME`, and a registered key comes first."""
    keyed = [device for device in fleet.devices if device.key == key]
    if keyed or fleet.tracker == STOCK:
        return keyed
    return [device for device in fleet.devices if f"{device.key}@{device.name}" == key]


def describe_key(fleet: FleetStatus, key: str) -> str:
    """Why a request for `key` would have to wait."""
    states = Counter(str(device.state) for device in devices_of(fleet, key))
    if states:
        return f"{key!r} has " + ", ".join(f"{count} {state}" for state, count in states.items())
    in_use = sorted({device.key for device in fleet.devices})
    if not in_use:
        return "the tracker has no devices"
    nearest = difflib.get_close_matches(key, in_use, n=5, cutoff=0)
    return f"no device has the key {key!r}; the nearest keys are {', '.join(nearest)}"


async def _status_or_reason(tracker: Tracker) -> FleetStatus | str:
    try:
        async with asyncio.timeout(INQUIRY_S):
            return await tracker.status()
    except TimeoutError as error:
        return str(tracker.unreachable(error))
    except ConnectionError as error:
        return str(error)
