"""`python -m benchmarks.simulated_devices TRACKER COUNT`: devices whose kernels only wait.

They speak the real tracker and session protocols from one process, and answer from a table, so
that they leave the processor to the client that is being measured.
"""

import asyncio
import secrets
import struct
import sys

import uvloop

from tunefleet_protocol import extension as ext
from tunefleet_protocol import packets
from tunefleet_protocol.handshake import SERVER, Greeting, split_greeting
from tunefleet_protocol.packets import Code, PacketReader
from tunefleet_protocol.values import Dialect, Pointer
from tunefleet_system.address import parse_address
from tunefleet_system.tracker_line import TrackerLine

KEY = "simulated"
KERNEL_S = 0.2

_FUNCTION, _KERNEL = Pointer(8), Pointer(16)
_POINTER = packets.packet(Dialect.FFI, Code.RETURN, _FUNCTION)
_RESULT = packets.call_result(Dialect.FFI, _KERNEL)
_TIMES = packets.call_result(Dialect.FFI, struct.pack("<d", KERNEL_S))


class Session(asyncio.Protocol):
    def __init__(self, device):
        self.device = device
        self.reader = None

    def connection_made(self, transport):
        self.write = transport.write

    def data_received(self, data):
        if self.reader is None:
            assert split_greeting(data)
            self.reader = PacketReader()
            self.write(Greeting(SERVER, KEY).encode())
            self.device.begin()
            return
        self.reader.feed(data)
        replies = []
        while self.reader.buffered and (head := self.reader.head()):
            if head.code is not Code.CALL:
                replies.append(_POINTER)
            elif head.handle() == _KERNEL.address:
                asyncio.get_running_loop().call_later(KERNEL_S, self.write, _TIMES)
            else:
                replies.append(_RESULT)
        self.write(b"".join(replies))

    def connection_lost(self, error):
        self.device.end()


class Device:
    async def serve(self, tracker, name):
        self.loop = asyncio.get_running_loop()
        server = await self.loop.create_server(lambda: Session(self), "127.0.0.1", 0)
        port = server.sockets[0].getsockname()[1]
        self.line = await TrackerLine.open(tracker, ext.Hello())
        self.line.send(ext.Announce(key=KEY, name=name, identity=name, instance=name, port=port))
        self.offer()
        while True:
            self.loop.call_later(ext.BEAT_S, self.line.send, ext.Beat())
            while not isinstance(await self.line.receive(), ext.Beat):
                pass

    def offer(self):
        self.session = secrets.token_hex(6)
        self.line.send(ext.Offer(session=self.session, match_key=f"{KEY}:{self.session}"))

    def begin(self):
        self.began = self.loop.time()
        self.line.send(ext.SessionUpdate(session=self.session, age_s=0))

    def end(self):
        age_s = self.loop.time() - self.began
        self.line.send(ext.SessionUpdate(session=self.session, age_s=age_s, duration_s=age_s))
        self.offer()


async def main(tracker, count):
    async with asyncio.timeout(300):
        await asyncio.gather(*(Device().serve(tracker, f"sim{n}") for n in range(count)))


if __name__ == "__main__":
    uvloop.run(main(parse_address(sys.argv[1]), int(sys.argv[2])))
