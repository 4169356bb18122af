import jax
import pytest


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
