"""Daemon logs: one line per record, for a terminal, the journal or a collector."""

import json
import logging
import os
import sys

from tunefleet_protocol.text import one_line, printable

MAX_LINE_CHARS = 4000
_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _Plain(logging.Formatter):
    def prefix(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} "

    def format(self, record: logging.LogRecord) -> str:
        text = self.prefix(record) + one_line(record.getMessage(), MAX_LINE_CHARS)
        if record.exc_info:
            text += "\n" + printable(self.formatException(record.exc_info))
        return text


class _Journal(_Plain):
    """The journal adds the time, and reads the priority from the prefix."""

    def prefix(self, record: logging.LogRecord) -> str:
        return f"<{_SYSLOG_PRIORITY.get(record.levelno, 2)}>"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": record.created,
            "level": record.levelname.lower(),
            "message": record.getMessage()[:MAX_LINE_CHARS],
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(*, silent: bool, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Journal() if _stderr_is_journal() else _Plain())
    logging.basicConfig(level=logging.ERROR if silent else logging.INFO, handlers=[handler])
    # No format shows these, and finding them is half the cost of a record.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False


def _stderr_is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
