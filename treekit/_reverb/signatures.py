"""A table's signature: making one from a codec, reading one, and holding a codec against one."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tree

from treekit._convert.codec import Codec, Column, Wire
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, import_extra, raise_faults, tree_error
from treekit._core.paths import Path
from treekit._reverb.arguments import Axes, Length, Varying, checked_wire, item_axes, varying
from treekit._reverb.messages import DTYPE_NAMES, proto

# Protobuf reads 100 nested messages. A server's answer uses 2 above a signature and 3 below.
_MESSAGE_LEVELS = 95
NAMED_LEVELS = 3
_POSITIONAL_LEVELS = 2
# Checkpointed tables store these labels, so each version must be read for good.
_LABEL = re.compile(
    r"treekit/(?:1|2:(?P<varying>episode|up-to-(?P<longest>[1-9]\d*)))"
    r":(?P<dtype>.+)\[(?P<shape>[\d,]*)\]"
)
_LATER_LABEL = re.compile(r"treekit/(?![12]:)\d+:")


@dataclasses.dataclass(frozen=True)
class ColumnSpec:
    """What a `tf.TensorSpec` says of one column. None is a size, or a rank, that is left open."""

    shape: tuple[int | None, ...] | None
    dtype: str
    name: str


Specs = Mapping[tuple[str, ...], ColumnSpec]


def signature(codec: Codec[Any], length: Length = None, partial: bool = False) -> PyTree:
    """The `signature=` of a `reverb.Table` that holds steps like the codec's.

    It is a nest of `tf.TensorSpec`s, so this needs TensorFlow. treekit's own `Table` doesn't.

    An item is one step by default, `length` steps if that is a number, or a whole episode with
    `length="episode"`. With `partial=True`, an item may be shorter than `length`. Give `Writer`
    the same two arguments.
    """
    wire = checked_wire(codec)
    specs = column_specs(wire, item_axes(length, partial))
    purpose = "Unlike treekit.reverb.Table, a signature for reverb.Table"
    tf = import_extra("tensorflow", "tensorflow-cpu", purpose)
    return wire.nest([tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in specs])


def column_specs(wire: Wire, axes: Axes) -> list[ColumnSpec]:
    """Each name records what reverb can't: the leaf's own dtype, and its shape in one step."""
    raise_faults(unstorable(wire))
    leading, prefix = [size if isinstance(size, int) else None for size in axes], "treekit/1"
    if axis := varying(axes):
        prefix = f"treekit/2:up-to-{axis.longest}" if axis.longest else "treekit/2:episode"
    return [
        ColumnSpec(
            (*leading, *c.wire_shape), c.wire_dtype.name, f"{prefix}:{_show(c.dtype, c.shape)}"
        )
        for c in wire.columns
    ]


@functools.lru_cache(256)
def parse_signature(message: bytes) -> PyTree:
    """A server's signature as a nest of `ColumnSpec`s; None if it has none."""
    return _parse(message)


def _parse(message: bytes) -> PyTree:
    for field, value in proto.Value.FromString(message).ListFields():
        if field.name in ("list", "tuple"):
            return (list if field.name == "list" else tuple)(map(_parse, value.values))
        if field.name in ("dict", "namedtuple"):
            named = {pair.key: _parse(pair.value) for pair in value.pairs}
            if field.name == "dict":
                return named
            return collections.namedtuple("Signature", named, rename=True)(*named.values())
        shape = tuple(dim.size if dim.size >= 0 else None for dim in value.shape.dim)
        dtype = DTYPE_NAMES.get(value.dtype, f"TensorFlow's dtype {value.dtype}")
        return ColumnSpec(None if value.shape.unknown_rank else shape, dtype, value.name)
    return None


def unstorable(wire: Wire, levels_above: int = 0) -> list[Fault]:
    """What would make a signature unreadable, and with it every table of its server."""
    faults = []
    nodes: list[tuple[object, tuple[Hashable, ...], int]]
    nodes = [(wire.nest([None] * len(wire.columns)), (), levels_above)]
    for node, path, level in nodes:
        if not node or not isinstance(node, dict | tuple):
            continue
        children = node if isinstance(node, dict) else dict(enumerate(node))
        level += NAMED_LEVELS if isinstance(node, dict) else _POSITIONAL_LEVELS
        if level > _MESSAGE_LEVELS:
            cause = "this is nested deeper than reverb can read: 31 named levels, or 47 tuples."
            faults.append(Fault(path, cause, "Flatten it, as to_flat does."))
            continue
        nodes += [(child, (*path, key), level) for key, child in children.items()]
        faults += [
            Fault((*path, key), "this key isn't valid Unicode.", "Rename it.")
            for key in children
            if re.search("[\ud800-\udfff]", str(key))
        ]
    return faults


