"""NumPy's single-array record, of which npz and .eqx files are made."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from treekit.checkpoint import _lazy
from treekit.checkpoint._entry import Entry
from treekit.checkpoint._files import check_limit, check_shape
from treekit.checkpoint._lazy import Lazy, Shape

MAGIC = npy.MAGIC_PREFIX
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it checks only after reading the header.


class Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]
    text: bytes

    @property
    def data_bytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


def read_header(stream: Any, name: str) -> Header:
    start = stream.read(10)
    if len(start) < 10 and MAGIC.startswith(start[:6]):
        raise EOFError(f"it ends inside the header of {name!r}")
    if not start.startswith(MAGIC):
        raise ValueError(f"{name!r} is not a NumPy array")
    is_short = start[6] == 1
    start += b"" if is_short else stream.read(2)
    size = int.from_bytes(start[8:], "little")
    check_limit(size, _MAX_HEADER_BYTES, "an array header's size in bytes")
    text = start + stream.read(size)
    if len(text) < len(start) + size:
        raise EOFError(f"it ends inside the header of {name!r}")
    parse: Any = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    # np.save gives float8_e5m2 a code that np.load refuses.
    readable = io.BytesIO(text[8:].replace(b"'<f1'", b"'|V1'"))
    with warnings.catch_warnings(action="ignore"):  # About a header from Python 2.
        shape, fortran_order, dtype = parse(readable)
    if b"'<f1'" in text:
        dtype = np.dtype(jnp.float8_e5m2)
    elif dtype == np.dtype("V2"):  # All that np.save keeps of bfloat16; jnp.load reads it so too.
        dtype = np.dtype(jnp.bfloat16)
    elif dtype.subdtype:
        raise ValueError(f"{name!r} has an impossible dtype")
    return Header(check_shape(shape, dtype, name), fortran_order, dtype, text)


def entry(header: Header, open_data: Callable[[], contextlib.AbstractContextManager[Any]]) -> Entry:
    shape, fortran_order, dtype, _ = header
    raw = _lazy.from_stream(shape[::-1] if fortran_order else shape, dtype, open_data)
    if fortran_order:
        return Entry(_lazy.borrowed(shape, _lazy.native(dtype), lambda: raw.read().T))
    if dtype.isnative:
        return Entry(raw)
    swapped = _lazy.native(dtype)
    return Entry(
        _lazy.from_blocks(shape, swapped, lambda: (b.astype(swapped) for b in raw.blocks()))
    )


def store(name: str, entry: Entry) -> Lazy:
    """Dtypes that NumPy can't name go as raw bytes, which nobody will mistake for numbers."""
    data = entry.data
    if data.dtype.isbuiltin != 2:
        return data
    return _lazy.reinterpret(data, data.shape, np.dtype(f"V{data.dtype.itemsize}"))


def header_bytes(data: Lazy, comment: bytes = b"") -> bytes:
    fields = {"descr": data.dtype.str, "fortran_order": False, "shape": data.shape}
    text = repr(fields).encode() + comment
    text += b" " * (-(len(text) + 11) % npy.ARRAY_ALIGN) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text
