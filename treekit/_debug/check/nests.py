"""What dm-tree, and reverb on top of it, refuse or get wrong. Reverb itself is never imported."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from treekit._core.dtypes import dtype_kind, is_extension, number_dtype
from treekit._core.leaves import LeafType, is_deleted, leaf_type, reading_fault, show_dtype
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import Flatteners, UnsortableKeysError
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.walker import Node
from treekit._core.paths import Path, printable, show_value
from treekit._debug.arrays import array_type
from treekit._debug.check.problems import (
    DELETED,
    Checker,
    Problem,
    Verdict,
    lost_extras,
    unsortable,
)
from treekit._debug.wording import show_brief, show_error, show_type

_TO_BUILTINS = "Convert the tree with to_builtins, and get it back with from_builtins."
_CODEC = "Send the tree through a Codec."
# Protobuf stops at 100 nested messages. Reverb uses some, a dict takes 3 and a tuple 2.
_DEEPEST_SIGNATURE = 96


class DmTreeChecker(Checker):
    """The measure is JAX's view of the tree: the same leaves, in the same order."""

    def __init__(self, tree: object, registry: str) -> None:
        super().__init__(tree, registry)
        self._dm_tree = Flatteners("dm-tree")

    def branch(self, node: Node) -> Iterator[Problem]:
        if verdict := self._branch(node):
            yield Problem(node.path, *verdict)

    def _branch(self, node: Node) -> Verdict | None:
        name = show_type(node.type)
        if node.kind == "none":
            message = "None is a leaf to dm-tree but not to JAX, so their lists of leaves differ."
            return message, "Leave it out, or send the tree through a Codec."
        if node.value is None:  # a treedef's node
            return None
        try:
            opened = self._dm_tree.flatten(node.value)
        except UnsortableKeysError:
            return unsortable("dm-tree", node)
        if opened is None:
            return f"dm-tree won't open this {name}, and takes it for one leaf.", _TO_BUILTINS
        ours = [id(child) for child in node.children]
        if node.registry == "jax" and not same_static(node.keys, opened[0].keys):
            theirs = [id(child) for child in opened[1]]
            if node.kind == opened[0].kind or ours != theirs:
                message = f"dm-tree and JAX list the children of this {name} in different orders."
                return message, _TO_BUILTINS
        return None if node.type in (dict, list, tuple) else self._rebuilding(node.value, opened[0])

    def _rebuilding(self, value: object, nodedef: NodeDef) -> Verdict | None:
        import tree

        def keep_children(part: object) -> object:  # None tells dm-tree to open it
            return None if part is value else tree.MAP_TO_NONE if part is None else part

        name = show_type(type(value))
        try:
            twin = tree.traverse(keep_children, value)
            twin_nodedef, _ = self._dm_tree.flatten(twin)  # type: ignore[misc]
        except Exception as error:
            return f"dm-tree can't rebuild this {name}: {show_error(error)}.", _TO_BUILTINS
        if type(twin) is not type(value) or not same_static(nodedef.keys, twin_nodedef.keys):
            return f"dm-tree silently rebuilds this {name} as something else.", _TO_BUILTINS
        before, after = nodedef.static(value), twin_nodedef.static(twin)
        lost = [key for key in before if not (key.startswith("_") or key in after)]
        lost += [
            key
            for key in before.keys() & after.keys()
            if type(before[key]) in (int, float, bool, str) and before[key] != after[key]
        ]
        if lost or getattr(value, "maxlen", None) != getattr(twin, "maxlen", None):
            what = printable(", ".join(sorted(lost)) or "maxlen", 80)
            return f"dm-tree silently rebuilds this {name} without its {what}.", _TO_BUILTINS
        return None

    def leaf(self, node: Node) -> Verdict | None:
        name = show_type(node.type)
        if self._dm_tree.flattener(node.value) is not None:
            message = f"dm-tree opens this {name}, which is one leaf to JAX."
            return message, "Make it an array or a tuple, or keep it out of the tree."
        if leaf_type(node.value).kind == "opaque_with_arrays":
            message = f"dm-tree won't open this {name}, so it doesn't see the arrays in it."
            return message, "Make the class a dataclass, and convert the tree with to_builtins."
        return None


