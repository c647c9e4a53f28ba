"""Follows adb, and keeps one device in this server for each phone."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Callable
from functools import partial
from subprocess import DEVNULL
from typing import NamedTuple, Protocol

from tunefleet_system.address import Address, ip_of
from tunefleet_system.daemon import StartupError
from tunefleet_system.reconnect import Reconnector

from ...commands import run_command
from . import profile
from .adb import ANSWER_TIMEOUT_S, AdbError, Transport, track_devices
from .listing import AdbRow, parse_rows
from .phone import PhoneLauncher, not_answering
from .registry import Identification, PhoneEntry, PhoneRegistry, PhoneRoute

log = logging.getLogger(__name__)

IDENTIFY_RETRY_S = 1
REVIEW_S = 1
"""How often the registry is asked what the passing of time has changed."""


class Supervisor(Protocol):
    def wake(self) -> None: ...

    def retire(self) -> None: ...


class ServedPhone(NamedTuple):
    supervisor: Supervisor
    launcher: PhoneLauncher


class Gateway:
    """Owns the connection to adb. Serves each phone that the registry lists, and no other."""

    def __init__(
        self,
        adb: Address,
        registry: PhoneRegistry,
        serve: Callable[[PhoneEntry, PhoneRoute | str], ServedPhone],
    ) -> None:
        self._adb = adb
        self._registry = registry
        self._serve = serve
        self._reconnector = Reconnector(0.1, 5.0)
        self._adb_has_answered = False
        self._identifications: dict[AdbRow, Identification] = {}
        self._identifying: dict[AdbRow, asyncio.Task[None]] = {}
        self._served: dict[PhoneEntry, ServedPhone] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            follow = partial(self._follow_adb, tasks)
            tasks.create_task(self._reconnector.run(follow, lambda: f"adb server {self._adb}"))
            while True:
                await asyncio.sleep(REVIEW_S)
                self._reconcile()

    async def _follow_adb(self, tasks: asyncio.TaskGroup) -> None:
        try:
            async for listing in track_devices(self._adb):
                if self._reconnector.last_error or not self._adb_has_answered:
                    log.info("following the adb server at %s", self._adb)
                self._reconnector.reset()
                self._adb_has_answered = True
                self._note_rows(parse_rows(listing), tasks)
        except OSError as error:
            self._note_rows([], tasks)
            if isinstance(error, ConnectionRefusedError) and _is_local(self._adb):
                await _start_adb_server(self._adb.port, required=not self._adb_has_answered)
            raise

    def _note_rows(self, rows: list[AdbRow], tasks: asyncio.TaskGroup) -> None:
        for gone in self._identifications.keys() - set(rows):
            del self._identifications[gone]
            if task := self._identifying.pop(gone, None):
                task.cancel()
        for row in rows:
            if row not in self._identifications:
                self._identifications[row] = row.problem
                if not row.problem:
                    self._identifying[row] = tasks.create_task(self._identify(row))
        self._reconcile()

    async def _identify(self, row: AdbRow) -> None:
        transport = Transport(self._adb, row.transport_id)
        while True:
            seen: Identification
            try:
                seen = profile.parse_profile((await transport.run(profile.SCRIPT)).output)
            except profile.NotReady as error:
                seen = str(error)
            except AdbError as error:
                seen = f"it gives no shell ({error}); Android 7 or later is needed"
            except OSError as error:
                seen = not_answering(error)
            self._identifications[row] = seen
            self._reconcile()
            if isinstance(seen, profile.Profile):
                return
            await asyncio.sleep(IDENTIFY_RETRY_S)

    def _reconcile(self) -> None:
        wanted = self._registry.update(self._identifications, asyncio.get_running_loop().time())
        for entry in self._served.keys() - wanted.keys():
            self._served.pop(entry).supervisor.retire()
        for entry, route in wanted.items():
            if entry not in self._served:
                self._served[entry] = self._serve(entry, route)
            elif (served := self._served[entry]).launcher.route != route:
                served.launcher.route = route
                served.supervisor.wake()


def _is_local(address: Address) -> bool:
    ip = ip_of(address.host)
    return ip.is_loopback if ip else address.host == "localhost"


async def _start_adb_server(port: int, *, required: bool) -> None:
    """Like any adb command, this leaves a server that outlives us."""
    if adb := shutil.which("adb"):
        with contextlib.suppress(OSError):  # The next attempt to connect says whether it worked.
            await run_command((adb, "-L", f"tcp:{port}", "start-server"), ANSWER_TIMEOUT_S, DEVNULL)
    elif required:
        raise StartupError(
            f"no adb server answers on port {port}, and there is no adb on PATH to start one; "
            "install Android's platform tools"
        )
