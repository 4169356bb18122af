"""Matmul and attention, and the loop over tiles that they share."""

import functools
import operator

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import ROWS, WIDTH, Differentiated, assert_close, nested, normal, ragged
from treekit.ragged import Ragged, _attention, _segments, _tiles, attention

LONG = 100  # A capacity at which a row can span several tiles.
# On a CPU too, the loop takes one tile at a time or several, by their size.
lane_counts = pytest.mark.parametrize("lanes", [1, 3])


def with_lanes(lanes, function):
    """`function` with an accelerator's kernels, and so few lanes that they take several steps."""

    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_segments, "on_cpu", lambda: False)
            for module in _attention, _tiles:
                patch.setattr(module, "ACCELERATOR_LANES", lanes)
            return function(*arguments)

    return run


def attend(q, k, v, causal=False, scale=None, window=None, bias=None, kept=1):
    if not len(k):
        return np.zeros((*q.shape[:2], v.shape[-1]))
    k, v = (np.repeat(array, q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = ((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf))
    if bias:
        first = len(k) - len(q) if causal or window else 0
        scores += bias(*np.ogrid[: q.shape[1], first : first + len(q), : len(k)])
    scores = np.where(seen, scores, -np.inf)
    return np.einsum("hqk,khd->qhd", cases.softmax(scores, -1) * kept, v)


@functools.cache
def own_matrices(lanes):
    return Differentiated(
        with_lanes(lanes, operator.matmul), lambda rows, w: list(map(np.matmul, rows, w))
    )


@functools.cache
def attending(lanes, causal):
    return Differentiated(
        with_lanes(lanes, functools.partial(attention, causal=causal)),
        lambda *qkv: [attend(*row, causal) for row in zip(*qkv)],
    )


def qkv(lengths, key_lengths=None, seed=0, spare=np.nan):
    key_lengths = lengths if key_lengths is None else key_lengths
    return (
        ragged(lengths, seed, (4, 3), spare, LONG),
        ragged(key_lengths, seed + 1, (2, 3), spare, LONG + 1),
        ragged(key_lengths, seed + 2, (2, 5), spare, LONG + 2),
    )


@lane_counts
@given(lengths=cases.lengths(capacity=LONG), seed=cases.seeds, spare=cases.junk)
@example(lengths=[0, 0, 0, 0], seed=0, spare=np.nan)
@example(lengths=[1, 0, 98, 1], seed=0, spare=np.nan)
@settings(max_examples=25)
def test_each_row_times_its_own_matrix(lanes, lengths, seed, spare):
    x = ragged(lengths, seed, spare=spare, capacity=LONG)
    own_matrices(lanes).check(x, normal(seed, ROWS, WIDTH, 2))


shared = Differentiated(operator.matmul, lambda rows, w: [row @ w for row in rows])


@given(x=cases.one_level())
@settings(max_examples=15)
def test_a_shared_matrix_or_vector(x):
    shared.check(x, normal(0, WIDTH, 2))
    assert_close(x @ normal(0, WIDTH), [row @ normal(0, WIDTH) for row in nested(x)])


def test_a_ragged_of_matrices():
    rows, matrices = [normal(0, 10, 3), normal(1, 20, 3)], [normal(2, 3, 3), normal(3, 3, 3)]
    x, w = Ragged.from_rows(rows), Ragged.from_rows(matrices)
    assert_close(x @ w, list(map(np.matmul, rows, matrices)))
    Differentiated(operator.matmul, lambda *pair: list(map(np.matmul, *pair))).check(x, w)
    uneven = Ragged.from_rows([normal(2, 2, 3), normal(3, 4, 3)])
    with pytest.raises(tk.TreeError, match="matrix 0 has 2 rows"):
        x @ uneven
    cases.fails_under_jit(lambda x, w: (x @ w).values, x, uneven, match="matrix 0 has 2 rows")


@given(x=cases.two_levels())
@settings(max_examples=10)
def test_matmul_of_two_levels(x):
    documents, w = nested(x), normal(0, ROWS, WIDTH, 2)
    assert_close(x @ w, [[row @ own for row in rows] for rows, own in zip(documents, w)])
    per_row = Ragged(normal(0, cases.OUTER_CAPACITY, WIDTH, 2), x.offsets)
    expected = [list(map(np.matmul, *pair)) for pair in zip(documents, nested(per_row))]
    assert_close(x @ per_row, expected)
    assert_close(x @ Ragged(Ragged.from_rows(np.asarray(per_row.values)), x.offsets), expected)


def test_matmul_of_elements_that_are_matrices():
    x, w = ragged([2, 0, 1, 3], shape=(2, 3)), ragged([2, 0, 1, 3], shape=(3, 5))
    assert_close(x @ w, list(map(np.matmul, nested(x), nested(w))))
    assert_close(x @ normal(0, 4, 3, 5), list(map(np.matmul, nested(x), normal(0, 4, 3, 5))))


@pytest.mark.parametrize("shape", [(), (2, 3), (5, 3, 3), (4, 2, 3), (4, 4, 3, 3)])
def test_matrices_that_do_not_fit(shape):
    with pytest.raises(tk.TreeError, match="can't be multiplied"):
        ragged([2, 0, 1, 3]) @ np.ones(shape)


@lane_counts
@given(lengths=cases.lengths(capacity=LONG), seed=cases.seeds, spare=cases.junk)
@example(lengths=[0, 0, 0, 0], seed=0, spare=np.nan)
@example(lengths=[1, 0, 98, 1], seed=0, spare=np.nan)
@settings(max_examples=15)
def test_causal_attention_matches_a_loop(lanes, lengths, seed, spare):
    attending(lanes, True).check(*qkv(lengths, seed=seed, spare=spare))


@lane_counts
@given(lengths=cases.lengths(capacity=LONG), key_lengths=cases.lengths(capacity=LONG))
@example(lengths=[5, 0, 40, 33], key_lengths=[5, 0, 40, 33])
@example(lengths=[5, 0, 40, 33], key_lengths=[0, 9, 1, 90])
@settings(max_examples=15)
def test_attention_matches_a_loop(lanes, lengths, key_lengths):
    attending(lanes, False).check(*qkv(lengths, key_lengths))


@functools.cache
def attending_nearby(lanes, causal, window):
    return Differentiated(
        with_lanes(lanes, lambda q, k, v, scale: attention(q, k, v, causal, scale, window)),
        lambda q, k, v, scale: [attend(*row, causal, scale, window) for row in zip(q, k, v)],
    )


@pytest.mark.parametrize(
    ("lanes", "causal", "window"), [(1, True, None), (3, True, 18), (1, False, 5), (3, False, 1)]
)
@given(lengths=cases.lengths(capacity=LONG), key_lengths=cases.lengths(capacity=LONG))
@example(lengths=[5, 0, 40, 33], key_lengths=[5, 0, 40, 33])
@example(lengths=[1, 0, 1, 1], key_lengths=[1, 9, 17, 70])
@settings(max_examples=15)
def test_windows_scales_and_fewer_queries_match_a_loop(lanes, causal, window, lengths, key_lengths):
    arrays = qkv(np.minimum(lengths, key_lengths), key_lengths)
    attending_nearby(lanes, causal, window).check(*arrays, np.array(0.3, np.float32))


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_visits_only_the_tiles_within_it(causal):
    q, k, v = (ragged([LONG], seed, (1, 2), capacity=4 * LONG) for seed in range(3))
    q, k, v = (Ragged(x.values, [0, *[LONG] * 20]) for x in (q, k, v))  # Tiles of 16.
    # A tile that is visited and masked would still turn this into NaN, as zero times infinity.
    v = v.with_values(v.values.at[50].set(np.inf))
    result = attention(q, k, v, causal, window=4)[0]
    assert np.isfinite(result[:16]).all()
    assert np.isfinite(result[80:]).all()


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"window": 2.0}, {"window": (1, 2)}, {"scale": np.ones(2)}]
)
def test_bad_windows_and_scales(options):
    with pytest.raises(tk.TreeError, match=next(iter(options))):
        attention(*qkv([1, 2, 3, 4]), **options)


