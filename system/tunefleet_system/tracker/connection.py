"""A connection to a tracker, ours or stock, as servers and clients open it."""

import asyncio
import contextlib
import secrets
import socket
import ssl

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.session.handshake import CLIENT, SERVER_OPENINGS, Greeting
from tunefleet_protocol.tracker import stock
from tunefleet_protocol.tracker.extension import (
    SILENCE_S,
    FromTracker,
    Hello,
    Message,
    Rejected,
    Welcome,
    parse_from_tracker,
)
from tunefleet_protocol.tracker.frames import TRACKER_MAGIC, FrameReader

from .. import tcp
from ..address import Address
from ..tls.contexts import why_untrusted
from .route import TrackerRoute

MAX_REPLY_BYTES = 16 * 1024 * 1024
"""Room for the SUMMARY of a large fleet."""
MAX_UNSENT_BYTES = 16 * 1024 * 1024
PROBE_S = 1.0
"""For finding out whether a peer that hung up is a server."""
_READ_BYTES = 64 * 1024
_SERVERS_PORT = "that is a device server's port, not a tracker's"


class TrackerRejection(ProtocolError):
    """The tracker closed the connection, and said why."""


class Untrusted(ProtocolError):
    """The peer's certificate fails the check. Dialling again will not help."""


class HungUp(ConnectionResetError):
    """Something listens there, and hung up before it said a word, as a standby does."""


class TrackerConnection:
    """Owns one socket to a tracker, and knows whether that tracker is ours or stock.

    Reading raises `OSError` when the network fails and `ProtocolError` when the tracker errs.
    """

    def __init__(
        self, address: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.address = address
        self._reader = reader
        self._writer = writer
        self._socket = writer.get_extra_info("socket")
        self._frames = FrameReader(MAX_REPLY_BYTES)
        self.welcome: Welcome | None = None
        """None when the tracker is a stock one, which must not be sent a `Message`."""

    @classmethod
    async def open(cls, route: TrackerRoute, address: Address, hello: Hello) -> "TrackerConnection":
        sock = await tcp.dial(address, tcp.DEAD_LINK_S)
        with contextlib.ExitStack() as on_failure:
            async with asyncio.timeout(SILENCE_S):
                connection = cls(address, *await _streams(route, address, sock))
                on_failure.callback(connection.close)
                await connection._introduce(route, hello)
            on_failure.pop_all()
        return connection

    async def _introduce(self, route: TrackerRoute, hello: Hello) -> None:
        # A stock tracker hangs up if anything shares a read with the magic.
        self._writer.write(TRACKER_MAGIC)
        try:
            magic = await self._reader.readexactly(4)
        except (asyncio.IncompleteReadError, ConnectionResetError):
            magic = b""
        may_be_server = not magic and not route.secure and len(route.addresses) == 1
        if magic in SERVER_OPENINGS or (may_be_server and await _refuses_a_wrong_key(self.address)):
            raise ProtocolError(_SERVERS_PORT)
        if not magic:
            raise HungUp(
                "the peer hung up; is that a tracker's port, and does its --allow admit us? "
                "A standby hangs up too"
            )
        if magic != TRACKER_MAGIC:
            raise ProtocolError("the peer is not a TVM tracker")
        self.send_stock(stock.hello_request(hello))
        answer = await self._receive_frame()
        if answer.startswith(b"{") and isinstance(welcome := _message(answer), Welcome):
            self.welcome = welcome

    def send(self, *messages: Message) -> None:
        self._write(b"".join([message.encode() for message in messages]))

    async def receive(self) -> FromTracker:
        while (message := _message(await self._receive_frame())) is None:
            pass
        return message

    def send_stock(self, request: bytes) -> None:
        self._write(request)

    async def receive_stock(self) -> object:
        return stock.parse_reply(await self._receive_frame())

    async def ask_stock(self, request: bytes) -> object:
        """A stock request that is answered at once."""
        self._write(request)
        async with asyncio.timeout(SILENCE_S):
            return await self.receive_stock()

    def close(self) -> None:
        self._writer.transport.abort()

    def _write(self, data: bytes) -> None:
        """Never raises: a broken connection shows at the next read."""
        transport = self._writer.transport
        if transport.is_closing():
            return
        transport.write(data)
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()

    async def _receive_frame(self) -> bytes:
        while (payload := self._frames.next()) is None:
            if self._frames.buffered:
                tcp.acknowledge_now(self._socket)
            data = await self._reader.read(_READ_BYTES)
            if not data:
                raise ConnectionResetError("the tracker closed the connection")
            self._frames.feed(data)
        return payload


async def _streams(
    route: TrackerRoute, address: Address, sock: socket.socket
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Takes `sock` over, also if it fails."""
    if not route.secure:
        return await asyncio.open_connection(sock=sock)
    try:
        context = route.tls_context()
    except ValueError as error:
        sock.close()
        raise Untrusted(str(error)) from None
    try:
        return await asyncio.open_connection(sock=sock, ssl=context, server_hostname=address.host)
    except ssl.SSLCertVerificationError as error:
        raise Untrusted(why_untrusted(error, route.ca_file)) from None
    except (ConnectionError, ssl.SSLError) as error:
        raise ConnectionResetError(
            f"the TLS handshake failed ({tcp.reason_of(error)}); "
            "does that tracker have --tls-cert, and does its --allow admit us?"
        ) from None


async def _refuses_a_wrong_key(address: Address) -> bool:
    """A stock server hangs up on the tracker's magic, but answers this and stays registered."""
    # `tvm_rpc` does not answer a key that is shorter than its own.
    greeting = Greeting(CLIENT, secrets.token_hex(256))
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        async with asyncio.timeout(PROBE_S):
            with await tcp.dial(address) as sock:
                await loop.sock_sendall(sock, greeting.encode())
                return await loop.sock_recv(sock, 4) in SERVER_OPENINGS
    return False


def _message(payload: bytes) -> FromTracker | None:
    message = parse_from_tracker(payload)
    if isinstance(message, Rejected):
        raise TrackerRejection(f"the tracker rejected us: {message.reason}")
    return message
