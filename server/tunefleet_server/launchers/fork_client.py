"""The server's handle on a fork server process."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shutil
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from ..worker.setup import MAX_MESSAGE_BYTES, Setup
from . import Unavailable
from .local import slot_environment

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 120.0
EXIT_TIMEOUT_S = 5.0
_MARK = "TUNEFLEET_FORK_SERVER"

Reply = dict[str, Any]


class ForkClient:
    """Once the process is gone, every request is answered with an `error`."""

    def __init__(self, setup: Setup, on_death: Callable[[int | None], None]) -> None:
        """`on_death` gets a worker's id, or None when the fork server and all workers are gone."""
        self._setup = setup
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._mark = secrets.token_hex(8)
        self._replies: deque[asyncio.Future[Reply]] = deque()
        self._process: asyncio.subprocess.Process | None = None
        self._control: socket.socket | None = None

    @property
    def alive(self) -> bool:
        return self._control is not None

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    async def start(self) -> None:
        os.makedirs(self._setup.folder, exist_ok=True)
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        loaded = self._next_reply()
        self._loop.add_reader(self._control, self._read)
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tunefleet_server.worker.fork_server"),
                *(self._setup.encode(), str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                env=slot_environment(self._setup.cpus) | {_MARK: self._mark},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        reply = await self.answer(loaded, LOAD_TIMEOUT_S)
        if "error" in reply:
            raise Unavailable(f"cannot load the TVM runtime: {reply['error']}")
        if reply["threads"] > 1 and self._setup.imports:
            log.warning("an imported module started threads; if workers hang, use --no-fork")

    def ask(self, request: Reply, fds: Sequence[int] = ()) -> asyncio.Future[Reply]:
        reply = self._next_reply()
        try:
            if not self._control:
                raise ConnectionResetError
            socket.send_fds(self._control, [json.dumps(request).encode()], fds)
        except OSError:
            self._disconnect()
        return reply

    async def answer(self, reply: asyncio.Future[Reply], timeout_s: float) -> Reply:
        """Wait for a reply. A fork server that is late is given up."""
        if not reply.done():
            deadline = self._loop.call_later(timeout_s, self._give_up)
            try:
                await asyncio.shield(reply)
            finally:
                deadline.cancel()
        return reply.result()

    async def close(self) -> None:
        """Ends the process, all that it started and its folder."""
        self._disconnect()
        if not self._process:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_TIMEOUT_S):
                await self._process.wait()
        if self._process.returncode != 0:  # It had no chance to clean up.
            await asyncio.to_thread(self._sweep)
        self._process = None

    def _sweep(self) -> None:
        """With their parent gone, its descendants are known only by the mark that they inherit."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    process.kill()
        shutil.rmtree(self._setup.folder, ignore_errors=True)

    def _next_reply(self) -> asyncio.Future[Reply]:
        self._replies.append(self._loop.create_future())
        return self._replies[-1]

    def _read(self) -> None:
        assert self._control
        try:
            data = self._control.recv(MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._disconnect()
        elif "died" in (message := json.loads(data)):
            self._on_death(message["died"])
        else:
            self._replies.popleft().set_result(message)

    def _give_up(self) -> None:
        log.warning("the fork server does not answer; replacing it")
        if self._process and self._process.returncode is None:
            self._process.kill()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._control:
            self._loop.remove_reader(self._control)
            self._control.close()
            self._control = None
            self._on_death(None)
        while self._replies:
            self._replies.popleft().set_result({"error": "the fork server died"})
