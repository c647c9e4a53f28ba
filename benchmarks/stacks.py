"""A stock tracker and server beside ours, and taking turns between them."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemons import Daemon, Lab

KEY = "bench"


@dataclass(frozen=True)
class Stack:
    tracker: Daemon
    server: Daemon


@contextlib.contextmanager
def both_stacks() -> Iterator[tuple[Stack, Stack, Path]]:
    """Stock's, ours with reports, history and metrics on, and a scratch folder."""
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        stock_tracker, our_tracker = lab.stock_tracker(), lab.tracker()
        stock = Stack(stock_tracker, lab.stock_server(stock_tracker, KEY))
        ours = Stack(our_tracker, lab.server(tracker=our_tracker, key=KEY))
        for stack in (stock, ours):
            stack.tracker.wait_for_free(KEY)
        yield stock, ours, Path(folder)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def in_turns(rounds: int, *samplers: Callable[[], float]) -> list[list[float]]:
    """Each sampler's results. They alternate, so that drift hits all alike."""
    results = [[sampler() for sampler in samplers] for _ in range(rounds)]
    return [list(samples) for samples in zip(*results, strict=True)]
