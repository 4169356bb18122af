"""Saving, loading and converting checkpoints; rules; and `infer`.

A peer that writes a file also syncs it and renames it into place, as treekit does.
"""

import contextlib
import difflib
import functools
import os
import pathlib
import re
import tempfile
import tomllib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import serialization
from scipy.optimize import linear_sum_assignment

from tests.benchmarks.bench_infer import decoder
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import TREES, jax_100mb, linen_state, numpy_100mb, step
from treekit import checkpoint as ck


def named(tree):
    pairs, treedef = jax.tree.flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}, treedef


def arrays_of(tree):
    return {name: np.asarray(x) for name, x in named(tree)[0].items() if eqx.is_array_like(x)}


def filled(like, arrays):
    def fit(new, old):
        assert new.shape == np.shape(old)
        return jax.device_put(new) if isinstance(old, jax.Array) else new

    leaves, treedef = named(like)
    return treedef.unflatten(fit(arrays[n], x) if n in arrays else x for n, x in leaves.items())


def save_orbax(path, tree):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree, force=True)


def load_orbax(path, like):
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer().restore(path, like)


def save_torch(path, tree):
    import torch

    torch.save({name: torch.tensor(x) for name, x in arrays_of(tree).items()}, path)


def load_torch(path, like):
    import torch

    return filled(like, {name: x.numpy() for name, x in torch.load(path).items()})


def load_msgpack(path, like):
    def place(new, old):
        return jax.device_put(new) if isinstance(old, jax.Array) else new

    return jax.tree.map(place, serialization.from_bytes(like, path.read_bytes()), like)


# For each suffix: the library, and how it saves a tree and loads one like it.
PEERS = {
    ".safetensors": (
        "safetensors",
        lambda path, tree: safetensors.numpy.save_file(arrays_of(tree), path),
        lambda path, like: filled(like, safetensors.numpy.load_file(path)),
    ),
    ".npz": (
        "NumPy",
        lambda path, tree: np.savez(path, **arrays_of(tree)),
        lambda path, like: filled(like, np.load(path)),
    ),
    ".msgpack": ("Flax", lambda path, x: path.write_bytes(serialization.to_bytes(x)), load_msgpack),
    ".eqx": ("Equinox", eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves),
    ".pt": ("PyTorch", save_torch, load_torch),
    "": ("Orbax", save_orbax, load_orbax),
}


def save_safely(path, tree):
    save = PEERS[path.suffix][1]
    if not path.suffix:
        return save(path, tree)  # Orbax renames for itself.
    save(staged := path.with_stem("staged"), tree)
    for synced in (staged, path.parent):
        os.fsync(descriptor := os.open(synced, os.O_RDONLY))
        os.close(descriptor)
        if synced == staged:
            os.replace(staged, path)


def with_files(prepare, suffix=".safetensors"):
    """`prepare` gets the tree, a file of it that treekit wrote, and one that the peer wrote."""

    @contextlib.contextmanager
    @functools.wraps(prepare)
    def calls(tree):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = (pathlib.Path(folder, name + suffix) for name in ("ours", "theirs"))
            ck.save(ours, tree)
            save_safely(theirs, tree)
            yield prepare(tree, ours, theirs)

    return calls


def saving(tree, ours, theirs):
    return lambda: ck.save(ours, tree, overwrite=True), lambda: save_safely(theirs, tree)


def loading(tree, ours, theirs):
    return lambda: ck.load(ours, tree), lambda: PEERS[theirs.suffix][2](theirs, tree)


for suffix, (library, *_) in PEERS.items():
    inputs = (*TREES, jax_100mb) if suffix == ".safetensors" else (step, linen_state, jax_100mb)
    row(f"checkpoint.save, {suffix or 'Orbax'}", library, *inputs)(with_files(saving, suffix))
    row(f"checkpoint.load, like, {suffix or 'Orbax'}", library, *inputs)(
        with_files(loading, suffix)
    )


