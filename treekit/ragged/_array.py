"""The `Ragged` class. Its operations are in the modules beside this one."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import Array, DType, PyTree
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import (
    _arrow,
    _elementwise,
    _gather,
    _index,
    _known,
    _layers,
    _offsets,
    _padded,
    _reduce,
    _rows,
    _scan,
    _seal,
    _split,
    _tiles,
)
from treekit.ragged._elementwise import Operator
from treekit.ragged._host import MAX_ELEMENTS, adopt, check_count
from treekit.ragged._known import is_traced
from treekit.ragged._mesh import on_its_mesh
from treekit.ragged._offsets import Packed, Sizes
from treekit.ragged._reduce import Axis
from treekit.ragged._segments import segment_ids
from treekit.ragged._values import as_dtype, check_number, is_too_wide, to_operand

Carry = TypeVar("Carry")
Data: TypeAlias = ArrayLike | Sequence[object]
RaggedOrArray: TypeAlias = Any
"""Which one it is depends on the number of ragged levels, which a type does not say."""
_DENSE_REMEDY = "Use r.map(function) on its elements, its methods along its rows, or r.to_padded()."


def _binary(function: Operator, reflected: bool = False) -> Callable[..., Ragged]:
    @on_its_mesh
    def method(self: Ragged, other: object) -> Ragged:
        if isinstance(other, Ragged | jax.Array | np.ndarray | np.generic):
            operand: Packed | _elementwise.Number = open_array(other)
        elif isinstance(other, _elementwise.Number):
            check_number(operand := other, self.dtype, divides=function is jnp.true_divide)
        elif isinstance(other, list | tuple | range):
            cause = f"a {type(other).__name__} beside a Ragged could mean rows or a dense array."
            remedy = "Convert it first, with Ragged.from_rows(rows) or jnp.array(numbers)."
            raise tree_error(None, cause, remedy)
        else:
            return NotImplemented  # type: ignore[no-any-return]
        operands = (operand, open_array(self)) if reflected else (open_array(self), operand)
        return close_ragged(_elementwise.apply(function, operands))

    return method


def _both_ways(function: Operator) -> tuple[Callable[..., Ragged], Callable[..., Ragged]]:
    return _binary(function), _binary(function, reflected=True)


def _unary(function: Operator) -> Callable[..., Ragged]:
    return lambda self: close_ragged(_elementwise.apply(function, [open_array(self)]))


def _refuse_as_dense(*_: object, **__: object) -> NoReturn:
    cause = "a Ragged is not a dense array, and a function of one would see its spare capacity."
    raise tree_error(None, cause, _DENSE_REMEDY)


class _NotDense:
    """What JAX gets when it asks a `Ragged` for an array.

    JAX's operators ask too. They must get an object that they don't know, and no error, to leave
    `dense * ragged` to `Ragged`. Everything else fails on first touching it.
    """

    dtype = shape = ndim = size = property(_refuse_as_dense)
    __array__ = __jax_array__ = __len__ = _refuse_as_dense

    def __repr__(self) -> str:
        return f"a Ragged ({_DENSE_REMEDY})"


class Ragged:
    """Rows of different lengths, stored end to end.

    >>> r = tk.ragged.Ragged.from_rows([[1.0, 2.0, 3.0], [], [4.0]])
    >>> r.shape, r.offsets.tolist(), r.sum(axis=1).tolist()
    ((3, None), [0, 3, 3, 4], [6.0, 0.0, 4.0])

    Row `i` is `values[offsets[i]:offsets[i + 1]]`. `values` is an array, or a `Ragged` for one more
    ragged level. The number of rows and the capacity, `len(values)`, are static and the lengths
    are data, so `jit` does not recompile when only the lengths change. What lies past
    `offsets[-1]`, in the spare capacity, never reaches a result or a gradient.
    """

    __module__ = "treekit.ragged"
    __slots__ = ("__weakref__", "_offsets", "_values")
    _values: RaggedOrArray
    _offsets: jax.Array  # sealed

    def __init__(self, values: Data | Ragged, offsets: Data) -> None:
        self._values = _storable(values)
        capacity = len(self._values)
        if not _known.fits(offsets, capacity):
            offsets = _offsets.valid_offsets(_seal.plain(offsets), capacity)
        self._offsets = _seal.seal(offsets, capacity)  # type: ignore[arg-type]

    @classmethod
    def from_rows(cls, rows: Iterable[object], capacity: Sizes = None) -> Ragged:
        """Pack arrays that differ along their first axis.

        >>> r = tk.ragged.Ragged.from_rows([np.ones((10, 3)), np.ones((20, 3))])
        >>> r.shape, r.values.shape
        ((2, None, 3), (32, 3))

        A row may also be a list or a `Ragged`; each level of lists is a ragged level. Unless it is
        given, each level's capacity is the first of 8, 12, 16, 24, 32, 48, ... that is enough.
        """
        return close_ragged(_rows.from_rows(list(rows), capacity, open_row))

    @classmethod
    def from_lengths(cls, values: Data | Ragged, lengths: Data) -> Ragged:
        """Cut packed `values` into rows. Any that are left over are the spare capacity.

        >>> tk.ragged.Ragged.from_lengths(jnp.arange(4), [1, 2]).offsets.tolist()
        [0, 1, 3]
        """
        values = _storable(values)
        offsets = _offsets.from_lengths(lengths, len(values))
        return _assemble(values, _seal.seal(offsets, len(values)))

    @classmethod
    def from_padded(cls, x: Data, lengths: Data) -> Ragged:
        """Take the first `lengths[i]` elements of each `x[i]`. The capacity is all that `x` holds.

        >>> tk.ragged.Ragged.from_padded(jnp.array([[1, 0], [2, 3]]), [1, 2]).values.tolist()
        [1, 2, 3, 0]

        For two levels, `lengths` is a tuple of arrays, of shapes `x.shape[:1]` and `x.shape[:2]`.
        """
        return close_ragged(_padded.from_padded(x, lengths))

    @classmethod
    def from_arrow(cls, a: _arrow.Arrow, dtype: DTypeLike | None = None) -> Ragged:
        """Read a pyarrow array of lists, or a chunked one, sharing its memory where JAX can.

        >>> import pyarrow as pa
        >>> tk.ragged.Ragged.from_arrow(pa.array([[1, 2], [3]]), dtype=jnp.int32)
        Ragged(int32[2, None], lengths=[2, 1], capacity=3)

        Nulls are refused, and so is 64-bit data that JAX would narrow, unless `dtype` asks for it.
        """
        return close_ragged(_arrow.from_arrow(a, dtype))

    def to_rows(self) -> list[RaggedOrArray]:
        """Each row as a JAX array, or as a `Ragged` if there are more levels.

        Iterating gives NumPy views instead, which cost next to nothing.
        """
        rows = list(self)
        is_numpy = rows and isinstance(rows[0], np.ndarray)
        return list(adopt(rows)) if is_numpy and not is_too_wide(rows[0]) else rows

    def to_padded(self, length: Sizes = None, fill: ArrayLike = 0) -> jax.Array:
        """A dense array, with every row filled up to `length` or to the longest row.

        >>> tk.ragged.Ragged.from_rows([[1], [2, 3]]).to_padded(fill=-1).tolist()
        [[1, -1], [2, 3]]

        A longer row is an error. Traced offsets need `length`, as a tuple for several levels.
        """
        return _padded.to_padded(open_array(self), length, fill)

    def to_arrow(self) -> _arrow.Arrow:
        """A pyarrow `ListArray`, which on a CPU shares this array's memory."""
        return _arrow.to_arrow(open_array(self, exact=True))

    def with_capacity(self, n: Sizes) -> Ragged:
        """The same rows with room for `n` elements. A tuple sets each level, outermost first."""
        return close_ragged(open_array(self).with_capacity(n))

    def with_values(self, values: Data | Ragged) -> Ragged:
        """The same rows over other `values`, which have the length of `r.values`.

        >>> tokens = tk.ragged.Ragged.from_rows([[1, 2], [3]])
        >>> labels = tk.ragged.Ragged.from_rows([[0, 1], [1]])
        >>> (tokens * tokens.with_values(labels.values)).sum(axis=1).tolist()
        [2, 3]

        The result shares this array's offsets, so under `jit` the two combine without a check.
        """
        stored, capacity = _storable(values), open_array(self, exact=True).capacities[1]
        if len(stored) != capacity:
            raise tree_error(
                None,
                f"values has the length {len(stored)}, but the capacity is {capacity}.",
                "Pass as many values as r.values has. Those of another Ragged are other.values, "
                "after other.with_capacity(len(r.values)) if its capacity differs.",
            )
        return _assemble(stored, self._offsets)

    def astype(self, dtype: DTypeLike) -> Ragged:
        """The same rows as `dtype`. The values are those that `jax.Array.astype` gives.

        A value that would overflow is an error. Outside `jit`, a `LossWarning` tells of one that
        underflows or loses whole units.
        """
        return close_ragged(open_array(self, exact=True).converted(lambda x: as_dtype(x, dtype)))

    @property
    def values(self) -> RaggedOrArray:
        """The rows end to end, then the spare capacity."""
        return self._values

    @property
    def offsets(self) -> jax.Array:
        """Where each row starts in `values`, and where the last one ends."""
        if not _seal.holds_offsets(self._offsets):
            return self._offsets
        capacity = _capacity(self._values, self._offsets)
        return adopt(_known.noted_within(_seal.unseal(self._offsets, capacity), capacity))

    @property
    def positions(self) -> Ragged:
        """Each element's index within its innermost row.

        >>> [row.tolist() for row in tk.ragged.Ragged.from_rows([[7, 8, 9], [7]]).positions]
        [[0, 1, 2], [0]]
        """
        return close_ragged(_gather.positions(open_array(self)))

    @property
    def lengths(self) -> jax.Array:
        """The length of each row."""
        return adopt(_offsets.lengths_of(open_array(self, exact=True).levels[0]))

    @property
    def segment_ids(self) -> jax.Array:
        """The row that each of `values` is in: `len(self)` in the spare capacity."""
        return adopt(segment_ids(open_array(self, exact=True).levels[0], len(self._values)))

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of rows, None for each ragged axis, then an element's shape."""
        return (len(self), None, *self._values.shape[1:])

    @property
    def ndim(self) -> int:
        """The number of axes, ragged ones included."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        dtype: DType = self._values.dtype
        return dtype

    def __len__(self) -> int:
        return int(self._offsets.shape[-1]) - 1

    def __iter__(self) -> Iterator[RaggedOrArray]:
        rows = _rows.to_rows(open_array(self, exact=True))
        return map(close_ragged, rows) if isinstance(self._values, Ragged) else iter(rows)

    def __getitem__(self, index: object) -> RaggedOrArray:
        """Index as in NumPy. Along a ragged axis, an index or a slice applies to each row.

        >>> r = tk.ragged.Ragged.from_rows([[1, 2, 3], [4]])
        >>> r[:, -1].tolist(), [row.tolist() for row in r[:, 1:]]
        ([3, 4], [[2, 3], []])

        An index that a row is too short for is an error. Everything works under `jit` but a single
        row, `r[i]`, whose shape is not static.
        """
        is_one_row = isinstance(index, int | np.integer)
        return close_array(_index.index(open_array(self, exact=is_one_row), index))

    def take(self, rows: Data, capacity: Sizes = None) -> Ragged:
        """`r[rows]` with room for `capacity` elements, since rows that repeat may need more.

        >>> tk.ragged.Ragged.from_rows([[1, 2, 3], [4]]).take([0, 0, 0, 1], capacity=10)
        Ragged(int32[4, None], lengths=[3, 3, 3, 1], capacity=10)

        By default the capacity is chosen as in `from_rows`. Under `jit` it stays as it is.
        """
        return close_ragged(_index.take(open_array(self), rows, capacity))

    def first(self, fill: ArrayLike) -> RaggedOrArray:
        """The first element of each innermost row, or `fill` for an empty one.

        >>> tk.ragged.Ragged.from_rows([[1, 2], []]).first(-1).tolist()
        [1, -1]
        """
        return close_array(_gather.edge(open_array(self), fill, last=False))

    def last(self, fill: ArrayLike) -> RaggedOrArray:
        """The last element of each innermost row, or `fill` for an empty one."""
        return close_array(_gather.edge(open_array(self), fill, last=True))

    def filter(self, mask: Ragged) -> Ragged:
        """Keep the elements where `mask`, a `Ragged` of bools with the same lengths, is true.

        >>> r = tk.ragged.Ragged.from_rows([[1, 0, 2], [0]])
        >>> [row.tolist() for row in r.filter(r > 0)]
        [[1, 2], []]

        The capacity stays as it is. A mask with fewer levels keeps or drops whole inner rows.
        """
        return close_ragged(_gather.filter_by(open_array(self), open_array(mask)))

    def reverse(self) -> Ragged:
        """Each innermost row, back to front. For an outer axis, write `r[:, ::-1]`."""
        packed = open_array(self)
        return close_ragged(_index.slice_along(packed, packed.depth, slice(None, None, -1)))

    @on_its_mesh
    def scan(
        self,
        fn: Callable[..., tuple[Carry, PyTree]],
        init: Carry,
        *others: PyTree,
        reverse: bool = False,
    ) -> tuple[PyTree, PyTree]:
        """`jax.lax.scan` within each innermost row. Every row starts from `init`.

        >>> rewards = tk.ragged.Ragged.from_rows([[0.0, 0.0, 4.0], [1.0]])
        >>> def discount(later, reward):
        ...     total = reward + 0.5 * later
        ...     return total, total
        >>> _, returns = rewards.scan(discount, 0.0, reverse=True)
        >>> [row.tolist() for row in returns]
        [[1.0, 2.0, 4.0], [1.0]]

        `fn(carry, x, *others)` returns `(carry, y)`, and both may be pytrees. `others` are as in
        `map`. The result is each row's last carry, stacked, which is `init` for an empty row; and
        each leaf of `y` as a `Ragged`.
        """
        if len(others) == 1 and isinstance(others[0], bool):  # `reverse`, given by position
            reverse, others = others[0], ()
        packed, columns = _columns((self, *others))
        carries, ys = _scan.scan(packed, columns, fn, init, bool(reverse))
        return _over(packed.levels[:-1], carries), _over(packed.levels, ys)

    @on_its_mesh
    def map(
        self, fn: Callable[..., PyTree], *others: PyTree, key: jax.Array | None = None
    ) -> PyTree:
        """Call `fn` on each element, under `jax.vmap`.

        >>> r = tk.ragged.Ragged.from_rows([np.ones((2, 3)), np.ones((1, 3))])
        >>> r.map(jnp.linalg.norm).shape
        (2, None)

        `others` are `Ragged` arrays of the same lengths, or trees of them, and give `fn` its
        further arguments. With `key`, its last argument, or its keyword-only `key`, is a PRNG key
        of the element's own. If `fn` returns a pytree, each of its leaves becomes a `Ragged`.
        """
        packed, columns = _columns((self, *others))
        return _over(packed.levels, _elementwise.map_elements(fn, packed, columns, key))

    @on_its_mesh
    def apply(self, layer: Callable[..., PyTree], /, *others: PyTree, **options: object) -> PyTree:
        """Call `layer` on all the elements as one `[capacity, ...]` array. It may have state.

        >>> r = tk.ragged.Ragged.from_rows([np.ones((2, 3)), np.ones((1, 3))])
        >>> r.apply(lambda x, mask: x - x.mean(axis=0, where=mask)).shape
        (2, None, 3)

        A layer that mixes elements, such as BatchNorm, must take a `mask`, which is false in the
        spare capacity; any other is refused. To find out, a copy is first traced for its shapes.
        `others` are as in `map`, and `options` go to the layer. Each result that has an entry for
        every element becomes a `Ragged`, and the rest, such as a new state, are left as they are.
        """
        packed, columns = _columns((self, *others))
        return _layers.apply(
            layer, packed, columns, options, lambda x: close_array(packed._replace(values=x))
        )

    def split(
        self, n: int, capacity: Sizes = None, *, return_index: bool = False
    ) -> Ragged | tuple[Ragged, jax.Array]:
        """The rows in `n` stacked parts, for `vmap` or `shard_map`. See `treekit.ragged.split`.

        >>> parts = tk.ragged.Ragged.from_rows([[1, 2, 3], [4], [5, 6], [7, 8]]).split(2)
        >>> jax.vmap(lambda part: part.lengths)(parts).tolist()
        [[3, 1], [2, 2]]
        """
        (parts,), index = _split.split([open_array(self)], n, capacity)
        return (close_ragged(parts), adopt(index)) if return_index else close_ragged(parts)

    def sum(self, axis: Axis = 1, keepdims: bool = False) -> RaggedOrArray:
        """Add up each row, or along other axes as in NumPy. An empty row gives 0.

        >>> r = tk.ragged.Ragged.from_rows([[1, 2], [3]])
        >>> r.sum(axis=1).tolist(), r.sum(axis=None).tolist()
        ([3, 3], 6)

        An axis can be reduced only together with all the ragged axes after it. The result is a
        `Ragged` if a ragged axis is left.
        """
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: Axis = 1, keepdims: bool = False) -> RaggedOrArray:
        """The mean, with axes as in `sum`. An empty row gives 0."""
        return self._reduced("mean", axis, keepdims)

    def max(
        self, axis: Axis = 1, keepdims: bool = False, initial: ArrayLike | None = None
    ) -> RaggedOrArray:
        """The largest of `initial` and the values. By default `initial` is the dtype's lowest."""
        return self._reduced("max", axis, keepdims, initial)

    def min(
        self, axis: Axis = 1, keepdims: bool = False, initial: ArrayLike | None = None
    ) -> RaggedOrArray:
        """The smallest of `initial` and the values. By default `initial` is the dtype's highest."""
        return self._reduced("min", axis, keepdims, initial)

    def argmax(self, axis: int | None = 1, keepdims: bool = False) -> RaggedOrArray:
        """Where in each row its first largest value is. An empty row gives -1.

        >>> tk.ragged.Ragged.from_rows([[1, 5, 5], [], [2]]).argmax().tolist()
        [1, -1, 0]
        """
        return self._reduced("argmax", axis, keepdims)

    def argmin(self, axis: int | None = 1, keepdims: bool = False) -> RaggedOrArray:
        """Where in each row its first smallest value is. An empty row gives -1."""
        return self._reduced("argmin", axis, keepdims)

    def var(self, axis: Axis = 1, keepdims: bool = False) -> RaggedOrArray:
        """The population variance, with axes as in `sum`. An empty row gives 0."""
        return self._reduced("var", axis, keepdims)

    def std(self, axis: Axis = 1, keepdims: bool = False) -> RaggedOrArray:
        """The root of `var`. Where that is 0, so is the derivative."""
        return self._reduced("std", axis, keepdims)

    def logsumexp(self, axis: Axis = 1, keepdims: bool = False) -> RaggedOrArray:
        """`log(sum(exp(r)))` without overflow, with axes as in `sum`. An empty row gives -inf."""
        return self._reduced("logsumexp", axis, keepdims)

    def softmax(self, axis: Axis = 1) -> Ragged:
        """Weights that add up to 1 within each row, or along other axes as in `sum`."""
        return self._reduced("softmax", axis, True)  # type: ignore[no-any-return]

    def cumsum(self, axis: int = 1) -> Ragged:
        """Running totals along the last ragged axis, or along a dense one."""
        return self._reduced("cumsum", axis, True)  # type: ignore[no-any-return]

    @on_its_mesh
    def _reduced(
        self, name: str, axis: Axis, keepdims: bool, initial: ArrayLike | None = None
    ) -> RaggedOrArray:
        return close_array(_reduce.reduce(name, open_array(self), axis, keepdims, initial))

    @on_its_mesh
    def __matmul__(self, w: Data | Ragged) -> Ragged:
        """Every element times `w`, `[d, e]`; or each row times its own matrix.

        Those are `[rows, d, e]`, or a `Ragged` whose rows are all `[d, e]`.
        """
        return close_ragged(_tiles.matmul(open_array(self), open_array(w)))

    def __rmatmul__(self, w: object) -> NoReturn:
        cause = "w @ r needs a dense r."
        raise tree_error(None, cause, "Write r @ w.T, or r.map(lambda element: w @ element).")

    __add__, __radd__ = _both_ways(jnp.add)
    __sub__, __rsub__ = _both_ways(jnp.subtract)
    __mul__, __rmul__ = _both_ways(jnp.multiply)
    __truediv__, __rtruediv__ = _both_ways(jnp.true_divide)
    __floordiv__, __rfloordiv__ = _both_ways(jnp.floor_divide)
    __mod__, __rmod__ = _both_ways(jnp.mod)
    __pow__, __rpow__ = _both_ways(jnp.power)
    __and__, __rand__ = _both_ways(jnp.bitwise_and)
    __or__, __ror__ = _both_ways(jnp.bitwise_or)
    __xor__, __rxor__ = _both_ways(jnp.bitwise_xor)
    __lt__, __gt__ = _both_ways(jnp.less)
    __le__, __ge__ = _both_ways(jnp.less_equal)
    __eq__ = _binary(jnp.equal)  # type: ignore[assignment]
    __ne__ = _binary(jnp.not_equal)  # type: ignore[assignment]
    __neg__ = _unary(jnp.negative)
    __pos__ = _unary(jnp.positive)
    __abs__ = _unary(jnp.abs)
    __invert__ = _unary(jnp.invert)

    __array_priority__ = 1000  # NumPy's operators defer to ours.
    __array__ = __array_function__ = _refuse_as_dense

    def __jax_array__(self) -> _NotDense:
        return _NotDense()

    def __bool__(self) -> NoReturn:
        cause = "the truth of a Ragged is ambiguous."
        remedy = "Use len(r), r.max(axis=None) for any of its bools, or r.min(axis=None) for all."
        raise tree_error(None, cause, remedy)

    def __getstate__(self) -> dict[str, object]:
        return {"values": self._values, "offsets": self._offsets}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # The slots of version 0.2.
            offsets = _seal.from_stored(state[1]["_offsets"])
            state = {"values": state[1]["_values"], "offsets": offsets}
        rebuilt = _unflatten(None, (state["values"], state["offsets"]))
        self._values, self._offsets = _children(rebuilt)

    def __repr__(self) -> str:
        try:
            packed = open_array(self, exact=True)
        except (ValueError, TypeError):  # JAX rebuilds a pytree around any leaves.
            return f"Ragged({show_value(self._values)}, {show_value(self._offsets)})"
        offsets, capacities = packed.levels[0], tuple(packed.capacities[1:])
        lengths = "traced"
        if not is_traced(offsets):
            lengths = np.array2string(np.diff(offsets), separator=", ", threshold=12)
        capacity = capacities if packed.depth > 1 else capacities[0]
        return f"Ragged({self.dtype}{list(self.shape)}, lengths={lengths}, capacity={capacity})"


