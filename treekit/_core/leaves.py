"""What a leaf is, how to read it, and how it fits the place of another."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from treekit._core import compat, libraries
from treekit._core.casts import cast, cast_number, find_loss
from treekit._core.compat import COMMITTED, CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import (
    Array,
    DType,
    HostArray,
    Shape,
    dtype_kind,
    native_dtype,
    number_dtype,
)
from treekit._core.errors import Fault, with_article
from treekit._core.objects import attributes, holds_arrays, is_function
from treekit._core.paths import Keys, key_text, printable, show_value

LeafKind = Literal[
    "jax",  # a concrete array, or typed PRNG keys
    "tracer",
    "numpy",
    "numpy scalar",
    "torch",
    "foreign",  # another library's array, which NumPy can read
    "struct",  # a ShapeDtypeStruct
    "spec",  # anything else with a shape and a dtype, such as dm_env's specs
    "number",  # Python's
    "enum",
    "text",
    "function",  # also any callable that holds no array, and Equinox's placeholder for a tie
    "opaque_with_arrays",  # any other object that holds arrays, callable or not
    "object",
]
_ARRAYS = frozenset({"jax", "tracer", "numpy", "numpy scalar"})
_SHAPED = _ARRAYS | {"torch", "foreign", "struct", "spec"}
_OBJECT: DType = np.dtype(object)

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")
_ndarray = np.ndarray

TypeKey: TypeAlias = Any
"""Stands for a leaf's type, and is quicker to get and to compare. An unusual leaf's is its type."""


class LeafType(NamedTuple):
    """All that a feature needs to know of a leaf. It holds none of the leaf's values.

    A Python number has NumPy's dtype for it, as has an enum that is a number. Other leaves
    without a dtype have `object`. `sharding` is None where JAX is free to move the array.
    """

    kind: LeafKind
    shape: Shape = ()
    dtype: DType = _OBJECT
    weak: bool = False
    sharding: jax.sharding.Sharding | None = None

    @property
    def is_array(self) -> bool:
        """Whether it is NumPy's or JAX's."""
        return self.kind in _ARRAYS

    @property
    def is_shaped(self) -> bool:
        """Whether it is any library's array, or stands for one."""
        return self.kind in _SHAPED

    @property
    def is_numeric(self) -> bool:
        """Whether it has, or stands for, numbers or PRNG keys. Enums are labels, so aren't."""
        return self.kind != "enum" and dtype_kind(self.dtype) != "other"


_BY_CLASS: dict[Any, LeafType] = {
    **{cls: LeafType("numpy scalar", (), np.dtype(cls)) for cls in NUMPY_SCALARS},
    **{cls: LeafType("number", (), np.dtype(cls), True) for cls in (int, float, complex)},
    bool: LeafType("number", (), np.dtype(bool)),
    **dict.fromkeys((str, bytes), LeafType("text")),
    types.FunctionType: LeafType("function"),
}
PLAIN_TYPES = frozenset({*_BY_CLASS, np.ndarray, *CONCRETE_ARRAY_TYPES})
"""The usual classes of leaves. No registry opens them, and they hold nothing but their values."""


def classify(leaves: Iterable[object]) -> list[LeafType]:
    """The type of each leaf. A call classifies its leaves once, and carries the result."""
    return list(map(key_type, type_keys(leaves)))


def type_keys(leaves: Iterable[Any]) -> list[TypeKey]:
    return [
        (leaf.shape, leaf.dtype)
        if (cls := type(leaf)) is _ndarray
        else (leaf.aval, leaf.sharding if getattr(leaf, COMMITTED) else None)
        if cls in CONCRETE_ARRAY_TYPES
        else cls
        if cls in _BY_CLASS
        else leaf_type(leaf)
        for leaf in leaves
    ]


def key_type(key: TypeKey) -> LeafType:
    return key if type(key) is LeafType else _plain_type(key)


def is_plain_array(key: TypeKey) -> bool:
    """Whether it is the key of an array with nothing but values, in this machine's byte order."""
    if type(key) is LeafType:
        return key.kind in ("jax", "tracer")
    return getattr(key[1], "isnative", True) if type(key) is tuple else key in NUMPY_SCALARS


@functools.lru_cache(maxsize=4096)
def _plain_type(key: TypeKey) -> LeafType:
    if type(key) is not tuple:
        return _BY_CLASS[key]
    if type(key[0]) is tuple:
        return LeafType("numpy", key[0], native_dtype(key[1]))
    aval, sharding = key
    return LeafType("jax", aval.shape, aval.dtype, aval.weak_type, sharding)


