"""Whole programs, each in a process of its own."""

import pytest

from tests.support import EXAMPLES, require, run_code, run_python

pytestmark = pytest.mark.slow


def test_the_two_level_model_matches_padding_and_trains():
    output = run_python(EXAMPLES / "two_level_model.py", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    verdict, *steps = output.splitlines()
    assert "match the padded model's" in verdict
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] / 3


def test_the_decoder_matches_padding_trains_and_generates():
    require("optax")
    output = run_python(EXAMPLES / "decoder.py", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    matches, exports, *lines = output.splitlines()
    assert "match the padded model's" in matches
    assert "jax.export takes" in exports
    assert lines[3:] == [
        "Rows differ.",
        "Offsets say where each row starts.",
        "A cache holds the keys and values of the tokens so far.",
        "Every row sees only itself, however long its neighbours are.",
    ]


@pytest.mark.cpu
def test_stock_layers_train_on_four_devices_and_match_the_packed_model():
    require("flax.nnx")
    output = run_python(EXAMPLES / "nnx_decoder.py", devices=4, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    verdict, *steps = output.splitlines()
    assert "On 4 devices, the loss matches the packed model's" in verdict
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] / 2


def test_64_bits():
    run_code(
        """
        import jax, numpy as np
        from treekit.ragged import Ragged, attention, concatenate, repack

        x = Ragged.from_rows([[2**40, 1], [3]])
        assert x.sum(axis=1).tolist() == [2**40 + 1, 3] and x.offsets.dtype == np.int32

        @jax.jit
        @jax.grad
        def gradient(values, lengths):
            y = Ragged.from_lengths(values, lengths) @ np.ones((2, 2, 2))
            y = repack(attention(y, y, y, causal=True).cumsum(axis=1), "b t h d -> b (t h) d")
            y = concatenate([y[:, 1:], y.filter(y[..., 0] > 0).reverse()])[lengths % 2]
            y = y.scan(lambda total, x: (total + x,) * 2, 0)[1]
            y *= y.positions.astype(float)[..., None]
            assert y.argmax().dtype == np.int64 and y.offsets.dtype == np.int32
            y += y[:, :1].last(0)[:, None]
            return y.std(axis=1).sum() + y.to_padded(5000).sum()

        assert gradient(np.ones((5000, 1, 2)), np.array([2, 3])).dtype == np.float64
        try:
            jax.block_until_ready(jax.jit(Ragged)(np.ones(2), np.array([0, 2**32 + 1])))
        except Exception as error:
            assert "offsets" in str(error)
        else:
            raise AssertionError("the offsets wrapped")
        """,
        JAX_ENABLE_X64="1",
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
        JAX_NUMPY_DTYPE_PROMOTION="strict",
    )
