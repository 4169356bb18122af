import collections
import dataclasses
import functools
import gc
import threading
import warnings
import weakref

import equinox as eqx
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
from tests.debug.trees import Custom, Hostile, Layer, Opaque, Picky, Scaled, nested, sharded
from treekit._debug.recompiles.calls import Signature, record
from treekit.ragged import Ragged

X = np.ones(4, np.float32)


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.1
    activation: object = None


class NeverEqual(tuple):
    __hash__ = tuple.__hash__

    def __eq__(self, other):
        return False

    def __ne__(self, other):
        return True


class Probe:
    """A jitted function that counts its real traces, and hands back each call's warnings."""

    def __init__(self, jit=jax.jit, **options):
        self.traces = 0

        def step(state, config=None, *rest):
            self.traces += 1
            return [leaf for leaf in jax.tree.leaves(state) if eqx.is_array(leaf)]

        self.step = tk.explain_recompiles(jit(step, **options))

    def __call__(self, *args, **kwargs):
        return causes(self.step, *args, **kwargs)


def causes(function, *args, **kwargs):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args, **kwargs)
    assert [warning.category for warning in caught] in ([], [tk.RecompileWarning])
    return [line.strip() for warning in caught for line in str(warning.message).splitlines()[1:]]


def fresh():
    return lambda x: x


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (Scaled(X, "a"), Scaled(X, "b"), "state.scale: static 'a' → 'b'"),
        (Layer(X, None, 4), Layer(X, None, 8), "state.heads: static 4 → 8"),
        (Custom(X, 1), Custom(X, 2), "state.data: static 1 → 2"),
        ({"x": X}, {"x": X[:2]}, "state.x: shape [4] → [2]"),
        (Picky(X), Picky(X[:2]), "state.x: shape [4] → [2]"),
        ([X], [X.astype(np.int32)], "state.0: dtype float32 → int32"),
        ({"x": X}, {"x": X, "y": [X, X]}, "state.y: new: list of 2 leaves"),
        ({"x": X, "y": X}, {"x": X}, "state.y: gone: float32[4]"),
        ({"x": None}, {"x": X}, "state.x: type None → float32[4]"),
        ([X], (X,), "state: type list → tuple"),
        (Scaled(X, fresh()), Scaled(X, fresh()), "state.scale: static is a fresh <lambda> (test_"),
        (Scaled(X, Opaque(1)), Scaled(X, Opaque(1)), "state.scale: static is a fresh Opaque"),
        (Scaled(X, float("nan")), Scaled(X, float("nan")), "state.scale: static holds NaN"),
        (
            Layer(X, None, Config(activation=functools.partial(abs))),
            Layer(X, None, Config(activation=functools.partial(abs))),
            "state.heads: static is a fresh functools.partial",
        ),
        (
            *(collections.namedtuple("State", "x")(X) for _ in range(2)),
            "state: type State → another class named State",
        ),
        (
            collections.OrderedDict(a=X, b=X),
            collections.OrderedDict(b=X, a=X),
            "state: key order ['a', 'b'] → ['b', 'a']",
        ),
        (
            *(Custom(X, (*range(5000), n, *range(5000))) for n in "ab"),
            "state.data: static 'a' → 'b'",
        ),
        (
            *(Scaled(X, linen.Dense(2).apply) for _ in range(2)),
            "state.scale: static is a fresh Dense.apply",
        ),
        (
            *(Scaled(X, linen.Dense(n).apply) for n in (2, 3)),
            "state.scale: static Dense.features: 2 → 3",
        ),
        (*(Scaled(X, [].append) for _ in range(2)), "state.scale: static append"),
        (
            *(Custom(X, collections.OrderedDict.fromkeys(keys)) for keys in ("ab", "ba")),
            "state: static data of Custom: OrderedDict(",
        ),
        (
            *(Custom(X, [{Opaque(1): 0}]) for _ in range(2)),
            "state.data: static is a fresh",
        ),
        (*({Opaque(1): X} for _ in range(2)), "state: a key is a fresh Opaque"),
        (*(Custom(X, NeverEqual()) for _ in range(2)), "state.data: static is a fresh"),
        (
            *(Scaled(X, optax.adam(rate)) for rate in (0.25, 0.125)),
            "state.scale: static update_fn closes over step_size: -0.25 → -0.125",
        ),
        (
            *(Scaled(X, functools.partial(round, ndigits=n)) for n in (1, 2)),
            "state.scale: static functools.partial(<built-in function round>, ndigits=1) → ",
        ),
        (*(Scaled(X, Opaque([n])) for n in (1, 2)), "state.scale: static Opaque.x[0]: 1 → 2"),
        (*(jax.tree_util.Partial(abs, x) for x in (X, X[:1])), "state.0.0: shape [4] → [1]"),
        (
            *(jax.tree_util.Partial(fresh(), X) for _ in range(2)),
            "state: static data of Partial: is a fresh <lambda>",
        ),
        # What jit doesn't mind is not named beside what it does.
        (Scaled(X, 1), Scaled(np.ones(2), 1.0), "state.x: shape [4] → [2]"),
    ],
)
def test_the_cause_is_named(jit, before, after, cause):
    probe = Probe(jit)
    assert probe(before) == probe(before) == []
    (line,) = probe(after)
    assert line.startswith(cause)
    assert probe(after) == probe(before) == []
    assert probe.traces == 2


