"""Whatever reverb alone refuses or garbles comes back exactly, or is refused by path."""

import collections
import dataclasses

import equinox as eqx
import flax.linen as nn
import hypothesis
import hypothesis.extra.numpy as npst
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import treekit as tk
from tests.replay.common import assert_same_bits, queue, reverb, row, tf
from tests.replay.servers import CODEC, TIMEOUT, read, size, step, write


def through_a_server(serve, tree):
    codec = tk.Codec(tree)
    client = serve(queue(tk.reverb.signature(codec)))
    write(client, [tree, tree], codec)
    return row(read(client, 2, codec), 1)


@pytest.mark.standard_promotion
def test_a_flax_train_state_with_adam(serve):
    model, x = nn.Dense(3, param_dtype=jnp.bfloat16), jnp.ones((2, 4))
    params = model.init(jax.random.key(0), x)

    def create():
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))

    @jax.jit
    def train(state):
        loss = jax.grad(lambda params: (state.apply_fn(params, x) ** 2).sum())
        return state.apply_gradients(grads=loss(state.params))

    state = train(create())
    codec = tk.Codec(state)
    client = serve(queue(tk.reverb.signature(tk.Codec(jax.eval_shape(create)))))
    write(client, [state], codec)
    back = row(read(client, 1, codec), 0)
    assert type(back) is TrainState
    assert type(back.opt_state[0]) is optax.ScaleByAdamState
    assert back.opt_state[0].nu["params"]["kernel"].any()
    assert_same_bits(back, state)
    assert_same_bits(train(back), train(state))


@pytest.mark.standard_promotion
def test_an_nnx_models_state(serve):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(4, 3, rngs=rngs)
            self.norm = nnx.BatchNorm(3, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(self.linear(x)))

    model, x = Model(nnx.Rngs(0)), jnp.arange(8.0).reshape(2, 4)
    model(x)
    graph, state = nnx.split(model)
    back = through_a_server(serve, state)
    assert type(back) is nnx.State
    assert_same_bits(back, state)
    assert_same_bits(nnx.merge(graph, jax.tree.map(jnp.asarray, back))(x), model(x))


def test_an_equinox_mlp(serve):
    mlp = eqx.nn.MLP(4, 2, 8, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    back = through_a_server(serve, mlp)
    assert type(back) is eqx.nn.MLP
    assert back.activation is jax.nn.gelu
    assert_same_bits(back, mlp)


@struct.dataclass
class Record:
    z: np.ndarray
    a: np.ndarray
    units: str = struct.field(pytree_node=False, default="m")


@jax.tree_util.register_pytree_node_class
class Arrayish:
    """reverb alone would take this for an array."""

    def __init__(self, data, scale):
        self.data, self.scale = data, scale

    def __array__(self, dtype=None):
        return self.data * self.scale

    def __len__(self):
        return len(self.data)

    def tree_flatten(self):
        return (self.data, self.scale), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


ONE, TWO = np.float32([1, 1]), np.float32([2, 2])
Backwards = collections.namedtuple("Backwards", "z a")
Renamed = collections.namedtuple("Renamed", ["class", "b"], rename=True)


def nested(depth, wrap=lambda child: {"a": child}):
    tree = ONE
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def every_pattern(dtype):
    patterns = np.arange(256**dtype.dtype.itemsize).astype(f"uint{8 * dtype.dtype.itemsize}")
    return patterns.view(dtype)


TREES = {
    "dataclass": lambda: Record(ONE, TWO),
    "namedtuple": lambda: Backwards(ONE, TWO),
    "ordered dict": lambda: collections.OrderedDict(z=ONE, a=TWO),
    "custom node like an array": lambda: Arrayish(ONE, TWO),
    "function, None and string": lambda: {"f": jnp.tanh, "n": None, "s": "é\0\0", "x": ONE},
    "places kept in a list": lambda: [None, ONE, "text", (), TWO],
    "keys": lambda: (jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")),
    "bfloat16": lambda: every_pattern(jnp.bfloat16),
    "float16": lambda: every_pattern(jnp.float16),
    "float8": lambda: (every_pattern(jnp.float8_e4m3fn), every_pattern(jnp.float8_e5m2)),
    "int4": lambda: (np.arange(-8, 8).astype(jnp.int4), np.arange(16).astype(jnp.uint4)),
    "64 bits": lambda: (np.uint64(2**64 - 1), np.int64(2**62 + 1), np.complex128(0.1 + 0.2j)),
    "integer keys": lambda: {10: ONE, 9: TWO},
    "tuple keys": lambda: {(1, 2): ONE, (0, "x"): TWO},
    "odd keys": lambda: {"": ONE, "a/b": TWO, "é\0": -ONE, "Z": -TWO},
    "frozen dict": lambda: FrozenDict({"z": ONE, "a": {"b": TWO}}),
    "underscore field": lambda: Renamed(ONE, TWO),
    "eleven in a tuple": lambda: tuple(np.float32(number) for number in range(11)),
    "bare scalar": lambda: np.float32(3),
    "empty array": lambda: {"none": np.zeros((0, 3), np.float32), "x": ONE},
    "transposed": lambda: np.arange(6).reshape(2, 3).T,
    "deepest dicts": lambda: {"a": nested(30), "b": (nested(30),)},
    "deepest tuples": lambda: nested(47, lambda child: (child,)),
}


@pytest.mark.parametrize("name", TREES)
def test_round_trip(serve, name):
    tree = TREES[name]()
    assert_same_bits(through_a_server(serve, tree), tree)


def test_a_big_endian_array_keeps_its_values(serve):
    assert through_a_server(serve, np.array([1.5, -2], ">f4")).tolist() == [1.5, -2]


def test_python_numbers_fit_a_32_bit_signature(serve):
    back = through_a_server(serve, {"discount": 1.0, "count": 7, "done": True})
    assert_same_bits(back, {"discount": np.float32(1), "count": np.int32(7), "done": np.True_})


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        ({"a": nested(32)}, ("a",) * 31),
        (nested(48, lambda child: (child,)), (0,) * 47),
        ({"x": {"\ud800": ONE}}, ("x", "\ud800")),
        ({"names": np.array(["a", "b"])}, ("names",)),
    ],
    ids=["33 dicts", "48 tuples", "surrogate", "array of strings"],
)
def test_what_no_table_can_hold_is_refused_by_path(tree, path):
    with pytest.raises(tk.TreeError) as caught:
        tk.reverb.signature(tk.Codec(tree))
    assert caught.value.path == path


