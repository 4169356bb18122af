"""`open`, `load`, `save`, `convert` and `export`. Each step maps one lazy checkpoint to another."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike
from typing_extensions import TypeVar

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.selection import Selector
from treekit.checkpoint.formats import FORMATS
from treekit.checkpoint.model.entry import At, Checkpoint, at_name, unreadable_faults
from treekit.checkpoint.pretrained.export import SHARD_SIZE, plan_export
from treekit.checkpoint.pretrained.opened import OpenedCheckpoint
from treekit.checkpoint.reading.fit import fail_on_its_hosts, fit, read, read_builtins
from treekit.checkpoint.reading.from_tree import from_tree
from treekit.checkpoint.reading.locate import is_path, open_source
from treekit.checkpoint.reading.match import as_like, match
from treekit.checkpoint.reading.own_nodes import holds_fused, load_fused, with_sealed_offsets
from treekit.checkpoint.reading.transform import is_nothing, transform
from treekit.checkpoint.rules.rules import RulesLike, as_rules
from treekit.checkpoint.storage.limits import StrPath
from treekit.checkpoint.storage.stores import check_options
from treekit.checkpoint.storage.url import StorageOptions, location
from treekit.checkpoint.writing.convert import converted
from treekit.checkpoint.writing.write import Target, write

T = TypeVar("T", default=Any)


def open(
    path: StrPath, *, at: At = None, storage_options: StorageOptions = None
) -> OpenedCheckpoint:
    """A checkpoint's names, each with a `shape`, a `dtype` and `read()`. It reads no data.

    >>> tk.checkpoint.save("opened.npz", {"dense": {"w": np.ones((2, 3), np.float32)}})
    >>> entry = tk.checkpoint.open("opened.npz")["dense.w"]
    >>> entry.shape, entry.dtype, float(entry.read().sum())
    ((2, 3), dtype('float32'), 6.0)

    `path` is a file, a shard index, a model's folder, or an Orbax run, step or item. It may be
    a URL such as `hf://openai-community/gpt2`, whose file system is given `storage_options`. `at`
    opens only the part under that name, such as `"state.params"`.
    """
    return OpenedCheckpoint.of(open_source(location(path, storage_options), at))


def load(
    path: object,
    like: T | None = None,
    rules: RulesLike = None,
    keep: Selector = (),
    skip: Selector = (),
    cast: bool = False,
    *,
    registry: str = "auto",
    at: At = None,
    storage_options: StorageOptions = None,
) -> T:
    """Read a checkpoint into a tree like `like`, matching by name; or, without it, as builtins.

    >>> tk.checkpoint.save("loaded.npz", {"body": np.ones(2, np.float32), "old_head": np.ones(9)})
    >>> like = {"body": jnp.zeros(2), "head": jnp.zeros(1)}
    >>> tk.checkpoint.load("loaded.npz", like, keep="head", skip="old_head")
    {'body': Array([1., 1.], dtype=float32), 'head': Array([0.], dtype=float32)}

    Each leaf gets the kind, dtype and sharding that `like` has. A name that only one side has is
    an error, unless `keep` or `skip` picks it.

    Args:
        path: A path or URL; or a tree in memory, such as a PyTorch `state_dict`, which may hold
            opened checkpoints. Its arrays that need no change are used as they are, not copied.
        like: The tree to fill, or its `jax.eval_shape`.
        rules: `Rules`, a list of `Rule`, or the path of a rule file.
        keep: Patterns of leaves to take from `like`.
        skip: Patterns of names to leave unread.
        cast: Allow floats to be rounded to a narrower dtype.
        registry: Which library's pytree registry opens `like`.
        at: Read only the part under this name, such as `"state.params"`. It applies before
            `skip` and `rules`.
        storage_options: Options for a URL's fsspec file system, such as credentials.
    """
    if like is None and not is_nothing(keep):
        raise tree_error(None, "keep takes leaves from `like`, and there is none.", "Pass like=.")
    if is_path(like) and not is_path(path):
        cause = f"expected a path, got {type(path).__name__}."
        raise tree_error(None, cause, "The path comes first, as in load(path, like).")
    faults: list[Fault] = []
    wanted = None if like is None else as_like(like, registry, keep, faults)
    with fail_on_its_hosts(wanted):
        if wanted is not None and holds_fused(wanted.structure):
            whole = open_source(path, None, storage_options, registry)
            again = functools.partial(load, whole, registry=registry, at=at)
            return load_fused(wanted, whole, lambda x: again(x, rules, keep, skip, cast))  # type: ignore[no-any-return]
        source = open_source(path, at, storage_options, registry)
        applied = transform(source, rules, skip, wanted, faults)
        if wanted is None:
            raise_faults(faults + unreadable_faults(applied.result))
            return read_builtins(applied.result)  # type: ignore[no-any-return]
        pairs = match(applied, wanted, at_name(at), faults)
        plan = fit(pairs, cast, faults)
        raise_faults(faults)  # All of them at once, and no data has been read.
        leaves = with_sealed_offsets(structure := wanted.structure, read(plan))
    return structure.unflatten(structure.updated(wanted.leaves, leaves))  # type: ignore[no-any-return]


def save(
    path: StrPath,
    tree: object,
    format: str | None = None,
    overwrite: bool = False,
    *,
    skip: Selector = (),
    registry: str = "auto",
    storage_options: StorageOptions = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the leaves of any pytree under their names. It is written whole, or not at all.

    >>> tk.checkpoint.save("saved.safetensors", {"w": jnp.ones(2), "step": 3, "pair": (1.5, None)})
    >>> tk.checkpoint.load("saved.safetensors")
    {'pair': (1.5, None), 'step': 3, 'w': array([1., 1.], dtype=float32)}

    `path` is a local path, or a URL such as `s3://bucket/model.safetensors`, whose file system is
    given `storage_options`. The suffix picks the format, and none means Orbax.

    `max_shard_size`, in bytes or as text such as `"5GB"`, splits a safetensors file into shards as
    transformers does. `metadata` is text to store beside the arrays.

    `skip` has patterns of what to leave out, because it can't or needn't be stored. Classes, static
    fields and functions are code: `load` takes them from `like`, and checks the arrays in them.
    """
    target = Target.of(path, format, overwrite, storage_options, max_shard_size, metadata)
    with target.fail_on_all_hosts():
        checkpoint = from_tree(tree, registry, skip)
        raise_faults(unreadable_faults(checkpoint))
        write(FORMATS[target.format].order(checkpoint, tree), target)


