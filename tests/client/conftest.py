import functools

import pytest

from tests.support.kernels import build_faulty
from tunefleet import Fleet


@pytest.fixture(scope="module")
def tracker(module_lab):
    """A tunefleet tracker with the servers `left` and `right` under the key `board`."""
    tracker = module_lab.tracker("--unknown-key-grace", "2s")
    for name in ("left", "right"):
        module_lab.server("--name", name, tracker=tracker, key="board")
    tracker.wait_for_free("board", 2)
    return tracker


@pytest.fixture
def fleet(tracker):
    tracker.wait_for_free("board", 2)
    return Fleet(tracker.address)


@pytest.fixture(scope="session")
def kernel(built):
    """The library whose entry function is the named one of faulty.cc."""
    return functools.cache(lambda name: build_faulty(built / f"{name}.so", main=name))
