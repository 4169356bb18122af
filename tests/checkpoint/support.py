"""Trees, comparisons and hand-made files for the checkpoint tests."""

import itertools
import json
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk

FORMATS = {
    "safetensors": ".safetensors",
    "orbax": "",
    "msgpack": ".msgpack",
    "npz": ".npz",
    "eqx": ".eqx",
}
every_suffix = pytest.mark.parametrize("suffix", FORMATS.values(), ids=FORMATS)
convertible_suffix = pytest.mark.parametrize(
    "suffix", list(FORMATS.values())[:4], ids=list(FORMATS)[:4]
)


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def awkward_tree():
    """All that some format can't hold. The stored fixtures are of this tree: never change it."""
    return {
        "half": ramp(2, 3, dtype=jnp.bfloat16),
        "eighth": ramp(3, dtype=jnp.float8_e4m3fn),
        "nibbles": np.array([-8, 7]).astype(jnp.int4),
        "wide": np.array([2**40 + 1]),
        "complex": np.array([1 + 2j]),
        "empty": np.zeros((0, 3), np.float32),
        "key": jax.random.wrap_key_data(np.array([[1, 2], [3, 4]], np.uint32)),
        "numbers": (True, 3, 0.1, 1j, 2**100),
        "text": ["relu", b"\x00\xff"],
        "by_int": {2: np.array(-0.0, np.float32), 10: None},
        "dotted.name": np.array([np.nan, np.inf], np.float16),
        "leafless": ((), [], {}),
    }


def assert_identical(got, want):
    """The same containers, kinds of leaf, dtypes and bits. It uses nothing of treekit's."""
    if isinstance(want, dict):
        assert type(got) is dict
        assert {(type(key), key) for key in got} == {(type(key), key) for key in want}
        for key in want:
            assert_identical(got[key], want[key])
    elif isinstance(want, list | tuple):
        assert (type(got), len(got)) == (type(want), len(want))
        for pair in zip(got, want):
            assert_identical(*pair)
    elif isinstance(want, np.ndarray | np.generic | jax.Array):
        assert type(got) is type(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if isinstance(want, jax.Array) and jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        if "int4" in want.dtype.name:
            got, want = got.astype(np.int8), want.astype(np.int8)
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
    else:
        assert (type(got), repr(got)) == (type(want), repr(want))


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_identical(jax.tree.leaves(got), jax.tree.leaves(want))


def refusal(function, *arguments, **options):
    with pytest.raises(tk.TreeError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def killed_at(step, events, function):
    """Call `function` in a fork, killed at that step among audit `events`. False if it ends."""
    if not (child := os.fork()):
        left = itertools.count(step, -1)

        def hook(event, _):
            if event.startswith(events) and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        function()
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def write_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def field(begin, end, shape=None, dtype="U8"):
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_shards(folder, shards, index="model.safetensors.index.json"):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    homes = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        homes.update(dict.fromkeys(tensors, name))
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder / index
