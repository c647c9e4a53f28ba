"""Lets an active tracker that has lost the database find out whether another has taken over."""

import asyncio
import re
from collections.abc import Iterable

import aiohttp
from aiohttp import web

from ..store.postgres.seat import Seat

TERM_HEADER = "Tunefleet-Term"
ASK_S = 1


def show_term(app: web.Application, seat: Seat) -> None:
    async def add_header(request: web.Request, response: web.StreamResponse) -> None:
        if request.path == "/readyz":
            response.headers[TERM_HEADER] = f"{seat.fleet} {seat.term}"

    app.on_response_prepare.append(add_header)


async def find_successor(seat: Seat, addresses: Iterable[str]) -> str | None:
    """An address at which a tracker of this fleet is active in a later term."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=ASK_S)) as http:

        async def ask(address: str) -> str | None:
            try:
                async with http.get(f"http://{address}/readyz", allow_redirects=False) as answer:
                    shown = answer.headers.get(TERM_HEADER, "")
            except (aiohttp.ClientError, OSError, ValueError):
                return None
            term = re.fullmatch(rf"{re.escape(seat.fleet)} ([0-9]{{1,18}})", shown)
            return address if term and int(term[1]) > seat.term else None

        return next(filter(None, await asyncio.gather(*map(ask, set(addresses)))), None)
