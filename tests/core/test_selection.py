"""One meaning for a name or a `where`, and `mask`, `label` and `update` with real optax."""

import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import treekit as tk
from tests.support import require
from tests.trees import mlp, nnx_model, nnx_variable

PARAMS = {"dense": {"kernel": np.ones(2), "bias": np.ones(1)}, "step": 3}


def last_keys(selected):
    return sorted([key for key in path if key != "value"][-1] for path in selected)


@pytest.mark.standard_promotion
def test_a_class_picks_its_instances():
    state = nnx.state(nnx_model())
    assert last_keys(tk.select(state, nnx.Param)) == ["bias", "bias", "kernel", "scale"]
    assert last_keys(tk.select(state, nnx.BatchStat)) == ["mean", "var"]
    assert len(tk.select(mlp(), eqx.nn.Linear)) == 4
    assert list(tk.select(PARAMS, [int, "**.bias"])) == [("dense", "bias"), ("step",)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("**.kernal", "picks no leaf. Did you mean 'kernel'"),
        (["step", "dense.bais"], "'dense.bais' picks no leaf. Did you mean 'dense.bias'"),
        (eqx.is_inexact_array, "A predicate gets a Node"),
        (nnx.Param, "picks no leaf"),
    ],
)
def test_picking_nothing_is_an_error(where, message):
    for call in (
        tk.select,
        tk.mask,
        lambda t, w: tk.label(t, {"a": w}, "b"),
        lambda t, w: tk.update(t, w, id),
    ):
        with pytest.raises(tk.TreeError, match=message):
            call(PARAMS, where)


def test_a_predicate_on_nodes_may_pick_nothing_and_one_on_leaves_gets_a_hint():
    assert tk.select(PARAMS, lambda node: node.path[-1:] == ("scale",)) == {}
    with pytest.raises(AttributeError, match="A predicate gets a Node"):
        tk.select(PARAMS, lambda leaf: leaf.ndim == 2)


def test_choices_that_overlap_are_not_idle():
    where = ["dense", "dense.kernel", tk.Path(("dense", "bias")), tk.is_inexact_array]
    assert tk.mask(PARAMS, where) == {"dense": {"kernel": True, "bias": True}, "step": False}


def test_a_variables_value_is_optional_on_both_sides():
    bare, wrapped = {"a": jnp.zeros(1)}, {"a": nnx_variable()}
    for like in (bare, wrapped):
        for name in ("a", "a.value"):
            assert tk.get(like, name).shape == (1,)
            assert len(tk.select(like, name)) == 1
            assert jax.tree.leaves(tk.replace(like, {name: 5})) == [5]
            assert jax.tree.leaves(tk.from_flat({name: 5}, like)) == [5]
        for data in ({"a": 5}, {"a": {"value": 5}}):
            assert jax.tree.leaves(tk.from_builtins(data, like)) == [5]
    with pytest.raises(tk.TreeError, match="a: missing"):
        tk.from_flat({"a.value": 1, "a.other": 2}, bare)
    assert list(tk.select({"a": 1, "b": {"value": 2}}, "**.value")) == [("b", "value")]


def count_of_refused(tree, names):
    with pytest.raises(tk.TreeError) as caught:
        tk.replace(tree, {f"x{name}": 0 for name in names})
    return str(caught.value).count("has no child")


@pytest.mark.parametrize(
    "use",
    [
        lambda tree, names: len(tk.select(tree, names)),
        lambda tree, names: len(tk.select(tree, [tuple(name.split(".")) for name in names])),
        lambda tree, names: len(tree) - len(tk.diff(tree, {}, skip=[(n, "w") for n in tree])),
        count_of_refused,
    ],
    ids=["names", "tuples", "skipped tuples", "wrong names"],
)
def test_literal_names_take_work_in_proportion_to_their_number(use):
    def calls(count):
        tree = {f"layer{i}": {"w": i} for i in range(count)}
        names, events = [f"layer{i}.w" for i in range(count)], []
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert use(tree, names) == count
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 11 * calls(100)


def test_the_first_label_wins_and_none_goes_unused():
    labels = tk.label(PARAMS, {"decay": "**.kernel", "train": "dense"}, default="rest")
    assert labels == {"dense": {"kernel": "decay", "bias": "train"}, "step": "rest"}
    with pytest.raises(tk.TreeError, match="earlier labels take every leaf that 'decay' picks"):
        tk.label(PARAMS, {"train": "dense", "decay": "**.kernel"}, default="rest")
    with pytest.raises(tk.TreeError, match="step: no label picks it"):
        tk.label(PARAMS, {"train": "dense"})


