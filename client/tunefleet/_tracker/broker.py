"""Getting devices from a tracker, through its restarts.

A tunefleet tracker takes all our requests on one connection. A stock one can neither tell its
answers apart nor forget a request, so each request to it has a connection of its own.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.report import Blame, Kind, Report, make_report
from tunefleet_protocol.session.values import Dialect
from tunefleet_protocol.text import one_line
from tunefleet_protocol.tracker import stock
from tunefleet_protocol.tracker.extension import (
    BEAT_S,
    Beat,
    Cancel,
    Finding,
    Grant,
    Message,
    Place,
    Refusal,
    Request,
    Timing,
)
from tunefleet_protocol.tracker.module_sender import ModuleSender
from tunefleet_protocol.tracker.modules import ModuleDone, ModuleWanted
from tunefleet_system.address import Address
from tunefleet_system.tls.dialling import Trust
from tunefleet_system.tracker_connection import TrackerConnection, TrackerRejection
from tunefleet_system.tracker_finder import TrackerFinder

from .._failure import SessionFailed
from .api import MAX_REASON_CHARS, Denied, NotTrusted, TrackerApi
from .relay import Relay
from .timings import TimingFilter
from .waits import Waits

log = logging.getLogger("tunefleet")

RECONNECT_EVERY_S = 0.25
FIRST_CONTACT_S = 3.0
"""How long to keep dialling a tracker that has never answered."""
MAX_AVOIDED = 16
DISTRUST_S = 3600.0
TELL_S = 1.0
_LOOK_EVERY_S = 0.002
MAX_REJECTIONS = 3
"""Of one request, in a row and each at once. A tracker also drops a client that has stalled."""
MAX_PLAIN_MENTIONS = 16

_DIALECTS: dict[str | None, Dialect] = {dialect.value: dialect for dialect in Dialect}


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


class Broker:
    """Owns the connection on which requests wait, and asks again whenever it breaks."""

    def __init__(self, tracker: TrackerApi) -> None:
        self.tracker = tracker
        self.rejection: str | None = None
        """Why the tracker last closed our connection, if it has granted nothing since."""
        self.is_extended = False
        """Whether the last grant came from a tunefleet tracker."""
        self.waits = Waits()
        self._outage: str | None = None
        """Why the tracker cannot be reached, as the user was last told."""
        self._mentioned_plain: set[str] = set()
        self._distrusted_until: dict[str, float] = {}
        self._timings = TimingFilter()
        self._modules = ModuleSender()
        self._ids = itertools.count(1)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._dialling = asyncio.Lock()
        self._shared: _SharedLine | None = None

    async def request(self, key: str, priority: float, avoid: Sequence[str] = ()) -> Ticket:
        """Waits until cancelled. Raises `SessionFailed` if the tracker refuses."""
        if self._distrusted_until:
            now = time.monotonic()
            avoid = [*(name for name, end in self._distrusted_until.items() if end > now), *avoid]
        request = Request(
            id=next(self._ids), key=key, priority=priority, avoid=tuple(avoid[-MAX_AVOIDED:])
        )
        self.waits.begin(request.id, key)
        try:
            ticket = await self._ask(request)
        finally:
            self.waits.end(request.id)
        self.waits.granted(key, time.monotonic())
        if self.tracker.route.secure and ticket.trust is None:
            self._mention_plain(ticket.device)
        return ticket

    def _mention_plain(self, device: str) -> None:
        if device not in self._mentioned_plain and len(self._mentioned_plain) < MAX_PLAIN_MENTIONS:
            self._mentioned_plain.add(device)
            log.warning(
                "sessions with %s are not encrypted: its server does not reach the tracker by TLS",
                one_line(device),
            )

    async def _ask(self, request: Request) -> Ticket:
        rejections = 0
        while True:
            line = await self._connect()
            asked = time.monotonic()
            try:
                if isinstance(line, _SharedLine):
                    ticket = await line.ask(request)
                    self.rejection, self.is_extended = None, True
                    return ticket
                self.is_extended = False
                with contextlib.closing(line):
                    return await _ask_stock(line, request)
            except TrackerRejection as error:
                self.rejection = str(error)
                rejections = rejections + 1 if time.monotonic() - asked < BEAT_S else 0
                if rejections == MAX_REJECTIONS:
                    hint = "Read the tracker's log, and check that its release suits this client's."
                    report = make_report(Kind.NO_DEVICE, self.rejection, hint=hint, key=request.key)
                    raise SessionFailed(report) from None
            except (OSError, ProtocolError):
                rejections = 0
            await asyncio.sleep(RECONNECT_EVERY_S)

    async def tell_finding(self, report: Report, module: bytes | None = None) -> None:
        """For history and status. A device that it blames is passed over for a while.

        `module` is the one that the report names, for the tracker to keep.
        """
        if report.blame == Blame.DEVICE and report.device:
            self._distrusted_until.pop(report.device, None)
            self._distrusted_until[report.device] = time.monotonic() + DISTRUST_S
            if len(self._distrusted_until) > MAX_AVOIDED:
                del self._distrusted_until[next(iter(self._distrusted_until))]
        if report.session:
            await self._tell(Finding(session=report.session, report=report))
            if module and report.module_sha256:
                await self._offer_module(report.session, report.module_sha256, module)

    async def _offer_module(self, session: str, sha256: str, module: bytes) -> None:
        """Waits a moment, since the process may be about to end. Then it goes on unwatched."""
        if not (line := self._shared):
            return
        # If earlier ones still wait, someone has waited for them: the tracker may be too old.
        worth_waiting = not self._modules
        line.tell(*self._modules.add(session, sha256, module, time.monotonic()))
        deadline = time.monotonic() + TELL_S
        while worth_waiting and self._modules and line.is_open and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_EVERY_S)

    async def tell_timing(self, device: str, work: str, seconds: float) -> None:
        if self._timings.is_news(device, work, seconds, time.monotonic()):
            await self._tell(Timing(device=device, work=work, seconds=seconds))

    async def _tell(self, message: Finding | Timing) -> None:
        """A tracker that is away goes without."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(TELL_S):
                line = await self._connect()
            if isinstance(line, _SharedLine):
                line.tell(message)
            else:
                line.close()

    async def _connect(self) -> "_SharedLine | TrackerConnection":
        if self._loop is not (loop := asyncio.get_running_loop()):  # A new loop, or a fork.
            self._loop, self._dialling, self._shared = loop, asyncio.Lock(), None
            self._modules = ModuleSender()
        if self._shared and self._shared.is_open:
            return self._shared
        began = time.monotonic()
        # One at a time: a stock tracker listens with a backlog of one.
        async with self._dialling:
            while not (self._shared and self._shared.is_open):
                try:
                    line = await self.tracker.open_line()
                except ConnectionError as error:
                    in_vain = (
                        isinstance(error, NotTrusted) or time.monotonic() - began > FIRST_CONTACT_S
                    )
                    if isinstance(error, Denied) or (in_vain and not self.tracker.reached):
                        raise
                    if in_vain and str(error) != self._outage:
                        self._outage = str(error)
                        log.warning("%s; trying again", one_line(self._outage, MAX_REASON_CHARS))
                    await asyncio.sleep(RECONNECT_EVERY_S)
                    continue
                self._outage = None
                if line.welcome is None:
                    return line
                self._shared = _SharedLine(line, self.tracker.finder, self._modules, self.waits)
            return self._shared


