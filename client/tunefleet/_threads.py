"""Blocking calls, off the event loop.

The pool behind `asyncio.to_thread` will not do: users' long calls can fill it, it closes when the
main thread returns, and Ctrl-C has to wait for it.
"""

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class CallThread:
    """Makes calls on one thread, so that thread-local state lasts from each to the next."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    async def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        future: Future[_T] = Future()
        self._calls.put((functools.partial(function, *arguments), future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """The thread ends once a call that is under way has returned."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


async def in_thread(function: Callable[..., _T], *arguments: Any) -> _T:
    with contextlib.closing(CallThread()) as thread:
        return await thread.call(function, *arguments)
