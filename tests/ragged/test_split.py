"""Rows in parts, and the parts on several devices."""

import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import assert_close, nested, normal, ragged
from tests.ragged.test_tiles import attend
from tests.support import JAX_VERSION, run_code
from treekit.ragged import Ragged, attention, pack, split

traced_split = jax.jit(lambda x: x.split(3, return_index=True))


def rows_of(parts):
    members = [jax.tree.map(lambda a, i=i: a[i], jax.device_get(parts)) for i in range(3)]
    return [nested(member) for member in members]


def check_parts(x, parts, index):
    rows, dealt = nested(x), rows_of(parts)
    flat = [row for part in dealt for row in part]
    assert_close([flat[i] for i in np.asarray(index)], rows, 0)
    assert len(set(index.tolist())) == len(rows)
    assert not any(len(row) for i, row in enumerate(flat) if i not in index.tolist())
    sizes = [sum(map(np.size, jax.tree.leaves(part))) for part in dealt]
    assert max(sizes) - min(sizes) <= max(sum(map(np.size, jax.tree.leaves(row))) for row in rows)


@given(lengths=cases.lengths(rows=11, capacity=100))
@example(lengths=[0] * 11)
@settings(max_examples=25)
def test_parts_hold_every_row_and_differ_by_at_most_one(lengths):
    x = ragged(lengths, capacity=100)
    check_parts(x, *x.split(3, 100, return_index=True))
    check_parts(x, *traced_split(x))


@given(x=cases.two_levels())
@settings(max_examples=10)
def test_two_levels(x):
    check_parts(x, *x.split(3, (8, 24), return_index=True))
    check_parts(x, *traced_split(x))


def test_derivatives_and_vmap():
    def operation(x):
        parts, index = x.split(3, return_index=True)
        return jax.vmap(lambda part: (part * part).sum())(parts).reshape(6, -1)[index]

    def loop(rows):
        return np.stack([(row * row).sum(0) for row in rows])

    members = (ragged([3, 0, 9, 5]),), (ragged([0, 2, 1, 20], 1),)
    cases.check_every_transformation(operation, loop, *members)


def test_a_packed_tree():
    episodes = [{"obs": normal(n, n + 1, 2), "reward": normal(n, n), "id": n, "task": "reach"}
                for n in (5, 1, 30, 2, 9)]  # fmt: skip
    parts, index = split(pack(episodes), 2, return_index=True)
    assert parts["obs"].values.shape == (2, 48, 2)
    dealt = [episode for part in tk.unstack(parts) for episode in tk.ragged.unpack(part)]
    for at, episode in zip(index.tolist(), episodes, strict=True):
        np.testing.assert_equal(jax.device_get(dealt[at]), episode)
    assert (dealt[5]["id"], len(dealt[5]["obs"])) == (0, 0)


@given(n=st.integers(1, 4))
def test_fewer_rows_than_parts(n):
    for x in Ragged.from_rows([]), Ragged.from_rows([[1.0]]):
        assert x.split(n).offsets.shape == (n, len(x) + 1)


def test_bad_input():
    x = ragged([3, 0, 9, 5])
    for n in 0, 2.0, True:
        with pytest.raises(tk.TreeError, match="not a number of parts"):
            x.split(n)
    with pytest.raises(tk.TreeError, match="capacity of 8 is too small for 9"):
        x.split(2, capacity=8)
    cases.fails_under_jit(lambda x: x.split(2, capacity=8), x, match="capacity of 8 is too small")
    with pytest.raises(tk.TreeError, match=r"b: .* does not have the 4 rows"):
        split({"a": x, "b": np.ones(3)}, 2)


def part_loss(parameters, x):
    w, slopes = parameters
    x = x[:, 1:].map(lambda element: element @ w) @ jnp.stack([w] * len(x))
    slopes += 0 * x.sum(axis=None)  # Now each device has its own.
    x = x + attention(x, x, x, causal=True, bias=lambda h, q, k: slopes[h] * (k - q).astype(float))
    x = x.scan(lambda c, a: (c / 2 + a,) * 2, np.zeros((2, 3), np.float32))[1].cumsum() / 40
    return cases.total(x - x.mean(keepdims=True))


