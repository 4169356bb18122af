"""A dm_env that speaks builtins, around one that speaks the user's classes."""

from __future__ import annotations

from typing import Any

import dm_env

from treekit._convert.builtins import to_builtins
from treekit._core.dtypes import PyTree
from treekit._reverb.acme.fields import Field
from treekit._reverb.acme.rewards import Numbers


class Environment(dm_env.Environment):  # type: ignore[misc]
    def __init__(self, environment: dm_env.Environment, observation: Field, action: Field) -> None:
        self.environment = environment
        self._observation, self._action = observation, action
        self._observation_spec = observation.spec(environment.observation_spec())
        self._action_spec = action.spec(environment.action_spec())
        self._reward = Numbers("reward", self.reward_spec())
        self._discount = Numbers("discount", self.discount_spec())

    def reset(self) -> dm_env.TimeStep:
        return self._encode(self.environment.reset())

    def step(self, action: PyTree) -> dm_env.TimeStep:
        return self._encode(self.environment.step(self._action.restore(action)))

    def observation_spec(self) -> PyTree:
        return self._observation_spec

    def action_spec(self) -> PyTree:
        return self._action_spec

    def reward_spec(self) -> PyTree:
        return to_builtins(self.environment.reward_spec())

    def discount_spec(self) -> PyTree:
        return to_builtins(self.environment.discount_spec())

    def close(self) -> None:
        self.environment.close()

    def __getattr__(self, name: str) -> Any:
        """Acme's wrappers and observers reach through to `render`, `physics` and the like."""
        if name.startswith("__") or name == "environment":
            raise AttributeError(name)
        return getattr(self.environment, name)

    def _encode(self, timestep: dm_env.TimeStep) -> dm_env.TimeStep:
        reward, discount = timestep.reward, timestep.discount
        if not timestep.first():
            reward, discount = self._reward.cast(reward), self._discount.cast_or_fill(discount)
        else:
            # These mean nothing yet. Most environments give None, and some a plain number.
            reward = None if reward is None else self._reward.cast_or_fill(reward)
            discount = None if discount is None else self._discount.cast_or_fill(discount)
        observation = self._observation.encode(timestep.observation)
        return timestep._replace(observation=observation, reward=reward, discount=discount)
