"""A tree kept in a few buffers (`fused`), and the `jit` that computes on them (`jit`).

`form` is what JAX sees of a `Fused`, and `packing` says which leaves share a buffer. Buffers enter
and leave `jax.jit` in a `crossing`. There `step` traces the function into a `program`, `schedule`
finds the operations that can run as one, `carries` does so across loops, and `rewrite` runs them.
`stored` opens what 0.2.0 wrote.
"""
