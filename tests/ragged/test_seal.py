"""`jax.tree.map` can't turn a `Ragged` into other rows, and all that only moves one still works."""

import copy
import pathlib
import pickle

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import RUNTIME_ERROR, assert_close, has_callback, nested, ragged
from tests.support import require
from treekit.ragged import Ragged, _seal, pack

X, Y = ragged([0, 3, 1, 2], spare=0.0), ragged([2, 0, 5, 1], 1, spare=0.0)
LAYOUT = tk.Layout(X)
CHANGED = "changed along with its values"
CHANGES = {
    "double": lambda x: x * 2,
    "triple": lambda x: x * 3,
    "add": lambda x: x + 2,
    "halve": lambda x: x // 2,
    "negate": jnp.negative,
    "zeros": jnp.zeros_like,
    "ones": jnp.ones_like,
    "clip": lambda x: jnp.clip(x, 0, 2),
    "pick": lambda x: x[np.array([1, 2, 3])],
    "prefix": lambda x: x[:4],
    "cut the values": lambda x: x[:5],
    "flip": lambda x: x[::-1],
    "join": lambda x: jnp.concatenate([x, x]),
}
lengths = jax.jit(lambda r: r.lengths)


@pytest.mark.parametrize("name", CHANGES)
def test_changed_offsets_are_refused(name):
    def change(r):
        return jax.tree.map(CHANGES[name], r)

    message = f"{CHANGED}|overruns"
    for read in Ragged.to_rows, Ragged.sum, lambda r: r.offsets:
        for changed in change(X), change(jax.device_get(X)):
            with pytest.raises(tk.TreeError, match=message):
                read(changed)
    for run in (
        lambda: lengths(change(X)),
        lambda: jax.jit(lambda r: change(r).lengths)(X),
        lambda: jax.jit(lambda r: lengths(change(r)))(X),
        lambda: jax.jit(change)(X).lengths,
    ):
        with pytest.raises(RUNTIME_ERROR, match=message):
            jax.block_until_ready(run())


@given(x=cases.one_level())
def test_any_lengths_come_through_a_copy_and_not_through_arithmetic(x):
    assert_close(jax.tree.map(np.array, x), nested(x), 0)
    for change in (lambda a: a * 3), (lambda a: a + 2), np.zeros_like, (lambda a: a[1:]):
        with pytest.raises(tk.TreeError, match=CHANGED):
            jax.tree.map(change, jax.device_get(x)).to_rows()


def test_other_ways_to_change_them():
    def doubled(r):
        return jax.tree.map(lambda a: a * 2, r)

    batch = pack([{"reward": np.ones(n), "id": n} for n in (1, 2, 3)])
    two_levels = Ragged.from_rows([[[1], [2]], [[3]]])
    for run in (
        lambda: jax.tree.map(lambda a: a[np.array([0, 1])], batch)["reward"].sum(),
        lambda: jax.tree.map(jnp.add, X, Y).sum(),
        lambda: doubled(two_levels).values.lengths,
        lambda: jax.jit(lambda: doubled(X).lengths)(),
        lambda: jax.vmap(lambda r: doubled(r).lengths)(tk.stack([X, Y])),
        lambda: jax.lax.scan(lambda r, _: (doubled(r), r.lengths), X, length=2)[1],
        lambda: pickle.loads(pickle.dumps(jax.tree.map(jnp.zeros_like, X))).lengths,
    ):
        with pytest.raises(RUNTIME_ERROR, match=CHANGED):
            jax.block_until_ready(run())


def from_buffer(r):
    buffer = jax.tree.map(lambda a: jnp.zeros((3, *a.shape), a.dtype), r)
    buffer = jax.tree.map(lambda b, a: b.at[1].set(a), buffer, r)
    return jax.tree.map(lambda b: b[1], buffer)


def through_a_vector(r):
    return LAYOUT.unravel(LAYOUT.ravel(r))


MOVES = {
    "copy": lambda r: jax.tree.map(jnp.copy, r),
    "times one": lambda r: jax.tree.map(lambda a: a * 1, r),
    "device_put": jax.device_put,
    "where": lambda r: jax.tree.map(lambda a, b: jnp.where(r.values[0, 0] < 99, a, b), r, Y),
    "stack": lambda r: tk.unstack(tk.stack([Y, r]))[1],
    "buffer": from_buffer,
    "cond": lambda r: jax.lax.cond(True, lambda: r, lambda: Y),
    "carry": lambda r: jax.lax.scan(lambda c, _: (c.reverse(), None), r, length=2)[0],
    "blank carry": lambda r: jax.lax.fori_loop(0, 2, lambda *_: r, jax.tree.map(jnp.zeros_like, r)),
    "builtins": lambda r: tk.from_builtins(tk.to_builtins(r), like=Y),
    "leaves": lambda r: Ragged(*jax.tree.leaves(r)),
    "vector": through_a_vector,
}


@pytest.mark.standard_promotion
@pytest.mark.parametrize("name", MOVES)
def test_what_only_moves_it_still_works(name):
    for result in MOVES[name](X), jax.jit(lambda r: MOVES[name](r) * 1)(X), jax.jit(MOVES[name])(X):
        assert_close(result, nested(X), 0)
        assert not has_callback(lambda r: r.sum(), result)


