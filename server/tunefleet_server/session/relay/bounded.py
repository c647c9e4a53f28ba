"""Keeps what a client can make us remember within bounds."""

from typing import TypeVar

from tunefleet_protocol.report import MAX_CALL_NAME_CHARS

_K = TypeVar("_K")
_V = TypeVar("_V")


def kept_name(name: str) -> str:
    """Keeps the end, where a file's type is."""
    return name[-MAX_CALL_NAME_CHARS:]


def remember(table: dict[_K, _V], key: _K, value: _V, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