def test_attention_with_large_scores():
    q, k, v = qkv([5, 0, 40, 33])
    # Whole numbers, so that float32 and the oracle agree on which score is the largest.
    q, k = (x.map(lambda element: jnp.round(element * 300)) for x in (q, k))
    result, gradients, _ = attending(1, False).run((q, k, v), [x.values for x in qkv([0] * 4)])
    assert_close(result, list(map(attend, *cases.widened([nested(x) for x in (q, k, v)]))), 1e-2)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@lane_counts
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_never_affects_its_neighbours(lanes, poison):
    lengths = [21, 7, 70, 2]
    matmul = ragged(lengths, capacity=LONG), jnp.asarray(normal(0, ROWS, WIDTH, 2))
    for operation, clean in (
        (own_matrices(lanes), matmul),
        (attending(lanes, True), qkv(lengths)),
    ):
        dirty = [
            Ragged(x.values.at[21:28].set(poison), x.offsets)
            if isinstance(x, Ragged)
            else x.at[1].set(poison)
            for x in clean
        ]
        outcomes = []
        for arguments in clean, tuple(dirty):
            directions = [np.asarray(cases.innermost(x)) for x in clean]
            result, gradients, _ = operation.run(arguments, directions)
            arrays = [result, *map(cases.with_values, arguments, gradients)]
            outcomes.append([nested(array)[i] for array in arrays for i in (0, 2, 3)])
        assert_close(*outcomes, tolerance=cases.run_to_run())


