"""One rule."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from treekit._core import recipes
from treekit._core.errors import raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint._casts import parse_dtype
from treekit.checkpoint.rules.keys import PartsSpec, Settings, parts, rule_faults


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """What becomes of the tensors whose names match `source`.

    >>> tk.checkpoint.Rule("fc{n}.weight", "dense_{n}.kernel", rearrange="o i -> i o")
    Rule(source='fc{n}.weight', target='dense_{n}.kernel', rearrange='o i -> i o')

    `{n}` matches a segment of a name or part of one, `{**p}` any number of segments, and `{n-1}`
    does arithmetic on an index. The steps apply in the order of the arguments below.

    Args:
        source: The names that the rule is for. A list merges copies, which must be equal. A dict
            names the inputs of `compute`.
        target: The new name; by default, the old one. A list makes copies.
        drop: Leave the tensors out.
        range: Limits on indices: `{"n": [4, 12]}` matches only 4 <= n < 12.
        unstack: The placeholder, or placeholders, that the leading axes become in the target.
        concat: `{"s": ["q", "k", "v"]}` joins the names in `{s}` on a new leading axis. With sizes,
            as in `{"s": {"q": 8, "k": 2}}`, it joins them on the leading axis that they have.
        compute: Arithmetic on the sources, such as `"w + 2 * (b @ a)"`, or a function that takes
            them by name. It works in float32 or wider, and rounds to the first source's dtype.
        rearrange: An einops pattern.
        axes: Lengths for `rearrange`, by name.
        take: Slices to keep, as in NumPy: `":32000, ::2"`.
        pad: New lengths for the leading axes. -1 keeps one as it is.
        fill: What `pad` adds: a number, or `"mean"`. The default is 0.
        dtype: A dtype to cast to. Floats are rounded, and overflow is an error.
        split: The reverse of `concat`.
        stack: The placeholder, or placeholders, that become new leading axes.
        axis: Where the axes of `stack` and `unstack` are, if not at the front.
    """

    source: str | Sequence[str] | Mapping[str, str]
    target: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    drop: bool = False
    range: Mapping[str, Sequence[int]] | None = None
    unstack: str | Sequence[str] | None = None
    concat: PartsSpec | None = None
    compute: str | Callable[..., ArrayLike] | None = None
    rearrange: str | None = None
    axes: Mapping[str, int] | None = None
    take: str | None = None
    pad: Sequence[int] | None = None
    fill: float | str | None = None
    dtype: DTypeLike | None = None
    split: PartsSpec | None = None
    stack: str | Sequence[str] | None = None
    axis: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        own = {key: v if key == "dtype" else _own(v) for key, v in settings(self).items()}
        raise_faults(rule_faults(own, f"rule {show_value(self.source, 200)}"))
        if self.dtype is not None:
            own["dtype"] = parse_dtype(self.dtype).name
        if own.get("target") == ("",):  # How a file spells the empty name, which it won't assume.
            own["target"] = ""
        vars(self).update(own)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash((repr(self.source), self.target))

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in settings(self).items())})"


KEYS = tuple(field.name for field in dataclasses.fields(Rule))


def settings(rule: Rule) -> Settings:
    """The keys that `rule` has."""
    values = {key: getattr(rule, key) for key in KEYS}
    if values["drop"] is False:
        del values["drop"]
    return {key: value for key, value in values.items() if value is not None}


def _identity(rule: Rule) -> Settings:
    """Dicts compare in any order, but the order of sources and of parts matters. NaN is a fill."""
    ordered = ("source", "concat", "split", "fill")
    return {key: repr(value) if key in ordered else value for key, value in settings(rule).items()}


def _own(value: object) -> object:
    """A copy in plain Python values, which the caller can't change afterwards."""
    if isinstance(value, Mapping):
        return {_own(key): _own(item) for key, item in value.items()}
    if isinstance(value, builtins.range):
        return (value.start, value.stop) if value.step == 1 else value
    if isinstance(value, list | tuple):
        return tuple(map(_own, value))
    return value.item() if isinstance(value, np.generic) else value


def known_axes(rule: Rule, recipe: recipes.Recipe) -> dict[str, int]:
    """`axes`, and the length of an axis that a list of names is made from or made into."""
    # The steps between may change the leading axis, and then its length says nothing.
    concat = None if rule.compute else parts(rule.concat)
    split = None if rule.take or rule.pad else parts(rule.split)
    known = {}
    for side, spec in ((recipe.left, concat), (recipe.right, split)):
        if spec and side and len(side[0].names) == 1 and side[0].names[0].isidentifier():
            known[side[0].names[0]] = sum(spec.sizes) if spec.sizes else len(spec.names)
    return {**known, **(rule.axes or {})}
