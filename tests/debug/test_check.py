"""Each verdict is held against the real tool, in both directions."""

import collections
import copy
import dataclasses
import enum
import types
import warnings

import attrs
import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tree as dm_tree
from flax import nnx
from flax.training.train_state import TrainState

import treekit as tk
from tests.debug.trees import (
    Custom,
    Elementwise,
    Hostile,
    Layer,
    Mutable,
    Opaque,
    Picky,
    Plain,
    Point,
    Scaled,
    cyclic,
    nested,
    sharded,
)
from tests.support import require, run_code
from treekit.ragged import Ragged

X = np.float32([1, 2])
Y = np.float32([3, 4])
Underscored = collections.namedtuple("Underscored", ["def"], rename=True)


@attrs.define
class Attrs:
    x: object


class DictSubclass(dict):
    pass


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(**items)
        self.name = name


class Level(enum.IntEnum):
    LOW = 1


class Convertible:
    def __jax_array__(self):
        return jnp.asarray(X)


@jax.tree_util.register_pytree_node_class
class Sized(Custom):
    def __array__(self, *args, **kwargs):
        return self.x


@jax.tree_util.register_pytree_node_class
class Doubling(Custom):
    def __init__(self, x, data=None):
        super().__init__(x * 2, data)


@jax.tree_util.register_pytree_node_class
class Forgetful(Custom):
    def tree_flatten(self):
        return (self.x,), None


@jax.tree_util.register_pytree_node_class
class Unbuildable(Custom):
    @classmethod
    def tree_unflatten(cls, data, children):
        return cls()


@jax.tree_util.register_pytree_node_class
class Unflattenable(Custom):
    def tree_flatten(self):
        raise KeyError("oops")


@jax.tree_util.register_pytree_node_class
class DictData(Custom):
    """As JAX's own guide writes it: the dict is new each time, so no one can change it."""

    def tree_flatten(self):
        return (self.x,), {"data": self.data}

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(*children, **data)


@jax.tree_util.register_pytree_node_class
class FreshData(Custom):
    def tree_flatten(self):
        return (self.x,), Opaque(1)

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(*children)


@jax.tree_util.register_pytree_node_class
class OnHost(Custom):
    def __init__(self, x, data=None):
        super().__init__(np.asarray(x), data)


@jax.tree_util.register_pytree_node_class
class Private(Custom):
    def __init__(self, x, data=None, scale=1.0):
        super().__init__(x, data)
        self._scale, self._token, self._cache = scale, object(), {}


@jax.tree_util.register_pytree_node_class
class Slotted(Custom):
    __slots__ = ("scale",)

    def __init__(self, x, data=None, scale=1.0):
        super().__init__(x, data)
        self.scale = scale


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


def on(device):
    return jax.device_put(X, jax.devices("cpu")[device])


