"""What a rule does to arrays. Each step checks shapes now, and reads data only when asked to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from treekit._core import recipes
from treekit._core.casts import cast_number
from treekit._core.dtypes import DType, dtype_kind, is_inexact
from treekit._core.errors import TreeError, tree_error
from treekit.checkpoint.model import casts, lazy
from treekit.checkpoint.model.entry import Entry, name_path, same_bits, same_type
from treekit.checkpoint.model.lazy import Array, Lazy, Shape
from treekit.checkpoint.rules.rule import Parts, selection
from treekit.checkpoint.storage.limits import MAX_AXES, MAX_ENTRIES

_MAX_BYTES = 10**12
_UNTIED = "They are no longer tied. Give each a rule of its own."
CHANGE_THE_RULE = "Change the rule, or put a more specific one before it."
Axis = int | Sequence[int] | None  # A rule's `axis`.
Step = Callable[[Entry], Entry]


def refusal(cause: str, remedy: str = CHANGE_THE_RULE) -> TreeError:
    """`apply_rules` adds which tensor and which rule it is about."""
    return tree_error(None, cause, remedy)


def _data(entry: Entry, step: str) -> Lazy:
    if entry.form in ("constant", "unreadable"):
        raise refusal(f"{step} needs an array, and this is {entry}")
    return entry.data


def _with_data(entry: Entry, data: Lazy) -> Entry:
    return Entry(data, "key", entry.detail) if entry.form == "key" else Entry(data)


def _leading(entry: Entry, step: str) -> int:
    if not entry.shape:
        raise refusal(f"{step} needs a leading axis, and this is {entry}")
    return entry.shape[0]


def check_size(shape: Shape, dtype: DType, step: str) -> None:
    if len(shape) > MAX_AXES:
        raise refusal(f"{step} would make {len(shape)} axes, past the limit of {MAX_AXES}")
    if math.prod(filter(None, shape)) * dtype.itemsize > _MAX_BYTES:
        raise refusal(f"{step} would make {dtype}{list(shape)}, past the limit of 1 TB")


def _positions(axis: Axis, count: int, ndim: int, what: str) -> list[int]:
    """Where `count` stacked axes are, among `ndim`. One number stands for a run of them."""
    if axis is None or isinstance(axis, int):
        first = ndim + axis - count + 1 if axis and axis < 0 else axis or 0
        found = list(range(first, first + count))
    else:
        found = [position + ndim if position < 0 else position for position in axis]
    if len(set(found)) < count or not all(0 <= position < ndim for position in found):
        need = "a leading axis" if count == 1 else f"{count} leading axes"
        raise refusal(what.format(need if axis is None else f"room for axis = {axis}"))
    return found


def unstack(entry: Entry, count: int, axis: Axis) -> tuple[Shape, list[Entry]]:
    """The lengths of the `count` axes that are taken apart, and the parts in C order."""
    places = _positions(axis, count, len(entry.shape), f"unstack needs {{}}, and this is {entry}")
    lengths = tuple(entry.shape[place] for place in places)
    total = math.prod(lengths)
    if not 0 < total <= MAX_ENTRIES:
        raise refusal(f"unstack makes 1 to {MAX_ENTRIES:,} names, and this is {entry}")
    others = [place for place in range(len(entry.data.shape)) if place not in places]
    data = lazy.transposed(entry.data, places + others)
    data = lazy.reshaped(data, (total, *data.shape[count:]))
    return lengths, [_with_data(entry, part) for part in lazy.cut(data, range(total))]


def stack(entries: Mapping[str, Entry], lengths: Shape, axis: Axis) -> Entry:
    """`entries` are in C order over the new axes, which have these `lengths`."""
    return _on_new_axes(next(iter(entries.values())), join(entries, "stack").data, lengths, axis)


def stack_rearranged(parts: Sequence[Lazy], rearrange: Step, lengths: Shape, axis: Axis) -> Entry:
    """`stack` of arrays of one shape and dtype, each of which is rearranged as it is read."""
    first = rearrange(Entry(parts[0]))
    return _on_new_axes(first, _Rearranged(parts, first.data.shape, rearrange), lengths, axis)


class _Rearranged(Lazy):
    """One object for thousands of experts' tensors, where `Joined` has one or two for each."""

    def __init__(self, parts: Sequence[Lazy], row: Shape, rearrange: Step) -> None:
        super().__init__((len(parts), *row), parts[0].dtype, *parts)
        self._rearrange = rearrange

    def _rows(self, rows: slice) -> Iterator[Lazy]:
        return (self._rearrange(Entry(part)).data for part in self.inputs[rows])

    def blocks(self) -> Iterator[Array]:
        return (block for row in self._rows(slice(None)) for block in row.blocks())

    def narrow(self, window: lazy.Window) -> Lazy:
        parts = [row.window(window[1:]) for row in self._rows(window[0])]
        return lazy.Joined(parts, lazy.lengths(window))


