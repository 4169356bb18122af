"""`record` and `diff_runs`: whether a port agrees with its reference, and where they part."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.dtypes import dtype_kind
from treekit._core.errors import check_argument, tree_error
from treekit._core.paths import Path, printable, show_path
from treekit._debug.runs.pairing import Pairing, Parting, ValueReplay, bytes_made
from treekit._debug.runs.program import TracedCall, is_traceable, trace
from treekit._debug.runs.replay import Memory, run_plainly
from treekit._debug.runs.values import Output, Run, Value, elementwise_error
from treekit._debug.wording import show_iterations, show_line, show_number

_MOST_LINES = 5
_CONVINCING = 256  # Fewer elements may agree though what they were made from doesn't.
_NEAR = 0.1
_SAME_SIZE = 1.3
_LOOK_AHEAD = 300
_FLOAT32_RTOL = 1e-5
_DRIFT = 100  # How many times `rtol` the rounding of a whole run may add up to.


@dataclasses.dataclass(frozen=True, repr=False)
class Recording:
    """PyTorch's values, or a JAX program, which is replayed when it is compared."""

    content: Run | TracedCall

    def __repr__(self) -> str:
        return f"<a recording of {'PyTorch' if isinstance(self.content, Run) else 'JAX'}>"


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Recording:
    """Record `function(*args, **kwargs)`, for `diff_runs`.

    It may be a PyTorch module, a function whose arrays are all tensors, or anything that JAX can
    trace, jitted or not: a function, linen's `apply`, or an NNX or Equinox model. Neither it nor
    its arguments are changed.
    """
    leaves = jax.tree.leaves((getattr(function, "__self__", function), args, kwargs))
    is_jax = any(is_traceable(leaf) or libraries.is_nnx_object(leaf) for leaf in leaves)
    has_tensors = any(map(libraries.is_tensor, leaves))
    if any(map(libraries.is_torch_module, leaves)) or (has_tensors and not is_jax):
        from treekit._debug.runs.pytorch import run_torch

        return Recording(run_torch(function, args, kwargs))
    if has_tensors:
        args, kwargs = jax.tree.map(_from_tensor, (args, kwargs), is_leaf=libraries.is_nnx_object)
    with jax.default_matmul_precision("highest"):  # a GPU's default keeps three digits
        program = trace(function, args, kwargs)
    Memory().check(bytes_made(program.body))
    return Recording(program)


def _from_tensor(leaf: Any) -> Any:
    return libraries.tensor_to_numpy(leaf) if libraries.is_tensor(leaf) else leaf


@dataclasses.dataclass(frozen=True, repr=False)
class Departure:
    """Where two runs part. It is falsy if they don't."""

    worst_step: float
    """The largest error of a value that agreed."""
    outputs_agree: bool
    """Whether the outputs are within `rtol`, when both functions run as they are."""
    _text: str
    lines: tuple[str, ...] = ()
    """At most five of the port's, as "file:number", the likeliest first."""
    operation: str | None = None
    """The reference's operation that the port doesn't reproduce."""
    module: str | None = None
    """The name of the reference's module that runs it."""
    iteration: int | None = None
    """Of the port's innermost `scan` or `while_loop`."""
    parameters: tuple[Path, ...] = ()
    """The port's arguments that those lines use."""
    error: float | None = None
    """sum|port - reference| / sum|reference| there, or else of the outputs. None if they agree."""

    def __bool__(self) -> bool:
        return self.error is not None

    def __repr__(self) -> str:
        return self._text


