"""Who does the work, the host or the device. Every choice gives the same bits."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Literal

import jax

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


def host_serves(sharding: Any) -> bool:
    """Whether data with this sharding is in the host's memory already, and in one piece."""
    return (
        current() != "accelerator"
        and jax.default_backend() == "cpu"
        and not placement.is_spread(sharding)
    )


def calls_that_pay_for_compiling(leaves: int, leaves_to_compile: int) -> int:
    """Compiling a leaf takes about as long as 300 uncompiled unravels of it."""
    return min(MOST_UNCOMPILED_CALLS, 300 * leaves_to_compile // max(leaves, 1))
