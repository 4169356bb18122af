"""An Acme adder that takes the user's classes, around one that takes builtins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import dm_env
import jax
import tree
from acme import adders, types
from acme.adders import reverb as reverb_adders

from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import show_leaf
from treekit._reverb.acme.fields import Field
from treekit._reverb.acme.rewards import Numbers, is_bare
from treekit._reverb.arguments import check_timeout
from treekit._reverb.client import Client, TableInfo, as_client, find_table
from treekit._reverb.signatures import columns_by_name, disagreements

Step = reverb_adders.Step
Transition = types.Transition
_USE_THE_WRAPPER = "Make each signature from the specs of adapter.environment(env)."


class _Feedback(NamedTuple):
    """The reward and the discount that one table takes."""

    reward: Numbers
    discount: Numbers
    broadcast: bool = False
    """The n-step adder's signature has the two broadcast together, in nest and in shape."""

    def cast(self, timestep: dm_env.TimeStep) -> dm_env.TimeStep:
        discount = self.discount.cast_or_fill(timestep.discount)
        reward = self.reward.cast(
            timestep.reward,
            spread=self.broadcast and not is_bare(timestep.discount),
            against=self.discount.shapes if self.broadcast else None,
        )
        return timestep._replace(reward=reward, discount=discount)


class Adder(adders.Adder):  # type: ignore[misc]
    def __init__(
        self, adder: adders.Adder, observation: Field, action: Field, extras: Field
    ) -> None:
        if not (hasattr(adder, "add_first") and hasattr(adder, "add")) or isinstance(adder, type):
            remedy = "Pass one of Acme's, such as NStepTransitionAdder(client, 1, 0.99)."
            raise tree_error(None, f"adder is {show_leaf(adder)}.", remedy)
        self._adder = adder
        self._observation, self._action, self._extras = observation, action, extras
        self._tables = list(_tables_of(adder))
        self._checked: list[Any] = []
        self._outcomes: list[_Feedback] = []

    def add_first(self, timestep: dm_env.TimeStep) -> None:
        # Not sooner, because Acme lets an adder be made before its server is up; and in every
        # episode, because the server may have restarted.
        tables = [find_table(*table)[0] for table in self._tables]
        tables = [table for table in tables if _is_acmes(table.signature)]
        signatures = [[*columns_by_name(table.signature).items()] for table in tables]
        if signatures != self._checked:
            for table in tables:
                self._check(table)
            _check_same_order(tables)
            outcomes = [outcome for table in tables if (outcome := _outcome_of(table.signature))]
            # A broadcast reward would not fit the other tables, so those come first.
            self._outcomes = sorted(outcomes, key=lambda outcome: outcome.broadcast)
            self._checked = signatures
        observation = self._observation.encode(timestep.observation)
        self._adder.add_first(timestep._replace(observation=observation))

    def add(self, action: PyTree, next_timestep: dm_env.TimeStep, extras: PyTree = ()) -> None:
        # An adder that fails halfway is out of step for good, so everything is encoded first.
        outcomes = self._outcomes or [_outcome_like(next_timestep)]
        timestep, *_ = [outcome.cast(next_timestep) for outcome in outcomes]
        timestep = timestep._replace(observation=self._observation.encode(timestep.observation))
        self._adder.add(self._action.encode(action), timestep, self._extras.encode(extras))
        self._outcomes = outcomes

    def reset(self, *arguments: object, **options: object) -> None:
        self._adder.reset(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._adder, name)

    def _check(self, table: TableInfo) -> None:
        """Acme writes by position, so a renamed leaf would land in another's column."""
        parts = table.signature._asdict()
        start = parts.get("start_of_episode")
        leading = () if start is None else start.shape or ()
        faults = []
        for field in (self._observation, self._action, self._extras):
            specs = columns_by_name(parts[field.name])
            own = list(columns_by_name(field.spec()))
            if list(specs) != own and sorted(specs) == sorted(own):
                cause = f"the table {table.name!r} has these leaves in another order."
                faults.append(Fault((field.name,), cause, _USE_THE_WRAPPER))
            if field.boxed and list(specs) == [("0",)]:
                specs = {(): specs["0",]}
            faults += disagreements(field.columns, table.name, specs, leading, (field.name,))
        raise_faults(faults)


def _is_acmes(signature: object) -> bool:
    return getattr(signature, "_fields", None) in (Step._fields, Transition._fields)


def _check_same_order(tables: list[TableInfo]) -> None:
    """Every table gets the same nest, and reads it by position."""
    for name in ("reward", "discount"):
        orders = {tuple(columns_by_name(getattr(table.signature, name))) for table in tables}
        if len(orders - {((),)}) > 1:
            cause = "the adder's tables differ in the names or the order of its leaves."
            raise tree_error((name,), cause, _USE_THE_WRAPPER)


def _outcome_of(signature: PyTree) -> _Feedback | None:
    """None if the signature leaves a shape open."""
    is_step = signature._fields == Step._fields
    leading = len(signature.start_of_episode.shape or ()) if is_step else 0
    specs = columns_by_name((signature.reward, signature.discount)).values()
    if any(spec.shape is None or None in spec.shape[leading:] for spec in specs):
        return None
    of_step = tree.map_structure(
        lambda spec: jax.ShapeDtypeStruct(spec.shape[leading:], spec.dtype),
        (signature.reward, signature.discount),
    )
    reward, discount = map(Numbers, ("reward", "discount"), of_step)
    return _Feedback(reward, discount, not is_step and len(reward.shapes) == len(discount.shapes))


def _outcome_like(timestep: dm_env.TimeStep) -> _Feedback:
    """With no signature to go by, the first step sets the form, as it does for reverb's writer."""
    reward = Numbers.like("reward", timestep.reward)
    return _Feedback(reward, Numbers.like("discount", timestep.discount))


def _tables_of(adder: adders.Adder) -> Iterator[tuple[Client, str, float]]:
    """How to find each table that `adder` writes to. Acme has no public way to ask."""
    if isinstance(adder, reverb_adders.ReverbAdder):
        timeout = check_timeout(adder._get_signature_timeout_ms / 1000)
        client = as_client(adder._client)
        yield from ((client, name, timeout) for name in adder._priority_fns)
    elif isinstance(adder, adders.ForkingAdder):
        for inner in adder._adders:
            yield from _tables_of(inner)
