"""A session's socket, used with few system calls and few round trips.

Every server reads exactly one request at a time and answers in order, so requests that do not
need each other's answers can travel together.
"""

import asyncio
import socket

from tunefleet_system import tcp

_READ_BYTES = 16 * 1024


class Channel(tcp.SocketStream):
    """Reads ahead, except that large buffers are filled straight from the socket."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._unread = b""
        self._mid_answer = False

    async def send(self, data: bytes | memoryview) -> None:
        self._mid_answer = False
        await super().send(data)

    async def receive_into(self, buffer: memoryview) -> None:
        wanted = len(buffer)
        while len(self._unread) < wanted <= _READ_BYTES:
            await self._read_more()
        taken, self._unread = self._unread[:wanted], self._unread[wanted:]
        buffer[: len(taken)] = taken
        if len(taken) < wanted:
            await super().receive_into(buffer[len(taken) :])

    async def _read_more(self) -> None:
        if self._mid_answer:
            tcp.acknowledge_now(self.socket)
        data = await asyncio.get_running_loop().sock_recv(self.socket, _READ_BYTES)
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        self._unread += data
        self._mid_answer = True
