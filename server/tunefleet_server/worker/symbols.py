"""Reads an object file's global symbols. pyelftools takes 4 ms for this, half of a small link."""

import mmap
import struct
from typing import NamedTuple

_RELOCATABLE_64_BIT_LITTLE_ENDIAN = (b"\x7fELF\x02\x01", 1)
_HEADER = struct.Struct("<6s10xH22xQ12xH")  # Identity, type, where the sections are, how many.
_SECTION = struct.Struct("<4xI16xQQII16x")  # Type, offset, size, linked section, first global.
_SYMBOL = struct.Struct("<I2xH16x")  # Name, section.
_SYMBOL_TABLE = 2


class Symbols(NamedTuple):
    defined: set[str]
    undefined: set[str]


def global_symbols(path: str) -> Symbols | None:
    """None for anything but a sound, 64-bit, little-endian ELF object file."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return _read(data)
    except (struct.error, ValueError, LookupError, OverflowError):
        return None


def _read(data: mmap.mmap) -> Symbols | None:
    identity, kind, start, count = _HEADER.unpack_from(data)
    if (identity, kind) != _RELOCATABLE_64_BIT_LITTLE_ENDIAN:
        return None
    sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
    (table,) = (section for section in sections if section[0] == _SYMBOL_TABLE)
    _, offset, size, names_section, first_global = table
    names_at = sections[names_section][1]
    symbols = Symbols(set(), set())
    entries = data[offset + first_global * _SYMBOL.size : offset + size]
    for name_offset, section in _SYMBOL.iter_unpack(entries):
        name_at = names_at + name_offset
        name = data[name_at : data.find(b"\0", name_at)].decode()
        (symbols.defined if section else symbols.undefined).add(name)
    return symbols