def _over(levels: tuple[Array, ...], tree: PyTree) -> PyTree:
    """Each leaf of `tree` as the values of these levels."""
    return jax.tree.map(lambda values: close_array(Packed(levels, values)), tree)


def _columns(arguments: tuple[PyTree, ...]) -> tuple[Packed, tuple[PyTree, ...]]:
    """The first `Ragged`, checked against the others, and `arguments` with the values of each."""
    leaves, structure = jax.tree.flatten(arguments, lambda node: isinstance(node, Ragged))
    packed, columns = _offsets.lined_up([*map(open_array, leaves)])
    return packed, jax.tree.unflatten(structure, columns)


def open_row(row: object) -> object:
    return open_array(row).as_one_row() if isinstance(row, Ragged) else row


def _storable(values: object) -> Ragged | jax.Array:
    if isinstance(values, Ragged):
        return values
    if isinstance(values, np.ndarray | jax.Array) and values.ndim:
        check_count(len(values))
    array = adopt(to_operand(values))
    if not array.ndim:
        raise tree_error(None, "values is a scalar.", "Pass the rows' elements along a first axis.")
    return array


def _assemble(values: PyTree, leaf: PyTree) -> Ragged:
    ragged = object.__new__(Ragged)
    ragged._values, ragged._offsets = values, leaf
    return ragged