@row("checkpoint.load, builtins", "load_file, nested", *TREES[:2], TREES[-1], numpy_100mb)
@with_files
def _(tree, ours, theirs):
    def peer():
        root = {}
        for name, array in safetensors.numpy.load_file(theirs).items():
            *keys, last = name.split(".")
            functools.reduce(lambda node, key: node.setdefault(key, {}), keys, root)[last] = array
        return root

    return lambda: ck.load(ours), peer


@row("checkpoint.open", "safe_open", *TREES[:2], TREES[-1])
@with_files
def _(tree, ours, theirs):
    def peer():
        with safetensors.safe_open(theirs, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return len({name: (x.get_shape(), x.get_dtype()) for name, x in slices.items()})

    return lambda: len({name: (x.shape, x.dtype) for name, x in ck.open(theirs).items()}), peer


@row("checkpoint.convert, to bfloat16", "load_file, save_file", linen_state, numpy_100mb)
@with_files
def _(tree, ours, theirs):
    def peer():
        arrays = safetensors.numpy.load_file(theirs).items()
        save_safely(ours, {n: x.astype(jnp.bfloat16) if x.ndim else x for n, x in arrays})

    return lambda: ck.convert(theirs, ours, dtype="bfloat16", overwrite=True), peer


def state_dict(depth):
    shapes = decoder(depth, 8, "torch")
    return {name: np.zeros(struct.shape, np.float32) for name, struct in shapes.items()}


def weights_400():
    return state_dict(13)


@row("checkpoint.Rule, applied", "re.sub, .T.copy()", weights_400)
def _(weights):
    rules = ck.Rules(
        [
            ck.Rule("model.layers.{n}.{x}_layernorm.weight", "h.{n}.{x}.scale"),
            ck.Rule("model.layers.{n}.{**p}.weight", "h.{n}.{**p}.kernel", rearrange="o i -> i o"),
        ]
    )

    def peer():
        result = {}
        for name, array in weights.items():
            name = re.sub(r"^model\.layers\.(\d+)\.", r"h.\1.", name)
            name, is_norm = re.subn(r"_layernorm\.weight$", ".scale", name)
            result[re.sub(r"\.weight$", ".kernel", name)] = array if is_norm else array.T.copy()
        return result

    return lambda: ck.load(weights, rules=rules), peer


def rules_30():
    flip = {"rearrange": "o i -> i o"}
    return ck.Rules(ck.Rule(f"h.{{n}}.fc{k}.w", f"b.{{n}}.d{k}.kernel", **flip) for k in range(30))


@row("checkpoint.Rules.from_file", "tomllib, re.compile", rules_30)
@contextlib.contextmanager
def _(rules):
    def peer():
        tables = tomllib.loads(path.read_text())["rule"]
        return [re.compile(re.escape(x["source"]).replace(r"\{n\}", "(.*)")) for x in tables]

    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "rules.toml")).write_text(rules.to_toml())
        yield lambda: ck.Rules.from_file(path), peer


@row("checkpoint.Rules.inverse", "the reversed rules, written out", rules_30)
def _(rules):
    def peer():
        return ck.Rules(ck.Rule(x.target, x.source, rearrange="i o -> o i") for x in rules)

    return rules.inverse, peer


@row("checkpoint.Rules.then", "Rules of both", rules_30)
def _(rules):
    return lambda: rules.then(rules), lambda: ck.Rules([*rules, *rules])


@row("checkpoint.Rules.to_toml", "a line for each key", rules_30)
def _(rules):
    def peer():
        lines = ([f"{k} = {v!r}\n" for k, v in vars(x).items() if v] for x in rules)
        return "\n".join("[[rule]]\n" + "".join(each) for each in lines)

    return rules.to_toml, peer


@row("checkpoint.infer", "difflib, linear_sum_assignment", weights_400)
def _(weights):
    like = decoder(13, 8, "linen")

    def distance(old, new):
        if weights[old].shape[::-1] != like[new].shape:
            return 9
        return -difflib.SequenceMatcher(None, old, new).quick_ratio()

    def peer():
        return linear_sum_assignment([[distance(old, new) for new in like] for old in weights])

    return lambda: ck.infer(weights, like), peer
