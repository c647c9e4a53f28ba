"""Links modules on this host for a board that has no compiler.

TVM's tuners upload a `.tar` of object files, which the device's server links by running `g++`. Such
a board gets a script of that name, which sends the objects here and waits for the library.
"""

import asyncio
import contextlib
import re
import secrets
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tunefleet_protocol.text import byte_size
from tunefleet_system.tcp import reason_of

from ....worker.machines import arch_of, elf_machine
from ... import Unavailable
from ...commands import run_command
from ..installation import Installation
from ..scripts import TOOLS

MAX_REQUEST_BYTES = 128 * 1024 * 1024
LINK_TIMEOUT_S = 120
_MAX_ERROR_CHARS = 4000
_RELOCATABLE = b"\1\0"  # An ELF header's type.
_TRIPLETS = {"armv7l": "arm-linux-gnueabihf"}
# This host's C library may be newer than the board's. The server has the board's loaded already.
_FLAGS = ("-shared", "-nodefaultlibs", "-fno-use-linker-plugin")

_COMPILER = """#!/bin/sh
answer=$run/.linked-$$
mkfifo "$answer.status" && exec 3<>"$answer.status" || exit 1
{
    printf %s "$mark:start:$$:"
    while [ $# -gt 0 ]; do
        case $1 in
            -o) output=$2; shift ;;
            -*) ;;
            *) cat "$1"; printf %s "$mark:next:" ;;
        esac
        shift
    done
    printf %s "$mark:end:$$:"
} >"$requests"
read -r status words <&3
[ "$status" != linked ] || exec mv "$answer" "$output"
[ "$status" != refused ] || cat "$answer" >&2
echo "$words" >&2
exit 1
"""


class LinkFailed(Exception):
    pass


class LinkRequest(NamedTuple):
    pid: int  # Of the script that waits.
    objects: list[bytes] | None  # None if they were too large to keep.


class RequestReader:
    """Feed it what the scripts send, cut anywhere. One that was killed midway is passed over."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self._end = re.compile(rb"%b:end:([0-9]{1,9}):\Z" % self._mark)
        self._received = bytearray()

    def feed(self, data: bytes) -> LinkRequest | None:
        self._received += data
        del self._received[:-MAX_REQUEST_BYTES]
        # A script sends nothing more until it has its answer.
        if not (end := self._end.search(self._received[-len(self._mark) - 16 :])):
            return None
        received, self._received = bytes(self._received), bytearray()
        _, started, body = received.rpartition(b"%b:start:%b:" % (self._mark, end[1]))
        return LinkRequest(
            int(end[1]), body.split(self._mark + b":next:")[:-1] if started else None
        )


def linker_for(arch: str | None) -> str | None:
    """A compiler on this host's PATH that links for `arch`."""
    names = [f"{_TRIPLETS.get(arch or '', f'{arch}-linux-gnu')}-gcc"]
    if arch and arch == arch_of(sys.executable):
        names.append("gcc")
    return next(filter(None, map(shutil.which, names)), None)


class LinkService:
    """Answers the script, one request at a time, from `start` until `stop`."""

    def __init__(self, installation: Installation, scratch: Path) -> None:
        self._installation = installation
        self._scratch = scratch
        self._requests = f"{installation.bin_folder}/{TOOLS}/requests"
        self._mark = secrets.token_hex(16)
        self._task: asyncio.Task[None] | None = None

    async def start(self, arch: str | None) -> bool:
        """False if this host cannot link for `arch`, or the board cannot take the script."""
        if not (linker := linker_for(arch)):
            return False
        values = {"run": self._installation.run_folder, "mark": self._mark}
        values["requests"] = self._requests
        settings = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
        script = shlex.quote(_COMPILER.replace("\n", f"\n{settings}", 1))
        tools = shlex.quote(f"{self._installation.bin_folder}/{TOOLS}")
        done = await self._installation.shell.run(
            f"mkdir {tools} && cd {tools} && mkfifo requests && "
            f"printf %s {script} >g++ && chmod 700 g++"
        )
        if done.status == 0:
            self._task = asyncio.create_task(self._serve(linker))
        return done.status == 0

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _serve(self, linker: str) -> None:
        reader, latest = RequestReader(self._mark), asyncio.Queue[LinkRequest](1)
        requests = shlex.quote(self._requests)

        def on_output(data: bytes) -> None:
            if request := reader.feed(data):
                if latest.full():  # Its session has ended, or there would be no other.
                    latest.get_nowait()
                latest.put_nowait(request)

        async def listen() -> None:
            with contextlib.suppress(OSError):  # The server meets the same lost link.
                await self._installation.shell.follow(f"cat <>{requests}", on_output)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen())
            while True:
                with contextlib.suppress(OSError):
                    await self._answer(linker, await latest.get())

    async def _answer(self, linker: str, request: LinkRequest) -> None:
        shell = self._installation.shell
        answer = f"{self._installation.run_folder}/.linked-{request.pid}"
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                output, status = Path(folder, "module.so"), "linked"
                try:
                    await _link(linker, request.objects, output)
                except LinkFailed as error:
                    output.write_text(f"{error}\n")
                    status = "refused"
                await shell.push(output, answer)
        except (OSError, Unavailable) as error:
            status = f"failed the gateway could not link it: {reason_of(error)}"
        fifo = shlex.quote(f"{answer}.status")
        await shell.run(f"[ -p {fifo} ] && echo {shlex.quote(status)} 1<>{fifo}")


async def _link(linker: str, objects: list[bytes] | None, output: Path) -> None:
    if objects is None:
        raise LinkFailed(f"the gateway links up to {byte_size(MAX_REQUEST_BYTES)}; upload a .so")
    # Source code and linker scripts could read this host's files, such as its SSH key.
    if not all(elf_machine(each) and each[16:18] == _RELOCATABLE for each in objects):
        raise LinkFailed("the gateway links only object files; install g++, or upload a .so")
    inputs = [output.with_name(f"lib{number}.o") for number in range(len(objects))]
    for path, content in zip(inputs, objects, strict=True):
        await asyncio.to_thread(path.write_bytes, content)
    command = [linker, *_FLAGS, "-o", *map(str, [output, *inputs]), "-lgcc"]
    with output.with_name("errors").open("w+", errors="replace") as errors:
        if await run_command(command, LINK_TIMEOUT_S, errors.fileno()):
            errors.seek(0)
            raise LinkFailed(errors.read(_MAX_ERROR_CHARS).replace(f"{output.parent}/", ""))
