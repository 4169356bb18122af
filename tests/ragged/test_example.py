from tests.support import EXAMPLES, run_python


def test_the_two_level_model_matches_padding_and_trains():
    output = run_python(EXAMPLES / "two_level_model.py", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    verdict, *steps = output.splitlines()
    assert "match the padded model's" in verdict
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] / 3
