"""systemd's readiness, watchdog and socket-activation protocols."""

import asyncio
import contextlib
import os
import socket

from . import tcp

_FIRST_PASSED_FD = 3


class Notifier:
    """Takes systemd's variables out of the environment, so that workers do not inherit them."""

    def __init__(self) -> None:
        path = os.environ.pop("NOTIFY_SOCKET", "")
        self._path = "\0" + path[1:] if path.startswith("@") else path
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        microseconds = int(os.environ.pop("WATCHDOG_USEC", "0"))
        self._watchdog_s = microseconds / 1e6 if watched else 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if path else None

    def ready(self, status: str) -> None:
        self._send(f"READY=1\nSTATUS={status.splitlines()[0]}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Runs on the event loop, so that a stuck loop gets the daemon restarted."""
        while self._watchdog_s:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_s / 3)

    def _send(self, message: str) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendto(message.encode(), socket.MSG_DONTWAIT, self._path)


def activated_listener() -> socket.socket | None:
    """The listening socket that a socket unit passed in."""
    pid = os.environ.pop("LISTEN_PID", None)
    count = os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if pid != str(os.getpid()) or count == "0":
        return None
    listener = socket.socket(fileno=_FIRST_PASSED_FD)
    listener.set_inheritable(False)
    tcp.tune(listener)
    return listener
