"""Argument lists of session packets, in both of TVM's encodings.

The legacy dialect (TVM 0.8 to 0.20) writes all type codes and then all values. The ffi dialect
(0.21 on) numbers the types differently and puts each code before its value.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from .errors import ProtocolError
from .tensors import Device, DType, Tensor, decode_tensor, encode_tensor

MAX_VALUES = 16_384


class Dialect(StrEnum):
    LEGACY = "legacy"
    FFI = "ffi"

    @property
    def releases(self) -> str:
        return "TVM 0.8 to 0.20" if self is Dialect.LEGACY else "TVM 0.21 or later"


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address on the remote side. Returned functions and modules arrive as this."""

    address: int


@dataclass(frozen=True, slots=True)
class ModuleRef(Pointer):
    pass


@dataclass(frozen=True, slots=True)
class FunctionRef(Pointer):
    pass


@dataclass(frozen=True, slots=True)
class ObjectRef(Pointer):
    pass


Value = bool | int | float | str | bytes | Pointer | DType | Device | Tensor | None


class _Wrapped(Enum):
    """Strings and bytes that TVM 0.22 and later send as objects, behind a four-byte marker."""

    STR = auto()
    BYTES = auto()


_NONE = type(None)
_CODES: dict[Dialect, dict[type, int]] = {
    Dialect.LEGACY: {
        int: 0,
        bool: 0,  # TVM before 0.18 ends the session on a boolean; all take it as an integer.
        float: 2,
        Pointer: 3,
        _NONE: 4,
        DType: 5,
        Device: 6,
        Tensor: 7,
        ObjectRef: 8,
        ModuleRef: 9,
        FunctionRef: 10,
        str: 11,
        bytes: 12,
    },
    Dialect.FFI: {
        _NONE: 0,
        int: 1,
        bool: 2,
        float: 3,
        Pointer: 4,
        DType: 5,
        Device: 6,
        Tensor: 7,
        str: 8,
        bytes: 9,
        FunctionRef: 68,
        ModuleRef: 73,
        ObjectRef: 115,
    },
}
_TYPES: dict[Dialect, dict[int, type | _Wrapped]] = {
    dialect: {code: kind for kind, code in codes.items()} for dialect, codes in _CODES.items()
}
_TYPES[Dialect.LEGACY].update({0: int, 1: int, 15: bool})
_TYPES[Dialect.FFI].update(
    {11: _Wrapped.STR, 65: _Wrapped.STR, 12: _Wrapped.BYTES, 66: _Wrapped.BYTES}
)
_OBJECT_MARKERS = {Dialect.LEGACY: 9, Dialect.FFI: 115}

_I32 = struct.Struct("<i")
_I64 = struct.Struct("<q")
_U64 = struct.Struct("<Q")
_F64 = struct.Struct("<d")
_DTYPE = struct.Struct("<BBH4x")
_DEVICE = struct.Struct("<ii")


def type_code(dialect: Dialect, value: Value) -> int:
    return _CODES[dialect][type(value)]


def encode_values(dialect: Dialect, values: Sequence[Value]) -> bytes:
    codes = [_I32.pack(type_code(dialect, value)) for value in values]
    bodies = [_encode(dialect, value) for value in values]
    if dialect is Dialect.LEGACY:
        parts = codes + bodies
    else:
        parts = [part for pair in zip(codes, bodies, strict=True) for part in pair]
    return b"".join([_I32.pack(len(values)), *parts])


def _encode(dialect: Dialect, value: Value) -> bytes:
    match value:
        case None:
            return b""
        case int():
            return _I64.pack(value)
        case float():
            return _F64.pack(value)
        case str():
            return _encode(dialect, value.encode(errors="replace"))
        case bytes():
            return _U64.pack(len(value)) + value
        case ObjectRef():
            return _I32.pack(_OBJECT_MARKERS[dialect]) + _U64.pack(value.address)
        case Pointer():
            return _U64.pack(value.address)
        case DType():
            return _DTYPE.pack(*value)
        case Device():
            return _DEVICE.pack(*value)
        case Tensor():
            return encode_tensor(value)


def decode_values(dialect: Dialect, data: bytes, offset: int = 0, missing: int = 0) -> list[Value]:
    """The values that fill `data` from `offset` to its end.

    `missing` says how many more bytes the packet has than `data` holds. A final string or byte
    string that runs into them comes back cut short.
    """
    try:
        (count,) = _I32.unpack_from(data, offset)
        offset += 4
        if not 0 <= count <= MAX_VALUES:
            raise ProtocolError(f"a packet holds {count} values; the limit is {MAX_VALUES}")
        codes_at = offset
        if dialect is Dialect.LEGACY:
            offset += 4 * count
        values = []
        for index in range(count):
            if dialect is Dialect.LEGACY:
                (code,) = _I32.unpack_from(data, codes_at + 4 * index)
            else:
                (code,) = _I32.unpack_from(data, offset)
                offset += 4
            kind = _TYPES[dialect].get(code)
            if kind is None:
                raise ProtocolError(f"{code} is not a type code of the {dialect} dialect")
            value, offset = _decode(kind, data, offset)
            values.append(value)
    except (struct.error, OverflowError):
        raise ProtocolError("a packet ends inside a value") from None
    if offset != len(data) + missing:
        raise ProtocolError("a packet's values do not match its length")
    return values


def _decode(kind: type | _Wrapped, data: bytes, offset: int) -> tuple[Value, int]:
    if kind is _NONE:
        return None, offset
    if kind is Tensor:
        return decode_tensor(data, offset)
    if isinstance(kind, _Wrapped):
        return _decode(str if kind is _Wrapped.STR else bytes, data, offset + 4)
    if kind is str or kind is bytes:
        end = offset + 8 + _U64.unpack_from(data, offset)[0]
        raw = data[offset + 8 : end]
        return (raw if kind is bytes else raw.decode(errors="replace")), end
    if kind is ObjectRef:
        offset += 4
    layout = {int: _I64, bool: _I64, float: _F64, DType: _DTYPE, Device: _DEVICE}.get(kind, _U64)
    return kind(*layout.unpack_from(data, offset)), offset + 8