class ReverbChecker(Checker):
    """It judges a step that is written to a table with its signature, and sampled again."""

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        root = self.tree.root
        if not any(self.tree.leaves(root)) and root.kind != "none":
            yield Problem(Path(), "reverb can't write a step with no leaves.", "Add an array.")
        pending = [(root, 0)]
        while pending:
            node, depth = pending.pop()
            array = array_type(node.value) if node.is_leaf else None
            if depth + bool(array and array.shape) > _DEEPEST_SIGNATURE:
                message = "this is nested too deep for reverb to decode the table's signature."
                yield Problem(node.path, message, "Flatten the tree with to_flat.")
            else:
                depth += 2 if node.kind in ("sequence", "custom") else 3
                pending += [(child, depth) for child in self.tree.children(node)]

    def branch(self, node: Node) -> Iterator[Problem]:
        path, cls, name = node.path, node.type, show_type(node.type)
        if node.kind == "none":
            yield Problem(path, "reverb refuses None.", _CODEC)
        elif issubclass(cls, dict):
            if odd := [key for key in node.keys if not isinstance(key, str)]:
                message = f"a signature's keys must be strings, and {show_value(odd[0])} is not."
                yield Problem(path, message, _CODEC)
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            yield from _namedtuple_problems(path, cls.__name__, cls._fields)
        elif not issubclass(cls, (list, tuple)):
            if issubclass(cls, (Mapping, Sequence)) or hasattr(cls, "__attrs_attrs__"):
                message = f"a table's signature can't hold this {name}."
            elif hasattr(cls, "__array__") or hasattr(cls, "__len__"):
                message = f"reverb won't open this {name}, and may silently make one array of it."
            else:
                message = f"reverb won't open this {name}, and refuses it."
            yield Problem(path, message, _CODEC)
        if issubclass(cls, (dict, list, tuple)):
            for field in sorted(node.static.keys() - {"default_factory"}):
                message = f"reverb silently loses this attribute of the {name}."
                yield Problem(Path((*path, field)), message, _CODEC)

    def leaf(self, node: Node) -> Verdict | None:
        value = node.value
        if isinstance(value, str):
            return "a string comes back from reverb as bytes, and Acme can't pad it.", _CODEC
        if isinstance(value, bytes) and value.endswith(b"\0"):
            return "reverb silently drops trailing NUL bytes.", "Make it an array of uint8."
        if array := array_type(value):
            return _array(value, array) or lost_extras("reverb", value)
        if isinstance(value, (bool, bytes)):
            return None
        if isinstance(value, (int, float, complex)):
            wide, ours = number_dtype(value, wide=True), number_dtype(value)
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                return f"int64 can't hold {show_value(value)}.", "Split it into smaller numbers."
            if wide == ours:
                return None
            return (
                f"reverb writes a Python number as {wide}, which a signature of {ours} refuses.",
                f"Write np.{ours}({show_value(value)}), or send the tree through a Codec.",
            )
        if callable(value):
            return f"reverb refuses the function {show_brief(value)}.", _CODEC
        name = show_type(type(value))
        return f"reverb can't store this {name} as it is.", "Make it an array, or a dict of them."


def _namedtuple_problems(path: Path, name: str, fields: Sequence[str]) -> Iterator[Problem]:
    """Whoever reads the signature makes the class again, so its names must pass Python's rules."""
    outcome = "breaks reading for every table on the server."
    if not name.isidentifier() or keyword.iskeyword(name):
        yield Problem(path, f"a namedtuple named {show_value(name)} {outcome}", _CODEC)
    for field in fields:
        if field.startswith("_") or not field.isidentifier() or keyword.iskeyword(field):
            message = f"a namedtuple field named {show_value(field)} {outcome}"
            yield Problem(Path((*path, field)), message, "Rename the field, or use a Codec.")


def _array(array: object, found: LeafType) -> Verdict | None:
    dtype = found.dtype
    if is_deleted(array):
        return DELETED
    if found.kind == "tracer":
        return "a traced value has no data to write.", "Write to reverb outside jit."
    if isinstance(array, np.ma.MaskedArray):
        return "reverb silently drops this array's mask.", "Make the mask a leaf of its own."
    if found.kind == "torch" and (fault := reading_fault(array, None)):
        return fault.cause, fault.remedy
    kind = dtype_kind(dtype)
    if kind == "key":
        return "reverb refuses typed PRNG keys.", _CODEC
    if kind == "other" and not isinstance(dtype, np.dtype) and found.kind != "spec":
        return f"reverb can't rely on a {show_type(type(array))}.", "Convert it with np.asarray."
    if kind == "other":
        is_text = getattr(dtype, "kind", "") in ("S", "U", "O")
        outcome = "gives back bytes objects for, or refuses," if is_text else "refuses"
        return f"reverb {outcome} the dtype {show_dtype(dtype)}.", "Convert it to numbers."
    if is_extension(dtype):
        return f"reverb refuses {show_dtype(dtype)}.", _CODEC
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        return "reverb silently garbles an array in another machine's byte order.", _CODEC
    return None
