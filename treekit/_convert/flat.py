"""`to_flat` and `from_flat`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from treekit._convert.builtins import fill
from treekit._core.errors import Fault, name_clash, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.nodes.matching import ABSENT, unexpected
from treekit._core.nodes.structure import Structure, flatten

T = TypeVar("T")


def to_flat(tree: Any, sep: str = ".", *, registry: str = "auto") -> dict[str, Any]:
    """Each leaf under its name.

    >>> tk.to_flat({"layers": [{"w": 1.0}, {"w": 2.0}]})
    {'layers.0.w': 1.0, 'layers.1.w': 2.0}
    """
    leaves, structure = flatten(tree, registry)
    return dict(zip(structure.names(sep), leaves))


def from_flat(flat: Mapping[Any, Any], like: T, sep: str = ".", *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `flat`, by name.

    >>> tk.from_flat({"layers.0.w": 5.0}, like={"layers": [{"w": 0.0}]})
    {'layers': [{'w': 5.0}]}

    The keys of `flat` may be paths too, as `select` gives them.
    """
    if not isinstance(flat, Mapping):
        raise tree_error(
            None, f"`flat` is {show_leaf(flat)}.", "Pass a dict of names, or use from_builtins."
        )
    own, structure = flatten(like, registry)
    faults: list[Fault] = []
    keys = _keys_by_name(flat, sep, faults)
    found = [flat[keys.pop(name)] if name in keys else ABSENT for name in structure.names(sep)]
    if keys:
        _find_by_short_names(structure, flat, keys, sep, found)
        faults += [unexpected(name.split(sep) if sep else [name]) for name in keys]
    return fill(structure, found, own, faults)  # type: ignore[no-any-return]


def _join(path: Iterable[Any], sep: str) -> str:
    return sep.join(map(str, path))


def _keys_by_name(flat: Mapping[Any, Any], sep: str, faults: list[Fault]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key in flat:
        name = _join(key, sep) if isinstance(key, tuple) else str(key)
        if keys.setdefault(name, key) is not key:
            faults.append(name_clash((name,), keys[name], key, name))
    return keys


def _find_by_short_names(
    structure: Structure, flat: Mapping[Any, Any], keys: dict[str, Any], sep: str, found: list[Any]
) -> None:
    for index, path in enumerate(structure.short_paths):
        if found[index] is ABSENT and (name := _join(path, sep)) in keys:
            found[index] = flat[keys.pop(name)]
