"""Small ports between frameworks, each judged by the two models' outputs."""

import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import treekit as tk
from tests.infer.grading import first_guess
from tests.support import require
from treekit import checkpoint as ck

pytestmark = pytest.mark.standard_promotion
KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def randomised(like):
    """No two tensors alike, and every variance positive."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not (hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        low = 0.5 if np.size(leaf) in leaf.shape else -0.5
        return rng.uniform(low, low + 1, leaf.shape).astype(np.float32)

    return jax.tree.map(fill, like)


def distance(apply, expected):
    return lambda tree: float(np.abs(np.asarray(apply(tree)) - np.asarray(expected)).max())


def compact(function):
    return type("Model", (nn.Module,), {"__call__": nn.compact(lambda self, x: function(x))})()


def linen_port(source, function, x, expected, scored=False):
    model = compact(function)
    like = jax.eval_shape(model.init, KEY, x)
    apply = jax.jit(model.apply)
    score = distance(lambda tree: apply(tree, x), expected)
    port = ck.infer(source, like, score if scored else None)
    return port, score(ck.load(source, like, first_guess(port)))


def run(model, x, channels_first=False):
    torch = require("torch")
    with torch.no_grad():
        x = torch.tensor(x)
        return model.eval()(x.movedim(-1, 1) if channels_first else x).numpy()


def doubted(port):
    return {name for doubt in port.doubts for name in doubt.names}


def test_a_matrix_that_reads_a_flattened_map():
    layers = require("torch").nn
    theirs = layers.Sequential(layers.Conv2d(3, 4, 3), layers.Flatten(), layers.Linear(36, 5))
    x = normal(2, 5, 5, 3)

    def ours(x):
        return nn.Dense(5)(nn.Conv(4, (3, 3), padding=0)(x).reshape(len(x), -1))

    port, error = linen_port(theirs.state_dict(), ours, x, run(theirs, x, channels_first=True))
    assert error < 1e-5
    assert doubted(port) == {"params.Dense_0.kernel"}


@pytest.mark.parametrize("widths", [(36,), (36, 5), (36, 36, 5), (7, 7, 5)])
def test_only_the_first_matrix_after_a_flattened_map_is_reordered_even_if_square(widths):
    layers = require("torch").nn
    parts = {"conv": layers.Conv2d(3, 4, 3), "flatten": layers.Flatten()}
    parts |= {f"fc{n}": layers.Linear(*ends) for n, ends in enumerate(zip((36, *widths), widths))}
    theirs = layers.Sequential(collections.OrderedDict(parts))
    x = normal(2, 5, 5, 3)

    def ours(x):
        x = nn.Conv(4, (3, 3), padding=0)(x).reshape(len(x), -1)
        for width in widths:
            x = nn.Dense(width)(x)
        return x

    port, error = linen_port(theirs.state_dict(), ours, x, run(theirs, x, channels_first=True))
    assert error < 1e-5
    assert any("params.Dense_0.kernel" in d.names for d in port.doubts if "flattened" in d.question)


def test_a_square_matrix_that_writes_a_flattened_map():
    layers = require("torch").nn
    theirs = layers.Sequential(
        layers.Linear(54, 54), layers.Unflatten(1, (6, 3, 3)), layers.ConvTranspose2d(6, 2, 3)
    )

    def ours(x):
        x = nn.Dense(54)(x).reshape(-1, 3, 3, 6)
        return jnp.moveaxis(nn.ConvTranspose(2, (3, 3), padding="VALID")(x), -1, 1)

    x = normal(2, 54)
    _, error = linen_port(theirs.state_dict(), ours, x, run(theirs, x), scored=True)
    assert error < 1e-5


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_decoder_of_transposed_convolutions(transpose_kernel):
    layers = require("torch").nn
    theirs = layers.Sequential(
        layers.Linear(5, 54),
        layers.Unflatten(1, (6, 3, 3)),
        layers.ConvTranspose2d(6, 6, 3),
        layers.ConvTranspose2d(6, 2, 3),
    )

    def ours(x):
        x = nn.Dense(54)(x).reshape(-1, 3, 3, 6)
        for width in (6, 2):
            x = nn.ConvTranspose(width, (3, 3), padding="VALID", transpose_kernel=transpose_kernel)(
                x
            )
        return jnp.moveaxis(x, -1, 1)

    x = normal(2, 5)
    guess, _ = linen_port(theirs.state_dict(), ours, x, run(theirs, x))
    assert {f"params.ConvTranspose_{n}.kernel" for n in (0, 1)} <= doubted(guess)
    port, error = linen_port(theirs.state_dict(), ours, x, run(theirs, x), scored=True)
    assert error < 1e-5
    assert port.doubts == []


def test_pytorchs_attention_into_unnamed_layers_in_an_unusual_order():
    torch = require("torch")
    theirs = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    state = {name: torch.tensor(normal(*x.shape) / 4) for name, x in theirs.state_dict().items()}
    theirs.load_state_dict(state)
    x = normal(1, 5, 16)
    with torch.no_grad():
        expected = theirs(*[torch.tensor(x)] * 3)[0].numpy()

    def ours(x):
        v, q, k = (nn.Dense(16)(x).reshape(1, 5, 2, 8) for _ in range(3))
        return nn.Dense(16)(nn.dot_product_attention(q, k, v).reshape(1, 5, 16))

    guess, error = linen_port(state, ours, x, expected)
    assert error > 0.1
    assert len(doubted(guess)) == 8
    port, error = linen_port(state, ours, x, expected, scored=True)
    assert error < 1e-5
    assert port.doubts == []


def test_linens_statistics_into_equinoxs_state():
    def theirs(x):
        for _ in range(12):  # Past ten, so that sorted names are out of order.
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(3, (1, 1))(x))
        return x

    x = normal(1, 2, 2, 2)
    source = randomised(jax.eval_shape(compact(theirs).init, KEY, x))
    options = {"mode": "ema"} if "mode" in eqx.nn.BatchNorm.__annotations__ else {}

    class Ours(eqx.nn.Sequential):
        def __init__(self):
            units = [
                (eqx.nn.Conv2d(width, 3, 1, key=KEY), eqx.nn.BatchNorm(3, "batch", **options))
                for width in [2] + [3] * 11
            ]
            super().__init__([layer for unit in units for layer in unit])

    like = eqx.nn.make_with_state(Ours)()
    port = ck.infer(source, like)
    model, state = ck.load(source, like, port.rules, keep=port.missing)
    result, _ = eqx.nn.inference_mode(model)(x[0].transpose(2, 0, 1), state)
    assert port.doubts == []
    expected = compact(theirs).apply(source, x)[0]
    np.testing.assert_allclose(result.transpose(1, 2, 0), expected, rtol=1e-3, atol=1e-4)


def test_stacked_equinox_layers_into_stacked_nnx_layers():
    class Theirs(eqx.Module):
        norm: eqx.nn.LayerNorm
        mlp: eqx.nn.MLP

    class Ours(nnx.Module):
        def __init__(self, key):
            rngs = nnx.Rngs(key)
            self.ln = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)
            self.up, self.down = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)

        def __call__(self, x):
            return self.down(nnx.relu(self.up(self.ln(x))))

    keys, x = jax.random.split(KEY, 4), normal(4)
    make = eqx.filter_vmap(lambda key: Theirs(eqx.nn.LayerNorm(4), eqx.nn.MLP(4, 4, 8, 1, key=key)))
    theirs = randomised(eqx.filter_eval_shape(make, keys))
    graph, like = nnx.split(nnx.eval_shape(lambda: nnx.vmap(Ours)(jax.random.split(KEY, 4))))
    port = ck.infer(theirs, like)
    assert not any(rule.stack or rule.unstack for rule in port.rules)
    result = nnx.vmap(lambda layer: layer(x))(
        nnx.merge(graph, ck.load(theirs, like, first_guess(port)))
    )
    expected = eqx.filter_vmap(lambda layer: layer.mlp(layer.norm(x)))(theirs)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_an_lstms_two_biases_are_not_lost_silently():
    theirs = require("torch").nn.LSTMCell(3, 5).state_dict()
    for like in (
        eqx.filter_eval_shape(eqx.nn.LSTMCell, 3, 5, key=KEY),
        jax.eval_shape(nn.LSTMCell(5).init, KEY, (jnp.zeros(5),) * 2, jnp.zeros(3)),
    ):
        port = ck.infer(theirs, like)
        biases = {name for name in tk.to_flat(like) if name.endswith("bias")}
        assert biases <= doubted(port) | set(port.missing)
        assert any("bias_" in doubt.question for doubt in port.doubts)


def rotary_attention(q, k, v, halves):
    """Two heads of eight, whose features are rotated in pairs."""
    x = normal(6, 16)
    angles = np.arange(6)[:, None, None] / 10 ** np.linspace(0, 1, 4)

    def rotated(matrix):
        y = (x @ matrix).reshape(6, 2, 8)
        a, b = (y[..., :4], y[..., 4:]) if halves else (y[..., ::2], y[..., 1::2])
        z = (np.asarray(a) + 1j * np.asarray(b)) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    weights = np.exp(np.einsum("qhd,khd->hqk", rotated(q), rotated(k)) / 8)
    return (weights / weights.sum(-1, keepdims=True)) @ (x @ np.asarray(v))


def rotary_port(names):
    q, k, v = normal(16, 16, seed=1) / 4, normal(16, 16, seed=2) / 4, normal(3, 16, seed=3)
    source = {"attn.q_proj.weight": q, "attn.k_proj.weight": k, "attn.v_proj.weight": v}
    shapes = [(16, 16), (16, 16), (16, 3)]
    like = {f"attn.{n}.kernel": np.zeros(shape, np.float32) for n, shape in zip(names, shapes)}
    score = distance(
        lambda tree: rotary_attention(*(tree[name] for name in like), halves=False),
        rotary_attention(q.T, k.T, v.T, halves=True),
    )
    return source, like, score


def test_a_rotary_permutation_is_asked_about_where_the_code_differs():
    source, like, score = rotary_port(["wq", "wk", "wv"])
    assert doubted(ck.infer(source, like)) == {"attn.wq.kernel", "attn.wk.kernel"}
    port = ck.infer(source, like, score)
    assert port.doubts == []
    assert score(ck.load(source, like, port.rules)) == port.score < 1e-5


def test_a_score_that_stays_high_is_reported():
    source, like, score = rotary_port(["q_proj", "k_proj", "v_proj"])
    assert ck.infer(source, like).doubts == []
    port = ck.infer(source, like, score)
    assert port.score > 0.1
    assert doubted(port) == set(like)
    assert "score stays high" in str(port)
