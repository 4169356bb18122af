"""A tree as nested builtins or as one flat dict, and back by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from treekit._convert.direct import FromBuiltins, FromFlat, NeedsCareError, ToBuiltins, ToFlat
from treekit._convert.namedtuples import record_class
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, check_argument, name_clash, raise_faults, tree_error
from treekit._core.leaves import is_code, show_leaf
from treekit._core.names import pair_names
from treekit._core.nodes.matching import ABSENT, match, missing, other_constant, unexpected
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.unregistered import RecordDef
from treekit._core.paths import Key, Path, show_value

T = TypeVar("T")


def to_builtins(
    tree: PyTree, records: Literal["dict", "namedtuple"] = "dict", *, registry: str = "auto"
) -> PyTree:
    """`tree` made of dicts, tuples, namedtuples and None, around the very same leaves.

    >>> import dataclasses
    >>> Step = dataclasses.make_dataclass("Step", ["reward", "info"])
    >>> tk.to_builtins(Step(1.0, [2, 3]))
    {'reward': 1.0, 'info': (2, 3)}
    >>> tk.to_builtins(Step(1.0, [2, 3]), records="namedtuple")
    Step(reward=1.0, info=(2, 3))
    """
    if records not in ("dict", "namedtuple"):
        raise tree_error(None, f"records is {show_value(records)}.", 'Use "dict" or "namedtuple".')
    build = _as_builtin if records == "dict" else _as_namedtuple
    if registry == "auto":
        direct = ToBuiltins()
        direct.build, direct.records_are_dicts = build, records == "dict"
        try:
            return direct.convert(tree, 0)
        except Exception:
            pass
    leaves, structure = flatten(tree, registry, "export")
    raise_faults(key_clashes(structure, only_unsortable=True))

    def build_whole(path: Path, nodedef: NodeDef, children: list[Any]) -> PyTree:
        if arrays := structure.exported_statics.get(path):
            nodedef = RecordDef(nodedef.type, (*nodedef.keys, *arrays), (), nodedef.registry)
            children = [*children, *arrays.values()]
        return build(nodedef, children)

    return structure.fold(leaves, build_whole)


def _as_builtin(nodedef: NodeDef, children: Sequence[Any]) -> PyTree:
    kind = nodedef.kind
    if kind == "record" or kind == "mapping":
        named = dict(
            zip(nodedef.keys if nodedef.is_dict_like else map(str, nodedef.keys), children)
        )
        if len(named) < len(children):
            raise NeedsCareError
        return named
    if kind == "namedtuple":
        return tuple.__new__(nodedef.type, children)
    return None if kind == "none" else tuple(children)


def _as_namedtuple(nodedef: NodeDef, children: Sequence[Any]) -> PyTree:
    cls = record_class(nodedef.type.__name__, nodedef.keys) if nodedef.kind == "record" else None
    return _as_builtin(nodedef, children) if cls is None else tuple.__new__(cls, children)


def key_clashes(structure: Structure, *, only_unsortable: bool = False) -> list[Fault]:
    """A fault for each two keys of one node that are the same as strings."""
    faults = []
    for path, nodedef in structure.nodes():
        if nodedef.kind in ("mapping", "record") and not (only_unsortable and nodedef.is_dict_like):
            first: dict[str, Key] = {}
            for key in nodedef.keys:
                if first.setdefault(str(key), key) is not key:
                    faults.append(name_clash((*path, key), first[str(key)], key, str(key)))
    return faults


def from_builtins(data: PyTree, like: T, *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `data`, by name.

    >>> tk.from_builtins({"b": [2, 3], "0": 1}, like={0: 0, "b": (0, 0), "act": abs})
    {0: 1, 'b': (2, 3), 'act': <built-in function abs>}
    """
    if registry == "auto":
        try:
            return FromBuiltins().fill(like, data, 0)  # type: ignore[no-any-return]
        except Exception:
            pass
    own, structure = flatten(like, registry, "rebuild")
    found, faults = match(structure, data)
    return _fill(structure, found, own, faults)  # type: ignore[no-any-return]


def _fill(
    structure: Structure, found: Sequence[Any], own: Sequence[Any], faults: list[Fault]
) -> PyTree:
    """Close `structure` around `found`, taking absent functions and strings from `own`."""
    if type(ABSENT) in set(map(type, found)):
        found, absent = list(structure.join_ties(found)), list[Fault]()
        for index, path in enumerate(structure.paths):
            if found[index] is ABSENT and is_code(own[index]):
                found[index] = own[index]
            elif found[index] is ABSENT:
                absent.append(missing(path))
        faults = absent + faults
    raise_faults(faults)
    return structure.unflatten(found)


def to_flat(tree: PyTree, sep: str = ".", *, registry: str = "auto") -> dict[str, Any]:
    """A flat dict with each leaf under its dotted name.

    >>> tk.to_flat({"layers": [{"w": 1.0}, {"w": 2.0}]})
    {'layers.0.w': 1.0, 'layers.1.w': 2.0}
    """
    check_argument("sep", sep, str, 'a string, such as "/"')
    if registry == "auto":
        try:
            return ToFlat().run(tree, sep)
        except Exception:
            pass
    leaves, structure = flatten(tree, registry, "export")
    return dict(zip(structure.names(sep), leaves), **_exported_statics(structure, sep))


def _exported_statics(structure: Structure, sep: str) -> dict[str, Any]:
    return {
        sep.join(map(str, (*path, name))): value
        for path, arrays in structure.exported_statics.items()
        for name, value in arrays.items()
    }


def from_flat(flat: Mapping[Key, object], like: T, sep: str = ".", *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `flat`, by name.

    >>> tk.from_flat({"layers.0.w": 5.0}, like={"layers": [{"w": 0.0}]})
    {'layers': [{'w': 5.0}]}

    The keys of `flat` may be paths too, as `select` gives them.
    """
    check_argument("sep", sep, str, 'a string, such as "/"')
    if registry == "auto" and type(flat) is dict:
        try:
            return FromFlat().run(flat, like, sep)  # type: ignore[no-any-return]
        except Exception:
            pass
    if not isinstance(flat, Mapping):
        raise tree_error(
            None, f"`flat` is {show_leaf(flat)}.", "Pass a dict of names, or use from_builtins."
        )
    own, structure = flatten(like, registry, "rebuild")
    faults: list[Fault] = []
    keys: dict[str, Key] = {}
    for key in flat:
        name = sep.join(map(str, key)) if isinstance(key, tuple) else str(key)
        if keys.setdefault(name, key) is not key:
            faults.append(name_clash((name,), keys[name], key, name))
    names = pair_names(structure, keys, sep)
    found = [ABSENT if name is None else flat[keys.pop(name)] for name in names]
    known = _exported_statics(structure, sep) if keys else {}
    for name, key in keys.items():
        path = name.split(sep) if sep else [name]
        faults += (
            other_constant(path, flat[key], known[name]) if name in known else [unexpected(path)]
        )
    return _fill(structure, found, own, faults)  # type: ignore[no-any-return]
