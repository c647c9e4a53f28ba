"""TLS between an asyncio transport and its protocol."""

import asyncio
import ssl
from typing import Any, cast

from .codec import TlsCodec


class TlsLayer(asyncio.Transport, asyncio.Protocol):
    """The socket's protocol, and the transport of the protocol above.

    It holds back at most one unfinished record, so flow control and closing are the socket's own.
    """

    _transport: asyncio.Transport

    def __init__(self, codec: TlsCodec, protocol: asyncio.BaseProtocol) -> None:
        super().__init__()
        self._codec, self._context = codec, codec.context
        self._protocol = cast(asyncio.Protocol, protocol)
        self._failure: ssl.SSLError | None = None

    @classmethod
    def accept(cls, transport: asyncio.Transport, context: ssl.SSLContext) -> "TlsLayer":
        """Steps in below the transport's protocol. Give `data_received` what has been read."""
        layer = cls(TlsCodec(context, accepted=True), transport.get_protocol())
        layer._transport = transport
        transport.set_protocol(layer)
        return layer

    # As the socket's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._protocol.connection_made(self)

    def data_received(self, data: bytes) -> None:
        try:
            plain = self._codec.decrypt(data)
        except ssl.SSLError as error:
            self._failure = error
            self.close()
            return
        self._send(self._codec.output())
        if plain:
            self._protocol.data_received(plain)
        if self._codec.ended and not self.is_closing():
            self.eof_received()

    def eof_received(self) -> None:
        self._protocol.eof_received()
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        # We are in a cycle with the protocol, and the collector cannot weigh TLS's buffers.
        del self._codec
        self._protocol.connection_lost(self._failure or exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    # As a transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self.is_closing():
            self._send(self._codec.encrypt(data))

    def close(self) -> None:
        if not self.is_closing():
            self._send(self._codec.close_notify())
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def can_write_eof(self) -> bool:
        return False

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":
            return self._context
        return self._transport.get_extra_info(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def is_reading(self) -> bool:
        return self._transport.is_reading()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    def _send(self, data: bytes) -> None:
        if data and not self.is_closing():
            self._transport.write(data)
