import pytest

from tests.support import EXAMPLES, require, run_python

pytestmark = pytest.mark.slow


def test_the_two_level_model_matches_padding_and_trains():
    output = run_python(EXAMPLES / "two_level_model.py", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    verdict, *steps = output.splitlines()
    assert "match the padded model's" in verdict
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] / 3


def test_the_decoder_matches_padding_trains_and_generates():
    require("optax")
    matches, exports, *lines = run_python(EXAMPLES / "decoder.py").splitlines()
    assert "match the padded model's" in matches
    assert "jax.export takes" in exports
    assert lines[3:] == [
        "Rows differ.",
        "Offsets say where each row starts.",
        "A cache holds the keys and values of the tokens so far.",
        "Every row sees only itself, however long its neighbours are.",
    ]
