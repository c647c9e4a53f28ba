"""Requests whose answers are known, so that they need not travel to the worker."""

from functools import cache

from tunefleet_protocol.packets import Code, call, call_result, packet
from tunefleet_protocol.tensors import CPU
from tunefleet_protocol.values import Dialect, Pointer

MAX_SHORTCUT_BYTES = 80

_PACKET_LIMIT_FUNCTION = "tvm.rpc.server.GetCRTMaxPacketSize"
_OUR_HANDLE = Pointer(1)  # No real object lives at an odd address.
_NO_LIMIT = 2**62
_LEGACY_FUNCTION_CODE = 10


@cache
def shortcuts(dialect: Dialect) -> dict[bytes, bytes]:
    """Whole replies by whole request."""
    void = packet(dialect, Code.RETURN, None)
    return {
        # A stock client looks this function up before every copy, until it finds it.
        packet(dialect, Code.GET_GLOBAL_FUNC, _PACKET_LIMIT_FUNCTION): packet(
            dialect, Code.RETURN, _OUR_HANDLE
        ),
        call(dialect, _OUR_HANDLE.address, ()): call_result(dialect, _NO_LIMIT),
        packet(dialect, Code.FREE_HANDLE, _OUR_HANDLE): void,
        packet(dialect, Code.FREE_HANDLE, _OUR_HANDLE, _LEGACY_FUNCTION_CODE): void,
        # And it follows every copy with this, which does nothing on a CPU.
        packet(dialect, Code.STREAM_SYNC, CPU, Pointer(0)): void,
    }
