"""A dm_env that speaks builtins, around one that speaks the user's classes."""

from __future__ import annotations

from typing import Any

import dm_env

from treekit._convert.builtins import to_builtins
from treekit._reverb.acme.fields import Field, cast_numbers
from treekit._reverb.signatures import columns_by_name


class Environment(dm_env.Environment):  # type: ignore[misc]
    def __init__(self, environment: Any, observation: Field, action: Field) -> None:
        self.environment = environment
        self._observation, self._action = observation, action
        self._observation_spec = observation.spec(environment.observation_spec())
        self._action_spec = action.spec(environment.action_spec())
        self._reward_dtypes = _dtypes(self.reward_spec())
        self._discount_dtypes = _dtypes(self.discount_spec())

    def reset(self) -> Any:
        return self._encode(self.environment.reset())

    def step(self, action: Any) -> Any:
        return self._encode(self.environment.step(self._action.restore(action)))

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def reward_spec(self) -> Any:
        return to_builtins(self.environment.reward_spec())

    def discount_spec(self) -> Any:
        return to_builtins(self.environment.discount_spec())

    def close(self) -> None:
        self.environment.close()

    def __getattr__(self, name: str) -> Any:
        """Acme's wrappers and observers reach through to `render`, `physics` and the like."""
        if name.startswith("__") or name == "environment":
            raise AttributeError(name)
        return getattr(self.environment, name)

    def _encode(self, timestep: Any) -> Any:
        return timestep._replace(
            observation=self._observation.encode(timestep.observation),
            reward=cast_numbers("reward", timestep.reward, self._reward_dtypes),
            discount=cast_numbers("discount", timestep.discount, self._discount_dtypes),
        )


def _dtypes(spec: Any) -> dict[tuple[str, ...], Any]:
    return {name: leaf.dtype for name, leaf in columns_by_name(spec).items()}