def _on_new_axes(first: Entry, joined: Lazy, lengths: Shape, axis: Axis) -> Entry:
    count, shape = len(lengths), (*lengths, *first.data.shape)
    check_size(shape, first.data.dtype, "stack")
    what = f"stack needs {{}}, and each part is {first}"
    order = list(range(count, len(shape)))
    places = _positions(axis, count, count + len(first.shape), what)
    for place, new in sorted(zip(places, range(count))):
        order.insert(place, new)
    return _with_data(first, lazy.transposed(lazy.reshaped(joined, shape), order))


def split(entry: Entry, parts: Parts) -> list[Entry]:
    needed = sum(parts.sizes) if parts.sizes else len(parts.names)
    length = _leading(entry, "split")
    if length != needed:
        remedy = "Bring the axis to the front with rearrange, or give the parts' sizes."
        if length and not parts.sizes and length % needed == 0:
            sizes = ", ".join(f'"{name}" = {length // needed}' for name in parts.names)
            remedy = f"For equal parts of that axis: split = {{ {parts.variable} = {{ {sizes} }} }}"
        raise refusal(f"split needs a leading axis of {needed}, and this is {entry}", remedy)
    ends = [0, *itertools.accumulate(parts.sizes or ())]
    indices = list(map(slice, ends, ends[1:])) or range(needed)
    return [_with_data(entry, part) for part in lazy.cut(entry.data, indices)]


def join(entries: Mapping[str, Entry], step: str, sizes: Sequence[int] | None = None) -> Entry:
    """On a new leading axis; or, given the parts' `sizes`, on the one they have."""
    parts = [_data(entry, step) for entry in entries.values()]
    for (name, entry), size in zip(entries.items(), sizes or ()):
        if _leading(entry, step) != size:
            raise refusal(f"{step} expects {size} rows in {name}, which is {entry}")
    skip = 1 if sizes else 0
    first_name, first = next(iter(entries.items()))
    row, dtype = first.shape[skip:], first.dtype
    for name, entry in entries.items():
        if entry.shape[skip:] != row or entry.dtype != dtype:
            raise refusal(f"{step} can't join {first_name}, {first}, and {name}, {entry}")
    shape = (sum(sizes) if sizes else len(parts), *parts[0].shape[skip:])
    return _with_data(first, lazy.Joined(parts, shape))


def rearranging(recipe: recipes.Recipe, axes: Mapping[str, int]) -> Step:
    """Most of a model's tensors have one of a few shapes, so each shape is worked out once."""
    moves_by_shape: dict[tuple[Shape, DType], tuple[Shape, Shape, Shape, Shape]] = {}

    def rearrange(entry: Entry) -> Entry:
        if entry.form == "key":
            raise refusal("PRNG keys can't be rearranged")
        data = _data(entry, "rearrange")
        if not (moves := moves_by_shape.get((data.shape, data.dtype))):
            try:
                factors, order, shape = _rearrangement(recipe, data.shape, axes)
            except TreeError as error:
                cause = error.faults[0].cause.rstrip(".")
                raise refusal(f"rearrange {recipe.text!r} does not fit {entry}: {cause}") from None
            check_size(max(factors, shape, key=len), data.dtype, "rearrange")
            turned = () if list(order) == sorted(order) else tuple(factors[axis] for axis in order)
            moves = moves_by_shape[data.shape, data.dtype] = factors, order, turned, shape
        factors, order, turned, shape = moves
        data = lazy.reshaped(data, factors)
        return Entry(lazy.reshaped(lazy.Transposed(data, order, turned) if turned else data, shape))

    return rearrange


