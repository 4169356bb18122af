import re

from tests.support import EXAMPLES, run_python


def test_the_evolution_strategy_learns():
    printed = run_python(EXAMPLES / "evolution_strategy.py")
    before, after = map(int, re.findall(r": (\d+) of", printed))
    assert before < 100
    assert after > 180
