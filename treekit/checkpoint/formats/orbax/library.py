"""Orbax itself. Importing this module imports it, which takes seconds."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from treekit._core.errors import import_extra

T = TypeVar("T")

ocp: Any = import_extra("orbax.checkpoint", "orbax-checkpoint", "The Orbax format")
ts: Any = import_extra("tensorstore", "tensorstore", "The Orbax format")
epath: Any = import_extra("etils.epath", "etils", "The Orbax format")
handlers: Any = ocp.type_handlers

TRIM_BYTES = 4 << 20
malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_buffers(moved_bytes: int) -> None:
    """glibc keeps the chunks that TensorStore's threads free, so memory would grow with a file."""
    if malloc_trim and moved_bytes >= TRIM_BYTES:
        malloc_trim(ctypes.c_size_t(0))


def outside_loop(function: Callable[[], T]) -> T:
    """Orbax needs an event loop of its own, and a notebook's thread already runs one."""
    loop = None
    with contextlib.suppress(RuntimeError):
        loop = asyncio.get_running_loop()
    if loop is None:
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
