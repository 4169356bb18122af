import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import WIDTH, Differentiated, assert_close, nested, normal, ragged
from treekit.ragged import Ragged, _segments

directions = pytest.mark.parametrize("reverse", [False, True])


@pytest.fixture(autouse=True, scope="module", params=["stepwise", "in lanes"])
def _kernel(request):
    """A CPU can run an accelerator's way too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_segments, "on_cpu", lambda: request.param == "stepwise")
        jax.clear_caches()
        yield
    jax.clear_caches()


def cell(xp, w, state, x):
    """Its gradient is NaN at x = 0, so zeros in the spare capacity would not be harmless."""
    state = xp.tanh(state @ w + x / xp.sqrt((x * x).sum()))
    return state, 2 * state


def loop(function, init, row, reverse):
    carry, ys = init, np.zeros(row.shape)
    for i in range(len(row))[:: -1 if reverse else 1]:
        carry, ys[i] = function(carry, row[i])
    return carry, ys


@functools.cache
def recurrent(reverse):
    def operation(x, w, init):
        carries, ys = x.scan(functools.partial(cell, jnp, w), init, reverse)
        return tk.ragged.concatenate([ys, carries[:, None]])

    def by_loop(rows, w, init):
        results = [loop(functools.partial(cell, np, w), init, row, reverse) for row in rows]
        return [np.concatenate([ys, carry[None]]) for carry, ys in results]

    return Differentiated(operation, by_loop)


@directions
@given(x=cases.one_level())
@example(x=ragged([0, 0, 0, 0]))
@example(x=ragged([0, 24, 0, 0]))
@example(x=ragged([1, 0, 1, 2]))
@settings(max_examples=20)
def test_values_and_derivatives_match_a_loop(reverse, x):
    recurrent(reverse).check(x, normal(1, WIDTH, WIDTH) / 2, normal(2, WIDTH))


@directions
def test_a_row_never_affects_its_neighbours(reverse):
    clean, others = ragged([3, 4, 5, 0]), (normal(1, WIDTH, WIDTH), normal(2, WIDTH))
    outcomes = []
    for x in clean, clean.with_values(clean.values.at[3:7].set(np.nan)):
        result, gradients, _ = recurrent(reverse).run((x, *others), [np.asarray(x.values), *others])
        arrays = nested(result), nested(x.with_values(gradients[0]))
        outcomes.append([rows[i] for rows in arrays for i in (0, 2, 3)])
    assert_close(*outcomes, tolerance=cases.run_to_run())


def discount(later, reward):
    return (reward + 0.5 * later,) * 2


@given(x=cases.two_levels())
@settings(max_examples=10)
def test_the_innermost_rows_of_two_levels(x):
    carries, ys = returns(x)
    expected = [[loop(discount, np.zeros(WIDTH), row, True) for row in rows] for rows in nested(x)]
    assert_close(carries, [[carry for carry, _ in rows] for rows in expected])
    assert_close(ys, [[y for _, y in rows] for rows in expected])


returns = jax.jit(lambda x: x.scan(discount, 0, reverse=True))


def test_vmap_with_offsets_of_their_own():
    members = [ragged([2, 0, 1, 3], 1), ragged([0, 24, 0, 0], 2)]
    for ys, member in zip(tk.unstack(jax.vmap(returns)(tk.stack(members))[1]), members):
        assert_close(ys, [loop(discount, 0, row, True)[1] for row in nested(member)])


def test_gradients_of_shared_weights_under_shard_map():
    def loss(w, values, offsets):
        x = Ragged(values[0], offsets[0])[:, 1:].map(lambda element: element * w)
        carries, ys = x.scan(lambda c, e: (c * w + e,) * 2, 0.0)
        return (carries.sum() + (ys - ys.mean(keepdims=True)).last(w).sum())[None]

    def by_loop(w):
        rows = [row[1:] * w for member in members for row in nested(member)]
        results = [loop(lambda c, e: (c * w + e,) * 2, 0, row, False) for row in rows]
        return sum(np.sum(c + (ys[-1] - ys.mean(0) if len(ys) else w)) for c, ys in results)

    members = [ragged([30, 0, 5], 0, capacity=40), ragged([2, 20, 1], 1, capacity=40)]
    batch, w, direction = tk.stack(members), normal(2, WIDTH) / 4, normal(3, WIDTH)
    sharded = cases.over_two_devices(loss)
    gradient = jax.jit(jax.grad(lambda w: sharded(w, batch.values, batch.offsets).sum()))(w)
    assert_close(np.vdot(gradient, direction), cases.slope(by_loop, w, direction), 1e-3)


def test_pytrees_and_keys_as_carry_and_y():
    def step(carry, x):
        key, _ = jax.random.split(carry["key"])
        return {"key": key, "count": carry["count"] + 1}, (x > 1, None, carry["count"])

    key = jax.random.key(0)
    carries, ys = Ragged.from_rows([[1, 2], [], [3]]).scan(step, {"key": key, "count": 0})
    assert carries["count"].tolist() == [2, 0, 1]
    assert carries["key"][1] == key
    assert carries["key"][2] == jax.random.split(key)[0]
    assert [row.tolist() for row in ys[0]] == [[False, True], [], [True]]
    assert ys[1] is None
    assert [row.tolist() for row in ys[2]] == [[0, 1], [], [0]]


@pytest.mark.parametrize(("capacity", "offsets"), [(0, [0]), (0, [0, 0, 0]), (2, [0]), (2, [0, 0])])
def test_nothing_to_scan(capacity, offsets):
    def loss(scale, offsets):
        x = Ragged(jnp.full(capacity, jnp.nan), offsets)
        carries, ys = x.scan(lambda c, x: (jnp.log(-scale * x * c),) * 2, scale)
        return carries.sum() + ys.sum(axis=None)

    for run in jax.grad(loss), jax.jit(jax.grad(loss)):
        assert run(2.0, np.array(offsets)) == len(offsets) - 1


@pytest.mark.parametrize(
    ("function", "init", "message"),
    [
        (lambda c, x: c, 0.0, "Return a pair"),
        (lambda c, x: ((c, c), x), 0.0, "init's structure"),
        (lambda c, x: (x, x), {"h": jnp.zeros(3)}, "init's structure"),
        (
            lambda c, x: ({"h": x}, x),
            {"h": jnp.zeros((4, 3))},
            r"\['h'\] starts as float32\[4, 3\]",
        ),
        (lambda c, x: (x, x), jnp.zeros(3, int), r"returns float32\[3\]"),
        (lambda c, x: (0.5, x), jnp.int32(0), r"returns float32\[\]"),
    ],
)
def test_a_carry_that_changes(function, init, message):
    with pytest.raises(tk.TreeError, match=message):
        ragged([1, 2, 0, 1]).scan(function, init)


def test_advantages_over_a_packed_tree():
    def advantages(rewards, values, discounts):
        def step(later, reward, now):
            error = reward + now["discount"] * now["next"] - now["value"]
            total = error + 0.9 * now["discount"] * later["total"]
            return {"total": total}, (total, total + now["value"])

        steps = {"value": values[:, :-1], "next": values[:, 1:], "discount": discounts}
        _, (advantage, target) = rewards.scan(step, {"total": 0.0}, steps, reverse=True)
        return advantage * target

    def by_loop(rewards, values, discounts):
        rows = []
        for reward, value, discount in zip(rewards, values, discounts):
            row, later = np.zeros(len(reward)), 0
            for t in reversed(range(len(reward))):
                row[t] = later = reward[t] + discount[t] * (value[t + 1] + 0.9 * later) - value[t]
            rows.append(row * (row + value[:-1]))
        return rows

    def episodes(lengths):
        values = ragged(np.add(lengths, 1), 1, (), capacity=32)
        return ragged(lengths, 0, ()), values, ragged(lengths, 2, ()) / 3

    members = episodes([3, 0, 1, 5]), episodes([0, 9, 2, 2])
    cases.check_every_transformation(advantages, by_loop, *members)
    with pytest.raises(tk.TreeError, match="lengths along axis 1 differ"):
        advantages(members[0][0], *members[1][1:])


def test_reverse_by_position():
    x = ragged([3, 0, 1, 5])
    assert_close(x.scan(discount, 0.0, True)[1], nested(returns(x)[1]))


def _draw(key, x):
    key, own = jax.random.split(key)
    return key, jax.random.uniform(own)


def _call_numpy(total, x):
    return total + jax.pure_callback(np.asarray, jax.ShapeDtypeStruct((), x.dtype), x), total


def _guarded_loop(total, x):
    """Without its guard, the loop would take billions of steps for x = 0."""

    def climb():
        return jax.lax.while_loop(lambda n: n != 8, lambda n: n + 1, 9 - x)

    return total + jax.lax.cond(x > 0, climb, lambda: 0), total


@pytest.mark.parametrize("function", [_draw, _call_numpy, _guarded_loop])
def test_a_function_that_vmap_would_change_gives_what_lax_scan_does(function):
    init, row = jax.random.key(0, impl="rbg") if function is _draw else 0, jnp.arange(16) % 3
    ys = jax.jit(lambda x: x.scan(function, init)[1])(Ragged(row, [0, 16]))
    np.testing.assert_array_equal(ys.values, jax.lax.scan(function, init, row)[1])


def test_side_effects_follow_the_elements_order():
    seen = []

    def note(carry, x):
        return carry, jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)

    Ragged(jnp.arange(16), [0, 16]).scan(note, 0)
    jax.effects_barrier()
    assert seen[:16] == [*range(16)]
