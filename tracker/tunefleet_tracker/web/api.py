"""The table of routes, and the handlers of those about the fleet as a whole."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tunefleet_protocol.status import DevicePage, FleetStatus

from ..access.permissions import Permission
from ..coordinator import Coordinator
from . import pages
from .actions import Actions
from .bookings import BookingRoutes
from .events import EventStreams
from .guard import Guard
from .history import HistoryRoutes
from .json_text import printable_json
from .metrics import Metrics
from .openapi import document
from .queue import QueueRoutes
from .routes import JSON, V1, Route, query_of
from .sign_in import SignInRoutes
from .tokens import TokenRoutes
from .views import DeviceQuery, Views


class Api:
    """Owns the table of routes, from which the router and the OpenAPI document are both made."""

    def __init__(self, coordinator: Coordinator, guard: Guard) -> None:
        self._recorder = coordinator.recorder
        self._scheduler = coordinator.scheduler
        self._views = Views(coordinator)
        self._metrics = Metrics(coordinator)
        events = EventStreams(coordinator, self._views).events
        read = Permission.READ
        reads = (
            ("/status", "Every key and device.", self.status, FleetStatus, None),
            ("/devices", "Devices, by name.", self.devices, DevicePage, DeviceQuery),
            ("/events", "Changes as they happen.", events, "text/event-stream", None),
            ("/openapi.json", "This document.", self.openapi, JSON, None),
        )
        self.routes = [
            *(
                Route("GET", V1 + path, text, handler, answer, needs=read, query=query)
                for path, text, handler, answer, query in reads
            ),
            *HistoryRoutes(coordinator, self._views).routes,
            *Actions(coordinator).routes,
            *QueueRoutes(coordinator).routes,
            *BookingRoutes(coordinator).routes,
            *TokenRoutes(coordinator, guard.gate).routes,
            *SignInRoutes(guard).routes,
            *pages.ROUTES,
            Route("GET", "/healthz", "Answers while it runs.", self.health, JSON, needs=None),
            Route("GET", "/readyz", "200 on the active tracker.", self.ready, JSON, needs=None),
            Route("GET", "/metrics", "For Prometheus.", self.metrics, "text/plain", needs=read),
        ]

    async def status(self, request: web.Request) -> web.Response:
        if self._scheduler.stopping:  # It has hung up on its devices, and would list none.
            raise web.HTTPServiceUnavailable(text="the tracker is stopping")
        return web.Response(body=printable_json(await self._views.status()), content_type=JSON)

    async def devices(self, request: web.Request) -> DevicePage:
        return self._views.devices(query_of(request, DeviceQuery))

    async def openapi(self, request: web.Request) -> web.Response:
        return web.json_response(document(self.routes))

    async def health(self, request: web.Request) -> web.Response:
        history = "failing" if self._recorder.problem else "ok"
        return web.json_response({"status": "ok", "history": history})

    async def ready(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "active"})

    async def metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
