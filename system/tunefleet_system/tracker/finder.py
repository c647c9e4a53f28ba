"""Finds the tracker that is active, among those of a route."""

import asyncio
import contextlib
import random

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.tracker.extension import BEAT_S, SILENCE_S, Hello

from ..address import Address
from ..tcp import reason_of
from .connection import HungUp, TrackerConnection, TrackerRejection, Untrusted
from .route import TrackerRoute

HEAD_START_S = 0.25
"""For the tracker that answered last, before the others are dialled too."""
REDIAL_S = 0.4
ELECTION_S = 8.0
"""How long a standby is given to take over."""


class TrackerFinder:
    """Remembers which tracker answered last, and tries that one first."""

    def __init__(self, route: TrackerRoute, user: str | None = None) -> None:
        self.route = route
        self.address = route.addresses[0]
        self.max_unanswered_beats = 2 if len(route.addresses) > 1 else int(SILENCE_S // BEAT_S)
        """After that a tracker is given up: sooner if another may have taken over."""
        self._hello = Hello(user=user, token=route.token)

    async def connect(self) -> TrackerConnection:
        """Raises as `TrackerConnection` does. The text then has each address's failure."""
        if len(self.route.addresses) == 1:
            return await TrackerConnection.open(self.route, self.address, self._hello)
        connection = await _Search(self.route, self._hello, self.address).run()
        self.address = connection.address
        return connection

    async def is_replaced(self, address: Address) -> bool:
        """Whether that tracker fails, and another answers."""
        with contextlib.suppress(OSError, ProtocolError):
            async with asyncio.timeout(BEAT_S):
                (await TrackerConnection.open(self.route, address, self._hello)).close()
            return False
        with contextlib.suppress(OSError, ProtocolError):
            (active := await self.connect()).close()
            return active.address != address
        return False


class _Search:
    """Dials each address on its own schedule, since a frozen tracker accepts and says nothing."""

    def __init__(self, route: TrackerRoute, hello: Hello, favourite: Address) -> None:
        self._route, self._hello, self._favourite = route, hello, favourite
        self._loop = asyncio.get_running_loop()
        self._found: asyncio.Future[TrackerConnection | Exception] = self._loop.create_future()
        self._favourite_failed = asyncio.Event()
        self._failures: dict[Address, Exception] = {}
        self._deadline = self._loop.time() + ELECTION_S

    async def run(self) -> TrackerConnection:
        head_start = self._loop.call_later(HEAD_START_S, self._favourite_failed.set)
        dialling = [asyncio.create_task(self._dial(each)) for each in self._route.addresses]
        try:
            found = await self._found
        except asyncio.CancelledError:
            if not self._found.cancelled() and isinstance(
                unwanted := self._found.result(), TrackerConnection
            ):
                unwanted.close()
            raise
        finally:
            head_start.cancel()
            for task in dialling:
                task.cancel()
        if isinstance(found, Exception):
            raise found
        return found

    async def _dial(self, address: Address) -> None:
        if address != self._favourite:
            await self._favourite_failed.wait()
        while True:
            try:
                connection = await TrackerConnection.open(self._route, address, self._hello)
            except (OSError, ProtocolError) as error:
                self._note_failure(address, error)
            except Exception as error:  # Or the search would wait for ever.
                if not self._found.done():
                    self._found.set_result(error)
                return
            else:
                if self._found.done():
                    connection.close()
                else:
                    self._found.set_result(connection)
                return
            await asyncio.sleep(REDIAL_S * random.uniform(0.5, 1.0))

    def _note_failure(self, address: Address, error: Exception) -> None:
        self._favourite_failed.set()
        self._failures[address] = error
        if self._found.done():
            return
        failures = self._failures.values()
        has_standby = any(isinstance(each, HungUp) for each in failures)
        worth_waiting = has_standby and self._loop.time() < self._deadline
        if isinstance(error, TrackerRejection):  # Only the active one says that.
            self._found.set_result(error)
        elif len(failures) == len(self._route.addresses) and not worth_waiting:
            reasons = (
                f"{each}: {reason_of(self._failures[each])}" for each in self._route.addresses
            )
            hopeless = all(isinstance(each, Untrusted) for each in failures)
            self._found.set_result((Untrusted if hopeless else OSError)("; ".join(reasons)))
