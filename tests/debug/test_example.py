import runpy
import types

import numpy as np
import pytest

import treekit as tk
from tests.support import EXAMPLES, require

pytestmark = [pytest.mark.standard_promotion, pytest.mark.slow]


@pytest.fixture(scope="module")
def example():
    require("torch")
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "find_departure.py")))


def test_the_example_finds_the_activation(example, capsys):
    example.main()
    out = capsys.readouterr().out
    assert "The port departs at blocks.0.down" in out
    assert out.endswith("With the exact GELU: No differences.\n")
    assert len(out.splitlines()) < 8


@pytest.mark.parametrize("layer", [2, 10])
def test_a_square_matrix_that_was_not_transposed(example, layer):
    x = np.random.default_rng(1).normal(size=(8, example.WIDTH)).astype(np.float32)
    original, name = example.torch_model(), f"blocks_{layer}.up.kernel"
    params = example.load_weights(original, x)
    params = tk.replace(params, {name: tk.get(params, name).T})
    differences = example.compare(original, example.Port(approximate=False), params, x)
    assert str(differences[0].path) == f"blocks.{layer}.up"
    assert differences[0].error > 0.1
    first_line = str(differences).splitlines()[1]
    assert first_line.lstrip().replace("{", "").startswith(f"blocks.{layer}")
    assert ".up:" in first_line
