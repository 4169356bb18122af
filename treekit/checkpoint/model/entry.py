"""One named value of a checkpoint, the checkpoint as a mapping of them, and its parts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any, Literal, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import DType, plain_shape
from treekit._core.errors import Fault, Suggester, tree_error
from treekit._core.leaves import show_array
from treekit._core.names import short_names
from treekit._core.nodes.structure import Structure
from treekit._core.paths import Path, show_value
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.lazy import Lazy, Shape
from treekit.checkpoint.model.nesting import FLAT, LEAF
from treekit.checkpoint.storage.url import Location

At = str | tuple[Hashable, ...] | None
Form = Literal["array", "number", "key", "constant", "unreadable"]
IN_MEMORY = "tree"  # The format of a checkpoint that is made from a tree.
NUMBER_DTYPES: dict[type, DType] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}


@dataclasses.dataclass(repr=False, eq=False)  # Frozen, it is slow to make many.
class Entry:
    """A stored value: its `shape` and `dtype`, and `read()` to fetch it."""

    data: Lazy
    form: Form = "array"
    # A key's implementation; a constant (a string, or an integer past 64 bits); or why it
    # can't be read.
    detail: Any = None
    # The array in memory that this is, unchanged, so that loading it need not copy it.
    leaf: object = None
    # Text that is stored with it, and that means something only to whoever put it there.
    note: str = ""

    @property
    def shape(self) -> Shape:
        return self.data.shape[:-1] if self.form == "key" else self.data.shape

    @property
    def dtype(self) -> DType:
        return key_dtype(self.detail) if self.form == "key" else self.data.dtype

    def read(self) -> Any:
        """A new NumPy array; or the Python number, string or typed PRNG key that was saved."""
        array = self.data.read()
        if self.form == "key":
            return jax.random.wrap_key_data(jnp.asarray(array), impl=self.detail)
        return array if self.form == "array" else array.item()

    def replace(self, **changes: Any) -> Entry:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Entry)}
        return Entry(**fields | changes)

    @property
    def distributed(self) -> jax.Array | None:
        """The array itself, if it has parts on other hosts."""
        is_here = not isinstance(self.leaf, jax.Array) or self.leaf.sharding.is_fully_addressable
        return None if is_here else cast(jax.Array, self.leaf)

    @property
    def nbytes(self) -> int:
        return 0 if self.data.dtype.hasobject else self.data.nbytes

    @property
    def type_name(self) -> str:
        if self.form == "constant":
            return type(self.detail).__name__
        if self.form == "number":
            return type(self.data.dtype.type(0).item()).__name__
        return "unreadable" if self.form == "unreadable" else str(self.dtype)

    def __str__(self) -> str:
        has_axes = self.form in ("array", "key")
        return show_array(self.shape, self.dtype) if has_axes else self.type_name

    def __repr__(self) -> str:
        return f"<{self}>"


class OwnEntry(Entry):
    """Mixed into a lazy array, this makes it its own entry.

    A file or a tree may have very many, and the cycle collector's work grows with each object.
    """

    data = property(lambda self: self)


@functools.lru_cache(maxsize=16)
def key_dtype(impl: str) -> DType:
    """That of a PRNG implementation's keys."""
    return cast(DType, jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype)


def key_entry(data: Lazy, impl: str) -> Entry:
    if data.dtype != np.uint32 or data.shape[-1:] != plain_shape((), key_dtype(impl)):
        raise ValueError(f"{data.dtype}{list(data.shape)} is not the data of {impl} keys")
    return Entry(data, "key", impl)


def unreadable(reason: str) -> Entry:
    """Listed, so that the rest of the file can be used without it."""

    def refuse() -> NoReturn:
        raise tree_error(None, reason, _LEAVE_OUT)

    return Entry(lazy.Derived((), np.dtype(object), refuse), "unreadable", reason)


class _Constant(lazy.InMemory):
    """A string or a long integer, which has no bytes of data."""

    def __init__(self, value: object) -> None:
        super().__init__(np.array(value, object))

    def blocks(self) -> Iterator[lazy.Array]:
        return iter(())


