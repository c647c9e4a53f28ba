"""A session's requests, sent in as few round trips as its server allows."""

from tunefleet_protocol import chains, packets
from tunefleet_protocol.replies import address_in

from ._lease import Lease, Request


class Pipeline:
    """Holds requests back until a reply is needed.

    A pointer is no such need if the server takes chains: a reference to it will do.
    """

    def __init__(self, lease: Lease, may_chain: bool) -> None:
        self._lease = lease
        self._dialect = lease.caller.dialect
        self._chain_function = lease.functions[chains.FUNCTION] if may_chain else 0
        self._unsent: list[Request] = []
        self._replies: list[bytes] = []

    def add(self, operation: str, packet: bytes) -> int:
        """Returns the request's number."""
        self._unsent.append((operation, packet))
        return len(self._replies) + len(self._unsent) - 1

    async def pointer(self, number: int) -> int:
        """What later requests are to hold for the pointer that this one returns."""
        if self._chain_function:
            return chains.reference(number)
        return address_in(self._dialect, await self.reply(number))

    async def reply(self, number: int) -> bytes:
        if number >= len(self._replies):
            await self.flush()
        return self._replies[number]

    async def flush(self) -> None:
        """Raises `RemoteError` for the first request that fails. Later ones can still be added."""
        requests, self._unsent = self._unsent, []
        if not requests:
            return
        first, count = len(self._replies), len(requests)
        self._replies += [b""] * count  # Failed requests keep their numbers.
        if self._chain_function:
            opening = packets.call(self._dialect, self._chain_function, [count])
            requests.insert(0, (requests[0][0], opening))
        self._replies[first:] = (await self._lease.ask(requests))[-count:]
