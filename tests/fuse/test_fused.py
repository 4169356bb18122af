"""To everyone but `tk.jit`, a `Fused` is its tree."""

import copy
import dataclasses
import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.fuse.support import assert_agree, layers, loss
from tests.support import require
from tests.trees import REAL, any_bits, assert_same_leaves, contents, mlp, real_trees, trees

LARGE = (2**14 + 1,)


@dataclasses.dataclass
class Unregistered:
    weight: object
    activation: object


def params():
    return {"layers": layers(5), "table": jax.device_put(np.full(LARGE, 0.5, np.float32))}


def mixed():
    keys = jax.random.split(jax.random.key(0), 3)
    return {
        "floats": [jnp.ones(2), jnp.zeros((0, 2)), jnp.float32(3)],
        "half": [jnp.ones(2, jnp.bfloat16), jnp.ones((), jnp.bfloat16)],
        "ints": [jnp.arange(3), jnp.int32(2**24 + 1)],
        "keys": [keys[0], keys[1:], jax.random.key(1, impl="rbg")],
        "weak": [jnp.asarray(0.5), jnp.full(2, 1.5)],
    }


@settings(max_examples=25)
@given(
    trees(any_bits(["float32", "bfloat16", "int4", "complex64", "bool", "int64"]) | st.floats(0, 1))
)
def test_numpy_trees_come_back_exactly(tree):
    assert contents(tk.fuse(tree).unfuse()) == contents(tree)


@settings(max_examples=12)
@given(st.data(), st.sampled_from(["bfloat16", "float8_e4m3fn", "uint4", "complex64", "bool"]))
def test_every_bit_comes_back_inside_and_outside_jit(data, dtype):
    tree = jax.device_put([data.draw(any_bits([dtype], [(3,), (), (0,)])) for _ in range(6)])
    for fused in (tk.fuse(tree), jax.jit(tk.fuse)(tree)):
        assert contents(fused.unfuse()) == contents(tree)
    assert contents(tk.jit(tk.Fused.unfuse)(fused)) == contents(tree)


@pytest.mark.parametrize(
    "odd", [np.ones(2, ">f4"), np.ma.array([1.0], dtype="f4"), np.ones((2, 3), "f4").T, 1.0, None]
)
def test_one_odd_leaf_in_a_tree_like_those_that_were_fused(odd):
    plain = [{"w": np.full(np.shape(odd), n, "f4")} for n in range(50)]
    tree = [*plain[:40], {"w": odd}, *plain[41:]]
    for _ in range(9):
        assert contents(tk.fuse(plain).unfuse()) == contents(plain)
    fused = tk.fuse(tree)
    tree[0]["added"] = tree[1].pop("w")
    back = fused.unfuse()
    assert (type(back[40]["w"]), list(back[0]), list(back[1])) == (type(odd), ["w"], ["w"])
    assert np.asarray(back[40]["w"]).dtype == np.asarray(odd).dtype
    assert jax.tree.structure(fused) == jax.tree.structure(copy.copy(fused))


def test_keys_and_weak_types_come_back():
    tree = mixed()
    fused = tk.fuse(tree)
    assert jax.tree.structure(jax.jit(tk.fuse)(tree)) == jax.tree.structure(fused)
    for back in (fused, tk.jit(lambda fused: fused)(fused), tk.jit(tk.fuse)(tree)):
        assert_agree(back.unfuse(), tree, rtol=0, atol=0)


@pytest.mark.parametrize("name", REAL)
def test_real_trees(name):
    tree = real_trees()[name]
    if isinstance(tree, nnx.Module):
        tree = nnx.state(tree)
    assert_same_leaves(tk.fuse(tree).unfuse(), tree)


def test_jax_sees_the_leaves_under_their_paths():
    for tree in (
        params(),
        optax.adam(1).init(layers()),
        nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
    ):
        assert_agree(tk.fuse(tree), tree, rtol=0, atol=0)
    assert_agree(tk.fuse(mlp()), eqx.filter(mlp(), eqx.is_array), rtol=0, atol=0)


def test_a_function_of_a_whole_leaf_gets_each_leaf():
    for function in (lambda x: x / jnp.linalg.norm(x), jnp.sum, lambda x: x.ndim > 1):
        assert_agree(jax.tree.map(function, tk.fuse(layers())), jax.tree.map(function, layers()))


def test_masks_and_labels_match_the_parameters():
    fused = tk.fuse(layers(2))
    mask, labels = tk.mask(fused, "**.kernel"), tk.label(fused, {"first": "0"}, default="rest")
    assert mask.unfuse() == [{"kernel": True, "bias": False}] * 2
    assert jax.tree.leaves(labels) == ["first", "first", "rest", "rest"]
    for marks in (mask, labels, tk.fuse(mask.unfuse()), tk.fuse(labels.unfuse())):
        assert jax.tree.structure(marks) == jax.tree.structure(fused)


