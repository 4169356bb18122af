"""What ravel and unravel would lose is an error unless it was asked for, whoever does the work."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.support import on_cpu

T = 1766000001.0
TRANSFORMS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.tree.map(lambda y: y[1], jax.vmap(f, 1)(beside_zeros(x))),
    "jit of vmap": lambda f: jax.jit(TRANSFORMS["vmap"](f)),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (c, f(c)), x, length=1)[1],
}


def beside_zeros(tree):
    return jax.tree.map(lambda x: jnp.stack([jnp.zeros_like(x), x], 1), tree)


def assert_refused(message, call, *arguments):
    """JAX wraps an error from a compiled program."""
    with pytest.raises((ValueError, RuntimeError), match=message):
        jax.block_until_ready(call(*arguments))


@pytest.mark.parametrize("ravel", [tk.ravel, tk.ravel_bytes])
@pytest.mark.parametrize(("number", "loss"), [(T, "whole units"), (1e-60, "underflows")])
def test_a_python_float_that_float32_spoils(ravel, number, loss):
    layout = ravel({"x": jnp.ones(1), "t": 0.1})[1]
    for call in (
        ravel,
        layout.ravel,
        lambda tree: tk.stack([tree]),
        tk.Codec({"x": jnp.ones(1), "t": 0.1}).encode,
    ):
        with pytest.raises(tk.TreeError, match=f"t: .*{loss}.*\n.*accept the rounding"):
            call({"x": jnp.ones(1), "t": number})
    flat, layout = ravel({"x": np.ones(1), "t": number})
    assert layout(flat)["t"] == number


def test_the_remedies_for_a_timestamp_work():
    with pytest.raises(tk.TreeError, match=r"dtype=jnp\.float32"):
        tk.ravel({"t": T})
    with pytest.warns(tk.LossWarning, match=r"t: .*whole units"):
        assert tk.ravel({"t": T}, dtype=jnp.float32)[0].item() == T - 1
    buffer, layout = tk.ravel_bytes({"t": np.float64(T), "x": jnp.ones(1)})
    assert layout(buffer)["t"] == T
    assert tk.stack([np.float64(0), T]).tolist() == [0, T]
    assert tk.Codec(np.float64(0)).encode(T) == T
    assert tk.Codec(0.0).encode(jnp.float32(T)).item() == T - 1


@pytest.mark.parametrize(
    ("value", "dtype", "loss"),
    [
        (1 + 2j, "float32", "imaginary"),
        (70000.0, "float16", "overflow"),
        (70000, "float16", "overflow"),
        (300, "int8", "overflow"),
        (2.5, "int32", "does not survive"),
    ],
)
def test_a_chosen_dtype_may_round_but_no_worse(value, dtype, loss, strategy):
    fine = jnp.array([0.0 if dtype == "int32" else 0.1], jnp.array(value).dtype)

    def ravel(w):
        return tk.ravel({"a": fine, "w": w}, dtype=dtype)[0]

    assert jax.jit(ravel)(fine).tolist() == ravel(fine).tolist()
    with pytest.raises(tk.TreeError, match=f"^w: .*{loss}"):
        ravel(jnp.array([value]))
    assert_refused(f"w: .*{loss}", jax.jit(ravel), jnp.array([value]))


def test_a_chosen_dtype_warns_of_underflow(strategy):
    with pytest.warns(tk.LossWarning, match=r"^w: .*underflows"):
        assert tk.ravel({"w": jnp.array([1e-10])}, dtype="float16")[0] == 0


@pytest.mark.parametrize("xp", [np, jnp])
def test_unravel_refuses_a_float_that_its_leaf_spoils(xp, strategy):
    layout = tk.Layout({"a": jnp.ones(1), "h": jnp.ones(1, jnp.float16)})
    layout(xp.array([70000.0, 0.1]))
    for cast in (None, True):
        with pytest.raises(tk.TreeError, match=r"^h: .*overflow"):
            layout(xp.array([0.1, 70000.0]), cast=cast)
    for value, loss, result in ((1e-10, "underflows", 0), (2049.0, "whole units", 2048)):
        with pytest.raises(tk.TreeError, match=f"^h: .*{loss}.*\n.*cast=True"):
            layout(xp.array([0.1, value]))
        with pytest.warns(tk.LossWarning, match=f"^h: .*{loss}"):
            assert layout(xp.array([0.1, value]), cast=True)["h"] == result


def test_unravel_refuses_a_double_past_float32():
    for cast in (None, False, True):
        with pytest.raises(tk.TreeError, match=r"^b: .*overflow"):
            tk.Layout({"a": jnp.ones(1), "b": jnp.ones(1)})(np.array([0.1, 1e300]), cast=cast)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_cast_true_drops_a_fraction_but_never_overflows(wrap):
    layout = tk.Layout({"n": jnp.ones(1, jnp.int8), "w": jnp.ones(1)})
    unravel = wrap(lambda flat: layout(flat, cast=True))
    assert unravel(jnp.array([127.9, 0]))["n"] == 127
    for value in (128.0, np.nan):
        assert_refused("n: this leaf is int8", unravel, jnp.array([value, 0]))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=list(TRANSFORMS))
def test_a_traced_promotion_is_exact_or_refused(transform):
    def round_trip(tree):
        flat, layout = tk.ravel(tree)
        return layout(flat)

    run = transform(round_trip)
    tree = {"count": jnp.array([7]), "key": jax.random.PRNGKey(3), "w": jnp.ones(2)}
    assert [x.ravel().tolist() for x in run(tree).values()] == [[7], [0, 3], [1, 1]]
    for name, bad in (("count", jnp.array([2**24 + 1])), ("key", jax.random.split(tree["key"])[0])):
        assert_refused(f"{name}: .* does not survive promotion", run, tree | {name: bad})


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=list(TRANSFORMS))
def test_a_traced_unravel_is_checked(transform):
    run = transform(tk.Layout({"h": jnp.ones(1, jnp.float16), "n": jnp.ones(1, int), "w": 0.0}))
    assert run(jnp.array([3000.5, 7, 70000]))["h"] == 3000  # suspect, but only rounded
    assert_refused("h: .*overflow", run, jnp.array([70000.0, 7, 0]))
    assert_refused("n: this leaf is int32", run, jnp.array([0, 0.5, 0]))


def test_derivatives_pass_through_a_check():
    layout, flat = tk.Layout([jnp.ones(1, jnp.float16), jnp.ones(1)]), jnp.array([3.0, 2.0])

    def loss(flat):
        half, full = layout(flat)
        return (half.astype(float) ** 2 * full).sum()

    assert jax.jit(jax.hessian(jax.checkpoint(loss)))(flat).tolist() == [[4, 6], [6, 0]]
    assert jax.linear_transpose(layout, flat)(layout(flat))[0].tolist() == [3, 2]
    with pytest.raises(tk.TreeError, match=r"0: .*overflow"):
        jax.grad(loss)(flat * 1e5)
    assert_refused("0: .*overflow", jax.jit(jax.grad(loss)), flat * 1e5)


@pytest.mark.parametrize(
    ("other", "dtype"), [("bfloat16", None), ("float32", None), ("int32", "float32")]
)
def test_what_dtypes_settle_costs_nothing_at_run_time(other, dtype):
    def step(tree):
        flat, layout = tk.ravel(tree, dtype)
        return flat if dtype else layout(flat)

    assert "callback" not in jax.jit(step).lower([jnp.ones(2), jnp.ones(2, other)]).as_text()


def test_bfloat16_never_overflows_on_a_device():
    layout = tk.Layout([jnp.ones(4, jnp.bfloat16), jnp.ones(1)])
    flat = jnp.array([np.finfo(np.float32).min, np.inf, np.nan, 0.5, 0])
    expected = [float(jnp.finfo(jnp.bfloat16).min), np.inf, np.nan, 0.5]
    np.testing.assert_array_equal(jax.jit(layout)(flat)[0].astype(float), expected)
    assert jax.linear_transpose(layout, flat)(layout(jnp.ones(5)))[0].tolist() == [1] * 5
    with pytest.raises(tk.TreeError, match=r"0: .*overflow"):
        layout(flat if on_cpu() else np.asarray(flat))


@pytest.mark.cpu
@pytest.mark.parametrize("value", [1001.0, 3.4e38])
def test_bfloat16_is_checked_under_grad_and_vmap(value):
    layout, flat = tk.Layout([jnp.ones(1, jnp.bfloat16), jnp.ones(1)]), jnp.array([value, 0])
    for unravel in (
        lambda: jax.vmap(layout)(flat[None]),
        lambda: jax.grad(lambda v: layout(v)[1][0])(flat),
    ):
        with pytest.raises(tk.TreeError, match="bfloat16"):
            unravel()


def test_a_traced_value_to_fill_with_is_checked():
    full = jax.jit(lambda x: tk.Layout({"h": jnp.ones(2, jnp.float16)}).full({"h": x}))
    assert full(0.5).tolist() == [0.5, 0.5]
    assert_refused("h: .*overflow", full, 70000.0)


def test_a_subnormal_is_true_and_not_whole(strategy):
    layout = tk.Layout([jnp.ones(1, bool), jnp.ones(1)])
    vector = jax.device_put(np.array([1e-40, 0], np.float32))
    unravel = jax.jit(lambda v: layout(v, cast=True))
    assert layout(vector, cast=True)[0] == unravel(vector)[0] == np.True_
    with pytest.raises(tk.TreeError, match="0: this leaf is bool"):
        layout(vector)


def test_arrays_out_of_sight():
    class Callable:
        def __init__(self):
            self.w = jnp.ones(2)

        def __call__(self):
            return self.w

    weights = jnp.ones(2)
    with pytest.raises(tk.TreeError, match="f: this is a Callable"):
        tk.ravel({"f": Callable(), "w": weights})
    vector, layout = tk.ravel({"f": lambda: weights, "w": weights})
    assert layout(2 * vector)["f"]() is weights
    tk.ravel({"f": Callable(), "g": lambda: weights, "w": weights}, where="w")


class Quantity(np.ndarray):
    pass


class Seconds(float):
    pass


@pytest.mark.parametrize("leaf", [np.ones(2).view(Quantity), Seconds(2)], ids=type)
def test_a_subclass_is_refused_where_its_class_would_go(leaf):
    for call in (tk.ravel, tk.Codec({"x": leaf}).encode, lambda tree: tk.stack([tree])):
        with pytest.raises(tk.TreeError, match=r"x: .*but not its class"):
            call({"x": leaf})
    assert type(tk.Layout(np.ones(2))(np.ones(2).view(Quantity))) is np.ndarray


def test_an_array_subclass_with_a_unit(strategy, tmp_path):
    metres = np.ones(2).view(Quantity)
    metres.unit = "m"
    layout = tk.Layout({"x": np.ones(2)})
    for call in (lambda: tk.ravel({"x": metres}), lambda: layout.ravel({"x": metres})):
        with pytest.raises(tk.TreeError, match=r"x: .*\(unit\)"):
            call()
    with pytest.raises(tk.TreeError, match=r"the vector: .*\(unit\)"):
        layout(metres)
    assert tk.fuse([metres, np.ones(2)]).unfuse()[0] is metres
    with warnings.catch_warnings(action="error"):
        layout(layout.ravel({"x": np.memmap(tmp_path / "x", float, "w+", shape=2)}))


@pytest.mark.parametrize("make", [jnp.ones, jnp.arange, lambda n: jnp.ones(n, complex)])
def test_deleted_arrays(make, strategy):
    tree = {"a": jnp.ones(2), "b": make(2), "c": make(2)}
    flat, layout = tk.ravel(tree)
    tree["b"].delete()
    flat.delete()
    for call in (tk.ravel, tk.ravel_bytes, layout.ravel, tk.fuse):
        with pytest.raises(tk.TreeError, match="b: this array was donated"):
            call(tree)
    with pytest.raises(tk.TreeError, match="the vector: this array was donated"):
        layout(flat)


def test_a_traced_key_in_a_numbers_place_is_refused_by_name():
    layout = tk.Layout({"a": jnp.ones(()), "b": jnp.ones(())}, jnp.float16)
    with pytest.raises(tk.TreeError, match="b: this is key"):
        jax.jit(layout.ravel)({"a": jnp.ones(()), "b": jax.random.key(0)})