@given(x=cases.two_levels(shape=(1, 2)))
@settings(max_examples=10)
def test_attention_of_two_levels(x):
    keys = x.with_capacity((11, 30))
    expected = [[attend(row, row, row) for row in rows] for rows in nested(x)]
    assert_close(attention(x, keys, keys), expected)


def test_bfloat16():
    rows = [normal(0, 600, 1, 4).astype(jnp.bfloat16), normal(1, 3, 1, 4).astype(jnp.bfloat16)]
    x, w = Ragged.from_rows(rows), jnp.ones((2, 4, 4), jnp.bfloat16)
    result = attention(x, x, x)
    assert result.dtype == (x @ w).dtype == jnp.bfloat16
    assert_close(result, [attend(row, row, row) for row in cases.widened(rows)], 2e-2)
    gradient = jax.jit(jax.grad(lambda w: ((x * 0 + 1) @ w).sum(axis=None)))(w)
    assert_close(gradient[:, 0, 0], np.array([600, 3]), 1e-2)


@pytest.mark.parametrize(("capacity", "offsets"), [(0, [0]), (0, [0, 0, 0]), (2, [0])])
def test_nothing_to_work_on(capacity, offsets):
    def loss(values):
        x = Ragged(values, offsets)
        return attention(x, x @ jnp.ones((len(x), 3, 3)), x).sum(axis=None)

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.full((capacity, 1, 3), jnp.nan))
    assert value == 0
    assert not gradient.any()


def test_second_derivatives_and_vmap():
    def loss(values, w, offsets):
        x = Ragged(values, offsets) @ w
        return cases.total(attention(x, x, x).softmax(axis=1))

    def loop(values, w, offsets):
        rows = [row @ own for row, own in zip(np.split(values, offsets[1:]), w)]
        return cases.loop_total([cases.softmax(attend(row, row, row)) for row in rows])

    def curvature(values, w, offsets):
        gradient = functools.partial(jax.grad(loss), w=w, offsets=offsets)
        return jax.grad(lambda values: jnp.vdot(gradient(values), direction))(values)

    values, w, direction = normal(0, 2, 20, 1, 2), normal(1, 2, 2, 2), normal(2, 20, 1, 2)
    offsets = np.array([[0, 17, 19], [0, 0, 6]], np.int32)
    products = jax.jit(jax.vmap(curvature, (0, None, 0)))(values, w, offsets)
    for product, point, own in zip(products, cases.widened(values), offsets):
        ahead, here, behind = (
            loop(point + t * direction.astype(float), w, own) for t in (1e-4, 0, -1e-4)
        )
        assert_close(np.vdot(product, direction), (ahead - 2 * here + behind) / 1e-8, 1e-2)


@lane_counts
def test_memory_does_not_grow_with_a_length_squared(lanes):
    def loss(values, w, offsets):
        x = Ragged(values, offsets) @ w
        return attention(x, x, x).sum(axis=None)

    capacity, rows = 2**17, 64
    shapes = [((capacity, 1, 8), np.float32), ((rows, 8, 8), np.float32), ((rows + 1,), np.int32)]
    lowered = jax.jit(with_lanes(lanes, jax.grad(loss, (0, 1)))).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    # The program must serve for one row of the whole capacity, whose scores take 64 GiB.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 16 * capacity * 8 * 4