def test_weak_types():
    probe = Probe()
    assert probe({"loss": 0.0}) == probe({"loss": 1.0}) == []
    assert probe({"loss": jnp.float32(0)}) == ["state.loss: weak type True → False"]
    assert probe.traces == 2


@pytest.mark.cpu
def test_sharding_and_placement():
    probe, x = Probe(), jnp.ones(4)
    assert probe(x) == probe(X) == []
    committed = jax.device_put(x, jax.devices()[0])
    assert probe(committed) == ["state: placement uncommitted → committed, cpu:0"]
    assert probe(jax.device_put(x, jax.devices()[1])) == ["state: sharding cpu:0 → cpu:1"]
    assert len(probe(sharded(x, "data"))) == 1
    assert probe(sharded(x, "model")) == [
        "state: sharding P(data) over data=2,model=2 → P(model) over data=2,model=2"
    ]


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "config"}])
def test_static_arguments(options):
    probe = Probe(**options)
    assert probe(X, Config()) == probe(X, Config()) == []
    (line,) = probe(X, Config(rate=0.2))
    assert line.startswith("config: static Config(rate=0.1, activation=None) → Config(rate=0.2")
    assert probe(X, config=Config(rate=0.2)) == ["config: passed by position → by keyword"]
    probe(X, 1)
    assert probe(X, 1.0) == ["config: static 1 → 1.0"]
    assert probe.traces == 5


def test_a_train_state_names_its_apply_fn_and_its_optimiser():
    def state(tx):
        return TrainState.create(apply_fn=linen.Dense(2).apply, params={"w": X}, tx=tx)

    probe, tx = Probe(), optax.sgd(0.1)
    probe(state(tx))
    assert [line.partition(":")[0] for line in probe(state(tx))] == ["state.apply_fn"]
    assert probe(state(optax.sgd(0.5)))[1].endswith("closes over step_size: -0.1 → -0.5")


def test_a_static_argument_changed_in_place():
    settings = dataclasses.make_dataclass("Settings", ["n"], unsafe_hash=True)(1)
    probe = Probe(static_argnums=1)
    probe(X, settings)
    settings.n = 2
    lines = probe(X, settings)
    assert lines == ["config: static Settings(n=1) → Settings(n=2)"] * (probe.traces - 1)


def test_filter_jit_takes_other_leaves_as_static():
    probe = Probe(eqx.filter_jit)
    assert probe(Layer(X), 1) == probe(Layer(X), config=1) == []
    assert probe(Layer(X), 2) == ["config: static 1 → 2"]
    assert probe(Layer(X, jnp.tanh), 2) == ["state.activation: static relu → tanh"]
    assert probe(Layer(X), jnp.int32(2)) == ["config: type 2 → int32[]"]
    assert probe(Layer(X), 2, "a") == ["rest.0: new: 'a'"]
    assert probe.traces == 5


def test_an_nnx_model():
    probe = Probe()
    first, second = (nnx.split(nnx.Linear(2, n, rngs=nnx.Rngs(0)))[::-1] for n in (2, 3))
    assert probe(*first) == probe(*nnx.split(nnx.Linear(2, 2, rngs=nnx.Rngs(1)))[::-1]) == []
    lines = probe(*second)
    assert "state.kernel.value: shape [2,2] → [2,3]" in lines
    assert len(lines) == 3


