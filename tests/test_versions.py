"""One short use of each feature that leans on JAX's insides. CI runs it on every minor version."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import treekit as tk
from tests.support import require
from tests.trees import Keyed, Keyless, Scaled
from treekit._core import jaxprs

pytestmark = pytest.mark.standard_promotion


def train_state():
    model = linen.Dense(3)
    params = model.init(jax.random.key(0), jnp.ones(2))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))


TREES = {
    "registered": lambda: Keyed(Keyless([jnp.ones(2), jnp.arange(3.0)], "a"), Scaled(jnp.ones(1))),
    "linen": train_state,
    "nnx": lambda: nnx.state(nnx.BatchNorm(2, rngs=nnx.Rngs(0))),
    "equinox": lambda: eqx.nn.Linear(2, 3, key=jax.random.key(0)),
}


@pytest.fixture(params=TREES)
def tree(request):
    return TREES[request.param]()


def assert_equal(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for ours, theirs in zip(jax.tree.leaves(left), jax.tree.leaves(right)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def zeroed(tree):
    return jax.tree.map(lambda x: x * 0, tree)


def test_conversions(tree):
    codec = tk.Codec(tree)
    assert_equal(codec.decode(codec.encode(tree)), tree)
    assert_equal(tk.from_builtins(tk.to_builtins(tree), zeroed(tree)), tree)
    assert_equal(tk.from_flat(tk.to_flat(tree), zeroed(tree)), tree)
    assert_equal(tk.unstack(tk.stack([zeroed(tree), tree]))[1], tree)
    assert_equal(tk.update(tree, tk.is_inexact_array, lambda x: x * 0), zeroed(tree))
    name = next(iter(tk.to_flat(tree)))
    assert tk.get(tk.replace(tree, {name: 7}), name) == 7


def test_ravel(tree):
    vector, layout = tk.ravel(tree)
    for _ in range(3):
        assert_equal(layout.unravel(layout.ravel(tree)), tree)
    assert_equal(jax.jit(layout.unravel)(jax.jit(layout.ravel)(tree)), tree)
    buffer, by_bytes = tk.ravel_bytes(tree)
    assert_equal(by_bytes.unravel(buffer), tree)
    vector, layout = tk.ravel(tree, where=tk.is_inexact_array)

    def squares(vector):
        return sum(jnp.sum(x * x) for x in jax.tree.leaves(layout.unravel(vector, rest=tree)))

    assert_equal(jax.grad(squares)(vector), 2 * vector)


def test_a_loss_under_jit_is_refused():
    with pytest.raises(Exception, match="16777217"):
        jax.jit(lambda tree: tk.ravel(tree)[0])([jnp.int32(2**24 + 1), jnp.ones(2)]).tolist()


def test_keys_and_pickles():
    tree = {"key": jax.random.key(3), "w": jnp.ones(2, jnp.bfloat16)}
    codec = pickle.loads(pickle.dumps(tk.Codec(tree)))
    back = codec.decode(codec.encode(tree))
    assert jax.random.key_data(back["key"]).tolist() == [0, 3]
    assert back["w"].dtype == jnp.bfloat16


def test_debugging(tree):
    assert "float32" in str(tk.describe(tree, stats=True))
    assert tk.check(tree) == []
    assert not tk.diff(tree, tree)
    assert tk.diff(tree, zeroed(tree))


def test_recompiles():
    double = jax.jit(lambda x: x * 2)
    short, long = np.ones(2), np.ones(3)
    with pytest.warns(tk.RecompileWarning, match=r"\[2\] → .*\[3\]"), tk.explain_recompiles():
        _ = double(short), double(long)


@pytest.mark.parametrize("name", ["a.safetensors", "a.msgpack", "a.npz", "a.eqx", "orbax"])
def test_checkpoints(name, tmp_path):
    require("orbax.checkpoint")
    state = train_state()
    tk.checkpoint.save(tmp_path / name, state)
    assert_equal(tk.checkpoint.load(tmp_path / name, zeroed(state)), state)


def test_a_fused_step():
    params = {f"layer{n}": {"w": jnp.full((2, 2), n + 1.0), "b": jnp.ones(2)} for n in range(3)}
    optimiser = optax.lamb(0.1)

    def train(params):
        def step(carry, _):
            updates, state = optimiser.update(carry[0], carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, optimiser.init(params)), length=2)[0][0]

    fused, jitted = tk.fuse(params), tk.jit(train)
    assert_equal(jitted(fused).unfuse(), jax.jit(train)(params))
    assert len(jax.tree.leaves(jitted.lower(fused).args_info)) == 2  # the weights are weakly typed
    assert not jaxprs.is_tracing()
    assert jax.grad(lambda x: x * jaxprs.is_tracing())(1.0) == 1


def test_ragged():
    rows = [np.float32([[1, 2], [3, 4]]), np.zeros((0, 2), np.float32), np.float32([[5, 6]])]
    ragged = tk.ragged.Ragged.from_rows(rows)
    assert_equal(jax.jit(lambda r: r.sum())(ragged), np.stack([row.sum(0) for row in rows]))
    gradient = jax.jit(jax.grad(lambda w: (ragged @ w).sum().sum()))(jnp.ones((3, 2, 1)))
    assert_equal(gradient[..., 0], np.stack([row.sum(0) for row in rows]))


def test_naming_the_line():
    root = jax.jit(jnp.sqrt)

    def walk(x):
        return jax.lax.scan(lambda x, step: (root(x - step), None), x, jnp.arange(3.0))[0]

    (birth,) = tk.explain_nans(walk, jnp.ones(2))
    line = f"{__file__}:{walk.__code__.co_firstlineno + 1}"
    assert (birth.line, birth.operation, birth.iteration) == (line, "sqrt", 2)
    x = jnp.linspace(9.0, 20.0, 30)
    departure = tk.diff_runs(tk.record(lambda x: jnp.sqrt(jnp.sqrt(x) - 1), x), tk.record(walk, x))
    assert departure.lines[0] == line
