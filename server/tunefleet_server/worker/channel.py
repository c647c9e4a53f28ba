"""The worker's end of the session: feeds TVM's server loop, and does CPU copies itself.

TVM passes every tensor through a buffer that it regrows for each packet. Reading a copy straight
into the tensor's memory is many times faster and needs no second copy of the data.
"""

import ctypes
import socket

from tunefleet_protocol import packets
from tunefleet_protocol.packets import PREFIX, Code, Head
from tunefleet_protocol.tensors import CPU
from tunefleet_protocol.values import Dialect

_PIECE_BYTES = 1024 * 1024
_SMALL_COPY_BYTES = 16 * 1024
_VOID = packets.packet(Dialect.FFI, Code.RETURN, None)
_NDIM_END = 20  # In a copy's body: the address, the device, then the count of dimensions.

_memory_at = ctypes.pythonapi.PyMemoryView_FromMemory
_memory_at.argtypes = (ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_memory_at.restype = ctypes.py_object
_WRITABLE = 0x200


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._input = open(sock.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._held = b""  # The part of the current packet that we read and TVM has not.
        self._unread = 0  # The part that is still in the socket.
        self._local = True  # False in a multi-hop session, whose addresses are not ours.

    def send(self, data: bytes) -> int:
        self._socket.sendall(data)
        return len(data)

    def receive(self, size: int) -> bytes:
        """Up to `size` bytes for TVM; none at the end of the session."""
        if not self._held and not self._unread:
            self._next_packet()
        if self._held:
            data, self._held = self._held[:size], self._held[size:]
            return data
        data = self._input.read(min(size, self._unread, _PIECE_BYTES))
        self._unread -= len(data)
        return data

    def _next_packet(self) -> None:
        read = self._input.read
        while len(data := read(PREFIX.size)) == PREFIX.size:
            length, code = PREFIX.unpack(data)
            if self._local and code in (Code.COPY_TO_REMOTE, Code.COPY_FROM_REMOTE):
                data += read(_NDIM_END)
                data += read(4 + 8 * int.from_bytes(data[-4:], "little") + 16)
                if self._copy(Head(Code(code), data, 8 + length - len(data))):
                    continue
            else:
                data += read(min(length - 4, _SMALL_COPY_BYTES))
                if code == Code.INIT_SERVER:
                    self._local = data == packets.INIT_SERVER
            self._held, self._unread = data, 8 + length - len(data)
            return

    def _copy(self, head: Head) -> bool:
        tensor, nbytes, _ = head.copy()
        if tensor.device.type != CPU.type or not tensor.data:
            return False
        memory = _memory_at(tensor.data + tensor.byte_offset, nbytes, _WRITABLE)
        if head.code is Code.COPY_TO_REMOTE:
            self._input.readinto(memory)
            self._socket.sendall(_VOID)
        elif nbytes <= _SMALL_COPY_BYTES:
            self._socket.sendall(packets.packet_start(Code.COPY_ACK, bytes(memory)))
        else:
            self._socket.sendall(packets.packet_start(Code.COPY_ACK, following=nbytes))
            self._socket.sendall(memory)
        return True
