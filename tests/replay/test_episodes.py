"""Whole episodes and short last items, which come back as `Ragged` arrays."""

import pathlib
import time
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import treekit as tk
from tests.replay.common import (
    bits,
    queue,
    replay,
    reverb,
    tf,
    times_out,
)
from tests.replay.servers import CODEC, TIMEOUT, Step, read, rows, share, size, step

EPISODES = tk.reverb.signature(CODEC, length="episode")
share(tk.reverb.Table("far episodes", CODEC, 1000, "fifo", length="episode"))
WHOLE, PARTIAL = {"length": "episode"}, {"length": 3, "partial": True}
both_kinds = pytest.mark.parametrize("kind", [WHOLE, PARTIAL], ids=["episode", "partial"])


def writer_of(client, codec=CODEC, timeout=TIMEOUT, table="table", **options):
    return tk.reverb.Writer(client, table, codec, timeout=timeout, **options)


def write_episodes(client, episodes, codec=CODEC, **options):
    """Returns what each `end_episode` does."""
    counts = []
    with writer_of(client, codec, **options) as writer:
        for episode in episodes:
            for each in episode:
                writer.append(each)
            counts.append(writer.end_episode())
    return counts


def numbered(lengths):
    return [list(range(1000 * index, 1000 * index + n)) for index, n in enumerate(lengths)]


def steps_of(episodes):
    return [map(step, episode) for episode in episodes]


def test_whole_episodes_come_back_as_rows_of_the_users_class(serve):
    client = serve(queue(EPISODES))
    episodes = numbered([7, 0, 1, 600, 256, 3])
    assert write_episodes(client, steps_of(episodes), **WHOLE) == [0] * 6
    info, batch = next(tk.reverb.batches(client, "table", CODEC, 5, TIMEOUT))
    expected = [episode for episode in episodes if episode]
    assert (type(batch), type(batch.z), type(info)) == (Step, tk.ragged.Ragged, reverb.SampleInfo)
    assert (batch.z.shape, info.key.shape, info.key.dtype) == ((5, None, 3), (5,), np.uint64)
    assert rows(batch.number) == expected
    assert rows(batch.a) == [[[-number] * 3 for number in episode] for episode in expected]
    assert jax.tree.leaves(batch.z)[1] is jax.tree.leaves(batch.number)[1]  # the offsets
    assert size(client) == 0


def test_the_terminal_step_of_seven_reaches_a_table_of_fours(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 4, partial=True)))
    assert write_episodes(client, [map(step, range(7))], length=4, partial=True) == [0]
    assert rows(read(client, 2).number) == [[0, 1, 2, 3], [4, 5, 6]]


def cut(episode, length, period):
    """Every full window, then the next one if it has a step that no other has."""
    windows = [episode[start : start + length] for start in range(0, len(episode), period)]
    full = [window for window in windows if len(window) == length]
    return full + [w for w in windows[len(full) :][:1] if set(w).difference(*full)]


@pytest.mark.slow
def test_any_episodes_are_cut_as_a_loop_cuts_them(serve):
    signatures = {n: tk.reverb.signature(CODEC, n, partial=True) for n in range(1, 6)}
    client = serve(*[queue(signature, name=str(n)) for n, signature in signatures.items()])
    readers = {n: tk.reverb.batches(client, str(n), CODEC, 1, TIMEOUT) for n in signatures}

    @hypothesis.given(
        st.lists(st.integers(0, 12), max_size=4), st.integers(1, 5), st.integers(1, 7)
    )
    def check(lengths, length, period):
        expected = []
        with tk.reverb.Writer(client, str(length), CODEC, length, period, TIMEOUT, True) as writer:
            for episode in numbered(lengths):
                for number in episode:
                    writer.append(step(number), priority=number)
                items = cut(episode, length, period)
                assert writer.end_episode() == len(set(episode).difference(*items))
                expected += items
        assert client.server_info()[str(length)].current_size == len(expected)
        for item in expected:
            info, batch = next(readers[length])
            assert (rows(batch.number), info.priority.tolist()) == ([item], item[-1:])

    check()


@both_kinds
def test_every_dtype_comes_back_bit_for_bit_and_static_data_stays(serve, kind):
    random = np.random.default_rng(0)
    dtypes = [*"bBhHiIefF", jnp.bfloat16, jnp.float8_e4m3fn]

    def make(number):
        arrays = [np.frombuffer(random.bytes(2 * np.dtype(d).itemsize), d) for d in dtypes]
        more = [np.array([number - 4], jnp.int4), np.bool_(number % 2), np.zeros((0, 2), "f")]
        return {"arrays": [*arrays, *more, jax.random.key(number)], "task": "reach", "none": None}

    steps = [make(number) for number in range(5)]
    codec = tk.Codec(steps[0])
    client = serve(queue(tk.reverb.signature(codec, **kind)))
    write_episodes(client, [steps[:2], steps[2:]], codec, **kind)
    batch = read(client, 2, codec)
    assert (batch["task"], batch["none"]) == ("reach", None)
    for position, ragged in enumerate(batch["arrays"]):
        assert ragged.offsets.tolist() == [0, 2, 5]
        values = ragged.values if position == len(dtypes) + 3 else np.asarray(ragged.values)
        got = [bits(values[number, ...]) for number in range(5)]
        assert got == [bits(each["arrays"][position]) for each in steps]


