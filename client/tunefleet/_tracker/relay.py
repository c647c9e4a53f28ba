"""The tracker that relayed sessions pass through, and leaving it after a failover."""

import asyncio
import contextlib
import socket

from tunefleet_protocol.tracker.extension import BEAT_S
from tunefleet_system.address import Address
from tunefleet_system.tracker.finder import TrackerFinder


class Relay:
    """Owns one task for all its sessions, which ends a beat after the last of them.

    A tracker that is frozen or cut off leaves its sessions open, and so we must cut them.
    """

    def __init__(self, finder: TrackerFinder, address: Address) -> None:
        self.address = address
        self._finder = finder
        self._sessions: list[socket.socket] = []
        self._watching: asyncio.Task[None] | None = None

    def watch(self, session: socket.socket) -> None:
        """Until it is closed. It is shut down if another tracker takes over first."""
        if len(self._finder.route.addresses) > 1:
            self._sessions.append(session)
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._cut_when_replaced())

    async def _cut_when_replaced(self) -> None:
        while self._sessions:
            await asyncio.sleep(BEAT_S)
            self._sessions = [each for each in self._sessions if each.fileno() != -1]
            if self._sessions and await self._finder.is_replaced(self.address):
                for session in self._sessions:
                    with contextlib.suppress(OSError):
                        session.shutdown(socket.SHUT_RDWR)
                self._sessions = []
