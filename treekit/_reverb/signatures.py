"""A table's signature: making one from a codec, and holding a codec against one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
import tree

from treekit._convert.codec import Codec, Column
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.paths import Path
from treekit._reverb.arguments import check_codec, check_count

# Protobuf reads 100 nested messages. A server's answer uses 2 above a signature and 3 below.
_MESSAGE_LEVELS = 95
NAMED_LEVELS = 3
_POSITIONAL_LEVELS = 2
_LABEL = re.compile(r"treekit/1:(.+)\[([\d,]*)\]")


def signature(codec: Codec[Any], length: int | None = None) -> Any:
    """The `signature=` of a table whose items are one step each, or `length` steps.

    >>> codec = tk.Codec({"x": jnp.zeros(2, jnp.bfloat16)})
    >>> tk.reverb.signature(codec, length=5)
    {'x': TensorSpec(shape=(5, 2), dtype=tf.uint16, name='treekit/1:bfloat16[2]')}

    A spec's name holds what the wire hides: the leaf's own dtype, and its shape in one step.
    """
    check_codec(codec)
    leading = () if length is None else (check_count("length", length),)
    raise_faults(unstorable(codec))
    specs = [
        tf.TensorSpec((*leading, *column.wire_shape), column.wire_dtype, _label(column))
        for column in codec._columns
    ]
    return codec._wire.unflatten(specs)


def _label(column: Column) -> str:
    """Checkpointed tables store this text, so `_LABEL` must read it for good."""
    return f"treekit/1:{_show(column.dtype, column.shape)}"


def unstorable(codec: Codec[Any], levels_above: int = 0) -> list[Fault]:
    """What would make a signature unreadable, and with it every table of its server."""
    wire = codec._wire
    levels = [levels_above] * wire.slot_count
    faults = []
    for shell, slot, start, stop in wire.branches:
        named = shell.kind == "mapping"
        below = levels[slot] + (NAMED_LEVELS if named else _POSITIONAL_LEVELS)
        levels[start:stop] = [below] * (stop - start)
        if levels[slot] <= _MESSAGE_LEVELS < below and stop > start:
            cause = "this is nested deeper than reverb can read: 31 named levels, or 47 tuples."
            faults.append(Fault(wire.slot_paths[slot], cause, "Flatten it, as to_flat does."))
        faults += [
            Fault((*wire.slot_paths[slot], key), "this key isn't valid Unicode.", "Rename it.")
            for key in shell.keys
            if named and re.search("[\ud800-\udfff]", key)
        ]
    return faults


def columns_by_name(nest: Any) -> dict[tuple[str, ...], Any]:
    """The leaves of a signature, in the order of the table's columns."""
    return {_name(path): leaf for path, leaf in tree.flatten_with_path(nest)}


def _name(path: Iterable[Any]) -> tuple[str, ...]:
    return tuple(map(str, path))


def column_order(codec: Codec[Any], table: Any, leading: tuple[int, ...] | None) -> list[int]:
    """The table's column for each of the codec's. Any disagreement is an error.

    `leading` is what an item adds to a step's shape; None takes it from the table.
    """
    if table.signature is None:
        raise tree_error(
            None,
            f"The table {table.name!r} has no signature, so its columns can't be matched by name.",
            "Make it with reverb.Table(..., signature=treekit.reverb.signature(codec)).",
        )
    specs = columns_by_name(table.signature)
    raise_faults(disagreements(codec, table.name, specs, leading))
    positions = {name: position for position, name in enumerate(specs)}
    return [positions[_name(column.path)] for column in codec._columns]


def disagreements(
    codec: Codec[Any],
    table: str,
    specs: Mapping[tuple[str, ...], Any],
    leading: tuple[int | None, ...] | None,
    under: tuple[Any, ...] = (),
) -> list[Fault]:
    """A fault for each name, shape and dtype in which `specs` differ from the codec.

    Specs that lie `under` a field are Acme's. It overwrites labels, so only the wire can be held
    against them.
    """
    columns = {_name(column.path): column for column in codec._columns}
    pairs = [(column, specs[name]) for name, column in columns.items() if name in specs]
    if leading is None:
        leading = _usual_leading(pairs)
    causes = [
        (column.path, f"the codec has this leaf, but the table {table!r} doesn't.")
        for name, column in columns.items()
        if name not in specs
    ]
    causes += [
        (Path(name), f"the table {table!r} has this leaf, but the codec doesn't.")
        for name in specs
        if name not in columns
    ]
    remedy = "Use a codec like the table's, or make the table's signature from this one."
    faults = [Fault((*under, *path), cause, remedy) for path, cause in causes]
    lengths = set()
    for column, spec in pairs:
        dtype, shape, axes = _held(column, spec)
        own = (column.wire_dtype, column.wire_shape) if under else (column.dtype, column.shape)
        if dtype != str(own[0]) or not _fits(shape, own[1]):
            cause = f"the codec has {_show(*own)}, but the table {table!r} has "
            faults.append(Fault((*under, *column.path), f"{cause}{_show(dtype, shape)}.", remedy))
        elif not _fits(axes, leading):
            lengths.add(axes)
    for axes in lengths:
        cause = f"An item of the table {table!r} is {_show_item(axes)}, not {_show_item(leading)}."
        faults.append(Fault(None, cause, "Give signature and Writer the same length=."))
    return faults


def _held(column: Column, spec: Any) -> tuple[str, tuple[Any, ...], tuple[Any, ...]]:
    """What a table's column holds: a step's dtype and shape, and the axes that an item adds."""
    shape = tuple(column.wire_shape if spec.shape.rank is None else spec.shape.as_list())
    if label := _LABEL.fullmatch(spec.name or ""):
        step = tuple(map(int, re.findall(r"\d+", label[2])))
        hidden = len(column.wire_shape) - len(column.shape)
        return label[1], step, shape[: max(0, len(shape) - len(step) - hidden)]
    extra = int(len(shape) > len(column.wire_shape))
    dtype = spec.dtype.name
    # Here the table wants the real thing, which reverb's writers can't send.
    return (f"tf.{dtype}" if dtype == "bfloat16" else dtype), shape[extra:], shape[:extra]


def _usual_leading(pairs: list[tuple[Column, Any]]) -> tuple[int | None, ...]:
    axes = [_held(column, spec)[2] for column, spec in pairs]
    return max(dict.fromkeys(axes), key=axes.count, default=())


def _fits(held: tuple[Any, ...], wanted: tuple[Any, ...]) -> bool:
    return len(held) == len(wanted) and all(a is None or a == b for a, b in zip(held, wanted))


def _show(dtype: Any, shape: tuple[Any, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _show_item(axes: tuple[Any, ...]) -> str:
    return f"a sequence of {axes[0] or 'any length'}" if axes else "a single step"