def test_64_bit_leaves_stay_exact_with_and_without_x64(serve):
    first = {"time": np.int64(2**40 + 1), "x": np.float64(0.1), "narrow": 1}
    codec = tk.Codec(first)
    client = serve(queue(tk.reverb.signature(codec, "episode")))
    write_episodes(client, [[first]] * 2, codec, **WHOLE)
    batch = read(client, 1, codec)
    assert (rows(batch["time"]), rows(batch["x"])) == ([[2**40 + 1]], [[0.1]])
    with jax.experimental.enable_x64():
        assert read(client, 1, codec)["time"].sum().tolist() == [2**40 + 1]


class Reward(NamedTuple):
    value: float


@pytest.mark.parametrize(("kind", "most"), [(WHOLE, 4), ({"length": 50, "partial": True}, 1)])
def test_a_learner_compiles_seldom(serve, kind, most):
    codec = tk.Codec(Reward(0.0))
    client = serve(replay(tk.reverb.signature(codec, **kind)))
    write_episodes(client, [[Reward(1.0)] * n for n in range(1, 120, 3)], codec, **kind)
    traces, totals = [], set()

    @jax.jit
    def learn(batch):
        traces.append(None)
        return batch.value.sum()

    for _, (_, batch) in zip(range(60), tk.reverb.batches(client, "table", codec, 8, TIMEOUT)):
        assert learn(batch).tolist() == batch.value.lengths.tolist()
        totals.add(int(batch.value.offsets[-1]))
    assert len(totals) > 30
    assert len(traces) <= most


@both_kinds
def test_a_queue_gives_only_what_is_asked_for_and_then_a_short_batch(serve, kind):
    client = serve(queue(tk.reverb.signature(CODEC, **kind)))
    episodes = numbered([1, 3, 2, 2, 1])
    write_episodes(client, steps_of(episodes), **kind)
    samples = tk.reverb.batches(client, "table", CODEC, 3, timeout=0.5)
    assert rows(next(samples).data.number) == episodes[:3]
    time.sleep(0.2)
    assert size(client) == 2
    assert rows(next(samples).data.number) == episodes[3:]
    with times_out("it is empty"):
        next(samples)


def test_an_episode_past_the_limit_is_refused_and_can_still_be_ended(serve):
    client = serve(queue(EPISODES))
    with writer_of(client, max_length=5, **WHOLE) as writer:
        for number in range(5):
            writer.append(step(number))
        with pytest.raises(tk.TreeError, match=r"has 5 steps already.*max_length"):
            writer.append(step(5))
        writer.end_episode()
        writer.append(step(5))
        writer.end_episode()
    assert rows(read(client, 2).number) == [[0, 1, 2, 3, 4], [5]]


@pytest.mark.slow
def test_the_default_limit_is_the_stated_one(serve):
    codec = tk.Codec(np.int32(0))
    client = serve(queue(tk.reverb.signature(codec, "episode")))
    with writer_of(client, codec, **WHOLE) as writer:
        for number in np.arange(100_000, dtype=np.int32):
            writer.append(number)
        with pytest.raises(tk.TreeError, match="100,000 steps already"):
            writer.append(np.int32(0))
        writer.end_episode()
    assert rows(read(client, 1, codec)) == [list(range(100_000))]


def test_an_unfinished_episode_is_never_written_and_never_dropped_unsaid(serve):
    client = serve(queue(EPISODES))

    def begin():
        writer = writer_of(client, **WHOLE)
        for number in range(3):
            writer.append(step(number))
            writer.flush()
        return writer

    with pytest.raises(tk.TreeError, match="closed 3 steps into an episode"):
        begin().close()
    with pytest.warns(RuntimeWarning, match="never closed.*3 steps into an episode"):
        begin()
    with pytest.raises(KeyError) as caught, begin():
        raise KeyError
    assert "3 steps into an episode" in caught.value.__notes__[0]
    assert size(client) == 0


@pytest.mark.parametrize("closed", [True, False])
def test_closing_writes_the_short_last_item(serve, closed):
    client = serve(queue(tk.reverb.signature(CODEC, **PARTIAL)))
    writer = writer_of(client, **PARTIAL)
    for number in range(4):
        writer.append(step(number))
        writer.flush()
    assert size(client) == 1
    if closed:
        writer.close()
    del writer
    assert rows(read(client, 2).number) == [[0, 1, 2], [3]]


