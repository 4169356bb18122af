"""`explain_nans`: follow each NaN or infinity in an output back to where it was born.

The way back goes element by element, so a NaN that is masked out is never reached.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from treekit._core import jaxprs
from treekit._core.dtypes import HostArray, is_inexact
from treekit._core.errors import tree_error
from treekit._core.paths import Path, show_path
from treekit._debug.runs.program import trace
from treekit._debug.runs.replay import Replay, Site, Step, bytes_in, has_floats, run_plainly
from treekit._debug.wording import show_iterations, show_line

_MASK, _INF, _NAN = 1, 2, 3  # A mask's infinity was written as one, and is meant.
_LONG_LOOP = 8  # From this iteration on, compiling the body pays.
_ELEMENTWISE = jaxprs.ELEMENTWISE | {"name", "sharding_constraint"}
# Each element of an operand reaches some element of the result.
_ONTO = ("reshape", "squeeze", "transpose", "broadcast_in_dim", "concatenate", "rev", "reduce_sum")
# A derivative at ones shows which elements feed which; for the last, one at the real values.
_LINEAR = (
    *(*_ONTO, "dot_general", "conv", "slice", "gather", "scatter", "pad", "split", "cumsum"),
    *("stack", "tile", "reduce_window_sum", "select_lanes", "cumprod", "reduce_prod"),
)
_ORDERING = ("max", "min", "sort", "top_k")


@dataclasses.dataclass(frozen=True, repr=False)
class Birth:
    """Where a NaN or an infinity that reached an output came from."""

    line: str | None
    """"file:number". None if an argument or a constant is returned as it is."""
    operation: str
    """JAX's name for it, or "argument" or "constant" if the line was only the first to use it."""
    kind: Literal["nan", "inf"]
    backward: bool
    """Whether it arose in taking a gradient, and left the forward pass finite."""
    iteration: int | None
    """Of the innermost `scan` or `while_loop`. A reversed scan counts as its inputs do."""
    index: tuple[int, ...]
    """Of the first such element in the operation's result."""
    operands: tuple[Any, ...]
    """The values that made this element, or else each operand's largest. An argument's path."""
    reaches: tuple[Path, ...]
    """The paths of the outputs that it spoils."""
    _text: str = dataclasses.field(compare=False)

    def __str__(self) -> str:
        more = f" and {len(self.reaches) - 3} more" if len(self.reaches) > 3 else ""
        names = ", ".join(show_path(path) if path else "the output" for path in self.reaches[:3])
        return f"{self._text}\n  It reaches {names}{more}."

    def __repr__(self) -> str:
        return f"Birth({' '.join(str(self).split())})"


def explain_nans(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Birth]:
    """Say where each NaN or infinity in the outputs of `function(*args, **kwargs)` was born.

    >>> (birth,) = tk.explain_nans(jax.grad(lambda x: jnp.sqrt(x).sum()), jnp.array([4.0, 0.0]))
    >>> birth.kind, birth.backward, birth.operation, birth.operands, birth.index
    ('inf', True, 'div', (0.5, 0.0), (1,))

    The list is empty if the outputs are finite, and has the earliest birth first. A NaN that is
    masked out is passed over. The function may be jitted, and must be one that JAX can trace. No
    argument is changed or donated, and what the call would write to an NNX object is an output.
    """
    program = trace(function, args, kwargs)
    spoiled = [_flaws(x) is not None for x in run_plainly(program.body, program.inputs)]
    if not any(spoiled):
        return []
    replay = _FlawReplay()
    outputs = zip(replay.run(program), program.output_paths, spoiled)
    ends = [(flawed, path) for (_, flawed), path, is_spoiled in outputs if is_spoiled and flawed]
    if not ends:
        cause = "the compiled function's outputs aren't finite, but are when it is replayed."
        remedy = (
            "XLA rounds in another order: look for values near overflow, and use a wider dtype."
        )
        raise tree_error(program.output_paths[spoiled.index(True)], cause, remedy)
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        return _Search(program.output_paths).births(replay.steps, ends)