def python_entry(value: Any, where: object) -> Entry:
    """The entry for a value that a format's library has already read."""
    if isinstance(value, Entry):
        return value
    if type(value) in NUMBER_DTYPES and (type(value) is not int or -(2**63) <= value < 2**63):
        return Entry(lazy.InMemory(np.array(value, NUMBER_DTYPES[type(value)])), "number")
    if type(value) in (str, bytes, int):
        return Entry(_Constant(value), "constant", value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return Entry(lazy.InMemory(np.asarray(value)))
    return unreadable(f"{where} holds a {type(value).__name__} here, which is not array data.")


def same_type(left: Entry, right: Entry) -> bool:
    if left.form == right.form == "array":
        return left.data.shape == right.data.shape and left.data.dtype == right.data.dtype
    return str(left) == str(right)


def same_value(left: Entry, right: Entry) -> bool:
    if not same_type(left, right) or (left.form, left.detail) != (right.form, right.detail):
        return False
    pairs = lazy.aligned_blocks([left.data, right.data])
    return left.form == "constant" or all(same_bits(*pair) for pair in pairs)


def same_bits(left: lazy.Array, right: lazy.Array) -> bool:
    if left.dtype.name in ("int2", "uint2", "int4", "uint4"):  # Their spare bits are arbitrary.
        left, right = left.astype(np.int8), right.astype(np.int8)
    return np.array_equal(left.view(np.uint8), right.view(np.uint8))


_LEAVE_OUT = "Leave it out, with skip= or with a rule that has drop = true."


def unreadable_faults(entries: Mapping[str, Entry]) -> list[Fault]:
    return [
        Fault(name_path(name), entry.detail, _LEAVE_OUT)
        for name, entry in entries.items()
        if entry.form == "unreadable"
    ]


def name_path(name: str) -> Path:
    return Path(name.split(".") if name else ())


@functools.lru_cache(maxsize=256)  # NumPy works a name out anew each time.
def dtype_name(dtype: DType) -> str:
    is_named = dtype.name in np.sctypeDict and dtype.kind not in "SUO" and dtype == dtype.name
    return dtype.name if is_named else dtype.str


def named_dtype(name: str) -> DType:
    """The dtype that a file names. Objects would be pointers, read from the file."""
    dtype = np.dtype(jnp.bfloat16 if name == "bfloat16" else str(name))
    if dtype.hasobject or dtype.subdtype or dtype.names is not None:
        raise TypeError(f"{name!r} is not the dtype of plain data")
    return dtype


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Checkpoint(Mapping[str, Entry]):
    """Names and their entries. It holds no open file, so there is nothing to close."""

    entries: dict[str, Entry]
    # The containers, as nesting.py has them; FLAT where there are only names.
    nesting: _nesting.Nesting = FLAT
    # Other tools' metadata, carried through a conversion.
    extra: dict[str, str] = dataclasses.field(default_factory=dict)
    format: str = ""
    # What was read: the file or folder first, then any shards.
    paths: tuple[Location, ...] = ()
    # What its format knows of it beyond all this. Only that format's module reads it.
    format_state: object = None
    # If it is one quantised weight, which `at` has taken from beside its scales: their names.
    lost_scales: tuple[str, ...] = ()

    @property
    def origin(self) -> str:
        """What a message calls it."""
        return str(self.paths[0]) if self.paths and self.format != IN_MEMORY else "the source tree"

    @functools.cached_property
    def long_names(self) -> dict[str, str]:
        return {short: name for name, short in short_names(self.entries).items()}

    def __getitem__(self, name: str) -> Entry:
        name = str(Path(name)) if isinstance(name, tuple) else name
        return self.entries[name if name in self.entries else self.long_names.get(name, name)]

    def items(self) -> ItemsView[str, Entry]:
        return self.entries.items()

    def values(self) -> ValuesView[Entry]:
        return self.entries.values()

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint of {len(self)} entries>"


def at_name(at: At) -> str:
    if not isinstance(at, str | tuple | None):
        raise tree_error(None, f"at={show_value(at)} is not a name.", 'Write at="state.params".')
    return str(Path(at)) if isinstance(at, tuple) else at or ""


def subtree(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """What lies under a name, without that prefix."""
    entries = {
        inner[len(name) + 1 :]: entry
        for inner, entry in checkpoint.entries.items()
        if inner == name or inner.startswith(f"{name}.")
    }
    if name in checkpoint.long_names:  # An NNX variable stands for its array.
        entries = {"": checkpoint[name]}
    found = _nodes_at(checkpoint.nesting, name)
    if not entries and not found:
        names = _nesting.node_names(checkpoint)
        hint = Suggester()(name, names)
        roots = [root for root in names if "." not in root]
        listed = ", ".join(roots[:8]) + (", …" if roots[8:] else "")
        cause = f"{checkpoint.origin} has nothing at {name!r}.{hint}"
        remedy = f"Its names start with {listed}." if roots else "It is empty."
        raise tree_error(None, cause, remedy)
    nesting = LEAF if list(entries) == [""] else found[0] if len(found) == 1 else FLAT
    return dataclasses.replace(checkpoint, entries=entries, nesting=nesting, format_state=None)


def _nodes_at(node: object, name: str) -> list[object]:
    """A key may have dots in it, so a name may lead to several places."""
    found, within = [], {}
    for key, child in _nesting.children(node):
        if str(key) == name:
            found.append(child)
        elif name.startswith(f"{key!s}."):
            found += _nodes_at(child, name.removeprefix(f"{key!s}."))
        elif str(key).startswith(f"{name}."):
            rest = str(key).removeprefix(f"{name}.")
            within[_nesting.WholeKey(rest) if type(key) is _nesting.WholeKey else rest] = child
    return [*found, within] if within else found


def beside(main: Checkpoint, others: Mapping[str, Checkpoint]) -> Checkpoint:
    """`main` as it is, and each of the `others` under its prefix."""
    entries, paths = dict(main.entries), main.paths
    for prefix, other in others.items():
        if taken := next((name for name in entries if f"{name}.".startswith(f"{prefix}.")), None):
            cause = f"{other.origin} can't go under {prefix!r}, since there is a {taken} already."
            raise tree_error(None, cause, "Choose another name for it.")
        entries.update(under(prefix, other))
        paths += other.paths
    nesting = main.nesting
    if others and nesting is not FLAT:
        nesting = _nesting.renest(nesting, entries, lambda name: name)
    return dataclasses.replace(main, entries=entries, nesting=nesting, paths=paths)


def under(prefix: str, checkpoint: Checkpoint) -> dict[str, Entry]:
    """The entries, as they are named once the checkpoint is put at the key `prefix`."""
    if checkpoint.nesting is not LEAF:
        return {f"{prefix}.{name}": entry for name, entry in checkpoint.items()}
    return dict.fromkeys([prefix], *checkpoint.values())


class Like(NamedTuple):
    """The tree that a checkpoint is meant for."""

    tree: object
    leaves: list[Any]
    structure: Structure
    names: Sequence[str]
    kept: set[int]  # The leaves that stay as they are.
    can_keep: bool  # Whether the call has a `keep` for a remedy to name.
    kept_outside: set[str]  # The attributes and static fields that `keep` picks.
