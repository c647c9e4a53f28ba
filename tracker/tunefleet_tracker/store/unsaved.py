"""What waits for the next write."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from ..core.effects import Persist, Topic
from ..core.model import RUNNING, Session

MAX_UNSAVED_SESSIONS = 20_000

log = logging.getLogger(__name__)

Receipt = Callable[[], None]


class Batch(NamedTuple):
    sessions: dict[Session, Receipt | None]
    notes: dict[tuple[Topic, str], Persist]


class Unsaved:
    """Holds each session and each note once, however often it changes."""

    def __init__(self) -> None:
        self._sessions, self._notes = Batch({}, {})
        self.overflowed = False
        """Whether sessions were left out because too many were unsaved."""

    def add_session(self, session: Session, then: Receipt | None = None) -> None:
        """It is saved as it is at the next flush, and `then` is called once it is on disk."""
        if session in self._sessions:
            if then:
                self._sessions[session] = then
        elif len(self._sessions) < MAX_UNSAVED_SESSIONS:
            self._sessions[session] = then
        elif not self.overflowed:
            self.overflowed = True
            log.error("%d sessions are unsaved; history will lack later ones", len(self._sessions))

    def add_note(self, note: Persist) -> None:
        self._notes[note.topic, note.name] = note

    def drop_notes(self) -> None:
        self._notes.clear()

    def take(self, running_since: float) -> Batch:
        """Leaves the sessions that are running and began after `running_since`."""
        sessions = self._sessions
        new = [s for s in sessions if s.outcome is RUNNING and s.started > running_since]
        self._sessions = {session: sessions.pop(session) for session in new}
        notes, self._notes = self._notes, {}
        return Batch(sessions, notes)

    def put_back(self, batch: Batch) -> None:
        """What has come since goes behind it."""
        newer, self._sessions = self._sessions, batch.sessions
        for session, receipt in newer.items():
            self.add_session(session, receipt)
        self._notes = batch.notes | self._notes
