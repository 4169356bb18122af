"""Slices, `locate`, `full`, matrices and real vectors."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings

import treekit as tk
from tests.trees import any_bits, assert_same_leaves, bits, contents, mlp, real_trees


def layers():
    return {
        "layers": [{"bias": jnp.zeros(i % 2 + 1), "kernel": jnp.ones((1, 2))} for i in range(11)],
        "scale": jnp.float32(2),
    }


def test_slices_of_subtrees_and_paths():
    tree = layers()
    flat, layout = tk.ravel(tree)
    slices = layout.slices
    for key in ("layers.1", ("layers", 1), tk.Path(("layers", 1)), ("layers", "1")):
        assert slices[key] == slice(3, 7)
    assert slices["layers"] == slice(0, layout.size - 1)
    assert slices[tk.Path()] == slice(0, layout.size)
    assert slices[layout.locate(3)[0]] == slices["layers.1.bias"] == slice(3, 5)
    assert list(slices) == list(tk.to_flat(tree))
    assert pickle.loads(pickle.dumps(slices)) == slices
    for error in (KeyError, tk.TreeError):
        with pytest.raises(error, match=r"^scael: .*Did you mean 'scale'"):
            slices["scael"]
    assert tk.Layout(tree, where="**.kernel").slices["layers.1"] == slice(2, 4)
    assert tk.Layout({"h.1.w": flat, "h.10.w": flat}).slices["h.1"] == slice(0, flat.size)
    with pytest.raises(tk.TreeError, match="other leaves lie between"):
        tk.Layout({"a": [flat], "a-b": flat, "a.c": flat}).slices["a"]


def test_locate_many():
    layout = tk.Layout(layers())
    one_by_one = [layout.locate(i) for i in (0, 6, -1)]
    for indices in (jnp.array([0, 6, -1]), np.array([0, 6, -1]), [0, 6, -1]):
        assert layout.locate(indices) == one_by_one
    assert layout.locate(np.array([[0], [6]])) == [one_by_one[:1], one_by_one[1:2]]
    for bad in (1.5, np.ones(2), np.ones(2, bool), "scale"):
        with pytest.raises(tk.TreeError, match="integers"):
            layout.locate(bad)


@pytest.mark.parametrize("spell", [tk.Path, tuple, ".".join])
def test_a_key_for_each_leaf_takes_no_walk_for_each(spell):
    @jax.tree_util.register_pytree_node_class
    class Counted:
        walks = 0

        def tree_flatten(self):
            Counted.walks += 1
            return (), None

        @classmethod
        def tree_unflatten(cls, *_):
            return cls()

    names = [f"w{number:03}" for number in range(100)]
    tree = {"counted": Counted(), "params": dict.fromkeys(names, np.zeros(1))}
    keys = [spell(("params", name)) for name in names]
    assert tk.Layout(tree).full(dict(zip(keys, range(100)))).tolist() == list(range(100))
    assert list(tk.label(tree, dict(enumerate(keys)))["params"].values()) == list(range(100))
    assert 0 < Counted.walks < 20


def test_full_is_the_ravel_of_a_filled_tree():
    tree = layers()
    layout = tk.Layout(tree, pad_to=16)
    values = {"layers.0": 3, "**.bias": -np.inf, ("layers", 1, "kernel"): np.array([4.0, 5.0])}

    def expected(path, leaf):
        name = jax.tree_util.keystr(path)
        value = 3 if "[0]" in name else -np.inf if "bias" in name else 0.5
        return jnp.full(
            leaf.shape, jnp.array([4, 5]) if name.endswith("[1]['kernel']") else value, "f4"
        )

    filled = layout.ravel(jax.tree_util.tree_map_with_path(expected, tree))
    assert contents(layout.full(values, default=0.5)) == contents(filled)
    traced = jax.jit(lambda rate: layout.full(values, default=rate))(0.5)
    assert contents(traced) == contents(filled)
    mask = layout.full({lambda node: node.is_leaf and node.value.ndim == 2: True}, False)
    assert contents(layout(mask)) == contents(jax.tree.map(lambda x: x == 1, tree))


def test_the_dtype_of_full():
    def dtype(leaf, value, **options):
        vector = tk.Layout([leaf]).full({}, value, **options)
        assert type(vector) is type(leaf)
        return vector.dtype

    assert dtype(jnp.ones(2, "bfloat16"), 1) == "bfloat16"
    assert dtype(jnp.arange(2), 0.5) == "float32"
    assert dtype(np.arange(2), 0.5) == "float64"
    assert dtype(jnp.ones(2, "float16"), 1e9, dtype="float32") == "float32"
    with pytest.raises(tk.TreeError, match=r"(?s)0: .*overflow.*dtype="):
        dtype(jnp.ones(2, "float16"), 1e9)


@pytest.mark.parametrize(
    ("values", "default", "message"),
    [
        ({"**.kernal": 0}, 1, "picks no leaf. Did you mean 'kernel'"),
        ({"**": 1, "scale": 0}, None, "earlier keys take every leaf that 'scale' picks"),
        ({"layers": 1}, None, "scale: no key picks it"),
        ({"scale": np.ones(2)}, 1, "scale: the value's shape"),
        ({"scale": "high"}, 1, "the value is a str"),
        ("scale", 1, "not a dict"),
    ],
)
def test_full_refuses(values, default, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.Layout(layers()).full(values, default)


def test_full_by_class_and_beside_leaves_left_out():
    state = real_trees()["nnx_state"]
    layout = tk.Layout(state)
    assert layout.full({nnx.BatchStat: 1.0}, 0.0).sum() == 6
    assert layout.full({"layers.0.kernel": 1.0}, 0.0).sum() == 6
    weights = tk.Layout(mlp(), where="**.weight")
    assert weights.full({"layers.0": 1.0}, 0.0).sum() == 8
    with pytest.raises(tk.TreeError, match="no place to fill"):
        weights.full({"**.bias": 1.0}, 0.0)


@pytest.mark.parametrize("pad_to", [1, 5])
def test_blocks_and_matrix_agree_with_jax_hessian(pad_to, strategy):
    tree = {"w": jnp.arange(6.0).reshape(2, 3), "b": [jnp.float32(2), jnp.zeros(0), jnp.ones(2)]}
    flat, layout = tk.ravel(tree, pad_to=pad_to)

    def loss(tree):
        return (tree["b"][2] @ tree["w"] ** 2).sum() * tree["b"][0] ** 2

    matrix = jax.jit(jax.hessian(lambda flat: loss(layout(flat))))(flat)
    trees = jax.jit(jax.hessian(loss))(tree)
    for blocks in (layout.blocks(matrix), jax.jit(layout.blocks)(matrix)):
        assert_same_leaves(blocks, trees)
    for back in (layout.matrix(trees), jax.jit(layout.matrix)(trees)):
        assert contents(back) == contents(matrix)
    batch = np.arange(2.0 * layout.size**2).reshape(2, layout.size, -1)
    batch[:, 9:] = batch[:, :, 9:] = 0
    blocks = layout.blocks(batch)
    assert contents(blocks["b"][0]["w"]) == contents(batch[:, 0, 3:9].reshape(2, 2, 3))
    assert contents(layout.matrix(blocks)) == contents(batch)
    on_device = jnp.asarray(batch, "float32")
    assert contents(layout.matrix(layout.blocks(on_device))) == contents(on_device)


@pytest.mark.standard_promotion
def test_the_hessian_of_an_equinox_model():
    model = mlp()
    layout = tk.Layout(model)
    params, static = eqx.partition(model, eqx.is_array)
    trees = jax.jit(jax.hessian(lambda p: eqx.combine(p, static)(jnp.ones(2))[0] ** 2))(params)
    assert_same_leaves(layout.blocks(layout.matrix(trees)), trees)


def test_bad_matrices_and_blocks():
    layout = tk.Layout({"a": np.ones(1), "b": np.ones(2)})
    blocks = layout.blocks(np.eye(3))
    for call, message in [
        (lambda: layout.blocks(np.ones((3, 2))), r"shape \(3, 2\)"),
        (lambda: layout.matrix({"a": blocks["a"]}), "b: missing"),
        (lambda: layout.matrix(blocks | {"b": {"a": blocks["b"]["a"]}}), r"b\.b: missing"),
        (lambda: layout.matrix(blocks | {"b": blocks["a"]}), r"b\.a: the shape is \(1, 1\)"),
        (lambda: layout.matrix({"a": np.ones(1), "b": np.ones(2)}), "a: .* not a tree"),
        (lambda: tk.ravel_bytes([np.ones(1)])[1].blocks(np.eye(8)), "bytes"),
    ]:
        with pytest.raises(tk.TreeError, match=message):
            call()


def test_a_real_vector_of_complex_leaves(strategy):
    tree = {"n": jnp.int32(3), "s": 2j, "z": jnp.array([[1 + 2j, 3 + 4j]])}
    flat, layout = tk.ravel(tree, real=True)
    assert contents(flat) == contents(np.array([3, 0, 2, 1, 2, 3, 4], np.float32))
    assert (layout.slices["z"], layout.locate(6)) == (slice(3, 7), (("z",), (0, 1)))
    for back in (layout(flat), layout(np.asarray(flat, float)), jax.jit(layout)(flat)):
        assert contents(back) == contents(tree | {"s": jnp.asarray(2j)})
        assert back["s"].weak_type
    assert layout(flat > 2)["z"].tolist() == [[[False, False], [True, True]]]
    assert contents(layout.ravel(layout(flat, cast=False))) == contents(flat)
    assert contents(layout.ravel(layout(jnp.stack([flat] * 2)))[1]) == contents(flat)
    assert layout.full({"z": 1.0}, 0.0).tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert layout == pickle.loads(pickle.dumps(layout)) != tk.Layout(tree)
    gradient = jax.grad(lambda flat: (abs(layout(flat)["z"]) ** 2).sum())(flat)
    np.testing.assert_allclose(gradient, [0, 0, 0, 2, 4, 6, 8], rtol=1e-6)


def test_a_complex_value_fills_a_real_vector_with_its_parts():
    tree = {"r": jnp.ones(1), "s": 2j, "z": jnp.zeros((2, 2), jnp.complex64)}
    layout = tk.ravel(tree, real=True, pad_to=4)[1]
    row = np.array([1 + 2j, 3 + 4j], np.complex64)

    def fill(row):
        return layout.full({"s": 5 - 6j, "z": row}, default=7.0)

    expected = np.array([7, 5, -6, 1, 2, 3, 4, 1, 2, 3, 4, 0], np.float32)
    assert contents(fill(row)) == contents(jax.jit(fill)(row)) == contents(expected)
    with pytest.raises(tk.TreeError, match=r"s: .*float16"):
        layout.full({"s": 1e6j}, default=0.0, dtype=jnp.float16)


@settings(max_examples=10)
@given(any_bits(["complex64"]), any_bits(["complex128"]))
def test_a_real_vector_keeps_every_bit(single, double):
    for leaf in (jax.device_put(single), double.T):
        flat, layout = tk.ravel([leaf], real=True)
        assert (flat.dtype.kind, bits(flat)) == ("f", bits(leaf))
        assert contents(layout(flat)) == contents([leaf])


def test_a_real_vector_checks_both_parts(strategy):
    assert tk.Layout([jnp.ones(2)], real=True) == tk.Layout([jnp.ones(2)])
    with pytest.raises(tk.TreeError, match=r"0: .* does not survive promotion"):
        tk.ravel([np.array([0.1j]), jnp.ones(1)], real=True)
    with pytest.raises(tk.TreeError, match=r"0: .*overflow"):
        tk.ravel([jnp.array([7e4j])], dtype="float16", real=True)
    with pytest.raises(tk.TreeError, match="real=True asks for a real vector"):
        tk.ravel([1j], dtype=complex, real=True)
