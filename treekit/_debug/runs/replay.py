"""An interpreter that runs a program an operation at a time, and shows each to an analysis."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from treekit._core import jaxprs
from treekit._core.dtypes import dtype_kind, is_inexact
from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import Path
from treekit._debug.runs.program import TracedCall, own_lines
from treekit._debug.wording import show_bytes, show_error

Note = TypeVar("Note")
Noted = list[tuple[Any, Note]]
"""Arrays, each with what an analysis keeps beside it."""
Apply = Callable[..., Sequence[Any]]
_PRINTS = ("debug_callback", "debug_print")


class Site(NamedTuple):
    """An equation, then those that it is inside; and each loop's iteration, outermost first."""

    equations: tuple[jaxprs.Equation, ...] = ()
    iterations: tuple[int, ...] = ()

    def lines(self) -> list[str]:
        """The user's, innermost first. A stock layer, called alone, has its own."""
        return own_lines(self.equations) or own_lines(self.equations, ("jax", "jaxlib", "treekit"))

    def scope(self) -> str:
        return "/".join(filter(None, map(jaxprs.scope, reversed(self.equations))))

    def check_is_transparent(self) -> None:
        """Refuse a primitive that holds lines of the user's: only its caller's could be named."""
        for equation in self.equations[:1]:
            is_entered = jaxprs.control_flow(equation) is not None
            if not is_entered and own_lines(jaxprs.inner_equations(equation)):
                remedy = "Pass the function inside it, with one device's or block's arguments."
                raise _unreplayable(self, "treekit can't step through it.", remedy)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One run of a primitive, or a loop's "unstack" of its inputs or "stack" of its outputs."""

    name: str
    apply: Apply
    place: Site


class Replay(Generic[Note]):
    """A subclass keeps a note beside each array."""

    def __init__(self) -> None:
        self.memory = Memory()

    def given(self, array: Any, path: Path | None) -> Note:
        """The note of an argument, or of a constant, which has no path."""
        raise NotImplementedError

    def computed(self, step: Step, operands: Noted[Note], results: Sequence[Any]) -> Noted[Note]:
        """A step's results, or others to go on with, and their notes."""
        raise NotImplementedError

    def iterate(self, body: jaxprs.Body, operands: Noted[Note], place: Site) -> Noted[Note]:
        return self._run(body, operands, place)

    def run(self, program: TracedCall) -> Noted[Note]:
        program.check_inputs()
        inputs = [(x, self.given(x, path)) for x, path in zip(program.inputs, program.input_paths)]
        with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
            return self._run(program.body, inputs, Site())

    def _run(self, body: jaxprs.Body, operands: Noted[Note], around: Site) -> Noted[Note]:
        step = functools.partial(self._run_equation, around)
        return evaluate(body, operands, step, lambda array: (array, self.given(array, None)))

    def _run_equation(
        self, around: Site, equation: jaxprs.Equation, operands: Noted[Note]
    ) -> Noted[Note]:
        place = Site((equation, *around.equations), around.iterations)
        name = equation.primitive.name
        if name in _PRINTS:
            return []
        if body := jaxprs.called(equation):
            return self._run(body, operands, place)
        match jaxprs.control_flow(equation):
            case jaxprs.Scan() as scan if scan.length:
                return self._scan(scan, operands, place)
            case jaxprs.While() as loop:
                return self._while(loop, operands, place)
            case jaxprs.Cond(branches):
                return self._run(branches[int(operands[0][0])], operands[1:], place)
        self.memory.check(sum(bytes_in(variable.aval) for variable in equation.outvars))
        return self._step(Step(name, functools.partial(_bind, equation), place), operands)

    def _step(self, step: Step, operands: Noted[Note]) -> Noted[Note]:
        try:
            results = step.apply(*(array for array, _ in operands))
        except Exception as error:
            remedy = "Pass a part of the function that leaves it out."
            raise _unreplayable(step.place, show_error(error), remedy) from error
        return self.computed(step, operands, results)

    def _scan(self, scan: jaxprs.Scan, operands: Noted[Note], place: Site) -> Noted[Note]:
        first_x = scan.constants + scan.carried
        constants, carry = operands[: scan.constants], operands[scan.constants : first_x]
        xs = [self._step(Step("unstack", _unstack, place), [x]) for x in operands[first_x:]]
        ys = {}
        for n in range(scan.length)[:: -1 if scan.reverse else 1]:
            inside = place._replace(iterations=(*place.iterations, n))
            results = self.iterate(scan.body, [*constants, *carry, *(x[n] for x in xs)], inside)
            carry, ys[n] = results[: scan.carried], results[scan.carried :]
        columns = zip(*(ys[n] for n in range(scan.length)))
        return carry + [self._step(Step("stack", _stack, place), list(y))[0] for y in columns]

    def _while(self, loop: jaxprs.While, operands: Noted[Note], place: Site) -> Noted[Note]:
        first_carried = loop.test_constants + loop.body_constants
        tested = operands[: loop.test_constants]
        constants = operands[loop.test_constants : first_carried]
        carry, n = operands[first_carried:], 0
        while np.any(goes_on := run_plainly(loop.test, [x for x, _ in tested + carry])[0]):
            inside = place._replace(iterations=(*place.iterations, n))
            results = self.iterate(loop.body, constants + carry, inside)
            if not np.all(goes_on):  # under vmap, some lanes have finished
                keep = Step("select_lanes", functools.partial(_select_lanes, goes_on), inside)
                results = [self._step(keep, list(pair))[0] for pair in zip(results, carry)]
            carry, n = results, n + 1
        return carry


