"""Keeps the processes of `jax.distributed` in step, so that one's failure is an error in all.

Every exchange here is the same collective. A process that fails joins whichever one the others
reach next, and sends its error in place of a message.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from treekit._core.dtypes import HostArray
from treekit._core.errors import TreeError, tree_error
from treekit.checkpoint.storage.limits import first_line
from treekit.checkpoint.storage.url import Location

_MESSAGE_BYTES = 8192
_FAILED, _WELL = "!", " "
_KNOWN_TO_ALL = "_known_to_all_processes"  # Set on an error that needs no more exchanges.
OWN_FOLDER_SUFFIX = ".treekit-own"


def is_single_process() -> bool:
    return int(jax.process_count()) == 1


def is_first() -> bool:
    return not jax.process_index()


def has_own_folder(path: Location) -> bool:
    """Whether this process writes to a folder that the others can't see."""
    return path.parent.name.endswith(OWN_FOLDER_SUFFIX)


def replicated(array: HostArray) -> jax.Array:
    """`array`, which every process holds, as one JAX array."""
    if is_single_process():
        return jnp.asarray(array)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.make_array_from_callback(array.shape, everywhere, lambda _: array)


def exchange(message: str = "") -> list[str]:
    """Wait for every process, and return each one's message."""
    return [message] if is_single_process() else _unless_failed(_gather(_WELL + message))


def differing(checksums: Sequence[int]) -> list[bool]:
    """Which of these are not the same in every process. Call it straight after an `exchange`."""
    if not checksums:
        return []
    rows = np.asarray(multihost_utils.process_allgather(np.array(checksums, np.uint32)))
    return list((rows != rows[0]).any(axis=0))


@contextlib.contextmanager
def fail_on_all_hosts() -> Iterator[None]:
    """Every process runs the block. If it fails in one, it fails in all."""
    if is_single_process():
        yield
        return
    try:
        yield
    except Exception as error:
        if _is_known_to_all(error):
            raise
        # One of Orbax's barriers fails so when another process has come to ours in its place.
        if isinstance(error, AssertionError) and "sync_global_devices" in str(error):
            _unless_failed(_gather(_WELL, is_past_barrier=True))
            raise _stopped("the processes are at different points of the program.") from error
        _gather(_FAILED + first_line(error))
        setattr(error, _KNOWN_TO_ALL, True)
        raise
    exchange()


def _is_known_to_all(error: BaseException | None) -> bool:
    """An error may be reworded on its way out."""
    return error is not None and (
        hasattr(error, _KNOWN_TO_ALL) or _is_known_to_all(error.__cause__)
    )


def _unless_failed(messages: list[str]) -> list[str]:
    for index, text in enumerate(messages):
        if text.startswith(_FAILED):
            raise _stopped(f"process {index} failed: {text[1:]}.")
    return [text[1:] for text in messages]


def _gather(text: str, is_past_barrier: bool = False) -> list[str]:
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
    setattr(error, _KNOWN_TO_ALL, True)
    return error
