"""Cuts a large copy into pieces, since a TVM runtime buffers each packet whole.

The client sees one request and one reply. The worker sees a flat run of bytes at a time.
"""

from collections.abc import Iterator

from tunefleet_protocol import packets
from tunefleet_protocol.packets import Code, Copy, Head
from tunefleet_protocol.tensors import BYTE

from .ledger import Allocation

PIECE_BYTES = 4 * 1024 * 1024

_HONOUR_OFFSETS = ("cpu", "cuda", "cuda_host", "cuda_managed", "rocm", "vulkan", "metal")


def can_split(copy: Copy, allocation: Allocation | None) -> bool:
    if copy.nbytes <= PIECE_BYTES:
        return False
    api = copy.tensor.device.api
    if api == "opencl":  # A texture ignores the offset, and only its allocation says it is one.
        return allocation is not None and allocation.scope in (None, "", "global")
    return api in _HONOUR_OFFSETS


class SplitCopy:
    def __init__(self, code: Code, copy: Copy) -> None:
        self.code = code
        self.nbytes = copy.nbytes
        self.replies_due = -(-copy.nbytes // PIECE_BYTES)
        self.first_error: Head | None = None
        self._tensor = copy.tensor
        self._offset = 0  # Of the next piece.
        self._room = 0  # Left in the piece being sent.

    def next_request(self) -> bytes:
        self._room = min(PIECE_BYTES, self.nbytes - self._offset)
        piece = self._tensor._replace(
            dtype=BYTE, shape=(self._room,), byte_offset=self._tensor.byte_offset + self._offset
        )
        self._offset += self._room
        return packets.copy_request(self.code, piece, self._room)

    def frame(self, data: bytes) -> Iterator[bytes]:
        """The client's tensor data, with a request's head in front of each piece."""
        while data:
            if not self._room:
                yield self.next_request()
            part, data = data[: self._room], data[self._room :]
            self._room -= len(part)
            yield part
