import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    """These tests' arrays are tiny, so nearly all their time would go on optimising kernels."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
