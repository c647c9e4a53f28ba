"""Lists, makes and ends bookings."""

import secrets
import time

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from tunefleet_protocol.status import (
    ActionResult,
    BookingRequest,
    BookingResult,
    Bookings,
)

from ..access.caller import Caller, Denied
from ..access.permissions import Permission
from ..coordinator import Coordinator
from ..core.booking_choice import BadBooking, BookingConflict, BookingForbidden
from ..core.bookings import moment
from ..core.model import Booking
from ..core.rules import login_of
from .routes import V1, Route, body_of, caller_of, logged, query_of, saved
from .views import booking_view

CLOCKS_DIFFER_BY_S = 120
"""A start that is this little in the past means now."""
_NAMES_LISTED = 5


class UnbookQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    by: str | None = Field(default=None, max_length=256, description="The caller, without a token.")


class BookingRoutes:
    def __init__(self, coordinator: Coordinator) -> None:
        self._recorder = coordinator.recorder
        self._scheduler = coordinator.scheduler
        read, book, path = Permission.READ, Permission.BOOK, V1 + "/bookings"
        self.routes = [
            Route("GET", path, "Bookings, by their start.", self.bookings, Bookings, needs=read),
            Route(
                "POST",
                path,
                "Keep devices for one user.",
                self.book,
                BookingResult,
                needs=book,
                body=BookingRequest,
            ),
            Route(
                "DELETE",
                path + "/{id}",
                "End a booking.",
                self.unbook,
                ActionResult,
                needs=book,
                query=UnbookQuery,
            ),
        ]

    async def bookings(self, request: web.Request) -> Bookings:
        found = sorted(self._scheduler.bookings.by_id.values(), key=lambda b: (b.starts_at, b.id))
        return Bookings(bookings=list(map(booking_view, found)))

    async def book(self, request: web.Request) -> BookingResult:
        body = await body_of(request, BookingRequest)
        now = time.monotonic()
        wish = self._wish(request, body, now + self._recorder.clock.offset)
        try:
            booking = self._scheduler.book(wish, body.count, now)
        except BookingConflict as error:
            raise web.HTTPConflict(text=str(error)) from None
        except BookingForbidden as error:
            raise web.HTTPForbidden(text=str(error)) from None
        except BadBooking as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        message = f"booking {booking.id} keeps {_listed(booking.devices)} for {booking.user}"
        message = logged(request, await saved(self._recorder, message), booking.reason)
        return BookingResult(**booking_view(booking).model_dump(), message=message)

    def _wish(self, request: web.Request, body: BookingRequest, wall: float) -> Booking:
        caller = caller_of(request)
        booker = _name_of(request, body.by)
        user = (body.user or "").strip() or booker
        is_own = _is_same_user(caller, booker, user)
        if not is_own:
            _require_operator(caller, f"booking for {user}")
        if body.starts_at is not None and body.starts_at < wall - CLOCKS_DIFFER_BY_S:
            raise web.HTTPBadRequest(
                text=f"{moment(body.starts_at)} has passed; the tracker's time is {moment(wall)}"
            )
        while (booking_id := secrets.token_hex(3)) in self._scheduler.bookings.by_id:
            pass
        starts_at = max(body.starts_at or wall, wall)
        return Booking(
            booking_id,
            body.key.strip(),
            user,
            starts_at,
            starts_at + body.duration_s,
            address=request.remote if is_own and not caller.name else None,
            reason=body.reason or None,
        )

    async def unbook(self, request: web.Request) -> ActionResult:
        caller, by = caller_of(request), query_of(request, UnbookQuery).by
        booking_id = request.match_info["id"].strip().lower()
        if (booking := self._scheduler.bookings.by_id.get(booking_id)) is None:
            raise web.HTTPNotFound(text=f"no booking {booking_id!r}; see `tunefleet bookings`")
        if not _is_same_user(caller, _name_of(request, by), booking.user):
            _require_operator(caller, f"ending a booking of {booking.user}'s")
        self._scheduler.unbook(booking, time.monotonic())
        message = f"booking {booking.id} of {_listed(booking.devices)} has ended"
        return ActionResult(message=logged(request, await saved(self._recorder, message)))


def _name_of(request: web.Request, claimed: str | None) -> str:
    return caller_of(request).name or (claimed or "").strip() or request.remote or ""


def _is_same_user(caller: Caller, name: str, user: str) -> bool:
    """Without a token, `tuner@laptop` is also `tuner`."""
    return user == name or (not caller.name and user == login_of(name))


def _require_operator(caller: Caller, action: str) -> None:
    if not caller.is_operator:
        denied = caller.denial(Permission.OPERATE)
        raise Denied(denied.lack, f"{action} is an operator's action: {denied}")


def _listed(names: tuple[str, ...]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")
