"""One session on one device: its connection, its deadline, and its failures as reports."""

import contextlib
import functools
import math
import socket
import time
from collections.abc import AsyncIterator, Sequence

from tunefleet_protocol.diagnosis.explain import explain
from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.report import Kind, Report, find_report, make_report
from tunefleet_protocol.session import packets
from tunefleet_protocol.session.caller import Caller, receive_greeting
from tunefleet_protocol.session.findings import REPORT_FUNCTION
from tunefleet_protocol.session.handshake import CLIENT, Greeting
from tunefleet_protocol.session.packets import Code
from tunefleet_protocol.session.replies import RemoteError, Replies, address_in, result_of
from tunefleet_protocol.session.values import Dialect
from tunefleet_system import tcp
from tunefleet_system.tls.dialling import shake_hands
from tunefleet_system.tls.tunnel import tunnel

from .._failure import SessionFailed
from .._tracker.api import TrackerApi
from .._tracker.inquiries import INQUIRY_S, session_record, settled_status
from .._tracker.requests import LeaseRequest
from .._tracker.ticket import Ticket
from .breaks import (
    OVERTIME_S,
    Break,
    judge_unreported,
    recorded_cause,
    relay_replaced,
    with_final_release,
)
from .channel import Channel, TlsChannel

GREETING_S = 10.0
STARTUP_S = 60.0
"""For a worker to answer its first packet. A stock server may have to import TVM first."""

Request = tuple[str, bytes]
"""An operation in words, and its packet."""


class RequestFailed(RemoteError):
    """The error of one among several requests that were sent together."""

    def __init__(self, text: str, position: int) -> None:
        super().__init__(text)
        self.position = position