def loop_loss(parameters, rows):
    w, slopes = parameters
    rows = [row[1:] @ w @ w for row in rows if len(row) > 1]
    rows = [x + attend(x, x, x, True, bias=lambda h, q, k: slopes[h] * (k - q)) for x in rows]
    halves = np.tril(0.5 ** abs(np.arange(40)[:, None] - np.arange(40)))
    rows = [np.tensordot(halves[: len(x), : len(x)], x, 1).cumsum(0) / 40 for x in rows]
    return cases.loop_total([row - row.mean(0) for row in rows])


def by_vmap(parameters, parts):
    return jax.vmap(part_loss, (None, 0))(parameters, parts)


@pytest.mark.parametrize(
    "way", ["vmap", "explicit axes", "explicit axes, no mesh set", "shard_map"]
)
@pytest.mark.cpu
def test_four_devices_gather_no_values(way):
    mesh = Mesh(np.array(jax.devices()), ["data"])
    if "explicit" in way:
        if not hasattr(jax, "set_mesh"):
            pytest.skip("this JAX has no explicit axes")
        mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    losses = by_vmap
    if way == "shard_map":
        losses = cases.shard_map(by_vmap, mesh, (P(), P("data")), P("data"))
    x = ragged([3, 0, 40, 5, 17, 1, 22, 9, 2], shape=(2, 3), capacity=100)
    parts = jax.device_put(x.split(4), NamedSharding(mesh, P("data")))
    parameters, direction = ((normal(i, 3, 3) / 2, normal(i, 2)) for i in range(2))
    step = jax.jit(jax.value_and_grad(lambda *given: losses(*given).sum()))
    with jax.set_mesh(mesh) if way == "explicit axes" else contextlib.nullcontext():
        program = step.lower(parameters, parts).compile()
    loss, gradients = program(parameters, parts)

    rows = cases.widened(nested(x))
    assert_close(loss, loop_loss(parameters, rows), 1e-3)
    expected = cases.slope(lambda p: loop_loss(p, rows), parameters, direction)
    assert_close(sum(map(np.vdot, gradients, direction)), expected, 1e-2)
    text = program.as_text()
    if JAX_VERSION < (0, 5):  # Its scatters can't be partitioned, so rows' sums are gathered.
        text = re.sub(r"= f32\[4,[37],2,3\].* all-(gather|reduce)\(.*", "", text)
    assert not re.findall(
        r"(?:all-gather|all-to-all|collective-permute)(?:-start)?\(.*|callback", text
    )
    # Floats are added up across devices only as the loss and the parameters' gradients.
    reduced = re.findall(r"f32\[([\d,]*)\]", " ".join(re.findall(r"= (.*) all-reduce\(", text)))
    assert {""} < set(reduced) <= {"", "2", "3,3", "1,2", "2,1", "3,3,3", "1,3,3"}


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no explicit axes")
@pytest.mark.cpu
def test_a_class_token_and_noise_on_explicit_axes():
    def function(part):
        part = tk.ragged.concatenate([jnp.ones((len(part), 1, 3)), part])
        noisy = part.map(lambda a, key: a * jax.random.uniform(key), key=jax.random.key(0))
        return noisy.softmax().max(), part.argmax()

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    parts, run = ragged([3, 0, 9, 5]).split(4), jax.jit(jax.vmap(function))
    assert_close(run(jax.device_put(parts, NamedSharding(mesh, P("data")))), run(parts))


WORKER = """
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.support import JAX_VERSION, run_code
from treekit.ragged import Ragged

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
sharding = NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec("data"))


def put(array):
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def whole(function, x):
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    return np.asarray(jax.jit(function, out_shardings=everywhere)(x)).tolist()


values = put(np.arange(8, dtype=np.float32))
x = Ragged.from_lengths(values, put(np.int32([3, 0, 1, 2])))
assert x.values is values and x.lengths.tolist() == [3, 0, 1, 2]
assert whole(Ragged.sum, x) == [3, 0, 3, 9]
assert Ragged(values, put(np.int32([0, 3, 3, 4])))[2].tolist() == [3]
parts = jax.tree.map(put, Ragged.from_rows([[1], [2, 3], [4, 5, 6], []]).split(2))
assert whole(jax.vmap(Ragged.sum), parts) == [[15, 0], [1, 5]]
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_arrays_that_span_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_code(WORKER, address, rank, timeout=240), "01"))
