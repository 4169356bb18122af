"""What one entry point takes for a loss, all do."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk

C = tk.checkpoint
LOSSES = [
    (70000.0, "float16"),
    (1e39, "float32"),
    (-3.4e38, "bfloat16"),
    (500.0, "float8_e4m3fn"),
    (float("inf"), "float8_e4m3fn"),
    (1e-60, "float32"),
    (1e-9, "float16"),
    (1766000001.0, "float32"),
    (2049.0, "float16"),
    (1 + 2j, "float32"),
    (2**24 + 1, "float32"),
    (257, "bfloat16"),
    (300, "int8"),
    (-1, "uint32"),
    (0.5, "int32"),
    (float("nan"), "int32"),
    (2, "bool"),
]
HARMLESS = [
    (0.1, "float32"),
    (0.1, "bfloat16"),
    (65504.0, "float16"),
    (1e12, "float32"),
    (-1e9, "bfloat16"),
    (1e-7, "float16"),
    (float("-inf"), "float16"),
    (float("nan"), "float8_e4m3fn"),
    (1 + 0j, "float32"),
    (2**24, "float32"),
    (3.0, "int32"),
    (1, "bool"),
]


def unravel(value, dtype):
    # A vector of the layout's own kind gives the leaves their dtypes back.
    like = {"x": np.zeros(1, dtype), "y": np.zeros(0, type(value))}
    tk.Layout(like, dtype=type(value)).unravel(np.array([value]))


def ravel_to(value, dtype):
    tk.ravel({"x": np.array([value])}, dtype=dtype)


ENTRY_POINTS = {
    "encode": lambda value, dtype: tk.Codec({"x": np.zeros((), dtype)}).encode({"x": value}),
    "stack": lambda value, dtype: tk.stack([{"x": jnp.zeros((), dtype)}, {"x": value}]),
    "layout.ravel": lambda value, dtype: tk.Layout({"x": jnp.zeros((), dtype)}).ravel({"x": value}),
    "unravel": unravel,
    "ravel(dtype=)": ravel_to,
    "load": lambda value, dtype: C.load(
        {"x": np.array([value])}, {"x": jnp.zeros(1, dtype)}, cast=True
    ),
    "rule": lambda value, dtype: C.load({"x": np.array([value])}, None, [C.Rule("x", dtype=dtype)]),
}
EXCEPTIONS = {
    # `dtype=` is the documented way to accept a rounded integer.
    *[("ravel(dtype=)", "16777217"), ("ravel(dtype=)", "257")],
    # A checkpoint's complex tensor is refused by its dtype, before any value is read.
    *[("load", "(1+0j)"), ("rule", "(1+0j)")],
}


def is_told(function, *arguments):
    with warnings.catch_warnings(action="error"):
        try:
            function(*arguments)
        except (tk.TreeError, tk.LossWarning) as error:
            assert "x" in error.path or "x" in str(error).split(), error  # noqa: PT017
            return True
    return False


@pytest.mark.parametrize(("value", "dtype"), LOSSES + HARMLESS)
def test_entry_points_agree_on_a_cast(value, dtype):
    is_loss = any(value is lost and dtype == to for lost, to in LOSSES)
    names = [name for name in ENTRY_POINTS if (name, repr(value)) not in EXCEPTIONS]
    told = {name: is_told(ENTRY_POINTS[name], value, dtype) for name in names}
    assert told == dict.fromkeys(names, is_loss)


@pytest.mark.parametrize(
    ("number", "is_loss"),
    [
        *[(number, True) for number in (1766000001.0, 1e-60, 1e-40, 1e39, 2**31, 1e-60j)],
        *[(number, False) for number in (0.1, 1e12, 1e-30, float("inf"), 2**31 - 1, 0.1j)],
    ],
)
def test_entry_points_agree_with_check_on_a_python_number(number, is_loss):
    tree = {"w": jnp.ones(1, type(number)), "x": number}
    told = {
        "check": bool(tk.check(tree)),
        "ravel": is_told(tk.ravel, tree),
        "ravel_bytes": is_told(tk.ravel_bytes, tree),
        "stack": is_told(tk.stack, [tree, tree]),
        "encode": is_told(tk.Codec(tree).encode, tree),
        "pack": is_told(tk.ragged.pack, [tree, tree]),
    }
    assert told == dict.fromkeys(told, is_loss)