def _flaws(array: Any) -> HostArray | None:
    """For each element `_NAN`, `_INF` or 0. None if all are finite."""
    if not has_floats(array) or np.isfinite(array := np.asarray(array)).all():
        return None
    if (is_nan := np.isnan(array)).all():
        return np.broadcast_to(np.int8(_NAN), array.shape)
    return np.asarray(is_nan * np.int8(_NAN) + np.isinf(array) * np.int8(_INF))


@dataclasses.dataclass(eq=False)
class _Flawed:
    """An array that isn't finite."""

    flaws: HostArray
    path: Path | None = None
    is_given: bool = False
    is_read: bool = False
    spoils_forward: bool = False


@dataclasses.dataclass(eq=False)
class _FlawedStep:
    step: Step
    operands: list[Any]
    """Arrays where their values matter, and else shapes."""
    inputs: list[_Flawed | None]
    outputs: list[_Flawed | None]


class _FlawReplay(Replay[_Flawed | None]):
    """Keeps the steps whose results aren't finite."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_FlawedStep] = []
        self._compiled: dict[int, Callable[..., list[Any]]] = {}

    def given(self, array: Any, path: Path | None) -> _Flawed | None:
        flaws = _flaws(array)
        if flaws is None:
            return None
        return _Flawed(flaws if path is not None else flaws - (flaws == _INF), path, True)

    def iterate(self, body: jaxprs.Body, operands: list[Any], place: Site) -> list[Any]:
        only_masks = (flawed.flaws.max() == _MASK for _, flawed in operands if flawed)
        if place.iterations[-1] >= _LONG_LOOP and all(only_masks):
            if id(body.equations) not in self._compiled:
                self._compiled[id(body.equations)] = jax.jit(functools.partial(run_plainly, body))
            results = self._compiled[id(body.equations)]([array for array, _ in operands])
            if all(_flaws(array) is None for array in results):
                return [(array, None) for array in results]
        return super().iterate(body, operands, place)

    def computed(self, step: Step, operands: list[Any], results: Sequence[Any]) -> list[Any]:
        inputs = [flawed for _, flawed in operands]
        known = [flawed for flawed in inputs if flawed]
        for flawed in known:
            flawed.is_read = True
        outputs = [None if flaws is None else _Flawed(flaws) for flaws in map(_flaws, results)]
        if made := [flawed for flawed in outputs if flawed]:
            inherited = [flawed.flaws for flawed in known]
            if step.name == "select_n":
                inherited = _selected(operands[0][0], inputs)
            elif step.name not in _ELEMENTWISE:
                inherited = [flaws.max() for flaws in inherited]
            worst = functools.reduce(np.maximum, inherited, np.int8(0))
            if any((flawed.flaws == _MASK).any() for flawed in known):
                has_overflowed = any((flawed.flaws == _INF).any() for flawed in known)
                is_mask = worst == _MASK if step.name in _ELEMENTWISE else not has_overflowed
                for flawed in made:
                    flawed.flaws = flawed.flaws - ((flawed.flaws == _INF) & is_mask)
            keeps = any((each.flaws > worst).any() for each in made) or _has_word(step, _ORDERING)
            kept = [x if keeps or not is_inexact(x.dtype) else _shape(x) for x, _ in operands]
            arrays = [x for x in kept if not isinstance(x, jax.ShapeDtypeStruct)]
            arrays += [flawed.flaws for flawed in made if any(flawed.flaws.strides)]
            self.memory.keep(sum(map(bytes_in, arrays)))
            self.steps.append(_FlawedStep(step, kept, inputs, outputs))
        return list(zip(results, outputs))


def _shape(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _has_word(step: Step, words: Iterable[str]) -> bool:
    return step.name not in _ELEMENTWISE and any(word in step.name for word in words)


_Sources = tuple[list[Any], HostArray]
"""Which elements of each operand spoil some of a result's, and which of those are born here."""
_Outputs = frozenset[int]
_Reached = tuple[HostArray, _Outputs]
"""Some elements of an array, and the numbers of the outputs that they spoil."""