def test_dicts_keep_their_order_and_unregistered_nodes_their_class():
    tree = {"z": Unregistered(jnp.ones(2), jnp.tanh), "a": jnp.ones(1), "name": "text"}
    back = jax.jit(lambda fused: jax.tree.map(jnp.negative, fused))(tk.fuse(tree)).unfuse()
    assert list(back) == ["z", "a", "name"]
    assert (back["z"].weight.tolist(), back["z"].activation) == ([-1, -1], jnp.tanh)
    pairs = jax.tree.map(lambda x: (x, None), tk.fuse(tree)).unfuse()
    assert (pairs["z"].weight[1], pairs["z"].activation, pairs["name"]) == (None, jnp.tanh, "text")


def test_what_stays_as_it_is():
    odd = [np.ones(2, ">f8"), np.ma.array([1.0]), np.array(["a"]), 0.1, 2**70, np.ones(LARGE)]
    tree = {"odd": odd, "plain": [np.ones(2), np.float64(3), np.ones((2, 3)).T], "f": abs}
    back = tk.fuse(tree).unfuse()
    assert all(a is b for a, b in zip(back["odd"], odd))
    assert contents(back["plain"]) == contents(tree["plain"])
    assert type(back["plain"][1]) is np.float64
    tree = layers(2)
    fused = tk.fuse(tree, where="**.bias")
    assert fused[0]["kernel"] is tree[0]["kernel"]
    for each in (fused, jax.tree.map(jnp.negative, fused), pickle.loads(pickle.dumps(fused))):
        assert repr(each) == "Fused(4 leaves as float32[4], float32[2,2], float32[2,2])"
    with pytest.raises(tk.TreeError, match="picks no leaf"):
        tk.fuse(tree, where="**.bais")


@pytest.mark.parametrize("jit", [jax.jit, tk.jit])
def test_like_trees_combine_and_do_not_retrace(jit):
    tree, traces = params(), []
    twins = [tk.fuse(params()), jax.device_put(tk.fuse(jax.device_get(tree)))]
    twins += [pickle.loads(pickle.dumps(twins[0])), copy.deepcopy(twins[0]), copy.copy(twins[0])]
    step = jit(lambda fused: traces.append(1) or fused)
    for twin in twins:
        total = jax.tree.map(jnp.add, tk.fuse(tree), step(step(twin)))
        assert contents(total.unfuse()) == contents(jax.tree.map(lambda x: 2 * x, tree))
    assert traces == [1]
    step(tk.fuse([tree]))  # an unlike one only compiles again
    assert traces == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"extra": np.ones(1)}, "extra"), ({"f": max}, "max"), ({"l": (np.ones(1),)}, "list")],
)
def test_unlike_trees_are_an_error_that_says_what_differs(change, message):
    tree = {"a": np.ones(2), "f": min, "l": [np.ones(1)]}
    with pytest.raises(ValueError, match=message):
        jax.tree.map(np.add, tk.fuse(tree), tk.fuse(tree | change))


def test_it_is_read_and_changed_as_its_tree_is():
    fused, total = (
        tk.fuse({"layers": layers(2)}),
        tk.jit(lambda p: sum(map(jnp.sum, jax.tree.leaves(p)))),
    )
    assert (list(fused), len(fused), "layers" in fused) == (["layers"], 1, True)
    assert loss(fused["layers"]) == loss(layers(2))
    fused["layers"][0]["bias"] = jnp.full(2, 100, jnp.float32)
    fused["layers"].pop()
    fused["extra"] = jnp.ones(3)
    assert list(tk.to_flat(fused)) == ["extra", "layers.0.bias", "layers.0.kernel"]
    assert total(fused) == pytest.approx(203 + layers(2)[0]["kernel"].sum())
    fused.pop("layers")
    assert total(fused) == 3
    assert not callable(fused)
    assert tk.fuse(mlp())(jnp.ones(2)) == pytest.approx(mlp()(jnp.ones(2)))


def test_a_numpy_leaf_that_is_written_to():
    total = tk.jit(lambda tree: tree[0].sum() + tree[1].sum())
    fused = tk.fuse([np.ones(2, np.float32), np.ones(1, np.float32)])
    for each in (fused, jax.tree.map(np.copy, fused)):
        before = total(each)
        each[0][0] += 10
        assert total(each) == before + 10


