"""`tk.jit` takes what `jax.jit` does, and gives what it does."""

import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treekit as tk
from tests.fuse.support import assert_agree, count, layers, loss
from tests.support import require

pytestmark = pytest.mark.standard_promotion
ADAMW = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))


def step(params, state, optimiser=ADAMW):
    updates, state = optimiser.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


def start(params, optimiser=ADAMW):
    return params, optimiser.init(params)


def squash(params, scale=2.0):
    return jax.tree.map(lambda x: jnp.sin(x) * scale, params)


def test_an_optimiser_runs_once_for_all_the_leaves():
    def decays(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    for optimiser in (ADAMW, optax.adamw(0.1, mask=decays), optax.lamb(0.1)):
        jitted = tk.jit(functools.partial(step, optimiser=optimiser))
        few, many = (start(tk.fuse(layers(n)), optimiser) for n in (4, 6))
        for name in ("sqrt", "divide"):
            assert 0 < count(name, jitted, *few) == count(name, jitted, *many) < 8


def test_the_global_norm_and_like_layers_weight_gradients_run_once():
    def batched_step(params, state):
        def batched_loss(params):
            x = jnp.eye(2)
            for layer in params:
                x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
            return x.sum()

        updates, state = ADAMW.update(jax.grad(batched_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    jitted, fused = tk.jit(batched_step), start(tk.fuse(layers(8)))
    assert_agree(jitted(*fused), jax.jit(batched_step)(*start(layers(8))), rtol=1e-3)
    text = jitted.lower(*fused).as_text()
    assert text.count("stablehlo.dot_general") == 8 + 7 + 1  # forward, backward, the weights
    assert text.count("stablehlo.reduce(") <= 4


def in_scan(params, state):
    def body(carry, x):
        return step(*carry), (x, loss(carry[0]))

    return lax.scan(body, (params, state), np.arange(3), reverse=True, unroll=2)


def in_while(params, state):
    def goes_on(carry):
        return carry[1][1][0].count + 0 * params[0]["bias"][0] < 3

    return lax.while_loop(goes_on, lambda carry: step(*carry), (params, state))


def in_cond(params, state):
    return lax.cond(loss(params) < 9, step, lambda *old: old, params, state)


def before_cond(params, state):
    new = step(params, state)
    return lax.cond(loss(params) < 9, lambda: new, lambda: (params, state))


def nested(params, state):
    def epoch(_, carry):
        return lax.scan(lambda carry, _: (in_cond(*carry), None), carry, length=2)[0]

    return lax.fori_loop(0, 2, epoch, (params, state))


def twice(params, state):
    params, state = jax.jit(step)(*tk.jit(step)(params, state))
    return params, state, loss(params)


@pytest.mark.parametrize("function", [in_scan, in_while, in_cond, before_cond, nested, twice])
def test_steps_are_rewritten_wherever_they_are(function):
    jitted, fused = tk.jit(function), start(tk.fuse(layers()))
    assert_agree(jitted(*fused), jax.jit(function)(*start(layers())))
    assert count("sqrt", jitted, *fused) == count("sqrt", jitted, *start(tk.fuse(layers(6))))


def test_a_loop_over_a_tree_that_is_fused_inside_and_under_vmap():
    def train(seed, number, fuse=tk.fuse):
        params = fuse(jax.tree.map(lambda x: x * seed, layers(number)))
        return in_scan(*start(params))

    seeds, batched = jnp.array([1.0, 0.5]), jax.vmap(train, (0, None, None))
    ours = tk.jit(batched, static_argnums=(1, 2))
    expected = jax.jit(batched, static_argnums=(1, 2))(seeds, 4, lambda tree: tree)
    assert_agree(ours(seeds, 4, tk.fuse), expected)
    assert count("sqrt", ours, seeds, 4, tk.fuse) == count("sqrt", ours, seeds, 6, tk.fuse)


def test_a_while_loop_whose_lanes_end_apart():
    def run(params, limits):
        def one(limit):
            return lax.while_loop(
                lambda c: c[0] < limit, lambda c: (c[0] + 1, squash(c[1])), (0, params)
            )

        return jax.vmap(one)(limits)

    limits = jnp.array([1, 3])
    assert_agree(tk.jit(run)(tk.fuse(layers()), limits), jax.jit(run)(layers(), limits))


def test_static_and_keyword_arguments():
    traces = []

    @tk.jit(static_argnames=("name", "axes"))
    def apply(params, name, *, scale, axes=()):
        """A docstring."""
        traces.append(axes)
        return jax.tree.map(lambda x: getattr(jnp, name)(x) * scale, params)

    fused = tk.fuse(layers())
    assert_agree(apply(fused, "sin", scale=2.0), squash(layers()))
    assert_agree(apply(fused, "sin", scale=3.0), squash(layers(), 3.0))
    assert_agree(apply(params=fused, name="sin", scale=2.0, axes=(0, 1)), squash(layers()))
    assert (traces, apply.__name__, apply.__doc__) == ([(), (0, 1)], "apply", "A docstring.")
    with pytest.raises(TypeError, match="donate"):
        tk.jit(squash, donate=0)


def test_donation():
    tree = layers()
    old = start(tk.fuse(tree))
    jitted = tk.jit(step, donate_argnums=0, donate_argnames=("params",))
    jitted(*old)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old[0]))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((old[1], tree)))
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        jitted(*old)