class _Search:
    def __init__(self, output_paths: list[Path]) -> None:
        self._paths = list(dict.fromkeys(output_paths))
        self._pending: dict[_Flawed, list[_Reached]] = collections.defaultdict(list)
        self._found: dict[object, tuple[Birth, _Outputs]] = {}

    def births(self, steps: list[_FlawedStep], ends: list[tuple[_Flawed, Path]]) -> list[Birth]:
        numbers = {path: n for n, path in enumerate(self._paths)}
        for flawed, path in ends:
            flawed.spoils_forward = True
            self._follow(flawed, flawed.flaws > 0, frozenset([numbers[path]]), Site())
        for step in reversed(steps):
            is_forward = not any(map(jaxprs.is_transposed, step.step.place.equations)) and any(
                f.spoils_forward or not f.is_read for f in step.outputs if f
            )
            for flawed in filter(None, step.inputs):
                flawed.spoils_forward |= is_forward
            for position, result in enumerate(step.outputs):
                for mask, outputs in _merge(self._pending.pop(result, []) if result else []):
                    self._step_back(step, position, mask, outputs, not is_forward)
        return [
            dataclasses.replace(birth, reaches=tuple(self._paths[n] for n in sorted(outputs)))
            for birth, outputs in reversed(self._found.values())
        ]

    def _step_back(
        self, at: _FlawedStep, position: int, mask: HostArray, outputs: _Outputs, back: bool
    ) -> None:
        place, result = at.step.place, at.outputs[position]
        place.check_is_transparent()
        assert result
        trace_back = _elementwise if at.step.name in _ELEMENTWISE else _general
        feeds, born = trace_back(at, position, result, mask)
        for flawed, feed in zip(at.inputs, feeds):
            if flawed and feed.any():
                self._follow(flawed, feed, outputs, place)
        if born.any():
            self._add(result, _birth(result, born, place, at, back), outputs)

    def _follow(self, flawed: _Flawed, mask: HostArray, outputs: _Outputs, user: Site) -> None:
        if flawed.is_given:
            self._add(flawed, _birth(flawed, mask, user), outputs)
        else:
            self._pending[flawed].append((mask, outputs))

    def _add(self, flawed: _Flawed, birth: Birth, outputs: _Outputs) -> None:
        """The search goes back in time, so the earliest birth on a line replaces the others."""
        key = flawed.path or birth.line
        self._found[key] = birth, self._found.pop(key, (None, frozenset()))[1] | outputs


def _birth(
    flawed: _Flawed, mask: HostArray, place: Site, at: _FlawedStep | None = None, back: bool = False
) -> Birth:
    """Of the first element in `mask`. Without a step, `place` is where a given array is used."""
    index = tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))
    when, lines = show_iterations(place.iterations), place.lines()
    if at is not None:
        operation, operands = at.step.name, tuple(_operand(x, index, at.step) for x in at.operands)
        shown = (f"{x:.4g}" if isinstance(x, float | complex | int) else "…" for x in operands)
        call = f"{operation}({', '.join(shown)})"
        origin = f"is born{' in the backward pass' * back}{when}, of {call}"
    elif flawed.path is None:
        operation, operands, origin = "constant", (), f"is a constant{when}"
    else:
        operation, operands = "argument", (flawed.path,)
        origin = f"is already in the argument {show_path(flawed.path)}, and is first used{when}"
    kind: Any = "nan" if flawed.flaws[index] == _NAN else "inf"
    text = f"{'A NaN' if kind == 'nan' else 'An infinity'} {origin}"
    text += f", at {list(index)}." if index else "."
    text = "\n".join([text, *map(show_line, list(dict.fromkeys(lines))[:3])])
    line, iteration = next(iter(lines), None), place.iterations[-1] if place.iterations else None
    return Birth(line, operation, kind, back, iteration, index, operands, (), text)


def _merge(parts: list[_Reached]) -> list[_Reached]:
    """One mask for each output, which outputs that depend on the same elements share."""
    sources: dict[int, list[int]] = collections.defaultdict(list)
    for n, (_, outputs) in enumerate(parts):
        for output in outputs:
            sources[output].append(n)
    groups: dict[tuple[int, ...], set[int]] = collections.defaultdict(set)
    for output, numbers in sources.items():
        groups[tuple(numbers)].add(output)
    merged: dict[bytes, _Reached] = {}
    for group, members in groups.items():
        mask = functools.reduce(np.logical_or, (parts[n][0] for n in group))
        key = np.packbits(mask).tobytes()
        merged[key] = mask, frozenset(members).union(merged.get(key, (None, ()))[1])
    return list(merged.values())