def leaf_type(leaf: Any) -> LeafType:
    if type(leaf) in PLAIN_TYPES:
        return _plain_type(*type_keys((leaf,)))
    if isinstance(leaf, enum.Enum):
        is_number = isinstance(leaf, (int, float))
        return LeafType("enum", *leaf_type(leaf.value)[1:]) if is_number else LeafType("enum")
    if compat.is_tracer(leaf) and isinstance(leaf, jax.Array):
        weak = getattr(leaf.aval, "weak_type", False)
        return LeafType("tracer", leaf.shape, leaf.dtype, weak, compat.explicit_sharding(leaf))
    if is_numpy(leaf):
        kind: LeafKind = "numpy" if isinstance(leaf, np.ndarray) else "numpy scalar"
        return LeafType(kind, leaf.shape, native_dtype(leaf.dtype))
    if isinstance(leaf, jax.Array):
        sharding = leaf.sharding if compat.is_committed(leaf) else None
        return LeafType("jax", leaf.shape, leaf.dtype, False, sharding)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = native_dtype(leaf.dtype)
        return LeafType("struct", leaf.shape, dtype, leaf.weak_type, leaf.sharding)
    if is_python_number(leaf):
        return LeafType("number", (), number_dtype(leaf, wide=True), True)
    if isinstance(leaf, (str, bytes)):
        return LeafType("text")
    if libraries.is_tensor(leaf):
        return LeafType("torch", libraries.tensor_shape(leaf), libraries.tensor_dtype(leaf.dtype))
    if is_shaped(leaf):
        kind = "foreign" if hasattr(type(leaf), "__array__") else "spec"
        dtype = getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)  # TensorFlow's
        return LeafType(kind, tuple(leaf.shape), native_dtype(dtype))
    if not is_function(leaf) and holds_arrays(leaf):
        return LeafType("opaque_with_arrays")
    return LeafType("function" if callable(leaf) or libraries.is_placeholder(leaf) else "object")


def is_numpy(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, (str, bytes))


def is_array(value: object) -> bool:
    """A NumPy or JAX array, a NumPy scalar, a PRNG key or a tracer."""
    return is_numpy(value) or isinstance(value, jax.Array)


def is_shaped(value: object) -> bool:
    """Any library's array, or what stands for one."""
    if isinstance(value, (type, str, bytes)):
        return False
    if libraries.is_tensor(value):
        return True
    try:
        # Some objects answer to any attribute name, so the shape must look like one.
        shape = getattr(value, "shape", None)
        return hasattr(type(shape), "__len__") and isinstance(value.dtype, Hashable)  # type: ignore[attr-defined]
    except Exception:  # it has no dtype, or a property of its own failed
        return False


def is_python_number(value: object) -> bool:
    return isinstance(value, (int, float, complex)) and not isinstance(
        value, (np.generic, enum.Enum)
    )


def is_code(value: object) -> bool:
    """A function or a string, which `like` supplies where the data lacks it."""
    return isinstance(value, (str, bytes)) or leaf_type(value).kind == "function"


def is_deleted(value: Any) -> bool:
    is_jax = type(value) in CONCRETE_ARRAY_TYPES
    if not is_jax and (not isinstance(value, jax.Array) or compat.is_tracer(value)):
        return False
    try:
        return bool(value.is_deleted())
    except AttributeError:  # keys may wrap a NumPy array
        return False


def reading_fault(leaf: object, path: Keys | None) -> Fault | None:
    """What is lost if only a leaf's plain values are taken.

    It is None for leaves that are read whole, tracers among them, and for those with no numbers.
    """
    cls = type(leaf)
    if cls is np.ndarray or cls in (bool, int, float, complex, str, bytes):
        return None
    if isinstance(leaf, jax.Array):
        cause = "this array was donated or deleted."
        return Fault(path, cause, "Use the result that replaced it.") if is_deleted(leaf) else None
    if isinstance(leaf, np.ma.MaskedArray):
        return Fault(path, "this array's mask would be lost.", "Make the mask a leaf of its own.")
    if isinstance(leaf, np.generic):
        return None
    if isinstance(leaf, np.ndarray) or is_python_number(leaf):
        return _subclass_fault(leaf, path)
    kind = leaf_type(leaf).kind
    if kind == "torch":
        obstacle = libraries.tensor_obstacle(leaf)
        return obstacle and Fault(path, *obstacle)
    if kind in ("struct", "spec"):
        return Fault(
            path, f"this is a {cls.__name__}, which has no values to read.", "Use a real array."
        )
    if kind == "opaque_with_arrays":
        cause = f"no registry opens this {cls.__name__}, so the arrays in it would be left out."
        return Fault(path, cause, libraries.arrays_remedy(leaf))
    return None