def diff_runs(reference: Recording, port: Recording, rtol: float | None = None) -> Departure:
    """Find the line at which `port`, a JAX function, stops computing what `reference` does.

    >>> x = jnp.linspace(-3, 3, 50)
    >>> exact = tk.record(lambda x: 2 * jax.nn.gelu(x, approximate=False), x)
    >>> bool(tk.diff_runs(exact, tk.record(lambda x: 2 * jax.nn.gelu(x), x)))
    True
    >>> print(tk.diff_runs(exact, exact))
    No difference above 1e-5: the worst step is off by 0, and the outputs by 0.

    Both come from `record`. Values are paired by their elements, in any layout, so no names need
    match. `rtol` bounds each step's sum|port - reference| / sum|reference|. It is 1e-5 unless a run
    computes below float32, where it must be given.
    """
    check_argument("reference", reference, Recording, "tk.record(model, *arguments)")
    check_argument("port", port, Recording, "tk.record(function, *arguments)")
    if rtol is not None and not (isinstance(rtol, float) and 0 < rtol < 1):
        raise tree_error(None, f"rtol is {rtol!r}.", "Pass a float between 0 and 1, such as 1e-5.")
    theirs, ours = reference.content, port.content
    if isinstance(ours, Run):
        theirs, ours = ours, theirs
    if not isinstance(ours, TracedCall):
        raise tree_error(None, "both runs are PyTorch's.", "Compare one with a JAX function.")
    with np.errstate(all="ignore"):
        run = theirs if isinstance(theirs, Run) else ValueReplay().record(theirs)
        return _compare(run, ours, rtol)


def _compare(reference: Run, program: TracedCall, asked_rtol: float | None) -> Departure:
    rtol = asked_rtol or _FLOAT32_RTOL
    pairing = Pairing(reference, rtol)
    port = pairing.record(program)
    if (narrow := reference.narrow_dtype or port.narrow_dtype) and not asked_rtol:
        cause = f"a run computes in {narrow}, whose rounding is far above {show_number(rtol)}."
        raise tree_error(None, cause, "Run both in float32, or pass rtol, such as rtol=2e-2.")
    if not (reference.outputs and port.outputs):
        remedy = "Return one. Give PyTorch its tensors as arguments."
        raise tree_error(None, "a run returns no array.", remedy)
    # A replay is not the compiled program, and this one borrowed the reference's values.
    arrays = run_plainly(program.body, program.inputs)
    plain = [np.asarray(array) for array in arrays if dtype_kind(array.dtype) != "key"]
    real = [output._replace(array=array) for output, array in zip(port.outputs, plain)]
    outputs_error = _match_outputs(reference.outputs, real, rtol)[0]
    _, their_ends, our_ends = _match_outputs(reference.outputs, port.outputs, rtol)
    parting, worst, agree = pairing.parting, pairing.worst_step, outputs_error <= rtol
    if parting and parting.theirs:
        their_ends, our_ends = [parting.theirs], [parting.ours]
    elif agree or not our_ends:
        errors = f"the worst step is off by {show_number(worst)}, and the outputs by "
        errors += f"{show_number(outputs_error)}."
        if outputs_error <= _DRIFT * rtol:
            return Departure(worst, agree, f"No difference above {show_number(rtol)}: {errors}")
        text = f"The runs part, though at no one line: {errors}\n  Rounding grows through this"
        text += " model, or the compiled program differs from its replay."
        return Departure(worst, agree, text, error=outputs_error)

    blamed, weights, parameters = _blame(reference, port, their_ends, our_ends)
    if parting and parting.reason:
        blamed, weights = parting, {parting.ours: 1.0}
    named, ours, error, reason = blamed
    place, error = ours.place, error or outputs_error
    place.check_is_transparent()
    operation = named.operation if named else None
    module = (named.module or named.place.scope() or None) if named else None
    at = f"{module} ({operation})" if module else operation or "the output"
    text = f"The runs part{show_iterations(place.iterations)} at {printable(at)}: "
    text += f"off by {show_number(error)}" if error < math.inf else "the port has no such value"
    text += f", since {reason}." if reason else f", after agreeing to {show_number(worst)}."
    lines, uses = _rank_lines(port, weights), ", ".join(map(show_path, parameters[:4]))
    text = "\n".join([text, *map(show_line, lines), *[f"  It uses {uses}."] * bool(uses)])
    iteration = place.iterations[-1] if place.iterations else None
    return Departure(worst, agree, text, lines, operation, module, iteration, parameters, error)


