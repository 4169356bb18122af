"""What treekit 0.2.0 stored of a `Fused`, when JAX saw its buffers. Run it with that version.

python tests/fuse/make_stored.py tests/fuse/stored
"""

import pathlib
import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import treekit as tk


def params(start=0):
    """Two buffers, and a lone leaf whose name sorts between theirs and the other lone leaf's."""
    values = np.arange(start, start + 12, dtype=np.float32)
    return jax.device_put(
        {
            "a": {"bias": values[:2], "kernel": values[2:6].reshape(2, 2)},
            "b": {"bias": values[6:8], "kernel": values[8:].reshape(2, 2)},
            "counts": [np.int32(start + 1), np.array([start + 2, start + 3], np.int32)],
            "alone": np.full(3, start + 0.5, np.float16),
            "table": np.full(2, start + 7, np.uint8),
        }
    )


def state(convert, start=0):
    tree = params(start)
    moments = {name: tree[name] for name in "ab"}
    trace = optax.TraceState(convert(jax.tree.map(jnp.negative, moments)))
    return {"params": convert(tree), "optimiser": trace, "step": jnp.int32(start + 9)}


if __name__ == "__main__":
    import orbax.checkpoint as ocp

    folder, fused = pathlib.Path(sys.argv[1]).absolute(), state(tk.fuse)
    codec, (flat, layout) = tk.Codec(fused), tk.ravel(fused)
    buffer, byte_layout = tk.ravel_bytes(fused)
    stored = {
        "fused": tk.fuse(jax.device_get(params()) | {"activation": abs, "rate": 0.5}),
        "codec": (codec, codec.encode(fused)),
        "layout": (layout, np.asarray(flat)),
        "byte layout": (byte_layout, np.asarray(buffer)),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored, 4))
    for name, tree in {"state": fused, "params": fused["params"]}.items():
        eqx.tree_serialise_leaves(folder / f"{name}.eqx", tree)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / name, tree)
    tk.checkpoint.save(folder / "state.safetensors", fused)
