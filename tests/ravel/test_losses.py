"""What ravel and unravel would lose is an error or a warning, whoever does the work."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import treekit as tk


@pytest.mark.parametrize("ravel", [tk.ravel, tk.ravel_bytes])
@pytest.mark.parametrize(("number", "loss"), [(1766000001.0, "whole units"), (1e-60, "underflows")])
def test_a_python_float_that_float32_spoils(ravel, number, loss):
    with pytest.warns(tk.LossWarning, match=f"t: .*{loss}"):
        ravel({"x": jnp.ones(1), "t": number})
    layout = ravel({"x": jnp.ones(1), "t": 0.1})[1]
    with pytest.warns(tk.LossWarning, match=f"t: .*{loss}"):
        layout.ravel({"x": jnp.ones(1), "t": number})
    flat, layout = ravel({"x": np.ones(1), "t": number})
    assert layout(flat)["t"] == number


@pytest.mark.parametrize(
    ("value", "dtype", "loss", "result"),
    [
        (1 + 2j, "float32", "imaginary", 1),
        (70000.0, "float16", "overflow", np.inf),
        (1e-10, "float16", "underflows", 0),
        (2.5, "int32", "does not survive", 2),
    ],
)
def test_a_chosen_dtype_may_round_but_warns_of_worse(value, dtype, loss, result, strategy):
    fine = jnp.array([0.0 if dtype == "int32" else 0.1], jnp.array(value).dtype)
    tk.ravel({"a": fine, "w": fine}, dtype=dtype)
    with pytest.warns(tk.LossWarning, match=f"^w: .*{loss}"):
        assert tk.ravel({"a": fine, "w": jnp.array([value])}, dtype=dtype)[0][1] == result


def test_under_a_trace_a_real_dtype_warns_of_complex_leaves():
    with pytest.warns(tk.LossWarning, match="w: .*imaginary"):
        jax.jit(lambda tree: tk.ravel(tree, dtype=jnp.float32)[0])({"w": jnp.array([1j])})


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(("value", "loss"), [(70000.0, "overflow"), (1e-10, "underflows")])
def test_unravel_warns_of_a_float_that_its_leaf_spoils(xp, value, loss, strategy):
    layout = tk.Layout({"a": jnp.ones(1), "h": jnp.ones(1, jnp.float16)})
    layout(xp.array([value, 0.1]))
    with pytest.warns(tk.LossWarning, match=f"^h: .*{loss}"):
        warned = layout(xp.array([0.1, value]))["h"]
    assert warned == layout(xp.array([0.1, value]), cast=True)["h"] == (np.inf if value > 1 else 0)


def test_unravel_warns_of_a_double_past_float32():
    with pytest.warns(tk.LossWarning, match="^b: .*overflow"):
        tk.Layout({"a": jnp.ones(1), "b": jnp.ones(1)})(np.array([0.1, 1e300]))


def test_a_subnormal_is_true_and_not_whole(strategy):
    layout = tk.Layout([jnp.ones(1, bool), jnp.ones(1)])
    vector = jax.device_put(np.array([1e-40, 0], np.float32))
    assert layout(vector, cast=True)[0] == jax.jit(lambda v: layout(v))(vector)[0] == np.True_
    with pytest.raises(tk.TreeError, match="0: this leaf is bool"):
        layout(vector)


@pytest.mark.parametrize("convert", [tk.ravel, tk.fuse])
def test_ties_and_dropped_attributes_warn(convert):
    param = nnx.Param(jnp.ones(2))
    if not jax.tree_util.all_leaves([param]):  # variables are pytrees from Flax 0.11 on
        with pytest.warns(tk.LossWarning, match="b: .*untied"):
            convert({"a": param, "b": param})

    @dataclasses.dataclass
    class Model:
        w: object

        def __post_init__(self):
            self.ema = np.zeros(2)

    jax.tree_util.register_dataclass(Model, ["w"], [])
    model = Model(jnp.ones(2))
    model.ema += 1
    with pytest.warns(tk.LossWarning, match="ema"):
        convert(model)


def test_arrays_out_of_sight():
    class Callable:
        def __init__(self):
            self.w = jnp.ones(2)

        def __call__(self):
            return self.w

    weights = jnp.ones(2)
    with pytest.raises(tk.TreeError, match="f: this is a Callable"):
        tk.ravel({"f": Callable(), "w": weights})
    with pytest.warns(tk.LossWarning, match="f: this function holds arrays"):
        tk.ravel({"f": lambda: weights, "w": weights})
    tk.ravel({"f": Callable(), "g": lambda: weights, "w": weights}, where="w")


class Quantity(np.ndarray):
    pass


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
