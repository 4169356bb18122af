import itertools

import einops
import jax
import numpy as np
import pytest
from hypothesis import given, settings

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import assert_close, fails_under_jit, innermost, nested, ragged
from treekit.ragged import Ragged, repack

jitted = jax.jit(repack, static_argnums=1)
both_ways = pytest.mark.parametrize("run", [repack, jitted], ids=["eager", "jit"])


def joined(rows):
    return np.concatenate([np.zeros((0, 3)), *rows])


def has_rows(x):
    return None in x.shape[1:]


def there_and_back(run, x, recipe, like=None):
    merged = run(x, recipe)
    inverse = " -> ".join(reversed(recipe.split(" -> ")))
    assert_close(run(merged, inverse, x if like is None else like), nested(x))
    return (
        merged
        if isinstance(merged, Ragged)
        else [*map(nested, merged if has_rows(merged) else np.asarray(merged))]
    )


@both_ways
@given(x=cases.two_levels())
@settings(max_examples=25)
def test_merging_two_levels_and_splitting_them_again(run, x):
    documents = nested(x)
    sentences = [row for rows in documents for row in rows]
    assert_close(there_and_back(run, x, "b o i d -> (b o) i d"), sentences)
    assert_close(there_and_back(run, x, "b o i d -> b (o i) d"), list(map(joined, documents)))
    assert_close(there_and_back(run, x, "b o i d -> (b o i) d"), list(joined(sentences)))
    flat = [[row.ravel() for row in rows] for rows in documents]
    assert_close(there_and_back(run, x, "b o i d -> b o (i d)"), flat)


@both_ways
@given(x=cases.two_levels())
@settings(max_examples=25)
def test_between_the_inner_and_the_outer_level(run, x):
    pooled = run(run(x, "b o i d -> (b o) i d").sum(axis=1), "(b o) d -> b o d", x)
    assert_close(pooled, [np.reshape([row.sum(0) for row in rows], (-1, 3)) for rows in nested(x)])
    assert len(there_and_back(run, pooled, "b o d -> (b o) d", x)) == x.lengths.sum()


def test_no_values_move():
    x = Ragged.from_rows([[np.ones((2, 3))], [np.ones((1, 3))] * 2])
    for recipe in "b o i d -> (b o) i d", "b o i ... -> b (o i) ...":
        merged = repack(x, recipe)
        assert innermost(merged) is innermost(x)
        assert innermost(repack(merged, "->".join(recipe.split("->")[::-1]), like=x)) is innermost(
            x
        )


def test_the_spare_capacity_has_no_gradient():
    x = ragged([2, 0, 1, 3])
    dense = jax.grad(lambda v: (repack(Ragged(v, x.offsets), "b o d -> (b o) d") ** 2).sum())
    assert_close(dense(x.values), np.nan_to_num(2 * x.values))


def groupings(names):
    for cuts in itertools.product([" ", ") ("], repeat=len(names) - 1):
        yield "(" + "".join(a + b for a, b in zip(names, [*cuts, ")"]))


@pytest.mark.parametrize("left", list(groupings("boid")))
def test_every_regrouping_agrees_with_einops(left):
    dense = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
    x = Ragged.from_rows([list(rows) for rows in dense], capacity=(6, 24))
    source = repack(x, f"b o i d -> {left}")
    for right in groupings("boid"):
        result = repack(source, f"{left} -> {right}", like=x)
        result = result.to_padded() if isinstance(result, Ragged) else result
        assert_close(result, einops.rearrange(dense, f"b o i d -> {right}"))


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [
        ("b t (h d) -> b t h d", {"h": 2}),
        ("b (t p) d -> b t (p d)", {"p": 3}),
        ("b (p t) d -> b p t d", {"p": 2}),
        ("b (p t q) d -> (b p) t q d", {"p": 2, "q": 3}),
        ("(a b) t d -> a b t d", {"a": 2}),
        ("b t d -> b t 1 d", {}),
        ("b t d -> () b 1 t d", {}),
        ("b ... -> b (...)", {}),
    ],
)
def test_sizes_by_keyword_agree_with_einops(recipe, sizes):
    dense = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)
    x = Ragged.from_rows(dense, capacity=25)

    def function(x):
        return repack(x, recipe, **sizes)

    for result in function(x), jax.jit(function)(x):
        assert_close(result.to_padded(), einops.rearrange(dense, recipe, **sizes))


