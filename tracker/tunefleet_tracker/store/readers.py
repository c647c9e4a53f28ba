"""Runs queries beside the saving of history, each on a connection of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .errors import HistoryError
from .location import Location
from .queries import Queries

THREADS = 2
MAX_OPEN_QUERIES = 256
QUERY_TIMEOUT_S = 10
_LOOK_EVERY_S = 0.05

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class HistoryReaders:
    """Owns a few threads, and bounds how many queries wait for them and for how long."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._threads = ThreadPoolExecutor(THREADS, "history reader")
        self._open: set[threading.Event] = set()
        self.damage: str | None = None
        """The first that a listing had to leave out."""

    async def read(
        self, query: Callable[[Queries], _Result], is_wanted: Callable[[], bool]
    ) -> _Result:
        """Raises `HistoryError`, also when it stops a query that is too slow or not wanted.

        `is_wanted` is called on the query's thread too.
        """
        if len(self._open) >= MAX_OPEN_QUERIES:
            raise HistoryError(f"at the limit of {MAX_OPEN_QUERIES} queries of history")
        stop, deadline = threading.Event(), time.monotonic() + QUERY_TIMEOUT_S
        answer = asyncio.wrap_future(
            self._threads.submit(self._run, query, lambda: stop.is_set() or not is_wanted())
        )
        self._open.add(stop)
        try:
            while is_wanted() and time.monotonic() < deadline:
                await asyncio.wait([answer], timeout=_LOOK_EVERY_S)
                if answer.done():
                    return answer.result()
            raise HistoryError(f"history gave no answer within {QUERY_TIMEOUT_S} s")
        finally:
            answer.cancel()
            stop.set()
            self._open.remove(stop)

    async def aclose(self) -> None:
        for stop in self._open:
            stop.set()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    def _run(self, query: Callable[[Queries], _Result], is_over: Callable[[], bool]) -> _Result:
        if is_over():
            raise HistoryError("the query was given up before its turn")
        with self._location.errors(), self._location.reading(is_over, self._note_damage) as queries:
            return query(queries)

    def _note_damage(self, damage: str) -> None:
        if self.damage is None:
            self.damage = damage
            log.warning("listings leave out damaged history, such as %s", damage)
