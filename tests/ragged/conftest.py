"""TREEKIT_XLA says how XLA compiles these tests: unoptimised, which is quick, optimised or both."""

import os

import jax
import pytest

_MODES = {
    "unoptimised": ["unoptimised"],
    "optimised": ["optimised"],
    "both": ["unoptimised", "optimised"],
}[os.environ["TREEKIT_XLA"]]


@pytest.fixture(autouse=True, scope="package", params=_MODES)
def _compilation(request):
    jax.clear_caches()  # The setting is no part of a compiled program's key.
    jax.config.update("jax_disable_most_optimizations", request.param == "unoptimised")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that gains an item whenever XLA compiles."""
    events, active = [], [True]

    def listen(event, duration, **_):
        if active and event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    active.clear()
