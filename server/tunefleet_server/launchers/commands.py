"""Running a helper program, and keeping the end of what a program prints."""

import asyncio
import os
import signal
from collections.abc import Sequence
from subprocess import DEVNULL

from tunefleet_protocol.report import MAX_OUTPUT_CHARS

from ..worker.descendants import signal_group


class OutputTail:
    """The end of a stream of any length."""

    _tail = b""

    def add(self, data: bytes) -> None:
        self._tail = (self._tail + data[-MAX_OUTPUT_CHARS:])[-MAX_OUTPUT_CHARS:]

    def text(self) -> str:
        return self._tail.decode(errors="replace")


async def run_command(
    command: Sequence[str], timeout_s: float, output: int | None = None, **variables: str
) -> int:
    """Returns its exit code. Raises `OSError`, or kills it and raises `TimeoutError`."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=DEVNULL,
        stdout=output,
        stderr=output,
        env=os.environ | variables,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(timeout_s):
            return await process.wait()
    finally:
        if process.returncode is None:
            signal_group(process.pid, signal.SIGKILL)
