import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import Differentiated, assert_close, nested, ragged
from treekit.ragged import Ragged, _segments


def or_zero(function):
    return lambda x, axis: function(x, axis) if x.size else x.sum(axis)


def logsumexp(x, axis):
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(x - peak).sum(axis)) + peak.squeeze(axis)


ORACLES = {
    "sum": np.sum,
    "mean": or_zero(np.mean),
    "var": or_zero(np.var),
    "std": or_zero(np.std),
    "max": lambda x, axis: x.max(axis, initial=-np.inf),
    "min": lambda x, axis: x.min(axis, initial=np.inf),
    "logsumexp": logsumexp,
    "softmax": cases.softmax,
    "cumsum": np.cumsum,
}
names = pytest.mark.parametrize("name", ORACLES)


def by_loop(name, rows, axis=0):
    return [ORACLES[name](row, axis) for row in rows]


@functools.cache
def differentiated(name):
    # The loss needs finite results, and an empty row's can be infinite.
    def operation(x):
        result = getattr(x, name)(axis=1)
        return result if isinstance(result, Ragged) else jnp.clip(result, -99, 99)

    return Differentiated(operation, lambda rows: [r.clip(-99, 99) for r in by_loop(name, rows)])


@names
@given(x=cases.one_level())
@example(x=ragged([0, 0, 0, 0]))
@example(x=ragged([0, 24, 0, 0]))
@example(x=ragged([1, 0, 1, 2]))
@settings(max_examples=25)
def test_values_and_derivatives_match_a_loop(name, x):
    differentiated(name).check(x)


@names
def test_empty_rows_give_the_identity(name):
    x = ragged([2, 0, 3, 0])
    assert_close(getattr(x, name)(axis=1), by_loop(name, nested(x)))


@names
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_never_affects_its_neighbours(name, poison):
    clean = ragged([3, 4, 5, 0])
    dirty = Ragged(clean.values.at[3:7].set(poison), clean.offsets)
    directions = [np.zeros(clean.values.shape, np.float32)]
    outcomes = []
    for x in clean, dirty:
        result, (gradient,), _ = differentiated(name).run((x,), directions)
        gradient = nested(Ragged(gradient, x.offsets))
        outcomes.append([rows[i] for rows in (nested(result), gradient) for i in (0, 2, 3)])
    assert_close(*outcomes, tolerance=cases.run_to_run())


@names
def test_large_magnitudes(name):
    x = ragged([5, 6, 7, 0])
    shift = np.repeat(np.float32([1e15, 1e4, -1e4, 0]), [5, 6, 7, 6])[:, None]
    x = Ragged(np.asarray(x.values) + shift, x.offsets)
    expected = by_loop(name, cases.widened(nested(x)))
    assert_close(list(nested(getattr(x, name)(axis=1)))[1:], expected[1:], 1e-3)


@names
def test_bfloat16_is_accumulated_in_float32(name):
    rows = [np.ones(1000, jnp.bfloat16), np.arange(200).astype(jnp.bfloat16)]
    result = getattr(Ragged.from_rows(rows), name)(axis=1)
    assert result.dtype == jnp.bfloat16
    assert_close(result, by_loop(name, cases.widened(rows)), 1e-2)


@names
@pytest.mark.parametrize("capacity", [0, 3])
def test_no_rows(name, capacity):
    result = getattr(Ragged(np.full((capacity, 2), np.nan), [0]), name)(axis=1)
    assert result.shape == ((0, None, 2) if name in ("softmax", "cumsum") else (0, 2))


@pytest.mark.parametrize("name", ["sum", "std", "max", "softmax"])
@given(x=cases.two_levels())
@settings(max_examples=15)
def test_axes_of_two_levels(name, x):
    oracle, method, documents = ORACLES[name], getattr(x, name), nested(x)
    assert_close(method(axis=2), [by_loop(name, rows) for rows in documents])
    assert_close(method(axis=-1), [by_loop(name, rows, 1) for rows in documents])
    joined = [np.concatenate([np.zeros((0, 3)), *rows]) for rows in documents]
    if name == "softmax":
        merged = tk.ragged.repack(method(axis=(1, 2)), "b o i d -> b (o i) d")
        assert_close(merged, by_loop(name, joined))
    else:
        assert_close(method(axis=(1, 2)), by_loop(name, joined))
        assert_close(method(axis=None), oracle(np.concatenate(joined), (0, 1)))