# Each case is made anew for each use, as a training loop would.
CASES = {
    "arrays": lambda: {"b": X, "a": [jnp.asarray(Y), (np.int32(1), np.bool_(True))]},
    "empty containers": lambda: {"a": X, "b": {}, "c": ()},
    "bare array": lambda: X,
    "namedtuple": lambda: Point(X, Y),
    "renamed field": lambda: Underscored(X),
    "None": lambda: {"a": X, "b": None},
    "sorted OrderedDict": lambda: collections.OrderedDict(a=X, b=Y),
    "unsorted OrderedDict": lambda: collections.OrderedDict(b=X, a=Y),
    "defaultdict": lambda: collections.defaultdict(list, b=X, a=Y),
    "deque": lambda: collections.deque([X]),
    "dict subclass": lambda: DictSubclass(a=X),
    "dict subclass with a constructor": lambda: Named("n", a=X),
    "FrozenDict": lambda: flax.core.FrozenDict(a=X),
    "mapping proxy": lambda: types.MappingProxyType({"a": X}),
    "integer keys": lambda: {0: X, 1: Y},
    "tuple keys": lambda: {("a", "b"): X},
    "mixed keys": lambda: {5: X, "hi": Y},
    "dataclass": lambda: [Plain(X)],
    "attrs": lambda: [Attrs(X)],
    "registered dataclass": lambda: [Scaled(X, ("a", 1))],
    "picky constructor": lambda: [Picky(X)],
    "custom node": lambda: [Custom(X, "a")],
    "custom node with __array__": lambda: [Sized(X)],
    "opaque object": lambda: [Opaque(X)],
    "function": lambda: [X, abs],
    "string": lambda: [X, "a"],
    "bytes": lambda: [b"a"],
    "bytes that end in NUL": lambda: [b"a\0"],
    "array of strings": lambda: [np.array(["a"])],
    "dates": lambda: [np.zeros(1, "M8[s]")],
    "Python int": lambda: [1],
    "Python float": lambda: [0.5],
    "Python bool": lambda: [True],
    "IntEnum": lambda: [Level.LOW],
    "huge int": lambda: [2**31],
    "huge float": lambda: [1e300],
    "int64 that fits": lambda: [np.int64([5])],
    "int64 that doesn't": lambda: [np.int64([2**40 + 1])],
    "float64 that fits": lambda: [np.float64([0.5, np.nan])],
    "float64 that doesn't": lambda: [np.float64([0.1])],
    "float16 and complex": lambda: [X.astype(np.float16), X.astype(np.complex64)],
    "bfloat16": lambda: [X.astype(jnp.bfloat16)],
    "float8": lambda: [X.astype(jnp.float8_e4m3fn)],
    "typed key": lambda: [jax.random.key(0)],
    "legacy key": lambda: [jax.random.PRNGKey(0)],
    "big-endian": lambda: [X.astype(">f4")],
    "transposed": lambda: [np.stack([X, Y]).T],
    "masked": lambda: [np.ma.array(X, mask=[0, 1])],
    "deleted": lambda: [deleted()],
}
JIT_CASES = {
    "int4": lambda: [X.astype(jnp.int4)],
    "ShapeDtypeStruct": lambda: [jax.ShapeDtypeStruct((), np.float32)],
    "__jax_array__": lambda: [Convertible()],
    "one device": lambda: [on(1), on(1), jnp.ones(2)],
    "two devices": lambda: [on(0), on(1)],
    "one mesh": lambda: [sharded(X, "data"), sharded(X)],
    "a mesh and a device": lambda: [sharded(X, "data"), on(0)],
    "static array": lambda: Scaled(X, np.ones(2)),
    "static array in a tuple": lambda: Custom(X, (1, jnp.ones(2))),
    "static whose == is an array": lambda: Scaled(X, Elementwise(1)),
    "static data in a new dict": lambda: DictData(X, 1),
    "static data that is new each time": lambda: FreshData(X),
    "constructor that changes a child": lambda: Doubling(X),
    "attribute that isn't flattened": lambda: Forgetful(X, "lost"),
    "constructor that calls NumPy": lambda: OnHost(X),
    "private attribute at its default": lambda: Private(X),
    "NNX attention": lambda: nnx.MultiHeadAttention(1, 2, rngs=nnx.Rngs(0), decode=False),
    "time in seconds": lambda: [1766000001.0],
    "tiny float": lambda: [1e-50],
    "tiny imaginary part": lambda: [1 + 1e-50j],
    "unflatten that raises": lambda: Unbuildable(X),
    "flatten that raises": lambda: Unflattenable(X),
    "Equinox layer": lambda: eqx.nn.Conv2d(1, 1, 1, key=jax.random.key(0)),
    "Equinox MLP": lambda: eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0)),
    "NNX state": lambda: nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0))),
    "NNX module": lambda: nnx.Linear(1, 1, rngs=nnx.Rngs(0)),
    "optax state": lambda: optax.adam(0.1).init({"w": X}),
    "Partial": lambda: jax.tree_util.Partial(jnp.add, X),
    "Ragged": lambda: Ragged.from_rows([X, Y]),
}
REVERB_CASES = {
    "int4": JIT_CASES["int4"],
    "no leaves": dict,
    **{
        f"{dicts} dicts and {tuples} tuples around {leaf.shape}": (
            lambda d=dicts, t=tuples, leaf=leaf: nested(d, leaf=nested(t, lambda x: (x,), leaf))
        )
        for dicts, tuples in [(31, 1), (32, 0), (33, 0), (31, 2), (0, 47), (0, 48)]
        for leaf in (X, X[0])
    },
}


