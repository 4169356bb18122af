"""A tree as one vector.

A `Layout` is a structure and the `segments` that its leaves take. `transfer` checks its input, asks
`losses` about the casts, and hands the work to one of three executors: `host`, `device` or
`traced`. `placement` says where the host can serve.
"""
