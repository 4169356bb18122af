"""`with explain_recompiles():`, held against a count of the real traces."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import treekit as tk
from tests.debug.trees import Layer, nested, sharded
from treekit._debug.recompiles import frames

X = np.ones(4, np.float32)
every_jit = pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, nnx.jit])


@contextlib.contextmanager
def watched():
    """Gives a list that ends up with the causes of each warning, on one line."""
    causes = []
    with warnings.catch_warnings(record=True, action="always") as caught, tk.explain_recompiles():
        yield causes
    assert {(w.category, w.filename) for w in caught} <= {(tk.RecompileWarning, __file__)}
    causes += [" ".join(str(w.message).partition("because:")[2].split()) for w in caught]


@every_jit
def test_a_changed_argument(jit):
    step = jit(lambda state, x: state["w"] * x.sum())
    with watched() as causes:
        for x in (X, X, X[:2], X):
            step({"w": X}, x)
    (cause,) = causes
    assert cause.startswith("x: shape [4] → [2]")


@every_jit
def test_a_jit_made_inside_a_loop(jit):
    traces = []
    with watched() as causes:
        for _ in range(3):
            jit(lambda x: traces.append(1) or x + 1)(X)
            gc.collect(0)
    assert len(causes) == len(traces) - 1 == 2
    assert all("inside a loop" in cause for cause in causes)


def double(x, by=2):
    return x * by


class Trainer:
    def step(self, x):
        return x + 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda n: lambda x: x + 1, "the same as before"),
        (lambda n: lambda x: x + n, "<lambda> closes over n: 0 → 1"),
        (lambda n: functools.partial(double, by=n), "['by']: 0 → 1"),
        (lambda n: jax.grad(lambda x: x.sum()), "the same as before"),
        (lambda n: jax.vmap(double), "the same as before"),
        (lambda n: functools.partial(jnp.sum, axis=0), "the same as before"),
        (lambda n: Trainer().step, "the same as before"),
    ],
)
def test_what_is_new_about_the_function(make, words):
    with watched() as causes:
        for n in range(2):
            jax.jit(make(n))(X)
    (cause,) = causes
    assert cause.startswith("it is a new function")
    assert words in cause


def test_a_loop_that_jax_serves_from_its_cache_is_not_blamed():
    def step(x):
        return x - 1

    mlp = eqx.nn.MLP(4, 1, 2, 1, key=jax.random.key(0))
    with watched() as causes:
        for _ in range(3):
            jax.jit(step)(X)
            eqx.filter_jit(step)(X)
            eqx.filter_jit(mlp)(X)
    assert causes == []


def test_functions_that_each_compile_once_are_not_recompiles():
    def make(rate):
        return jax.jit(lambda x: x * rate)

    actor, critic = linen.Dense(2), linen.Dense(3)
    with watched() as causes:
        make(0.1)(X)
        make(0.0)(X)
        jax.jit(lambda x: x + 1)(X)
        jax.jit(lambda x: x + 1)(X)
        jax.jit(actor.init)(jax.random.key(0), X)
        jax.jit(critic.init)(jax.random.key(0), X)
        for size in (21, 22):  # nor are JAX's own operations, or treekit's
            jnp.sin(jnp.ones(size) + 1)[1:].sum()
            tk.describe(sharded(np.ones(2 * size), "data"), stats=True)
    assert causes == []


@pytest.mark.cpu
def test_static_arguments_options_settings_and_placement():
    def step(x, mode):
        return x + 1

    jitted = jax.jit(step, static_argnames="mode")
    with watched() as causes:
        jitted(X, "train")
        jitted(X, "test")
        with jax.default_matmul_precision("highest"):
            jitted(X, "test")
        jitted(jax.device_put(X, jax.devices("cpu")[1]), "test")
        with jax.default_device(jax.devices("cpu")[2]):
            jitted(X, "test")
        jax.jit(step, static_argnames="mode", donate_argnums=0)(jnp.ones(4), "test")
    assert causes[:3] == [
        "mode: static 'train' → 'test'",
        "jax_default_matmul_precision: setting None → highest",
        "x: placement uncommitted → committed, cpu:1",
    ]
    assert causes[3].startswith("jax_default_device: setting None → ")
    assert causes[4:] == ["donate_argnums: setting () → (0,)"]


def test_equinox_names_its_static_leaves():
    step = eqx.filter_jit(lambda layer, n: layer.w * n)
    with watched() as causes:
        step(Layer(X), 1)
        step(Layer(X), n=2)
        for _ in range(2):
            eqx.filter_jit(eqx.filter_grad(lambda x: x.sum()))(X)
    assert causes[0] == "n: static 1 → 2"
    assert ["is a fresh <lambda>" in cause for cause in causes] == [False, True]


@pytest.mark.parametrize(
    "run",
    [
        lambda: jax.lax.scan(lambda total, x: (total + x, x), 0.0, X),
        # JAX compiles a cast of this weakly typed carry first.
        lambda: jax.lax.scan(lambda total, x: (total + x, x), jnp.full(29, 0.0), X),
        lambda: jax.lax.fori_loop(0, 3, lambda i, x: x + 1, X),
        lambda: jax.lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0),
        lambda: jax.lax.cond(True, lambda x: x, lambda x: -x, X),
    ],
)
def test_control_flow_outside_jit(run):
    compiles = []
    with watched() as causes, counting(compiles):
        run()
        compiles.clear()
        run()
    assert len(causes) == len(compiles)
    assert all("new function" in cause for cause in causes)


@contextlib.contextmanager
def counting(compiles):
    is_on = [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: is_on and "backend_compile" in event and compiles.append(event)
    )
    yield
    is_on.clear()


def test_transformations():
    step = jax.jit(lambda x: (x * x).sum())
    with watched() as causes:
        step(X)
        jax.grad(step)(X)
        jax.jit(lambda x: step(x))(X[:1])
        for rows in (2, 2, 3):
            jax.vmap(step)(np.stack([X] * rows))
        step.lower(X[:2]).compile()
        with jax.disable_jit():
            step(np.ones(17))
    assert causes == ["vmap: batch [2] → [3]"]


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_a_function_that_was_warmed_up_before_the_block(jit):
    def warmed_up(x):
        return x + 1

    step = jit(warmed_up)
    step(X)
    with watched() as causes:
        step(X)
        step(X[:2])
    (cause,) = causes
    assert "before this block" in cause
    assert "x: float32[2]" in cause


def test_it_hears_only_its_own_block_and_thread_and_warns_once():
    step, wrapped = jax.jit(lambda x: x + 1), tk.explain_recompiles(jax.jit(lambda x: x + 2))
    with watched() as causes, tk.explain_recompiles():
        step(X)
        thread = threading.Thread(target=step, args=(X[:1],))
        thread.start()
        thread.join()
        step(X[:2])
        wrapped(X)
        wrapped(X[:3])
        for _ in range(2):
            tk.explain_recompiles(jax.jit(lambda x: x + 3))(X)
    assert causes[:2] == ["x: shape [4] → [2]", "x: shape [4] → [3]"]
    assert ["new function" in cause for cause in causes[2:]] == [True]
    step(X[:3])  # warnings are errors here


def test_a_recompile_can_be_made_an_error():
    step = jax.jit(lambda x: x + 1)
    step(X)
    with pytest.raises(tk.RecompileWarning), tk.explain_recompiles():
        step(X[:1])
    assert step(X[:1]).tolist() == [2]


def test_no_array_and_no_function_is_kept_alive():
    with watched() as causes:
        references = []
        for n in range(2):
            closed_over, argument = jnp.full(4, n), jnp.ones(4, "i4")
            jax.jit((lambda y: lambda x: x + y)(closed_over))(argument)
            references += map(weakref.ref, (closed_over, argument))
        del closed_over, argument
        jax.clear_caches()
        gc.collect()
        assert [reference() for reference in references] == [None] * 4
    assert "closes over y" in causes[0]


def test_odd_arguments_never_break_the_call():
    step = jax.jit(lambda tree: 0)
    with watched() as causes:
        step(1)
        step(nested(501, lambda tree: [tree]))
    assert "500 levels" in causes[0]


def test_a_jax_whose_frames_are_unknown_is_refused(monkeypatch):
    monkeypatch.setattr(frames, "_is_miss", lambda frame: False)
    frames.check_frames.cache_clear()
    with pytest.raises(tk.TreeError, match="Wrap each function"), tk.explain_recompiles():
        pass


def test_a_linen_module_as_a_static_argument_names_its_changed_field():
    step = jax.jit(lambda module: 0, static_argnums=0)
    with watched() as causes:
        step(linen.Dense(2)), step(linen.Dense(3))
    assert causes == ["module: static Dense.features: 2 → 3"]


def test_a_call_is_compared_with_one_of_its_own_structure():
    step = jax.jit(lambda state: 0)
    with watched() as causes:
        for state in (None, {"a": X, "b": X}, {"a": X[:2], "b": X[:2]}):
            step(state)
    assert causes[1] == "state.a: shape [4] → [2] state.b: shape [4] → [2]"
