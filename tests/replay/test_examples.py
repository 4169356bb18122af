import re

import pytest

from tests.benchmarks import reverb_load
from tests.replay.servers import on_new_jax, server_python
from tests.support import EXAMPLES, require, run_python

require("cramjam")
pytestmark = pytest.mark.slow


@on_new_jax
def test_the_dqn_learns():
    printed = run_python(EXAMPLES / "reverb_dqn.py", server_python())
    before, after = map(float, re.findall(r"mean return \w+: (\S+)", printed))
    assert before < 0
    # Ignoring the ball scores -0.6. Most runs end at 1, but reverb's sampler takes no seed, and
    # about one in fifty ends while a column is forgotten.
    assert after > 0


@on_new_jax
def test_the_policy_gradient_learns_and_compiles_seldom():
    printed = run_python(EXAMPLES / "reverb_policy_gradient.py", server_python())
    before, after = map(float, re.findall(r"mean length \w+: (\S+)", printed))
    assert before > 20
    assert after < 5  # The shortest ways take 3.4 steps on average.
    assert printed.count("compiling") <= 6


def test_the_acme_example_resumes_from_its_stored_memory(tmp_path):
    require("acme")
    assert run_python(EXAMPLES / "acme_recurrent.py", TMPDIR=str(tmp_path)).splitlines() == [
        "extras: Memory, hidden (32, 4, 8)",
        "actions made again from the stored memory: 100%",
    ]


@on_new_jax
def test_two_actors_and_a_learner_move_every_step_through_a_queue():
    result = reverb_load.run(100_000, server_python())
    assert (result.received, result.lost, result.doubled, result.altered) == (100_000, 0, 0, 0)
    assert not reverb_load.leaking(result), result.growth_mb
