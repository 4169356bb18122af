import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import treekit as tk
from tests.ragged.cases import fails_under_jit, has_callback
from treekit.ragged import Ragged, pack

R = Ragged.from_rows
F8 = jnp.float8_e4m3fn
ODD = 2**24 + 1  # The first integer that float32 rounds.


def ones(dtype):
    return R([np.ones(1, dtype), []])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Ragged.from_arrow(pa.array([[1e5]], pa.list_(pa.float32())), dtype=jnp.float16),
        lambda: pack([{"t": np.array([1e300])}]),
        lambda: pack([{"t": 1e300}]),
        lambda: R([[1e300j]]),
        lambda: Ragged(np.array([-1e300]), [0, 1]),
        lambda: ones(np.float16).to_padded(fill=-1e9),
        lambda: ones(np.float16).max(initial=1e9),
        lambda: ones(np.float16) * 1e5,
        lambda: ones(np.float16) + 100_000,
        lambda: ones(np.int32) / 1e300,
        lambda: ones(F8).to_padded(fill=-np.inf),
        lambda: ones(F8).to_padded(fill=500.0),
        lambda: R([[np.int64(ODD), 0.5]]),
        lambda: R([[jnp.int32(ODD), 0.5]]),
        lambda: R([[2**63 + 1, -1]]),
        lambda: Ragged.from_lengths([ODD, 0.5], [2]),
        lambda: Ragged.from_lengths([jnp.int32(ODD), 0.5], [2]),
        lambda: Ragged.from_lengths([ODD, jnp.float32(0.5)], [2]),
        lambda: Ragged.from_padded([np.array([ODD]), [0.5]], [1, 1]),
    ],
)
def test_a_number_that_would_change_is_refused(build):
    with pytest.raises(tk.TreeError, match="does not fit"):
        build()


def test_floats_round_and_keep_their_infinities():
    numbers = [0.1, np.inf, -np.inf, np.nan, 2**30]
    np.testing.assert_array_equal(R([numbers])[0], np.array(numbers, np.float32))
    assert ones(np.float16).to_padded(fill=-65510.0).tolist() == [[1], [-65504]]
    assert (ones(jnp.bfloat16) * 257)[0].tolist() == [256]
    assert (ones(np.uint8) / 512)[0].tolist() == [1 / 512]


@pytest.mark.parametrize("number", [1e-300, 1766000001.0])
def test_rounding_that_loses_a_number_or_its_units_is_refused(number):
    for build in R, lambda rows: Ragged(rows[0], [0, 1]), lambda rows: R([np.array(rows[0])]):
        with pytest.raises(tk.TreeError, match=r"underflows|whole units"):
            build([[number]])
    for leaf in number, np.array([number]):
        with pytest.raises(tk.TreeError, match=r"^log\.time: ") as caught:
            pack([{"log": {"time": leaf}}])
        assert [str(fault.path) for fault in caught.value.faults] == ["log.time"]
    with pytest.raises(tk.TreeError, match=r"underflows|whole units"):
        ones(np.float32).to_padded(fill=number)
    with pytest.warns(tk.LossWarning, match=r"underflows|whole units"):
        assert Ragged.from_arrow(pa.array([[number]]), jnp.float32).values == np.float32(number)


def test_wide_values_come_out_exactly_or_not_at_all():
    times = np.array([1766000001.0, 1766000003.0, 1766000005.0, 1e300])
    wide = tk.replace(Ragged(np.zeros(4), [0, 2, 3]), {"values": times})
    rows = [times[:2].tolist(), times[2:3].tolist()]
    assert [episode["t"].tolist() for episode in tk.ragged.unpack({"t": wide})] == rows
    assert [row.tolist() for row in wide] == wide.to_arrow().to_pylist() == rows
    assert (wide[1].tolist(), wide.lengths.tolist()) == (rows[1], [2, 1])
    for narrow in Ragged.sum, Ragged.to_padded, lambda x: x[:, 1:], lambda x: x + 1:
        with pytest.raises(tk.TreeError, match="float64 value"):
            narrow(wide)
    with pytest.warns(tk.LossWarning, match="whole units"):
        assert wide.astype(jnp.float32)[1] == np.float32(times[2])


def test_empty_rows_of_a_dtype_with_no_infinity():
    x = ones(F8)
    assert x.max().tolist() == x.logsumexp().at[0].set(1).tolist() == [1, -448]
    assert x.min().tolist() == [1, 448]


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (np.uint8, 255, -1),
        (bool, 1, 2),
        (np.int32, -(2.0**31), 2.0**31),
        (np.int32, 3.0, np.nan),
        (np.float32, 2**30, 2**31 - 1),
        (jnp.bfloat16, 256, 257),
        (np.float16, -2048, -(2**31)),
        (np.float16, -np.inf, -1e9),
        (F8, 448.0, -np.inf),
    ],
)
def test_a_traced_fill_is_checked(dtype, good, bad):
    x = ones(dtype)

    def pad(fill):
        return x.to_padded(fill=fill)

    assert jax.jit(pad)(good).tolist() == [[1], [good]]
    fails_under_jit(pad, bad, match="does not fit")


def test_traced_rows_are_checked():
    def join(*rows):
        return R(rows).values

    large, negative = np.array([2**31 + 5], np.uint32), np.array([-1], np.int32)
    fails_under_jit(join, large, negative, match="2147483653 would overflow int32")
    fails_under_jit(join, [ODD, 0.5], match="16777217 does not survive a cast to float32")
    batch = np.array([[1], [ODD]], np.int32), np.ones((2, 1), np.float32)
    fails_under_jit(jax.vmap(join), *batch, match="16777217 does not survive a cast to float32")
    assert jax.jit(join)(large // 2, negative)[:2].tolist() == [2**30 + 2, -1]


def test_a_checked_cast_has_a_gradient():
    def total(fill):
        return ones(np.float16).to_padded(2, fill).sum()

    assert jax.grad(total)(2.0) == jax.grad(jax.jit(total))(2.0) == 3


def test_a_cast_that_always_fits_needs_no_callback():
    rows = np.ones(1, np.int8), np.ones(1, np.float16), np.ones(1, np.float32)
    assert not has_callback(R, rows)
