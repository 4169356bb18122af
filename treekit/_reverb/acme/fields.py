"""One field of an Acme step, between the user's classes and the builtins that Acme takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from dm_env import specs

from treekit._convert.codec import Codec, Column, wire_of
from treekit._core.dtypes import HostArray, PyTree
from treekit._core.errors import Fault, TreeError, raise_faults
from treekit._core.leaves import is_array, leaf_type, show_array, show_leaf
from treekit._core.nodes.matching import ABSENT, missing
from treekit._reverb.arguments import encode_step
from treekit._reverb.signatures import NAMED_LEVELS, unstorable

_ADAPTER = "the adapter"


class Field:
    """The observation, the action or the extras. Its errors' paths begin with its name."""

    def __init__(self, name: str, like: PyTree, registry: str) -> None:
        self.name = name
        with _within(name):
            self.codec = like if isinstance(like, Codec) else Codec(like, registry=registry)
        self._wire = wire_of(self.codec)
        self.columns = self._wire.columns
        # Acme asks extras for their length, which a bare array lacks or misreports.
        self.boxed = name == "extras" and len(self.columns) == 1 and not self.columns[0].path
        own = {} if isinstance(like, Codec) else self._wire.match(like, _ADAPTER)[0]
        self._specs = [_wire_spec(column, own.get(column.path)) for column in self.columns]

    def unstorable(self) -> list[Fault]:
        return under(self.name, unstorable(self._wire, NAMED_LEVELS))

    def spec(self, declared: PyTree = ABSENT) -> PyTree:
        """dm_env specs of the builtins, with the bounds of `declared`, which must agree."""
        if declared is ABSENT:
            return self._nest(self._specs)
        found, faults = self._wire.match(declared, _ADAPTER)
        for column in self.columns:
            if (spec := found[column.path]) is ABSENT:
                faults.append(missing(column.path, _ADAPTER))
            elif not _describes(spec, column):
                own = show_array(column.shape, column.dtype)
                cause = f"the environment's spec is {show_leaf(spec)}, but {_ADAPTER} has {own}."
                faults.append(Fault(column.path, cause, "Build the adapter from that spec."))
        raise_faults(under(self.name, faults))
        pairs = zip(self.columns, self._specs)
        return self._nest([_wire_spec(column, found[column.path], own) for column, own in pairs])

    def encode(self, value: PyTree) -> PyTree:
        """Builtins for Acme, from one step of the user's classes or of their builtins."""
        return self._nest(self._arrays_of(value))

    def restore(self, value: PyTree) -> PyTree:
        """The user's classes, from whatever `encode` takes."""
        return self._wire.decode(self._arrays_of(value))

    def decode(self, nested: PyTree, name: str) -> PyTree:
        if self.boxed and isinstance(nested, tuple | list) and len(nested) == 1:
            nested = nested[0]
        with _within(name):
            return self.codec.decode(nested)

    def _arrays_of(self, value: PyTree) -> list[HostArray]:
        if self.boxed and type(value) is tuple and len(value) == 1:
            value = value[0]
        if value is None and not self.columns:
            value = ()
        with _within(self.name):
            try:
                return encode_step(self._wire, value)
            except TreeError:
                if not (type(value) in (dict, list) or isinstance(value, tuple) or is_array(value)):
                    raise
            return encode_step(self._wire, self._wire.from_builtins(value, _ADAPTER))

    def _nest(self, leaves: Sequence[object]) -> PyTree:
        nested = self._wire.nest(leaves)
        return (nested,) if self.boxed else nested


def under(name: str, faults: Sequence[Fault]) -> list[Fault]:
    return [fault._replace(path=(name, *(fault.path or ()))) for fault in faults]


@contextlib.contextmanager
def _within(name: str) -> Iterator[None]:
    try:
        yield
    except TreeError as error:
        raise TreeError(f"In the {name}: {error}", (name, *error.path)) from None


def _describes(spec: object, column: Column) -> bool:
    found = leaf_type(spec)
    forms = (column.shape, column.dtype), (column.wire_shape, column.wire_dtype)
    return found.is_shaped and (found.shape, found.dtype) in forms


def _wire_spec(column: Column, *declared: object) -> specs.Array:
    """The first bounded spec, or else plain one, of the wire: a bfloat16's bits have no bounds."""
    usable = [s for s in declared if isinstance(s, specs.Array) and s.dtype == column.wire_dtype]
    usable.append(specs.Array(column.wire_shape, column.wire_dtype))
    return next((spec for spec in usable if isinstance(spec, specs.BoundedArray)), usable[0])
