import contextlib
import importlib
import pathlib
import pickle
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treekit as tk
from tests.support import JAX_VERSION, python_environment
from tests.trees import contents


@pytest.fixture(params=["Auto", "Explicit", "Explicit and set", "Mixed"])
def mesh(request):
    devices = np.array(jax.devices("cpu")).reshape(2, 2)
    if request.param == "Auto":
        yield Mesh(devices, ("x", "y"))
        return
    if not hasattr(jax.sharding, "AxisType"):
        pytest.skip("this JAX has only automatic meshes")
    kinds = jax.sharding.AxisType
    second = kinds.Auto if request.param == "Mixed" else kinds.Explicit
    mesh = Mesh(devices, ("x", "y"), axis_types=(kinds.Explicit, second))
    with jax.set_mesh(mesh) if "set" in request.param else contextlib.nullcontext():
        yield mesh


def put(mesh, shape, *spec, dtype=np.float32):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def make_tree(mesh):
    return {
        "both": put(mesh, (4, 2), "x", "y"),
        "columns": put(mesh, (3, 2), None, "x", dtype=jnp.bfloat16),
        "count": put(mesh, (4,), ("x", "y"), dtype=np.int8),
        "whole": put(mesh, (3,)),
    }


def assert_same_with_shardings(left, right):
    assert contents(left) == contents(right)
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right)):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize(("ravel", "pad_to"), [(tk.ravel, 1), (tk.ravel, 4), (tk.ravel_bytes, 4)])
def test_shardings_come_back(mesh, ravel, pad_to):
    tree = make_tree(mesh)
    flat, layout = ravel(tree, pad_to=pad_to)
    assert contents(flat) == contents(ravel(jax.device_get(tree), pad_to=pad_to)[0])
    assert flat.sharding.shard_shape(flat.shape) == (layout.size // pad_to,)
    for back in (layout(flat), layout(np.asarray(flat))):
        assert_same_with_shardings(back, tree)
    assert [x.sharding for x in layout(flat).values()] == [x.sharding for x in tree.values()]
    traced = jax.jit(layout.ravel)(tree), jax.jit(layout)(flat)
    assert contents(traced) == contents((flat, tree))
    if len(set(getattr(mesh, "axis_types", None) or ())) <= 1:
        assert_same_with_shardings(traced, (flat, tree))


def test_planned_and_differentiated_inside_jit(mesh):
    tree = {"a": put(mesh, (4, 2), "x", "y"), "b": put(mesh, (4,))}

    def loss(tree):
        flat, layout = tk.ravel(tree)
        return sum((leaf**2).sum() for leaf in layout(flat).values()) / 2

    assert contents(jax.jit(jax.grad(loss))(tree)) == contents(tree)
    flat, layout = jax.jit(tk.ravel)(tree)
    assert contents(layout(flat)) == contents(tree)
    assert contents(layout.ravel(tree)) == contents(flat)


def test_leading_axes(mesh):
    tree = make_tree(mesh)
    flat, layout = tk.ravel(tree)
    batch = layout(np.stack([flat] * 3))
    assert batch["both"].sharding.spec == P(None, "x", "y")
    assert contents(layout.ravel(batch)) == contents(np.stack([flat] * 3))

    population = {"a": put(mesh, (4, 2, 2), "x", None, "y"), "b": put(mesh, (4, 2), "x")}
    flat, layout = tk.ravel(population, batch_dims=1)
    assert flat.sharding.spec == P("x", "y")
    assert_same_with_shardings(layout.compile()(flat), population)
    assert layout(np.asarray(flat)[0])["a"].sharding.spec == P(None, "y")


def test_an_unplaced_layout_follows_a_sharded_population(mesh):
    layout = tk.Layout(
        [jax.ShapeDtypeStruct((2, 2), "float32"), jax.ShapeDtypeStruct((), "float32")]
    )
    population = put(mesh, (4, 5), "x")
    batch = layout(population)
    assert batch[0].sharding.shard_shape((4, 2, 2)) == (2, 2, 2)
    assert contents(layout.ravel(batch)) == contents(population)


def test_checks_and_other_kinds_of_leaf_beside_sharded_ones(mesh):
    tree = {"n": put(mesh, (4,), "x", dtype=np.int32), "w": put(mesh, (4,), "y")}
    tree |= {"free": jnp.ones(2), "host": np.ones(1), "rate": jnp.asarray(0.5)}
    flat, layout = tk.ravel(tree)
    for vector in (flat, np.asarray(flat, np.float64)):
        back = layout(vector)
        assert contents(back) == contents(tree)
        assert back["free"].sharding == tree["free"].sharding
        jax.jit(lambda tree: tree["free"].sum() + tree["w"].sum())(back)
    with pytest.raises(tk.TreeError, match="n: this leaf is int32"):
        layout(flat + 0.5)
    with pytest.raises(tk.TreeError, match="n: the int32 value 16777217"):
        layout.ravel(tree | {"n": tree["n"] + 2**24})


def test_sharded_keys_as_bytes(mesh):
    keys = jax.device_put(jax.random.split(jax.random.key(0), 4), NamedSharding(mesh, P("x")))
    buffer, layout = tk.ravel_bytes(keys)
    assert_same_with_shardings(layout(buffer), keys)


def test_leaves_on_different_devices(strategy):
    devices = jax.devices("cpu")
    tree = [jax.device_put(np.ones(2, np.float32), device) for device in devices[1:3]]
    tree.append(jnp.zeros(2))
    flat, layout = tk.ravel(tree)
    assert flat.devices() == {devices[1]}
    for vector in (flat, np.asarray(flat), jnp.asarray(np.asarray(flat))):
        assert_same_with_shardings(layout(vector), tree)


def test_shardings_tell_layouts_apart_and_are_not_pickled(mesh):
    layout = tk.Layout(put(mesh, (4,), "x"))
    assert layout != tk.Layout(put(mesh, (4,), "y"))
    assert pickle.loads(pickle.dumps(layout)) == tk.Layout(jax.ShapeDtypeStruct((4,), "float32"))


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = pathlib.Path(__file__).parent / "distributed_worker.py"
    workers = [
        subprocess.Popen(
            [sys.executable, script, address, str(rank)],
            env=python_environment(devices=2, JAX_PLATFORMS="cpu"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("round trips agree" in output for output in outputs), "\n".join(outputs)


def test_fuse_leaves_sharded_leaves_alone_and_never_gathers(mesh):
    tree = make_tree(mesh) | {"rows": put(mesh, (4, 2), "x"), "also": put(mesh, (2, 2), None, None)}
    tree = dict(sorted(tree.items()))
    fused = tk.fuse(tree)
    assert len(jax.tree.leaves(tk.jit(lambda x: x).lower(fused).args_info)) == len(tree) - 1
    assert_same_with_shardings(fused.unfuse(), tree)
    zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), tree)
    assert_same_with_shardings(fused.full({}, 0).unfuse(), zeros)
    double = tk.jit(lambda fused: jax.tree.map(lambda x: x + x, fused.unfuse()))
    assert_same_with_shardings(double(fused), jax.tree.map(lambda x: x + x, tree))

    def gathers(function, argument):
        return len(
            re.findall(" all-gather| all-reduce", function.lower(argument).compile().as_text())
        )

    # On a mixed mesh, JAX gathers by itself.
    assert gathers(double, fused) <= gathers(jax.jit(lambda t: jax.tree.map(jnp.add, t, t)), tree)
    assert gathers(tk.jit(tk.fuse), tree) <= gathers(jax.jit(lambda tree: tree), tree)


def test_many_like_leaves_of_a_sharded_vector(mesh):
    tree = [put(mesh, (4, 2), "x") + i for i in range(8)]
    flat, layout = tk.ravel(tree)
    assert contents(jax.jit(layout)(flat)) == contents(layout(flat)) == contents(tree)
    gradient = jax.jit(jax.grad(lambda flat: sum((x**2).sum() for x in layout(flat)[1:]) / 2))(flat)
    assert gradient.tolist() == [0] * 8 + flat.tolist()[8:]


def test_inside_shard_map():
    mesh = Mesh(np.array(jax.devices("cpu")), ("x",))
    shard_map = getattr(jax, "shard_map", None)
    shard_map = shard_map or importlib.import_module("jax.experimental.shard_map").shard_map
    layout = tk.Layout([jnp.ones(2)] * 6)

    def total(shared, own):
        products = [a * b for a, b in zip(layout(shared)[1:], layout(own[0]))]
        return jax.lax.psum(sum(products).sum(), "x")

    mapped = shard_map(total, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    shared, own = jax.jit(jax.grad(mapped, (0, 1)))(jnp.ones(12), jnp.ones((4, 12)))
    assert (shared.tolist(), own.tolist()) == ([0] * 2 + [4] * 10, [[1] * 10 + [0] * 2] * 4)


@pytest.mark.skipif(JAX_VERSION < (0, 6), reason="later tests would inherit the failure")
def test_a_traced_check_raises_on_every_device(mesh):
    """If only one device raised, the others would wait for it until XLA ended the process."""

    @jax.jit
    def round_trip(tree):
        flat, layout = tk.ravel(tree)
        return layout(flat)

    tree = {"n": put(mesh, (4,), "x", dtype=np.int32), "w": put(mesh, (4,), "y")}
    assert contents(round_trip(tree)) == contents(tree)
    large = jax.device_put(np.array([0, 0, 0, 2**24 + 1], np.int32), tree["n"].sharding)
    with pytest.raises((ValueError, RuntimeError), match="n: the int32 value 16777217"):
        jax.block_until_ready(round_trip(tree | {"n": large}))


@pytest.mark.skipif(JAX_VERSION < (0, 6), reason="a CPU had no pinned memory")
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("first", ["pinned_host", "device"])
def test_offloaded_leaves(is_sharded, first, strategy):
    sharding = jax.device_put(0, jax.devices()[0]).sharding
    if is_sharded:
        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
    values = [np.arange(4, dtype=dtype) for dtype in ("float32", "int32", "float16", "float32")]
    memories = [first, "pinned_host", "pinned_host", "device"]
    tree = jax.device_put(values, list(map(sharding.with_memory_kind, memories)))
    flat, layout = tk.ravel(tree)
    assert (
        np.asarray(flat).tolist()
        == np.asarray(jax.jit(layout.ravel)(tree)).tolist()
        == [0, 1, 2, 3] * 4
    )
    for vector in (flat, jax.device_put(flat, sharding.with_memory_kind("pinned_host"))):
        back = layout(vector)
        assert contents(back) == contents(jax.jit(layout)(vector)) == contents(tree)
        assert [leaf.sharding.memory_kind for leaf in back] == memories
    buffer, layout = tk.ravel_bytes(tree)
    assert contents(layout(buffer)) == contents(tree)
    assert str(tk.describe(tree, stats=True)).count("mean 1.5") == 4
