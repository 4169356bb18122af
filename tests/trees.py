"""Generated and real trees, and an equality that owes nothing to treekit."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

import attrs
import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx, struct
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from hypothesis import strategies as st


@jax.tree_util.register_pytree_node_class
class Keyless:
    def __init__(self, items, tag):
        self.items, self.tag = list(items), tag

    def tree_flatten(self):
        return self.items, self.tag

    @classmethod
    def tree_unflatten(cls, tag, items):
        return cls(items, tag)


@jax.tree_util.register_pytree_with_keys_class
class Keyed:
    def __init__(self, first, second, tag="keyed"):
        self.first, self.second, self.tag = first, second, tag

    def tree_flatten_with_keys(self):
        key = jax.tree_util.GetAttrKey
        return [(key("second"), self.second), (key("first"), self.first)], self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*reversed(list(children)), tag)


@struct.dataclass
class Scaled:
    x: object
    scale: object = struct.field(pytree_node=False, default=1)


@functools.cache
def record_class(flavour, fields):
    """A class with these fields, made the way that `flavour`'s users make one."""
    body = {"__annotations__": dict.fromkeys(fields, object), "__module__": __name__}
    if flavour == "namedtuple":
        return collections.namedtuple("Tuple", fields)
    if flavour == "attrs":
        return attrs.make_class("Attrs", list(fields), slots=True, frozen=True)
    if flavour == "dataclass":
        return dataclasses.make_dataclass("Plain", fields, frozen=True)
    if flavour == "chex":
        return chex.dataclass(type("Chex", (), body))
    body["__annotations__"]["tag"] = str
    if flavour == "flax":
        body["tag"] = struct.field(pytree_node=False, default="flax")
        return struct.dataclass(type("Struct", (), body))
    if flavour == "equinox":
        body["tag"] = eqx.field(static=True, default="equinox")
        return type(eqx.Module)("Module", (eqx.Module,), body)
    cls = dataclasses.dataclass(type("Registered", (), body | {"tag": "registered"}))
    return jax.tree_util.register_dataclass(cls, list(reversed(fields)), ["tag"])


JAX_FLAVOURS = ("namedtuple", "chex", "flax", "equinox", "registered")
_names = st.sampled_from(["w", "b", "obs", "z", "a"])


def trees(leaves, only_jax=False, max_leaves=8):
    """Trees of every sort of container; with `only_jax`, of those that JAX opens."""
    flavours = JAX_FLAVOURS if only_jax else (*JAX_FLAVOURS, "attrs", "dataclass")

    def containers(children):
        items = st.lists(children, max_size=3)
        named = st.dictionaries(_names, children, max_size=3)
        options = [
            items,
            items.map(tuple),
            named,
            named.map(collections.OrderedDict),
            named.map(lambda d: collections.defaultdict(list, sorted(d.items()))),
            st.dictionaries(_names, leaves, max_size=2).map(FrozenDict),
            st.dictionaries(st.integers(0, 11), children, max_size=3),
            st.builds(Keyless, items, st.integers(0, 2)),
            st.builds(Keyed, children, children),
            st.builds(_record, st.sampled_from(flavours), named.filter(bool)),
        ]
        options += options[-1:] * 3
        if not only_jax:
            options.append(st.dictionaries(st.integers(0, 2) | _names, children, max_size=3))
            options.append(items.map(collections.deque))
        return st.one_of(options)

    return st.recursive(st.one_of(leaves, leaves, st.none()), containers, max_leaves=max_leaves)


def _record(flavour, values):
    return record_class(flavour, tuple(values))(**values)


PLAIN_DTYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "float16", "float32"]
ALL_DTYPES = [
    *PLAIN_DTYPES,
    "complex64",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int4",
    "uint4",
]
SHAPES = [(), (0,), (3,), (2, 2), (2, 0, 1)]


@st.composite
def any_bits(draw, dtypes=ALL_DTYPES, shapes=SHAPES):
    """A NumPy array of arbitrary bits, so with NaN payloads, subnormals and -0.0."""
    dtype, shape = jnp.dtype(draw(st.sampled_from(dtypes))), draw(st.sampled_from(shapes))
    size = int(np.prod(shape)) * dtype.itemsize
    byte = st.sampled_from([0, 1, 0x7F, 0x80, 0x81, 0xFF]) | st.integers(0, 255)
    raw = np.array(draw(st.lists(byte, min_size=size, max_size=size)), np.uint8)
    raw &= {"bool": 1, "int4": 15, "uint4": 15}.get(dtype.name, 255)
    return raw.view(dtype).reshape(shape)


def prng_keys():
    def make(seed, impl, count):
        key = jax.random.key(seed, impl=impl)
        return jax.random.split(key, count) if count else key

    return st.builds(
        make, st.integers(0, 9), st.sampled_from(["threefry2x32", "rbg"]), st.sampled_from([0, 2])
    )


def bits(array):
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return (array.astype(np.int8) if "int4" in array.dtype.name else array).tobytes()


def contents(tree):
    """Nested tuples that are equal only for the same classes, keys and bits."""
    if isinstance(tree, (np.ndarray, np.generic, jax.Array)):
        return str(tree.dtype), tree.shape, bits(tree)
    if dataclasses.is_dataclass(tree) or attrs.has(type(tree)):
        fields = attrs.fields(type(tree)) if attrs.has(type(tree)) else dataclasses.fields(tree)
        return type(tree), [(field.name, contents(getattr(tree, field.name))) for field in fields]
    if isinstance(tree, (Keyed, Keyless)):
        return type(tree), contents(vars(tree))
    if isinstance(tree, Mapping):
        items = [(repr(key), contents(value)) for key, value in tree.items()]
        return type(tree), sorted(items) if isinstance(tree, FrozenDict) else items
    if isinstance(tree, (list, tuple, collections.deque)):
        return type(tree), list(map(contents, tree))
    return type(tree), tree


def assert_same_leaves(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    assert contents(jax.tree.leaves(left)) == contents(jax.tree.leaves(right))


def train_state():
    model = linen.Dense(3)
    params = model.init(jax.random.key(0), jnp.ones((1, 2)))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
    return state.replace(step=jnp.int32(0))


def mlp():
    return eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))


def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), jax.nn.relu, nnx.BatchNorm(3, rngs=rngs))


def nnx_variable():
    """A parameter as `nnx.state` holds it, which is a pytree in every version of Flax."""
    return nnx.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))["bias"]


@functools.cache
def real_trees():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = {
            "train_state": train_state(),
            "equinox": mlp(),
            "nnx_state": nnx.state(nnx_model()),
            "optax": optax.inject_hyperparams(optax.adamw)(0.1).init({"w": jnp.ones(2)}),
            "nnx_model": nnx_model(),
        }
    if jax.tree_util.all_leaves([found["nnx_model"]]):  # modules are pytrees from Flax 0.11 on
        found["nnx_model"] = nnx.split(found["nnx_model"])
    return found


REAL = ["train_state", "equinox", "nnx_state", "optax", "nnx_model"]
