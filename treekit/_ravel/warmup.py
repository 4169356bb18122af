"""Which executor works outside a trace, the host or the device. Both give the same bits."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

import jax
from jax.sharding import Sharding

from treekit._core.compat import is_tracer
from treekit._core.dtypes import Array
from treekit._ravel import placement

Strategy = Literal["auto", "host", "compiled", "accelerator"]
"""On a CPU "auto" starts as "host", and turns "compiled" once the calls have paid for it."""

MOST_UNCOMPILED_CALLS = 256

_forced: contextvars.ContextVar[Strategy] = contextvars.ContextVar("strategy", default="auto")
current = _forced.get


@contextlib.contextmanager
def forced(strategy: Strategy) -> Iterator[None]:
    """Lets a CPU test each strategy, the accelerator's included."""
    token = _forced.set(strategy)
    try:
        yield
    finally:
        _forced.reset(token)


def host_serves(sharding: Sharding | None) -> bool:
    """Whether data with this sharding is in the host's memory already, and in one piece."""
    return (
        current() != "accelerator"
        and jax.default_backend() == "cpu"
        and not placement.is_spread(sharding)
    )


def is_on_host(array: Array) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return not is_tracer(array) and host_serves(array.sharding)
