import secrets

import pytest


@pytest.fixture(scope="module")
def tracker(module_lab):
    """Shared by a file's tests, each of which keeps to its own `key`."""
    tracker = module_lab.tracker("--unknown-key-grace", "0.5")
    yield tracker
    assert tracker.stop() == 0
    assert "Traceback" not in tracker.log()


@pytest.fixture
def key():
    return f"key{secrets.token_hex(4)}"