def test_lower_compile_and_eval_shape():
    jitted, fused = tk.jit(squash, static_argnums=1), tk.fuse(layers())
    shapes = jax.eval_shape(lambda: fused)
    for like in (fused, shapes):
        compiled = jitted.lower(like, 3.0).compile()
        assert_agree(compiled(compiled(fused)), squash(squash(layers(), 3.0), 3.0))
    assert compiled.as_text()
    assert jax.tree.leaves(jitted.eval_shape(fused, 3.0))[1].shape == (2, 2)
    assert "sin" in str(jitted.trace(fused, 3.0).jaxpr)


def test_it_composes_with_grad_vmap_and_an_outer_jit():
    def total(params, scale, jit):
        def each(x):
            return jnp.sqrt(x * x + 1) * scale if x.ndim > 1 else x - x

        return loss(jit(lambda params: jax.tree.map(each, params))(params))

    fused = tk.fuse(layers())
    for argument in (0, 1):
        gradient = jax.grad(total, argument)
        assert_agree(gradient(fused, 2.0, tk.jit), gradient(layers(), 2.0, jax.jit))
    scales = jnp.array([1.0, 2.0])
    expected = jax.vmap(squash, (None, 0))(layers(), scales)
    assert_agree(jax.vmap(tk.jit(squash), (None, 0))(fused, scales), expected)
    for closed in (tk.fuse(layers()), jax.tree.map(jnp.copy, fused)):
        with jax.checking_leaks():
            result = jax.jit(
                lambda scale, closed=closed: (tk.jit(squash)(closed, scale), loss(closed))
            )
            assert_agree(result(2.0)[0], squash(layers()))
        assert_agree(closed, layers())


def test_a_leaf_that_a_gradient_does_not_use_cannot_make_it_nan():
    fused = tk.fuse([jnp.ones(2), jnp.zeros(2), jnp.zeros(1)])

    def first_root(scale):
        return tk.jit(lambda tree: jax.tree.map(lambda x: jnp.sqrt(x * scale), tree))(fused)[0][0]

    assert jax.grad(first_root)(4.0) == 0.25


def test_what_it_does_not_know_is_left_as_it_is():
    mesh, spec = next(meshes()), PartitionSpec("x")
    shard_map = getattr(jax, "shard_map", None) or require("jax.experimental.shard_map").shard_map
    doubled = shard_map(lambda x: lax.psum(x, "x") + x, mesh=mesh, in_specs=spec, out_specs=spec)

    def each(x):
        x = jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), doubled(x))
        x = lax.platform_dependent(x, cpu=jnp.sin, default=jnp.negative)
        return jnp.sort(x) + jax.random.normal(jax.random.key(x.ndim), x.shape)

    function = functools.partial(jax.tree.map, each)
    assert_agree(tk.jit(function)(tk.fuse(layers(2))), jax.jit(function)(layers(2)))


def test_custom_derivatives_survive():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda x, dx: (rounded(*x), *dx))
    fused = tk.fuse(layers())
    scaled = tk.jit(lambda params, scale: jax.tree.map(lambda x: rounded(x * scale), params))
    gradient = jax.grad(lambda scale: scaled(fused, scale)[1]["bias"].sum())(1.0)
    assert gradient == pytest.approx(layers()[1]["bias"].sum())


def test_effects_keep_their_order():
    def noisy(params):
        def each(x):
            jax.debug.callback(
                lambda value: heard.append(round(float(value), 4)), x.sum(), ordered=True
            )
            return x * 2

        def body(params, _):
            return jax.tree.map(each, params), None

        return lax.scan(body, jax.tree.map(each, params), length=2)[0]

    logs = []
    for jit, params in ((tk.jit, tk.fuse(layers())), (jax.jit, layers())):
        heard = []
        jit(noisy)(params)
        jax.effects_barrier()
        logs.append(heard)
    assert logs[0] == logs[1]
    assert len(logs[0]) == 24


