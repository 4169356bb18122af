"""Noise and stock layers through `map` and `apply`, against the same on the real elements alone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import WIDTH, assert_close, nested, normal, ragged
from tests.support import require
from treekit.ragged import Ragged

pytestmark = pytest.mark.standard_promotion
SQUARE, OTHER_SQUARE = jnp.eye(3), jnp.ones((3, 3))
KEY = jax.random.key(0)
X, Y = ragged([3, 0, 9, 5]), ragged([0, 20, 1, 2], 1)
REAL = X.values[:17]
MIXES = "mixes elements"


def drop(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)


def in_rows(values, like):
    return np.split(values, np.cumsum([len(row) for row in like])[:-1])


def test_each_element_gets_its_own_key():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(cases.CAPACITY))
    factors = np.asarray(jax.vmap(drop)(np.ones((cases.CAPACITY, WIDTH)), keys))
    assert len(np.unique(factors, axis=0)) > 4

    def loop(rows, w):
        return in_rows((flat := np.concatenate(rows)) * w * factors[: len(flat)], rows)

    def operation(x, w):
        return x.map(lambda element, key: drop(element * w, key), key=KEY)

    cases.check_every_transformation(operation, loop, (X, normal(0, 3)), (Y, normal(1, 3)))
    assert_close(X.with_capacity(40).map(drop, key=jax.random.PRNGKey(0)), loop(nested(X), 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, key: x.map(lambda a: drop(a, key)),
        lambda x, key: x.map(lambda a, own: drop(a, key), key=key),
        lambda x, key: x.map(lambda a: jax.random.categorical(key, a)),
        lambda x, key: x.map(lambda a: jax.checkpoint(drop)(a, jax.random.split(key)[0])),
        lambda x, key: x.map(lambda a: jax.lax.cond(a[0] > 0, drop, lambda a, _: a, a, key)),
        lambda x, key: x.scan(lambda c, a: (c, drop(a, key)), None),
    ],
)
def test_one_key_for_all_elements_is_refused(function):
    for run in function, jax.jit(function):
        with pytest.raises(tk.TreeError, match=r"same noise.*\n.*key=key\), key=key"):
            run(X, KEY)


def test_keys_that_differ_by_element_are_not_refused():
    keys = X.with_values(jax.random.split(KEY, cases.CAPACITY))
    by_position = X.map(lambda a, at: drop(a, jax.random.fold_in(KEY, at)), X.positions)
    assert_close(by_position[2][1], drop(X[2][1], jax.random.fold_in(KEY, 1)))
    assert_close(X.map(drop, keys)[0][1], drop(X[0][1], keys[0][1]))
    assert_close(X.scan(lambda c, *a: (c, drop(*a)), None, keys)[1], nested(X.map(drop, keys)))
    with pytest.raises(tk.TreeError, match="Pass one key"):
        X.map(drop, key=keys.values)


def test_outside_jit_a_function_may_branch_on_what_it_closes_over():
    w = jnp.ones(3)
    assert_close(X.map(lambda a: a if w.sum() > 0 else -a), nested(X))


def test_equinox_layers():
    eqx = require("equinox")
    linear, dropout = eqx.nn.Linear(WIDTH, 2, key=KEY), eqx.nn.Dropout(0.5)
    assert_close(X.map(linear), in_rows(jax.vmap(linear)(REAL), nested(X)))
    dropped = X.map(lambda a, key: dropout(a, key=key), key=KEY)
    assert_close(dropped, nested(X.map(drop, key=KEY)))
    assert_close(X.map(dropout, key=KEY), nested(dropped))
    with pytest.raises(tk.TreeError, match="use map"):
        X.apply(linear)
    with pytest.raises(tk.TreeError, match="same noise"):
        X.map(lambda a: dropout(a, key=KEY))
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(WIDTH, "batch", **_batch_mode(eqx))
    with pytest.raises(tk.TreeError, match=MIXES):
        X.apply(lambda x: jax.vmap(norm, (0, None), (0, None), axis_name="batch")(x, state))


def _batch_mode(eqx):
    return {"mode": "batch"} if "mode" in eqx.nn.BatchNorm.__annotations__ else {}


def test_a_masked_layer_matches_a_loop():
    def operation(x, w):
        return x.apply(lambda a, b, mask: (a - a.mean(0, where=mask)) @ w * b, x[..., :1])

    def loop(rows, w):
        flat = np.concatenate(rows)
        return in_rows((flat - flat.mean(0)) @ w * flat[:, :1], rows)

    cases.check_every_transformation(operation, loop, (X, normal(0, 3, 2)), (Y, normal(1, 3, 2)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x - x.mean(0),
        lambda x: jax.nn.softmax(x, axis=0),
        lambda x: x.cumsum(0),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: x @ x.T @ x,
        lambda x: x @ (x.T @ x),
        lambda x: x - x[-1],
        lambda x: x[jnp.argmax(x, 1)],
        lambda x: x + jnp.zeros_like(x).at[jnp.argmax(x, 1)].add(x),
        lambda x: jnp.fft.fft(x, axis=0).real,
        lambda x: jnp.convolve(x[:, 0], jnp.ones(3), "same"),
        lambda x: jax.lax.scan(lambda c, a: (c + a,) * 2, jnp.zeros(3), x)[1],
        lambda x, mask: x - x.mean(0),
        lambda x, mask: (y := x - x.mean(0, where=mask)) / y.std(0),
    ],
)
def test_a_layer_that_mixes_elements_is_refused(layer):
    with pytest.raises(tk.TreeError, match=MIXES):
        X.apply(layer)


@pytest.mark.parametrize(
    "layer",
    [
        jax.nn.gelu,
        lambda x: x * x.argsort(1),
        lambda x: jax.nn.one_hot(x.argmax(1), 3),
        jax.nn.softmax,
        lambda x: jnp.sort(x.cumsum(1)[:, ::-1], 1),
        lambda x: (x.T * 2).reshape(3, -1).T,
        lambda x: jnp.eye(3)[x.argmax(1)],
        lambda x: x.at[:, 1].set(0)[:, np.array([2, 1])],
        functools.partial(jnp.linalg.norm, axis=1),
        lambda x: jnp.einsum("ni,ij,jk->nk", x, np.ones((3, 40), "f"), np.ones((40, 30), "f") / 40),
    ],
)
def test_a_layer_that_keeps_elements_apart_is_not_refused(layer):
    result, expected = jax.jit(lambda x: (x.apply(layer), layer(REAL)))(X)
    assert_close(result, in_rows(expected, nested(X)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x / len(x),
        lambda x: x * len(x) ** -0.5,
        lambda x: x * math.log(x.size),
        lambda x: x / min(len(x), 512),
        lambda x: x + np.arange(len(x), dtype=np.float32)[:, None],
        lambda x: x * np.full(3, 1 / len(x), np.float32),
        lambda x: jax.jit(lambda y: y / (len(y) - 1))(x),
        lambda x: x.argmax(1) + len(x) // 2,
        lambda x: jnp.arange(len(x)),
        lambda x: x + jnp.sin(jnp.arange(len(x)))[:, None],
        lambda x: x + jnp.arange(len(x), dtype=jnp.bfloat16)[:, None],
        lambda x: x + jnp.eye(3)[jnp.arange(len(x))],
        lambda x: jnp.where(jnp.arange(len(x))[:, None] < 2, x, 0),
        lambda x, mask: x - x.sum(0, where=mask) / len(x),
        lambda x: jnp.sin(x) if len(x) > 4 else jnp.cos(x),
        lambda x: x if len(x) > 1000 else x - x.max(0),
        lambda x: -x if len(x) == cases.CAPACITY else x,
        lambda x: x ** (2 if len(x) > 4 else 3),
        lambda x: x[:, int(len(x) > 4)],
        lambda x: x - jnp.sin(x) if len(x) > 4 else jnp.sin(x) - x,
        lambda x: x * 2 + 3 if len(x) > 4 else x * 3 + 2,
        lambda x: x @ (SQUARE if len(x) > 4 else OTHER_SQUARE),
        lambda x: np.random.default_rng().uniform() * (x if len(x) > 4 else -x),
    ],
)
def test_a_layer_that_reads_the_capacity_or_places_in_it_is_refused(layer):
    require("flax.linen")  # Once it is imported, a layer is traced inside a module.
    with pytest.raises(tk.TreeError, match=r"r\.positions"):
        X.apply(layer)


def test_a_layer_may_fill_a_numpy_array_of_its_input_s_shape():
    assert_close(X.apply(lambda x: x + np.ones(x.shape, np.float32)), nested(X + 1))


def test_a_layer_may_draw_a_number_in_python():
    ratios = X.apply(lambda x: x * np.random.default_rng().uniform(1, 2)) / X
    assert 1 <= ratios.min(axis=None) <= ratios.max(axis=None) < 1.001 * ratios.min(axis=None)


def test_a_layer_may_make_keys_from_places():
    def layer(x):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(len(x)))
        return jax.vmap(drop)(x, keys)

    assert_close(X.apply(layer), nested(X.map(drop, key=KEY)))


def test_what_a_layer_may_return_and_keep():
    class Counting:
        def __init__(self):
            self.seen = []

        def __call__(self, x, scale):
            self.seen.append(x.shape)
            return {"y": x * scale, "table": jnp.ones(cases.CAPACITY)}

    layer = Counting()
    result = X.apply(layer, scale=2)
    assert layer.seen == [X.values.shape]
    assert_close(result["y"], nested(X * 2))
    assert not isinstance(result["table"], Ragged)
    with pytest.raises(tk.TreeError, match="first axis is not the elements'"):
        X.apply(jnp.transpose)
    with pytest.raises(tk.TreeError, match=r"r\.apply\(layer, other\)"):
        X.apply(lambda x: x + Y.values)


def test_nnx_layers_and_their_state():
    nnx = require("flax.nnx")

    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = nnx.Linear(WIDTH, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.layer_norm, self.dropout = nnx.LayerNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def ragged_loss(model, x):
        x = x.apply(model.linear).apply(model.norm).apply(model.layer_norm)
        return cases.total(x), x.apply(lambda a: model.dropout(jnp.ones_like(a)))

    def dense_loss(model, x):
        x = model.layer_norm(model.norm(model.linear(x)))
        return cases.total(x), model.dropout(jnp.ones((cases.CAPACITY, 4)))[: len(x)]

    ours, theirs = Model(), Model()
    steps = [nnx.jit(nnx.grad(nnx.remat(f), has_aux=True)) for f in (ragged_loss, dense_loss)]
    for _ in range(2):
        (gradient, noise), (expected, dense_noise) = steps[0](ours, X), steps[1](theirs, REAL)
        assert_close(jax.tree.leaves(gradient), jax.tree.leaves(expected))
        assert_close(noise, in_rows(dense_noise, nested(X)))
    assert_close(*(jax.tree.leaves(nnx.state(model, nnx.BatchStat)) for model in (ours, theirs)))

    with pytest.raises(tk.TreeError, match=r"r\.apply\(layer\)"):
        X.map(ours.dropout)
    both = nnx.Sequential(ours.linear, ours.norm)
    for layer in both, lambda x: both(x), nnx.Conv(WIDTH, 2, (3,), rngs=nnx.Rngs(0)):
        with pytest.raises(tk.TreeError, match=MIXES):
            X.apply(layer)
    both.eval()
    assert_close(X.apply(both), in_rows(both(REAL), nested(X)))


def test_linen_layers_and_their_state():
    nn = require("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            apply = Ragged.apply if isinstance(x, Ragged) else lambda x, f, **given: f(x, **given)
            x = apply(apply(x, nn.Dense(4)), nn.BatchNorm(), use_running_average=False)
            x = apply(x, lambda a: nn.relu(nn.Dense(2)(a)))
            return x, apply(x, lambda a: nn.Dropout(0.5)(a + 1, deterministic=False))

    @jax.jit
    def run(x):
        variables = Model().init(KEY, x)
        return variables, Model().apply(variables, x, rngs={"dropout": KEY}, mutable="batch_stats")

    (variables, ((y, dropped), state)), (expected, ((dense, _), dense_state)) = run(X), run(REAL)
    tk.assert_same(variables, expected)
    assert_close(y, in_rows(dense, nested(X)))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(dense_state))
    assert 0.2 < (dropped == 0).mean(axis=None) < 0.8

    norm, own = nn.BatchNorm(False), {name: part["BatchNorm_0"] for name, part in variables.items()}
    wide = X[..., :1] * np.arange(4.0, dtype=np.float32)
    result, state = wide.apply(lambda x, mask: norm.apply(own, x, mask=mask, mutable="batch_stats"))
    dense, dense_state = norm.apply(own, wide.values[:17], mutable="batch_stats")
    assert_close(result, in_rows(dense, nested(X)))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(dense_state))
    with pytest.raises(tk.TreeError, match=MIXES):
        wide.apply(lambda x: norm.apply(own, x, mutable="batch_stats"))


def test_the_probe_leaves_the_state_of_a_layer_that_holds_itself():
    class Counter:
        def __init__(self):
            self.calls, self.links = [], {"itself": [self]}

        def __call__(self, x):
            self.links["itself"][0].calls.append(len(x))
            return x

    counter = Counter()
    for layer in counter, counter.__call__, functools.partial(counter), lambda x: counter(x):
        assert_close(X.apply(layer), nested(X))
    assert counter.calls == [cases.CAPACITY] * 4
