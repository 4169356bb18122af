"""A call's arguments as `jit` sees them, and how they differ from those that compiled before."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding, Sharding

from treekit._core import compat
from treekit._core.dtypes import canonical
from treekit._core.errors import TreeError
from treekit._core.leaves import LeafType, leaf_type, show_shape
from treekit._core.nodes.nodedefs import NamedTupleDef, NodeDef
from treekit._core.nodes.walker import Node
from treekit._core.paths import Path, printable, show_path
from treekit._debug import wording
from treekit._debug.arrays import number_type
from treekit._debug.diff.comparer import Comparer
from treekit._debug.diff.differences import Difference, report_lines
from treekit._debug.diff.leaves import Place, are_equivalent
from treekit._debug.snapshots import Snapshot
from treekit._debug.tree import Tree


class RecompileWarning(UserWarning):
    """What `explain_recompiles` warns with. To make a recompile an error, as in a test:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", tk.RecompileWarning)
    """

    __module__ = "treekit"


class Signature(NamedTuple):
    """How a jitted function takes its arguments."""

    function: Callable[..., object]
    static_numbers: Sequence[int] = ()
    static_names: Collection[str] = ()
    is_filtered: bool = False
    """Whether every leaf that is not an array is static, as in `eqx.filter_jit`."""


class Call(NamedTuple):
    arguments: Tree
    """A dict of every argument by its name. Each leaf is a `LeafType` or a `Snapshot`."""
    is_filtered: bool
    keywords: frozenset[str]
    settings: dict[str, str]
    is_traced: bool
    batch: tuple[int, ...]
    """The size of each `vmap` around the call, the outermost first."""
    fault: str = ""
    """Why the arguments can't be read, and so are left out."""

    def show_leaves(self) -> list[str]:
        leaves = [node for node in self.arguments.nodes if node.is_leaf]
        return [f"{show_path(x.path)}: {_CallComparer.show_leaf(x.value)}" for x in leaves]

    def changes_since(self, earlier: Call) -> list[Difference]:
        """What would make `jit` compile this call, after it compiled the earlier one."""
        comparer = _CallComparer(earlier.arguments, self.arguments)
        comparer.is_filtered = self.is_filtered
        changes = {}
        for name in sorted(earlier.keywords ^ self.keywords):
            if name in earlier.arguments.root.keys and name in self.arguments.root.keys:
                ways = "by keyword → by position", "by position → by keyword"
                changes[printable(name)] = f"passed {ways[name in self.keywords]}"
        for name, value in self.settings.items():
            if earlier.settings.get(name, value) != value:
                changes[name] = f"setting {earlier.settings[name]} → {value}"
        if len(earlier.batch) == len(self.batch) and earlier.batch != self.batch:
            batches = map(show_shape, (earlier.batch, self.batch))
            changes["vmap"] = "batch {} → {}".format(*batches)
        others = [Difference(Path([n]), "static", None, None, text) for n, text in changes.items()]
        return comparer.run() + others


