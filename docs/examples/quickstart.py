"""A dataclass state, walked, converted to builtins and back, and ravelled."""

import dataclasses

import jax
import jax.numpy as jnp

import treekit as tk


@dataclasses.dataclass
class State:
    params: dict[str, jax.Array]
    step: jax.Array


state = State({"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.zeros(3)}, step=jnp.int32(7))

print("Every node:")
for node in tk.walk(state):
    print(" ", node)

data = tk.to_builtins(state)
print("As builtins:", jax.tree.map(jnp.shape, data))
tk.assert_same(tk.from_builtins(data, like=state), state)

flat, layout = tk.ravel(state)
print("As one vector:", flat)
tk.assert_same(layout.unravel(flat), state)
print("Both came back exactly.")
