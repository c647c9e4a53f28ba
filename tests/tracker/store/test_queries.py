"""Filters against a plain search in Python, their cost in SQLite's steps, and the readers."""

import asyncio
import contextlib
import itertools
import random
import shutil
import sqlite3
import threading

import pytest

from tests.support import PATIENCE_S
from tunefleet_tracker.core.model import Session
from tunefleet_tracker.store import readers
from tunefleet_tracker.store.errors import HistoryError
from tunefleet_tracker.store.files import FILE_NAME
from tunefleet_tracker.store.queries import SessionQuery
from tunefleet_tracker.store.rows import DAMAGED_REPORT, row_of
from tunefleet_tracker.store.sqlite import index
from tunefleet_tracker.store.sqlite.database import connect
from tunefleet_tracker.store.sqlite.location import StateFolder
from tunefleet_tracker.store.sqlite.queries import SqliteQueries
from tunefleet_tracker.store.sqlite.schema import MIGRATIONS, migrate

COUNT = 12 * index.BLOCK_ROWS
FILTERS = [
    *({"user": name} for name in ("nobody", "once", "ann", "an", "ann@h1", "bob", "bob@corp")),
    *({"key": "arm"}, {"device": "d7"}, {"kind": "crash"}, {"outcome": "unknown"}, {}),
    {"key": "gpu", "user": "ann"},
    {"outcome": "ok", "kind": "crash"},
    {"key": "arm", "device": "d7", "user": "ann", "kind": "crash", "outcome": "failed"},
]
BOUNDS = [{}, {"since": 4000}, {"until": 9000}, {"since": 3000, "until": 3003}]


def rows():
    """Starts tie, and are a little out of order."""
    rng = random.Random(0)
    for number in range(COUNT):
        board = rng.randrange(200)
        key, user = ("arm", f"ann@h{number % 3}") if board % 2 else ("gpu", "bob@corp@desk")
        outcome = rng.choices(["ok", "failed", "unknown"], [90, 9, 1])[0]
        user = {5: "once@desk", 6: None}.get(number, user)
        kind = "crash" if outcome == "failed" else None
        start = number // 2 + rng.randrange(50)
        yield (f"s{number}", "", key, f"d{board}", outcome, user, start, kind)


@contextlib.contextmanager
def store_in(folder):
    with contextlib.closing(StateFolder(folder).open()) as store:
        store.prepare()
        yield store


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    """Written at version 1."""
    folder = tmp_path_factory.mktemp("history")
    with contextlib.closing(connect(folder)) as database, database:
        migrate(database, MIGRATIONS[:1])
        columns = "id, owner, key, device, outcome, user, started_at, kind"
        database.executemany(f"INSERT INTO sessions ({columns}) VALUES (?,?,?,?,?,?,?,?)", rows())
        database.commit()
        assert len(ids(database, user="once")) == 1, "it is readable before its migration"
    with store_in(folder) as store:
        while store.tidy():
            pass
    return folder


@pytest.fixture
def database(indexed, tmp_path):
    shutil.copy(indexed / FILE_NAME, tmp_path)
    with contextlib.closing(connect(tmp_path)) as database:
        database.isolation_level = None
        yield database


def ids(database, pages=1, on_damage=pytest.fail, **filters):
    found, cursor = [], None
    for _ in range(pages):
        page = SqliteQueries(database, on_damage).sessions(SessionQuery(cursor=cursor, **filters))
        found += [session.id for session in page.sessions]
        if not (cursor := page.next):
            break
    return found


def check_against_a_plain_search(database, all_bounds=({},)):
    cursor = database.execute("SELECT * FROM sessions ORDER BY started_at DESC, rowid DESC")
    cursor.row_factory = sqlite3.Row
    everything = cursor.fetchall()
    for filters in FILTERS:
        matches = everything
        for field, value in filters.items():
            matches = [row for row in matches if f"{row[field]}@".startswith(f"{value}@")]
        for bounds in all_bounds:
            since, until = bounds.get("since", 0), bounds.get("until", COUNT)
            expected = [row["id"] for row in matches if since <= row["started_at"] < until]
            assert ids(database, 3, **filters, **bounds) == expected[:300], (filters, bounds)


def test_filters_and_cursors_find_what_a_plain_search_finds(database):
    check_against_a_plain_search(database, BOUNDS)


def test_no_filter_reads_the_indexed_rows_one_by_one(database):
    # Without the newest blocks' rows, which are searched one by one whatever the history's size.
    database.execute("DELETE FROM sessions WHERE rowid >> 12 NOT IN (SELECT id FROM blocks)")
    for filters, bounds in itertools.product(FILTERS, [*BOUNDS, {"cursor": "5000.0_1"}]):
        thousands = []
        database.set_progress_handler(lambda: thousands.append(1), 1000)  # noqa: B023
        SqliteQueries(database, pytest.fail).sessions(SessionQuery(**filters, **bounds))
        # A scan takes at least four steps for each row. A common value may need two blocks.
        allowed = 60 * index.BLOCK_ROWS if len(ids(database, **filters)) == 100 else COUNT / 2
        assert 1000 * len(thousands) < allowed, (filters, bounds)


