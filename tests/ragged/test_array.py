import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import assert_close, fails_under_jit, nested, normal, ragged
from treekit.ragged import Ragged


def test_attributes():
    x = Ragged(np.arange(12.0).reshape(6, 2), [0, 3, 3, 4])
    assert (len(x), x.shape, x.ndim, x.dtype) == (3, (3, None, 2), 3, np.float32)
    assert x.lengths.tolist() == [3, 0, 1]
    assert x.segment_ids.tolist() == [0, 0, 0, 2, 3, 3]
    assert x.offsets.dtype == x.lengths.dtype == x.segment_ids.dtype == np.int32
    assert repr(x) == "Ragged(float32[3, None, 2], lengths=[3, 0, 1], capacity=6)"


@given(st.lists(st.lists(st.lists(st.integers(-9, 9), min_size=1), max_size=4), max_size=4))
def test_nested_lists_round_trip(documents):
    documents = [*documents, [[1], []]]
    x = Ragged.from_rows(documents)
    assert x.shape == (len(documents), None, None)
    assert [[row.tolist() for row in rows] for rows in x.to_rows()] == documents
    assert_close(Ragged.from_rows(x.to_rows()), nested(x))


@given(x=cases.two_levels(), start=st.integers(-5, 5), stop=st.integers(-5, 5))
def test_indexing(x, start, stop):
    documents = nested(x)
    assert_close(x[start:stop], documents[start:stop])
    assert_close(x[..., 1, None], [[row[:, 1, None] for row in rows] for rows in documents])
    if -4 <= start < 4:
        assert_close(x[start], documents[start])
    else:
        with pytest.raises(IndexError):
            x[start]


@pytest.mark.parametrize("key", [(0, 1), (..., 0, 0), None, 1.5, (0, 0, 0, 0), [[0]], "a"])
def test_other_indices_are_refused(key):
    with pytest.raises(tk.TreeError, match="can't be indexed"):
        ragged([1, 2, 0, 1])[key]


def test_three_levels():
    books = [[[[1.0, 2.0], []], [[3.0]]], [], [[], [[4.0, 5.0, 6.0]]]]
    x = Ragged.from_rows(books)
    assert x.sum(axis=(1, 2, 3)).tolist() == [6, 0, 15]
    assert x.sum(axis=(2, 3)).to_padded().tolist() == [[3, 3], [0, 0], [0, 15]]
    assert x.to_padded().shape == (3, 2, 2, 3)
    assert (x - x.max(axis=(1, 2, 3), keepdims=True))[2][1][0].tolist() == [-2, -1, 0]


@given(x=cases.two_levels())
@settings(max_examples=25)
def test_padding_round_trips(x):
    padded = np.full((4, 8, 24, 3), -7, np.float32)
    for i, rows in enumerate(nested(x)):
        for j, row in enumerate(rows):
            padded[i, j, : len(row)] = row
    assert_close(jax.jit(pad)(x), padded)
    inner_lengths = Ragged(x.values.lengths, x.offsets).to_padded(8, fill=99)
    for build in Ragged.from_padded, from_padded:
        assert_close(build(padded, (x.lengths, inner_lengths)), nested(x))


def pad(x):
    return x.to_padded((8, 24), fill=-7)


from_padded = jax.jit(Ragged.from_padded)


def test_padding_keeps_junk_out_of_gradients():
    padded = jnp.array([[1.0, np.nan], [np.inf, np.nan], [2.0, 3.0]])
    gradient = jax.grad(lambda p: (Ragged.from_padded(p, [1, 0, 2]).to_padded() ** 2).sum())(padded)
    assert gradient.tolist() == [[2, 0], [0, 0], [4, 6]]


def test_padding_nothing():
    assert Ragged.from_rows([]).to_padded().shape == (0, 0)
    assert Ragged(np.zeros((0, 2)), [0, 0]).to_padded(1, fill=5).tolist() == [[[5, 5]]]
    assert Ragged.from_padded(np.zeros((2, 0, 3)), [0, 0]).shape == (2, None, 3)
    assert Ragged.from_padded(np.zeros((0, 4)), []).shape == (0, None)


def test_padding_never_truncates():
    x = Ragged.from_rows([[1], [2, 3, 4]])
    with pytest.raises(tk.TreeError, match="row 1 has 3 elements"):
        x.to_padded(2)
    fails_under_jit(lambda x: x.to_padded(2), x, match="row 1 has 3 elements")
    fails_under_jit(Ragged.from_padded, np.ones((2, 2)), x.lengths, match="row 1 has 3 elements")
    with pytest.raises(tk.TreeError, match=r"to_padded\(length\)"):
        jax.jit(Ragged.to_padded)(x)
    with pytest.raises(tk.TreeError, match="nan does not survive a cast to int32"):
        x.to_padded(fill=np.nan)
    with pytest.raises(tk.TreeError, match="do not suit a padded array"):
        Ragged.from_padded(np.ones((3, 3)), x.lengths)