def evaluate(
    body: jaxprs.Body,
    operands: Sequence[Any],
    step: Callable[[jaxprs.Equation, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any],
) -> list[Any]:
    values = dict(zip(body.inputs, operands))
    values |= {variable: constant(array) for variable, array in body.constants}

    def read(atom: jaxprs.Atom) -> Any:
        is_literal = jaxprs.is_literal(atom)
        return constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

    last_reader = {id(atom): equation for equation in body.equations for atom in equation.invars}
    last_reader |= dict.fromkeys(map(id, body.outputs))
    for equation in body.equations:
        values.update(zip(equation.outvars, step(equation, list(map(read, equation.invars)))))
        for atom in equation.invars:
            if last_reader[id(atom)] is equation and not jaxprs.is_literal(atom):
                values.pop(atom, None)
    return list(map(read, body.outputs))


def run_plainly(body: jaxprs.Body, operands: Sequence[Any]) -> list[Any]:
    """As the function itself runs, compiled where it is jitted, but donating nothing."""
    with jax.debug_nans(False), jax.debug_infs(False):
        return evaluate(
            body, operands, lambda e, xs: jaxprs.bind(jaxprs.without_donation(e), xs), lambda x: x
        )


def _bind(equation: jaxprs.Equation, *operands: Any) -> Sequence[Any]:
    # A view costs no memory and no compiling, and these are half of a program's kernels.
    view = _VIEWS.get(equation.primitive.name)
    if view and len(operands) == 1 and _is_viewable(operands[0]):
        shape = equation.outvars[0].aval.shape
        return [view(np.asarray(operands[0]), shape, equation.params)]
    return jaxprs.bind(jaxprs.without_donation(equation), operands)


def _broadcast(x: Any, shape: Sequence[int], params: dict[str, Any]) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, new), shape)


_VIEWS: dict[str, Callable[[Any, Sequence[int], dict[str, Any]], Any]] = {
    "reshape": lambda x, shape, p: x.transpose(p["dimensions"] or range(x.ndim)).reshape(shape),
    "squeeze": lambda x, shape, p: x.reshape(shape),
    "transpose": lambda x, shape, p: x.transpose(p["permutation"]),
    "broadcast_in_dim": _broadcast,
}


def _is_viewable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer) or dtype_kind(array.dtype) == "key":
        return False
    return not isinstance(array, jax.Array) or len(array.devices()) == 1


def _unstack(array: Any) -> Sequence[Any]:
    return list(np.asarray(array) if _is_viewable(array) else array)


def _stack(*arrays: Any) -> Sequence[Any]:
    return [np.stack(arrays) if all(map(_is_viewable, arrays)) else jax.numpy.stack(arrays)]


def _select_lanes(goes_on: Any, new: Any, old: Any) -> Sequence[Any]:
    lanes = jax.lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim))
    return [jax.lax.select(lanes, new, old)]


def _unreplayable(place: Site, why: str, remedy: str) -> TreeError:
    what = " at ".join([place.equations[0].primitive.name, *place.lines()[:1]])
    return tree_error(None, f"{what} can't be replayed: {why}", remedy)


def has_floats(array: Any) -> bool:
    return is_inexact(getattr(array, "dtype", None))


def bytes_in(array: Any) -> int:
    itemsize = getattr(getattr(array, "dtype", None), "itemsize", 0)
    return math.prod(getattr(array, "shape", ())) * itemsize


def memory_limit() -> int:
    if not hasattr(os, "sysconf"):  # Windows refuses an allocation instead
        return 2**63
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3


class Memory:
    """Counts what an analysis keeps, so that it stops before the machine does."""

    OVERHEAD = 1000  # The objects that note one operation.

    def __init__(self) -> None:
        self.kept, self.limit = 0, memory_limit()

    def keep(self, nbytes: int) -> None:
        self.check(nbytes)
        self.kept += nbytes + self.OVERHEAD

    def check(self, nbytes: int) -> None:
        if self.kept + nbytes > self.limit:
            cause = f"this run's values need over {show_bytes(self.limit)}, a third of the memory."
            raise tree_error(None, cause, "Use a smaller batch, a shorter input or fewer steps.")
