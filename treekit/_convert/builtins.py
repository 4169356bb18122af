"""A tree as nested builtins or as one flat dict, and back by name."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from treekit._convert.namedtuples import record_class
from treekit._core.compat import is_registered_dataclass
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, check_argument, name_clash, raise_faults, tree_error
from treekit._core.leaves import is_code, show_leaf
from treekit._core.names import pair_names
from treekit._core.nodes.attributes import AttributeScreen
from treekit._core.nodes.matching import ABSENT, match, missing, other_constant, unexpected
from treekit._core.nodes.nodedefs import BUILTIN_TYPES, Flattener, NodeDef
from treekit._core.nodes.registries import Flatteners, UnsortableKeysError
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.unregistered import RecordDef
from treekit._core.paths import Key, Path, show_value

T = TypeVar("T")
_Builder = Callable[[NodeDef, Sequence[Any]], PyTree]
_Converter = Callable[[object, int], PyTree]
_SHALLOW = 24


class _NeedsCareError(Exception):
    """The quick way keeps no paths, so it leaves cycles, odd keys and losses to the other."""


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
    with contextlib.suppress(_NeedsCareError, UnsortableKeysError, KeyError):
        return _convert_shallow(tree, build, Flatteners(registry))
    leaves, structure = flatten(tree, registry, "export")
    raise_faults(key_clashes(structure, only_unsortable=True))

    def build_whole(path: Path, nodedef: NodeDef, children: list[Any]) -> PyTree:
        if arrays := structure.static_arrays.get(path):
            nodedef = RecordDef(nodedef.type, (*nodedef.keys, *arrays), (), nodedef.registry)
            children = [*children, *arrays.values()]
        return build(nodedef, children)

    return structure.fold(leaves, build_whole)


def _convert_shallow(tree: PyTree, build: _Builder, flatteners: Flatteners) -> PyTree:
    screen, records_are_dicts = AttributeScreen(), build is _as_builtin
    converters: dict[type, _Converter] = {}
    leaf_types: set[type] = set()
    find, cleared = converters.get, screen.cleared

    def learn(node: object, depth: int) -> PyTree:
        """Converts the first of its class."""
        cls, flattener = type(node), flatteners.flattener(node)
        if flattener is None:
            leaf_types.add(cls)
            return node
        converters[cls] = convert_sequence if cls in (list, tuple) else converter(flattener)
        converted = converters[cls](node, depth)
        if records_are_dicts and dataclasses.is_dataclass(cls) and not hasattr(cls, "__slots__"):
            nodedef, children = flattener(node)
            is_plain = type(nodedef) is RecordDef or (
                nodedef.registry == "jax" and is_registered_dataclass(cls)
            )
            own = vars(node)
            if is_plain and all(own.get(k, own) is x for k, x in zip(nodedef.keys, children)):
                converters[cls] = fields_converter(nodedef.keys, own, converters[cls])
        return converted

    def fields_converter(
        keys: Sequence[Key], first: dict[Any, Any], other: _Converter
    ) -> _Converter:
        """Reads a dataclass's attributes, if all but its children are those of the `first`."""
        size, statics = len(first), [item for item in first.items() if item[0] not in keys]

        def convert_fields(node: object, depth: int) -> PyTree:
            own = node.__dict__
            if len(own) != size or depth > _SHALLOW:
                return other(node, depth)
            for name, value in statics:
                if own[name] is not value:
                    return other(node, depth)
            named = {}
            for key in keys:
                child = named[key] = own[key]
                if type(child) not in leaf_types:
                    named[key] = find(type(child), learn)(child, depth + 1)
            return named

        return convert_fields

    def convert_sequence(node: Any, depth: int) -> PyTree:
        if depth > _SHALLOW:
            raise _NeedsCareError
        for child in node:
            if type(child) not in leaf_types:
                return tuple(
                    [
                        x if type(x) in leaf_types else find(type(x), learn)(x, depth + 1)
                        for x in node
                    ]
                )
        return tuple(node)

    def converter(flattener: Flattener) -> _Converter:
        def convert(node: object, depth: int) -> PyTree:
            nodedef, children = flattener(node)
            is_cleared = nodedef in cleared or nodedef.type in BUILTIN_TYPES
            if depth > _SHALLOW or (
                not is_cleared and screen.may_have_any(nodedef, node, children)
            ):
                raise _NeedsCareError
            if not (records_are_dicts and nodedef.is_dict_like):
                return build(nodedef, convert_sequence(children, depth))
            named, keys, index = {}, nodedef.keys, 0
            for child in children:  # a counter takes a fifth less time than `zip`
                cls = type(child)
                named[keys[index]] = (
                    child if cls in leaf_types else find(cls, learn)(child, depth + 1)
                )
                index += 1  # noqa: SIM113
            return named

        return convert

    return learn(tree, 0)


def _as_builtin(nodedef: NodeDef, children: Sequence[Any]) -> PyTree:
    kind = nodedef.kind
    if kind == "record" or kind == "mapping":
        named = dict(
            zip(nodedef.keys if nodedef.is_dict_like else map(str, nodedef.keys), children)
        )
        if len(named) < len(children):
            raise _NeedsCareError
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
    own, structure = flatten(like, registry, "rebuild")
    found, faults = match(structure, data)
    return fill(structure, found, own, faults)  # type: ignore[no-any-return]


def fill(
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
    leaves, structure = flatten(tree, registry, "export")
    return dict(zip(structure.names(sep), leaves), **_static_arrays(structure, sep))


def _static_arrays(structure: Structure, sep: str) -> dict[str, Any]:
    return {
        sep.join(map(str, (*path, name))): value
        for path, arrays in structure.static_arrays.items()
        for name, value in arrays.items()
    }


def from_flat(flat: Mapping[Key, object], like: T, sep: str = ".", *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `flat`, by name.

    >>> tk.from_flat({"layers.0.w": 5.0}, like={"layers": [{"w": 0.0}]})
    {'layers': [{'w': 5.0}]}

    The keys of `flat` may be paths too, as `select` gives them.
    """
    if not isinstance(flat, Mapping):
        raise tree_error(
            None, f"`flat` is {show_leaf(flat)}.", "Pass a dict of names, or use from_builtins."
        )
    check_argument("sep", sep, str, 'a string, such as "/"')
    own, structure = flatten(like, registry, "rebuild")
    faults: list[Fault] = []
    keys: dict[str, Key] = {}
    for key in flat:
        name = sep.join(map(str, key)) if isinstance(key, tuple) else str(key)
        if keys.setdefault(name, key) is not key:
            faults.append(name_clash((name,), keys[name], key, name))
    names = pair_names(structure, keys, sep)
    found = [ABSENT if name is None else flat[keys.pop(name)] for name in names]
    known = _static_arrays(structure, sep) if keys else {}
    for name, key in keys.items():
        path = name.split(sep) if sep else [name]
        faults += (
            other_constant(path, flat[key], known[name]) if name in known else [unexpected(path)]
        )
    return fill(structure, found, own, faults)  # type: ignore[no-any-return]