def _match_outputs(
    theirs: Sequence[Output], ours: Sequence[Output], rtol: float
) -> tuple[float, list[Value], list[Value]]:
    """The outputs' worst error, and those of each run that disagree.

    One run may return more than the other, such as a cache or a new state.
    """
    by_path = {output.path for output in theirs} == {output.path for output in ours}
    both = ((a, b) for a in theirs for b in ours if not by_path or a.path == b.path)
    chosen = pairs = [(a, b, elementwise_error(b.array, a.array)) for a, b in both]
    if not by_path:
        chosen = []
        for pair in sorted(pairs, key=lambda pair: pair[2]):
            if not any(pair[0] is a or pair[1] is b for a, b, _ in chosen):
                chosen.append(pair)
        sized = [pair for pair in chosen if pair[0].array.size == pair[1].array.size]
        chosen = sized if sized and len(theirs) != len(ours) else chosen
    wrong = [(a.value, b.value) for a, b, error in chosen if error > rtol]
    return max(pair[2] for pair in chosen), [a for a, _ in wrong], [b for _, b in wrong]


# From the values that failed to pair, to the first that matters and the lines behind it


def _blame(
    reference: Run, port: Run, theirs: Sequence[Value], ours: Sequence[Value]
) -> tuple[Parting, dict[Value, float], tuple[Path, ...]]:
    """Where runs that are known to differ at `theirs` and `ours` part; suspects; and parameters."""
    their_lost, our_lost = _lost(reference, theirs), _lost(port, ours)
    telling = [value for value in their_lost if _is_telling(value)] or their_lost
    first = next(iter(telling), None)
    candidates = [v for v in our_lost if not v.is_move][:_LOOK_AHEAD] or our_lost or list(ours)
    likeness = [_likeness(value, first) for value in candidates]
    position = next(n for n, score in enumerate(likeness) if score >= 0.8 * max(likeness))
    suspect = candidates[position]
    cone, frontier = _cone(suspect)
    their_cone, their_frontier = _cone(first) if first else ([], [])
    expected = _sources(first) if first else set()

    # How likely each of the port's operations is to be the wrong one. The first that applies holds.
    weights = {suspect: 1.0}
    for n, value in enumerate(reversed(cone)):
        weights.setdefault(value, 0.8 * 0.999**n)
    for value in frontier:
        bonus = 0.2 * (_fingerprint(value) not in expected)
        for n, earlier in enumerate(_trail(value)):
            weights.setdefault(earlier, ((0.65 if earlier.is_move else 0.5) + bonus) * 0.98**n)
    # The reference may have a value that a right port lacks too, so the fault can lie just after.
    is_direct = all(value.is_move for value in their_cone[1:])
    first_weight = 0.55 if is_direct and likeness[position] >= _SAME_SIZE else 0.75
    later, seen = {suspect}, set(suspect.place.lines()[:1])
    for value in our_lost[:_LOOK_AHEAD]:
        if later.intersection(value.inputs):
            later.add(value)
            seen.update(value.place.lines()[:1])
            weights.setdefault(value, first_weight * 0.8 ** max(len(seen) - 2, 0))
    for value in candidates[:position]:
        weights.setdefault(value, 0.55)
    # What the reference's operation reads, the port should have read just here.
    twins = {each.root.twin for each in their_frontier if each.root.twin and each.root.magnitude}
    for value in port.values:
        if value in twins or any(each.root in twins for each in value.inputs):
            weights[value] = max(weights.get(value, 0), 0.6)
    if twins and expected - _sources(suspect):  # a term may be missing, as a bias or a residual
        last = next(value for value in reversed(port.values) if value in twins)
        weights[last] = max(weights[last], 0.85)

    paths = (each.path for value in frontier for each in _trail(value) if each.is_given)
    named, error = _near_miss(telling, candidates) or (first, _gap(candidates, first))
    return Parting(named, suspect, error or 0), weights, tuple(dict.fromkeys(filter(None, paths)))


def _likeness(ours: Value, theirs: Value | None) -> float:
    """The share of their settled inputs that two values have in common, and more if one size."""
    if theirs is None:
        return 0
    found, expected = _sources(ours), _sources(theirs)
    overlap = len(found & expected) / (len(found | expected) or 1)
    return overlap * (_SAME_SIZE if ours.size == theirs.size else 1) if overlap > 0.3 else 0