def test_like_may_have_another_capacity_where_lengths_can_be_compared():
    x = Ragged.from_rows([[[1], [2, 3]], [[4]]])
    merged = repack(x, "b o i -> b (o i)").with_capacity(5)
    assert_close(repack(merged, "b (o i) -> b o i", like=x), nested(x))
    assert repack(np.arange(3), "(b o) -> b o", like=x).to_padded().tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("b o i d -> b i o d", "puts i before o, so it would have to move values"),
        ("b o i d -> (o b) i d", "puts o before b"),
        ("b o i d -> b o d", "i on one side only"),
        ("b o i d -> b o i d n", "n on one side only"),
        ("b o o d -> b o o d", "twice"),
        ("b o d -> (b o) d", "takes 3 axes, but the array has 4"),
        ("b o i d", "exactly one '->'"),
        ("b o i d -> (b o i d", "'\\(' where an axis's name should be"),
        ("b o i d -> ((b o) i) d", "where an axis's name should be"),
        ("b o i d -> b o i d 2", "'2' where"),
        ("(b ...) i -> b ... i", "inside parentheses"),
        ("b 1 i d -> b i d", "size 1, but axis 1 is ragged"),
        ("b o (i j) d -> b o i j d", "nothing says how to split"),
    ],
)
def test_refused_recipes(recipe, message):
    with pytest.raises(tk.TreeError, match=message):
        repack(Ragged.from_rows([[np.ones((2, 3))]]), recipe)


def test_refused_sizes():
    x = ragged([2, 0, 1, 3])
    with pytest.raises(tk.TreeError, match="length of 1 does not split into parts of 2"):
        repack(x, "b (t p) d -> b t p d", p=2)
    fails_under_jit(lambda x: repack(x, "b (t p) d -> b t p d", p=2), x, match="does not split")
    for sizes in {"e": 3}, {"d": 0}, {"d": 1.5}:
        with pytest.raises(tk.TreeError, match="is not a size"):
            repack(x, "b t d -> b t d", **sizes)
    with pytest.raises(tk.TreeError, match="size 4, but axis 2 is 3"):
        repack(x, "b t d -> b t d", d=4)


@pytest.mark.parametrize(
    ("source", "recipe", "message"),
    [
        (np.ones(2), "(b o) -> b o", "3 entries in the axes to split, but the array has 2"),
        (np.ones(5), "(b o) -> b o", "3 entries in the axes to split, but the array has 5"),
        (Ragged.from_rows([[1]] * 8), "(b o) i -> b o i", "has 3 entries.* has 8"),
        (np.ones(8), "(b o) -> b o", "3 entries in the axes to split, but the array has 8"),
        (Ragged.from_rows([[1, 2], [3, 4]]), "b (o i) -> b o i", "lengths along axis 1 differ"),
        (Ragged.from_rows([[1, 2, 3]]), "b (o i) -> b o i", "has 3 entries.* has 2"),
    ],
)
def test_a_like_that_does_not_fit(source, recipe, message):
    like = Ragged.from_rows([[[1], [2, 3]], [[4]]])
    with pytest.raises(tk.TreeError, match=message):
        repack(source, recipe, like=like)
    fails_under_jit(lambda x, like: repack(x, recipe, like).sum(None), source, like, match=message)


