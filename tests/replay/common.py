"""What the tests of reverb and Acme share. Importing it repairs Acme, or skips the test module."""

import contextlib
import runpy
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.replay.servers import CODEC, TIMEOUT
from tests.support import EXAMPLES, require

reverb = require("reverb")
tf = require("tensorflow")
runpy.run_path(str(EXAMPLES / "acme_repairs.py"))

SIGNATURE = tk.reverb.signature(CODEC)


def queue(signature, size=1000, name="table"):
    return reverb.Table.queue(name, size, signature=signature)


def replay(signature, sampler=None, min_size=1, name="table"):
    return reverb.Table(
        name,
        sampler or reverb.selectors.Uniform(),
        reverb.selectors.Fifo(),
        max_size=1000,
        rate_limiter=reverb.rate_limiters.MinSize(min_size),
        signature=signature,
    )


@contextlib.contextmanager
def times_out(match):
    """The error must come well before `TIMEOUT`, and long after any timeout given in a test."""
    start = time.monotonic()
    with pytest.raises(reverb.DeadlineExceededError, match=match):
        yield
    assert time.monotonic() - start < TIMEOUT / 2


def bits(leaf):
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(leaf.dtype), leaf.shape, np.asarray(jax.random.key_data(leaf)).tobytes()
    return str(leaf.dtype), leaf.shape, np.asarray(leaf).tobytes()


def assert_same_bits(got, expected):
    """By JAX's own flattening, so that treekit isn't its own judge."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        if hasattr(theirs, "dtype"):
            assert bits(ours) == bits(theirs)
        else:
            assert ours == theirs


def row(tree, index):
    return jax.tree.map(lambda leaf: leaf[index] if hasattr(leaf, "dtype") else leaf, tree)
