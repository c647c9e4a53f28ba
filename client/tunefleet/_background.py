"""The event loop behind the blocking API: one per process, in a daemon thread."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

_T = TypeVar("_T")

_starting = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, _T]) -> concurrent.futures.Future[_T]:
    with _starting:
        loop = _loop_of(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Wait for the result. Ctrl-C cancels the work."""
    future = submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child has lost its parent's thread, so it starts its own."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"tunefleet-{pid}", daemon=True).start()
    return loop