def record(signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
    """Donated arrays may be deleted by now, but still know their types and shardings."""
    names = wording.argument_names(signature.function, len(args))
    static = {names[i] for i in signature.static_numbers if -len(args) <= i < len(args)}
    static.update(signature.static_names)
    arguments = {**dict(zip(names, args)), **kwargs}
    try:
        tree = Tree.of({k: Snapshot(v) if k in static else v for k, v in arguments.items()}, "jax")
    except TreeError as error:
        return record(signature, (), {})._replace(fault=str(error))
    is_traced = False
    batch: tuple[int, ...] = ()
    for node in tree.nodes:
        if node._nodedef is not None:
            node._nodedef, node._children, node.value = _RememberedDef(node), (), None
        elif type(node.value) is not Snapshot:
            is_traced = is_traced or compat.is_tracer(node.value)
            batch = max(batch, _batch_sizes(node.value), key=len)
            node.value = _stand_in(node.value, signature.is_filtered)
    # Equinox binds the arguments first, so it doesn't matter how they were passed.
    keywords = frozenset(() if signature.is_filtered else kwargs)
    return Call(tree, signature.is_filtered, keywords, compat.trace_settings(), is_traced, batch)


class _RememberedDef(NodeDef):
    __slots__ = ("data", "keys", "kind", "named", "registry", "type")

    def __init__(self, node: Node) -> None:
        self.type, self.kind, self.keys, self.registry = node.type, node.kind, node.keys, "jax"
        # JAX flattens a namedtuple by its class and items alone.
        is_plain = node.type is dict or node.data is None
        is_plain = is_plain or isinstance(node._nodedef, NamedTupleDef)
        self.data = None if is_plain else Snapshot(node.data)
        self.named = {} if is_plain else {k: Snapshot(value) for k, value in node.static.items()}

    def static(self, node: object) -> dict[str, Snapshot]:
        return self.named


def _stand_in(leaf: object, is_filtered: bool) -> LeafType | Snapshot:
    found = leaf_type(leaf)
    if is_filtered and not found.is_array:
        return Snapshot(leaf)
    if found.is_shaped:
        is_jax = found.kind in ("jax", "tracer")
        return found if is_jax else found._replace(dtype=canonical(found.dtype))
    return number_type(leaf) if isinstance(leaf, (int, float, complex)) else Snapshot(leaf)


def _batch_sizes(leaf: object) -> tuple[int, ...]:
    """The axes that `vmap` hides. Its tracer holds the whole batch, and `grad`'s its primal."""
    sizes: tuple[int, ...] = ()
    while compat.is_tracer(leaf):
        axis = getattr(leaf, "batch_dim", None)
        leaf = getattr(leaf, "val" if hasattr(leaf, "batch_dim") else "primal", None)
        if isinstance(axis, int):
            sizes = (leaf_type(leaf).shape[axis], *sizes)
    return sizes


class _CallComparer(Comparer):
    """Differences that make `jit` compile again, in the order before, after."""

    joint = " → "
    sides = "gone", "new"
    is_filtered = False

    def same(self, left: object, right: object) -> bool:
        if isinstance(left, Snapshot) and isinstance(right, Snapshot):
            return left.equals(right)
        return left is right

    def jax_agrees(self, left: object, right: object) -> bool:
        return True

    def note_refusal(self, path: Place, left: object, right: object) -> None:
        words = self.contrast(Snapshot(left), Snapshot(right))
        self.note(path, "static", left, right, f"a key {words}")

    @staticmethod
    def show_leaf(value: object) -> str:
        return value.brief if isinstance(value, Snapshot) else wording.show_stand_in(value)

    def contrast(self, left: object, right: object) -> str:
        if not (isinstance(left, Snapshot) and isinstance(right, Snapshot)):  # one is not set
            return self.joint.join(map(self.show_leaf, (left, right)))
        change = left.show_change(right, self.joint)
        return change or left.show_inequality(right, "the same as before")

    def compare_leaves(self, path: Place, left: object, right: object) -> None:
        if isinstance(left, LeafType) and isinstance(right, LeafType):
            self.compare_types(path, left, right)
        elif not (isinstance(left, Snapshot) and isinstance(right, Snapshot)):
            self.note(path, "type", left, right, f"type {self.contrast(left, right)}")
        # To `jax.jit` the static arguments 1 and 1.0 differ. Equinox puts them in a tuple.
        elif not left.equals(right) or (left.cls is not right.cls and not self.is_filtered):
            self.note(path, "static", left, right, f"static {self.contrast(left, right)}")

    def compare_shardings(self, path: Place, a: LeafType, b: LeafType) -> None:
        left, right = a.sharding, b.sharding
        if left is not None and right is not None:
            if _compile_alike(left, right, max(len(a.shape), len(b.shape))):
                return
            words = f"sharding {self.joint.join(wording.contrast_shardings(left, right))}"
        elif "tracer" in (a.kind, b.kind):
            return
        else:
            texts = (x and f"committed, {wording.show_sharding(x)}" for x in (left, right))
            words = f"placement {self.joint.join(text or 'uncommitted' for text in texts)}"
        self.note(path, "sharding", left, right, words)


def _compile_alike(left: Sharding, right: Sharding, rank: int) -> bool:
    """Whether two specs are two spellings of one, as `P("x", None)` and `P("x")` are."""
    if not (isinstance(left, NamedSharding) and isinstance(right, NamedSharding)):
        return False
    if (left.mesh, left.memory_kind) != (right.mesh, right.memory_kind):
        return False
    if compat.has_axes(left.mesh, "Explicit"):  # the axes are in the type, even those of size 1
        pairs = itertools.zip_longest(left.spec, right.spec)
        return all(compat.spec_axes(x) == compat.spec_axes(y) for x, y in pairs)
    return are_equivalent(left, right, rank)


def causes_of(call: Call, earlier: Sequence[Call]) -> list[str]:
    """How `call` differs from the most similar of the earlier ones."""
    if call.fault:
        return [f"treekit can't read the arguments: {call.fault}"]
    as_mapped = [other for other in earlier if len(other.batch) == len(call.batch)]
    changes = (call.changes_since(other) for other in as_mapped or earlier)
    return report_lines(min(changes, key=_distance, default=[]))


def _distance(changes: Sequence[Difference]) -> tuple[int, int]:
    """A change of structure hides all that differs beneath it, so it counts for most."""
    structural = sum(change.kind in ("only_left", "only_right", "type") for change in changes)
    return structural, len({change.path for change in changes})
