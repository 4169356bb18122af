"""A tree as one vector (`layout`), or as a few buffers (`fused`).

A `Layout` is a structure, the `segments` that its leaves take, and the `rest` that stay out.
`to_vector` and `to_leaves` check their input, ask `losses` about the casts, and hand the work to
one of three executors: `host`, `device` or `traced`. `strategy` chooses between the first two.
"""
