"""A call of a JAX function as a jaxpr, which runs again without touching the caller's objects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from treekit._core import jaxprs, libraries
from treekit._core.dtypes import dtype_kind
from treekit._core.errors import check_argument, tree_error
from treekit._core.leaves import is_array, is_deleted
from treekit._core.nodes.walker import walk
from treekit._core.paths import Keys, Path, printable
from treekit._debug.wording import argument_names


@dataclasses.dataclass(frozen=True)
class TracedCall:
    body: jaxprs.Body
    inputs: list[Any]
    input_paths: list[Path]
    output_paths: list[Path]

    def check_inputs(self) -> None:
        for path, array in zip(self.input_paths, self.inputs):
            if is_deleted(array):
                cause = "this array was deleted, as by donation to an earlier call."
                raise tree_error(path, cause, "Pass a copy from before that call.")


def trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> TracedCall:
    """Arrays are traced, and all else is static. What NNX objects change counts as an output."""
    check_argument("the function", function, Callable, "a function or a model, then its arguments")
    if type(function) is functools.partial:
        return trace(function.func, (*function.args, *args), function.keywords | kwargs)
    if inspect.ismethod(function):
        return trace(function.__func__, (function.__self__, *args), kwargs)
    names = argument_names(function, len(args))
    treedef: Any
    flat_treedef: Any
    leaves, treedef = jax.tree.flatten((function, args, kwargs), libraries.is_nnx_object)
    merge, state = libraries.split_nnx([leaf for leaf in leaves if libraries.is_nnx_object(leaf)])
    plain = [None if libraries.is_nnx_object(leaf) else leaf for leaf in leaves]
    flat, flat_treedef = jax.tree.flatten((plain, state))
    traced = [n for n, leaf in enumerate(flat) if is_traceable(leaf)]
    input_paths: list[Path] = []
    output_paths: list[Path] = []

    def call(*arrays: Any) -> list[Any]:
        given = dict(zip(traced, arrays))
        others, state = flat_treedef.unflatten([given.get(n, leaf) for n, leaf in enumerate(flat)])
        copies = iter(merge(state))
        function, args, kwargs = treedef.unflatten(
            [next(copies) if leaf is None else leaf for leaf in others]
        )
        arguments = {"self": function, **dict(zip(names, args)), **kwargs}
        before = {id(array): path for path, array in _arrays(arguments)}
        input_paths.extend(before.get(id(array), Path()) for array in arrays)
        outputs = _arrays(function(*args, **kwargs))
        outputs += [pair for pair in _arrays(arguments) if id(pair[1]) not in before]
        output_paths.extend(path for path, _ in outputs)
        return [array for _, array in outputs]

    # A caller may write to a NumPy array afterwards, but not to a JAX array.
    inputs = [flat[n] if isinstance(flat[n], jax.Array) else flat[n].copy() for n in traced]
    try:
        with libraries.guarding_nnx_objects(), _guarding_attributes([*plain]):
            body, _ = jaxprs.trace(call, *inputs)
    except Exception as error:
        summary = printable(f"{type(error).__name__}: {error}".splitlines()[0], 200)
        cause = " at ".join(["the function can't be traced", *raising_line(error)]) + f": {summary}"
        remedy = "Pass a part of it that jax.jit accepts, with its arrays and NNX objects as"
        remedy += " arguments. A function that calls PyTorch needs tensors."
        raise tree_error(None, cause, remedy) from error
    if any(map(jaxprs.changes_state, body.equations)):
        cause = "the function writes to a Ref or calls io_callback, so it can't be replayed."
        raise tree_error(None, cause, "Pass a part of it that only computes.")
    program = TracedCall(body, list(map(_narrow, inputs, body.inputs)), input_paths, output_paths)
    program.check_inputs()
    return program


@contextlib.contextmanager
def _guarding_attributes(objects: list[Any]) -> Iterator[None]:
    """A plain object isn't copied, so a trainer's `self.state = ...` would leave a tracer there."""
    saved: dict[int, tuple[Any, Any]] = {}
    for each in objects:
        if not (inspect.ismodule(each) or inspect.isroutine(each) or is_array(each)):
            held = each if isinstance(each, dict | list) else getattr(each, "__dict__", None)
            if isinstance(held, dict | list) and id(held) not in saved:
                saved[id(held)] = held, held.copy()
                objects += _values(held)
    try:
        yield
    finally:
        spoiled = [pair for pair in saved.values() if _has_new_tracer(*pair)]
        for held, before in spoiled:
            held.clear()
            (held.update if isinstance(held, dict) else held.extend)(before)
    if spoiled:
        raise RuntimeError("it stores an array in an object, where it should return it")


def _values(held: Any) -> list[Any]:
    return list(held.values() if isinstance(held, dict) else held)


def _has_new_tracer(held: Any, before: Any) -> bool:
    old = set(map(id, _values(before)))
    new = jax.tree.leaves([each for each in _values(held) if id(each) not in old])
    return any(isinstance(leaf, jax.core.Tracer) for leaf in new)


def _narrow(array: Any, variable: jaxprs.Atom) -> Any:
    """As `jit` takes it without x64."""
    with np.errstate(over="ignore"):
        return array if array.dtype == variable.aval.dtype else array.astype(variable.aval.dtype)


def is_traceable(leaf: Any) -> bool:
    return is_array(leaf) and dtype_kind(leaf.dtype) != "other"


def _arrays(tree: object, prefix: Keys = ()) -> list[tuple[Path, Any]]:
    found = []
    for node in walk(tree, registry="jax"):
        path = Path((*prefix, *node.path))
        if node.is_leaf and libraries.is_nnx_object(node.value):  # no pytree before Flax 0.11
            found += _arrays(libraries.split_nnx([node.value])[1].get(0), path)
        elif is_traceable(node.value) or type(node.value) is float:
            found.append((path, node.value))
    return found


# Which line of the user's code wrote an equation


def own_lines(
    equations: Iterable[jaxprs.Equation], packages: Iterable[str] = libraries.FRAMEWORKS
) -> list[str]:
    """The lines of these equations outside JAX and its frameworks, as "file:number"."""
    return _outside((frame for each in equations for frame in jaxprs.frames(each)), packages)


def raising_line(error: BaseException) -> list[str]:
    """The user's innermost line in an error's traceback, if there is one."""
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return _outside(frames, (*libraries.FRAMEWORKS, "torch"))[-1:]


def _outside(frames: Iterable[tuple[str, int]], packages: Iterable[str]) -> list[str]:
    modules = [sys.modules[name] for name in packages if name in sys.modules]
    folders = tuple(os.path.join(folder, "") for module in modules for folder in module.__path__)
    standard = os.path.dirname(os.__file__)
    return [
        f"{file}:{number}"
        for file, number in frames
        if not file.startswith((*folders, "<frozen")) and os.path.dirname(file) != standard
    ]