@pytest.mark.parametrize("axis", [2, (0, 1, 2), (1, 2), (2, 3), 3, None, ()])
def test_keepdims_keeps_every_axis(axis):
    x = Ragged.from_rows([[np.ones((2, 3)), np.ones((2, 3))]] * 5)
    result = x.mean(axis=axis, keepdims=True)
    result = result.to_padded() if isinstance(result, Ragged) else result
    assert_close(result, np.ones((5, 2, 2, 3)).mean(axis, keepdims=True))


@given(x=cases.two_levels())
@settings(max_examples=10)
def test_cumsum_of_two_levels(x):
    assert_close(x.cumsum(axis=2), [by_loop("cumsum", rows) for rows in nested(x)])
    assert_close(x.cumsum(axis=3), [by_loop("cumsum", rows, 1) for rows in nested(x)])


@pytest.mark.parametrize("name", ["sum", "min", "softmax"])
@pytest.mark.slow
def test_the_kernels_for_large_arrays(name):
    operation = differentiated(name)
    for lengths in [3, 0, 0, 1, 4, 8, 9, 4000, 0, 975], [0] * 9 + [5003], [1] * 10:
        x = ragged(lengths, shape=(2,), capacity=5003)
        operation.check(Ragged(x.values / 64, x.offsets))
    for capacity in 5003, 5008:  # Whole blocks are read in another way.
        x = ragged([3, 0, 0, 1, 4, 8, 9, 4000, 0, 975], shape=(2,), capacity=capacity)
        x = Ragged(x.values.at[4:8].set(np.nan), x.offsets)
        assert_close(jax.jit(getattr(Ragged, name))(x), by_loop(name, nested(x)), 1e-3)


ROWS_THAT_LOSE_DIGITS = {
    "far from zero": lambda rng, n: rng.normal(1000.1, 0.01, n),
    "constant": lambda rng, n: np.full(n, 0.1),
    "sorted": lambda rng, n: np.sort(rng.uniform(0, 5, n)),
}


@pytest.mark.parametrize(
    ("length", "short_rows"), [(300, 1), (4000, 1), (4000, 5000), (100_003, 1)]
)
@pytest.mark.slow
def test_reductions_are_as_accurate_as_jnp(length, short_rows):
    dense = {"logsumexp": jax.nn.logsumexp, "softmax": jax.nn.softmax}
    listed = [name for name in ORACLES if name not in ("max", "min")]

    @jax.jit
    def both(x):
        row = x.values[3 : 3 + length]
        ours = [getattr(x, name)() for name in listed]
        ours = [r.values[3 : 3 + length] if isinstance(r, Ragged) else r[1] for r in ours]
        return ours, [(dense.get(name) or getattr(jnp, name))(row) for name in listed]

    for make in ROWS_THAT_LOSE_DIGITS.values():
        row = make(np.random.default_rng(0), length).astype(np.float32)
        x = Ragged.from_lengths(np.pad(row, (3, short_rows)), [3, length] + [1] * short_rows)
        for name, *results in zip(listed, *both(x)):
            exact = ORACLES[name](row.astype(np.float64), 0)
            ours, theirs = (abs(np.asarray(result) - exact).max() for result in results)
            assert ours <= 2 * theirs + 4e-7 * abs(exact).max() + 1e-12, name


def test_the_gradient_of_a_value_for_each_row_keeps_its_digits():
    x = Ragged(np.full(200_000, 0.1), [0, 200_000, 200_000])
    gradient = jax.jit(jax.grad(lambda scale: (x * scale[:, None]).sum()[0]))
    np.testing.assert_allclose(gradient(jnp.ones(2)), [20_000, 0], rtol=1e-6)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@given(x=cases.two_levels())
@settings(max_examples=15)
def test_argmax_and_argmin_match_a_loop(name, x):
    def oracle(row, axis):
        return getattr(np, name)(row, axis) if len(row) or axis else np.full(row.shape[1:], -1)

    x = cases.with_values(x, np.round(cases.innermost(x)))  # Ties are common.
    documents = nested(x)
    within, across, overall = jax.jit(along_each_axis, static_argnums=0)(name, x)
    assert_close(within, [[oracle(row, 0) for row in rows] for rows in documents], 0)
    assert_close(across, [[oracle(row, 1) for row in rows] for rows in documents], 0)
    everything = np.concatenate([np.zeros((0, 3)), *jax.tree.leaves(documents)]).ravel()
    assert overall == oracle(everything, 0)


def along_each_axis(name, x):
    return [getattr(x, name)(axis) for axis in (2, 3, None)]


