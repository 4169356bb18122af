"""Keeps the processes of `jax.distributed` in step, so that one's failure is an error in all.

Every exchange here is the same collective. A process that fails joins whichever one the others
reach next, and sends its error in place of a message.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from treekit._core.errors import TreeError, tree_error
from treekit.checkpoint._lazy import Array
from treekit.checkpoint.storage.files import first_line
from treekit.checkpoint.storage.locations import Location

_MESSAGE_BYTES = 8192
_FAILED, _WELL = "!", " "
_OWN_FOLDER_SUFFIX = ".treekit-own"


def is_alone() -> bool:
    return jax.process_count() == 1


def is_first() -> bool:
    return jax.process_index() == 0


def has_own_folder(path: Location) -> bool:
    """Whether this process writes to a folder that the others can't see."""
    return path.parent.name.endswith(_OWN_FOLDER_SUFFIX)


def replicated(array: Array) -> jax.Array:
    """`array`, which every process holds, as one JAX array."""
    if is_alone():
        return jax.device_put(array)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.make_array_from_callback(array.shape, everywhere, lambda _: array)


def exchange(message: str = "") -> list[str]:
    """Wait for every process, and return each one's message."""
    messages = _gather(_WELL + message)
    for index, text in enumerate(messages):
        if text.startswith(_FAILED):
            raise _stopped(f"process {index} failed: {text[1:]}.")
    return [text[1:] for text in messages]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Every process runs the block. If it fails in one, it fails in all."""
    if is_alone():
        yield
        return
    try:
        yield
    except Exception as error:
        if getattr(error, "is_known_to_all", False):
            raise
        # Orbax's barriers fail so when another process arrives at ours.
        is_mismatch = isinstance(error, AssertionError) and "sync_global_devices" in str(error)
        try:
            if is_mismatch:
                messages = _gather(_WELL, is_past_barrier=True)
                failed = next(
                    (n for n, text in enumerate(messages) if text.startswith(_FAILED)), None
                )
                cause = "the processes are at different points of the program."
                if failed is not None:
                    cause = f"process {failed} failed: {messages[failed][1:]}."
                raise _stopped(cause) from None
            _gather(_FAILED + first_line(error))
        except TreeError:
            if is_mismatch or not isinstance(error, TreeError):
                raise
        error.is_known_to_all = True  # type: ignore[attr-defined]
        raise
    exchange()


def _gather(text: str, is_past_barrier: bool = False) -> list[str]:
    from jax.experimental import multihost_utils

    padded = text.encode(errors="surrogateescape")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    try:
        if not is_past_barrier:
            with contextlib.suppress(AssertionError):
                multihost_utils.sync_global_devices("treekit")
        rows = np.asarray(multihost_utils.process_allgather(np.frombuffer(padded, np.uint8)))
    except (RuntimeError, ValueError) as error:
        raise _stopped(f"another process can't be reached: {first_line(error)}.") from error
    return [row.tobytes().rstrip(b"\0").decode(errors="surrogateescape") for row in rows]


def _stopped(cause: str) -> TreeError:
    error = tree_error(None, cause, "Every process has stopped here. Mend that one, and try again.")
    error.is_known_to_all = True  # type: ignore[attr-defined]
    return error
