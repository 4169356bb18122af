"""`stack` and `unstack` work on whole columns, and reuse structures. One odd tree must show."""

import collections
import dataclasses
import enum
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from treekit._core.compat import enable_x64

Pair = collections.namedtuple("Pair", "first second")
Ordered = collections.OrderedDict
OFTEN = 40  # calls, after which a structure is kept and its loops are unrolled


@struct.dataclass
class Step:
    value: object
    scale: object = struct.field(pytree_node=False, default=1)


@dataclasses.dataclass
class Cell:
    content: object


jax.tree_util.register_dataclass(Cell, ["content"], [])


@dataclasses.dataclass
class Plain:
    content: object


class Phase(enum.IntEnum):
    FIRST = 0
    LAST = 2


class Name(enum.StrEnum):
    A = "a"


def warmed(tree):
    for _ in range(OFTEN):
        tk.unstack(tk.stack([tree, tree]))


@given(
    dtype=st.sampled_from([np.float32, np.int8, bool, np.complex64, jnp.bfloat16, jnp.int4]),
    shape=st.sampled_from([(), (0,), (3,), (2, 3), (9000,)]),
    count=st.integers(1, 4),
    axis=st.sampled_from([0, -1]),
    holders=st.lists(st.sampled_from(["numpy", "jax", "strided", "other"]), min_size=1),
)
def test_columns_stack_as_numpy_stacks_them(dtype, shape, count, axis, holders):
    hold = {
        "numpy": np.copy,
        "jax": jax.device_put,
        "strided": lambda x: np.stack([x, x], -1)[..., 0],
        "other": lambda x: x[()] if not x.ndim else np.array(x, order="F"),
    }
    values = np.random.default_rng(0).integers(0, 7, (count, *shape)).astype(np.int8).astype(dtype)
    used = [holders[i % len(holders)] for i in range(count)]
    stacked = tk.stack([{"x": hold[name](values[i, ...])} for i, name in enumerate(used)], axis)
    expected = np.moveaxis(values, 0, axis)
    assert isinstance(stacked["x"], jax.Array) == ("jax" in used)
    assert (stacked["x"].dtype, stacked["x"].shape) == (expected.dtype, expected.shape)
    assert np.asarray(stacked["x"]).tobytes() == expected.tobytes()
    rows = [tree["x"] for tree in tk.unstack(stacked, axis)]
    assert {(type(x), x.shape) for x in rows} == {(type(stacked["x"]), shape)}
    assert {x.dtype for x in rows} == {values.dtype}
    assert b"".join(np.asarray(x).tobytes() for x in rows) == values.tobytes()


def with_extra(node):
    object.__setattr__(node, "extra", 3)
    return node


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (ONES, np.ones(2), r"float64\[2\] can't be stacked"),
        (ONES, ONES[:1], r"float32\[1\] can't be stacked"),
        (ONES, [1.0, 1.0], "unexpected"),
        (jnp.ones(2), jnp.ones((1, 2)), "can't be stacked"),
        (jnp.ones(2), deleted(), "deleted"),
        (jnp.ones(2), np.ma.array(ONES), "mask"),
        (np.float32(1), 1766000001.0, "whole units"),
        (np.int8(1), 0.5, "can't be stacked"),
        (1, 2**31, "can't be stacked"),
        (0.5, 2**24 + 1, "can't be stacked"),
        (1, 2**70, "can't be stacked"),
        (Step(ONES, 1), Step(ONES, True), "static field is True"),
        (Pair(1, 2), (1, 2), "this is a tuple"),
        ({"a": 1}, {"b": 1}, "unexpected"),
        ({1: 1}, {1.0: 1}, "unexpected"),
        (Plain(1), with_extra(Plain(1)), "attribute"),
        ((1, 2), (1, 2, 3), "unexpected"),
    ],
)
def test_one_odd_tree_among_many_is_named(usual, odd, message):
    with pytest.raises(tk.TreeError, match=f"in tree 70, .*{message}"):
        tk.stack([*[usual] * 70, odd, usual])