def test_vmap_and_scan_add_leading_axes():
    tree = mixed()
    batch = jax.jit(jax.vmap(lambda _: tree))(jnp.arange(2))
    fused = jax.jit(jax.vmap(tk.fuse))(batch)
    assert contents(fused.unfuse()) == contents(batch)
    assert contents(jax.jit(jax.vmap(tk.Fused.unfuse))(tk.fuse(batch))) == contents(batch)
    assert contents(tk.unstack(fused)[1].unfuse()) == contents(tree)


def test_integers_and_keys_do_not_hinder_a_gradient():
    def total(fused):
        tree = fused.unfuse()
        noise = jax.random.bernoulli(tree["keys"][0], 1.0).astype(float)
        return tree["floats"][0].sum() * tree["ints"][0][2].astype(float) * noise

    fused = tk.fuse(mixed())
    for jit in (jax.jit, tk.jit):
        gradient = jit(jax.grad(total, allow_int=True))(fused).unfuse()
        assert gradient["floats"][0].tolist() == [2, 2]
        assert (gradient["ints"][0].dtype, gradient["keys"][1].shape) == (jax.dtypes.float0, (2,))
    filtered = eqx.filter_jit(eqx.filter_grad(total))(fused).unfuse()
    assert (filtered["floats"][0].tolist(), filtered["ints"]) == ([2, 2], [None, None])


def test_fuse_is_differentiable():
    tree = [jnp.ones(2, jnp.bfloat16), jnp.full((), 3, jnp.bfloat16), jnp.ones(1), jnp.ones(2)]

    def squares(tree):
        return sum((x * x).sum().astype(float) for x in jax.tree.leaves(tk.fuse(tree))) / 2

    assert contents(jax.jit(jax.grad(squares))(tree)) == contents(tree)


def test_plain_jit_and_grad_take_a_fused_equinox_model():
    model, x = mlp(), jnp.ones(2)
    gradient = jax.jit(jax.grad(lambda fused: fused.unfuse()(x)[0]))(tk.fuse(model)).unfuse()
    assert_agree(gradient.layers, eqx.filter_grad(lambda model: model(x)[0])(model).layers)


def test_a_fused_model_pickles_under_its_public_name():
    model = eqx.nn.MLP(2, 1, 2, 1, final_activation=abs, key=jax.random.key(0))
    data, x = pickle.dumps(tk.fuse(model)), jnp.ones(2)
    assert b"treekit._" not in data
    assert pickle.loads(data)(x) == pytest.approx(model(x))
    assert jax.tree.structure(pickle.loads(data)) == jax.tree.structure(tk.fuse(model))


def test_a_tied_variable_comes_back_as_one_until_its_copies_differ():
    tied = nnx.Param(jnp.ones(2))
    fused = tk.fuse([tied, tied])
    first, second = fused.unfuse()
    assert first is second
    gradient = tk.jit(jax.grad(lambda p: (p[0][...] + 2 * p[1][...]).sum()))(fused).unfuse()
    assert [leaf.tolist() for leaf in jax.tree.leaves(gradient)] == [[1, 1], [2, 2]]


def test_inference_mode_turns_dropout_off():
    x, dropout = jnp.ones(8), eqx.nn.Dropout(0.5)
    for model in (dropout, eqx.nn.Sequential([eqx.nn.Lambda(jnp.abs), dropout])):
        assert eqx.nn.inference_mode(tk.fuse(model)).unfuse()(x).tolist() == [1] * 8


def test_an_nnx_module_is_refused():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for tree in (model, {"model": model}, {"model": nnx.Rngs(0)}):
        with pytest.raises(tk.TreeError, match=r"(?s)changes itself in place.*nnx\.split"):
            tk.fuse(tree)


def test_the_converters_see_the_leaves():
    tree = {"layers": layers(2), "activation": abs, "record": Unregistered(jnp.ones(1), max)}
    fused = tk.fuse(tree)
    (flat, layout), codec = tk.ravel([fused, fused]), tk.Codec(fused)
    assert contents(flat) == contents(np.tile(tk.ravel(tree)[0], 2))
    assert contents(codec.encode(fused)["layers"]) == contents(
        tk.Codec(tree).encode(tree)["layers"]
    )
    assert b"treekit._" not in pickle.dumps(tk.Layout(tk.fuse(layers())))
    layout, codec = pickle.loads(pickle.dumps((layout, codec)))
    for back in (layout(flat)[1], codec.decode(codec.encode(fused))):
        assert jax.tree.structure(back) == jax.tree.structure(fused)
        assert back["record"].activation is max
        assert_same_leaves(back["layers"], tree["layers"])


