"""One field of an Acme step, between the user's classes and the builtins that Acme takes."""

from __future__ import annotations

from typing import Any

from dm_env import specs

from treekit._convert.codec import Codec, Column
from treekit._core.bits import from_plain
from treekit._core.errors import Fault, TreeError, raise_faults
from treekit._core.leaves import (
    is_array,
    is_shaped,
    native_dtype,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._reverb.arguments import Wire, encode_step
from treekit._reverb.signatures import NAMED_LEVELS, unstorable

_ADAPTER = "the adapter"


class Field:
    """The observation, the action or the extras. Its errors' paths begin with its name."""

    def __init__(self, name: str, like: Any, registry: str) -> None:
        self.name = name
        try:
            self.codec = like if isinstance(like, Codec) else Codec(like, registry=registry)
        except TreeError as error:
            raise _within(name, error) from None
        columns = self.codec._columns
        # Acme asks extras for their length, which a bare array lacks or misreports.
        self.boxed = name == "extras" and len(columns) == 1 and not columns[0].path
        own = {} if isinstance(like, Codec) else self._specs_in(like)[0]
        self._specs = [_wire_spec(column, own.get(column.path)) for column in columns]

    def unstorable(self) -> list[Fault]:
        return self._under(unstorable(Wire(self.codec), NAMED_LEVELS))

    def spec(self, declared: Any = ABSENT) -> Any:
        """dm_env specs of the builtins, with the bounds of `declared`, which must agree."""
        if declared is ABSENT:
            return self._nest(self._specs)
        found, faults = self._specs_in(declared)
        for column in self.codec._columns:
            spec = found[column.path]
            if spec is ABSENT:
                faults.append(missing(column.path, _ADAPTER))
            elif not is_shaped(spec) or (tuple(spec.shape), native_dtype(spec.dtype)) not in (
                (column.shape, column.dtype),
                (column.wire_shape, column.wire_dtype),
            ):
                own = show_array(column.shape, column.dtype)
                cause = f"the environment's spec is {show_leaf(spec)}, but {_ADAPTER} has {own}."
                faults.append(Fault(column.path, cause, "Build the adapter from that spec."))
        raise_faults(self._under(faults))
        pairs = zip(self.codec._columns, self._specs)
        return self._nest([_wire_spec(column, found[column.path], own) for column, own in pairs])

    def encode(self, value: Any) -> Any:
        """Builtins for Acme, from one step of the user's classes or of their builtins."""
        return self._nest(self._columns_of(value))

    def restore(self, value: Any) -> Any:
        """The user's classes, from whatever `encode` takes."""
        return self.codec._decode_columns(self._columns_of(value))

    def decode(self, wire: Any, name: str) -> Any:
        if self.boxed and isinstance(wire, (tuple, list)) and len(wire) == 1:
            wire = wire[0]
        try:
            return self.codec.decode(wire)
        except TreeError as error:
            raise _within(name, error) from None

    def _columns_of(self, value: Any) -> list[Any]:
        if self.boxed and type(value) is tuple and len(value) == 1:
            value = value[0]
        if value is None and not self.codec._columns:
            value = ()
        try:
            try:
                return encode_step(Wire(self.codec), value)
            except TreeError:
                if not (type(value) in (dict, list) or isinstance(value, tuple) or is_array(value)):
                    raise
            return encode_step(Wire(self.codec), self._from_builtins(value))
        except TreeError as error:
            raise _within(self.name, error) from None

    def _from_builtins(self, value: Any) -> Any:
        """The user's classes, from the output of `Codec.encode` or of `to_builtins`."""
        structure, constants = self.codec._structure, self.codec._constants
        found, faults = match(structure, value, "statics", _ADAPTER)
        leaves = [
            constants.get(i, leaf) if leaf is ABSENT else leaf for i, leaf in enumerate(found)
        ]
        columns = {column.path: column for column in self.codec._columns}
        for index, (path, leaf) in enumerate(zip(structure.paths, leaves)):
            column = columns.get(path)
            if leaf is ABSENT:
                faults.append(missing(path, _ADAPTER))
            elif column and column.dtype != column.wire_dtype and _is_wire(column, leaf):
                leaves[index] = from_plain(leaf, column.dtype)
        raise_faults(faults)
        return structure.unflatten(leaves)

    def _specs_in(self, declared: Any) -> tuple[dict[Any, Any], list[Fault]]:
        found, faults = match(self.codec._structure, declared, reference=_ADAPTER)
        return dict(zip(self.codec._structure.paths, found)), faults

    def _nest(self, leaves: list[Any]) -> Any:
        wire = self.codec._wire.unflatten(leaves)
        return (wire,) if self.boxed else wire

    def _under(self, faults: list[Fault]) -> list[Fault]:
        return [fault._replace(path=(self.name, *(fault.path or ()))) for fault in faults]


def _is_wire(column: Column, leaf: Any) -> bool:
    return is_array(leaf) and (leaf.shape, leaf.dtype) == (column.wire_shape, column.wire_dtype)


def _wire_spec(column: Column, *declared: Any) -> Any:
    """The first bounded spec, or else plain one, of the wire: a bfloat16's bits have no bounds."""
    usable = [s for s in declared if isinstance(s, specs.Array) and s.dtype == column.wire_dtype]
    usable.append(specs.Array(column.wire_shape, column.wire_dtype))
    return next((spec for spec in usable if isinstance(spec, specs.BoundedArray)), usable[0])


def _within(name: str, error: TreeError) -> TreeError:
    return TreeError(f"In the {name}: {error}", (name, *error.path))
