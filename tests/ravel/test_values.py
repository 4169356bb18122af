"""What goes into the vector and what comes back, under every strategy."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import treekit as tk
from tests.ravel.strategies import forced
from tests.support import require, run_code
from tests.trees import (
    ALL_DTYPES,
    PLAIN_DTYPES,
    REAL,
    any_bits,
    assert_same_leaves,
    bits,
    contents,
    prng_keys,
    real_trees,
    trees,
)
from treekit._core.casts import unrepresentable

STRATEGIES = ["host", "compiled", "accelerator"]


def under_each_strategy(function):
    results = []
    for name in STRATEGIES:
        with forced(name):
            results.append(function())
    return results


@st.composite
def small_numbers(draw):
    dtype = draw(st.sampled_from([*PLAIN_DTYPES, "bfloat16", "complex64"]))
    array = draw(any_bits(["uint8"])) % 100
    return jax.device_put(np.asarray(array).astype(jnp.dtype(dtype)))


@pytest.mark.standard_promotion
@pytest.mark.filterwarnings("ignore:Promotion to")
@settings(max_examples=25)
@given(trees(small_numbers(), only_jax=True, max_leaves=6))
def test_ravel_pytree_is_the_oracle(tree):
    expected = ravel_pytree(tree)[0]

    def round_trip(tree):
        flat, layout = tk.ravel(tree)
        return flat, layout(flat)

    for flat, back in [*under_each_strategy(lambda: round_trip(tree)), jax.jit(round_trip)(tree)]:
        assert isinstance(flat, jax.Array)
        assert contents(flat) == contents(expected)
        assert_same_leaves(back, tree)


@settings(max_examples=30)
@given(st.sampled_from(ALL_DTYPES).flatmap(lambda d: st.tuples(*[any_bits([d], [(4,)])] * 3)))
def test_one_dtype_keeps_every_bit(arrays):
    tree = jax.device_put(arrays)

    def round_trip():
        flat, layout = tk.ravel(tree)
        return bits(flat), contents(layout(flat))

    expected = b"".join(map(bits, arrays)), contents(arrays)
    assert under_each_strategy(round_trip) == [expected] * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning:tests", "ignore::treekit.LossWarning")
@settings(max_examples=40)
@given(any_bits(shapes=[(8,)]), st.sampled_from(ALL_DTYPES))
def test_strategies_agree_on_every_cast(array, dtype):
    dtype = jnp.dtype(dtype)

    def with_one_nan(values):
        values = np.asarray(values)
        return contents(np.where(values != values, np.zeros_like(values), values)), bits(
            values != values
        )

    def round_trip():
        try:
            flat, layout = tk.ravel([jax.device_put(values)], dtype=dtype)
            return with_one_nan(flat), with_one_nan(layout(flat, cast=True)[0])
        except tk.TreeError as error:
            return str(error)

    for values in (array, np.where(unrepresentable(array, dtype), np.ones_like(array), array)):  # noqa: B007
        host, *others = under_each_strategy(round_trip)
        assert others == [host, host]


@settings(max_examples=25)
@given(st.lists(any_bits().map(jax.device_put) | prng_keys(), min_size=1, max_size=5))
def test_bytes_keep_every_bit(tree):
    def round_trip(tree):
        buffer, layout = tk.ravel_bytes(tree)
        return buffer, layout(buffer)

    results = [*under_each_strategy(lambda: round_trip(tree)), jax.jit(round_trip)(tree)]
    for buffer, back in results:
        assert contents(buffer) == contents(results[0][0])
        assert contents(back) == contents(tree)
    if not any(leaf.dtype == jnp.int4 for leaf in tree):
        assert bits(results[0][0]) == b"".join(map(bits, tree))


@given(
    trees(any_bits([*ALL_DTYPES, "int64", "float64", "complex128"])).map(lambda t: [t, np.ones(1)])
)
def test_bytes_of_a_numpy_tree(tree):
    buffer, layout = tk.ravel_bytes(tree)
    assert type(buffer) is np.ndarray
    assert contents(layout(buffer)) == contents(layout(buffer.tobytes())) == contents(tree)


def test_bytes_of_wide_numpy_leaves_beside_jax_ones(strategy):
    tree = [jnp.ones(1, bool), np.array([2**40 + 1]), np.array(0.1)]
    buffer, layout = tk.ravel_bytes(tree)
    assert contents(layout(buffer)) == contents(tree)
    with pytest.raises(tk.TreeError, match="1: a traced array can't be int64"):
        jax.jit(layout)(buffer)
    with pytest.raises(tk.TreeError, match="only uint8"):
        layout(buffer.astype(jnp.int32))


@pytest.mark.parametrize("name", REAL)
def test_real_trees(name):
    tree = real_trees()[name]
    for flat, layout in (tk.ravel(tree), tk.ravel_bytes(tree)):
        assert_same_leaves(layout(flat), tree)
        assert contents(layout.ravel(tree)) == contents(flat)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [jnp.int32(2**24 + 1), jnp.ones(2)],
        lambda: [jnp.int32(2**31 - 1), jnp.ones(2)],
        lambda: [jnp.int32(257), jnp.ones(2, jnp.bfloat16)],
        lambda: [jnp.int32(2**17), jnp.ones(2, jnp.float16)],
        lambda: [jax.random.split(jax.random.PRNGKey(0)), jnp.ones(2)],
        lambda: [jnp.uint32(2**32 - 1), jnp.ones(2, jnp.int32)],
        lambda: [np.array([2**40 + 1]), jnp.ones(2, jnp.int32)],
        lambda: [np.array([0.1]), jnp.ones(2)],
        lambda: [np.array([2**53 + 1]), np.ones(2)],
    ],
)
def test_a_value_that_promotion_would_change_is_refused(make, strategy):
    tree = make()
    with pytest.raises(tk.TreeError, match=r"(?s)0: .*not survive.*where=.*ravel_bytes.*dtype="):
        tk.ravel(tree)
    with pytest.raises(tk.TreeError, match="not survive"):
        tk.Layout(tree).ravel(tree)
    dtype = tree[1].dtype
    limits = jnp.iinfo(dtype) if dtype.kind == "i" else jnp.finfo(dtype)
    overflows = np.max(tree[0]).item() > float(limits.max)  # more than the rounding asked for
    with pytest.raises(tk.TreeError, match="overflow") if overflows else contextlib.nullcontext():
        assert tk.ravel(tree, dtype=dtype)[0].dtype == dtype
    buffer, layout = tk.ravel_bytes(tree)
    assert contents(layout(buffer)) == contents(tree)


@pytest.mark.parametrize("source", ["int8", "int32", "uint32"])
@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32", "float8_e4m3fn", "int16"])
def test_the_exactness_checks_agree_with_python_integers(source, target):
    info, target = np.iinfo(source), jnp.dtype(target)
    numbers = {s * (2**a + b) for s in (1, -1) for a in range(33) for b in (-128, -1, 0, 1, 2, 256)}
    values = np.array([n for n in numbers if info.min <= n <= info.max], source)
    with np.errstate(all="ignore"):
        cast = (
            values.astype(np.float64).astype(target)
            if target.kind != "i"
            else values.astype(target)
        )
    expected = [float(after) != int(before) for before, after in zip(values, cast)]
    fits = [np.isfinite(float(x)) and -128 <= float(x) <= 127 for x in cast]
    for check in (unrepresentable, jax.jit(unrepresentable, static_argnums=1)):
        assert check(values, target).tolist() == expected
        assert (~check(cast, np.dtype("int8"))).tolist() == fits


def test_leaves_with_no_place_in_a_vector():
    for tree, message in [
        ({"key": jax.random.key(0)}, r"(?s)key: a typed PRNG key.*where=.*ravel_bytes"),
        ([jnp.ones(1), jnp.ones(1, jnp.float8_e5m2)], "1: JAX has no common dtype"),
        ([np.ones(1, np.longdouble)], "0: .* can't go in a vector"),
        ([types.SimpleNamespace(layers=[jnp.ones(1)])], "0: this is a SimpleNamespace"),
        ([2**40], "0: int32 can't hold"),
        ([1e300], "0: float32 can't hold"),
        ([np.ma.array([1.0], mask=[True])], "mask"),
    ]:
        with pytest.raises(tk.TreeError, match=message):
            tk.ravel(tree)
    with pytest.raises(tk.TreeError, match="0: this is key<fry>"):
        tk.Layout([1.0, np.ones(1)]).ravel([jax.random.key(0), np.ones(1)])


def test_torch_is_refused_by_name_with_a_remedy_that_works():
    torch = require("torch")
    model = torch.nn.Linear(2, 1)
    with pytest.raises(tk.TreeError, match=r"(?s)model: this is a Linear.*state_dict\(\)"):
        tk.ravel({"model": model})
    with pytest.raises(tk.TreeError, match=r"(?s)w: this is a PyTorch tensor.*NumPy"):
        tk.ravel({"w": model.weight})
    assert tk.ravel({"w": model.weight.detach().cpu().numpy()})[0].shape == (2,)


def test_the_dtype_rule(strategy):
    tree = {"n": jnp.arange(3), "w": jnp.full(2, 6, jnp.bfloat16), "x": jnp.ones(1)}
    flat, layout = tk.ravel(tree)

    def dtypes(*arguments, **options):
        return [str(leaf.dtype) for leaf in layout(*arguments, **options).values()]

    masks = layout(flat < 5.3)
    assert contents(masks) == contents(jax.tree.map(lambda x: x.astype(float) < 5.3, tree))
    original = ["int32", "bfloat16", "float32"]
    assert dtypes(np.asarray(flat, np.float64)) == dtypes(flat.astype(jnp.float16)) == original
    assert dtypes(np.arange(6)) == ["int32"] * 3
    assert dtypes(flat, cast=False) == ["float32"] * 3
    assert contents(layout.ravel(layout(flat, cast=False))) == contents(flat)
    assert dtypes(flat < 5.3, cast=True) == original
    assert layout(flat.at[0].set(2.9999), cast=True)["n"][0] == 2
    for bad in (2.9999, np.nan, 2.0**31):
        for vector in (flat.at[0].set(bad), np.array([bad, 0, 0, 0, 0, 0])):
            with pytest.raises(tk.TreeError, match=r"(?s)n: this leaf is int32.*cast=True"):
                layout(vector)
    assert layout(np.array([2**24 + 1.0, 0, 0, 0, 0, 0]))["n"][0] == 2**24 + 1
    with pytest.raises(tk.TreeError, match="can't hold 1099511627776"):
        layout(np.full(6, 2**40))
    with pytest.raises(tk.TreeError, match="is bool"):
        tk.Layout([True, 1.0])(jnp.array([0.5, 1.0]))
    with pytest.raises(tk.TreeError, match="0: this leaf is float32"):
        tk.Layout([1.0, 1j])(jnp.array([1j, 1j]))


def test_weak_types_come_back_so_jit_does_not_retrace(strategy):
    tree = [1.0, jnp.ones(2), 3, jnp.full(2, 1.0), True]
    flat, layout = tk.ravel(tree)
    for back in (layout(flat), jax.jit(layout)(flat)):
        assert [leaf.weak_type for leaf in back] == [True, False, True, True, False]
    traces = []
    function = jax.jit(lambda tree: traces.append(1))
    function(tree)
    function(layout(flat))
    assert traces == [1]


def test_an_empty_tree(strategy):
    flat, layout = tk.ravel({"a": (), "f": abs})
    assert contents(flat) == contents(ravel_pytree(())[0])
    assert layout(flat) == jax.tree.map(lambda x: x, {"a": (), "f": abs})
    assert layout == tk.ravel({"a": (), "f": abs})[1]
    with pytest.raises(tk.TreeError, match="size is 0"):
        layout(jnp.ones(1))


def test_numpy_trees_keep_64_bits_and_give_views():
    flat, layout = tk.ravel(np.array([2**40 + 1]))
    assert layout(flat).tolist() == [2**40 + 1]
    tree = {
        "w": np.arange(6.0).reshape(2, 3).T,
        "rate": 0.1,
        "s": np.float32(2),
        "e": np.ones(1, ">f8"),
    }
    flat, layout = tk.ravel(tree)
    assert contents(flat) == contents(np.array([1, 0.1, 2, 0, 3, 1, 4, 2, 5]))
    back = layout(flat)
    assert np.shares_memory(back["w"], flat)
    assert back["rate"] == 0.1
    assert type(back["s"]) is np.float32
    assert type(layout(jnp.zeros(9))["w"]) is np.ndarray
    assert isinstance(tk.ravel([1.0, 2])[0], jax.Array)


def test_leaves_come_back_as_the_kind_they_were(strategy):
    tree = [np.ones(2), jnp.ones(2), np.arange(2)]
    flat, layout = tk.ravel(tree)
    for vector in (flat, np.asarray(flat, np.float64)):
        back = layout(vector)
        assert list(map(type, back)) == list(map(type, tree))
        assert contents(back) == contents(tree)


@pytest.mark.slow
def test_importing_and_ravelling_numpy_start_no_backend():
    # With a platform that doesn't exist, starting a backend raises.
    run_code(
        """
        import pickle, sys, numpy as np, treekit as tk
        assert not {"tensorflow", "flax", "orbax", "torch", "pyarrow"} & set(sys.modules)
        tree = {"w": np.ones((2, 2), np.float32), "n": np.arange(2), "rate": 0.5}
        for flat, layout in (tk.ravel(tree), tk.ravel_bytes(tree)):
            layout = pickle.loads(pickle.dumps(layout.compile()))
            assert layout.ravel(layout(np.stack([flat, flat]))).shape == (2, layout.size)
        codec = tk.Codec(tree)
        codec.decode(codec.encode(tree))
        """,
        JAX_PLATFORMS="no_such_platform",
    )


@pytest.mark.slow
def test_x64():
    run_code(
        """
        import jax, jax.numpy as jnp, pytest, treekit as tk
        flat, layout = tk.ravel([0.1, jnp.int64(2**40 + 1), jnp.ones(1, jnp.float32)])
        assert flat.dtype == "float64" and layout(flat)[:2] == [0.1, 2**40 + 1]
        assert layout.compile()(flat)[:2] == [0.1, 2**40 + 1]
        jax.config.update("jax_enable_x64", False)
        with pytest.raises(tk.TreeError, match="x64 is now off"):
            layout(jax.device_get(flat))
        """,
        JAX_ENABLE_X64="1",
    )
