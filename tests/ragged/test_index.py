"""Indexing, filtering and joining, against the same on lists of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import (
    ROWS,
    WIDTH,
    Differentiated,
    assert_close,
    fails_under_jit,
    nested,
    normal,
    ragged,
)
from treekit.ragged import Ragged, concatenate

bounds = st.none() | st.integers(-9, 9) | st.sampled_from([2**70, -(2**70)])
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, -1, 2, -3]))
FILL, TOKEN = normal(7, WIDTH), normal(8, ROWS, 2, WIDTH)


def each(function):
    return lambda rows: [function(row) for row in rows]


def joined(*batches):
    return [np.concatenate(rows) for rows in zip(*batches)]


def filtered(x):
    return x.filter(x[..., 0] > 0)


# For each operation: how it is written, and the same on a list of rows.
ONE_LEVEL = {
    "shift": (lambda x: x[:, 1:], each(lambda row: row[1:])),
    "stride": (lambda x: x[:, -2::-2, 1:], each(lambda row: row[-2::-2, 1:])),
    "range of rows": (lambda x: x[1:3], lambda rows: rows[1:3]),
    "rows backwards": (lambda x: x[::-2, :2], lambda rows: [row[:2] for row in rows[::-2]]),
    "take": (lambda x: x.take([1, -3, 0], 48), lambda rows: [rows[i] for i in (1, -3, 0)]),
    "reverse": (Ragged.reverse, each(lambda row: row[::-1])),
    "first": (lambda x: x.first(FILL), each(lambda row: row[0] if len(row) else FILL)),
    "last": (lambda x: x.last(2), each(lambda row: row[-1] if len(row) else np.full(WIDTH, 2))),
    "filter": (filtered, each(lambda row: row[row[:, 0] > 0])),
    "positions": (
        lambda x: x * x.positions.astype(x.dtype)[..., None],
        each(lambda row: row * np.arange(len(row))[:, None]),
    ),
    "join rows": (
        lambda x: concatenate([TOKEN, x, x[:, :1]]),
        lambda rows: joined(TOKEN, rows, [row[:1] for row in rows]),
    ),
    "join batches": (
        lambda x: concatenate([x, TOKEN, x, x[:1]], axis=0),
        lambda rows: [*rows, *TOKEN, *rows, rows[0]],
    ),
    "join features": (
        lambda x: concatenate([x, x[..., :1]], axis=-1),
        each(lambda row: row[:, [0, 1, 2, 0]]),
    ),
    "class token": (
        lambda x: concatenate([x, TOKEN])[:, 1],
        lambda rows: [row[1] for row in joined(rows, TOKEN)],
    ),
}
TWO_LEVELS = {
    "outer slice": (lambda x: x[:, 1:], each(lambda rows: rows[1:])),
    "outer reverse": (lambda x: x[:, ::-1], each(lambda rows: rows[::-1])),
    "both slices": (lambda x: x[:, :-1, 1:3], each(lambda rows: [r[1:3] for r in rows[:-1]])),
    "take": (lambda x: x.take([2, 2], (16, 48)), lambda documents: [documents[2]] * 2),
    "outer filter": (
        lambda x: x.filter(x.sum(axis=(2, 3)) > 0),
        each(lambda rows: [row for row in rows if row.sum() > 0]),
    ),
    "join outer": (lambda x: concatenate([x[:, 1:], x]), each(lambda rows: rows[1:] + rows)),
    "join inner": (
        lambda x: concatenate([x.sum(axis=2, keepdims=True), x.with_capacity((9, 25))], axis=2),
        each(each(lambda row: np.concatenate([row.sum(0, keepdims=True), row]))),
    ),
    "join batches": (lambda x: concatenate([x[:2], x], axis=0), lambda rows: rows[:2] + rows),
    **{
        name: (ONE_LEVEL[name][0], each(ONE_LEVEL[name][1]))
        for name in ("reverse", "last", "filter", "positions")
    },
}


@functools.cache
def differentiated(operation, loop):
    return Differentiated(operation, loop), jax.jit(jax.vmap(operation))


def check_every_way(operation, loop, x, other):
    with_derivatives, batched = differentiated(operation, loop)
    with_derivatives.check(x)
    assert_close(operation(x), loop(nested(x)))
    for result, member in zip(tk.unstack(batched(tk.stack([x, other]))), (x, other)):
        assert_close(result, loop(nested(member)))


@pytest.mark.parametrize("name", ONE_LEVEL)
@given(x=cases.one_level())
@example(x=ragged([0, 0, 0, 0]))
@example(x=ragged([0, 24, 0, 0]))
@settings(max_examples=10)
def test_one_level_matches_a_loop(name, x):
    check_every_way(*ONE_LEVEL[name], x, ragged([1, 0, 5, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("name", TWO_LEVELS)
@given(x=cases.two_levels(), other=cases.two_levels())
@settings(max_examples=8)
def test_two_levels_match_a_loop(name, x, other):
    check_every_way(*TWO_LEVELS[name], x, other)


@pytest.mark.parametrize("table", [ONE_LEVEL, TWO_LEVELS], ids=["one level", "two levels"])
@pytest.mark.slow
def test_concrete_offsets_match_a_loop(table):
    x = ragged([3, 0, 1, 5, 2, 0, 4, 6])
    x = ragged([3, 0, 1, 5]) if table is ONE_LEVEL else Ragged.from_lengths(x, [2, 0, 4, 1])
    for operation, loop in table.values():
        assert_close(operation(x), loop(nested(x)))


@given(x=cases.one_level(), part=slices)
@settings(max_examples=150)
def test_any_slice(x, part):
    assert_close(x[:, part], [row[part] for row in nested(x)])


@given(x=cases.one_level(), start=st.integers(-9, 9), stops=st.tuples(*[st.integers(-9, 9)] * ROWS))
def test_traced_bounds_and_a_bound_for_each_row(x, start, stops):
    expected = [row[start:stop] for row, stop in zip(nested(x), stops)]
    assert_close(between(x, start, np.array(stops)), expected)


between = jax.jit(lambda x, start, stop: x[:, start:stop])
by_rows = jax.jit(lambda x, rows: x[rows])
by_position = jax.jit(lambda x, position: x[:, position])


@given(x=cases.one_level(), order=st.permutations(range(-2, 2)))
@settings(max_examples=10)
def test_traced_rows(x, order):
    result = by_rows(x, np.array(order))
    assert_close(result, [nested(x)[i] for i in order])
    assert len(result.values) == len(x.values)


def test_rows_by_lists_masks_and_nothing():
    x = ragged([1, 20, 0, 2])
    rows = nested(x)
    assert_close(x[[1, 1, 1]], [rows[1]] * 3)
    assert len(x[jnp.array([0, 3], jnp.uint8)].values) == 8
    for mask in x.lengths > 1, [False, True, False, True]:
        assert_close(x[mask], [rows[1], rows[3]])
    assert x[[]].shape == x[3:1].shape == jax.jit(lambda x: x[3:1])(x).shape == (0, None, WIDTH)


def test_rows_are_never_cut_to_fit():
    x = ragged([1, 20, 0, 2])
    fails_under_jit(by_rows, x, np.array([1, 1]), match=r"take\(rows, capacity=40\)")
    with pytest.raises(tk.TreeError, match="capacity of 20 is too small for the 21"):
        x.take([0, 1], capacity=20)
    fails_under_jit(lambda x: x[[1, 1]], x, match="too small for the 40")


@pytest.mark.parametrize("row", [4, -5, 2**32])
def test_rows_out_of_range(row):
    x = ragged([1, 20, 0, 2])
    with pytest.raises(tk.TreeError, match="out of range for 4 rows"):
        x[[0, row]]
    fails_under_jit(by_rows, x, np.array([0, min(row, 2**31 - 1)]), match="out of range for 4")


def test_one_position_in_every_row():
    x = ragged([2, 5, 3, 2])
    rows = nested(x)
    for position in 0, 1, -1, -2:
        assert_close(x[:, position], np.stack([row[position] for row in rows]))
        assert_close(by_position(x, position), np.stack([row[position] for row in rows]))
    for position in 2, -3, 2**31 - 1, -(2**31):
        with pytest.raises(tk.TreeError, match=r"row 0 has 2 element.*\n.*first\(fill\)"):
            x[:, position]
        fails_under_jit(by_position, x, position, match="row 0 has 2 element")
    assert_close(x[[1, 2], 2, 0], np.stack([rows[1][2, 0], rows[2][2, 0]]))
    assert_close(jax.jit(lambda x, i: x[i, -1])(x, 1), rows[1][-1])
    assert_close(x[1, 1:, None], rows[1][1:, None])
    best = jax.jit(lambda x: x[jnp.arange(len(x)), x[..., 0].argmax()])(x)
    assert_close(best, np.stack([row[row[:, 0].argmax()] for row in rows]))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_one_position_at_either_of_two_levels(wrap):
    x = Ragged.from_rows([[[1, 2], [3]], [[4, 5, 6]]])  # Its spare rows are empty.
    assert_close(wrap(lambda x: x[:, -1])(x), [np.array([3]), np.array([4, 5, 6])])
    assert_close(wrap(lambda x: x[:, :, -1])(x), [np.array([2, 3]), np.array([6])])
    assert_close(wrap(lambda x: x[:, 0, 1])(x), np.array([2, 5]))
    assert_close(wrap(lambda x: x[[0, 0], [1, 0]])(x), [np.array([3]), np.array([1, 2])])
    assert x[0, 1].tolist() == [3]


@pytest.mark.slow
def test_keys_and_empty_capacities():
    keys = jax.random.split(jax.random.key(0), 4)
    x = Ragged(keys, [0, 1, 1, 3])
    assert (concatenate([x, x]).reverse()[2] == keys[np.array([2, 1, 2, 1])]).all()
    assert (x.last(keys[3]) == keys[np.array([0, 3, 2])]).all()
    empty = Ragged(np.zeros((0, 2)), [0, 0])
    for run in (lambda function: function), jax.jit:
        result = run(lambda x: concatenate([x, x[:, 1:].reverse()]).take([0, 0], 3))(empty)
        assert result.lengths.tolist() == [0, 0]
        assert run(lambda x: filtered(x).first(1))(empty).tolist() == [[1, 1]]
        assert run(lambda x: x[:0][:, 1:][:, 0])(empty).shape == (0, 2)


def test_with_values_and_astype():
    x = Ragged.from_rows([[1.5, -2.5], [3.0]])
    assert_close(x.astype(jnp.int8), [np.array([1, -2]), np.array([3])])
    assert x.astype("bfloat16").dtype == jnp.bfloat16
    with pytest.raises(tk.TreeError, match="would overflow float16"):
        (x * 1e5).astype(jnp.float16)
    fails_under_jit(lambda x: x.astype(jnp.float16), x * 1e5, match="would overflow float16")
    assert not cases.has_callback(lambda x: x.astype(jnp.bfloat16), x)
    with pytest.raises(tk.TreeError, match="would overflow uint8"):
        x.astype(jnp.uint8)
    assert Ragged(np.array([1.0, 1e9]), [0, 1]).astype(jnp.int8)[0] == 1
    assert_close(x.with_values(np.arange(8)), [np.array([0, 1]), np.array([2])])
    for wrong in np.arange(3), x:
        with pytest.raises(tk.TreeError, match="but the capacity is 8"):
            x.with_values(wrong)


def test_joining_promotes_and_loses_nothing():
    floats = Ragged.from_rows([[0.5], []])
    counts = Ragged(np.array([1, 2, 2**24 + 1]), [0, 1, 2])
    assert_close(concatenate([floats, counts]), [np.array([0.5, 1]), np.array([2.0])])
    with pytest.raises(tk.TreeError, match="16777217 does not survive a cast to float32"):
        concatenate([floats, Ragged(counts.values, [0, 1, 3])])
    half = concatenate([floats.astype(jnp.bfloat16), jnp.full((2, 1), 1.0)])
    assert half.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: concatenate(x), "a list of arrays"),
        (lambda x: concatenate([]), "no Ragged"),
        (lambda x: concatenate([x, x], axis=3), "from -3 to 2"),
        (lambda x: concatenate([x, x[1:]]), "can't be joined"),
        (lambda x: concatenate([x, np.ones((ROWS, WIDTH))]), r"\[rows, 1, \.\.\.\]"),
        (lambda x: concatenate([x, x[..., 1:]], axis=0), "can't be joined"),
        (lambda x: concatenate([x, x[:, 1:]], axis=2), "lengths along axis 1 differ"),
        (lambda x: x.filter(x > 0), "one bool for each element"),
        (lambda x: x.filter(x[..., 0]), "one bool for each element"),
        (lambda x: x.filter(np.ones(ROWS, bool)), r"write r\[mask\]"),
        (lambda x: x.filter(x[:, 1:, 0] > 0), "lengths along axis 1 differ"),
        (lambda x: x[x[..., 0] > 0], r"r\.filter\(mask\)"),
        (lambda x: x[:, ::0], "can't be indexed"),
        (lambda x: x[:, 0.5:], "can't be indexed"),
        (lambda x: x[:, None], "can't be indexed"),
        (lambda x: x[:, [0, 1]], "can't be indexed"),
        (lambda x: x[[0, 1], [0, 0, 0]], "can't be indexed"),
        (lambda x: x[np.ones(3, bool)], "can't be indexed"),
        (lambda x: x.astype("text"), "can't be cast"),
        (lambda x: x.take(0), "vector of integers"),
        (lambda x: x.take([0], capacity=-1), "does not suit"),
        (lambda x: x.first(np.ones(2)), "does not broadcast"),
        (lambda x: x.positions.last(0.5), "does not fit int32"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tk.TreeError, match=message):
        call(ragged([1, 2, 0, 1]))
