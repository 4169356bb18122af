"""A call's arguments as `jit` sees them, kept without keeping them alive, and compared."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core import compat
from treekit._core.leaves import is_array
from treekit._core.nodes.shells import Shell
from treekit._debug import wording
from treekit._debug.arrays import Facts, facts_of, number_facts
from treekit._debug.diff.comparer import Comparer, Keys
from treekit._debug.snapshots import Held
from treekit._debug.tree import Part, take_apart

_TRACED = object()  # in place of a sharding, which a tracer doesn't have


class _HeldShell(Shell):
    __slots__ = ("data", "keys", "kind", "named", "registry", "type")

    def __init__(self, part: Part, shell: Shell) -> None:
        self.type, self.kind, self.keys, self.registry = shell.type, shell.kind, shell.keys, "jax"
        # JAX flattens a namedtuple by its class and items alone.
        is_plain = shell.kind == "namedtuple" or shell.type is dict or shell.data is None
        self.data = None if is_plain else Held(shell.data)
        self.named = {} if is_plain else {k: Held(value) for k, value in part.static.items()}

    def static(self, node: Any) -> dict[str, Any]:
        return self.named


class Call(NamedTuple):
    arguments: Part
    """A dict of every argument by its name, in which nothing has a value."""
    keywords: frozenset[str]
    settings: dict[str, str]
    is_traced: bool
    batch: tuple[int, ...]
    """The size of each `vmap` around the call, the outermost first."""


class Recorder:
    """Takes down calls of one jitted function."""

    def __init__(self, function: Any) -> None:
        self.is_filtered = type(function).__module__.startswith("equinox.")
        self._static_numbers, self._static_names = compat.static_arguments(function)
        self._names: list[str] = []
        self._rest = "args"
        with contextlib.suppress(TypeError, ValueError):  # not everything has a signature
            for parameter in inspect.signature(function).parameters.values():
                if parameter.kind is parameter.VAR_POSITIONAL:
                    self._rest = parameter.name
                elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                    self._names.append(parameter.name)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self._names + [f"{self._rest}.{i}" for i in range(len(args) - len(self._names))]
        static = {names[i] for i in self._static_numbers if 0 <= i < len(args)}
        static |= {names[len(args) + i] for i in self._static_numbers if -len(args) <= i < 0}
        static |= kwargs.keys() & self._static_names
        arguments = dict(zip(names, args)) | kwargs
        root = take_apart(dict.fromkeys(arguments), "jax")
        shell: Any = root.shell
        root.children = [
            Part(Held(arguments[name]), None, ())
            if name in static
            else take_apart(arguments[name], "jax")
            for name in shell.keys
        ]
        is_traced = False
        batch: tuple[int, ...] = ()
        for part in root.descend():
            if part.shell is not None:
                part.shell, part.value = _HeldShell(part, part.shell), None
            elif type(part.value) is not Held:
                is_traced = is_traced or compat.is_tracer(part.value)
                batch = max(batch, _batch_sizes(part.value), key=len)
                part.value = self._stand_in(part.value)
        # Equinox binds the arguments first, so it doesn't matter how they were passed.
        keywords = frozenset(() if self.is_filtered else kwargs)
        return Call(root, keywords, compat.trace_settings(), is_traced, batch)

    def _stand_in(self, leaf: Any) -> Facts | Held:
        if self.is_filtered and not is_array(leaf):
            return Held(leaf)
        if isinstance(leaf, (int, float, complex)) and not isinstance(leaf, np.generic):
            return number_facts(leaf)
        facts = facts_of(leaf)
        if facts is None:
            return Held(leaf)
        if not isinstance(leaf, jax.Array):
            return facts._replace(dtype=jax.dtypes.canonicalize_dtype(facts.dtype))
        if compat.is_tracer(leaf):
            return facts._replace(sharding=_TRACED)
        return facts if compat.is_committed(leaf) else facts._replace(sharding=None)


class CallComparer(Comparer):
    """Differences that make `jit` compile again, in the order before, after."""

    joint = " → "
    only_left, only_right = "gone", "new"
    tells_classes = True
    """Whether the static leaves `1` and `1.0` differ, as static arguments of `jax.jit` do."""

    def same(self, left: Any, right: Any) -> bool:
        return left.equals(right) if type(left) is type(right) is Held else left is right

    def show(self, part: Part) -> str:
        return part.value.brief if type(part.value) is Held else super().show(part)

    def contrast(self, left: Any, right: Any) -> str:
        if type(left) is not Held or type(right) is not Held:
            return super().contrast(left, right)
        if twin := left.fresh_twin(right):
            what = twin.text if issubclass(twin.cls, types.FunctionType) else _kind_of(twin.cls)
            if twin.cls is float:
                return "holds NaN, which never equals itself"
            advice = (
                "Make it once" if callable(twin.get()) else "Make it once, or give it an __eq__"
            )
            return f"is a fresh {what}: the same as before, but a new object. {advice}."
        left, right = left.narrow(right)
        texts = wording.contrast(left.whole_text, right.whole_text)
        if texts[0] != texts[1]:
            return self.joint.join(texts)
        if left.cls is not right.cls:
            return self.joint.join(wording.contrast_types(left.cls, right.cls))
        return f"is a fresh {texts[0]}, which prints the same as before but is not equal"

    def compare_leaves(self, path: Keys, left: Any, right: Any) -> None:
        if type(left) is type(right) is Facts:
            self.compare_facts(path, left, right)
        elif type(left) is not type(right):
            words = self.joint.join(self.show(Part(x, None, ())) for x in (left, right))
            self.note(path, "type", left, right, f"type {words}")
        elif not left.equals(right) or (self.tells_classes and left.cls is not right.cls):
            self.note(path, "static", left, right, f"static {self.contrast(left, right)}")

    def compare_shardings(self, path: Keys, a: Facts, b: Facts) -> None:
        left, right = a.sharding, b.sharding
        if left is _TRACED or right is _TRACED or left == right:
            return
        if left is None or right is None:
            texts = (_show_placement(left), _show_placement(right))
            self.note(path, "sharding", left, right, f"placement {self.joint.join(texts)}")
        else:
            texts = wording.contrast_shardings(left, right)
            self.note(path, "sharding", left, right, f"sharding {self.joint.join(texts)}")


class FilteredCallComparer(CallComparer):
    """Equinox puts its static leaves in a tuple, where `1 == 1.0`."""

    tells_classes = False


def _batch_sizes(leaf: Any) -> tuple[int, ...]:
    """The axes that `vmap` hides. Its tracer holds the whole batch, and `grad`'s its primal."""
    sizes: tuple[int, ...] = ()
    while compat.is_tracer(leaf):
        axis = getattr(leaf, "batch_dim", None)
        leaf = getattr(leaf, "val" if hasattr(leaf, "batch_dim") else "primal", None)
        if isinstance(axis, int):
            sizes = (np.shape(leaf)[axis], *sizes)
    return sizes


def _kind_of(cls: type) -> str:
    return "functools.partial" if cls is functools.partial else wording.show_type(cls)


def _show_placement(sharding: Any) -> str:
    return "uncommitted" if sharding is None else f"committed, {wording.show_sharding(sharding)}"