def test_a_ragged_recompiles_for_its_capacity_only():
    probe = Probe()
    assert probe(Ragged.from_lengths(X, [1, 2])) == probe(Ragged.from_lengths(X, [2, 2])) == []
    assert probe(Ragged.from_lengths(X[:3], [1, 2])) == ["state.values: shape [4] → [3]"]


arguments = st.builds(
    lambda size, dtype, scale, extra: {"a": Scaled(np.ones(size, dtype), scale), **extra},
    st.integers(1, 2),
    st.sampled_from([np.float32, np.float64, np.int32]),
    st.sampled_from([1, 1.0, "a"]),
    st.sampled_from([{}, {"b": 0.0}, {"b": 1.0}, {"b": np.float32(0)}]),
)


@settings(max_examples=12)
@given(st.lists(arguments, min_size=4, max_size=8), st.sampled_from([jax.jit, eqx.filter_jit]))
def test_it_warns_on_each_retrace_and_on_nothing_else(calls, jit):
    probe = Probe(jit)
    for argument in calls + calls:
        before = probe.traces
        lines = probe(argument)
        assert bool(lines) == (0 < before < probe.traces)
        assert all(line.startswith("state.") for line in lines)


def test_the_most_similar_earlier_call_is_the_one_compared():
    probe = Probe()
    probe([X, X, X])
    probe([X[:1], X[:1], X])
    assert probe([X, X, X[:2]]) == ["state.2: shape [4] → [2]"]


@pytest.mark.cpu
def test_settings_and_cleared_caches():
    probe = Probe()
    probe(X)
    with jax.default_matmul_precision("highest"):
        assert probe(X) == ["jax_default_matmul_precision: setting None → highest"]
    probe.step.clear_cache()
    assert "caches were cleared" in probe(X)[0]
    assert probe.traces == 3


def test_other_compiles_are_not_recompiles():
    probe = Probe()
    probe(X)
    assert causes(jax.grad(lambda x: probe.step(x)[0].sum()), X) == []
    assert causes(jax.vmap(probe.step), np.stack([X, X])) == []
    assert causes(jax.jit(lambda x: probe.step(x)), X) == []
    assert probe.traces == 1
    assert causes(jax.vmap(probe.step), np.ones((2, 3), "f4")) == ["state: shape [4] → [3]"]
    sine = tk.explain_recompiles(jax.jit(lambda x: jnp.sin(x) * 3))
    with jax.disable_jit():
        assert causes(sine, np.ones(11)) == causes(sine, np.ones(13)) == []


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
@pytest.mark.parametrize("wrap", [lambda f: f, tk.explain_recompiles])
def test_what_a_callback_compiles_is_not_a_recompile(jit, wrap):
    def callback(x):
        wrap(jax.jit(lambda y: y + 1))(X)

    step = tk.explain_recompiles(jit(lambda x: jax.debug.callback(callback, x)))
    assert [causes(step, X) for _ in range(3)] == [[]] * 3
    assert causes(step, X[:1]) == ["x: shape [4] → [1]"]
    jax.effects_barrier()


@pytest.mark.parametrize("inner", [lambda f: f, lambda f: lambda x: jax.jvp(f, (x,), (x,))])
def test_a_new_batch_size_under_vmap(inner):
    step = tk.explain_recompiles(jax.jit(lambda x: x * 2))
    step(X)
    lines = [causes(jax.vmap(inner(step)), np.stack([X] * n)) for n in (2, 3, 3, 2)]
    assert lines == [[], ["vmap: batch [2] → [3]"], [], []]


def test_a_module_that_the_function_changes():
    def remember(module, x):
        module.last = nnx.Intermediate(x)

    jitted = nnx.jit(remember)
    if not hasattr(jitted, "lower"):  # older Flax gives a plain function
        with pytest.raises(tk.TreeError, match="not a jitted function"):
            tk.explain_recompiles(jitted)
        return
    step, module = tk.explain_recompiles(jitted), nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    first, second, third = (causes(step, module, jnp.ones(2)) for _ in range(3))
    assert first == third == []
    assert any(line.startswith("module.last: new") for line in second)
    step = tk.explain_recompiles(nnx.jit(lambda module, n: n, static_argnums=1))
    assert [causes(step, module, n) for n in (1, 2)] == [[], ["n: static 1 → 2"]]


