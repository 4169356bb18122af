"""A table's signature: making one from a codec, and holding a codec against one."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf
import tree
from reverb.reverb_types import TableInfo

from treekit._convert.codec import Codec, Column, Wire
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.paths import Path
from treekit._reverb.arguments import checked_wire
from treekit._reverb.items import Axes, Length, Varying, item_axes, show_item, varying

T = TypeVar("T")
Specs = Mapping[tuple[str, ...], tf.TensorSpec]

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


def signature(codec: Codec[T], length: Length = None, partial: bool = False) -> PyTree:
    """The `signature=` of a reverb table that holds steps like the codec's.

    >>> codec = tk.Codec({"x": jnp.zeros(2, jnp.bfloat16)})
    >>> tk.reverb.signature(codec, length=5)
    {'x': TensorSpec(shape=(5, 2), dtype=tf.uint16, name='treekit/1:bfloat16[2]')}
    >>> tk.reverb.signature(codec, length="episode")["x"].shape
    TensorShape([None, 2])

    An item is one step by default, `length` steps if that is a number, or a whole episode with
    `length="episode"`. With `partial=True`, an item may be shorter than `length`. Give `Writer`
    the same two arguments.

    Each spec's name records what reverb can't: the leaf's own dtype, and its shape in one step.
    """
    wire = checked_wire(codec)
    axes = item_axes(length, partial)
    raise_faults(unstorable(wire))
    leading, prefix = axes, "treekit/1"
    if axis := varying(axes):
        leading = (None,)
        prefix = f"treekit/2:up-to-{axis.longest}" if axis.longest else "treekit/2:episode"
    return wire.nest(
        [
            tf.TensorSpec(
                (*leading, *c.wire_shape), c.wire_dtype, f"{prefix}:{_show(c.dtype, c.shape)}"
            )
            for c in wire.columns
        ]
    )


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
    columns: Sequence[Column], table: TableInfo, axes: Axes | None = None
) -> tuple[list[int], Axes]:
    """The table's position for each of `columns`, and its items' axes, which must be `axes`."""
    if table.signature is None:
        raise tree_error(
            None,
            f"The table {table.name!r} has no signature, so its columns can't be matched by name.",
            "Make it with reverb.Table(..., signature=treekit.reverb.signature(codec)).",
        )
    specs = columns_by_name(table.signature)
    if any(_LATER_LABEL.match(spec.name or "") for spec in specs.values()):
        cause = f"The signature of the table {table.name!r} was made by a later treekit."
        raise tree_error(None, cause, "Upgrade treekit in this process.")
    if axes is None:
        each = [_held(c, specs[_name(c.path)]).axes for c in columns if _name(c.path) in specs]
        axes = max(dict.fromkeys(each), key=each.count, default=())
    raise_faults(disagreements(columns, table.name, specs, axes))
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
            other_axes[show_item(held.axes)] = None
    remedy = "Use a codec like the table's, or make the table's signature from this one."
    return [Fault((*under, *path), cause, remedy) for path, cause in causes] + [
        Fault(
            None,
            f"An item of the table {table!r} is {item}, not {show_item(axes)}.",
            "Give signature and Writer the same length= and partial=.",
        )
        for item in other_axes
    ]


class _Held(NamedTuple):
    """What a table's column holds: a step's dtype and shape, and the axes that an item adds."""

    dtype: str
    shape: tuple[int | None, ...]
    axes: Axes


def _held(column: Column, spec: tf.TensorSpec) -> _Held:
    shape = tuple(column.wire_shape if spec.shape.rank is None else spec.shape.as_list())
    if label := _LABEL.fullmatch(spec.name or ""):
        step = tuple(map(int, re.findall(r"\d+", label["shape"])))
        if label["varying"]:
            return _Held(label["dtype"], step, (Varying(int(label["longest"] or 0) or None),))
        hidden = len(column.wire_shape) - len(column.shape)
        return _Held(label["dtype"], step, shape[: max(0, len(shape) - len(step) - hidden)])
    extra = int(len(shape) > len(column.wire_shape))
    dtype = spec.dtype.name
    # Here the table wants the real thing, which reverb's writers can't send.
    return _Held(f"tf.{dtype}" if dtype == "bfloat16" else dtype, shape[extra:], shape[:extra])


def _fits(held: Axes, wanted: Axes) -> bool:
    return len(held) == len(wanted) and all(a is None or a == b for a, b in zip(held, wanted))


def _show(dtype: object, shape: Iterable[int | None]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