def test_a_string_that_changes_is_refused_before_anything_is_written(serve):
    codec = tk.Codec({"task": "reach", "x": ONE})
    client = serve(queue(tk.reverb.signature(codec)))
    with pytest.raises(tk.TreeError, match=r"task: .*'push'"):
        write(client, [{"task": "push", "x": ONE}], codec)
    assert size(client) == 0


Pair = jax.tree_util.register_dataclass(
    dataclasses.make_dataclass("Pair", ["z", "a"]), ["z", "a"], []
)
DTYPES = npst.boolean_dtypes() | st.one_of(
    make(endianness="=")
    for make in (
        npst.integer_dtypes,
        npst.unsigned_integer_dtypes,
        npst.floating_dtypes,
        npst.complex_number_dtypes,
    )
)
ARRAYS = npst.arrays(DTYPES, npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
GENERATED = st.recursive(
    ARRAYS | st.none(),
    lambda children: st.one_of(
        st.lists(children, max_size=3),
        st.dictionaries(st.text(max_size=2), children, max_size=3),
        st.dictionaries(st.integers(0, 12), children, max_size=3),
        st.builds(Pair, children, children),
        st.builds(Backwards, children, children),
    ),
    max_leaves=6,
)


@hypothesis.given(st.tuples(GENERATED, ARRAYS), st.integers(1, 3))
def test_generated_trees_round_trip_as_sequences(serve, tree, length):
    codec = tk.Codec(tree)
    client = serve(queue(tk.reverb.signature(codec, length)))
    write(client, [tree] * length, codec, length=length)
    assert_same_bits(row(read(client, 1, codec), (0, length - 1)), tree)
    serve.stop()


def test_the_codec_serves_reverbs_own_writer_and_dataset(serve):
    client = serve(queue(jax.tree.map(lambda s: tf.TensorSpec(s.shape, s.dtype), CODEC.spec)))
    with client.trajectory_writer(1) as writer:
        for number in range(4):
            writer.append(CODEC.encode(step(number)))
            writer.create_item("table", 1.0, {k: v[-1] for k, v in writer.history.items()})
    dataset = reverb.TrajectoryDataset.from_table_signature(
        client.server_address, "table", 4, max_samples=4, rate_limiter_timeout_ms=1000 * TIMEOUT
    )
    wire = next(dataset.batch(4).as_numpy_iterator()).data
    batch = CODEC.decode(wire)
    assert batch.z[:, 0].tolist() == (-batch.a[:, 0]).tolist() == [0, 1, 2, 3]
    assert batch.z is wire["z"]


def test_decode_copies_no_array():
    codec = tk.Codec({"half": jnp.zeros(4, jnp.bfloat16), "frame": np.zeros((8, 8), np.uint8)})
    wire = {"half": np.ones((2, 4), np.uint16), "frame": np.ones((2, 8, 8), np.uint8)}
    for array in wire.values():
        array.setflags(write=False)
    assert all(np.shares_memory(leaf, wire[name]) for name, leaf in codec.decode(wire).items())


def test_client_insert_and_sample_add_a_time_axis_that_decodes(serve):
    client = serve(queue(tk.reverb.signature(CODEC)))
    client.insert(CODEC.encode(step(5)), {"table": 1.0})
    (sample,) = client.sample("table", emit_timesteps=False, unpack_as_table_signature=True)
    back = CODEC.decode(sample.data)
    assert (back.z.tolist(), back.a.tolist()) == ([[5] * 3], [[-5] * 3])
