"""`diff_runs`: whether a port agrees with its reference, and if not, at which line they part."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from treekit._core.dtypes import dtype_kind
from treekit._core.errors import check_argument, tree_error
from treekit._core.paths import Path, printable, show_path
from treekit._debug.runs.blame import Blame, blame, rank_lines
from treekit._debug.runs.lines import show_iterations, show_line, show_number
from treekit._debug.runs.pairing import Pairing
from treekit._debug.runs.program import TracedCall
from treekit._debug.runs.recording import Recording, ValueReplay
from treekit._debug.runs.replay import run_plainly
from treekit._debug.runs.values import Output, Run, Value, elementwise_error

_FLOAT32_RTOL = 1e-5
_DRIFT = 100  # How many times `rtol` the rounding of a whole run may add up to.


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
    clean = Departure(pairing.worst_step, outputs_error <= rtol, "")
    parting = pairing.parting
    if parting:
        their_ends, our_ends = [parting.theirs], [parting.ours]
    elif outputs_error <= rtol or not our_ends:
        return _without_a_line(clean, rtol, outputs_error)

    found = blame(reference, port, their_ends, our_ends)
    reason = parting.reason if parting else ""
    if parting and reason:
        lines = rank_lines(port, {parting.ours: 1.0})
        found = Blame(parting.theirs, parting.ours, parting.error, lines, found.parameters)
    found.ours.place.check_is_transparent()
    error = found.error or outputs_error
    named, place = found.theirs, found.ours.place
    module = (named.module or named.place.scope() or None) if named else None
    at = f"{module} ({named.operation})" if named and module else named.operation if named else ""
    text = f"The runs part{show_iterations(place.iterations)} at {printable(at or 'the output')}: "
    text += f"off by {show_number(error)}" if error < math.inf else "the port has no such value"
    agreed = f"after agreeing to {show_number(pairing.worst_step)}"
    text += f", since {reason}." if reason else f", {agreed}."
    uses = ", ".join(map(show_path, found.parameters[:4]))
    return dataclasses.replace(
        clean,
        _text="\n".join([text, *map(show_line, found.lines), *[f"  It uses {uses}."] * bool(uses)]),
        lines=found.lines,
        operation=named.operation if named else None,
        module=module,
        iteration=place.iterations[-1] if place.iterations else None,
        parameters=found.parameters,
        error=error,
    )


def _without_a_line(clean: Departure, rtol: float, outputs_error: float) -> Departure:
    errors = f"the worst step is off by {show_number(clean.worst_step)}, and the outputs by "
    errors += f"{show_number(outputs_error)}."
    if outputs_error <= _DRIFT * rtol:
        text = f"No difference above {show_number(rtol)}: {errors}"
        return dataclasses.replace(clean, _text=text)
    text = f"The runs part, though at no one line: {errors}\n  Rounding grows through this model,"
    text += " or the compiled program differs from its replay."
    return dataclasses.replace(clean, _text=text, error=outputs_error)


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
