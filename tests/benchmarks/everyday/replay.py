"""The calls of `reverb` and `acme` that bench_reverb.py leaves out. They need dm-reverb."""

import contextlib
import importlib.util
import os
import runpy

import jax
import numpy as np

import treekit as tk
from tests.benchmarks import everyday
from tests.benchmarks.everyday.inputs import step
from tests.support import EXAMPLES

os.environ.setdefault("NO_GCE_CHECK", "true")


def row(call, instead):
    """Each function is a generator of one pair of calls, given the step and reverb itself."""

    def add(prepare):
        def with_reverb(step):
            runpy.run_path(str(EXAMPLES / "acme_repairs.py"))
            return contextlib.contextmanager(prepare)(step, importlib.import_module("reverb"))

        return everyday.row(call, instead, step)(with_reverb)

    return add if importlib.util.find_spec("reverb") else lambda prepare: prepare


@contextlib.contextmanager
def serving(step, reverb):
    """A codec, and both clients of a server whose table has 256 items."""
    codec = tk.Codec(step)
    with tk.reverb.Server([tk.reverb.Table("table", codec, 256, "prioritized")]) as server:
        client = tk.reverb.Client(server.address)
        with tk.reverb.Writer(client, "table", codec) as writer:
            writer.extend(tk.stack([step] * 256))
        yield codec, client, reverb.Client(server.address)


@row("reverb.signature", "tree.map(TensorSpec)")
def _(step, reverb):
    spec, codec = importlib.import_module("tensorflow").TensorSpec, tk.Codec(step)
    yield (
        lambda: tk.reverb.signature(codec),
        lambda: jax.tree.map(lambda x: spec(x.shape, x.dtype), vars(step)),
    )


@row("reverb.Client.server_info", "reverb.Client")
def _(step, reverb):
    with serving(step, reverb) as (_, ours, peer):
        yield ours.server_info, peer.server_info


@row("reverb.Client.mutate_priorities", "reverb.Client")
def _(step, reverb):
    with serving(step, reverb) as (codec, ours, peer):
        keys = next(tk.reverb.batches(ours, "table", codec)).info.key.tolist()
        updates = dict.fromkeys(keys, 0.5)
        yield tuple(lambda c=c: c.mutate_priorities("table", updates) for c in (ours, peer))


@row("reverb.Client.reset", "reverb.Client")
def _(step, reverb):
    with serving(step, reverb) as (_, *clients):
        yield tuple(lambda client=client: client.reset("table") for client in clients)


@row("reverb.Writer.extend, 256 steps", "TrajectoryWriter")
def _(step, reverb):
    rollout = tk.stack([step] * 256)

    def peer():
        columns = jax.tree.leaves(codec.encode(rollout))
        for index in range(256):
            theirs.append([column[index] for column in columns])
            theirs.create_item("table", 1.0, [column[-1] for column in theirs.history])
            if index % 24 == 23:
                theirs.flush(24)
        theirs.end_episode()

    with (
        serving(step, reverb) as (codec, client, native),
        tk.reverb.Writer(client, "table", codec) as ours,
        native.trajectory_writer(1) as theirs,
    ):
        yield lambda: (ours.extend(rollout), ours.end_episode()), peer


@row("acme.Adapter.adder, an episode of 50", "vars() before the adder")
def _(step, reverb):
    dm_env = importlib.import_module("dm_env")
    acme, adders = map(importlib.import_module, ("acme", "acme.adders.reverb"))
    adapter, number = tk.acme.Adapter(step, np.int32(0)), dm_env.specs.Array((), np.float32)
    specs = jax.tree.map(lambda x: dm_env.specs.Array(x.shape, x.dtype), (vars(step), np.int32(0)))
    spec = acme.specs.EnvironmentSpec(*specs, number, number)
    table = reverb.Table(
        adders.DEFAULT_PRIORITY_TABLE,
        *(reverb.selectors.Uniform(), reverb.selectors.Fifo(), 1000),
        reverb.rate_limiters.MinSize(1),
        signature=adders.NStepTransitionAdder.signature(spec),
    )

    def episode(adder, convert):
        adder.add_first(dm_env.restart(convert(step)))
        for kind in [dm_env.StepType.MID] * 49 + [dm_env.StepType.LAST]:
            adder.add(np.int32(0), dm_env.TimeStep(kind, *np.float32([1, 1]), convert(step)))

    server = reverb.Server([table])
    ours, peer = (adders.NStepTransitionAdder(server.localhost_client(), 1, 0.99) for _ in range(2))
    ours = adapter.adder(ours)
    yield lambda: episode(ours, lambda step: step), lambda: episode(peer, vars)
    server.stop()


@row("acme.Adapter.environment, a step", "asdict and casts")
def _(step, reverb):
    dm_env = importlib.import_module("dm_env")

    class Still(dm_env.Environment):
        def reset(self):
            return dm_env.restart(step)

        def step(self, action):
            return dm_env.transition(1.0, step)

        def observation_spec(self):
            return jax.tree.map(lambda x: dm_env.specs.Array(x.shape, x.dtype), step)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

    def peer():
        kind, reward, discount, seen = Still().step(np.int32(0))
        seen = jax.tree.map(np.asarray, vars(seen))
        return dm_env.TimeStep(kind, np.asarray(reward), np.asarray(discount), seen) and None

    ours = tk.acme.Adapter(step, np.int32(0)).environment(Still())
    yield lambda: ours.step(np.int32(0)) and None, peer


@row("acme.Adapter.decode", "the class's constructor on tree.map(asarray)")
def _(step, reverb):
    adapter, batch = tk.acme.Adapter(step, np.int32(0)), vars(tk.stack([step] * 256))
    ones = np.ones(256, np.float32)
    data = importlib.import_module("acme.types").Transition(
        batch, ones.astype("i4"), ones, ones, batch
    )

    def peer():
        new = jax.tree.map(np.asarray, data)
        first, second = (type(step)(**x) for x in (new.observation, new.next_observation))
        return new._replace(observation=first, next_observation=second) and None

    yield lambda: adapter.decode(data) and None, peer