def test_a_compile_in_another_thread_is_not_heard():
    def step(x):
        thread = threading.Thread(target=jax.jit(lambda y: y + 1), args=(X,))
        thread.start()
        thread.join()
        return x

    step.lower = step
    wrapped = tk.explain_recompiles(step)
    assert causes(wrapped, X) == causes(wrapped, X[:1]) == []


def test_a_function_that_was_compiled_before_it_was_wrapped():
    jitted = jax.jit(lambda x: x + 1)
    jitted(X)
    wrapped = tk.explain_recompiles(jitted)
    assert causes(wrapped, X) == []
    assert causes(wrapped, X[:1]) == ["x: shape [4] → [1]"]


@pytest.mark.parametrize(
    "jit",
    [functools.partial(jax.jit, donate_argnums=0), functools.partial(eqx.filter_jit, donate="all")],
)
def test_donation(jit):
    probe = Probe(jit)
    state = {"x": jnp.ones(3), "key": jax.random.key(0)}
    probe(state)
    assert state["x"].is_deleted()
    assert probe({"x": jnp.ones(5), "key": jax.random.key(0)}) == ["state.x: shape [3] → [5]"]


def test_no_argument_is_kept_alive():
    probe = Probe()
    references = []
    for size in (1, 2):
        node = Scaled(jnp.ones(size))
        probe(node)
        references += [weakref.ref(node), weakref.ref(node.x)]
    del node
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_no_static_value_is_kept_alive_but_by_jax():
    values = [Opaque(1), fresh(), Config(activation=Opaque(2))]
    references = [*map(weakref.ref, values), weakref.ref(values[2].activation)]
    signature = Signature(lambda node, config: 0, static_numbers=[1])
    call = record(signature, (Scaled(X, (values[0], [values[1]])), values[2]), {})
    del values
    gc.collect()
    assert call.arguments.nodes
    assert [reference() for reference in references] == [None] * 4


def test_the_warning_points_at_the_call_and_stays_short():
    step = tk.explain_recompiles(jax.jit(lambda tree: 0))
    step([X] * 100)
    assert causes(step, [X[:1]] * 100) == ["tree.0 … 99: shape [4] → [1] (100 times)"]
    with pytest.warns(tk.RecompileWarning, match="and 80 more$") as caught:
        step([np.ones(5 + i, np.float32) for i in range(100)])
    assert caught[0].filename == __file__


def test_odd_arguments_never_break_the_call():
    mute = type("Mute", (), {"__repr__": Hostile.__repr__})
    probe = Probe()
    probe(Scaled(X, mute()))
    assert probe(Scaled(X, mute()))[0].startswith("state.scale: static is a fresh Mute")
    assert "500 levels" in probe(nested(501, lambda tree: [tree]))[0]


def test_it_stands_for_the_function():
    class Model(eqx.Module):
        w: jax.Array

        @tk.explain_recompiles
        @eqx.filter_jit
        def apply(self, x):
            """Scale."""
            return self.w * x

    assert causes(Model(X).apply, X) == []
    assert causes(Model(X[:1]).apply, X) == ["self.w: shape [4] → [1]"]
    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Scale.")
    step = tk.explain_recompiles(jax.jit(lambda x: x + 1))
    assert step.lower(X).compile()(X).tolist() == step(X).tolist() == [2] * 4
    assert tk.explain_recompiles(step) is step
    with pytest.raises(tk.TreeError, match="not a jitted function"):
        tk.explain_recompiles(lambda x: x)


@pytest.mark.parametrize(
    ("before", "after", "is_cause"),
    [
        (("x", None), ("x",), False),
        ((), (None, None), False),
        ((("x",),), ("x",), False),
        (("x", None), (None, "x"), True),
    ],
)
def test_another_spelling_of_a_spec_is_no_cause(before, after, is_cause):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",))
    first, second = (
        jax.device_put(np.ones((4, 4)), jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)))
        for spec in (before, after)
    )
    step = tk.explain_recompiles(jax.jit(lambda a, b: a.sum() + b.sum()))
    step(first, np.ones(2))
    found = causes(step, second, np.ones(3))
    assert [cause[:8] for cause in found] == ["b: shape"] + ["a: shard"] * is_cause
    assert bool(causes(step, first, np.ones(3))) == is_cause  # JAX agrees
