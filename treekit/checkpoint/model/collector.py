"""Keeps Python's cycle collector out of the way while many small objects are made."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Each entry is a few objects. Scanning them again and again costs more than making them."""
    if was_enabled := gc.isenabled():  # Else another thread may be about to turn it back on.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
