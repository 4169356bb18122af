import os

import jax
import pytest


@pytest.fixture(scope="module")
def _unoptimised():
    """For the tests that compile hundreds of programs, whatever TREEKIT_XLA says."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    if os.environ["TREEKIT_XLA"] != "unoptimised":
        jax.clear_caches()  # The setting is no part of a compiled program's key.
