"""Saves history in batches on a thread of its own. A failing disk never reaches the scheduler."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tunefleet_system.daemon import StartupError

from ..clock import WallClock
from ..core.effects import Memory, Remember, Topic
from ..core.model import RUNNING, Session
from .schema import NewerSchemaError
from .store import FILE_NAME, Store, row_of

FLUSH_EVERY_S = 0.5
MAX_UNSAVED_SESSIONS = 20_000
_FLUSHES_PER_PRUNE = 4

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Receipt = Callable[[], None]


class HistoryError(Exception):
    pass


class Recorder:
    def __init__(self, folder: Path, retention_s: float, clock: WallClock) -> None:
        self._folder = folder
        self._retention_s = retention_s
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "history")
        self._store: Store | None = None
        self._flushing = asyncio.Lock()
        self._sessions: dict[Session, _Receipt | None] = {}
        self._notes: dict[tuple[Topic, str], Remember] = {}
        self.problem: str | None = None
        """Why history is not being saved."""

    async def open(self) -> Memory:
        try:
            return await self._call(Store.recall)
        except HistoryError as error:
            if isinstance(error.__cause__, NewerSchemaError):
                raise StartupError(str(error)) from None
            self._complain(error)
            return {}

    def record(self, session: Session, then: _Receipt | None = None) -> None:
        """Save the session as it is at the next flush, and call `then` once it is on disk."""
        if session in self._sessions:
            if then:
                self._sessions[session] = then
        elif len(self._sessions) < MAX_UNSAVED_SESSIONS:
            self._sessions[session] = then

    def remember(self, note: Remember) -> None:
        self._notes[note.topic, note.name] = note

    async def read(self, query: Callable[[Store], _Result]) -> _Result:
        """Sees all that was recorded before the call. Raises `HistoryError`."""
        if not self.problem:
            await self.flush()
        return await self._call(query)

    async def flush(self, *, except_new: bool = False) -> None:
        """`except_new` leaves sessions that have just begun. Most then need only one write."""
        async with self._flushing:
            sessions, self._sessions = self._sessions, {}
            notes, self._notes = self._notes, {}
            if except_new:
                cutoff = time.monotonic() - FLUSH_EVERY_S
                new = [s for s in sessions if s.outcome is RUNNING and s.started > cutoff]
                self._sessions = {session: sessions.pop(session) for session in new}
            if not sessions and not notes:
                return
            offset = self._clock.offset

            def write(store: Store) -> None:
                # A session that changes while we read it is in the next batch too.
                store.write([row_of(session, offset) for session in sessions], notes.values())

            try:
                await asyncio.shield(self._call(write))
            except HistoryError as error:
                self._complain(error)
                newer, self._sessions = self._sessions, sessions
                for session, receipt in newer.items():
                    self.record(session, receipt)
                self._notes = notes | self._notes
                return
            if self.problem:
                log.warning("history is being saved again")
                self.problem = None
            for receipt in filter(None, sessions.values()):
                receipt()

    async def keep_saving(self) -> None:
        while True:
            with contextlib.suppress(HistoryError):  # The next write reports it.
                await self._call(lambda store: store.prune(time.time() - self._retention_s))
            for _ in range(_FLUSHES_PER_PRUNE):
                await asyncio.sleep(FLUSH_EVERY_S)
                await self.flush(except_new=True)

    async def close(self) -> None:
        await self.flush()
        if self._store:
            await self._call(Store.close)
        self._thread.shutdown()

    async def _call(self, work: Callable[[Store], _Result]) -> _Result:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, lambda: work(self._opened()))
        except (sqlite3.Error, OSError, NewerSchemaError) as error:
            raise HistoryError(f"cannot use {self._folder / FILE_NAME}: {error}") from error

    def _opened(self) -> Store:
        if self._store is None:
            self._store = Store(self._folder)
            # On a full disk, what was stored must still be readable.
            with contextlib.suppress(sqlite3.OperationalError):
                self._store.abandon_running()
        return self._store

    def _complain(self, error: HistoryError) -> None:
        if str(error) != self.problem:
            log.error("%s; matching goes on, but history and drains are not saved", error)
        self.problem = str(error)
