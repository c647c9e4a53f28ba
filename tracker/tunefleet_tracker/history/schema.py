"""The database's layout. `PRAGMA user_version` counts the migrations that it has had."""

import sqlite3
from collections.abc import Sequence

# Append only: a released step must never change.
MIGRATIONS = (
    """
    CREATE TABLE sessions (
        id TEXT NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        key TEXT NOT NULL,
        device TEXT NOT NULL,
        outcome TEXT NOT NULL,
        user TEXT,
        client TEXT,
        priority REAL,
        queued_s REAL,
        started_at REAL NOT NULL,
        ended_at REAL,
        kind TEXT,
        report TEXT
    );
    CREATE INDEX sessions_by_start ON sessions (started_at);
    CREATE INDEX sessions_by_device ON sessions (device, started_at);
    CREATE INDEX failed_sessions ON sessions (started_at) WHERE outcome = 'failed';
    CREATE INDEX running_sessions ON sessions (started_at) WHERE outcome = 'running';
    CREATE TABLE memory (
        topic TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (topic, name)
    );
    """,
)


class NewerSchemaError(Exception):
    pass


def migrate(database: sqlite3.Connection, migrations: Sequence[str] = MIGRATIONS) -> None:
    """Each step happens whole or not at all. A database that is too new is not written to."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise NewerSchemaError(
            f"it has schema version {version}, and this release knows up to {len(migrations)}; "
            "upgrade tunefleet, or choose another --state-dir"
        )
    for number, step in enumerate(migrations[version:], start=version + 1):
        with database:
            database.executescript(f"BEGIN; {step}; PRAGMA user_version = {number};")
