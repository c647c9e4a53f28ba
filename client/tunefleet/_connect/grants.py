"""The grants that local clients have been given, until they come for their sessions."""

from .._tracker.ticket import Ticket

MAX_GRANTS = 4096
"""A device withdraws an unclaimed grant by itself, so the oldest are worth nothing."""


class Grants:
    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket.match_key] = ticket
        if len(self._tickets) > MAX_GRANTS:
            del self._tickets[next(iter(self._tickets))]

    def take(self, match_key: str) -> Ticket | None:
        return self._tickets.pop(match_key, None)