def linen_params():
    return linen.Sequential([linen.Dense(3), linen.Dense(1)]).init(jax.random.key(0), jnp.ones(2))


MODELS = {
    "linen": (linen_params, "**.kernel"),
    "nnx": (lambda: nnx.state(nnx_model(), nnx.Param), "**.kernel"),
    # optax calls a mask that can be called, as a module can, so the module goes in a list.
    "equinox": (lambda: [eqx.filter(mlp(), eqx.is_array)], "**.weight"),
}


@pytest.mark.standard_promotion
@pytest.mark.parametrize("name", MODELS)
def test_optax_takes_masks_and_labels(name):
    make, matrices = MODELS[name]
    params = make()
    ones = jax.tree.map(jnp.ones_like, params)
    labels = tk.label(params, {"matrix": matrices}, default="rest")
    expected = jax.tree.map(lambda x: x * (7 if x.ndim == 2 else 1), ones)
    for optimiser in (
        optax.masked(optax.scale(7), tk.mask(params, matrices)),
        optax.masked(optax.scale(7), lambda tree: tk.mask(tree, matrices)),
        optax.multi_transform({"matrix": optax.scale(7), "rest": optax.identity()}, labels),
    ):
        updates, _ = jax.jit(optimiser.update)(ones, optimiser.init(params))
        assert jax.tree.all(jax.tree.map(np.array_equal, updates, expected))
    updated = jax.jit(lambda tree: tk.update(tree, matrices, lambda x: x * 7))(ones)
    assert jax.tree.all(jax.tree.map(np.array_equal, updated, expected))


@pytest.mark.parametrize("where", [lambda path, leaf: True, nnx.Not(nnx.Param)])
def test_a_predicate_of_two_arguments_is_refused(where):
    with pytest.raises(tk.TreeError, match="can't be called with one argument"):
        tk.mask(PARAMS, where)


def test_a_predicate_that_fails_on_a_container_gets_a_hint():
    with pytest.raises(AttributeError, match=r"Test node\.is_leaf first"):
        tk.select(PARAMS, lambda node: node.value.ndim == 2)


@pytest.mark.parametrize("where", ["**.kernel", nnx.Param, tk.is_inexact_array])
def test_picking_nothing_blames_an_object_that_hides_arrays(where):
    tree = {"model": types.SimpleNamespace(kernel=np.ones(2))}
    with pytest.raises(tk.TreeError, match="No registry opens model, a SimpleNamespace"):
        tk.mask(tree, where)


@pytest.mark.standard_promotion
def test_a_function_makes_the_mask_for_an_nnx_optimizer():
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel = np.array(model.kernel[...])
    decay = optax.add_decayed_weights(1.0, mask=lambda params: tk.mask(params, "**.kernel"))
    optimizer = nnx.Optimizer(model, decay, wrt=nnx.Param)
    zeros = jax.tree.map(jnp.zeros_like, nnx.state(model))
    optimizer.update(*([zeros] if hasattr(optimizer, "model") else [model, zeros]))
    np.testing.assert_array_equal(model.kernel[...], 2 * kernel)
    np.testing.assert_array_equal(model.bias[...], [1, 1])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("kernel", "**.kernel"),
        ("*.kernel", "**.kernel"),
        (".*kernel", "**.kernel"),
        ("layers/0/kernel", "layers.0.kernel"),
        ("['layers'][0].kernel", "layers.0.kernel"),
    ],
)
def test_another_tool_s_way_to_write_a_name_gets_a_hint(typed, meant):
    tree = {"layers": [{"kernel": 1, "bias": 2}]}
    with pytest.raises(tk.TreeError) as caught:
        tk.mask(tree, typed)
    assert f"Did you mean {meant!r}?" in str(caught.value)
    assert list(tk.select(tree, meant).values()) == [1]


def test_tensors_of_floats_are_inexact_arrays():
    torch = require("torch")
    tensors = torch.nn.BatchNorm1d(2, affine=False).bfloat16().state_dict()
    assert last_keys(tk.select(tensors, tk.is_inexact_array)) == ["running_mean", "running_var"]
    with pytest.raises(tk.TreeError, match="this is a Tensor"):
        tk.stack([np.ones(2, np.float32), torch.ones(2)])


def test_stack_says_how_to_reach_arrays_in_an_object():
    with pytest.raises(tk.TreeError, match=r"(?s)^m: in tree 1, .*Make it a dataclass"):
        tk.stack([{"m": types.SimpleNamespace(w=np.full(2, n))} for n in (1, 2)])


def test_none_is_a_label_like_any_other():
    labels = tk.label(PARAMS, {"decay": "**.kernel"}, default=None)
    assert labels == {"dense": {"kernel": "decay", "bias": None}, "step": None}
