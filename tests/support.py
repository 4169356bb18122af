"""Helpers that tests of every part share."""

import importlib
import os
import pathlib
import subprocess
import sys
import textwrap

import jax
import pytest

ROOT = pathlib.Path(__file__).parent.parent
EXAMPLES = ROOT / "docs" / "examples"
JAX_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:3])


def require(module):
    """Import an optional package. It may be absent unless TREEKIT_REQUIRED lists it."""
    if module.split(".")[0] in os.environ.get("TREEKIT_REQUIRED", "").split(","):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def on_cpu():
    return jax.default_backend() == "cpu"


def xla_flags(devices):
    """Compiling takes most of the tests' time, so XLA is told to be quick where it can be.

    Benchmarks and `latest` keep XLA's own choices. An unknown flag would abort the process.
    """
    flags = [f"--xla_force_host_platform_device_count={devices}"]
    if os.environ.get("TREEKIT_XLA") == "unoptimised":
        flags += [
            "--xla_backend_optimization_level=0",
            "--xla_llvm_disable_expensive_passes=true",
            "--xla_cpu_parallel_codegen_split_count=1",
        ]
        if JAX_VERSION[:2] == (0, 10):
            flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags)


def python_environment(devices=1, **variables):
    """The environment of a child process that has `devices` CPU devices."""
    return {
        **os.environ,
        "XLA_FLAGS": xla_flags(devices),
        "PYTHONPATH": str(ROOT),
        **variables,
    }


def run_python(*arguments, devices=1, timeout=600, cwd=None, **variables):
    """Run Python in a new process, and return what it printed. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=python_environment(devices, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)
