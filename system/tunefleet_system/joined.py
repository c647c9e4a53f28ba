"""Two connections joined, so that each one's bytes pass unread to the other."""

import asyncio
from typing import cast

from . import tcp


class JoinedEnd(asyncio.Protocol):
    """Reads only as fast as the other end writes. The other gets all that came before a close."""

    other: "JoinedEnd"

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport: asyncio.Transport | None = None

    @classmethod
    def pair(cls) -> tuple["JoinedEnd", "JoinedEnd"]:
        near, far = cls(), cls()
        near.other, far.other = far, near
        return near, far

    @property
    def _open(self) -> asyncio.Transport | None:
        return None if not self._transport or self._transport.is_closing() else self._transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")

    def send(self, data: bytes) -> None:
        if transport := self._open:
            transport.write(data)

    def data_received(self, data: bytes) -> None:
        self.other.send(data)
        tcp.acknowledge_now(self._socket)

    def pause_writing(self) -> None:
        if transport := self.other._open:
            transport.pause_reading()

    def resume_writing(self) -> None:
        if transport := self.other._open:
            transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)
        if transport := self.other._open:
            transport.close()