def test_concrete_offsets_stay_concrete_under_jit():
    def rows_and_padding(a, b):
        x = Ragged.from_rows([a, np.ones(1, np.float32), b]) * 2
        return x[2], x.to_padded()

    row, padded = jax.jit(rows_and_padding)(jnp.ones(2), jnp.arange(3.0))
    assert row.tolist() == [0, 2, 4]
    assert padded.tolist() == [[2, 2, 0], [2, 0, 0], [0, 2, 4]]
    with pytest.raises(tk.TreeError, match="offsets are traced"):
        jax.jit(lambda x: x[0])(ragged([1, 1, 1, 1]))


def test_capacities():
    assert [len(Ragged.from_rows([np.ones(n)]).values) for n in (0, 8, 9, 13, 17, 49)] == [
        *(8, 8, 12, 16, 24, 64)
    ]
    x = Ragged.from_rows([[[1], [2, 3]], [[4]]], capacity=(5, 6))
    assert (len(x.values), len(x.values.values)) == (5, 6)
    for capacity, expected in ((3, 4), (3, 4)), ((9, None), (9, 6)), (4, (4, 6)):
        resized = x.with_capacity(capacity)
        assert (len(resized.values), len(resized.values.values)) == expected
        assert_close(resized, nested(x))
    for build in x.with_capacity, lambda capacity: Ragged.from_rows(x, capacity):
        with pytest.raises(tk.TreeError, match="capacity of 3 is too small for 4"):
            build((3, 3))
        with pytest.raises(tk.TreeError, match="does not suit 2 ragged level"):
            build((8, 8, 8))
    fails_under_jit(lambda x: x.with_capacity((2, 6)).values.values, x, match="too small for 3")


