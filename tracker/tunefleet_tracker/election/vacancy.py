"""Decides when a standby claims the seat."""

from ..store.postgres.seat import Seat

RENEW_EVERY_S = 0.5
"""The active tracker renews the seat so often, and a standby looks at it so often."""
QUIET_LOOKS = 6
QUIET_LOOKS_AFTER_OUTAGE = 14
"""The active tracker needs time to connect again, and holds all that it could not save."""


class VacancyWatch:
    """Counts looks, not seconds, so that a stall of ours or the database's deposes nobody."""

    def __init__(self) -> None:
        self._seen: Seat | None = None
        self._looks_left = self._allowed = QUIET_LOOKS

    def is_vacant(self, seat: Seat) -> bool:
        if seat == self._seen:
            self._looks_left -= 1
        else:
            self._seen, self._looks_left, self._allowed = seat, self._allowed, QUIET_LOOKS
        return seat.holder is None or self._looks_left <= 0

    def note_outage(self) -> None:
        self._seen, self._allowed = None, QUIET_LOOKS_AFTER_OUTAGE
