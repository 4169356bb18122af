import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import ROWS, WIDTH, Differentiated, assert_close, nested, normal, ragged
from tests.support import JAX_VERSION
from treekit.ragged import Ragged

mixed = Differentiated(
    lambda x, y, shared, own: (1 - x * y + shared * x) / (own**2 + abs(y) + 1) - x**3 / 9,
    lambda xs, ys, shared, own: [
        (1 - x * y + shared * x) / (o**2 + abs(y) + 1) - x**3 / 9 for x, y, o in zip(xs, ys, own)
    ],
)


@given(lengths=cases.lengths(), seed=cases.seeds, spare=cases.junk)
@example(lengths=[0, 0, 0, 0], seed=0, spare=np.nan)
def test_arithmetic_matches_a_loop(lengths, seed, spare):
    x, y = ragged(lengths, seed, spare=spare), ragged(lengths, seed + 9, (1,), spare, capacity=30)
    mixed.check(x, y, normal(seed, WIDTH), normal(seed, ROWS, 1, WIDTH))


centred = Differentiated(
    lambda x: (x - x.mean(axis=2, keepdims=True)) * x.sum(axis=(1, 2), keepdims=True),
    lambda documents: [
        [(row - row.sum(0) / max(len(row), 1)) * sum(r.sum(0) for r in rows) for row in rows]
        for rows in documents
    ],
)


@given(x=cases.two_levels())
@settings(max_examples=25)
def test_fewer_levels_broadcast_over_more(x):
    centred.check(x)


def unit(x, w, norm):
    return x @ w / norm(x @ w)


normalised = Differentiated(
    lambda x, w: x.map(lambda element: unit(element, w, jnp.linalg.norm)),
    lambda rows, w: [
        np.reshape([unit(element, w, np.linalg.norm) for element in row], (-1, WIDTH))
        for row in rows
    ],
)


@given(x=cases.one_level())
@example(x=ragged([0, 0, 0, 0], spare=0.0))
def test_map_keeps_the_spare_capacity_out_of_gradients(x):
    normalised.check(x, np.eye(WIDTH, dtype=np.float32) + normal(0, WIDTH, WIDTH) / 4)


def test_map_takes_several_arrays_and_returns_trees():
    logits = Ragged.from_rows([np.eye(3)[:2], np.eye(3)[2:]])
    labels = Ragged.from_rows([[0, 2], [2]], capacity=3)
    result = logits.map(lambda row, label: {"picked": row[label], "label": label}, labels)
    assert_close(result["picked"], [np.array([1, 0]), np.array([1])])
    assert_close(result["label"], nested(labels))
    with pytest.raises(tk.TreeError, match="row 0 has 2 elements in one array and 1"):
        logits.map(jnp.add, Ragged.from_rows([[0], [2, 2]]))


@pytest.mark.parametrize(
    "name",
    [
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
        *("and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne"),
    ],
)
def test_every_operator_on_both_sides(name):
    function, x = getattr(operator, name), Ragged.from_rows([[1, 2, 3], [], [4]])
    assert_close(function(x, 3), [function(row, 3) for row in nested(x)])
    assert_close(function(3, x), [function(3, row) for row in nested(x)])


def test_unary_operators():
    x = Ragged.from_rows([[1, -2], [3]])
    for function in operator.neg, operator.pos, operator.abs, operator.invert:
        assert_close(function(x), [function(row) for row in nested(x)])


@pytest.mark.parametrize("dense", [np.float32(2), np.full(3, 2.0), jnp.full((1, 1, 3), 2.0)])
def test_a_dense_array_on_the_left_defers(dense):
    x = ragged([2, 0, 1, 3])
    assert_close(dense - x, [2 - row for row in nested(x)])
    assert_close(jax.jit(operator.sub)(dense, x), [2 - row for row in nested(x)])


def test_python_numbers_are_weakly_typed():
    x = Ragged.from_rows([np.ones(3, jnp.bfloat16)])
    assert (x * 2.5 + 1).dtype == jnp.bfloat16
    with pytest.raises(tk.TreeError, match="300 would overflow uint8"):
        Ragged.from_rows([np.ones(3, np.uint8)]) + 300