def test_numbers_of_several_classes():
    assert tk.stack([True, 2, 0.5, Phase.LAST]).tolist() == [1, 2, 0.5, 2]
    assert tk.stack([0.0, np.int64(1), 2**60 + 1, 2.0]).tolist() == [0, 1, 2**60 + 1, 2]
    assert tk.stack([0, jnp.bfloat16(1.5), 0.5]).tolist() == [0, 1.5, 0.5]
    swapped = np.arange(2, dtype=">f4")
    assert tk.stack([jnp.ones(2), swapped]).tolist() == tk.stack([ONES, swapped]).tolist()
    assert tk.stack(pickle.loads(pickle.dumps([swapped] * 2))).dtype.isnative


def test_weak_types_keys_and_devices_come_back():
    device = jax.devices("cpu")[1]
    tree = {"weak": jnp.asarray(1.0), "key": jax.random.key(3), "at": jax.device_put(ONES, device)}
    tree["free"] = jnp.ones(2)
    stacked = tk.stack([tree] * 3)
    for back in stacked, *tk.unstack(stacked):
        assert back["weak"].weak_type
        assert back["at"].devices() == {device}
        assert (back["free"] + back["at"]).devices() == {device}
        assert (back["key"] == tree["key"]).all()
    assert not tk.stack([tree["weak"], jnp.ones(())]).weak_type


@pytest.mark.cpu
def test_a_stream_of_new_lengths_compiles_once(caplog):
    step = jax.device_put({"x": np.ones(5, np.float32), "n": np.int32(1)})
    step["key"] = jax.random.key(0)
    tk.unstack(tk.stack([step]))
    with jax.log_compiles():
        for length in range(2, 50, 7):
            assert len(tk.unstack(tk.stack([step] * length))) == length
        for length in [*range(50, 60)] * 20:  # nor does it once they recur
            tk.stack([step["x"]] * length)
    assert "Compiling" not in caplog.text


def test_many_traced_rows():
    rows = [jnp.full(2, i) for i in range(40)]
    assert jax.jit(tk.stack, static_argnums=1)(rows, 1).tolist() == [list(range(40))] * 2


@pytest.mark.parametrize(
    ("usual", "other", "detail"),
    [
        ({"a": 1, "b": 1}, {"b": 1, "a": 1}, list),
        ({"a": 1}, {Name.A: 1}, lambda tree: type(*tree)),
        ({1: 1}, {True: 1}, lambda tree: type(*tree)),
        (Step(1, 1), Step(1, 1.0), lambda tree: type(tree.scale)),
        (Step(1, [1]), Step(1, [2]), lambda tree: tree.scale),
        (*(Step(1, lambda: 0) for _ in range(2)), lambda tree: tree.scale),
        (Step(1), with_extra(Step(1)), lambda tree: tree.extra),
        (Plain(1), with_extra(Plain(1)), lambda tree: tree.extra),
        (Ordered(a=1, b=1), Ordered(b=1, a=1), list),
        (Ordered(a=1), with_extra(Ordered(a=1)), lambda tree: tree.extra),
        ([1], [Pair(1, 2)], lambda tree: type(tree[0])),
        ([Cell(1.0), Cell(1.0)], [Cell(1.0)] * 2, lambda tree: tree[0] is tree[1]),
    ],
)
def test_a_structure_that_was_used_often_is_not_taken_for_another(usual, other, detail):
    warmed(usual)
    assert detail(tk.stack([other, other])) == detail(other)