def columns_by_name(nest: object) -> Specs:
    """The leaves of a signature, in the order of the table's columns."""
    return {_name(path): leaf for path, leaf in tree.flatten_with_path(nest)}


def _name(path: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, path))


def match_table(
    wire: Wire, table: str, held: PyTree, axes: Axes | None = None
) -> tuple[list[int], Axes]:
    """The position in the signature `held` of each of the columns, and its items' axes.

    Those must be `axes`, if given.
    """
    if held is None:
        raise tree_error(
            None,
            f"The table {table!r} has no signature, so its columns can't be matched by name.",
            "Make it with treekit.reverb.Table, or with signature=treekit.reverb.signature(codec).",
        )
    specs = columns_by_name(held)
    if any(_LATER_LABEL.match(spec.name) for spec in specs.values()):
        cause = f"The signature of the table {table!r} was made by a later treekit."
        raise tree_error(None, cause, "Upgrade treekit in this process.")
    columns, former = wire.columns, wire.by_position
    if former is not None and specs.keys() == {_name(column.path) for column in former.columns}:
        by_leaf = dict(zip(former.leaf_indices, former.columns))  # a table that 0.2.0 made
        columns = [by_leaf[index] for index in wire.leaf_indices]
    if axes is None:
        each = [_held(c, specs[_name(c.path)]).axes for c in columns if _name(c.path) in specs]
        axes = max(dict.fromkeys(each), key=each.count, default=())
    raise_faults(disagreements(columns, table, specs, axes))
    positions = {name: position for position, name in enumerate(specs)}
    return [positions[_name(column.path)] for column in columns], axes


def disagreements(
    columns: Sequence[Column], table: str, specs: Specs, axes: Axes, under: tuple[str, ...] = ()
) -> list[Fault]:
    """A fault for each name, shape and dtype in which `specs` differ from `columns`.

    Specs that lie `under` a field are Acme's. It overwrites labels, so they show only the wire.
    """
    by_name = {_name(column.path): column for column in columns}
    causes = [
        (column.path, f"the codec has this leaf, but the table {table!r} doesn't.")
        for name, column in by_name.items()
        if name not in specs
    ]
    causes += [
        (Path(name), f"the table {table!r} has this leaf, but the codec doesn't.")
        for name in specs
        if name not in by_name
    ]
    other_axes: dict[str, None] = {}
    for name, column in by_name.items():
        if name not in specs:
            continue
        held = _held(column, specs[name])
        own = (column.wire_dtype, column.wire_shape) if under else (column.dtype, column.shape)
        if held.dtype != str(own[0]) or not _fits(held.shape, own[1]):
            theirs = f"the table {table!r} has {_show(held.dtype, held.shape)}"
            causes.append((column.path, f"the codec has {_show(*own)}, but {theirs}."))
        elif not _fits(held.axes, axes):
            other_axes[_show_item(held.axes)] = None
    remedy = "Use a codec like the table's, or make the table's signature from this one."
    return [Fault((*under, *path), cause, remedy) for path, cause in causes] + [
        Fault(
            None,
            f"An item of the table {table!r} is {item}, not {_show_item(axes)}.",
            "Give the table and the writer the same length= and partial=.",
        )
        for item in other_axes
    ]


class _TableColumn(NamedTuple):
    """What a table's column holds: a step's dtype and shape, and the axes that an item adds."""

    dtype: str
    shape: tuple[int | None, ...]
    axes: Axes


def _held(column: Column, spec: ColumnSpec) -> _TableColumn:
    shape = column.wire_shape if spec.shape is None else spec.shape
    if label := _LABEL.fullmatch(spec.name):
        step = tuple(map(int, re.findall(r"\d+", label["shape"])))
        if label["varying"]:
            return _TableColumn(
                label["dtype"], step, (Varying(int(label["longest"] or 0) or None),)
            )
        hidden = len(column.wire_shape) - len(column.shape)
        return _TableColumn(label["dtype"], step, shape[: max(0, len(shape) - len(step) - hidden)])
    extra = int(len(shape) > len(column.wire_shape))
    return _TableColumn(spec.dtype, shape[extra:], shape[:extra])


def _fits(held: Axes, wanted: Axes) -> bool:
    return len(held) == len(wanted) and all(a is None or a == b for a, b in zip(held, wanted))


def _show_item(axes: Axes) -> str:
    if axis := varying(axes):
        return f"a sequence of up to {axis.longest}" if axis.longest else "a whole episode"
    return f"a sequence of {axes[0] or 'any length'}" if axes else "a single step"


def _show(dtype: object, shape: Iterable[int | None]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
