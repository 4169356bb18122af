"""An Acme adder that takes the user's classes, around one that takes builtins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from acme import adders, types
from acme.adders import reverb as reverb_adders

from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import show_leaf
from treekit._reverb.acme.fields import Field, cast_numbers
from treekit._reverb.arguments import check_timeout
from treekit._reverb.signatures import columns_by_name, disagreements
from treekit._reverb.tables import find_table

Step: Any = reverb_adders.Step
Transition: Any = types.Transition


class Adder(adders.Adder):  # type: ignore[misc]
    def __init__(self, adder: Any, observation: Field, action: Field, extras: Field) -> None:
        if not (hasattr(adder, "add_first") and hasattr(adder, "add")) or isinstance(adder, type):
            remedy = "Pass one of Acme's, such as NStepTransitionAdder(client, 1, 0.99)."
            raise tree_error(None, f"adder is {show_leaf(adder)}.", remedy)
        self._adder = adder
        self._observation, self._action, self._extras = observation, action, extras
        self._checked = False
        self._dtypes: dict[str, dict[tuple[str, ...], Any]] = {"reward": {}, "discount": {}}

    def add_first(self, timestep: Any) -> None:
        # Not sooner, because Acme lets an adder be made before its server is up.
        if not self._checked:
            for table in _tables_of(self._adder):
                self._check(table)
            self._checked = True
        observation = self._observation.encode(timestep.observation)
        self._adder.add_first(timestep._replace(observation=observation))

    def add(self, action: Any, next_timestep: Any, extras: Any = ()) -> None:
        # An adder that fails halfway is out of step for good, so everything is encoded first.
        timestep = next_timestep._replace(
            observation=self._observation.encode(next_timestep.observation),
            reward=cast_numbers("reward", next_timestep.reward, self._dtypes["reward"]),
            discount=cast_numbers("discount", next_timestep.discount, self._dtypes["discount"]),
        )
        self._adder.add(self._action.encode(action), timestep, self._extras.encode(extras))

    def reset(self, *arguments: Any, **options: Any) -> None:
        self._adder.reset(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._adder, name)

    def _check(self, table: Any) -> None:
        """Acme writes by position, so a renamed leaf would land in another's column."""
        if getattr(table.signature, "_fields", None) not in (Step._fields, Transition._fields):
            return
        parts = table.signature._asdict()
        start = parts.get("start_of_episode")
        leading = () if start is None else tuple(start.shape.as_list())
        faults = []
        for field in (self._observation, self._action, self._extras):
            specs = columns_by_name(parts[field.name])
            if field.boxed and list(specs) == [("0",)]:
                specs = {(): specs["0",]}
            faults += disagreements(field.codec, table.name, specs, leading, (field.name,))
        raise_faults(faults)
        for name in self._dtypes:
            self._dtypes[name] = {
                path: np.dtype(spec.dtype.as_numpy_dtype)
                for path, spec in columns_by_name(parts[name]).items()
            }


def _tables_of(adder: Any) -> Iterator[Any]:
    """The tables that `adder` writes to. Acme has no public way to ask."""
    if isinstance(adder, reverb_adders.ReverbAdder):
        timeout = check_timeout(adder._get_signature_timeout_ms / 1000)
        for name in adder._priority_fns:
            yield find_table(adder._client, name, timeout)
    elif isinstance(adder, adders.ForkingAdder):
        for inner in adder._adders:
            yield from _tables_of(inner)
