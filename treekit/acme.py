"""Your own classes through Acme's environments, adders and datasets."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import tree

from treekit._convert.codec import Codec
from treekit._core.dtypes import PyTree
from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import is_array, show_leaf
from treekit._reverb.acme.adder import Adder, Step, Transition
from treekit._reverb.acme.environment import Environment
from treekit._reverb.acme.fields import Field

if TYPE_CHECKING:
    import dm_env
    from acme import adders

__all__ = ["Adapter"]


class Adapter:
    """Lets an Acme actor keep its observations, actions and extras in your own classes.

    >>> import dataclasses
    >>> Memory = dataclasses.make_dataclass("Memory", ["hidden"])
    >>> adapter = tk.acme.Adapter(observation=np.zeros(3), action=0, extras=Memory(jnp.zeros(8)))
    >>> adapter.extras_spec
    {'hidden': Array(shape=(8,), dtype=dtype('float32'), name=None)}

    Acme sees dicts and tuples of NumPy arrays, and `decode` gives your classes back. Each argument
    is an example, dm_env specs, or a `Codec`.
    """

    def __init__(
        self, observation: PyTree, action: PyTree, extras: PyTree = (), *, registry: str = "auto"
    ) -> None:
        self._observation = Field("observation", observation, registry)
        self._action = Field("action", action, registry)
        self._extras = Field("extras", extras, registry)
        raise_faults(
            self._observation.unstorable() + self._action.unstorable() + self._extras.unstorable()
        )

    @property
    def observation(self) -> Codec:
        """The `Codec` of an observation."""
        return self._observation.codec

    @property
    def action(self) -> Codec:
        """The `Codec` of an action."""
        return self._action.codec

    @property
    def extras(self) -> Codec:
        """The `Codec` of one step's extras."""
        return self._extras.codec

    @property
    def extras_spec(self) -> PyTree:
        """The specs of the extras. Pass it as the second argument of an adder's `signature`."""
        return self._extras.spec()

    def environment(self, env: dm_env.Environment) -> dm_env.Environment:
        """Wrap `env` so that its observations, actions and specs are dicts and tuples.

        Rewards and discounts must match their specs by name and shape, and are cast to their
        dtypes. The wrapper's `step` takes your classes too.
        """
        return Environment(env, self._observation, self._action)

    def adder(self, adder: adders.Adder) -> adders.Adder:
        """Wrap one of Acme's adders so that it takes your classes, as well as dicts and tuples.

        If a step is refused, no part of it reaches the adder.
        """
        return Adder(adder, self._observation, self._action, self._extras)

    def decode(self, data: PyTree) -> PyTree:
        """Turn a sample's `data` into Acme's `Transition` or `Step`, holding your classes.

        It takes NumPy, JAX and TensorFlow arrays with any leading axes, and works under `jit`.
        Without x64, `jit` cuts 64-bit leaves to 32 bits before this sees them: decode outside it.
        """
        fields = getattr(data, "_fields", None)
        cls = next((cls for cls in (Transition, Step) if cls._fields == fields), None)
        if cls is None:
            raise tree_error(
                None,
                f"This is {show_leaf(data)}, not a Transition or a Step of Acme's.",
                "Pass sample.data, from a table whose signature an adder made.",
            )
        own = {field.name: field for field in (self._observation, self._action, self._extras)}
        own["next_observation"] = self._observation
        return cls._make(
            own[name].decode(value, name) if name in own else tree.map_structure(_array, value)
            for name, value in zip(cls._fields, data)
        )


def _array(value: object) -> object:
    return value if is_array(value) else np.asarray(value)
