"""A session's socket, used with few system calls and few round trips.

Every server reads exactly one request at a time and answers in order, so requests that do not
need each other's answers can travel together.
"""

import asyncio
import socket

from tunefleet_protocol.caller import MAX_REPLY_BYTES, RemoteError
from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.packets import PREFIX, Code
from tunefleet_protocol.values import Dialect, Value, decode_values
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

    async def next_result(self, dialect: Dialect) -> Value | RemoteError:
        """The answer to the oldest open request, which must not be a copy from the device."""
        while len(self._unread) < PREFIX.size:
            await self._read_more()
        length, code = PREFIX.unpack_from(self._unread)
        if code == Code.SHUTDOWN:
            raise ConnectionAbortedError("the server ended the session")
        if code not in (Code.RETURN, Code.EXCEPTION) or not 4 <= length <= MAX_REPLY_BYTES:
            raise ProtocolError(f"a packet of code {code} and {length} bytes where a reply was due")
        reply = bytearray(8 + length)
        await self.receive_into(memoryview(reply))
        values = decode_values(dialect, bytes(reply), PREFIX.size)
        if code == Code.EXCEPTION:
            return RemoteError(*values[:1])
        return values[:2][-1] if values else None  # A call's result has its type number first.

    async def _read_more(self) -> None:
        if self._mid_answer:
            tcp.acknowledge_now(self.socket)
        data = await asyncio.get_running_loop().sock_recv(self.socket, _READ_BYTES)
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        self._unread += data
        self._mid_answer = True
