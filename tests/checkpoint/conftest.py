import os
import shutil
import types
import uuid

import pytest

from tests.checkpoint import servers
from tests.support import require


@pytest.fixture(autouse=True)
def _no_wait_for_the_disk(monkeypatch):
    """It is most of a small save's time, and only a power cut could tell. Child processes do."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(scope="session")
def cloud_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3_port(cloud_environment, tmp_path_factory):
    require("s3fs")
    if not shutil.which("weed") and "weed" not in os.environ.get("TREEKIT_REQUIRED", "").split(","):
        pytest.skip("S3 is tested against SeaweedFS, and its `weed` is not on the PATH")
    with servers.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="session")
def s3_relay(s3_port):
    """One for all tests, since a client for a new address takes as long as a hundred requests."""
    with servers.relay(s3_port) as traffic:
        yield traffic


@pytest.fixture
def s3(s3_port, s3_relay):
    """An empty folder in a bucket. `options` reach it through a relay, whose `traffic` it has."""
    client = require("s3fs").S3FileSystem(**servers.s3_options(s3_port), use_listings_cache=False)
    vars(s3_relay).update(vars(servers.Traffic(s3_relay.port)))
    return types.SimpleNamespace(
        url=f"s3://{servers.BUCKET}/{uuid.uuid4().hex}",
        options=servers.s3_options(s3_relay.port),
        direct_options=servers.s3_options(s3_port),
        client=client,
        traffic=s3_relay,
    )


@pytest.fixture
def web(tmp_path):
    """A web server for the files in `tmp_path`."""
    require("fsspec")
    require("aiohttp")
    with servers.web_server(tmp_path) as traffic:
        yield types.SimpleNamespace(url=f"http://127.0.0.1:{traffic.port}", traffic=traffic)