def test_the_kernels_lower_for_accelerators():
    x = ragged([2, 0, 1, 3], shape=(1, 3))

    def loss(values):
        y = Ragged(values, x.offsets) @ jnp.ones((4, 3, 3))
        return attention(y, y, y).cumsum(axis=1).sum(axis=None)

    gradient = jax.jit(with_lanes(3, jax.grad(loss)))
    exported = jax.export.export(gradient, platforms=["cuda", "tpu"])(x.values)
    assert exported.out_avals[0].shape == x.values.shape


def test_attention_refuses_what_does_not_fit():
    q, k, v = qkv([1, 2, 3, 4], [4, 3, 2, 1])
    with pytest.raises(tk.TreeError, match="lengths along axis 1 differ"):
        attention(q, k, v, causal=True)
    cases.fails_under_jit(
        lambda *qkv: attention(*qkv, window=2).values, q, k, v, match="3 queries, and only 2 keys"
    )
    with pytest.raises(tk.TreeError, match="lengths along axis 1 differ"):
        attention(k, k, qkv([1, 2, 3, 4])[2])
    for arguments in (k, q, q), (q, v, v), (q.values, k, v), [q[..., 0]] * 3:
        with pytest.raises(tk.TreeError, match=r"\(rows, None, heads, d\)"):
            attention(*arguments)


def test_gradients_under_shard_map():
    def loss(w, values, offsets):
        x = Ragged(values[0], offsets[0]) @ w
        return cases.total(attention(x, x, x).softmax(axis=1))[None]

    sharded = cases.over_two_devices(loss)
    members = [ragged([9, 2], 0, (1, 3)), ragged([0, 20], 1, (1, 3))]
    batch, w, direction = tk.stack(members), normal(2, 2, 3, 3) / 2, normal(3, 2, 3, 3)
    gradient = jax.jit(jax.grad(lambda w: sharded(w, batch.values, batch.offsets).sum()))(w)

    def loop(w):
        rows = [row @ own for member in members for row, own in zip(nested(member), w)]
        return cases.loop_total([cases.softmax(attend(row, row, row)) for row in rows])

    assert_close(np.vdot(gradient, direction), cases.slope(loop, w, direction), 1e-3)


def relative(xp, table):
    """T5's bias, by a table of clipped distances, plus a term that depends on the query's place."""
    return lambda head, q, k: table[head, xp.clip(q - k, -2, 2) + 2] + 0.1 * (q % 3 == k % 2)


@pytest.mark.standard_promotion
@pytest.mark.parametrize(("lanes", "causal"), [(1, True), (3, False)])
def test_a_bias_matches_a_loop(lanes, causal):
    def operation(q, k, v, table):
        return attention(q, k, v, causal, bias=relative(jnp, table))

    def loop(q, k, v, table):
        return [attend(*row, causal, bias=relative(np, table)) for row in zip(q, k, v)]

    members = [
        (*qkv([5, 0, 40, 33], [9, 2, 40, 49]), normal(0, 4, 5)),
        (*qkv([1, 70, 0, 2], [1, 98, 0, 2], seed=3), normal(1, 4, 5)),
    ]
    cases.check_every_transformation(with_lanes(lanes, operation), loop, *members)


@pytest.mark.standard_promotion
def test_an_eager_bias_compiles_once_and_follows_its_closure():
    def run(slope, table):
        bias = relative(jnp, jnp.asarray(table))
        return attention(x, x, x, bias=lambda head, q, k: slope * bias(head, q, k))

    x = ragged([5, 0, 18, 1], shape=(1, 2))
    first, compiled = run(1.0, normal(0, 1, 5)), _attention._attend._cache_size()
    second = run(1.0, normal(1, 1, 5))
    assert _attention._attend._cache_size() == compiled
    assert not np.allclose(first.values, second.values)
    assert_close(run(0.0, normal(0, 1, 5)), [attend(row, row, row) for row in nested(x)])


