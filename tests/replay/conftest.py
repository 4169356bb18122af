import pytest

from tests.support import require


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
