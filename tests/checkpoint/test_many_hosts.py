"""Two real processes, of two devices each, joined by gloo. many_hosts.py has what they do."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.checkpoint.servers import run_two_hosts
from tests.support import JAX_VERSION
from treekit import checkpoint as ck

pytestmark = [
    pytest.mark.slow,
    pytest.mark.standard_promotion,
    pytest.mark.skipif(
        JAX_VERSION < (0, 5), reason="Orbax itself fails on many hosts with this JAX"
    ),
]

WEIGHT = np.random.default_rng(0).random((512, 512), np.float32)


def run_hosts(folder, *arguments):
    """The scenarios that each process got through."""
    (folder / "shared").mkdir()
    printed = run_two_hosts("tests.checkpoint.many_hosts", folder, folder / "shared", *arguments)
    return [[line for line in text.splitlines() if line.isidentifier()] for text in printed]


def test_two_hosts_save_load_and_fail_together(tmp_path):
    scenarios = ["round_trips", "orbax_agrees", "failures", "values_that_differ"]
    assert run_hosts(tmp_path) == [[*scenarios, "death"], scenarios]
    loaded = ck.load(tmp_path / "shared" / "m")
    np.testing.assert_array_equal(loaded["w"], WEIGHT)
    assert loaded["step"] == 7


@pytest.mark.any_jax
def test_two_hosts_save_to_a_bucket(tmp_path, s3):
    assert run_hosts(tmp_path, s3.url, json.dumps(s3.options)) == [["remote"]] * 2
    assert not [name for name in s3.client.find(s3.url) if "partial" in name or "tmp" in name]
    s3.client.get(f"{s3.url}/m", str(tmp_path / "copy"), recursive=True)
    names = ck.open(tmp_path / "copy")
    options = {name: ocp.RestoreArgs(str if name == "name" else np.ndarray) for name in names}
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "copy", restore_args=options)
    np.testing.assert_array_equal(restored["w"], WEIGHT)
    assert (restored["step"], restored["name"]) == (7, "run 1")
