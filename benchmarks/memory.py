"""The server's memory, idle and with a tensor of 937 MB."""

import contextlib
from collections.abc import Iterator

import numpy as np
import psutil
import tvm

from benchmarks.results import Row
from benchmarks.stacks import KEY, both_stacks
from tests.support.stock_client import close, request

SHAPE = (30522, 7680)
MIB = 2**20


def total_mib(server, measure):
    total = 0
    for process in [psutil.Process(server.pid), *server.descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total / MIB


def idle_mib(stack):
    return total_mib(stack.server, lambda process: process.memory_full_info().pss)


def high_water_bytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def round_trip_mib(stack, values):
    """The sum of each process's peak, which counts shared pages more than once."""
    remote = request(stack.tracker, KEY)
    assert np.array_equal(tvm.runtime.tensor(values, remote.cpu()).numpy(), values)
    peak = total_mib(stack.server, high_water_bytes)
    close(remote)
    return peak


def run() -> Iterator[Row]:
    with both_stacks() as (stock, ours, _):
        mine = idle_mib(ours)
        work = "Idle server with fork server and spare worker (PSS)"
        yield Row(work, "MiB", [mine], [idle_mib(stock)], goal="under 150 MiB", met=mine < 150)

        values = np.random.default_rng(0).random(SHAPE, "float32")
        limit = 1.15 * values.nbytes / MIB + 150
        mine, theirs = round_trip_mib(ours, values), round_trip_mib(stock, values)
        work = "Peak of server and worker for an exact round trip of 937.6 MB"
        yield Row(work, "MiB", [mine], [theirs], goal=f"under {limit:,.0f} MiB", met=mine < limit)
