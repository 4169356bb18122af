"""The benchmark of everyday calls leaves out no public function."""

import inspect

import pytest

import treekit as tk


@pytest.mark.any_jax
def test_every_public_function_has_a_row():
    from tests.benchmarks.bench_everyday import all_rows

    timed = {name.strip() for row in all_rows().values() for name in row.call.split(",")}
    for prefix, module in (("", tk), ("checkpoint.", tk.checkpoint), ("ragged.", tk.ragged)):
        functions = {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}
        assert {prefix + name for name in functions} - timed <= {"is_inexact_array"}  # in mask's