def subclass_attributes(leaf: object) -> dict[str, object]:
    """What a subclass of an array or a number carries beside its values, such as a unit."""
    if type(leaf) is np.ndarray or not (isinstance(leaf, np.ndarray) or is_python_number(leaf)):
        return {}
    is_known = type(leaf) is np.matrix or isinstance(leaf, (np.ma.MaskedArray, np.memmap))
    return {} if is_known or _is_from_jax(type(leaf)) else attributes(leaf)


def _is_from_jax(cls: type) -> bool:
    return cls.__module__.startswith(("jax.", "jaxlib."))


def _subclass_fault(leaf: object, path: Keys | None) -> Fault | None:
    cls = type(leaf)
    if cls is np.memmap or _is_from_jax(cls):
        return None
    cause = f"this {cls.__name__} would keep its values, but not its class."
    if names := ", ".join(subclass_attributes(leaf)):
        cause = f"this {cls.__name__} has more than values ({names}), which would be lost."
    remedy = "Convert it to a plain array or number, or register its class with JAX."
    return Fault(path, cause, remedy)


def to_numpy(leaf: object) -> HostArray:
    """The values of a leaf that has no `reading_fault`, as a view where they can be."""
    array = libraries.tensor_to_numpy(leaf) if libraries.is_tensor(leaf) else np.asarray(leaf)
    return array if array.dtype.isnative else array.byteswap().view(native_dtype(array.dtype))


def fit(
    leaf: Any,
    wanted: LeafType,
    path: Keys,
    faults: list[Fault],
    reference: str,
    *,
    asked: bool = False,
    way_to_ask: str = "",
) -> Array | None:
    """`leaf` as an array of `wanted`'s dtype; or None, and a fault. The caller checks its shape.

    An array must have that dtype already. Python numbers are cast, and so is NumPy's data in the
    place of a weakly typed leaf. JAX's arrays stay JAX's. `reference` names `wanted`'s tree.
    `asked` is as in `Loss.fault`, and `way_to_ask` is the caller's argument for that, if any.
    """
    if fault := reading_fault(leaf, path):
        faults.append(fault)
        return None
    dtype = wanted.dtype
    is_number = isinstance(leaf, (int, float, complex)) and not isinstance(leaf, np.generic)
    if is_number and dtype_kind(dtype) not in ("key", "other"):
        array, loss = cast_number(leaf, dtype)
    elif not (found := leaf_type(leaf)).is_shaped:
        expected = show_array(wanted.shape, dtype)
        cause = f"this is {show_leaf(leaf)}, but {reference} has {expected}."
        faults.append(Fault(path, cause, "Pass an array, or register the class with JAX."))
        return None
    elif found.dtype == dtype:
        return leaf if isinstance(leaf, jax.Array) else to_numpy(leaf)
    elif wanted.weak and isinstance(leaf, np.generic) and found.is_numeric:
        array, loss = cast_number(leaf.item(), dtype)
    elif wanted.weak and is_numpy(leaf) and found.is_numeric:
        array, loss = cast(to_numpy(leaf), dtype), find_loss(to_numpy(leaf), dtype)
    else:
        cause = f"the dtype is {found.dtype}, but {reference} has {dtype}."
        faults.append(Fault(path, cause, f"Cast it, or give {reference} this dtype."))
        return None
    if loss is None:
        return array
    example = "np.float64(0)" if dtype_kind(dtype) == "float" else "0.0 or np.int64(0)"
    remedy = f"Give {reference} a dtype that can hold it, such as that of {example}"
    if not loss.is_rounding:
        faults.append(Fault(path, f"{dtype} can't hold {show_value(loss.value)}.", f"{remedy}."))
        return None
    if not asked:
        remedy += f", or accept the rounding with {way_to_ask or f'jnp.{dtype}(value)'}"
    faults.append(loss.fault(path, f"{remedy}.", asked=asked))
    return array if asked else None


def show_shape(shape: Iterable[object]) -> str:
    lengths = ("None" if type(n) is int and n == -1 else str(n) for n in shape)  # as torch has it
    return printable(f"[{','.join(lengths)}]", 60)


@functools.lru_cache(maxsize=256)
def show_dtype(dtype: DType) -> str:
    return printable(key_text(native_dtype(dtype)), 40)


def show_array(shape: Iterable[object], dtype: DType) -> str:
    return show_dtype(dtype) + show_shape(shape)


def show_leaf(value: object) -> str:
    """A leaf's type in a few words, for a message."""
    if is_shaped(value):
        found = leaf_type(value)
        return show_array(found.shape, found.dtype)
    return "None" if value is None else with_article(type(value).__name__)