class Lease:
    """Owns a session's socket. Call `dial`, `greet` and `start` in turn, and always `close`."""

    socket: socket.socket
    caller: Caller
    _channel: Channel

    def __init__(
        self,
        tracker: TrackerApi,
        request: LeaseRequest,
        ticket: Ticket,
        look_up: tuple[str, ...] = (),
    ) -> None:
        self.ticket = ticket
        self.operation: str | None = None
        self.in_kernel = False
        self.functions: dict[str, int] = {}
        """The handle of each name in `look_up`, or 0 if the runtime lacks it."""
        self._tracker = tracker
        self._request = request
        self._look_up = look_up
        self._began = time.monotonic()
        self._dialled = False
        self._tunefleet_server = ticket.dialect is not None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def remaining_s(self) -> float | None:
        """Until we give up on the server, which should have ended the session by then."""
        timeout = self._request.timeout
        return math.ceil(timeout) + OVERTIME_S - self.elapsed_s if timeout else None

    @property
    def expired(self) -> bool:
        return self.elapsed_s >= (self._request.timeout or math.inf)

    async def dial(self, *, for_tvm: bool = False) -> None:
        """`for_tvm` makes `socket` one that takes plain text, also if the session uses TLS."""
        sock, trust = await tcp.dial(self.ticket.address), self.ticket.trust
        if trust and for_tvm:
            sock, trust = await tunnel(sock, trust), None
        self.socket, self._channel, self._dialled = sock, Channel(sock), True
        if self.ticket.relay:
            self.ticket.relay.watch(sock)
        if trust:
            self._channel = TlsChannel(sock, await shake_hands(sock, trust))

    async def greet(self) -> None:
        self._began = time.monotonic()
        self._channel.allow(GREETING_S)
        data = Greeting(CLIENT, self.ticket.match_key, self._request.timeout).encode()
        if dialect := self._early_dialect:
            data += packets.INIT_SERVER + _look_ups(dialect, self._look_up)
        await self._channel.send(data)
        await receive_greeting(self._channel)

    async def start(self) -> None:
        self.operation = "start the session"
        self._channel.allow(min(STARTUP_S, self.remaining_s or math.inf))
        async with self.reporting():
            if dialect := self._early_dialect:
                self.caller = Caller(self._channel, dialect)
                _, *found = await self._answers([self.operation] * (1 + len(self._look_up)))
            else:
                self.caller = await Caller.start(self._channel)
                self._tunefleet_server |= self.caller.tunefleet_server
                dialect = self.caller.dialect
                await self._channel.send(_look_ups(dialect, self._look_up))
                found = await self._answers([self.operation] * len(self._look_up))
            for name, reply in zip(self._look_up, found, strict=True):
                self.functions[name] = address_in(dialect, reply)
        self._channel.allow(self.remaining_s)
        self.operation = None

    @property
    def _early_dialect(self) -> Dialect | None:
        """Set if the first requests go with the greeting."""
        return self.ticket.dialect if self._look_up else None

    async def ask(self, requests: Sequence[Request]) -> list[bytes]:
        """Send requests together, and return their replies."""
        operations, parts = zip(*requests, strict=True)
        self.operation = operations[0]
        await self._channel.send(b"".join(parts))
        return await self._answers(operations)

    async def _answers(self, operations: Sequence[str]) -> list[bytes]:
        """Reads on after an error: hanging up would go on record as a client that vanished."""
        replies = Replies(len(operations))
        try:
            await self._channel.receive_replies(replies)
        except (OSError, ProtocolError):
            if replies.first_error is None:
                self.operation = operations[len(replies.packets)]
                raise
        if (position := replies.first_error) is not None:
            self.operation = operations[position]
            try:
                result_of(self.caller.dialect, replies.packets[position])
            except RemoteError as error:
                raise RequestFailed(str(error), position) from None
        return replies.packets

    def cut(self) -> None:
        """End the connection, even if TVM or a forked child holds the socket too."""
        if self._dialled:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        if self._dialled:
            self._channel.close()

    @contextlib.asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Turns each way in which the block's requests can fail into `SessionFailed`."""
        try:
            yield
        except RemoteError as error:
            raise self.failure(self.read_error(str(error))) from None
        except (OSError, ProtocolError) as error:
            raise self.failure(await self.explain_break(error)) from None

    async def finding(self, report: Report) -> SessionFailed:
        """A failure that only we have seen. The server is told, for its history and its checks."""
        failure = self.failure(report)
        if self._tunefleet_server:
            self._channel.allow(INQUIRY_S)
            with contextlib.suppress(OSError, ProtocolError, RemoteError):
                if function := await self.caller.function(REPORT_FUNCTION):
                    await self.caller.call(function, failure.report.model_dump_json())
        return failure

    def failure(self, report: Report) -> SessionFailed:
        """With what we know, where the report does not say."""
        known = {
            "session": self.ticket.session,
            "key": self._request.key,
            "device": self.ticket.device,
            "operation": self.operation,
            "elapsed_s": round(self.elapsed_s, 3),
        }
        gaps = {name: value for name, value in known.items() if getattr(report, name) is None}
        return SessionFailed(with_final_release(report.model_copy(update=gaps)))

    def read_error(self, text: str) -> Report:
        """Our servers put a report in their errors. A stock server's have to be diagnosed."""
        return find_report(text) or explain(text) or make_report(Kind.RUNTIME_ERROR, text.strip())

    async def explain_break(self, error: Exception) -> Report:
        """The connection broke, or fell silent, and no error came over it."""
        overdue = (left_s := self.remaining_s) is not None and left_s < 1
        relay = self.ticket.relay
        broken = Break(
            error,
            self.ticket,
            expired_s=self._request.timeout if self.expired else None,
            overdue=overdue,
            in_kernel=self.in_kernel,
            tunefleet_server=self._tunefleet_server,
            through_tracker=relay is not None
            or self.ticket.address.port == self._tracker.address.port,
        )
        self.cut()
        record = await session_record(self._tracker, self.ticket.session, patient=True)
        if cause := recorded_cause(broken, record):
            return cause
        if relay and relay.address != self._tracker.address:
            return relay_replaced(relay.address)
        return judge_unreported(
            broken, record, await settled_status(self._tracker) if broken.needs_status else None
        )


@functools.cache
def _look_ups(dialect: Dialect, names: tuple[str, ...]) -> bytes:
    return b"".join(packets.packet(dialect, Code.GET_GLOBAL_FUNC, name) for name in names)
