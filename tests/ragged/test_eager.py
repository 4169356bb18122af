"""Outside `jit`, new shapes compile nothing new, and the results are those of `jit`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.ragged.cases import assert_close, nested, normal, ragged
from tests.ragged.test_tiles import attend
from tests.support import require
from treekit._core.dtypes import aligned_empty
from treekit.ragged import Ragged, attention, concatenate, pack, repack, unpack

pytestmark = pytest.mark.standard_promotion
W, KEY = normal(0, 2, 2), jax.random.key(0)
X = ragged([3, 0, 9, 5], capacity=21)


def sizes(rows):
    return [len(row) for row in rows]


def from_arrow(rows):
    return Ragged.from_arrow(
        pa.array([r.tolist() for r in rows], pa.list_(pa.list_(pa.float32(), 2)))
    )


def padded(rows):
    return np.stack([np.pad(row, [(0, 4 - len(row)), (0, 0)]) for row in rows])


CONSTRUCTORS = [
    Ragged.from_rows,
    lambda rows: Ragged.from_lengths(np.concatenate(rows), sizes(rows)),
    lambda rows: Ragged(jax.device_put(np.concatenate(rows)), np.cumsum([0, *sizes(rows)])),
    lambda rows: Ragged.from_padded(padded(rows), sizes(rows)),
    lambda rows: pack([{"x": row} for row in rows])["x"],
    from_arrow,
]


def each(function):
    return lambda rows: [function(row) for row in rows]


def self_attention(x):
    heads = repack(x, "b t (h d) -> b t h d", h=1)
    return attention(heads, heads, heads, causal=True)[..., 0, :]


# For each operation: how it is written, the same on a list of rows, and how many programs it has.
OPERATIONS = {
    "slices": (lambda x: x[1:, ::-1, :1], lambda rows: [row[::-1, :1] for row in rows[1:]], 0),
    "take": (lambda x: x[[2, 0, 0]], lambda rows: [rows[i] for i in (2, 0, 0)], 0),
    "one position": (lambda x: x[:, -1], each(lambda row: row[-1]), 0),
    "first": (lambda x: x[:, 1:].first(7), each(lambda row: [*row, np.full(2, 7)][1]), 0),
    "positions": (lambda x: x.positions, each(lambda row: np.arange(len(row))), 0),
    "padding": (lambda x: x.with_capacity(99).to_padded(4), padded, 0),
    "astype": (lambda x: x.astype(np.int8), each(np.trunc), 0),
    "join rows": (lambda x: concatenate([x, x]), each(lambda row: np.tile(row, (2, 1))), 0),
    "join batches": (lambda x: concatenate([x, x], 0), lambda rows: rows * 2, 0),
    "join features": (lambda x: concatenate([x, x], 2), each(lambda row: np.tile(row, 2)), 0),
    "split": (lambda x: unpack(tk.unstack(jax.device_get(x.split(1)))[0]), list, 0),
    "filter": (lambda x: x.filter(x[..., 0] > 0), each(lambda row: row[row[:, 0] > 0]), 1),
    "operators": (lambda x: x**2 + x, each(lambda row: row**2 + row), 2),
    "centre": (lambda x: x - x.mean(keepdims=True), each(lambda row: row - row.mean(0)), 2),
    "total": (lambda x: x.sum(axis=None), lambda rows: np.concatenate(rows).sum(), 1),
    "argmax": (lambda x: x.argmax(), each(lambda row: row.argmax(0)), 1),
    "cumsum": (lambda x: x.cumsum(), each(lambda row: row.cumsum(0)), 1),
    "matmul": (lambda x: x @ W @ np.stack([W] * len(x)), each(lambda row: row @ W @ W), 2),
    "map": (lambda x: x.map(lambda a: jax.nn.relu(a @ W)), each(lambda r: (r @ W).clip(0)), 1),
    "scan": (
        lambda x: x.scan(lambda c, a: (c + a, c), 0.0)[1],
        each(lambda row: row.cumsum(0) - row),
        1,
    ),
    "apply": (lambda x: x.apply(jax.lax.tanh), each(np.tanh), 16),
    "attention": (self_attention, each(lambda r: attend(*[r[:, None]] * 3, True)[:, 0]), 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_stream_of_new_shapes_compiles_a_few_times(name, compilations):
    operation, loop, programs = OPERATIONS[name]
    for seed in range(12):
        lengths = np.random.default_rng(seed).integers(1, 5, 10 + seed // 2)
        rows = [normal(seed + i, n, 2) for i, n in enumerate(lengths)]
        result = operation(CONSTRUCTORS[seed % 6](rows))
        assert_close(np.asarray(result) if isinstance(result, jax.Array) else result, loop(rows))
    assert len(compilations) <= programs


def test_a_function_follows_what_it_closes_over_and_compiles_once(compilations):
    def function(a):
        chosen = jax.lax.cond(a[0] > 0, lambda: a * table, lambda: a - host)
        return factor * chosen

    host = np.zeros(3, np.float32)
    for factor in 1.0, 2.5, -0.0:
        host += 1
        table = jax.device_put(host * 3)
        rows = [factor * np.where(row[:, :1] > 0, row * host * 3, row - host) for row in nested(X)]
        assert_close(X.map(function), rows)
        assert_close(X.scan(lambda c, a: (c, function(a)), None)[1], rows)
    assert len(compilations) == 2
    kept, table = weakref.ref(table), None
    gc.collect()
    assert kept() is None


def test_functions_that_differ_in_little_are_told_apart():
    for function in [
        lambda a: a[0] - a[1],
        lambda a: a[1] - a[0],
        lambda a: jax.lax.cond(True, lambda: a[0] * 2, lambda: a[0]),
        lambda a: jax.lax.cond(True, lambda: a[0] * 3, lambda: a[0]),
    ]:
        with jax.disable_jit():
            expected = function(np.array([5.0, 1.0], np.float32))
        assert Ragged([[5.0, 1.0]], [0, 1]).map(function).values.tolist() == [expected]


def test_a_derivative_rule_is_not_taken_from_an_eager_call():
    def with_slope(slope):
        function = jax.custom_jvp(lambda a: a)
        function.defjvps(lambda tangent, *_: slope * tangent)
        return lambda values: X.with_values(values).map(function).sum(axis=None)

    with_slope(2.0)(X.values)
    assert jax.jit(jax.grad(with_slope(3.0)))(X.values)[0].tolist() == [3, 3, 3]


def test_noise_does_not_depend_on_the_padding():
    def noisy(x):
        return attention(x, x, x, dropout=0.5, key=KEY)

    x = ragged([5, 0, 18, 1], shape=(1, 2))
    assert_close(noisy(x), nested(jax.jit(noisy)(x)))


def test_weak_types_and_devices_carry_over():
    device = jax.devices("cpu")[1]
    x = jax.device_put(Ragged.from_lengths(np.arange(5), [2, 3]), device)
    halves = (concatenate([x[:, 1:], x], 0) * 0.5).with_capacity(17)[..., None] * 0.5
    assert (halves * np.ones((), jnp.bfloat16)).dtype == jnp.bfloat16
    for result in halves.values, x.sum(), x.to_padded(), x.first(0), x.astype(float).values:
        assert (result.devices(), result.weak_type) == ({device}, result is halves.values)


def test_results_outlive_a_donation_of_what_they_share_memory_with():
    doubled = X * 2
    rows, shorter = list(doubled), doubled.with_capacity(21)[..., :]
    expected = [row.copy() for row in rows]
    jax.block_until_ready(jax.jit(lambda values: values + 1, donate_argnums=0)(doubled.values))
    assert_close([rows, shorter], [expected, expected], 0)


def test_iterating_gives_views_and_to_rows_gives_jax_arrays():
    first = next(iter(X))
    assert (type(first), first.flags.writeable) == (np.ndarray, False)
    assert np.shares_memory(first, np.asarray(X.values))
    assert all(isinstance(row, jax.Array) for row in [X[0], *X.to_rows(), *unpack(X)])


class Row(list):
    """A subclass is read one row at a time."""


numbers = st.sampled_from(
    [0, 1, True, 1.0, 0.5, -7, 2**24 + 1, 2**31, 2**70, 1e300, np.int8(3), "a"]
)
dtypes = st.sampled_from([np.float32, np.float32, np.float32, np.float64, ">f4", np.int8, bool])
arrays = st.builds(np.ones, st.sampled_from([(0,), (2,), (3,), (3,), (), (2, 1)]), dtypes)


def outcome(rows):
    try:
        x = Ragged.from_rows(rows)
    except tk.TreeError:
        return None
    return x.dtype, x.values.tolist(), x.offsets.tolist()


@given(st.lists(st.lists(numbers, max_size=2), max_size=3), st.lists(arrays, max_size=3))
def test_rows_read_together_equal_rows_read_one_by_one(lists, arrays):
    assert outcome(lists) == outcome([*map(Row, lists)])
    assert outcome(arrays) == outcome([np.ma.array(array) for array in arrays])


def test_one_odd_row_in_a_thousand():
    rows = [np.ones(2, np.float32)] * 1000
    for odd, message in [
        (np.ma.masked_equal(rows[0], 1), "masked"),
        (np.array([1766000001.0]), "whole units"),
        (np.ones((2, 1), np.float32), "different shapes"),
        (np.array(1, np.float32), "has no length"),
    ]:
        for build in Ragged.from_rows, pack:
            with pytest.raises(tk.TreeError, match=f"{message}|tree 1000 has"):
                build([*rows, odd])
    assert Ragged.from_rows([*[[1, 2]] * 1000, [0.5]])[-1].tolist() == [0.5]


def test_a_number_is_an_operand_with_jit_disabled():
    with jax.disable_jit():
        assert_close(2 - X, [2 - row for row in nested(X)])


def test_a_numpy_array_in_a_closure_may_be_overwritten_after_the_call():
    x = Ragged.from_lengths(jnp.ones((1024, 256)), [1024])
    table = aligned_empty((256, 256), x.dtype)
    for call in x.map, lambda f: x.scan(lambda c, a: (c, f(a)), None)[1]:
        table[...] = 1
        result = call(lambda a: a @ table)
        table[...] = 0
        assert (np.asarray(result.values) == 256).all()


def test_the_table_of_a_bias_may_be_overwritten_after_the_call():
    x = Ragged.from_lengths(normal(0, 1024, 1, 8), [1024])
    table = aligned_empty((1024,), x.dtype)
    table[...] = np.where(np.arange(1024), -1e9, 0)  # Only the first key counts.
    result = attention(x, x, x, bias=lambda head, q, k: jnp.take(table, k))
    table[...] = 0
    assert_close(result, [np.tile(nested(x)[0][:1], (1024, 1, 1))])


def test_a_bare_empty_row_has_no_say_in_the_dtype_or_the_shape():
    x = Ragged.from_rows([np.array([]), np.ones((2, 3), np.int8), np.array([])])
    assert (x.dtype, x.shape, x.lengths.tolist()) == (np.int8, (3, None, 3), [0, 2, 0])


def test_torch_rows_read_together_equal_rows_read_one_by_one():
    torch = require("torch")
    rows = [torch.arange(3.0), torch.zeros(0), torch.arange(4.0)[::2]]
    expected = outcome([[0.0, 1.0, 2.0], [], [0.0, 2.0]])
    assert outcome(rows) == outcome([row.clone().requires_grad_() for row in rows]) == expected
    for odd in torch.tensor(1.0), torch.ones(2, device="meta"), torch.ones(2).to_sparse():
        assert outcome([*rows, odd]) is None


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_rows_that_only_look_alike_are_not_joined_as_bytes(place):
    first, table = place(np.float32([1, 2])), np.float32([[3, 4], [5, 6]])
    for odd in table[:, 0], np.int32([3, 5]), np.array([3, 5], ">f4"):
        assert Ragged.from_rows([first, odd], 4).values.tolist() == [1, 2, 3, 5]
    with pytest.raises(tk.TreeError, match="different shapes"):
        Ragged.from_rows([first, table[:, :1].copy()])


@pytest.mark.parametrize("name", ["max", "min", "logsumexp"])
def test_only_real_rows_trip_debug_infs(name):
    with jax.debug_infs(True):
        assert np.isfinite(getattr(ragged([3, 1]), name)()).all()
        with pytest.raises(FloatingPointError):
            getattr(ragged([3, 0]), name)().block_until_ready()
