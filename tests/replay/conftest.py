import pytest

from tests.replay.servers import SHARED_TABLES, start_server
from tests.support import require


@pytest.fixture(scope="session")
def shared_server():
    with start_server(list(SHARED_TABLES.values())) as server:
        yield server


@pytest.fixture
def serve(tmp_path):
    """Starts a real server of the given tables, and gives a client. `serve.stop()` kills it."""
    reverb = require("reverb")
    servers = []

    def start(*tables, port=None):
        checkpointer = reverb.checkpointers.DefaultCheckpointer(str(tmp_path / "checkpoints"))
        servers.append(reverb.Server(tables, port, checkpointer=checkpointer))
        return servers[-1].localhost_client()

    def stop():
        for server in servers:
            server.stop()

    start.stop = stop
    yield start
    stop()
