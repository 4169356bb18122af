"""Checks that are settled while tracing are left out of the program, and no others are."""

import functools
import gc

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ragged.cases import fails_under_jit, has_callback, ragged
from tests.support import require
from treekit.ragged import Ragged, _known, attention, concatenate, repack

X, Y = ragged([3, 0, 1, 5], shape=()), ragged([3, 0, 2, 4], shape=())
START = np.ones((4, 1), np.float32)
DOCUMENTS = Ragged.from_rows([[[1.0, 2.0], [3.0]], [[4.0]]])


def heads(x):
    return x[..., None, None]


SETTLED = {
    "shift": lambda x, y: x[:, 1:] + x[:, :-1],
    "shift twice": lambda x, y: x[:, 1:][:, :-1] + x[:, 2:].positions.astype(x.dtype),
    "truncate": lambda x, y: x[:, :3] + x.reverse()[:, -3:],
    "start token": lambda x, y: concatenate([START, x])[:, :-1] + x,
    "both ends": lambda x, y: concatenate([START, x, y]) + concatenate([y, x, START]),
    "class token": lambda x, y: concatenate([START, x])[:, 0],
    "labels": lambda x, y: x[:, :-1] + x.with_values(y.values)[:, 1:],
    "rebuilt": lambda x, y: Ragged(y.values, x.offsets) + x,
    "one mask": lambda x, y: x.filter(mask := x > 0) + (2 * x).filter(mask),
    "rows": lambda x, y: x[1:] + (2 * x)[1:],
    "scan": lambda x, y: x.scan(lambda c, a: (c + a, c), 0.0)[1] + x,
    "padding": lambda x, y: x[:, :4].to_padded(4),
    "cache": lambda x, y: attention(heads(y), *[heads(concatenate([x, y]))] * 2, causal=True),
    "attention": lambda x, y: attention(heads(x[:, 1:]), heads(x), heads(x), True, window=2),
}


@pytest.mark.parametrize("name", SETTLED)
def test_what_is_settled_can_be_exported(name):
    def total(x, y):
        return SETTLED[name](x, y).sum(axis=None)

    assert not has_callback(total, X, Y)
    leaves, treedef = jax.tree.flatten((X, Y))
    exported = jax.export.export(jax.jit(lambda *flat: total(*treedef.unflatten(flat))))(*leaves)
    # With concrete offsets nothing is noted, and every check is made.
    expected = jax.jit(lambda a, b: total(X.with_values(a), Y.with_values(b)))(X.values, Y.values)
    np.testing.assert_allclose(exported.call(*leaves), expected, rtol=1e-5)


@functools.cache
def _register_for_export():
    jax.export.register_pytree_node_serialization(
        Ragged,
        serialized_name="Ragged",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
    )


@pytest.mark.skipif(jax.__version_info__ <= (0, 4, 34), reason="it serialises no custom class")
def test_a_program_can_register_ragged_and_store_an_export():
    require("flatbuffers")
    _register_for_export()
    x = Ragged.from_rows([[[1.0, 2.0, 3.0], []], [[4.0, 5.0]]])
    stored = jax.export.export(jax.jit(lambda x: x[:, :, 1:]))(x).serialize()
    result = jax.export.deserialize(stored).call(x * 2)
    assert [[row.tolist() for row in rows] for rows in result] == [[[4, 6], []], [[10]]]


def test_two_levels_are_settled_too():
    def function(x):
        sentences = repack(x, "b o i -> (b o) i")
        pairs = sentences[:, 1:] * sentences[:, :-1]
        pooled = repack(sentences.sum(axis=1), "(b o) -> b o", like=x)
        shifted = x[:, :, 1:] + x[:, :, :-1], x[:, 1:] + (x * x)[:, 1:].reverse()
        return pairs, pooled[..., None] + x, shifted

    assert not has_callback(function, DOCUMENTS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y,
        lambda x, y: x[:, 1:] + y[:, 1:],
        lambda x, y: x[:, 1:] + x,
        lambda x, y: concatenate([START, x[:, :-1]]) + x,
        lambda x, y: x.filter(x > 0) + x.filter(x < 0),
        lambda x, y: x[:2] + x[2:],
        lambda x, y: x[:, ::2] + x[:, 1::2],
        lambda x, y: concatenate([START, x])[:, 1],
        lambda x, y: Ragged(y.values[:8], x.offsets),
        lambda x, y: x[:, :5].to_padded(4),
        lambda x, y: attention(heads(x), *[heads(x[:, 1:])] * 2, causal=True),
    ],
)
def test_what_is_not_settled_is_still_checked(function):
    fails_under_jit(lambda x, y: function(x, y).sum(axis=None), X, Y, match="row|overruns")


def test_equal_outer_lengths_say_nothing_of_inner_ones():
    fails_under_jit(lambda x: (x[:, 1:] + x[:, :-1]).sum(axis=None), DOCUMENTS, match="axis 2")


bounds = st.none() | st.integers(-3, 3)


@given(st.lists(st.builds(slice, bounds, bounds) | st.integers(0, 2), min_size=1, max_size=4))
@settings(max_examples=100)
def test_notes_are_true_of_the_lengths(steps):
    rows, notes = [[0] * n for n in range(14)], []

    def follow(x):
        notes.append(_known.lengths(x.offsets))
        for step in steps:
            x = x[:, step] if isinstance(step, slice) else concatenate([x, jnp.ones((1, step))])
        notes.append(_known.lengths(x.offsets))

    jax.eval_shape(follow, Ragged(np.ones(2), [0, 1]))
    for step in steps:
        rows = [row[step] if isinstance(step, slice) else row + [0] * step for row in rows]
    start, end = notes
    lengths = np.array([len(row) for row in rows])
    assert end.low <= lengths.min() <= lengths.max() <= end.high
    if end.source == start.source:
        assert lengths.tolist() == np.clip(np.arange(14) + end.shift, end.low, end.high).tolist()


def test_notes_go_with_their_tracers():
    gc.collect()
    before = len(_known._lengths._notes)
    with jax.checking_leaks():
        jax.eval_shape(lambda x: x[:, 1:] + x[:, :-1], X)
    gc.collect()
    assert len(_known._lengths._notes) <= before
