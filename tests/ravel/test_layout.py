import copy
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.support import run_code
from tests.trees import Scaled, assert_same_leaves, contents, mlp, real_trees


def test_slices_and_locate():
    tree = {"a": jnp.arange(6.0).reshape(2, 3), "b": jnp.zeros(0), "c": [jnp.float32(6)]}
    flat, layout = tk.ravel(tree, pad_to=4)
    assert (layout.size, layout.dtype, flat[7]) == (8, np.float32, 0)
    assert layout.slices == {"a": slice(0, 6), "b": slice(6, 6), "c.0": slice(6, 7)}
    for index in range(7):
        path, inside = layout.locate(index)
        assert tk.get(tree, path)[inside] == index
    assert layout.locate(flat.argmax()) == layout.locate(-2) == (("c", 0), ())
    assert tk.ravel_bytes(tree)[1].locate(17) == (("a",), (1, 1))
    for index, message in ((7, "in the padding"), (8, "outside"), (-9, "outside")):
        with pytest.raises(tk.TreeError, match=message):
            layout.locate(index)


def test_where_and_rest(strategy):
    tree = {
        "model": mlp(),
        "drop": eqx.nn.Dropout(0.1),
        "key": jax.random.key(0),
        "n": jnp.int32(3),
    }
    flat, layout = tk.ravel(tree, where=tk.is_inexact_array)
    assert layout.size == 17
    assert_same_leaves(layout(flat, rest=tree), tree)
    assert layout(flat, rest={"key": tree["key"], "n": jnp.int32(4)})["n"] == 4
    with pytest.raises(tk.TreeError, match=r"(?s)key: .*n: .*rest=tree"):
        layout(flat)
    filtered = eqx.filter(tree, eqx.is_inexact_array)
    for partial in (filtered, {"model": filtered["model"]}, tk.to_builtins(filtered)):
        assert contents(layout.ravel(partial)) == contents(flat)
    with pytest.raises(tk.TreeError, match="picks no number"):
        tk.ravel(tree, where="**.activation")


X = jnp.ones(2)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": X}, r"s\.x: missing"),
        ({"a": None, "s": Scaled(X)}, "a: missing"),
        ({"a": X, "s": Scaled(X), "c": X}, "c: unexpected"),
        ({"a": X, "s": Scaled(X, 1.0)}, r"s\.scale: this static field is 1\.0"),
        ({"a": X.reshape(2, 1), "s": Scaled(X)}, r"a: the shape is \(2, 1\)"),
        ({"a": X[None], "s": Scaled(X)}, r"a: the shape is \(1, 2\)"),
        ({"a": X, "s": Scaled(X.astype(int))}, r"s\.x: this is int32"),
        ({"a": np.ones(2), "s": Scaled(X)}, r"a: this is float64\[2\]"),
        ({"a": [1.0, 1.0], "s": Scaled(X)}, "a: this is a list"),
        ({"a": jax.ShapeDtypeStruct((2,), "float32"), "s": Scaled(X)}, "a: this is a Shape"),
    ],
)
def test_ravel_refuses_another_tree(tree, message, strategy):
    with pytest.raises(tk.TreeError, match=message):
        tk.Layout({"a": X, "s": Scaled(X)}).ravel(tree)


@pytest.mark.parametrize("vector", [jnp.ones(3), np.ones((2, 1)), 1.0, {"a": 1}])
def test_unravel_refuses_another_vector(vector):
    with pytest.raises(tk.TreeError, match="the vector"):
        tk.Layout(X)(vector)


@pytest.mark.parametrize(
    "options", [{"pad_to": 0}, {"batch_dims": -1}, {"dtype": "U3"}, {"dtype": np.float64}]
)
def test_bad_options(options):
    with pytest.raises(tk.TreeError, match=r"pad_to|batch_dims|dtype=|x64"):
        tk.ravel(X, **options)


@pytest.mark.parametrize("ravel", [tk.ravel, tk.ravel_bytes])
def test_leading_axes(ravel, strategy):
    members = [{"n": jnp.int32(i), "w": jnp.full((2, 3), i / 2, "float32")} for i in range(6)]
    rows, layouts = zip(*[ravel(member, pad_to=3) for member in members])
    expected = jnp.stack(rows).reshape(2, 3, -1)
    batch = tk.stack([tk.stack(members[:3]), tk.stack(members[3:])])
    flat, layout = ravel(batch, batch_dims=2, pad_to=3)
    assert layout == layouts[0]
    assert contents(flat) == contents(layouts[0].ravel(batch)) == contents(expected)
    assert contents(layout(flat)) == contents(jax.jit(layout)(flat)) == contents(batch)
    assert layout.ravel(layout(flat[:0])).shape == (0, 3, layout.size)
    with pytest.raises(tk.TreeError, match=r"w: .* lacks the leading axes \(2,\)"):
        ravel({"n": jnp.ones(2), "w": jnp.ones(3)}, batch_dims=1)