def _rank_lines(port: Run, weights: dict[Value, float]) -> tuple[str, ...]:
    """A helper's line that was right for another caller passes the suspicion to its own."""
    right: dict[tuple[str, ...], set[tuple[str, ...]]] = collections.defaultdict(set)
    # A value that paired proves nothing if all that was made of it failed: a step may be missing.
    # Nor do zeros, such as a gate times a first state.
    agreed = (v for v in port.values if v.twin and v.magnitude and not v.is_move)
    useful = {each.root for value in agreed for each in value.since_settled()[1:]}
    proven = (v for v in port.values if v.twin and v in useful and not v.is_move)
    paired = {tuple(map(id, value.place.equations)): value for value in proven}
    for value in paired.values():
        stack = tuple(value.place.lines())
        right[value.operation, *stack[:1]].add(stack)
    scores: dict[str, float] = {}
    for value, weight in weights.items():
        stack = tuple(value.place.lines())
        others = right[value.operation, *stack[:1]] - {stack}
        shared = max((_shared_depth(stack, other) for other in others), default=0)
        for depth, line in enumerate(stack):
            factor = 0.6 if depth < shared else 0.6 ** (depth - shared)
            scores[line] = max(scores.get(line, 0), weight * factor)
    return tuple(sorted(scores, key=lambda line: -scores[line])[:_MOST_LINES])


def _shared_depth(left: Sequence[str], right: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, left, right)))


def _lost(run: Run, failing: Iterable[Value]) -> list[Value]:
    """The unpaired values that lead to a failure, and to nothing that paired."""
    leads, evidence = set(failing), collections.defaultdict[Value, int](int)
    lost = []
    for value in reversed(run.values):
        if value.twin:
            agreed = value.in_order if value.array is not None else value.twin.in_order
            evidence[value] = max(evidence[value], int((agreed[1:] != agreed[:-1]).sum()))
        for earlier in value.inputs:
            evidence[earlier] = max(evidence[earlier], evidence[value])
        if value in leads:
            leads.update(value.inputs)
            needed = min(_CONVINCING, max(value.size / 4, 8)) if value.root.magnitude else 1
            is_cleared = evidence[value] >= needed
            if value.size and not (value.is_settled or is_cleared):
                lost.append(value)
    return lost[::-1]


def _is_telling(value: Value) -> bool:
    """Whether a port is likely to have it too. It may well move and scale at other points."""
    is_scaling = value.operation in ("mul", "div", "neg") and (
        sum(each.size > 1 for each in value.inputs) < 2
    )
    is_filled = value.operation.endswith(("_like", "fill"))
    return value.is_active and not (value.is_move or is_scaling or is_filled)


def _cone(last: Value) -> tuple[list[Value], list[Value]]:
    """The unsettled values that it is made from, and the settled ones that they start from."""
    found = last.since_settled()
    frontier = [value for value in found if value.is_settled]
    return [value for value in found if not value.is_settled], frontier


def _trail(settled: Value) -> list[Value]:
    """Pairing is blind to layout, so the moves that led to a settled value may be wrong."""
    return settled.ancestors(lambda v: v.is_move or not v.size or len(v.inputs) == 1)


def _fingerprint(value: Value) -> tuple[int, str]:
    root = value.root
    # Of two twins, the reference's has kept its elements.
    root = root.twin if root.twin and root.array is None else root
    return root.size, f"{root.magnitude:.6e}"


def _sources(value: Value) -> set[tuple[int, str]]:
    return {_fingerprint(each) for each in _cone(value)[1] if each.size > 1}


def _near_miss(theirs: list[Value], ours: list[Value]) -> tuple[Value, float] | None:
    """The first value of the first module that the port has too, a little off."""
    same_module = itertools.takewhile(lambda value: value.module == theirs[0].module, theirs[:12])
    gaps = ((value, _gap(ours, value)) for value in same_module)
    return next(((value, gap) for value, gap in gaps if gap is not None and gap < _NEAR), None)


def _gap(ours: list[Value], theirs: Value | None) -> float | None:
    """How far off the port's nearest value is."""
    if theirs is None or theirs.array is None:
        return None
    alike = [v.array for v in ours[:20] if v.array is not None and v.size == theirs.size]
    return min((elementwise_error(array, theirs.array, True) for array in alike), default=None)
