import copy
import pickle
import re

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.support import require
from tests.trees import REAL, any_bits, assert_same_leaves, contents, mlp, real_trees, trees

LARGE = (2**14 + 1,)


def params():
    values = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
    layers = [{"bias": value[0], "kernel": value[1:]} for value in values]
    return jax.device_put({"layers": layers, "table": np.full(LARGE, 0.5, np.float32)})


def loss(tree):
    x = tree["table"][:2]
    for layer in tree["layers"]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x.sum()


def fused_loss(fused):
    return loss(fused.unfuse())


def assert_close(left, right):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), left, right)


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
        assert len(jax.tree.leaves(fused)) == 1
        assert contents(fused.unfuse()) == contents(tree)
    assert contents(jax.jit(tk.Fused.unfuse)(fused)) == contents(tree)


def test_keys_and_weak_types_come_back(strategy):
    tree = mixed()
    fused = tk.fuse(tree)
    assert len(jax.tree.leaves(fused)) == 6
    assert jax.tree.structure(jax.jit(tk.fuse)(tree)) == jax.tree.structure(fused)
    for back in (fused.unfuse(), jax.jit(lambda tree: tk.fuse(tree).unfuse())(tree)):
        assert contents(back) == contents(tree)
        assert [leaf.weak_type for leaf in back["weak"] + back["floats"]] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("name", REAL)
def test_real_trees(name):
    tree = real_trees()[name]
    assert_same_leaves(tk.fuse(tree).unfuse(), tree)


def test_what_stays_as_it_is():
    odd = [np.ones(2, ">f8"), np.ma.array([1.0]), np.array(["a"]), 0.1, 2**70, np.ones(LARGE)]
    tree = {"odd": odd, "plain": [np.ones(2), np.float64(3), np.ones((2, 3)).T], "f": abs}
    fused = tk.fuse(tree)
    assert len(jax.tree.leaves(fused)) == len(odd) + 1
    back = fused.unfuse()
    assert all(a is b for a, b in zip(back["odd"], odd))
    assert contents(back["plain"]) == contents(tree["plain"])
    assert type(back["plain"][1]) is np.float64
    tree = params()
    kept = jax.tree.leaves(tk.fuse(tree, where="**.bias"))
    assert len(kept) == 7
    assert kept[1] is tree["layers"][0]["kernel"]
    with pytest.raises(tk.TreeError, match="picks no leaf"):
        tk.fuse(tree, where="**.bais")


def test_like_trees_combine_and_do_not_retrace():
    tree, traces = params(), []
    twins = [tk.fuse(params()), jax.device_put(tk.fuse(jax.device_get(tree)))]
    twins.append(pickle.loads(pickle.dumps(twins[0])))
    twins.append(copy.deepcopy(twins[0]))
    step = jax.jit(lambda fused: traces.append(1) or fused)
    for twin in twins:
        total = jax.tree.map(jnp.add, tk.fuse(tree), step(twin))
        assert contents(total.unfuse()) == contents(jax.tree.map(lambda x: 2 * x, tree))
    assert traces == [1]
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)
    assert jax.tree.structure(tk.fuse(half)) == jax.tree.structure(twins[0])
    step(tk.fuse([tree]))  # an unlike one only compiles again
    assert traces == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c": np.ones((3, 2))}, "c has the shape (3, 2)"),
        ({"z": np.ones(1)}, "z is missing"),
        ({"a": np.ones(2, np.float32)}, "a is not fused"),
        ({"c": np.ones(LARGE)}, "c is not fused"),
        ({"f": max}, "f is <built-in function max>"),
        ({"l": (np.ones(1),)}, "l differs"),
    ],
)
def test_unlike_trees_are_an_error_that_names_the_leaf(change, message):
    tree = {"a": np.ones(2), "b": np.ones(2), "c": np.ones((2, 3)), "f": min, "l": [np.ones(1)]}
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.tree.map(np.add, tk.fuse(tree), tk.fuse(tree | change))


@pytest.mark.standard_promotion
def test_training_agrees_with_the_tree():
    optimiser = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))

    def train(loss, start):
        def step(carry, _):
            updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        def run(start):
            return jax.lax.scan(step, (start, optimiser.init(start)), length=3)[0][0]

        return jax.jit(run, donate_argnums=0)(start)

    assert_close(train(fused_loss, tk.fuse(params())).unfuse(), train(loss, params()))


def test_vmap_and_scan_add_leading_axes():
    tree = mixed()
    batch = jax.jit(jax.vmap(lambda _: tree))(jnp.arange(2))
    fused = jax.jit(jax.vmap(tk.fuse))(batch)
    assert contents(fused.unfuse()) == contents(batch)
    assert contents(jax.jit(jax.vmap(tk.Fused.unfuse))(fused)) == contents(batch)
    assert contents(tk.unstack(fused)[1].unfuse()) == contents(tree)


def test_integers_and_keys_do_not_hinder_a_gradient():
    def total(fused):
        tree = fused.unfuse()
        noise = jax.random.bernoulli(tree["keys"][0], 1.0).astype(float)
        return tree["floats"][0].sum() * tree["ints"][0][2].astype(float) * noise

    fused = tk.fuse(mixed())
    gradient = jax.jit(jax.grad(total, allow_int=True))(fused).unfuse()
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
    assert_close(gradient.layers, eqx.filter_grad(lambda model: model(x)[0])(model).layers)


def test_a_buffer_that_was_not_mapped_element_by_element():
    sums = jax.tree.map(jnp.sum, tk.fuse(params()))
    with pytest.raises(tk.TreeError, match=r"(?s)layers\.0\.bias: .*element by element"):
        sums.unfuse()
    assert list(tk.to_flat(sums)) == ["arrays.buffer_0", "arrays.table"]


def test_a_layout_of_a_fused_pickles():
    fused = tk.fuse(params())
    flat, layout = tk.ravel([fused, fused])
    data = pickle.dumps(layout)
    assert b"treekit._" not in data
    assert_same_leaves(pickle.loads(data)(flat), [fused, fused])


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


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_fused_saves_and_loads_under_its_leaves_names(suffix, tmp_path):
    tree = params() | mixed()
    state = {"params": tk.fuse(tree), "adam": optax.adam(1).init(tk.fuse(params()))}
    plain = {"params": tree, "adam": optax.adam(1).init(params())}
    path = tmp_path / f"state{suffix}"
    tk.checkpoint.save(path, state)
    assert_same_leaves(tk.checkpoint.load(path, plain), plain)
    for like in (state, jax.eval_shape(lambda: state)):
        assert_same_leaves(tk.checkpoint.load(path, like), state)


@pytest.mark.slow
def test_orbax_takes_a_fused_as_it_is(tmp_path):
    fused = tk.fuse(params())
    with require("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", fused)
        checkpointer.wait_until_finished()
        assert_same_leaves(checkpointer.restore(tmp_path / "state", fused), fused)


def test_the_other_tools_see_the_leaves():
    tree = params() | {"f": min}
    fused = tk.fuse(tree)
    other = tk.update(fused, "layers.3.bias", lambda x: x + 1)
    assert jax.tree.structure(other) == jax.tree.structure(fused)
    assert [str(item.path) for item in tk.diff(fused, other)] == ["layers.3.bias"]
    assert "kernel" in str(tk.describe(fused))
    assert tk.replace(fused, {"f": max}).unfuse()["f"] is max
    with pytest.raises(tk.TreeError, match="shares a buffer"):
        tk.update(fused, "layers.3.bias", lambda x: x.astype(jnp.float16))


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
