import os

import jax
import pytest


def _set_optimised(is_optimised):
    if jax.config.values["jax_disable_most_optimizations"] == is_optimised:
        jax.config.update("jax_disable_most_optimizations", not is_optimised)
        jax.clear_caches()  # The setting is no part of a compiled program's key.


@pytest.fixture(autouse=True, scope="package")
def _compilation():
    """Unoptimised, which is quick, unless TREEKIT_XLA says otherwise."""
    was_optimised = not jax.config.values["jax_disable_most_optimizations"]
    _set_optimised(os.environ["TREEKIT_XLA"] != "unoptimised")
    yield
    _set_optimised(was_optimised)


@pytest.fixture(scope="module")
def _unoptimised():
    """For the tests that compile hundreds of programs."""
    was_optimised = not jax.config.values["jax_disable_most_optimizations"]
    _set_optimised(False)
    yield
    _set_optimised(was_optimised)
