"""The tests run twice: with XLA's optimisations off, which compiles quickly, and with them on."""

import jax
import pytest

# These compile next to nothing, or only in a process of their own.
_ONCE = {"test_arrow", "test_example", "test_repack", "test_trees"}


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.rpartition(".")[2] not in _ONCE:
        modes = ["unoptimised", pytest.param("optimised", marks=pytest.mark.slow)]
        metafunc.parametrize("_compilation", modes, indirect=True)


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    is_optimised = getattr(request, "param", None) == "optimised"
    if is_optimised:
        jax.clear_caches()  # The setting is no part of a compiled program's key.
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
