"""Real servers for tests that need no TensorFlow in their own process."""

import dataclasses
import importlib.util
import itertools
import os
import platform
import sys

import numpy as np
import pytest

import treekit as tk
from tests.support import JAX_VERSION

TIMEOUT = 30
"""For waits that should succeed: a fault then fails the test instead of hanging it."""
on_new_jax = pytest.mark.skipif(JAX_VERSION < (0, 5), reason="the newest JAX runs this")
"""For slow tests that need a server, but no TensorFlow in their own process."""


@dataclasses.dataclass
class Step:
    """Its fields are out of sorted order and share a dtype, so a swap would go unrefused."""

    z: np.ndarray
    a: np.ndarray
    number: int


def step(number):
    return Step(np.full(3, number, np.float32), np.full(3, -number, np.float32), number)


CODEC = tk.Codec(step(0))


def server_python():
    """An interpreter that has dm-reverb. Only where none was promised is the test skipped."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("dm-reverb needs Linux x86-64")
    if python := os.environ.get("TREEKIT_REVERB_PYTHON"):
        assert os.path.exists(python), f"{python} is missing: tox -e reverb makes it"
        return python
    if importlib.util.find_spec("reverb") is None:
        pytest.skip("TREEKIT_REVERB_PYTHON doesn't name an interpreter that has dm-reverb")
    return sys.executable


def start_server(tables, **options):
    return tk.reverb.Server(tables, python=server_python(), **options)


SHARED_TABLES = {}
"""Those of the `shared_server`. Each start of a server imports TensorFlow, so modules share one."""


def share(*tables):
    """Call it at import, so that the server has these tables. Returns their names."""
    for table in tables:
        assert table.name not in SHARED_TABLES
        SHARED_TABLES[table.name] = table
    return [table.name for table in tables]


def emptied(server, names):
    """A client, once those tables are empty."""
    client = tk.reverb.Client(server.address)
    for name in names:
        client.reset(name, TIMEOUT)
    return client


def size(client, table="table"):
    return client.server_info(TIMEOUT)[table].current_size


def write(client, steps, codec=CODEC, table="table", **options):
    with tk.reverb.Writer(client, table, codec, timeout=TIMEOUT, **options) as writer:
        for item in steps:
            writer.append(item)


def read(client, count, codec=CODEC, table="table"):
    return next(tk.reverb.batches(client, table, codec, count, timeout=TIMEOUT)).data


def drain(client, table, codec=CODEC):
    """The numbers of all the items in a queue."""
    count = size(client, table)
    return read(client, count, codec, table).number.tolist() if count else []


def rows(ragged):
    """By slicing, so that `Ragged` isn't its own judge."""
    values, offsets = np.asarray(ragged.values), np.asarray(ragged.offsets)
    return [values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]
