"""Inside `tk.jit`'s `jax.jit`: trace a step on the real leaves, and run that on the buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from treekit._core import jaxprs, libraries
from treekit._core.compat import is_tracer
from treekit._core.dtypes import PyTree
from treekit._core.errors import tree_error
from treekit._core.leaves import show_leaf
from treekit._fuse.carries import Carries
from treekit._fuse.crossing import Crossing, arrive, cross, is_buffers
from treekit._fuse.fused import assemble, unpacked
from treekit._fuse.packing import Buffer, Buffers, is_small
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
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        result = function(*map(arrive, arguments), **{k: arrive(x) for k, x in options.items()})
        return _crossed(result, gives_buffers)
    given = list(filter(is_buffers, jax.tree.leaves([*arguments, *options.values()], is_buffers)))
    leaves = [each.cut() for each in given]
    body, results, treedef = _trace(function, arguments, options, leaves, gives_buffers)
    flat = [leaf for each in leaves for leaf in each]
    program = Program(body, {leaf.shape for leaf in flat if is_small(leaf.shape, leaf.dtype)})

    inputs, buffers = iter(program.inputs), []
    for each, own in zip(given, leaves):
        values = [next(inputs) for _ in own]
        pairs = zip(each.packing.buffers, each.arrays)
        buffers += [([values[i] for i in b.indices], array) for b, array in pairs if b.shapes]
    names = {value: number for number, (values, _) in enumerate(buffers) for value in values}
    rewriter = Rewriter(program, Carries(program, names))
    rewriter.give(program.inputs, flat)
    for values, array in buffers:
        rewriter.place(values, array)

    groups: list[list[int]] = []
    results = [_packed(x, program.outputs, given, groups) if is_buffers(x) else x for x in results]
    joined, others = rewriter.run(groups)
    by_position = others | {group[0]: array for group, array in zip(groups, joined)}
    return treedef.unflatten(jax.tree.map(by_position.__getitem__, results))


def _trace(
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: dict[str, object],
    leaves: list[list[Any]],
    gives_buffers: bool | tuple[bool, ...],
) -> tuple[jaxprs.Body, list[Any], Any]:
    """What the function does to the fused leaves. All other arrays reach it by closure.

    Its result comes taken apart, into positions among the body's outputs and `Buffers` of those.
    """
    positions: list[Any] = []
    treedef = None

    def on_leaves(traced: list[list[Any]]) -> list[Any]:
        nonlocal treedef
        remaining = iter(traced)

        def opened(value: Any) -> object:
            if is_buffers(value):
                form, packing = value.statics
                return assemble(form, packing.treedef.unflatten(next(remaining)))
            if type(value) is Crossing:
                return value.treedef.unflatten(map(opened, value.items))
            # An NNX variable may change only in the trace that made it, so make each one here.
            found, own = jax.tree.flatten(value)
            return jax.tree.unflatten(own, found) if any(map(is_tracer, found)) else value

        result = function(*map(opened, arguments), **{k: opened(x) for k, x in options.items()})
        items, treedef = jax.tree.flatten(_crossed(result, gives_buffers), is_buffers)
        outputs, inner = jax.tree.flatten(items)
        positions.extend(jax.tree.unflatten(inner, range(len(outputs))))
        return outputs

    with libraries.guarding_nnx_objects():
        body, _ = jaxprs.trace(on_leaves, leaves)
    return body, positions, treedef


def _crossed(result: PyTree, gives_buffers: bool | tuple[bool, ...]) -> PyTree:
    if isinstance(gives_buffers, bool):
        return cross([result], unpacked)[0] if gives_buffers else result
    if type(result) not in (tuple, list) or len(result) != len(gives_buffers):
        count = len(gives_buffers)
        cause = f"out_shardings has {count} entries, but the function gives {show_leaf(result)}."
        raise tree_error(None, cause, "Give it an entry for each result, or one for them all.")
    return type(result)(map(_crossed, result, gives_buffers))


def _packed(
    result: Buffers, outputs: Sequence[Variable], given: Sequence[Buffers], groups: list[list[int]]
) -> Buffers:
    """Pack a `Fused` as an argument like it was, and add its buffers' positions to `groups`.

    A trace can't tell which leaves will be split across devices, but an argument can. So the
    one that fuses least decides, and a `Fused` like no argument keeps its leaves apart.
    """
    (form, packing), positions = result.statics, result.arrays

    def fits(buffer: Buffer, array: Any) -> bool:
        members = [outputs[positions[index]] for index in buffer.indices]
        if not buffer.shapes:
            return bool(members[0].shape == array.shape)
        return (
            tuple(value.shape for value in members) == buffer.shapes
            and all(v.size and not (v.producer and v.producer.name in _PLACING) for v in members)
            and len({(value.aval.dtype, value.aval.weak_type) for value in members}) == 1
        )

    alike = [
        x.packing
        for x in given
        if x.packing.treedef == packing.treedef and all(map(fits, x.packing.buffers, x.arrays))
    ]
    packing = max(alike, key=lambda other: len(other.buffers), default=packing)
    groups += [[positions[i] for i in b.indices] for b in packing.buffers if b.shapes]
    return Buffers((form, packing), [positions[b.indices[0]] for b in packing.buffers])
