"""Casts against exact arithmetic, on the host and on a device."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treekit as tk
from tests.promise.cases import EXTENSION_DTYPES
from tests.trees import any_bits
from treekit._core.casts import cast, cast_number, find_loss, is_exact_cast, unrepresentable

NUMPY = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32"]
REALS = [*map(np.dtype, [*NUMPY, "float64"])] + [
    dtype for dtype in EXTENSION_DTYPES if "complex" not in dtype.name
]
SMALL = [dtype for dtype in REALS if dtype.itemsize == 1]


def every_value(dtype):
    bits = 1 if dtype.kind == "b" else int(next(filter(str.isdigit, dtype.name)))
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


def is_same_number(a, b):
    return a == b or (a != a and b != b)  # Python compares integers with floats exactly


@pytest.mark.parametrize("source", SMALL, ids=str)
def test_every_small_value_is_a_loss_exactly_if_it_changes(source):
    values = every_value(source)
    for target in REALS:
        pairs = zip(values.tolist(), cast(values, target).tolist())
        kept = np.array([is_same_number(*pair) for pair in pairs])
        assert find_loss(values[kept], target, exact=True) is None, target
        assert not unrepresentable(values[kept], target).any(), target
        assert kept.all() or not is_exact_cast(source, target), target
        for value in values[~kept][:: len(values) // 8 or 1]:
            assert find_loss(np.array([value], source), target, exact=True), (value, target)


@settings(max_examples=500)
@given(st.floats() | st.integers(-(2**70), 2**70), st.sampled_from(REALS))
def test_a_number_without_a_loss_is_at_most_rounded(number, dtype):
    array, loss = cast_number(number, dtype)
    held = array.item()
    if is_same_number(held, number):
        assert loss is None
    elif loss is None:
        assert isinstance(number, float)
        assert "float" in dtype.name
        assert math.isfinite(held)
        assert abs(Fraction(held) - Fraction(number)) < abs(Fraction(number))


@pytest.mark.parametrize("target", ["bool", "int8", "uint32", "float16", "bfloat16", "float32"])
@settings(max_examples=40)
@given(any_bits(["float32", "int32", "bfloat16", "complex64"], [(2,)]))
def test_a_device_gives_the_hosts_answer(target, values):
    target, on_device = np.dtype(target), jnp.asarray(values)
    assert repr(find_loss(on_device, target)) == repr(find_loss(values, target))
    assert (
        jax.jit(unrepresentable, static_argnums=1)(on_device, target).tolist()
        == unrepresentable(values, target).tolist()
    )
    if target.kind in "biu":
        assert (
            jax.jit(cast, static_argnums=1)(on_device, target).tolist()
            == cast(values, target).tolist()
        )


def test_the_worst_loss_is_found_wherever_it_lies():
    values = np.ones((3, 50_000), ">f4").T
    values[0, 0], values[-1, -1] = 1e-30, 70000.0
    assert find_loss(values, np.dtype(np.float16))[:2] == ("overflow", 70000.0)
    assert find_loss(values[:-1], np.dtype(np.float16))[:2] == ("underflow", 1e-30)


@pytest.mark.parametrize("dtype", EXTENSION_DTYPES, ids=str)
def test_every_extension_dtype_has_its_kind(dtype):
    assert tk.is_inexact_array(np.zeros(1, dtype)) == ("int" not in dtype.name)
