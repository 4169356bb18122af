import re

import pytest

from tests.support import EXAMPLES, run_code, run_python


@pytest.mark.slow
def test_the_evolution_strategy_learns():
    printed = run_python(EXAMPLES / "evolution_strategy.py")
    before, after = map(int, re.findall(r": (\d+) of", printed))
    assert before < 100
    assert after > 180


@pytest.mark.slow
def test_the_fused_ensemble_learns_what_the_tree_does():
    source = (EXAMPLES / "fused_ensemble.py").read_text()
    smaller = source.replace("STEPS = 24,", "STEPS = 8,")  # compiling takes most of its time
    assert smaller != source
    printed = run_code(smaller)
    pattern = r"error (\S+); members differ by (\S+) on the data, and by (\S+) far"
    tree, fused = (list(map(float, found)) for found in re.findall(pattern, printed))
    error, near, far = fused
    assert error < 0.05
    assert far > 10 * near
    assert fused == pytest.approx(tree, abs=0.02)