def test_many_leaves_of_repeated_and_odd_shapes(strategy):
    sizes = [1 + i % 3 for i in range(600)] + [7, 0, 9]
    values = np.arange(sum(sizes), dtype=np.float32)
    tree = jax.device_put(np.split(values, np.cumsum(sizes)[:-1]))
    flat, layout = tk.ravel(tree)
    assert contents(flat) == contents(values)
    assert contents(layout(flat)) == contents(tree)


def test_planning_from_shapes_alone():
    tree = {"w": jnp.ones((2, 3)), "rate": jnp.asarray(0.5)}
    shapes = jax.eval_shape(lambda: tree)
    flat, layout = tk.ravel(tree)
    assert tk.Layout(shapes) == layout
    assert tk.ravel(shapes) == (jax.ShapeDtypeStruct(flat.shape, flat.dtype), layout)


def test_layouts_compare_by_value():
    def layouts():
        likes = [{"a": X}, {"b": X}, {1: X}, {True: X}, [X], (X,), [X[:1]], [np.ones(2, "f4")]]
        likes += [Scaled(X, s) for s in (1, 1.0, True, [1], np.ones(2))] + [[X, "a"], [X, "b"]]
        return [*map(tk.Layout, likes), tk.Layout([X], pad_to=3), tk.ravel_bytes([X])[1]]

    for i, left in enumerate(layouts()):
        for j, right in enumerate(layouts()):
            assert (left == right) == (i == j)
            assert i != j or hash(left) == hash(right)


@pytest.mark.slow
def test_a_layout_pickles_to_a_worker(tmp_path):
    tree = {"linear": mlp().layers, "act": jax.nn.relu, "nnx": real_trees()["nnx_state"]}
    flat, layout = tk.ravel(tree)
    with_lambda = tk.Layout({"w": X, "f": lambda: 7, "s": Scaled(X, lambda: 8)})
    with pytest.raises(tk.TreeError, match=r"(?s)s\.scale: .*f: .*cloudpickle"):
        pickle.dumps(with_lambda)
    assert pickle.loads(pickle.dumps(layout)) == copy.deepcopy(layout) == layout
    (tmp_path / "plain").write_bytes(pickle.dumps((layout, np.asarray(flat))))
    (tmp_path / "cloud").write_bytes(cloudpickle.dumps([with_lambda, tk.Layout(mlp())]))
    printed = run_code(
        """
        import pickle, numpy as np
        layout, flat = pickle.load(open("plain", "rb"))
        tree = layout(flat)
        assert (layout.ravel(tree) == flat).all()
        print(tree["act"](tree["linear"][0](np.ones(2))).tolist())
        with_lambda, model = pickle.load(open("cloud", "rb"))
        print(with_lambda(np.ones(4))["s"].scale(), model(np.ones(17))(np.ones(2)).item())
        """,
        cwd=tmp_path,
    )
    assert printed.splitlines() == [str(jax.nn.relu(mlp().layers[0](X)).tolist()), "8 13.0"]


def test_a_pickle_has_a_version_and_names_no_private_module():
    for layout in (tk.Layout(mlp().layers), tk.ravel_bytes({"key": jax.random.key(0), "w": X})[1]):
        data = pickle.dumps(layout)
        assert b"treekit._" not in data
        assert pickle.loads(data) == layout
    with pytest.raises(tk.TreeError, match="version 99"):
        object.__new__(tk.Layout).__setstate__(layout.__getstate__() | {"version": 99})


def test_rest_supplies_newer_numbers_and_is_checked():
    flat, layout = tk.ravel({"w": X, "step": 0, "mask": jnp.ones(3, bool)}, where="w")
    assert layout(flat, rest={"mask": np.ones(3, bool)})["step"] == 0
    assert layout(flat, rest={"mask": np.ones(3, bool), "step": jnp.int32(5)})["step"] == 5
    with pytest.raises(tk.TreeError, match=r"mask: rest has bool\[2\]"):
        layout(flat, rest={"mask": np.ones(2, bool)})


def test_a_changed_function_is_refused_unless_where_left_it_out():
    with pytest.raises(tk.TreeError, match="1: this is <built-in function min>"):
        tk.Layout([X, max]).ravel([X, min])
    assert tk.Layout([X, max], where="0").ravel([X, min]).shape == (2,)


def test_a_long_loop_keeps_dict_order_and_every_check():
    tree = {"b": [X, None], "a": (X,)}
    layout = tk.Layout(tree)
    for _ in range(20):
        assert contents(layout(layout.ravel(tree))) == contents(tree)
    assert layout.ravel({"a": (2 * X,), "b": [X, None]}).tolist() == [2, 2, 1, 1]
    tree["b"][1] = X
    with pytest.raises(tk.TreeError, match=r"b\.1: unexpected"):
        layout.ravel(tree)
    tree["b"][1] = tree
    with pytest.raises(tk.TreeError, match="cycle"):
        layout.ravel(tree)