@pytest.mark.parametrize("changes", [3, 500])
def test_a_late_report_is_found_in_a_block_that_was_indexed(database, tmp_path, changes):
    late = [Session(f"s{n}", "", "k", "d", 0, user="late@desk") for n in range(changes)]
    database.execute("UPDATE sessions SET outcome = 'unknown' WHERE rowid <= ?", (changes,))
    with store_in(tmp_path) as store:
        store.write([row_of(session, 0) for session in late], [])
        assert len(ids(database, user="late", limit=1000)) == changes
        store.prune(started_before=0)
        store.tidy()
    assert len(ids(database, user="late", limit=1000)) == changes
    assert len(index.unindexed(database)) == index.UNINDEXED_BLOCKS


def test_the_index_follows_pruning_and_rows_that_are_numbered_anew(database, tmp_path):
    with store_in(tmp_path) as store:
        store.prune(started_before=5000)
    assert database.execute("SELECT min(block) FROM postings").fetchone() == (2,)
    database.execute("DROP TRIGGER session_changed")  # A restored dump fires none.
    database.execute("UPDATE sessions SET rowid = rowid - 5000")
    with store_in(tmp_path) as store:
        store.tidy()
        check_against_a_plain_search(database)
        store.prune(started_before=COUNT, keep=0)
    assert database.execute("SELECT count(*) FROM postings").fetchone() == (0,)


@pytest.mark.parametrize(
    ("damage", "listed"),
    [
        ("report = '{not json'", True),
        ("report = x'00ff'", True),
        ("client = CAST(x'ff' AS TEXT), user = CAST(x'ff' AS TEXT)", True),
        ("priority = 'high'", False),
        ("key = x'ff00'", False),
        ("started_at = 'noon'", False),
        ("started_at = 9e999", False),
    ],
)
def test_a_damaged_row_costs_only_itself(database, tmp_path, damage, listed):
    filters = {"device": "d7", "until": 2000, "limit": 1, "pages": 100}
    before = ids(database, **filters)
    database.execute(f"UPDATE sessions SET {damage} WHERE id = ?", (before[1],))
    database.execute("DELETE FROM blocks WHERE id = 0")
    with store_in(tmp_path) as store:
        store.tidy()
    after = ids(database, on_damage=lambda what: None, **filters)
    assert after == [each for each in before if listed or each != before[1]]
    assert len(ids(database, on_damage=lambda what: None)) == 100
    if damage.startswith("report"):
        assert (
            SqliteQueries(database, pytest.fail).session(before[1]).report.message == DAMAGED_REPORT
        )


@pytest.mark.parametrize("why", ["its caller leaves", "it runs too long"])
def test_an_endless_query_delays_no_write_and_is_interrupted(database, tmp_path, monkeypatch, why):
    monkeypatch.setattr(readers, "QUERY_TIMEOUT_S", 0.5 if "long" in why else PATIENCE_S * 2)
    began, ended, left = threading.Event(), threading.Event(), threading.Event()

    def endless(queries):
        try:
            began.set()
            queries._database.execute("SELECT max(a.id || b.id) FROM sessions a, sessions b")
        finally:
            ended.set()

    async def ask(pool):
        answer = asyncio.create_task(pool.read(endless, lambda: not left.is_set()))
        await asyncio.to_thread(began.wait, PATIENCE_S)
        database.execute("DELETE FROM sessions WHERE id = 's0'")
        assert not ended.is_set()
        if "leaves" in why:
            left.set()
        with pytest.raises(HistoryError):
            await answer

    pool = readers.HistoryReaders(StateFolder(tmp_path))
    try:
        asyncio.run(ask(pool))
        assert ended.wait(PATIENCE_S)
    finally:
        asyncio.run(pool.aclose())


def test_a_damaged_page_costs_a_listing_at_most_its_block(indexed, tmp_path):
    data = bytearray((indexed / FILE_NAME).read_bytes())
    page = data.index(b"once@desk") // 4096 * 4096
    data[page : page + 4096] = b"\xff" * 4096
    (tmp_path / FILE_NAME).write_bytes(data)
    damage = []
    with store_in(tmp_path) as store, contextlib.closing(connect(tmp_path)) as database:
        with database:
            database.execute("DELETE FROM blocks WHERE id < 2")
        assert [store.tidy() for _ in range(3)] == [True, False, False]
        found = ids(database, on_damage=damage.append, device="d7", limit=1000)
    assert len(found) > 150
    assert damage == ["database disk image is malformed"]
