"""NumPy's single-array record, of which npz and .eqx files are made."""

from __future__ import annotations

import math
import re
from typing import IO, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from treekit._core.dtypes import native_dtype
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Entry, named_dtype
from treekit.checkpoint.model.lazy import DType, Lazy, Shape
from treekit.checkpoint.storage.limits import check_limit, check_shape

MAGIC = npy.MAGIC_PREFIX
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it checks only after reading the header.
# NumPy's parser evaluates the header as Python, which is too slow for a file of many records.
_FIELDS = (
    re.compile(rb"'descr': *(?:'([<>|=]?[A-Za-z]\w*(?:\[\w+\])?)'|\[)"),
    re.compile(rb"'fortran_order': *(True|False)"),
    re.compile(rb"'shape': *\(([^)]*)\)"),
)
# All that np.save keeps of these dtypes. jnp.load reads V2 so too.
_FORGOTTEN = {b"V2": np.dtype(jnp.bfloat16), b"f1": np.dtype(jnp.float8_e5m2)}


class Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: DType
    text: bytes
    obstacle: str = ""  # Why the array can't be read.

    @property
    def stored_shape(self) -> Shape:
        return self.shape[::-1] if self.fortran_order else self.shape

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(stream: IO[bytes], name: str) -> Header:
    start = stream.read(10)
    if not MAGIC.startswith(start[:6]):
        raise ValueError(f"{name!r} is not a NumPy array")
    start += b"" if start[6:7] == b"\1" else stream.read(2)  # Later versions have a longer size.
    size = int.from_bytes(start[8:], "little")
    check_limit(size, _MAX_HEADER_BYTES, "an array header's size in bytes")
    text = start + stream.read(size)
    if len(text) < max(len(start), 10) + size:
        raise EOFError(f"it ends inside the header of {name!r}")
    descr, order, axes = (field.search(text) for field in _FIELDS)
    if not (descr and order and axes):
        raise ValueError(f"the header of {name!r} does not parse")
    if descr[1] is None:
        return Header((), False, np.dtype("u1"), text, "it has a structured dtype")
    if descr[1].endswith(b"O"):
        return Header((), False, np.dtype("u1"), text, "it is pickled, and unpickling runs code")
    code = descr[1]
    dtype = _FORGOTTEN[code[1:]] if code[1:] in _FORGOTTEN else named_dtype(code.decode())
    shape = [int(axis.rstrip(b"L ")) for axis in axes[1].split(b",") if axis.strip()]
    return Header(check_shape(shape, dtype, name), order[1] == b"True", dtype, text)


def entry(header: Header, raw: Lazy) -> Entry:
    """`raw` is the data as it is stored."""
    shape, fortran_order, dtype, *_ = header
    native = native_dtype(dtype)
    if fortran_order:
        return Entry(lazy.Derived(shape, native, np.transpose, raw))
    if dtype.isnative:
        return Entry(raw)
    return Entry(lazy.Mapped(raw, native, lambda blocks: (b.astype(native) for b in blocks)))


def store(name: str, entry: Entry) -> Lazy:
    """Dtypes that NumPy can't name go as raw bytes, which nobody will mistake for numbers."""
    data = entry.data
    if data.dtype.isbuiltin != 2:
        return data
    return lazy.reinterpreted(data, data.shape, np.dtype(f"V{data.dtype.itemsize}"))


def header_bytes(data: Lazy, comment: bytes = b"") -> bytes:
    fields = {"descr": data.dtype.str, "fortran_order": False, "shape": data.shape}
    text = repr(fields).encode() + comment
    text += b" " * (-(len(text) + 11) % npy.ARRAY_ALIGN) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text