def same_leaves(ours, theirs):
    def plain(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", bool), jax.dtypes.prng_key)
        leaf = leaf.__jax_array__() if isinstance(leaf, Convertible) else leaf
        return repr(np.asanyarray(jax.random.key_data(leaf) if is_key else leaf).tolist())

    return list(map(plain, ours)) == list(map(plain, theirs))


def jit_is_right(make):
    """It takes two such trees, traces once, and gives back what it was given."""
    traces = []
    identity = jax.jit(lambda tree: traces.append(1) or tree)
    identity(make())
    tree = make()
    result = identity(tree)
    return (
        len(traces) == 1
        and (not isinstance(tree, Custom) or tree.data == result.data)
        and same_leaves(jax.tree.leaves(tree), jax.tree.leaves(result))
    )


def dm_tree_is_right(make):
    """It finds the arrays that are there, in JAX's order, and rebuilds the tree around them."""
    tree = make()
    leaves = [node.value for node in tk.walk(tree) if node.is_leaf]
    rebuilt = dm_tree.map_structure(lambda leaf: leaf, tree)
    return (
        list(map(id, dm_tree.flatten(tree))) == list(map(id, leaves))
        and not any(isinstance(leaf, Opaque) for leaf in leaves)
        and type(rebuilt) is type(tree)
        and not tk.diff(rebuilt, tree)
    )


def reverb_is_right(make):
    """A table with the signature that JAX's dtypes give takes it, and gives the same back."""
    reverb, tf = require("reverb"), require("tensorflow")
    step = make()

    def spec(leaf):
        array = jnp.asarray(leaf) if isinstance(leaf, (int, float)) else np.asarray(leaf)
        return tf.TensorSpec(array.shape, tf.as_dtype(array.dtype.newbyteorder("=")))

    table = reverb.Table.queue("queue", 1, signature=dm_tree.map_structure(spec, step))
    server = reverb.Server([table])
    try:
        client = reverb.Client(f"localhost:{server.port}")
        with client.trajectory_writer(1) as writer:
            writer.append(step)
            writer.create_item("queue", 1, dm_tree.map_structure(lambda c: c[-1], writer.history))
            writer.flush(timeout_ms=10_000)
        sample = next(client.sample("queue", emit_timesteps=False, unpack_as_table_signature=True))
    finally:
        server.stop()
    dm_tree.assert_same_structure(sample.data, step, check_types=False)
    sent = [np.array(x, object) if type(x) is bytes else x for x in dm_tree.flatten(step)]
    return (
        same_leaves(sent, dm_tree.flatten(sample.data))
        and not any(isinstance(leaf, Custom) for leaf in sent)
        and not getattr(step, "name", None)
    )


def agree(target, is_right, make):
    problems = tk.check(make(), target)
    with warnings.catch_warnings(action="ignore"):
        try:
            outcome = is_right(make)
        except Exception as error:
            outcome = error
    assert (outcome is True) == (problems == []), (outcome, problems)
    assert all(problem.message and problem.remedy for problem in problems)


@pytest.mark.parametrize("name", CASES | JIT_CASES)
def test_against_jit(name):
    agree("jit", jit_is_right, (CASES | JIT_CASES)[name])


@pytest.mark.parametrize("name", CASES)
def test_against_dm_tree(name):
    agree("dm-tree", dm_tree_is_right, CASES[name])


@pytest.mark.parametrize("name", CASES | REVERB_CASES)
def test_against_reverb(name):
    require("reverb")
    agree("reverb", reverb_is_right, (CASES | REVERB_CASES)[name])


def paths(tree, target="jit"):
    return [str(problem.path) for problem in tk.check(tree, target)]


@pytest.mark.parametrize(
    ("static", "change", "read"),
    [
        ([1], lambda s: s.append(2), len),
        ((0, {"n": 1}), lambda s: s[1].update(n=2), lambda s: s[1]["n"]),
        (Opaque(1), lambda s: setattr(s, "x", 2), lambda s: s.x),
        (Plain(1), lambda s: setattr(s, "x", 2), lambda s: s.x),
    ],
)
def test_a_mutable_static_field_is_named_and_does_go_stale(static, change, read):
    node = Scaled(X, copy.deepcopy(static))
    assert paths({"node": node, "custom": Custom(X, node.scale)}) == ["custom.data", "node.scale"]
    peek = jax.jit(lambda node: read(node.scale))
    peek(node)
    change(node.scale)
    assert (peek(node), read(node.scale)) == (1, 2)


@pytest.mark.parametrize(("cls", "name"), [(Private, "_scale"), (Slotted, "scale")])
def test_a_private_attribute_or_a_slot_that_jit_resets(cls, name):
    node = cls(X, scale=5.0)
    node._cache = {"filled": 1}
    assert paths(node) == [name]
    assert jax.jit(lambda node: getattr(node, name))(node) == 1


def test_ordinary_floats_are_not_problems():
    assert paths([0.1, 1 / 3, np.pi, 1e-8, 1e12, -1e30, 0.0, np.inf, np.nan, 0.1j, 2.0**40]) == []


def test_static_fields_that_are_safe():
    frozen = dataclasses.make_dataclass("Config", ["sizes"], frozen=True)((1, 2))
    sharding = sharded(X, "data").sharding
    safe = frozen, Level.LOW, jnp.float32, np.dtype("f4"), jax.nn.relu, optax.adam(0.1), sharding
    assert paths(Layer(X, None, (*safe, sharding.mesh, flax.core.FrozenDict(a=1)))) == []


def test_a_mutable_record_met_twice_comes_back_as_two():
    record, frozen = Mutable(Mutable(X)), Layer(X, None)
    assert paths([record, record, frozen, frozen]) == ["1"]
    first, second = jax.jit(lambda pair: pair)([record, record])
    assert first is not second


def test_every_problem_is_reported_at_once_with_its_path():
    tree = {"a": Plain("text"), "b": Scaled(X, np.ones(2)), "c": cyclic(), "d": X}
    assert paths(tree) == ["a", "a.x", "b.scale", "c.a.1"]
    assert paths(tree, "dm-tree") == ["a", "b", "c.a.1"]
    assert paths(tree, "reverb") == ["a", "a.x", "b", "c.a.0", "c.a.1"]


def test_the_remedies_work():
    tree = {"model": Layer(X.astype(jnp.bfloat16)), "order": collections.OrderedDict(b=1, a=2)}
    assert paths(tree, "dm-tree")
    assert not paths(tk.to_builtins(tree), "dm-tree")
    assert not paths(tk.Codec(tree).encode(tree), "reverb")
    assert not paths(tk.Codec(tree).spec, "reverb")


@pytest.mark.parametrize("target", ["jit", "reverb", "dm-tree"])
def test_hostile_objects_treedefs_and_tracers(target):
    tree = {"\x1b[2J" + "k" * 10**6: Scaled({Hostile(): Hostile()}, Hostile())}
    text = "".join(map(str, tk.check(tree, target)))
    assert "\\x1b[2J" in text
    assert len(text) < 2000
    assert paths(jax.tree.structure({"a": (X, X)}), target) == []
    jax.jit(lambda x: np.testing.assert_equal(len(paths([x], target)), target == "reverb"))(X)


def test_an_unknown_target():
    with pytest.raises(tk.TreeError, match="Did you mean 'dm-tree'"):
        tk.check({}, "dmtree")


@pytest.mark.slow
def test_it_imports_neither_reverb_nor_rich():
    code = """
        import sys, treekit as tk
        print(len(tk.check({"a": None, "b": 1.0}, "reverb")))
        print(*{"reverb", "tensorflow", "rich", "treekit.ragged"} & set(sys.modules))
    """
    assert run_code(code).split() == ["2"]


def test_eval_shape_finds_the_constructor_that_reads_values():
    @jax.tree_util.register_pytree_node_class
    class Positive(Custom):
        def __init__(self, x, data=None):
            assert (x > 0).all()
            super().__init__(x, data)

    assert paths(Positive(X)) == []  # constructors see real values only
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.eval_shape(lambda tree: None, Positive(X))


@pytest.mark.parametrize("static", [optax.MultiSteps(optax.adam(0.1), 4), flax.linen.Dense(2)])
def test_an_optimiser_or_a_linen_module_may_be_static(static):
    state = TrainState(0, apply_fn=None, params=X, tx=static, opt_state=None)
    assert tk.check(state) == []
    assert jax.jit(lambda state: state)(state).tx is static


def test_an_equinox_module_without_static_fields_is_fit():
    assert tk.check(eqx.nn.Dropout(0.5)) == []


def test_an_nnx_model_is_fit_or_its_state_is():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    remedies = [problem.remedy for problem in tk.check(model)]
    assert remedies == ["Pass nnx.state(model) instead."] * jax.tree_util.all_leaves([model])
    assert tk.check(nnx.state(model)) == []


def test_two_meshes_of_one_shape_are_told_apart():
    def on(devices):
        mesh = jax.sharding.Mesh(np.array(devices), ("x",))
        return jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))

    (problem,) = tk.check([on(jax.devices("cpu")[:2]), on(jax.devices("cpu")[2:])])
    assert "on devices [2, 3], and 0 P(x) over x=2 on devices [0, 1]" in problem.message
