"""One of two processes, neither of which can address a whole array."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treekit as tk

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = Mesh(np.array(jax.devices()), ("x",))


def put(values, *spec):
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh, P(*spec)), values.__getitem__
    )


def assert_shards_hold(array, values):
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


values = {
    "free": np.ones(2, np.float32),
    "n": np.arange(4, dtype=np.int32),
    "w": np.arange(12, dtype=np.float32).reshape(3, 4),
    "whole": np.arange(3, dtype=np.float32),
}
tree = {
    "free": jnp.asarray(values["free"]),
    "n": put(values["n"], "x"),
    "w": put(values["w"], None, "x"),
    "whole": put(values["whole"]),
}
for ravel in (tk.ravel, tk.ravel_bytes):
    flat, layout = ravel(tree, pad_to=4)
    expected = ravel(values, pad_to=4)[0].astype(flat.dtype)
    assert not flat.is_fully_addressable
    assert not flat.is_fully_replicated
    assert_shards_hold(flat, expected)
    for vector in (flat, expected):
        for name, leaf in layout(vector).items():
            assert leaf.sharding == tree[name].sharding
            assert_shards_hold(leaf, values[name])

# The bad value lies in one process, and both must raise.
with pytest.raises(tk.TreeError, match="n: the int32 value 16777217"):
    tk.ravel(tree | {"n": put(np.array([0, 0, 0, 2**24 + 1], np.int32), "x")})
flat, layout = tk.ravel(tree, pad_to=4)
with pytest.raises(tk.TreeError, match="n: this leaf is int32"):
    layout(flat + 0.5)
if jax.__version_info__ >= (0, 6):  # before, every later collective inherits the failure
    with pytest.raises((ValueError, RuntimeError), match="n: this leaf is int32"):
        jax.block_until_ready(jax.jit(layout)(flat + 0.5))

assert not tk.diff(tree, values)
assert not tk.diff(tree, jax.tree.map(lambda x: x + 0, tree))
(difference,) = tk.diff(tree, tree | {"n": put(np.array([0, 1, 2, 7], np.int32), "x")})
assert (difference.path, difference.error) == (("n",), 4)
tk.assert_same(tk.Codec(tree).encode(tree), values)
keys = jax.jit(jax.vmap(jax.random.key))(tree["n"])
assert tk.Codec(keys).encode(keys)[:, 1].tolist() == [0, 1, 2, 3]
assert not tk.diff(keys, jax.vmap(jax.random.key)(values["n"]), ignore="sharding")
assert "sharding" in str(tk.diff(tree["n"], jnp.arange(4)))
assert "[0, 11] mean 5.5" in str(tk.describe(tree, stats=True))
print("round trips agree")