def test_argmax_of_nans_limits_and_bools():
    x = Ragged.from_rows([[1.0, np.nan, 9.0, np.nan], [-np.inf, -np.inf], [], [0.0, np.inf]])
    assert (x.argmax().tolist(), x.argmin().tolist()) == ([1, 0, -1, 1], [1, 0, -1, 0])
    assert (x > 1).argmax(keepdims=True).tolist() == [[2], [0], [-1], [1]]
    assert Ragged.from_rows([[2**24, 2**24 + 1]]).argmax().tolist() == [1]
    with pytest.raises(tk.TreeError, match="Give one axis"):
        x.argmax((0, 1))


@pytest.mark.parametrize("short_rows", [0, 200_000])
def test_a_long_row_keeps_its_digits(short_rows):
    # Added one by one in float32, these are off by a hundredth.
    x = Ragged.from_lengths(np.full(1_500_000, 0.1), [1_000_000] + [1] * short_rows)
    np.testing.assert_allclose(x.mean(axis=1)[0], 0.1, rtol=1e-4)


@given(x=cases.one_level())
@settings(max_examples=15)
def test_the_accelerator_kernels(x):
    ids = x.segment_ids
    for stepwise in False, True:  # Only a large capacity takes these.
        many = _segments._segment_ids(x.offsets, 2**17, stepwise)
        np.testing.assert_array_equal(many, np.pad(ids, (0, 2**17 - len(ids)), constant_values=4))
    sums = jax.jit(_segments.Segments.cumsum, static_argnums=2)
    result = sums(_segments.Segments(x.offsets, ids), x.values, False)
    assert_close(Ragged(result, x.offsets), by_loop("cumsum", nested(x)))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.complex64])
@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "cumsum"])
def test_dtypes_follow_jax(name, dtype):
    row = np.array([1, 0, 100, 100 + (1j if dtype == np.complex64 else 0)]).astype(dtype)
    x = Ragged(row, [0, 4])
    if (name, dtype) == ("max", np.complex64):
        with pytest.raises(tk.TreeError, match="complex numbers have no max"):
            x.max()
        return
    result, expected = getattr(x, name)(axis=1)[0], getattr(jnp, name)(row)
    assert result.dtype == expected.dtype
    assert_close(result, expected)


def test_initial():
    x = Ragged.from_rows([[1, 5], [], [9]])
    assert x.max(axis=1, initial=3).tolist() == [5, 3, 9]
    assert x.min(axis=1, initial=3).tolist() == [1, 3, 3]
    assert x.max(axis=1)[1] == np.iinfo(np.int32).min
    with pytest.raises(tk.TreeError, match=r"0\.5 does not survive a cast to int32"):
        x.max(axis=1, initial=0.5)


def test_ties_share_the_gradient_of_max():
    gradient = jax.grad(lambda v: Ragged(v, [0, 3]).max(axis=1).sum())(jnp.array([2.0, 1, 2, 2]))
    assert gradient.tolist() == [0.5, 0, 0.5, 0]


def test_infinite_elements_in_logsumexp_and_softmax():
    x = Ragged.from_rows([[-np.inf, -np.inf], [np.inf, 1.0], [-np.inf, 0.0]])
    assert x.logsumexp(axis=1).tolist() == [-np.inf, np.inf, 0]
    assert x.softmax(axis=1)[2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "axis", "message"),
    [
        ("sum", 0, r"line up rows.*\n.*axis=\(0, 1, 2\)"),
        ("sum", 1, r"Use axis=2 or axis=\(1, 2\)"),
        ("softmax", (0, 2), "line up rows"),
        ("sum", 3, "from -3 to 2"),
        ("sum", (2, -1), "at most once"),
        ("cumsum", None, "Give one axis"),
    ],
)
def test_refused_axes(name, axis, message):
    with pytest.raises(tk.TreeError, match=message):
        getattr(Ragged.from_rows([[[1.0]]]), name)(axis=axis)


def test_cumsum_of_a_long_row_does_not_drift():
    row = np.full(500_000, 0.1, np.float32)
    totals = Ragged(row, [0, len(row)]).cumsum().values
    np.testing.assert_allclose(totals, row.cumsum(dtype=np.float64), rtol=1e-5)


def test_cumsum_carries_within_a_row_only():
    x = ragged([255, 1, 0, 256, 700, 3, 600], shape=(2,), capacity=2000)
    differentiated("cumsum").check(Ragged(x.values / 64, x.offsets))
    x = Ragged(x.values.at[600].set(np.inf), x.offsets)
    assert_close(x.cumsum(), by_loop("cumsum", nested(x)), 1e-3)