def convert(
    source: object,
    target: StrPath,
    rules: RulesLike = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    overwrite: bool = False,
    *,
    at: At = None,
    skip: Selector = (),
    like: object = None,
    storage_options: StorageOptions = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Stream a checkpoint into another format, through `rules`, casting its floats to `dtype`.

    >>> tk.checkpoint.save("before.npz", {"fc.weight": np.ones((3, 2), np.float32)})
    >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
    >>> tk.checkpoint.convert("before.npz", "after.msgpack", [rule], dtype="bfloat16")
    >>> dict(tk.checkpoint.open("after.msgpack"))
    {'dense.kernel': <bfloat16[2,3]>}

    Args:
        source: A path or URL; or a tree in memory, which may hold opened checkpoints.
        target: A path or URL. It is written whole, or not at all.
        rules: `Rules`, a list of `Rule`, or the path of a rule file.
        dtype: The dtype for every float array, but those that a rule gives a `dtype`.
        format: The target's format, in place of the one that its suffix names.
        overwrite: Replace a checkpoint that is at `target`.
        at: Convert only the part under this name. It applies before `skip` and `rules`.
        skip: Patterns of names to leave out.
        like: The tree that Flax, Orbax or Equinox will restore from the target, or its
            `jax.eval_shape`. The target gets its containers, which the source may not know.
        storage_options: Options for a URL's fsspec file system, such as credentials.
        max_shard_size: Split a safetensors file into shards of at most this many bytes, or of a
            size such as `"5GB"`, as transformers does.
        metadata: Text to store beside the arrays, on top of the source's own.
    """
    check_options(storage_options, source, target)
    destination = Target.of(target, format, overwrite, storage_options, max_shard_size, metadata)
    with destination.fail_on_all_hosts():
        opened = open_source(source, at, storage_options)
        applied = converted(
            opened, destination.format, as_rules(rules), dtype, skip, like, at_name(at)
        )
        write(applied.result, destination)


def export(
    source: object,
    target: StrPath,
    base: StrPath | Checkpoint,
    rules: RulesLike = None,
    *,
    lora_alpha: float | None = None,
    dtype: DTypeLike | None = None,
    keep: Selector = (),
    skip: Selector = (),
    at: At = None,
    overwrite: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    storage_options: StorageOptions = None,
) -> None:
    """Write a folder that `from_pretrained` loads: a model for transformers, or a LoRA for peft.

    >>> import json, pathlib
    >>> tk.checkpoint.save("original/model.safetensors", {"fc.weight": np.ones((3, 2), "f2")})
    >>> _ = pathlib.Path("original/config.json").write_text('{"dtype": "float16"}')
    >>> rule = tk.checkpoint.Rule("dense.kernel", "fc.weight", rearrange="i o -> o i")
    >>> tk.checkpoint.export({"dense": {"kernel": jnp.ones((2, 3))}}, "trained", "original", rule)
    >>> json.loads(pathlib.Path("trained/config.json").read_text())
    {'dtype': 'float32'}

    A model gets the base's config and tokenizer. A tree of `lora_a` and `lora_b` matrices becomes
    an adapter, through the same rules as the weights that it adapts.

    Args:
        source: A tree in memory, an opened checkpoint, or a path or URL.
        target: The folder to write, or its URL. It is written whole, or not at all.
        base: The folder or URL of the model that `source` is a version of, or an adapter for.
            Names and shapes must be its own.
        rules: From the source's names to the base's, such as `port.rules.inverse()`.
        lora_alpha: For layers that add `lora_alpha / rank * (x @ lora_a @ lora_b)`. Leave it out
            for those that add the product unscaled, as `nnx.LoRA` and `nnx.LoRALinear` do.
        dtype: The dtype for every float array. By default they stay as they are.
        keep: Patterns of the base's names to take from it, such as a frozen vision tower's.
        skip: Patterns of names to leave out.
        at: Export only the part under this name. It applies before `skip` and `rules`.
        overwrite: Replace a model or an adapter that is at `target`.
        max_shard_size: The most bytes in one file of a model, or a size such as `"5GB"`.
        storage_options: Options for a URL's fsspec file system, such as credentials.
    """
    check_options(storage_options, source, target, base)
    plan = plan_export(
        open_source(source, at, storage_options),
        location(target, storage_options),
        open_source(base, None, storage_options),
        as_rules(rules),
        lora_alpha=lora_alpha,
        dtype=dtype,
        keep=keep,
        skip=skip,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    write(plan.weights, plan.target, beside=plan.files)
