"""One of two processes that load safetensors onto a mesh of their four devices."""

import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treekit as tk
from tests.checkpoint.support import ramp
from treekit import checkpoint as ck

address, rank, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3], sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "own"))
path = folder / "model.safetensors"


def bytes_read():
    return int(re.search(r"rchar: (\d+)", pathlib.Path("/proc/self/io").read_text())[1])


def struct(array, *spec, **options):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, **options)


def assert_holds(array, want):
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, want[shard.index])


def check(stored, want, spec, rules=None, share=0.5):
    ck.save(path, stored, overwrite=True, max_shard_size="1MB")
    like = {"w": struct(want, *spec)}
    ck.load(path, like, rules)  # It may import modules, which is reading too.
    before = bytes_read()
    loaded = ck.load(path, like, rules)["w"]
    read = (bytes_read() - before) / sum(array.nbytes for array in stored.values())
    assert share <= read < share + 0.08, (spec, rules, read)
    assert loaded.sharding == like["w"].sharding
    assert_holds(loaded, want)


w = ramp(512, 1024)
for spec in (["hosts"], [None, "hosts"], ["own", "hosts"], [("own", "hosts")], [("hosts", "own")]):
    check({"w": w}, w, spec)
check({"w": w}, w, ["own"], share=1)
check({"w": w % 256}, (w % 256).astype(jnp.bfloat16), ["hosts"])
check({"x": w}, w.T, ["hosts"], [ck.Rule("x", "w", rearrange="a b -> b a")])
heads = ck.Rule("x", "w", rearrange="a (h d) -> a h d", axes={"h": 8})
check({"x": w}, w.reshape(512, 8, 128), [None, "hosts"], [heads])
for spec in (["hosts"], [None, None, "hosts"]):
    check({"x0": w, "x1": -w}, np.stack([w, -w]), spec, [ck.Rule("x{n}", "w", stack="n")])

if hasattr(jax, "set_mesh"):  # eval_shape then gives shardings whose mesh has no devices.
    explicit = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    ck.save(path, {"w": w}, overwrite=True)
    with jax.set_mesh(explicit):
        like = jax.eval_shape(lambda: {"w": jnp.zeros(w.shape, out_sharding=P("x"))})
        before = bytes_read()
        assert_holds(ck.load(path, like)["w"], w)
        assert bytes_read() - before < 0.6 * w.nbytes

keys = jax.random.split(jax.random.key(0), 4)
ck.save(path, {"keys": keys, "step": np.int32(3), "none": ramp(0, 4)}, overwrite=True)
like = {
    "keys": struct(keys, "hosts"),
    "step": struct(np.int32(0), weak_type=True),
    "none": struct(ramp(0, 4), None, "hosts"),
}
loaded = ck.load(path, like)
assert_holds(jax.random.key_data(loaded["keys"]), np.asarray(jax.random.key_data(keys)))
assert (int(loaded["step"]), loaded["step"].weak_type) == (3, True)
assert all(loaded[name].sharding.is_equivalent_to(x.sharding, x.ndim) for name, x in like.items())

# One process meets a fault that the other can't see.
ck.save(path, {"w": np.array([1, 1, 1, 1e30], np.float32)}, overwrite=True)
like = {"w": struct(np.zeros(4, np.float16), "hosts")}
with pytest.raises(tk.TreeError, match="overflow"):
    ck.load(path, like, cast=True)
with pytest.raises(tk.TreeError, match="no such file"):
    ck.load(path if rank else folder / "absent.npz", {"w": struct(ramp(4), "hosts")})
print("every shard agrees")