def test_weak_types():
    tree = {"weak": [jnp.full(2, 0.5), jnp.asarray(1.5)], "strong": [jnp.ones(2)] * 2, "python": 2}

    def function(tree):
        halves = jax.tree.map(lambda x: x * jnp.ones((), jnp.bfloat16), tree)
        return jax.tree.map(lambda x: x * 2, tree), halves, tree["weak"][0], 1.0

    assert_agree(tk.jit(function)(tk.fuse(tree)), jax.jit(function)(tree))


def test_it_is_a_method_pickles_and_shares_what_it_traced():
    class Trainer:
        @tk.jit(static_argnums=0)
        def apply(self, params):
            return squash(params)

    fused, traces = tk.fuse(layers()), []
    assert_agree(Trainer().apply(fused), squash(layers()))
    assert_agree(pickle.loads(pickle.dumps(tk.jit(squash)))(fused), squash(layers()))

    def function(params):
        traces.append(1)
        return params

    tk.jit(function)(tk.jit(function)(fused))
    held = weakref.ref(function)
    del function
    gc.collect()
    assert (traces, held()) == ([1], None)


def test_disable_jit():
    with jax.disable_jit():
        assert tk.jit(lambda params: float(loss(params)))(tk.fuse(layers())) == loss(layers())
        step = tk.jit(lambda pair, other: (jax.tree.map(jnp.add, pair[0], other), float(pair[1])))
        doubled, number = step((tk.fuse(layers()), jnp.ones(())), other=tk.fuse(layers()))
    assert_agree(doubled, jax.tree.map(lambda x: 2 * x, layers()))
    assert number == 1


def test_a_numpy_tree_moves_to_the_device_as_its_buffers():
    arrays = {f"a{i}": np.full(3, i, np.float32) for i in range(20)}
    move = tk.jit(lambda fused: fused)
    assert len(jax.tree.leaves(move.lower(tk.fuse(arrays)).args_info)) == 1
    assert_agree(move(tk.fuse(arrays)), jax.device_put(arrays))


def meshes():
    devices = np.array(jax.devices()[:2])
    yield Mesh(devices, ("x",))
    if hasattr(jax.sharding, "reshard"):
        yield Mesh(devices, ("x",), axis_types=(jax.sharding.AxisType.Explicit,))


def assert_same_shardings(ours, plain):
    assert_agree(ours, plain)
    for left, right in zip(jax.tree.leaves(ours), jax.tree.leaves(plain)):
        assert left.sharding.is_equivalent_to(right.sharding, left.ndim)


@pytest.mark.parametrize("mesh", list(meshes()))
def test_split_leaves_stay_split_and_replicated_ones_are_fused(mesh):
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("x",)))
    tree = {
        "layers": jax.device_put(layers(), whole),
        "rows": jax.device_put([jnp.ones(4)] * 4, split),
    }

    def function(tree):
        updates, _ = optax.lamb(0.1).update(tree, optax.lamb(0.1).init(tree), tree)
        return lax.scan(lambda tree, _: (squash(tree), None), updates, length=2)[0], squash(tree)

    fused = tk.fuse(tree)
    assert repr(fused).startswith("Fused(12 leaves as float32[24], float32[4]")
    assert_same_shardings(fused, tree)
    assert_same_shardings(tk.jit(function)(fused)[1], jax.jit(function)(tree)[1])
    assert_agree(tk.jit(function)(fused), jax.jit(function)(tree))
    assert count("sine", tk.jit(squash), fused) == 5


def test_in_and_out_shardings():
    mesh = next(meshes())
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("x",)))

    def function(name, params, x):
        return squash(params), x + 1

    for make, sines in [
        (lambda params: whole, 1),
        (lambda params: jax.tree.map(lambda _: whole, params), 1),
        (lambda params: split, 8),
        (lambda params: jax.tree.map(lambda x: split if x.ndim > 1 else whole, params), 8),
    ]:
        results = []
        for jit, params in ((jax.jit, layers()), (tk.jit, tk.fuse(layers()))):
            given = (make(params), split)
            jitted = jit(function, static_argnums=0, in_shardings=given, out_shardings=given)
            results.append(jitted("name", params, np.ones(4, np.float32)))
        assert_same_shardings(*results)
        assert count("sine", jitted, "name", params, np.ones(4, np.float32)) == sines
    placed = tk.jit(lambda params: lax.with_sharding_constraint(squash(params), split))
    assert placed(tk.fuse(layers()))[0]["bias"].sharding.is_equivalent_to(split, 1)
