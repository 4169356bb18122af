"""Two real processes, of two devices each, joined by gloo. many_hosts.py has what they do."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.checkpoint.servers import free_ports
from tests.support import JAX_VERSION, python_environment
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
    [port], hosts = free_ports(1), []
    (folder / "shared").mkdir()
    with contextlib.ExitStack() as stack:
        for index in (0, 1):
            command = [sys.executable, "-m", "tests.checkpoint.many_hosts", port, index]
            log = stack.enter_context((folder / f"{index}.log").open("w"))
            host = subprocess.Popen(
                list(map(str, [*command, folder / "shared", *arguments])),
                env=python_environment(2),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        printed = [host.communicate(timeout=280)[0] for host in hosts]
    logs = "\n".join((folder / f"{index}.log").read_text()[-3000:] for index in (0, 1))
    assert [host.returncode for host in hosts] == [0, 0], logs
    return [[line for line in text.splitlines() if line.isidentifier()] for text in printed]


def test_two_hosts_save_load_and_fail_together(tmp_path):
    scenarios = ["round_trips", "orbax_agrees", "failures", "values_that_differ"]
    assert run_hosts(tmp_path) == [[*scenarios, "death"], scenarios]
    loaded = ck.load(tmp_path / "shared" / "m")
    np.testing.assert_array_equal(loaded["w"], WEIGHT)
    assert loaded["step"] == 7


def test_two_hosts_save_to_a_bucket(tmp_path, s3):
    assert run_hosts(tmp_path, s3.url, json.dumps(s3.options)) == [["remote"]] * 2
    assert not [name for name in s3.client.find(s3.url) if "partial" in name or "tmp" in name]
    s3.client.get(f"{s3.url}/m", str(tmp_path / "copy"), recursive=True)
    names = ck.open(tmp_path / "copy")
    options = {name: ocp.RestoreArgs(str if name == "name" else np.ndarray) for name in names}
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "copy", restore_args=options)
    np.testing.assert_array_equal(restored["w"], WEIGHT)
    assert (restored["step"], restored["name"]) == (7, "run 1")