def test_changing_lengths_compile_once_for_each_bucket(compilations):
    step = jax.jit(lambda x: x.sum(axis=1))
    buckets = set()
    for seed in range(30):
        rows = [normal(seed, n, 7) for n in np.random.default_rng(seed).integers(20, 50, 5)]
        batch = tk.ragged.pack([{"x": row, "id": seed} for row in rows])
        buckets.add(len(batch["x"].values))
        assert_close(step(batch["x"]), np.stack([row.sum(0) for row in rows]))
        assert_close([episode["x"] for episode in tk.ragged.unpack(batch)], rows)
    assert len(compilations) == len(buckets) == 2


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 3], "start at 1, not at 0"),
        ([0, 3, 2], "fall from 3 to 2 in row 1"),
        ([0, 2, 5], "overruns the 4 values"),
    ],
)
def test_bad_offsets(offsets, message):
    values = jnp.ones(4)
    with pytest.raises(tk.TreeError, match=message):
        Ragged(values, offsets)
    fails_under_jit(lambda o: Ragged(values, o).sum(axis=1), np.array(offsets), match=message)
    rebuilt = jax.tree.unflatten(jax.tree.structure(ragged([1])), [values, np.array(offsets)])
    with pytest.raises(tk.TreeError, match=message):
        rebuilt.sum(axis=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Ragged(np.ones(4), []), "offsets is empty"),
        (lambda: Ragged(np.ones(4), [0.0, 2.5]), "vector of integers"),
        (lambda: Ragged(np.ones(4), [[0, 2]]), "vector of integers"),
        (lambda: Ragged(np.ones(4), [0, 2**32 + 1]), "overruns"),
        (lambda: Ragged(1.0, [0]), "scalar"),
        (lambda: Ragged(np.array([2**40]), [0, 1]), "1099511627776 would overflow int32"),
        (lambda: Ragged(np.ma.masked_equal([1, 2], 2), [0, 2]), "masked"),
        (lambda: Ragged(np.broadcast_to(0.0, (2**31, 999)), [0]), "int32 offsets"),
        (lambda: Ragged.from_lengths(np.ones(4), [3, -1]), "negative length"),
        (lambda: Ragged.from_lengths(np.ones(4), [3, 2]), "add up to 5"),
        (lambda: Ragged.from_rows([np.broadcast_to(0.0, (2**30, 999))] * 2), "int32 offsets"),
        (lambda: Ragged.from_rows([[1], [2**31]]), "does not fit int32"),
        (lambda: Ragged.from_rows([[2**70]]), "not made of numbers"),
        (lambda: Ragged.from_rows([[2**24 + 1], [0.5]]), "does not fit float32"),
        (lambda: Ragged.from_rows([[2**24 + 1, 0.5]]), "does not fit float32"),
        (lambda: Ragged.from_rows([[1, None]]), "not made of numbers"),
        (lambda: Ragged.from_rows([["a"]]), "not made of numbers"),
        (lambda: Ragged.from_rows([[1], None]), "has no length"),
        (lambda: Ragged.from_rows([[1, [2]]]), "has no length"),
        (lambda: Ragged.from_rows([[1], [[2]]]), "nest 1 level"),
        (lambda: Ragged.from_rows([np.ones((1, 2)), np.ones((1, 3))]), "different shapes"),
        (lambda: Ragged.from_rows([np.ones((1, 2)), np.ones((0, 3))]), "different shapes"),
        (lambda: Ragged.from_rows([[1]], capacity=2**31), "int32 offsets"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(tk.TreeError, match=message):
        build()


def test_a_list_that_holds_itself():
    row = []
    row.append(row)
    with pytest.raises(tk.TreeError, match="hold itself"):
        Ragged.from_rows([row])


def test_traced_lengths_that_overflow():
    lengths = np.array([2**31 - 1, 2**31 - 1, 3], np.int32)
    fails_under_jit(Ragged.from_lengths, np.ones(4), lengths, match="add up to 4,294,967,297")


def test_rows_as_users_have_them():
    rows = [np.array([]), np.ones((2, 3), ">i2"), [], jnp.ones((1, 3), jnp.int16)]
    x = Ragged.from_rows(row for row in rows)
    assert (x.shape, x.dtype, x.lengths.tolist()) == ((4, None, 3), np.int16, [0, 2, 0, 1])
    assert Ragged.from_rows([range(3), (1.5,)]).to_padded().tolist() == [[0, 1, 2], [1.5, 0, 0]]


def test_later_writes_to_the_source_do_not_show():
    for start in range(16):  # One of these is aligned, and JAX would adopt it.
        values, offsets = np.zeros(99, np.float32)[start:], np.array([0, 9], np.int32)
        x = Ragged(values, offsets)
        values[:], offsets[:] = 1, 1
        assert x[0].tolist() == [0] * 9


def test_it_is_a_pytree_that_takes_any_leaves():
    x = Ragged.from_rows([[[1.0], [2.0, 3.0]]])
    assert list(tk.to_flat(x)) == ["values.values", "values.offsets", "offsets"]
    assert repr(jax.tree.map(lambda _: "leaf", x)) == "Ragged(Ragged('leaf', 'leaf'), 'leaf')"
    assert jax.eval_shape(lambda x: x * 2, x).shape == x.shape
    for twin in pickle.loads(pickle.dumps(x)), copy.deepcopy(x), jax.device_get(x):
        assert_close(twin + x, nested(x * 2))


def test_vmap_with_offsets_of_their_own():
    members = [ragged([2, 0, 1, 3], 1), ragged([0, 24, 0, 0], 2)]

    def function(values, offsets):
        x = Ragged(values, offsets)
        y = (x - x.max(axis=1, keepdims=True)).softmax(axis=1).cumsum(axis=1)
        return y.map(jnp.tanh).to_padded(24)

    batch = tk.stack(members)
    results = jax.jit(jax.vmap(function))(batch.values, batch.offsets)
    for result, member in zip(results, members):
        expected = [np.tanh(cases.softmax(row).cumsum(0)) for row in nested(member)]
        assert_close([row[:n] for row, n in zip(np.asarray(result), member.lengths)], expected)
    bad = batch.offsets.at[1, 0].set(2)
    fails_under_jit(jax.vmap(function), batch.values, bad, match="start at 2")
    with pytest.raises(tk.TreeError, match=r"inside jax\.vmap"):
        batch.sum(axis=1)


def test_differentiating_the_whole_pytree():
    x, y = ragged([2, 0, 1, 3], shape=(1, 2)), ragged([2, 0, 1, 3], 1, (1, 2))

    def loss(x):
        return tk.ragged.attention(x * y, x, x, causal=True).max(axis=None)

    gradient = jax.jit(jax.grad(loss, allow_int=True))(x)
    assert gradient.values[:6].any()
    assert not gradient.values[6:].any()
    with pytest.raises(tk.TreeError, match=r"with respect to r\.values"):
        gradient.sum(axis=1)


@pytest.mark.parametrize("spec", [("a",), ("b",), (None, "a"), ("a", "b")])
def test_rows_sharded_over_a_mesh_of_two_axes(spec):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))

    def sharded(array):
        partition = jax.sharding.PartitionSpec(*spec[: array.ndim])
        return jax.device_put(array, jax.sharding.NamedSharding(mesh, partition))

    rows = [normal(0, 4, 2), normal(1, 4, 2)]
    a, b = map(sharded, rows)
    assert_close(jax.jit(Ragged.from_rows)([a, b]), rows)
    assert_close(Ragged(a, [0, 4]).with_capacity(8), rows[:1])
    assert_close(Ragged.from_lengths([a, b], [2]), [np.stack(rows)])
    lengths = sharded(np.array([1, 0, 2, 1], np.int32))
    assert jax.jit(Ragged.from_lengths)(a, lengths).offsets.tolist() == [0, 1, 1, 3, 4]


def test_a_list_of_arrays_of_different_shapes():
    with pytest.raises(tk.TreeError, match="different shapes"):
        Ragged.from_lengths([jnp.ones(2), jnp.ones(1)], [2])
