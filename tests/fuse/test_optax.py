"""Every optimiser and transformation of optax gives the plain tree's numbers."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import treekit as tk
from tests.fuse.support import assert_agree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("_unoptimised"),
    pytest.mark.standard_promotion,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
ADAM, SGD = optax.adam(0.1), optax.sgd(0.1, momentum=0.5)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def by_layer(params):
    return jax.tree_util.tree_map_with_path(lambda path, _: path[0].key, params)


@functools.cache
def makers():
    """Whatever optax has that gives a transformation, so that a new one is tested too."""
    found = {name: getattr(m, name) for m in (optax, optax.contrib) for name in dir(m)}
    return {
        name: maker
        for name, maker in found.items()
        if name in ("dog", "dowg", "scale_by_factored_rms")
        or (
            (inspect.isfunction(maker) or name.startswith("nadam"))
            and str(inspect.signature(maker).return_annotation).count("GradientTransformation") == 1
            and "Callable" not in str(inspect.signature(maker).return_annotation)
        )
    }


# By the name of the parameter. Any other that has no default gets 0.1.
ARGUMENTS = {
    **dict.fromkeys(["inner", "tx", "optimizer", "base_optimizer", "fast_optimizer"], ADAM),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps", "sync_period"], 2),
    **dict.fromkeys(["max_consecutive_errors", "min_dim_size_to_factor", "k"], 2),
    "rank": 1,  # As the gradients have. GaLore would scale a second direction's rounding up to 1.
    **dict.fromkeys(["mask", "freeze_mask"], matrices),
    **dict.fromkeys(["key", "seed"], 0),
    "adv_optimizer": SGD,
    "transforms": {"a": optax.set_to_zero(), "b": optax.lamb(0.1)},
    "param_labels": by_layer,
    "step_size_fn": optax.linear_schedule(0.1, 0.2, 3),
    "should_transform_fn": lambda step, **_: step % 2 == 0,
    "measure_name": "norm",
    "measure": lambda updates: jax.tree.map(jnp.abs, updates),
}
BY_HAND = {
    "chain": lambda _: optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, mask=matrices)),
    "named_chain": lambda _: optax.named_chain(("a", optax.centralize()), ("b", ADAM)),
    "stateless": lambda _: optax.stateless(lambda u, p: jax.tree.map(jnp.multiply, u, p)),
    "stateless_with_tree_map": lambda _: optax.stateless_with_tree_map(lambda u, p: u * p.sum()),
    "inject_hyperparams": lambda _: optax.inject_hyperparams(optax.lars)(0.1),
    "scale_by_muon": lambda _: optax.contrib.muon(0.1, adaptive=True),
    "MultiSteps": lambda _: optax.MultiSteps(ADAM, 2),
    "bfloat16 moments": lambda _: optax.adam(0.1, mu_dtype=jnp.bfloat16),
    "a tree as the mask": lambda params: optax.adamw(0.1, weight_decay=0.5, mask=matrices(params)),
}
if hasattr(optax, "freeze"):
    BY_HAND |= {
        "freeze": lambda params: optax.freeze(matrices(params)),
        "selective_transform": lambda p: optax.selective_transform(ADAM, freeze_mask=matrices(p)),
    }
NAMES = sorted({*makers(), *BY_HAND})


def make(name, params):
    if name in BY_HAND:
        return BY_HAND[name](params)
    maker, options = makers()[name], {}
    for parameter in inspect.signature(maker).parameters.values():
        if parameter.name in ARGUMENTS and not {"key", "seed"} <= {*options, parameter.name}:
            options[parameter.name] = ARGUMENTS[parameter.name]
        elif parameter.default is parameter.empty or parameter.name == "learning_rate":
            options[parameter.name] = 0.1
    return maker(**options)


def loss(params):
    x = np.array([0.5, -1], np.float32)
    for layer in (params["a"], params["b"]):
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.sum((x - 2) ** 2)


value_and_gradient = jax.value_and_grad(loss)  # It is compiled once, for all the optimisers.


def train(name, params, jit):
    optimiser = make(name, params)

    def step(params, state, value, gradient):
        extra = {}
        if name == "lbfgs" or "linesearch" in name:
            extra = {"value": value, "grad": gradient, "value_fn": loss}
        elif any(word in name for word in ("polyak", "momo", "plateau")):
            extra = {"value": value}
        elif name == "sophia":
            extra = {"obj_fn": loss}
        elif name in ("dpsgd", "differentially_private_aggregate"):  # a gradient for each example
            gradient = jax.tree.map(lambda x: jnp.stack([x, x * x]), gradient)
        updates, state = optimiser.update(gradient, state, params, **extra)
        return optax.apply_updates(params, updates), state

    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    carry, step = (params, optimiser.init(params)), jit(step)
    for _ in range(3):
        point = carry[0].fast if name == "lookahead" else carry[0]
        carry = step(*carry, *jit(value_and_gradient)(point))
    return carry


@pytest.mark.parametrize("name", NAMES)
def test_three_steps(name):
    values = np.random.default_rng(0).normal(0, 0.5, (2, 3, 2)).astype(np.float32)
    tree = jax.device_put({n: {"bias": x[0], "kernel": x[1:]} for n, x in zip("ab", values)})
    assert_agree(train(name, tk.fuse(tree), tk.jit), train(name, tree, jax.jit), 2e-4, 1e-5)


def test_the_list_has_the_optimisers_that_work_leaf_by_leaf():
    assert {"lamb", "lars", "adafactor", "muon", "novograd", "sm3", "fromage"} < set(NAMES)
    assert len(NAMES) > 100
