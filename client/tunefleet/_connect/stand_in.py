"""The local port. Its grants name itself, so both requests and sessions arrive here."""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from typing import Any, cast

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.session.handshake import WRONG_KEY, Greeting, split_greeting
from tunefleet_protocol.tracker.frames import TRACKER_MAGIC
from tunefleet_system import tcp
from tunefleet_system.listening import BACKLOG

from .._tracker.broker import Broker
from .conversation import Conversation, Start
from .grants import Grants
from .session import carry_session

log = logging.getLogger(__name__)

OPENING_S = 10.0


async def stand_in(broker: Broker, listener: socket.socket, stop: asyncio.Event) -> None:
    """Serves until `stop`, which ends the sessions and the waits."""
    grants = Grants()
    async with asyncio.TaskGroup() as tasks:
        running: set[asyncio.Task[None]] = set()

        def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
            running.add(task := tasks.create_task(work))
            task.add_done_callback(running.discard)
            return task

        server = await asyncio.get_running_loop().create_server(
            lambda: _Opening(broker, grants, start), sock=listener, backlog=BACKLOG
        )
        await stop.wait()
        server.close()
        for task in running:
            task.cancel()


class _Opening(asyncio.Protocol):
    """Reads until it is plain what a caller wants, and hands the connection on."""

    def __init__(self, broker: Broker, grants: Grants, start: Start) -> None:
        self._broker, self._grants, self._start = broker, grants, start
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(OPENING_S, self._transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += data
        tcp.acknowledge_now(self._transport.get_extra_info("socket"))
        if self._received.startswith(TRACKER_MAGIC):
            self._deadline.cancel()
            conversation = Conversation(self._transport, self._broker, self._grants, self._start)
            self._transport.set_protocol(conversation)
            self._transport.write(TRACKER_MAGIC)
            conversation.data_received(self._received[len(TRACKER_MAGIC) :])
            return
        try:
            if split := split_greeting(self._received):
                self._greeted(Greeting.parse(split[0]))
        except ProtocolError as error:
            log.warning("closed a connection: %s", error)
            self._transport.close()

    def _greeted(self, greeting: Greeting) -> None:
        self._deadline.cancel()
        if ticket := self._grants.take(greeting.key):
            self._transport.pause_reading()
            self._start(carry_session(self._transport, self._received, ticket))
        else:
            self._transport.write(WRONG_KEY)
            self._transport.close()