def test_a_bias_that_masks_or_has_no_value_where_keys_are_unseen():
    def loss(power, x):
        def bias(head, q, k):
            return jnp.where(k == 1, -jnp.inf, -power * jnp.log((1 + q - k).astype(float)))

        return (result := attention(x, x, x, causal=True, bias=bias)).sum(axis=None), result

    def by_loop(power):
        def bias(head, q, k):
            return np.where(k == 1, -np.inf, -power * np.log(1 + abs(q - k)))

        return [attend(row, row, row, True, bias=bias) for row in cases.widened(nested(x))]

    x = ragged([5, 0, 18, 1], shape=(1, 2))
    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(0.5, x)
    assert_close(result, by_loop(0.5))
    assert_close(gradient, cases.slope(lambda p: np.concatenate(by_loop(p)).sum(), 0.5, 1.0), 1e-3)


@lane_counts
def test_dropout_matches_a_loop_that_drops_the_same_weights(lanes):
    dropping = with_lanes(lanes, functools.partial(attention, dropout=0.25, key=jax.random.key(0)))
    lengths = [5, 0, 40, 33]
    q, k, v = qkv(lengths)
    # With equal scores and a one-hot value for each key, the result shows every weight.
    one_hot = k.positions.map(lambda at: jnp.stack([jax.nn.one_hot(at, 40)] * 2))
    weights = nested(jax.jit(dropping)(q * 0, k, one_hot))
    kept = [n * row[..., :n].swapaxes(0, 1).astype(float) for n, row in zip(lengths, weights)]
    assert_close(np.unique(np.concatenate([row.ravel() for row in kept]).round(4)), [0, 4 / 3])
    dropped = kept[2] == 0
    assert abs(dropped.mean() - 0.25) < 0.02
    for axis in range(3):  # Heads, queries and keys all draw apart.
        assert abs((dropped & np.roll(dropped, 1, axis)).mean() - 0.25**2) < 0.015

    def loop(*rows):
        return [attend(*row[:3], kept=row[3]) for row in zip(*rows, kept)]

    cases.check_every_transformation(dropping, loop, (q, k, v), qkv(lengths, seed=5))


def test_dropout_follows_its_key():
    x = ragged([5, 0, 18, 1], shape=(1, 2))
    run = jax.vmap(lambda key: attention(x, x, x, dropout=0.5, key=key).values)
    first, again, other = run(np.array([[0, 1], [0, 1], [0, 2]], np.uint32))
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 0.1}, "needs a PRNG key"),
        ({"dropout": 1.5}, "from 0 to 1"),
        ({"dropout": 0.1, "key": 0}, "Pass one key"),
        ({"bias": np.ones((4, 4))}, "Pass a function"),
        ({"bias": lambda head, q, k: q < k}, "bias returns bool"),
        ({"bias": lambda head, q, k: jnp.ones(2)}, r"bias returns float32\[2\]"),
    ],
)
def test_bad_biases_and_dropout(options, message):
    with pytest.raises(tk.TreeError, match=message):
        attention(*qkv([1, 2, 3, 4]), **options)


@pytest.mark.parametrize("setting", ["highest", None])
def test_the_matmul_precision_in_force_is_kept(setting):
    def loss(values):
        with jax.default_matmul_precision(setting):
            y = x.with_values(values) @ jnp.ones((4, 3, 3))
            return attention(y, y, y).sum(axis=None)

    x = ragged([2, 0, 1, 3], shape=(1, 3))
    lines = jax.jit(jax.grad(loss)).lower(x.values).as_text().splitlines()
    products = ["HIGHEST" in line for line in lines if "dot_general" in line]
    assert len(products) > 5
    assert set(products) == {bool(setting)}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_large_matrices_are_not_copied_for_each_lane(dtype):
    def product(values, w, offsets):
        return (Ragged(values, offsets) @ w).values

    shapes = [((8192, 4096), dtype), ((8, 4096, 14336), dtype), ((9,), np.int32)]
    arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    memory = jax.jit(with_lanes(256, product)).lower(*arguments).compile().memory_analysis()
    # A CPU has no bfloat16 kernels, so XLA widens those operands first.
    most = 1 if dtype == jnp.float32 else 3
    assert memory.temp_size_in_bytes < most * memory.argument_size_in_bytes
