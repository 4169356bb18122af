import jax
import numpy as np

import treekit as tk


def unfused(tree):
    """`tree` with each `Fused` in it unfused."""

    def is_fused(node):
        return isinstance(node, tk.Fused)

    return jax.tree.map(lambda x: x.unfuse() if is_fused(x) else x, tree, is_leaf=is_fused)


def assert_agree(ours, plain, rtol=2e-5, atol=1e-6):
    """The same paths, shapes, dtypes and weak types, and values that differ only by rounding."""
    (ours, _), (plain, _) = map(jax.tree_util.tree_flatten_with_path, (ours, plain))
    assert [path for path, _ in ours] == [path for path, _ in plain]
    for (path, left), (_, right) in zip(ours, plain):
        name = jax.tree_util.keystr(path)
        for field in ("shape", "dtype", "weak_type"):
            assert getattr(left, field, None) == getattr(right, field, None), (name, field)
        if hasattr(left, "dtype") and jax.dtypes.issubdtype(left.dtype, jax.dtypes.prng_key):
            left, right = map(jax.random.key_data, (left, right))
        left, right = (np.asarray(x).astype(complex) for x in (left, right))
        np.testing.assert_allclose(left, right, rtol, atol, err_msg=name)


def count(primitive, jitted, *arguments):
    """How often an operation such as "sqrt" is in the program that XLA gets."""
    return jitted.lower(*arguments).as_text().count(f"stablehlo.{primitive} ")


def layers(number=4, seed=0):
    """A network of 2 × 2 layers."""
    values = np.random.default_rng(seed).normal(size=(number, 3, 2)).astype(np.float32)
    return jax.device_put([{"kernel": value[1:], "bias": value[0]} for value in values])


def loss(params):
    x = np.array([0.5, -1], np.float32)
    for layer in params:
        x = jax.numpy.tanh(x @ layer["kernel"] + layer["bias"])
    return x.sum()
