from tests.support import EXAMPLES, run_python


def test_the_two_level_model_matches_padding_and_trains():
    verdict, *steps = run_python(EXAMPLES / "two_level_model.py").splitlines()
    assert "match the padded model's" in verdict
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < losses[0] / 3