def test_a_bias_between_merging_and_splitting():
    x = Ragged.from_rows([[[1.0, 2.0], [3.0]], [[4.0]]])
    biased = repack(x, "b o i -> (b o) i").sum(axis=1) + 10
    assert repack(biased, "(b o) -> b o", like=x).sum(axis=1).tolist() == [26, 14]


X = Ragged.from_rows([[2.0, 2.0], [2.0]])
DOCUMENTS = Ragged.from_rows([[[1.0, 2.0], [3.0]], [[4.0, 0.0, 8.0]]])


def sentences(x):
    return repack(x, "b o i -> (b o) i")


@pytest.mark.parametrize(
    ("x", "function", "expected"),
    [
        (X, lambda x: repack(x, "b t -> (b t)").mean(), 2),
        (X, lambda x: (1 + repack(x, "b t -> (b t) 1") @ np.ones((1, 2))).min(), 3),
        (X, lambda x: (np.float32(1) - repack(x, "b t -> (b t)")).sum(axis=0), -3),
        (X, lambda x: repack(x, "b t -> (b t)")[-1], 2),
        (X, lambda x: repack(x, "b t -> (b t) 1").argmin(), 0),
        (DOCUMENTS, lambda x: sentences(x).sum(axis=1).mean(), 6),
        (DOCUMENTS, lambda x: sentences(x).max().argmin(), 0),
        (DOCUMENTS, lambda x: sentences(x).lengths.mean(), 2),
        (DOCUMENTS, lambda x: sentences(x).last(9).var(axis=-1), np.var([2, 3, 8])),
        (DOCUMENTS, lambda x: sentences(x)[:, 0].mean(), 8 / 3),
        (DOCUMENTS, lambda x: sentences(x).scan(lambda c, a: (c + a, c), 1.0)[0].mean(), 7),
        (DOCUMENTS, lambda x: tk.ragged.concatenate([sentences(x)] * 2).sum().mean(), 12),
        (DOCUMENTS, lambda x: (y := sentences(x)).map(jax.lax.add, y).mean(axis=None), 6),
        (DOCUMENTS, lambda x: (y := sentences(x)).with_values(y.values + 1).sum().mean(), 8),
        (DOCUMENTS, lambda x: sentences(x).to_padded(3, -1)[:3].sum(), 15),
    ],
)
def test_spare_capacity_never_counts_once_it_is_merged_into_the_first_axis(x, function, expected):
    assert_close([function(x), jax.jit(function)(x)], [expected] * 2)


def test_a_merged_axis_of_traced_length_is_no_dense_array():
    for dense in jax.numpy.mean, jax.numpy.tanh, len, np.asarray:
        with pytest.raises((tk.TreeError, TypeError), match=r"map|Merged"):
            jax.jit(lambda x, dense=dense: dense(repack(x, "b t -> (b t)")))(X)
    flat = jitted(X, "b t -> (b t)")
    assert (flat.shape, np.asarray(flat).tolist()) == ((None,), [2, 2, 2])
    assert flat.to_padded(fill=-1).tolist() == [2, 2, 2, -1, -1, -1, -1, -1]


def test_merged_rows_split_only_by_their_own_lengths():
    other = Ragged.from_rows([[2.0, 2.0], []])

    def function(x, like):
        return repack(repack(x, "b t -> (b t)"), "(b t) -> b t", like=like).sum()

    with pytest.raises(tk.TreeError, match=r"has 2 entries.* has 3"):
        function(X, other)
    fails_under_jit(function, X, other, match="has 2 entries.* has 3")


def test_merged_rows_attend_and_come_apart_as_outside_jit():
    def function(x):
        heads = sentences(x)[..., None, None]
        return tk.ragged.attention(heads, heads, heads, causal=True), heads.positions

    for merged, plain in zip(jax.jit(function)(DOCUMENTS), function(DOCUMENTS)):
        assert_close(merged.to_rows(), nested(plain))
        assert repr(merged).startswith("Merged(")
