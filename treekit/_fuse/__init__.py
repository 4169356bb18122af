"""A tree kept in a few buffers (`fused`), and the `jit` that computes on them (`jit`).

`form` is what JAX sees of a `Fused`, and `packing` says which leaves share a buffer. `jit` traces
a step into a `program`, `schedule` finds the operations that can run as one, and `rewrite` runs
them. `stored` opens what 0.2.0 wrote.
"""