def _elementwise(at: _FlawedStep, _: int, result: _Flawed, mask: HostArray) -> _Sources:
    flaws = [flawed.flaws if flawed else np.int8(0) for flawed in at.inputs]
    if at.step.name == "select_n":
        flaws = _selected(at.operands[0], at.inputs)
    # A NaN that a mask's infinities make, as in a row with nothing allowed, is born here.
    turned = result.flaws == _NAN
    worst = functools.reduce(np.maximum, flaws)
    inherited = mask & (worst > _MASK * turned)
    feeds = [inherited & (each == worst) if f else False for each, f in zip(flaws, at.inputs)]
    return list(map(_unbroadcast, feeds, at.operands)), mask & ~inherited


def _selected(which: Any, inputs: list[_Flawed | None]) -> list[Any]:
    """The flaws of `select_n`'s operands, of which the first says which to take."""
    chosen = np.asarray(which)
    return [f.flaws * (chosen == n - 1) if f else np.int8(0) for n, f in enumerate(inputs)]


def _unbroadcast(mask: Any, operand: Any) -> Any:
    if not operand.shape or not np.ndim(mask):
        return np.any(mask)
    axes = tuple(axis for axis, length in enumerate(operand.shape) if length == 1)
    return mask.any(axes, keepdims=True)


def _general(at: _FlawedStep, position: int, result: _Flawed, mask: HostArray) -> _Sources:
    reads = _reads(at, position, result, mask) if any(at.inputs) else [False] * len(at.inputs)
    flaws = [f.flaws * read if f else np.int8(0) for f, read in zip(at.inputs, reads)]
    worst = max((each.max() for each in flaws), default=0)
    # NaNs come from NaNs, or else from infinities; and the mildest flaw from any as bad.
    least = max(min(result.flaws[mask].min(), max(worst, _INF)), _MASK)
    return [each >= least for each in flaws], mask & (worst < least)


def _reads(at: _FlawedStep, position: int, result: _Flawed, mask: HostArray) -> Sequence[Any]:
    """Which elements of each operand go into those in `mask`. True stands for all."""
    step = at.step
    if step.name == "stack" and step.place.equations[0].primitive.name == "scan":
        return list(mask)
    if step.name == "unstack" and step.place.equations[0].primitive.name == "scan":
        read = np.zeros(at.operands[0].shape, bool)
        read[position] = mask
        return [read]
    is_whole = step.name in (*_ONTO, "dot_general") and (mask == (result.flaws > 0)).all()
    if is_whole or not _has_word(step, (*_LINEAR, *_ORDERING)):
        return [True] * len(at.inputs)
    extreme = np.float32(-np.inf if "min" in step.name else np.inf)
    points = {
        n: np.where(np.isnan(x), extreme, x).astype(x.dtype)
        if _has_word(step, _ORDERING)
        else np.ones(x.shape, x.dtype)
        for n, x in enumerate(at.operands)
        if is_inexact(x.dtype)
    }
    flawed = {n: points[n] for n, each in enumerate(at.inputs) if each}

    def apply(flawed: dict[int, Any]) -> Any:
        operands = [flawed.get(n, points.get(n, x)) for n, x in enumerate(at.operands)]
        return step.apply(*operands)[position]

    output, pull_back = jax.vjp(apply, flawed)
    (gradients,) = pull_back(mask.astype(output.dtype))
    return [n in gradients and np.asarray(gradients[n]) != 0 for n in range(len(at.inputs))]


def _operand(array: Any, index: tuple[int, ...], step: Step) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct) or not array.size:
        return array
    array = np.asarray(array)
    if step.name in _ELEMENTWISE:
        return array[tuple(i if n > 1 else 0 for i, n in zip(index, array.shape))].item()
    return array.flat[np.argmax(np.abs(array))].item()