@both_kinds
def test_an_episode_whose_flush_times_out_is_written_once(serve, kind):
    client = serve(queue(tk.reverb.signature(CODEC, **kind), size=1))
    write_episodes(client, steps_of([[0]]), **kind)
    with writer_of(client, timeout=0.5, **kind) as writer:
        writer.append(step(1))
        writer.append(step(2))
        for _ in range(2):
            with times_out("still on their way"):
                writer.end_episode()
        writer.append(step(3))
        assert rows(read(client, 2).number) == [[0], [1, 2]]
        assert writer.end_episode() == 0
    assert rows(read(client, 1).number) == [[3]]
    assert size(client) == 0


@pytest.mark.parametrize(
    ("held", "own", "message"),
    [
        (WHOLE, {"length": 3}, "a whole episode, not a sequence of 3"),
        (WHOLE, PARTIAL, "a whole episode, not a sequence of up to 3"),
        (PARTIAL, {"length": 3}, "a sequence of up to 3, not a sequence of 3"),
        (PARTIAL, PARTIAL | {"length": 4}, "up to 3, not a sequence of up to 4"),
        ({"length": 3}, PARTIAL, "a sequence of 3, not a sequence of up to 3"),
        ({}, WHOLE, "a single step, not a whole episode"),
        (WHOLE, {}, "a whole episode, not a single step"),
    ],
)
def test_a_writer_of_other_items_is_refused(serve, held, own, message):
    client = serve(queue(tk.reverb.signature(CODEC, **held)))
    with pytest.raises(tk.TreeError, match=message):
        writer_of(client, **own)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": "episodes"}, "length is 'episodes'"),
        ({"length": np.arange(2)}, "length is array"),
        ({"length": 2**40}, "at most 2,147,483,647"),
        ({"partial": True}, "no item can be short"),
        (WHOLE | {"partial": True}, "no item can be short"),
        ({"length": 2, "partial": "no"}, "partial is 'no'"),
        (WHOLE | {"period": 2}, "each episode is one item"),
        (WHOLE | {"max_length": 0}, "max_length is 0"),
        (PARTIAL | {"max_length": 9}, "limits only whole episodes"),
        (PARTIAL | {"drop_remainder": True}, "Pass one of them"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.reverb.Writer(None, "table", CODEC, **arguments)


def test_an_item_whose_columns_differ_in_length_is_refused(serve):
    codec = tk.Codec((0, 0))
    client = serve(queue(tk.reverb.signature(codec, "episode")))
    with client.trajectory_writer(2) as writer:
        for _ in range(2):
            writer.append(codec.encode((1, 2)))
        writer.create_item("table", 1.0, (writer.history[0][:], writer.history[1][-1:]))
    with pytest.raises(tk.TreeError, match="or in length"):
        read(client, 1, codec)


@pytest.mark.parametrize(("name", "kind"), [("episode", WHOLE), ("partial", PARTIAL)])
def test_a_stored_signature_is_still_what_is_made_and_survives_a_checkpoint(serve, name, kind):
    from google.protobuf import text_format
    from reverb.cc import schema_pb2

    text = (pathlib.Path(__file__).parent / "signature_v2.pbtxt").read_text()
    proto = text_format.Parse(text, schema_pb2.TableInfo())
    stored = reverb.reverb_types.TableInfo.from_serialized_proto(proto.SerializeToString())
    tree = {"half": jnp.array([1.5, -2], jnp.bfloat16), "key": jax.random.key(3)}
    codec = tk.Codec(tree)
    assert repr(sorted(tk.reverb.signature(codec, **kind).items())) == repr(
        sorted(stored.signature[name].items())
    )
    client = serve(queue(stored.signature[name]))
    write_episodes(client, [[tree], [tree, tree]], codec, **kind)
    client.checkpoint()
    serve.stop()
    batch = read(serve(queue(None)), 2, codec)
    assert rows(batch["half"]) == [[[1.5, -2]], [[1.5, -2]] * 2]


def test_a_later_treekits_signature_is_refused(serve):
    client = serve(queue({"x": tf.TensorSpec((None,), tf.int32, "treekit/3:new")}))
    with pytest.raises(tk.TreeError, match="a later treekit"):
        read(client, 1, tk.Codec({"x": 0}))


def test_episodes_go_through_a_server_in_another_process(shared_server):
    client, episodes = reverb.Client(shared_server.address), numbered([900, 1, 30, 257, 2])
    write_episodes(client, steps_of(episodes), table="far episodes", **WHOLE)
    samples = tk.reverb.batches(client, "far episodes", CODEC, 3, timeout=1)
    assert rows(next(samples).data.number) + rows(next(samples).data.number) == episodes
