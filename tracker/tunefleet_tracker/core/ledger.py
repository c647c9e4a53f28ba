"""Sessions that are running, and the latest that have ended."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import count

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.status import Outcome

from .effects import Effect, SessionChanged
from .model import RUNNING, Device, Session

RECENT_SESSIONS = 1000
_STOCK_PREFIX = "stock-"


class Ledger:
    def __init__(self, run_id: str, emit: Callable[[Effect], None]) -> None:
        self.running: dict[str, Session] = {}
        self.recent: OrderedDict[str, Session] = OrderedDict()
        self._ids = (f"{_STOCK_PREFIX}{run_id}-{number}" for number in count(1))
        self._emit = emit

    def new_id(self) -> str:
        """For a stock server's session."""
        return next(self._ids)

    def find(self, session_id: str) -> Session | None:
        return self.running.get(session_id) or self.recent.get(session_id)

    def find_own(self, device: Device, session_id: str) -> Session | None:
        """Like `find`, but only a session that `device` may speak for."""
        session = self.find(session_id)
        if session is None:
            foreign = session_id.startswith(_STOCK_PREFIX)
        elif session.outcome is RUNNING:
            foreign = session is not device.session
        elif session.owner != device.owner and session.queued_s is None:
            # We did not grant it, so we have only one device's word against another's.
            # The stored history knows the owner, and takes the word of no other.
            return None
        else:
            foreign = session.owner != device.owner
        if foreign:
            raise ProtocolError(f"session {session_id!r} belongs to another device")
        return session

    def run(self, session: Session) -> None:
        session.outcome, session.ended = RUNNING, None
        self.recent.pop(session.id, None)
        self.running[session.id] = session
        self._emit(SessionChanged(session))

    def end(self, session: Session, outcome: Outcome, when: float | None, concluded: bool) -> None:
        session.outcome, session.ended = outcome, when
        self.running.pop(session.id, None)
        self.recent[session.id] = session
        if len(self.recent) > RECENT_SESSIONS:
            self.recent.popitem(last=False)
        self._emit(SessionChanged(session, concluded))