def test_transformations_hand_it_over_without_a_check():
    def function(r, stacked):
        r = jax.jit(lambda r: r * 2)(jax.checkpoint(lambda r: r[:, 1:])(r))
        r = jax.tree.map(lambda leaf: leaf, r)
        sums = jax.vmap(Ragged.sum)(jax.vmap(Ragged.reverse)(stacked))
        return sums, jax.grad(lambda r: r.sum(axis=None), allow_int=True)(r).values

    for _ in range(2):  # The second time, the inner traces come from JAX's caches.
        assert not has_callback(lambda *given: function(*given), X, tk.stack([X, Y]))


def test_a_cached_call_does_not_wait_to_check_its_result(monkeypatch):
    step = jax.jit(lambda r: {"state": r.reverse(), "levels": r[:, 1:]})
    r = Ragged.from_rows([[[1], [2, 3]], [[4]]])
    monkeypatch.setattr(_seal, "_accept_concrete", None)
    result = r
    for _ in range(4):
        result = step(result)["state"]
    assert_close(result, nested(r), 0)


def pass_on(carry):
    return carry[0] + 1, carry[1]


def is_first(carry):
    return carry[0] < 1


@pytest.mark.parametrize("move", [lambda r: r, jax.device_put, MOVES["copy"], copy.deepcopy])
def test_what_was_handed_over_is_still_checked_when_it_is_changed(move):
    r, step = move(X), jax.jit(lambda r: r * 2)
    results = [step(r) for _ in range(3)]
    results += [jax.lax.while_loop(is_first, pass_on, (0, r))[1] for _ in range(3)]
    for result in results:
        with pytest.raises(RUNTIME_ERROR, match=CHANGED):
            jax.block_until_ready(lengths(jax.tree.map(CHANGES["double"], result)))


def test_equinox_takes_it_apart_and_back_without_a_check():
    eqx = require("equinox")
    inner = eqx.filter_jit(lambda r: eqx.combine(*eqx.partition(r, eqx.is_inexact_array)) * 2)
    assert not has_callback(lambda r: inner(r).sum(), X)
    assert_close(inner(X), nested(X * 2))


def test_a_checkpoint_loads_into_a_blank_template(tmp_path):
    tk.checkpoint.save(path := tmp_path / "rows.safetensors", X)
    blank = jax.tree.map(jnp.zeros_like, X)
    assert "24" in str(tk.describe(blank))
    assert_close(tk.checkpoint.load(path, like=blank), nested(X), 0)
    assert_close(Ragged(**tk.checkpoint.load(path)), nested(X), 0)


@pytest.mark.parametrize("name", ["rows.safetensors", "rows.npz"])
def test_a_blank_one_is_still_blank_after_a_checkpoint(tmp_path, name):
    blank = jax.tree.map(np.zeros_like, X)
    tree = {"blank": blank, "buffer": tk.stack([blank, jax.device_get(X)])}
    tk.checkpoint.save(path := tmp_path / name, tree)
    loaded = tk.checkpoint.load(path, like=tree)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(each)) for each in (loaded, tree)))
    unfilled, filled = tk.unstack(loaded["buffer"])
    assert_close(filled, nested(X), 0)
    for rows in loaded["blank"], unfilled:
        with pytest.raises(tk.TreeError, match=CHANGED):
            rows.to_rows()
    with pytest.raises(tk.TreeError, match="start at -1"):
        Ragged(**tk.checkpoint.load(path)["blank"])


def test_plain_offsets_in_a_checkpoint_are_sealed_on_the_way_in(tmp_path):
    np.savez(path := tmp_path / "rows.npz", values=X.values, offsets=X.offsets)
    loaded = tk.checkpoint.load(path, like=Y)
    assert_close(loaded, nested(X), 0)
    assert lengths(loaded).tolist() == [0, 3, 1, 2]
    with pytest.raises(tk.TreeError, match=CHANGED):
        jax.tree.map(lambda a: a * 2, loaded).sum()


@pytest.mark.parametrize("place", [jax.device_put, jax.device_get])
def test_empty_rows_that_version_0_2_stored_load_whole(place):
    path = pathlib.Path(__file__).parents[1] / "stored" / "empty-rows-0.2.0.safetensors"
    like = {
        "flat": Ragged.from_rows([[1.0], [2.0]]),
        "nested": Ragged(Ragged.from_rows([[1.0], [], [2.0]]), [0, 2, 3]),
    }
    loaded = tk.checkpoint.load(path, like=place(like))
    assert loaded["flat"].lengths.tolist() == lengths(loaded["flat"]).tolist() == [0, 0]
    assert [row.lengths.tolist() for row in loaded["nested"]] == [[0], [0, 0]]


def test_empty_rows_survive_copies():
    empty = ragged([0, 0, 0, 0])
    for twin in pickle.loads(pickle.dumps(empty)), copy.deepcopy(empty), jax.device_get(empty):
        assert twin.lengths.tolist() == lengths(twin).tolist() == [0] * 4


def test_offsets_that_are_all_zero_stand_for_empty_rows_only_on_request():
    blank = jax.tree.map(jnp.zeros_like, X)
    with pytest.raises(tk.TreeError, match=r"Ragged\(\*jax\.tree\.leaves"):
        blank.sum()
    assert Ragged(*jax.tree.leaves(blank)).lengths.tolist() == [0] * 4


def test_a_donated_array_leaves_its_offsets_usable():
    x = ragged([0, 3, 1, 2])
    offsets = x.offsets
    jax.jit(lambda r: r * 2, donate_argnums=0)(x)
    assert Ragged(X.values, offsets).lengths.tolist() == [0, 3, 1, 2]
