"""Results never change afterwards, layouts are shared safely, and caches stay small."""

import concurrent.futures
import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.ravel.strategies import forced
from tests.support import on_cpu
from tests.trees import contents
from treekit._core.dtypes import aligned_empty
from treekit._ravel import host, traced

SIZES = [16, 2**19]  # either side of the size at which the host changes its method


def aligned_ones(size):
    array = aligned_empty((size,), np.dtype(np.float32))
    array[:] = 1
    return array


@contextlib.contextmanager
def compilations():
    events, listening = [], [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: listening and "backend_compile" in name and events.append(name)
    )
    yield events
    listening.clear()


@pytest.mark.parametrize("size", SIZES)
def test_writing_to_numpy_memory_changes_no_jax_result(size, strategy):
    layout = tk.Layout([jnp.ones(size), jnp.ones(size)])
    vector, leaf = aligned_ones(2 * size), aligned_ones(size)
    results = [
        *layout(vector),
        *jax.block_until_ready(layout(jax.device_put(vector))),
        layout.ravel([leaf, leaf]),
        tk.Layout(jnp.ones(size)).ravel(leaf),
        *tk.ravel_bytes([jnp.ones(size)])[1](leaf.view(np.uint8)),
    ]
    vector[:] = leaf[:] = 7
    layout(layout.ravel(layout(vector)))
    assert all((result == 1).all() for result in results)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("leaves", [1, 2])
def test_donation_changes_no_other_result(size, leaves, strategy):
    overwrite = jax.jit(lambda tree: jax.tree.map(lambda x: x + 7, tree), donate_argnums=0)
    tree = [jnp.ones(size) + 0 for _ in range(leaves)]
    flat, layout = tk.ravel(tree)
    overwrite(tree)
    first, second = layout(flat), layout(flat)
    overwrite(first)
    assert (flat == 1).all()
    overwrite(flat)
    assert all((leaf == 1).all() for leaf in second)


def test_a_deleted_leaf_is_named(strategy):
    tree = {"a": jnp.ones(2), "b": jnp.ones(2)}
    tree["b"].delete()
    with pytest.raises(tk.TreeError, match="b: this array was donated"):
        tk.ravel(tree)


def test_threads_share_a_layout_while_it_starts_compiling():
    layout = tk.Layout({"a": jnp.ones((5, 7)), "n": jnp.int32(0)})

    def work(number):
        flat = np.full(36, number, np.float32)
        return contents(layout.ravel(layout(flat))) == contents(flat)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(600)))


@pytest.mark.cpu
def test_first_calls_compile_nothing_and_a_long_loop_compiles_three_programs():
    tree = jax.device_put([np.ones((11, 3), np.float32)] * 4)
    with compilations() as events:
        flat, layout = tk.ravel(tree)
        layout(flat)
        assert not events
        for _ in range(600):
            flat, layout = tk.ravel(tree)
            layout(flat)
    assert len(events) == 3  # two that only hand arrays to JAX, and the cut


@pytest.mark.parametrize("name", ["auto", "accelerator"])
def test_nothing_compiles_after_compile(name):
    tree = jax.device_put([np.ones((13, len(name)), np.float32), np.ones(2, np.int32)])
    with forced(name):
        with compilations() as events:
            layout = tk.Layout(tree)
            assert layout.compile() is layout
        assert events
        with compilations() as events:
            for _ in range(300):
                layout(layout.ravel(tree))
    assert not events


def test_caches_are_bounded_and_hold_no_arrays(strategy):
    tree = [jnp.ones(3), np.ones(3)]
    flat, layout = tk.ravel(tree)
    held = list(map(weakref.ref, [*tree, flat, *layout(flat)]))
    del tree, flat
    gc.collect()
    assert [reference() for reference in held] == [None] * 5
    segments = weakref.ref(layout._segments)
    del layout
    ravel_other_trees()
    gc.collect()
    assert segments() is None


def ravel_other_trees():
    with forced("auto"):
        for size in range(140):
            flat, layout = tk.ravel(jax.device_put([np.ones((size, 1, 1), np.float32)]))
            layout(flat)


@pytest.mark.parametrize("name", ["auto", "accelerator"])
def test_what_compile_built_outlasts_other_layouts_and_other_batches(name):
    tree = jax.device_put([np.ones((17, len(name)), np.float32), np.ones(2, np.int32)])
    with forced(name):
        layout = tk.Layout(tree).compile()
    ravel_other_trees()
    for rows in range(140):
        layout(np.zeros((rows, layout.size), np.float32))
    gc.collect()
    with forced(name), compilations() as events:
        for _ in range(300):
            layout(layout.ravel(tree))
            flat, afresh = tk.ravel(tree)
            afresh(flat)
    assert not events


def test_a_failure_of_the_compiled_program_is_raised(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(traced, "join", fail)
    with forced("accelerator"), pytest.raises(RuntimeError, match="out of memory"):
        tk.ravel([jnp.ones((19, 1))])


@pytest.mark.parametrize("ravel", [tk.ravel, tk.ravel_bytes])
def test_on_an_accelerator_data_stays_on_the_device(ravel, monkeypatch):
    """With a GPU this runs on it. A CPU guards less, so there the host's code is taken away."""
    tree = [jnp.ones((3, 2)), jnp.ones(4, jnp.bfloat16), jnp.arange(3)] * 50
    for name in ("join", "views", "cut", "encode"):
        monkeypatch.delattr(host, name)
    fetched, get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.append(x) or get(x))
    with forced("accelerator" if on_cpu() else "auto"), jax.transfer_guard("disallow"):
        flat, layout = ravel(tree)
        back = layout(flat)
    assert all((x.shape, x.dtype) == ((), bool) for x in fetched)  # the verdicts of checks
    assert flat.devices() == back[0].devices() == tree[0].devices()
    assert contents(back) == contents(tree)


def test_on_an_accelerator_floats_wait_for_nothing():
    tree = [jnp.ones((3, 2)), jnp.ones(4, jnp.bfloat16)]
    with forced("accelerator"):
        layout = tk.Layout(tree).compile()
        with jax.transfer_guard("disallow_explicit"):
            back = layout(layout.ravel(tree))
    assert contents(back) == contents(tree)
