import pytest

from tests.support import stock_client


@pytest.fixture(scope="module")
def server(module_lab):
    """One standalone server for a whole file, so that each test shows it survived the last."""
    return module_lab.server()


@pytest.fixture
def remote(server):
    session = stock_client.connect(server, session_timeout=120)
    yield session
    stock_client.close(session)