def _capacity(values: object, leaf: object) -> int:
    """The room that `values` have. Tree tools rebuild a `Ragged` around any leaves."""
    is_nested = isinstance(values, Ragged)
    shape = getattr(values._offsets if isinstance(values, Ragged) else values, "shape", ())
    axis = getattr(leaf, "ndim", 0) - 1
    return int(shape[axis]) - is_nested if 0 <= axis < len(shape) else MAX_ELEMENTS


def open_array(array: object, exact: bool = False) -> Packed:
    """A `Ragged` or a dense array as a `Packed`.

    With `exact`, NumPy values that JAX would narrow, as in reverb's episodes, stay as they are.
    """
    if not isinstance(array, Ragged):
        return Packed((), to_operand(array))
    leaf, values = array._offsets, array._values
    is_plain = type(values) in CONCRETE_ARRAY_TYPES and values.ndim and not values.is_deleted()
    if is_plain and (offsets := _seal.remembered(leaf, len(values))) is not None:
        return Packed((offsets,), values)
    if not _seal.holds_offsets(leaf):
        raise tree_error(
            None,
            f"this Ragged was rebuilt around the offsets {show_value(leaf)}.",
            "Differentiate with respect to r.values, and change values with r.map or r.astype, "
            "not jax.tree.map.",
        )
    if leaf.ndim > 1:
        cause = f"this is a stack of {len(leaf)} Ragged arrays, as from split or stack."
        remedy = "Use a batch of Ragged arrays inside jax.vmap, or take it apart with tk.unstack."
        raise tree_error(None, cause, remedy)
    if exact and is_too_wide(values):
        inner = Packed((), values)
    else:
        inner = open_array(_storable(values), exact)
    return Packed((_seal.unseal(leaf, inner.rows), *inner.levels), inner.values)