def test_mutation_and_registration_between_calls_are_seen():
    tree = Step(ONES, [1])
    warmed(tree)
    tree.scale.append(2)
    tk.stack([tree]).scale.append(3)
    assert tk.stack([tree]).scale == [1, 2]

    class Late:
        def __init__(self, value):
            self.value = value

    late, pair = [ONES, Late(1)], collections.namedtuple("Late", "a b")(ONES, 1)
    warmed(late)
    warmed(pair)
    warmed(record := dataclasses.make_dataclass("Late", ["a", "b"])(ONES, 1))
    jax.tree_util.register_dataclass(type(record), ["a"], ["b"])
    assert tk.stack([record] * 2).b == 1
    register = jax.tree_util.register_pytree_node
    register(Late, lambda x: ([x.value], None), lambda _, xs: Late(*xs))
    register(type(pair), lambda x: ([x.a], x.b), lambda b, xs: type(pair)(*xs, b))
    assert tk.stack([late] * 2)[1].value.tolist() == [1, 1]
    assert tk.stack([pair] * 2).b == 1


def test_no_array_is_kept_alive():
    array = np.ones(2)
    alive = weakref.ref(array)
    warmed(Step(array))
    warmed(Step(ONES, lambda array=array: array))
    del array
    gc.collect()
    assert alive() is None


def test_a_constructor_with_code_of_its_own_still_runs():
    calls = []

    @dataclasses.dataclass
    class Counted:
        content: object

        def __init__(self, content):
            self.content = content
            calls.append(content)

    jax.tree_util.register_dataclass(Counted, ["content"], [])
    batch = Counted(np.arange(3 * OFTEN))
    calls.clear()
    assert [tree.content for tree in tk.unstack(batch)] == calls == list(range(3 * OFTEN))
    assert vars(tk.unstack(Step(batch.content, "s"))[-1]) == vars(Step(3 * OFTEN - 1, "s"))


@pytest.mark.parametrize("dtype", [np.int16, object, "U3", jnp.bfloat16])
def test_the_rows_of_a_long_vector_are_views(dtype):
    vector = np.arange(40).astype(dtype)[::-2]
    rows = tk.unstack(vector)
    assert [(row.shape, row.item()) for row in rows] == [((), x) for x in vector.tolist()]
    rows[0][...] = rows[1]
    assert vector[0] == vector[1]
    assert len(tk.unstack(np.broadcast_to(vector[:1], 20))) == 20


def test_rows_are_jax_arrays_whatever_the_settings():
    batch = jnp.ones((3, 7))
    for setting in jax.disable_jit(), jax.transfer_guard("disallow"):
        with setting:
            assert isinstance(tk.unstack(batch)[0], jax.Array)


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no current mesh")
@pytest.mark.cpu
def test_a_current_mesh_changes_nothing_as_a_loop_warms_up():
    tree = [jax.device_put(np.ones(11, np.float32), jax.devices("cpu")[1])]
    free = [jnp.ones(11)]
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        for each in tree, free:
            assert len({tk.stack([each] * 2)[0].sharding for _ in range(OFTEN)}) == 1
            assert len({tk.ravel(each)[0].sharding for _ in range(300)}) == 1
            assert tk.unstack(tk.stack([each]))[0][0].tolist() == [1] * 11


def test_wide_arrays_keep_their_bits_after_the_block_that_made_them():
    values = {"count": np.array([2**40 + 1, 3]), "time": np.array(1 + 1e-12)}
    with enable_x64(True):
        step = jax.device_put(values)
    for _ in range(OFTEN):
        tk.assert_same(tk.unstack(tk.stack([step, values]))[1], values)


@pytest.mark.standard_promotion
@pytest.mark.parametrize("devices", [1, 2])
def test_wide_arrays_keep_their_bits_where_xla_moves_them(devices):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), ("x",))
    values = {"count": np.array([2**40 + 1, 3]), "time": np.array([1 + 1e-12, 0])}
    with enable_x64(True):
        step = jax.device_put(values, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
    for row in tk.unstack(tk.stack([step, values, step])):
        tk.assert_same(jax.device_get(row), values)
