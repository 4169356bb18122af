"""Walking, finding and editing leaves, and converting to dicts."""

import functools

import equinox as eqx
import jax
import numpy as np
import tree as dm_tree
from flax import serialization, traverse_util
from jax.tree_util import keystr, tree_flatten_with_path, tree_map_with_path

import treekit as tk
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import MODELS, leaves_100k, linen_state, make_leaves, step


@functools.cache
def dicts():
    return linen_state()["model"]


@functools.cache
def leaves_10k():
    return make_leaves(10_000)


def deep_300(depth=300):
    tree = {"bias": np.ones(2)}
    for _ in range(depth):
        tree = {"bias": np.ones(2), "kernel": np.ones(2), "next": tree}
    return tree


FOR_FLAX = (step, linen_state, dicts, leaves_10k, deep_300)
FOR_JAX = MODELS[1:]
ALL = (*FOR_FLAX, *FOR_JAX)


def unwaited(*calls):
    """The runner waits for a result's arrays, which would flatten it once more."""
    return tuple(lambda call=call: call() is None for call in calls)


def name_of(path):
    return keystr(path, simple=True, separator=".")


def wanted(tree):
    """A pattern, and the same test of one of JAX's paths."""
    key = "lidar" if tree is step() else "bias"
    entries = jax.tree_util.DictKey(key), jax.tree_util.GetAttrKey(key)
    return f"**.{key}", lambda path: any(entry in entries for entry in path[-2:])


def last_leaf(tree):
    return tree_flatten_with_path(tree)[0][-1][0]


@row("walk", "dm-tree's flatten_with_path", dicts, leaves_10k, leaves_100k, deep_300, at_least=1)
def _(tree):
    return lambda: len(list(tk.walk(tree))), lambda: len(dm_tree.flatten_with_path(tree))


@row("walk, keeping no node", "dm-tree's flatten_with_path", leaves_100k, at_least=1)
def _(tree):
    return lambda: sum(1 for _ in tk.walk(tree)), lambda: len(dm_tree.flatten_with_path(tree))


@row("walk, with paths", "tree.flatten_with_path", step, *MODELS)
def _(tree):
    return (
        lambda: len([node.path for node in tk.walk(tree) if node.is_leaf]),
        lambda: len(tree_flatten_with_path(tree)[0]),
    )


@row("Path, as a name", "keystr", step)
def _(tree):
    path, entries = next(iter(tk.select(tree, "**"))), tree_flatten_with_path(tree)[0][0][0]
    return lambda: str(path), lambda: name_of(entries)


@row("get", "a loop over the name's keys", step, linen_state, leaves_100k, deep_300)
def _(tree):
    name = name_of(last_leaf(tree))

    def follow():
        node = tree
        for key in name.split("."):
            if isinstance(node, dict):
                node = node[key]
            else:
                node = node[int(key)] if key.isdigit() else getattr(node, key)
        return node

    return unwaited(lambda: tk.get(tree, name), follow)


@row("replace", "map_with_path", *ALL)
def _(tree):
    place = last_leaf(tree)
    name = name_of(place)
    return unwaited(
        lambda: tk.replace(tree, {name: 0}),
        lambda: tree_map_with_path(lambda path, x: 0 if path == place else x, tree),
    )


@row("select", "flatten_with_path", *ALL)
def _(tree):
    pattern, test = wanted(tree)
    return unwaited(
        lambda: tk.select(tree, pattern),
        lambda: {path: x for path, x in tree_flatten_with_path(tree)[0] if test(path)},
    )


@row("mask", "map_with_path", *ALL)
def _(tree):
    pattern, test = wanted(tree)
    return unwaited(
        lambda: tk.mask(tree, pattern), lambda: tree_map_with_path(lambda p, _: test(p), tree)
    )


@row("mask, by is_inexact_array", "map_with_path", step, *MODELS)
def _(tree):
    return unwaited(
        lambda: tk.mask(tree, tk.is_inexact_array),
        lambda: tree_map_with_path(lambda _, x: eqx.is_inexact_array(x), tree),
    )


@row("mask, by a function", "map_with_path", step, *MODELS)
def _(tree):
    return unwaited(
        lambda: tk.mask(tree, lambda node: node.is_leaf and np.ndim(node.value) == 1),
        lambda: tree_map_with_path(lambda _, x: np.ndim(x) == 1, tree),
    )


@row("label", "map_with_path", *ALL)
def _(tree):
    pattern, test = wanted(tree)
    return unwaited(
        lambda: tk.label(tree, {"plain": pattern}, "decay"),
        lambda: tree_map_with_path(lambda p, _: "plain" if test(p) else "decay", tree),
    )


@row("update", "map_with_path", *ALL)
def _(tree):
    pattern, test = wanted(tree)
    return unwaited(
        lambda: tk.update(tree, pattern, id),
        lambda: tree_map_with_path(lambda p, x: id(x) if test(p) else x, tree),
    )


@row("to_builtins", "Flax's to_state_dict", *FOR_FLAX, leaves_100k, at_least=1)
def _(tree):
    return unwaited(lambda: tk.to_builtins(tree), lambda: serialization.to_state_dict(tree))


@row("from_builtins", "Flax's from_state_dict", *FOR_FLAX, at_least=1)
def _(tree):
    data, state = tk.to_builtins(tree), serialization.to_state_dict(tree)
    return unwaited(
        lambda: tk.from_builtins(data, tree), lambda: serialization.from_state_dict(tree, state)
    )


def flax_flat(tree):
    state = tree if tree is dicts() else serialization.to_state_dict(tree)
    return traverse_util.flatten_dict(state, keep_empty_nodes=True, sep=".")


@row("to_flat", "Flax's flatten_dict", *FOR_FLAX, at_least=1)
def _(tree):
    return unwaited(lambda: tk.to_flat(tree), lambda: flax_flat(tree))


@row("from_flat", "Flax's unflatten_dict", *FOR_FLAX, leaves_100k, at_least=1)
def _(tree):
    def restore():
        state = traverse_util.unflatten_dict(theirs, sep=".")
        return state if tree is dicts() else serialization.from_state_dict(tree, state)

    ours, theirs = tk.to_flat(tree), flax_flat(tree)
    return unwaited(lambda: tk.from_flat(ours, tree), restore)


def jax_flat(tree):
    return {name_of(path): x for path, x in tree_flatten_with_path(tree)[0]}


@row("to_flat", "flatten_with_path", *FOR_JAX, at_least=1)
def _(tree):
    return unwaited(lambda: tk.to_flat(tree), lambda: jax_flat(tree))


@row("to_builtins", "flatten_with_path, into a flat dict", *FOR_JAX, at_least=1)
def _(tree):
    return unwaited(lambda: tk.to_builtins(tree), lambda: jax_flat(tree))


@row("from_flat", "map_with_path", *FOR_JAX, at_least=1)
def _(tree):
    flat = tk.to_flat(tree)
    return unwaited(
        lambda: tk.from_flat(flat, tree),
        lambda: tree_map_with_path(lambda path, _: flat[name_of(path)], tree),
    )


@row("from_builtins", "map_with_path, from a flat dict", *FOR_JAX, at_least=1)
def _(tree):
    data, flat = tk.to_builtins(tree), tk.to_flat(tree)
    return unwaited(
        lambda: tk.from_builtins(data, tree),
        lambda: tree_map_with_path(lambda path, _: flat[name_of(path)], tree),
    )
