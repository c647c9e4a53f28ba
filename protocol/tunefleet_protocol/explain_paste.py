"""Undoes what terminals, mail and logs do to a text on its way to `explain`."""

import re
from itertools import pairwise

from .text import without_colour

_WRAP_COLUMNS = range(40, 133)
_RAGGED_COLUMNS = 12
"""How far short of the margin a line that was wrapped at a space usually ends."""
_QUOTE_COLUMNS = 4
"""How much shorter than the others a line may be for having lost its quote marks."""

# Mail's quote marks, or the margin that pytest gives an error.
_MARGIN = re.compile(r"(?: {0,3}>)++ ?|E {3,7}(?=\S)")
_ESCAPE = re.compile(r"""\\(r\\n|[nt"'\\])""")
_ESCAPED = {"r\\n": "\n", "n": "\n", "t": "\t"}
_NEW_RECORD = re.compile(
    r"\s*+(?:File \"|Traceback \(|During handling|\[bt\]|\[\d\d:|#\d|\d++[:-]|[$`!^]{1,3}(?!\w)"
    r"|(?:During|Device|Try): |[\w.]++(?<=Error): |[\w()]++(?<=\(\)): |INFO|WARNING|tunefleet-)"
)


def clean_lines(text: str) -> list[str]:
    """The lines without colour, quote marks and trailing space."""
    lines = without_colour(text).replace("\xa0", " ").splitlines()
    return [line[m.end() if (m := _MARGIN.match(line)) else 0 :].rstrip() for line in lines]


def unescape(lines: list[str]) -> list[str]:
    """Open up errors that were logged on one line, as a `repr` or as JSON."""
    opened = []
    for line in lines:
        if "\\n" in line and ("Error" in line or "Traceback" in line):
            opened += _ESCAPE.sub(lambda m: _ESCAPED.get(m[1], m[1]), line).splitlines()
        else:
            opened.append(line)
    return opened


def unwrap(lines: list[str]) -> list[str]:
    """Join the lines that were broken at a margin. A text that has no margin stays as it is."""
    margin = Margin(lines, lines)
    broken = [margin.broke(line, following) for line, following in pairwise(lines)]
    if margin.width not in _WRAP_COLUMNS or sum(broken) < 2:
        return lines
    pieces = [
        line + (margin.glue(line, following) if joined else "\n")
        for (line, following), joined in zip(pairwise(lines), broken, strict=True)
    ]
    return "".join([*pieces, lines[-1]]).split("\n")


class Margin:
    """Where and how `wrapped` was wrapped, judging by all of the `text` that holds it.

    Mail breaks at a space and drops it. A terminal breaks at the last column, even inside a word.
    """

    def __init__(self, wrapped: list[str], text: list[str]) -> None:
        # Mail lets a single long word run over.
        self.width = max((len(line) for line in wrapped if " " in line.strip()), default=0)
        gaps = [self.width - len(line) for line in text if " " in line]
        near = [gap for gap in gaps if 0 <= gap < _RAGGED_COLUMNS]
        self._by_column = len(near) > 1 and sum(gap <= 1 for gap in near) > 0.7 * len(near)

    def broke(self, line: str, following: str) -> bool:
        if not line or not following:
            return False
        if self._by_column:
            return len(line) >= self.width - 1 and not _NEW_RECORD.match(following)
        next_word = following.partition(" ")[0]
        was_full = len(line) + 1 + len(next_word) > self.width - _QUOTE_COLUMNS
        return bool(next_word) and was_full and not _NEW_RECORD.match(following)

    def glue(self, line: str, following: str) -> str:
        """What stood between two lines before they were broken."""
        if self._by_column:
            return " " * min(self.width - len(line), 2)
        word_length = len(line.rpartition(" ")[2]) + len(following.partition(" ")[0])
        inside_word = len(line) == self.width and word_length > self.width
        at_hyphen = line.endswith("-") and line[-2:-1].isalpha()
        return "" if inside_word or at_hyphen else " "