def test_full():
    tree = params() | {"steps": [jnp.int32(1), jnp.int32(2)], "name": "text"}
    fused = tk.fuse(tree)
    values = {"**.bias": 0.0, "layers.1": np.array([2.0, 3.0])}
    for rates in (fused.full(values, 0.5), jax.jit(lambda f, x: f.full(values, x))(fused, 0.5)):
        assert jax.tree.structure(rates) == jax.tree.structure(fused)
        rates = rates.unfuse()
        assert rates["layers"][1]["bias"].tolist() == [0, 0]
        assert rates["layers"][1]["kernel"].tolist() == [[2, 3], [2, 3]]
        assert contents(rates["table"]) == contents(tree["table"])
        assert rates["steps"][0] == 0.5
    mask = jax.jit(lambda fused: fused.full({"table": True}, False))(fused).unfuse()
    assert contents(mask["table"]) == contents(np.ones(LARGE, bool))
    with pytest.raises(tk.TreeError, match="picks no leaf"):
        fused.full({"**.bais": 0}, 1)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".msgpack", ".eqx"])
def test_a_fused_saves_and_loads_under_its_leaves_names(suffix, tmp_path):
    tree = params() | {"model": mlp()} | (mixed() if suffix in (".safetensors", ".npz") else {})
    state = {"params": tk.fuse(tree), "adam": optax.adam(1).init(tk.fuse(params()))}
    plain = {"params": tree, "adam": optax.adam(1).init(params())}
    for number, (saved, other) in enumerate([(state, plain), (plain, state)]):
        tk.checkpoint.save(path := tmp_path / f"{number}{suffix}", saved)
        assert_same_leaves(tk.checkpoint.load(path, other), other)
    for like in (state, jax.eval_shape(lambda: state)):
        assert_same_leaves(tk.checkpoint.load(path, like), state)


def test_strings_are_saved_and_loaded_as_the_tree_s_are(tmp_path):
    tree = {"layers": layers(2), "name": "small"}
    tk.checkpoint.save(tmp_path / "plain.npz", tree)
    tk.checkpoint.save(tmp_path / "fused.npz", tk.fuse(tree))
    assert tk.checkpoint.load(tmp_path / "plain.npz", tk.fuse(tree))["name"] == "small"
    assert tk.checkpoint.load(tmp_path / "fused.npz", tree)["name"] == "small"


@pytest.mark.slow
def test_orbax_stores_the_leaves(tmp_path):
    tree = params()
    with require("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", tk.fuse(tree))
        checkpointer.wait_until_finished()
        assert_same_leaves(checkpointer.restore(tmp_path / "state", tree), tree)
        restored = checkpointer.restore(tmp_path / "state", tk.fuse(tree))
        assert_same_leaves(restored.unfuse(), tree)


def test_the_other_tools_see_the_leaves():
    fused = tk.fuse(params() | {"f": min})
    other = tk.update(fused, "layers.3.bias", lambda x: (x + 1).astype(jnp.float16))
    assert jax.tree.structure(other) == jax.tree.structure(fused)
    assert {str(item.path) for item in tk.diff(fused, other)} == {"layers.3.bias"}
    assert "kernel" in str(tk.describe(fused))
    assert tk.replace(fused, {"f": max}).unfuse()["f"] is max


@pytest.mark.standard_promotion
def test_a_flax_train_state():
    model = linen.Dense(2)
    variables = model.init(jax.random.key(0), jnp.ones(3))
    state = TrainState.create(apply_fn=model.apply, params=tk.fuse(variables), tx=optax.sgd(1.0))
    stepped = state.apply_gradients(grads=state.params)
    assert not stepped.params.unfuse()["params"]["kernel"].any()
    data = flax.serialization.to_bytes(state)
    assert "kernel" in flax.serialization.msgpack_restore(data)["params"]["params"]
    assert_same_leaves(flax.serialization.from_bytes(stepped, data).params, state.params)


def test_a_fused_dict_merges_and_deletes_as_a_dict():
    fused = tk.fuse({"a": jnp.zeros(2), "b": jnp.ones(2)})
    assert list(fused | {"c": 1}) == ["a", "b", "c"]
    assert list({"c": 1} | fused) == ["c", "a", "b"]
    del fused["a"]
    assert list(tk.jit(lambda x: x)(fused)) == ["b"]
    assert repr(tk.fuse({})) == "Fused(0 leaves)"


def test_get_and_diff_give_the_functions_and_classes_of_the_tree_itself():
    def tree(f):
        return {"f": f, "pair": [jnp.ones(1), f], "record": Unregistered(jnp.ones(1), f)}

    fused = tk.fuse(tree(abs))
    assert tk.get([fused], "0.f") is tk.get(fused, "pair")[1] is abs
    assert type(tk.get(fused, "record")) is Unregistered
    assert str(tk.diff(fused, tk.fuse(tree(max)))) == str(tk.diff(tree(abs), tree(max)))
    assert [each.kind for each in tk.diff(fused, tree(abs))] == ["type"]
    assert "Part" not in str(tk.describe(fused))