def close_array(packed: Packed) -> RaggedOrArray:
    """A `Ragged`, or an array if `packed` has no levels. Its arrays may be stacks of parts."""
    inner: RaggedOrArray = packed.values
    if not isinstance(inner, jax.Array) and not is_too_wide(inner):
        inner = adopt(inner)
    for offsets in reversed(packed.levels):
        inner = _assemble(inner, _seal.seal(offsets, _capacity(inner, offsets)))
    return inner


close_ragged: Callable[[Packed], Ragged] = close_array


def _unflatten(origin: _seal.Origin | None, children: Iterable[PyTree]) -> Ragged:
    values, leaf = children
    is_new = _seal.is_new(leaf)
    ragged = _assemble(values, _seal.accept(leaf, _capacity(values, leaf), origin))
    if origin and is_new:
        origin.result = weakref.ref(ragged)
    elif origin and (first := origin.result()) is not None and _children(first)[1] is leaf:
        _seal.origin_of.setdefault(ragged, origin)  # It is the twin of `first`.
    return ragged


_KEYS = jax.tree_util.GetAttrKey("values"), jax.tree_util.GetAttrKey("offsets")
_children = operator.attrgetter("_values", "_offsets")
jax.tree_util.register_pytree_with_keys(
    Ragged,
    lambda ragged: (tuple(zip(_KEYS, _children(ragged))), _seal.origin(ragged)),
    _unflatten,
    lambda ragged: (_children(ragged), _seal.origin(ragged)),
)
