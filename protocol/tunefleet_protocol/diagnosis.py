"""Finds the cause of a failure in what a runtime raised or printed."""

from typing import NamedTuple

from .report import Blame, Kind


class Finding(NamedTuple):
    kind: Kind
    blame: Blame
    hint: str
    line: str  # The words that gave it away.


def diagnose(text: str) -> Finding | None:
    """The root cause in an error message or a worker's output, if a rule knows it."""
    return None


def backtrace_in(text: str) -> list[str] | None:
    """The native frames in a worker's output or a crash log, innermost first."""
    return None
