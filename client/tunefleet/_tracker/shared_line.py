"""The one connection on which all our requests to a tunefleet tracker wait."""

import asyncio
import logging
import time

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.session.values import Dialect
from tunefleet_protocol.tracker.extension import (
    BEAT_S,
    Beat,
    Cancel,
    Grant,
    Message,
    Place,
    Refusal,
    Request,
)
from tunefleet_protocol.tracker.module_sender import ModuleSender
from tunefleet_protocol.tracker.modules import ModuleDone, ModuleWanted
from tunefleet_system.address import Address
from tunefleet_system.tls.dialling import Trust
from tunefleet_system.tracker.connection import TrackerConnection, TrackerRejection
from tunefleet_system.tracker.finder import TrackerFinder

from .._failure import SessionFailed
from .relay import Relay
from .ticket import Ticket
from .waits import Waits

log = logging.getLogger("tunefleet")

_DIALECTS: dict[str | None, Dialect] = {dialect.value: dialect for dialect in Dialect}


class SharedLine:
    """It closes itself once it is broken or idle."""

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
