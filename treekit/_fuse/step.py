"""Inside `tk.jit`'s `jax.jit`: trace a step on the real leaves, and run that on the buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from treekit._core import jaxprs
from treekit._core.compat import is_tracer
from treekit._core.dtypes import PyTree
from treekit._core.errors import tree_error
from treekit._core.leaves import show_leaf
from treekit._fuse.carries import Carries
from treekit._fuse.crossing import Crossing, arrive
from treekit._fuse.form import Form
from treekit._fuse.fused import assemble, unpacked
from treekit._fuse.packing import Buffer, Buffers, Packing, is_small
from treekit._fuse.program import Program, Variable
from treekit._fuse.rewrite import Rewriter

_PLACING = ("sharding_constraint", "device_put")


def run_on_buffers(
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: dict[str, object],
    gives_buffers: bool | tuple[bool, ...],
) -> PyTree:
    """`gives_buffers` says whether the result may have buffers, or each of its entries."""
    crossings = [x for x in (*arguments, *options.values()) if type(x) is Crossing]
    given = [packed for crossing in crossings for packed in crossing.packed()]
    leaves = [packing.cut(arrays) for packing, arrays in given]
    body, parts, container = _trace(function, arguments, options, leaves, gives_buffers)
    flat = [leaf for each in leaves for leaf in each]
    program = Program(body, {leaf.shape for leaf in flat if is_small(leaf.shape, leaf.dtype)})

    inputs, buffers = iter(program.inputs), []
    for (packing, arrays), each in zip(given, leaves):
        values = [next(inputs) for _ in each]
        pairs = zip(packing.buffers, arrays)
        buffers += [([values[i] for i in b.indices], array) for b, array in pairs if b.shapes]
    names = {value: number for number, (values, _) in enumerate(buffers) for value in values}
    rewriter = Rewriter(program, Carries(program, names))
    rewriter.give(program.inputs, flat)
    for values, array in buffers:
        rewriter.place(values, array)

    mays = gives_buffers if container else [gives_buffers]
    groups: list[list[int]] = []
    for part, may in zip(parts, mays):  # type: ignore[arg-type]
        groups += _choose_buffers(part, program.outputs, given if may else [])
    joined, others = rewriter.run(groups)
    grouped = {index for group in groups for index in group}
    by_position = dict(zip((i for i in range(len(program.outputs)) if i not in grouped), others))
    by_position.update(zip((group[0] for group in groups), joined))
    parts = jax.tree.map(by_position.__getitem__, parts)
    results = [part if may else arrive(part) for part, may in zip(parts, mays)]  # type: ignore[arg-type]
    return container(results) if container else results[0]


def _trace(
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: dict[str, object],
    leaves: list[list[Any]],
    gives_buffers: bool | tuple[bool, ...],
) -> tuple[jaxprs.Body, list[Crossing], type | None]:
    """What the function does to the fused leaves. All other arrays reach it by closure.

    The result comes in parts, which hold positions among the body's outputs, and with the class
    of the sequence that they are entries of, if they are.
    """
    parts: list[Crossing] = []
    container = None

    def on_leaves(traced: list[list[Any]]) -> list[Any]:
        nonlocal container
        remaining = iter(traced)

        def with_leaves(form: Form, packed: Buffers) -> object:
            return assemble(form, packed.packing.treedef.unflatten(next(remaining)))

        def opened(value: Any) -> object:
            if type(value) is Crossing:
                return value.rebuild(with_leaves)
            # An NNX variable may change only in the trace that made it, so make each one here.
            treedef: Any
            found, treedef = jax.tree.flatten(value)
            return treedef.unflatten(found) if any(map(is_tracer, found)) else value

        result = function(*map(opened, arguments), **{k: opened(x) for k, x in options.items()})
        if isinstance(gives_buffers, tuple):
            _check_entries(result, len(gives_buffers))
            container = type(result)
        crossings = [Crossing.of(part, unpacked) for part in (result if container else [result])]
        treedef: Any
        outputs, treedef = jax.tree.flatten(crossings)
        parts.extend(treedef.unflatten(range(len(outputs))))
        return outputs

    body, _ = jaxprs.trace(on_leaves, leaves)
    return body, parts, container


def _check_entries(result: object, count: int) -> None:
    if not isinstance(result, (tuple, list)) or len(result) != count:
        cause = f"out_shardings has {count} entries, but the function gives {show_leaf(result)}."
        raise tree_error(None, cause, "Give it an entry for each result, or one for them all.")


def _choose_buffers(
    part: Crossing, outputs: Sequence[Variable], given: Sequence[Buffers]
) -> list[list[int]]:
    """Pack each `Fused` in `part` as an argument like it was, and give its buffers' positions.

    A trace can't tell which leaves will be split across devices, but an argument can. So the
    one that fuses least decides, and a `Fused` like no argument keeps its leaves apart.
    """
    items, layouts, groups = list(part.items), [], []
    for index, form, packing in part.layouts:
        positions = items[index]
        values = [outputs[position] for position in positions]
        alike = [packed.packing for packed in given if _is_like(packed, packing, values)]
        packing = max(alike, key=lambda packing: len(packing.buffers), default=packing)
        groups += [[positions[i] for i in b.indices] for b in packing.buffers if b.shapes]
        items[index] = tuple(positions[buffer.indices[0]] for buffer in packing.buffers)
        layouts.append((index, form, packing))
    part.items, part.layouts = items, tuple(layouts)
    return groups


def _is_like(packed: Buffers, packing: Packing, values: Sequence[Variable]) -> bool:
    def fits(buffer: Buffer, array: Any) -> bool:
        members = [values[index] for index in buffer.indices]
        if not buffer.shapes:
            return bool(members[0].shape == array.shape)
        return (
            tuple(value.shape for value in members) == buffer.shapes
            and all(v.size and not (v.producer and v.producer.name in _PLACING) for v in members)
            and len({(value.aval.dtype, value.aval.weak_type) for value in members}) == 1
        )

    return packed.packing.treedef == packing.treedef and all(
        map(fits, packed.packing.buffers, packed.arrays)
    )
