"""Reads and writes the database. Every call blocks, so the recorder makes them on its thread."""

import math
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tunefleet_protocol.report import Report
from tunefleet_protocol.status import Outcome, SessionPage, SessionRecord

from ..core.effects import Memory, Remember, Topic
from ..core.model import Session
from .schema import migrate

FILE_NAME = "history.sqlite3"
MAX_STORED_SESSIONS = 2_000_000
_PRUNED_AT_ONCE = 20_000
# One statement for many rows, because each statement contends with the event loop for the GIL.
_ROWS_PER_STATEMENT = 64
# SQLite stores NaN as NULL. Binding None takes Python several times as long.
_NULL = math.nan
_CACHE_KIB = 8192
"""Holds the pages that one batch touches: about one for each device."""

Row = tuple[Any, ...]
_COLUMNS = (
    *("id", "owner", "key", "device", "outcome", "user", "client", "priority", "queued_s"),
    *("started_at", "ended_at", "kind", "report"),
)
_PLACES = f"({','.join('?' * len(_COLUMNS))})"
_SELECT = f"SELECT {','.join(_COLUMNS)}, rowid FROM sessions"
# A late report knows the end of a session, and the stored row knows who asked for it.
# The end is the stored start plus the length, in case the wall clock has stepped in between.
_ON_CONFLICT = """
    ON CONFLICT (id) DO UPDATE SET
        outcome = excluded.outcome,
        user = coalesce(excluded.user, user),
        client = coalesce(client, excluded.client),
        ended_at = started_at + (excluded.ended_at - excluded.started_at),
        kind = coalesce(excluded.kind, kind),
        report = coalesce(excluded.report, report)
    WHERE owner = excluded.owner AND outcome NOT IN ('ok', 'failed')
"""


class SessionQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    key: str | None = None
    device: str | None = None
    user: str | None = Field(default=None, description="`name@host`, or `name` on any host.")
    kind: str | None = Field(default=None, description="The kind of the session's report.")
    outcome: Outcome | None = None
    since: float | None = Field(default=None, description="Started at or after; epoch seconds.")
    until: float | None = Field(default=None, description="Started before; epoch seconds.")
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: Annotated[str, Field(pattern=r"^-?[0-9]{1,20}\.[0-9]{1,20}_[0-9]{1,18}$")] | None = None


_FILTERS = {
    "key": "key = :key",
    "device": "device = :device",
    "user": "(user = :user OR substr(user, 1, length(:user) + 1) = :user || '@')",
    "kind": "kind = :kind",
    "outcome": "outcome = :outcome",
    "since": "started_at >= :since",
    "until": "started_at < :until",
    "cursor": "(started_at, rowid) < (:cursor_time, :cursor_row)",
}


def row_of(session: Session, clock_offset: float) -> Row:
    report = session.report
    return (
        session.id,
        session.owner,
        session.key,
        session.device,
        str(session.outcome),
        session.user,
        session.client,
        session.priority,
        session.queued_s,
        session.started + clock_offset,
        None if session.ended is None else session.ended + clock_offset,
        report and str(report.kind),
        report and report.model_dump_json(),
    )


def record_of(row: Row) -> SessionRecord:
    fields = dict(zip(_COLUMNS, row, strict=False))
    fields["report"] = fields["report"] and Report.model_validate_json(fields["report"])
    return SessionRecord.model_validate(fields)


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._database = sqlite3.connect(folder / FILE_NAME, cached_statements=16)
        try:
            migrate(self._database)
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA temp_store = MEMORY")  # Each statement's undo log.
            self._database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def recall(self) -> Memory:
        query = "SELECT name, value FROM memory WHERE topic = ? ORDER BY rowid"
        return {topic: dict(self._database.execute(query, (topic,))) for topic in Topic}

    def abandon_running(self) -> None:
        """For sessions that an earlier run left open. Their servers may still report them."""
        with self._database as database:
            database.execute("UPDATE sessions SET outcome = 'unknown' WHERE outcome = 'running'")

    def write(self, rows: Sequence[Row], notes: Iterable[Remember]) -> None:
        with self._database as database:
            for start in range(0, len(rows), _ROWS_PER_STATEMENT):
                some = rows[start : start + _ROWS_PER_STATEMENT]
                places = ",".join([_PLACES] * len(some))
                database.execute(
                    f"INSERT INTO sessions ({','.join(_COLUMNS)}) VALUES {places} {_ON_CONFLICT}",
                    [_NULL if value is None else value for row in some for value in row],
                )
            for note in notes:
                where = (note.topic, note.name)
                database.execute("DELETE FROM memory WHERE topic = ? AND name = ?", where)
                if note.value is not None:
                    database.execute("INSERT INTO memory VALUES (?, ?, ?)", (*where, note.value))

    def prune(self, started_before: float, keep: int = MAX_STORED_SESSIONS) -> None:
        """Deletes a bounded number, so that writes never wait long behind it."""
        with self._database as database:
            for condition, value in (
                ("started_at < ?", started_before),
                ("rowid <= (SELECT max(rowid) FROM sessions) - ?", keep),
            ):
                database.execute(
                    "DELETE FROM sessions WHERE rowid IN (SELECT rowid FROM sessions "
                    f"WHERE {condition} AND outcome != 'running' LIMIT {_PRUNED_AT_ONCE})",
                    (value,),
                )

    def session(self, session_id: str) -> SessionRecord | None:
        row = self._database.execute(f"{_SELECT} WHERE id = ?", (session_id,)).fetchone()
        return record_of(row) if row else None

    def sessions(self, query: SessionQuery) -> SessionPage:
        values = query.model_dump(exclude_none=True)
        if query.cursor:
            time, row = query.cursor.split("_")
            values |= {"cursor_time": float(time), "cursor_row": int(row)}
        where = " AND ".join(test for name, test in _FILTERS.items() if name in values) or "1"
        rows = self._database.execute(
            f"{_SELECT} WHERE {where} ORDER BY started_at DESC, rowid DESC LIMIT :limit + 1", values
        ).fetchall()
        records = [record_of(row) for row in rows[: query.limit]]
        cursor = None
        if len(rows) > query.limit:
            cursor = f"{records[-1].started_at:.17f}_{rows[query.limit - 1][-1]}"
        return SessionPage(sessions=records, next=cursor)
