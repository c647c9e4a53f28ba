"""Says what lies at the address that a worker faulted on."""

from collections.abc import Mapping
from typing import NamedTuple

from tunefleet_protocol.session.tensors import CPU, Tensor

NULL_BYTES = 65_536
"""Programs are given no memory this low, so such an address is a null pointer and an offset."""
NEAR_BYTES = 1 << 20
"""An address is near a tensor within this distance, or within the tensor's own size."""
_UNTAGGED = (1 << 56) - 1  # Android keeps a tag in a heap pointer's top byte.


class FaultPlace(NamedTuple):
    words: str
    argument: int | None = None


def describe_address(address: int, tensors: Mapping[int, Tensor]) -> FaultPlace | None:
    """None if nothing known is near it."""
    if address < NULL_BYTES:
        return FaultPlace(f"a null pointer plus {_bytes(address)}" if address else "a null pointer")
    places = [
        (distance, position, f"{words} argument {position}, {tensor}")
        for position, tensor in tensors.items()
        if tensor.device.type == CPU.type
        for distance, words in [_relation(address & _UNTAGGED, tensor)]
        if distance <= max(NEAR_BYTES, tensor.nbytes)
    ]
    if not places:
        return None
    _, position, words = min(places)
    return FaultPlace(words, position)


def _relation(address: int, tensor: Tensor) -> tuple[int, str]:
    start = (tensor.data & _UNTAGGED) + tensor.byte_offset
    if address < start:
        return start - address, f"{_bytes(start - address)} before the start of"
    if (beyond := address - start - tensor.nbytes) < 0:
        return -1, f"{_bytes(address - start)} into"
    return beyond, f"{_bytes(beyond)} past the end of"


def _bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count} bytes"