def _rearrangement(
    recipe: recipes.Recipe, shape: Shape, axes: Mapping[str, int]
) -> tuple[Shape, tuple[int, ...], Shape]:
    """A recipe as a reshape, a transpose and another reshape."""
    recipe, sizes = recipe.spelled_out(len(shape)), dict(axes)
    if unused := sizes.keys() - recipe.names:
        raise refusal(f"axes has {min(unused)}, which the pattern lacks")
    for (names, _), length in zip(recipe.left, shape):
        unknown = [name for name in names if name not in sizes]
        if len(unknown) > 1:
            raise refusal(f"axes must give the length of all but one of {', '.join(unknown)}")
        known = math.prod(sizes.get(name, 1) for name in names)
        if length % known if unknown else length != known:
            relation = "a multiple of " if unknown else ""
            raise refusal(f"({' '.join(names)}) must be {relation}{known}, and is {length}")
        sizes.update(dict.fromkeys(unknown, length // known))
    return (
        tuple(sizes[name] for name in recipe.names),
        tuple(recipe.names.index(name) for axis in recipe.right for name in axis.names),
        tuple(math.prod(sizes[name] for name in axis.names) for axis in recipe.right),
    )


def take(entry: Entry, text: str) -> Entry:
    data, items = _data(entry, "take"), list(selection(text) or ())
    what = f"take {text!r}"
    given = len(items) - items.count(...)
    if given > len(entry.shape):
        raise refusal(f"{what} is for {given} axes, and this is {entry}")
    at = items.index(...) if ... in items else len(items)
    items[at:at] = [slice(None)] * (len(entry.shape) - given)
    items += [slice(None)] * (len(data.shape) - len(entry.shape))  # The words of a PRNG key.
    picks, shape = [], []
    for item, size in zip((item for item in items if item is not ...), data.shape):
        part = slice(item, item + 1 or None) if isinstance(item, int) else item
        # NumPy would shorten a slice that runs past the end, and so hide the mistake.
        if any(abs(end or 0) > size for end in (part.start, part.stop)):
            raise refusal(f"{what} runs past the end of {entry}")
        picks.append(range(size)[part])
        if not picks[-1]:
            raise refusal(f"{what} leaves nothing of {entry}", "To leave it out: drop = true.")
        shape += [] if isinstance(item, int) else [len(picks[-1])]
    return _with_data(entry, lazy.reshaped(lazy.taken(data, picks), tuple(shape)))


def pad(entry: Entry, lengths: Sequence[int], fill: float | str | None) -> Entry:
    data, what = _data(entry, "pad"), f"pad {list(lengths)}"
    if dtype_kind(entry.dtype) in ("key", "other"):
        raise refusal(f"pad needs numbers, and this is {entry}")
    if len(lengths) > len(data.shape):
        raise refusal(f"{what} is for {len(lengths)} axes, and this is {entry}")
    shape = (*(old if new < 0 else new for new, old in zip(lengths, data.shape)),)
    shape += data.shape[len(shape) :]
    if any(new < old for new, old in zip(shape, data.shape)):
        keys = " and ".join(resizing(data.shape, shape)).replace("=", " = ")
        raise refusal(f"{what} would shrink {entry}", f"Write {keys} instead.")
    check_size(shape, data.dtype, what)
    if isinstance(fill, str):
        if not is_inexact(data.dtype) or not data.size:
            raise refusal(f'fill = "mean" needs some floats, and this is {entry}', "Use a number.")
        return Entry(lazy.padded(data, shape, None))
    value, loss = cast_number(0 if fill is None else fill, data.dtype)
    if loss:
        raise refusal(f"{data.dtype} can't hold pad's fill, {fill or 0}", "Choose another fill.")
    return Entry(lazy.padded(data, shape, value))


def resizing(have: Shape, want: Shape) -> list[str]:
    """The `take` and `pad` that turn one shape into another of as many axes."""
    cuts = [f":{new}" if new < old else ":" for old, new in zip(have, want)]
    lengths = [new if new > old else -1 for old, new in zip(have, want)]
    while cuts[-1:] == [":"]:
        cuts.pop()
    while lengths[-1:] == [-1]:
        lengths.pop()
    return [f'take="{", ".join(cuts)}"'] * bool(cuts) + [f"pad={lengths}"] * bool(lengths)


def cast(entry: Entry, dtype: DType, name: str, label: str) -> Entry:
    if not casts.is_castable(entry.dtype, dtype):
        raise refusal(f"{entry} can't be cast to {dtype}")
    if entry.dtype == dtype and entry.form == "array":
        return entry
    data = casts.Cast(dtype, name, context=f"{label}: dtype: ").of(entry.data)
    return Entry(data, note=entry.note)


def merge_copies(copies: Mapping[str, Entry]) -> Entry:
    """The first of `copies`. Reading it checks that the others are the same, bit for bit."""
    (first_name, first), *others = copies.items()
    if not others:
        return first
    for name, other in others:
        if not same_type(other, first) or other.detail != first.detail:
            raise refusal(f"{first_name}, {first}, is no copy of {name}, {other}", _UNTIED)

    def check(block: Array, *blocks: Array) -> None:
        for (name, _), other in zip(others, blocks):
            if not same_bits(block, other):
                raise tree_error(name_path(name), f"its values differ from {first_name}.", _UNTIED)

    parts = [copy.data for copy in copies.values()]
    data = first.data if first.data.dtype.hasobject else lazy.Compared(parts, check)
    return Entry(data, first.form, first.detail)
