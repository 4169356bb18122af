"""A list of rules, in one pass or several."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, overload

from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.rules.inverse import undo_pass
from treekit.checkpoint.rules.passes import Pass, pass_prefix
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.toml import passes_toml, read_passes
from treekit.checkpoint.storage.files import StrPath

RulesLike: TypeAlias = "Rules | Rule | Iterable[Rule] | StrPath | None"


class Rules(Sequence[Rule]):
    """Rules in order. The first that matches a name wins.

    >>> rules = tk.checkpoint.Rules([tk.checkpoint.Rule("h.{n}.w", "layers.w", stack="n")])
    >>> rules.inverse()
    Rules([Rule(source='layers.w', target='h.{n}.w', unstack='n')])

    A name that no rule matches stays as it is. With `strict=True` it is an error.

    A plain list of them, such as `[*rules, extra]`, is one pass and is not strict. Add to them
    with `then` to keep their passes.
    """

    def __init__(self, rules: Iterable[Rule] = (), strict: bool = False) -> None:
        if not isinstance(rules, Iterable) or isinstance(rules, str):
            raise _not_rules(rules)
        passes = rules._passes if isinstance(rules, Rules) else [Pass(tuple(rules))]
        self._set(Pass(each.rules, each.strict or bool(strict)) for each in passes)
        for rule in self:
            if not isinstance(rule, Rule):
                raise _not_rules(rule)

    def _set(self, passes: Iterable[Pass]) -> Rules:
        self._passes = tuple(each for each in passes if each.rules or each.strict) or (Pass(()),)
        self._rules = tuple(rule for each in self._passes for rule in each.rules)
        return self

    @classmethod
    def from_file(cls, path: StrPath) -> Rules:
        """Read a TOML file of `[[rule]]` tables, or of `[[pass]]` tables that hold them."""
        return cls()._set(read_passes(path))

    def to_toml(self) -> str:
        """The text of a file that `from_file` reads back as these rules.

        >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
        >>> print(tk.checkpoint.Rules([rule]).to_toml())
        [[rule]]
        source = "fc.weight"
        target = "dense.kernel"
        rearrange = "o i -> i o"

        A rule whose `compute` is a Python function can't be written, and is an error.
        """
        return passes_toml(self._passes)

    def then(self, rules: RulesLike) -> Rules:
        """These rules, followed by a second pass of `rules` over their result.

        >>> first = tk.checkpoint.Rules([tk.checkpoint.Rule("model.{**p}", "{**p}")])
        >>> both = first.then(tk.checkpoint.Rule("h.{n}", "h", stack="n"))
        >>> tk.checkpoint.load({"model.h.0": 1.5, "model.h.1": 2.5}, rules=both)
        {'h': array([1.5, 2.5])}
        """
        return Rules()._set(self._passes + as_rules(rules)._passes)

    def inverse(self, skip_drops: bool = False) -> Rules:
        """The rules that undo these, bit for bit, or an error that says why there are none.

        `skip_drops` accepts that dropped tensors don't come back.
        """
        faults: list[Fault] = []
        undone = [
            undo_pass(each, pass_prefix(number, len(self._passes)), skip_drops, faults)
            for number, each in enumerate(self._passes, 1)
        ]
        raise_faults(faults)
        return Rules()._set(reversed(undone))

    @overload
    def __getitem__(self, index: int) -> Rule: ...
    @overload
    def __getitem__(self, index: slice) -> Rules: ...
    def __getitem__(self, index: int | slice) -> Rule | Rules:
        if not isinstance(index, slice):
            return self._rules[index]
        owners = [number for number, each in enumerate(self._passes) for _ in each.rules]
        picked: dict[int, list[Rule]] = {}
        for number, rule in zip(owners[index], self._rules[index]):
            picked.setdefault(number, []).append(rule)
        return Rules()._set(Pass(tuple(r), self._passes[n].strict) for n, r in picked.items())

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self._passes == other._passes

    def __hash__(self) -> int:
        return hash(self._passes)

    def __repr__(self) -> str:
        first, *later = (
            f"Rules({list(rules)!r}{', strict=True' * strict})" for rules, strict in self._passes
        )
        return first + "".join(f".then({text})" for text in later)

    def __getstate__(self) -> dict[str, object]:
        return {"passes": [tuple(each) for each in self._passes]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1 had no passes, and pickled its rules alone.
        self._set(Pass(*each) for each in state.get("passes") or [(state["_rules"],)])


def passes_of(rules: Rules) -> tuple[Pass, ...]:
    return rules._passes


def as_rules(rules: RulesLike) -> Rules:
    if isinstance(rules, str | os.PathLike):
        return Rules.from_file(rules)
    if rules is None or isinstance(rules, Rule):
        return Rules([rules] if rules else [])
    return Rules(rules)


def _not_rules(value: object) -> TreeError:
    remedy = "Pass a list of tk.checkpoint.Rule, a Rules or the path of a TOML file."
    if isinstance(value, Rules | str | os.PathLike):
        remedy = "Read a file with Rules.from_file(path), and chain passes with first.then(second)."
    elif isinstance(getattr(value, "rules", None), Rules):
        remedy = "Pass its .rules."
    return tree_error(None, f"{show_value(value)} is not a Rule.", remedy)