class _SharedLine:
    """A connection to a tunefleet tracker. It closes itself once it is broken or idle."""

    def __init__(
        self, line: TrackerConnection, finder: TrackerFinder, modules: ModuleSender, waits: Waits
    ) -> None:
        self.is_open = True
        self._line = line
        self._finder = finder
        self._relay = Relay(finder, line.address)
        self._waits = waits
        self._modules = modules
        self._rejection: str | None = None
        self._answers: dict[int, asyncio.Future[Grant | Refusal | None]] = {}
        self._unsent: list[Request | Cancel] = []
        self._loop = asyncio.get_running_loop()
        self._unanswered_beats = 0
        self._beat_timer = self._loop.call_later(BEAT_S, self._beat)
        self._listener = asyncio.create_task(self._listen())
        self._listener.add_done_callback(lambda _: self._close())
        self.tell(*modules.start())

    async def ask(self, request: Request) -> Ticket:
        future = self._answers[request.id] = self._loop.create_future()
        self._send(request)
        try:
            answer = await future
        except asyncio.CancelledError:
            self._send(Cancel(id=request.id))
            raise
        finally:
            del self._answers[request.id]
        if answer is None:
            if self._rejection:
                raise TrackerRejection(self._rejection)
            raise ConnectionResetError("the tracker went away")
        if isinstance(answer, Refusal):
            raise SessionFailed(answer.report)
        return self._ticket_in(answer)

    def _ticket_in(self, grant: Grant) -> Ticket:
        address, dialect = Address(grant.host, grant.port), _DIALECTS.get(grant.dialect)
        relay = self._relay if grant.relayed else None
        if relay:  # Behind a load balancer, the tracker does not know the address that we reach.
            address, trust = relay.address, self._finder.route.trust_at(relay.address)
        else:
            trust = Trust(grant.fingerprint) if grant.fingerprint else None
        return Ticket(address, grant.match_key, grant.device, grant.session, dialect, trust, relay)

    def tell(self, *messages: Message) -> None:
        """At once, since the process may be about to end."""
        if messages:
            self._line.send(*messages)

    def _send(self, message: Request | Cancel) -> None:
        """A batch makes several requests at once, and they share a packet."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        self._line.send(*self._unsent)
        self._unsent.clear()

    async def _listen(self) -> None:
        try:
            while True:
                message = await self._line.receive()
                self._unanswered_beats = 0
                if isinstance(message, Grant | Refusal):
                    future = self._answers.get(message.id)
                    if future and not future.done():
                        future.set_result(message)
                elif isinstance(message, Place):
                    if notice := self._waits.place(message, time.monotonic()):
                        log.warning("%s", notice)
                elif isinstance(message, ModuleWanted | ModuleDone):
                    self.tell(*self._modules.take(message))
        except TrackerRejection as error:
            self._rejection = str(error)
        except (OSError, ProtocolError):
            pass

    def _beat(self) -> None:
        self.tell(*self._modules.expire(time.monotonic()))
        may_live = self._unanswered_beats < self._finder.max_unanswered_beats
        if (self._answers or self._modules) and may_live:
            self._unanswered_beats += 1
            self._line.send(Beat())
            self._beat_timer = self._loop.call_later(BEAT_S, self._beat)
        else:
            self.is_open = False  # Now, or a request would reserve a device and never hear of it.
            self._listener.cancel()

    def _close(self) -> None:
        self.is_open = False
        self._beat_timer.cancel()
        del self._listener  # Its traceback holds us, and so would keep TLS's buffers for long.
        self._line.close()
        for future in self._answers.values():
            if not future.done():
                future.set_result(None)


async def _ask_stock(line: TrackerConnection, request: Request) -> Ticket:
    line.send_stock(stock.device_request(request.key, request.priority))
    while True:
        try:
            async with asyncio.timeout(BEAT_S):
                reply = await line.receive_stock()
        except TimeoutError:
            reply = await line.ask_stock(stock.PING_REQUEST)
        if not stock.is_ok(reply):  # That would be the answer to a ping.
            break
    try:
        host, port, match_key = stock.grant_in(reply)
    except ProtocolError as error:
        raise SessionFailed(make_report(Kind.NO_DEVICE, str(error), key=request.key)) from None
    address = Address(host, port)
    return Ticket(address, match_key, device=str(address))