@pytest.mark.parametrize("shape", [(1, 1), ()])
def test_the_gradient_of_a_broadcast_is_accumulated_in_float32(shape):
    x = Ragged.from_rows([np.ones(1000, jnp.bfloat16)] * 2)
    scale = jnp.ones((2, 1) if shape else (), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda scale: (x * scale).sum(axis=None)))(scale)
    assert_close(gradient.sum(), 2000, 1e-2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.ones((24, 3)), "must have size 1 where it meets a ragged one"),
        (np.ones((4, 3)), r"x\[:, None\]"),
        (np.ones((5, 1, 3)), "equal, or 1"),
        (np.ones(2), "equal, or 1"),
        (np.ones((1, 4, 1, 3)), "Line up"),
        (ragged([2, 0, 1, 3], shape=()), r"r\[..., None\]"),
        (ragged([2, 0, 1]), "different numbers of rows"),
        (ragged([2, 1, 0, 3]), "row 1 has 0 elements in one array and 1"),
        (ragged([2, 0, 1, 30], capacity=40), "row 3 has 3 elements in one array and 30"),
    ],
)
def test_operands_that_do_not_fit(other, message):
    with pytest.raises(tk.TreeError, match=message):
        ragged([2, 0, 1, 3]) + other


def test_unequal_traced_lengths_raise_at_run_time():
    x, y = ragged([2, 0, 1, 3]), ragged([2, 1, 0, 3])
    cases.fails_under_jit(lambda x, y: (x + y).values, x, y, match="lengths along axis 1 differ")
    x, y = Ragged.from_rows([[[1], [2, 3]]]), Ragged.from_rows([[[1, 2], [3]]])
    cases.fails_under_jit(lambda x, y: (x + y).sum(None), x, y, match="along axis 2 differ")


@pytest.mark.parametrize(
    "function",
    [
        jnp.exp,
        jnp.mean,
        jnp.sum,
        jnp.asarray,
        jnp.zeros_like,
        jnp.linalg.norm,
        jax.nn.relu,
        np.asarray,
        np.exp,
        np.sum,
        lambda x: jnp.add(x, 1),
        lambda x: jnp.concatenate([x, x]),
        lambda x: jnp.dot(x, jnp.ones(3)),
        lambda x: jnp.einsum("btd->b", x),
    ],
)
def test_dense_functions_fail_with_a_remedy(function):
    # JAX 0.4's sum and max refuse an object without asking it anything.
    silent = function is jnp.sum and JAX_VERSION < (0, 5)
    with pytest.raises((tk.TreeError, TypeError), match="Ragged" if silent else r"r\.map"):
        function(ragged([2, 0, 1, 3]))


def test_truth_is_ambiguous():
    x = ragged([1, 1, 1, 1])
    with pytest.raises(tk.TreeError, match="ambiguous"):
        bool(x == x)
    assert x != "text"


def test_no_gradient_when_every_row_is_empty():
    def loss(w, x):
        return x.map(lambda e: jnp.sqrt(e - 1) * w).sum(axis=None)

    empty, full = Ragged.from_rows([[], []]), Ragged.from_rows([[5.0], []])
    for gradient in jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss)):
        assert [gradient(2.0, empty), gradient(2.0, full)] == [0, 2]
    batch = tk.stack([empty, full])
    assert jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, batch).sum())(2.0) == 2


@pytest.mark.parametrize("function", [operator.mul, operator.add, operator.eq, operator.ne])
@pytest.mark.parametrize("other", [[1, 2, 3], [[1.0], [2.0, 3.0]], (1,)])
def test_a_list_is_no_operand(function, other):
    x = Ragged.from_rows([[1.0], [2.0, 3.0]])
    for operands in (x, other), (other, x):
        with pytest.raises(tk.TreeError, match=r"Ragged\.from_rows\(rows\) or jnp\.array"):
            function(*operands)
