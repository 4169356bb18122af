"""`Client`, `Table`, `Writer` and `batches`, with the server in another interpreter."""

import concurrent.futures
import functools
import gc
import os
import pickle
import socket
import sys
import threading
import time

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import treekit as tk
from tests.replay.servers import (
    CODEC,
    TIMEOUT,
    Step,
    drain,
    emptied,
    read,
    rows,
    share,
    size,
    step,
    write,
)
from tests.support import require, run_code

require("cramjam")

T = 1766000001.0
WIDE = tk.Codec({"time": np.float64(0), "count": np.int64(0)})
KEYED = tk.Codec({"half": jnp.zeros(2, jnp.bfloat16), "key": jax.random.key(0), "task": "reach"})
FRAMES = tk.Codec({"frame": np.zeros(300_000, np.uint8), "none": np.zeros((0, 2), np.float32)})
LENGTHS = range(1, 6)
Table = tk.reverb.Table
TABLES = share(
    Table("queue", CODEC, 10_000, "fifo"),
    Table("small queue", CODEC, 2, "fifo"),
    Table("twice", CODEC, 2, "fifo", max_times_sampled=2),
    Table("stack", CODEC, 10, "lifo"),
    Table("uniform", CODEC, 4, min_size=3),
    Table("prioritized", CODEC, 10, "prioritized", priority_exponent=2),
    Table("ratio", CODEC, 1000, samples_per_insert=2),
    Table("episodes", CODEC, 100, "fifo", length="episode"),
    Table("wide", WIDE, 10, "fifo", length="episode"),
    Table("keyed", KEYED, 10, "fifo", length=2),
    Table("frames", FRAMES, 10, "fifo", length="episode"),
    *[Table(f"length {n}", CODEC, 100, "fifo", length=n) for n in LENGTHS],
)


@pytest.fixture
def client(shared_server):
    return emptied(shared_server, TABLES)


def writer_of(client, table, timeout=TIMEOUT, codec=CODEC, **options):
    return tk.reverb.Writer(client, table, codec, timeout=timeout, **options)


def rollout(numbers):
    numbers = np.array(numbers, np.int32)
    z = numbers[:, None].repeat(3, 1).astype(np.float32)
    return Step(z, -z, numbers)


def test_the_client_imports_no_tensorflow_and_sends_what_an_unclosed_writer_has(client):
    code = """
        import sys
        import treekit as tk
        from tests.replay.servers import CODEC, step

        client = tk.reverb.Client(sys.argv[1])
        writer = tk.reverb.Writer(client, "queue", CODEC, timeout=30)
        writer.append(step(7))
        assert not {"tensorflow", "reverb"} & set(sys.modules)
    """
    with socket.create_server(("127.0.0.1", 0)) as mute:  # A proxy is for other machines.
        proxy = f"http://127.0.0.1:{mute.getsockname()[1]}"
        run_code(code, client.server_address, grpc_proxy=proxy, no_grpc_proxy="", no_proxy="")
    assert drain(client, "queue") == [7]


def test_a_fork_may_use_its_parents_client_but_not_its_writer_or_iterator(client):
    code = """
        import os, sys
        import pytest
        import treekit as tk
        from tests.replay.servers import CODEC, step, write

        client = tk.reverb.Client(sys.argv[1])
        samples = tk.reverb.batches(client, "queue", CODEC, 1)
        with tk.reverb.Writer(client, "queue", CODEC, timeout=30) as writer:
            if not os.fork():
                write(client, [step(1)], table="queue")
                for call in (writer.flush, samples.__next__, lambda: writer.append(step(3))):
                    pytest.raises(tk.TreeError, call).match("belongs to the parent")
                os._exit(0)
            assert os.wait()[1] == 0
            writer.append(step(2))
    """
    run_code(code, client.server_address)
    assert drain(client, "queue") == [1, 2]


def test_threads_that_share_a_writer_and_an_iterator_move_each_item_once(client, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        with writer_of(client, "queue") as writer:
            list(pool.map(writer.extend, map(rollout, np.arange(1200).reshape(6, -1))))
            list(pool.map(writer.append, map(step, range(1200, 1500))))
        assert size(client, "queue") == 1500
        samples = tk.reverb.batches(client, "queue", CODEC, 100, TIMEOUT)
        batches = pool.map(lambda _: next(samples).data.number, range(15))
        assert sorted(np.concatenate(list(batches))) == list(range(1500))


def test_a_writer_is_not_pickled(client):
    with writer_of(client, "queue") as writer, pytest.raises(tk.TreeError, match="make a writer"):
        pickle.dumps(writer)


def test_a_queue_and_a_stack_give_each_item_once_in_their_order(client):
    for name, order in [("queue", [0, 1, 2]), ("stack", [2, 1, 0])]:
        write(client, map(step, range(3)), table=name)
        info, batch = next(tk.reverb.batches(client, name, CODEC, 3, TIMEOUT))
        assert batch.number.tolist() == batch.z[:, 0].tolist() == order
        assert (info.table_size.tolist(), info.times_sampled.tolist()) == ([3, 2, 1], [1, 1, 1])
        assert (info.key.dtype, size(client, name)) == (np.uint64, 0)


@pytest.mark.parametrize(("name", "times"), [("small queue", 1), ("twice", 2)])
def test_a_full_queue_holds_its_writer_back_and_drops_nothing(client, name, times):
    with writer_of(client, name, timeout=0.2) as writer:
        writer.extend(rollout(range(5)))
        with pytest.raises(TimeoutError, match="holding back, with 2 of at most 2"):
            writer.flush()
        assert read(client, 5 * times, table=name).number.tolist() == sorted([*range(5)] * times)


def test_a_uniform_table_waits_for_its_minimum_and_drops_its_oldest(client):
    write(client, map(step, range(2)), table="uniform")
    samples = tk.reverb.batches(client, "uniform", CODEC, 200, timeout=0.3)
    with pytest.raises(TimeoutError, match="it has 2 of the 3 items") as caught:
        next(samples)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
    write(client, map(step, range(2, 6)), table="uniform")
    assert set(read(client, 200, table="uniform").number) == {2, 3, 4, 5}
    assert len(next(samples).data.number) == 200


def test_samples_per_insert_holds_back_the_learner_and_the_writer(client):
    write(client, map(step, range(5)), table="ratio")
    samples = tk.reverb.batches(client, "ratio", CODEC, 5, timeout=0.3)
    assert len([next(samples), next(samples)]) == 2
    with pytest.raises(TimeoutError, match="rate limiter"):
        next(samples)
    writer = writer_of(client, "ratio", timeout=0.3)
    writer.extend(rollout(range(200)))
    with pytest.raises(TimeoutError, match=r"rate limiter.* are unconfirmed"):
        writer.close()
    client.reset("ratio")  # This lets in what is waiting.
    time.sleep(0.1)


def test_priorities_weigh_samples_and_can_be_changed(client):
    with writer_of(client, "prioritized") as writer:
        writer.extend(rollout(range(4)), priorities=jnp.float32([0, 1, 2, 3]))
    info, batch = next(tk.reverb.batches(client, "prioritized", CODEC, 300, TIMEOUT))
    assert info.priority.tolist() == batch.number.tolist()
    np.testing.assert_allclose(info.probability, batch.number.astype(float) ** 2 / 14)
    keys = dict(zip(batch.number.tolist(), info.key))
    client.mutate_priorities("prioritized", {keys[1]: jnp.float32(0)}, deletes=[keys[3]])
    assert set(read(client, 50, table="prioritized").number) == {2}
    assert size(client, "prioritized") == 3


def test_a_key_that_jit_cut_is_refused_and_so_is_a_bad_priority(client):
    write(client, [step(0)], table="prioritized")
    keys = next(tk.reverb.batches(client, "prioritized", CODEC, 1, TIMEOUT)).info.key
    key, cut = int(keys[0]), jax.jit(lambda key: key)(keys)
    for bad in (cut.tolist()[0], np.asarray(cut)[0], 2**32 - 1, -key, float(key), 2**64, "key"):
        with pytest.raises(tk.TreeError, match="isn't an item's key"):
            client.mutate_priorities("prioritized", {key: 5.0, bad: 5.0})
    with pytest.raises(tk.TreeError, match="isn't an item's key"):
        client.mutate_priorities("prioritized", deletes=cut)
    for bad in (-1.0, np.inf, np.nan, "1"):
        with pytest.raises(tk.TreeError, match="priority is"):
            client.mutate_priorities("prioritized", {key: bad})
    assert next(tk.reverb.batches(client, "prioritized", CODEC, 1, TIMEOUT)).info.priority == 1


def test_server_info_has_reverbs_names_and_an_unknown_table_is_refused(client):
    write(client, [step(0)], table="prioritized")
    info = pickle.loads(pickle.dumps(client)).server_info()["prioritized"]
    assert (info.max_size, info.current_size, info.max_times_sampled) == (10, 1, 0)
    assert info.sampler_options.prioritized.priority_exponent == 2
    assert (info.signature["z"].shape, info.signature["z"].dtype) == ((3,), "float32")
    for call in (client.reset, client.mutate_priorities):
        with pytest.raises(tk.TreeError, match="Did you mean 'queue'"):
            call("queu")


@pytest.mark.parametrize("address", [None, 8000, "", "localhost", "http://localhost:8000"])
def test_a_bad_address(address):
    with pytest.raises(tk.TreeError, match="address is"):
        tk.reverb.Client(address)


def windows(episode, length, period, drop_remainder):
    items = [episode[start : start + length] for start in range(0, len(episode), period)]
    items = [item for item in items if len(item) == length]
    needs_tail = items and items[-1][-1] != episode[-1] and not drop_remainder
    return [*items, episode[-length:]] if needs_tail else items


def test_any_episodes_are_cut_as_a_loop_cuts_them(client):
    pieces = st.lists(st.integers(0, 5), max_size=4)

    @hypothesis.given(
        st.lists(pieces, max_size=3), st.sampled_from(LENGTHS), st.integers(1, 7), st.booleans()
    )
    def check(episodes, length, period, drop):
        name, expected, first = f"length {length}", [], 0
        with writer_of(client, name, length=length, period=period, drop_remainder=drop) as writer:
            for counts in episodes:
                episode = list(range(first, first + sum(counts)))
                for count in counts:
                    numbers, first = range(first, first + count), first + count
                    if count == 1:
                        writer.append(step(numbers[0]), numbers[0])
                    else:
                        writer.extend(rollout(numbers), numbers)
                expected += (items := windows(episode, length, period, drop))
                if 0 < len(episode) < length and not drop:
                    with pytest.raises(tk.TreeError, match=f"of {len(episode)} step.*shorter"):
                        writer.end_episode()
                else:
                    assert writer.end_episode() == len(set(episode).difference(*items))
        assert size(client, name) == len(expected)
        if expected:
            info, batch = next(tk.reverb.batches(client, name, CODEC, len(expected), TIMEOUT))
            assert batch.number.tolist() == (-batch.a[..., 1]).tolist() == expected
            assert info.priority.tolist() == [item[-1] for item in expected]

    check()


def test_closing_writes_the_tail_or_counts_the_steps_that_are_in_no_item(client):
    write(client, map(step, range(7)), table="length 4", length=4)
    assert drain(client, "length 4") == [[0, 1, 2, 3], [3, 4, 5, 6]]
    for name, length, message in [
        ("length 4", 4, "episode of 3 steps is shorter than length=4"),
        ("episodes", "episode", "closed 3 steps into an episode"),
    ]:
        with pytest.raises(tk.TreeError, match=f"(?s){message}.*drop_remainder=True"):
            write(client, map(step, range(3)), table=name, length=length)
        write(client, map(step, range(3)), table=name, length=length, drop_remainder=True)
        assert size(client, name) == 0


def test_extend_takes_what_scan_and_vmap_make(client):
    def make(number):
        return {"half": jnp.full(2, number, jnp.bfloat16), "key": jax.random.key(number)}

    scanned = jax.lax.scan(lambda n, _: (n + 1, make(n)), 0, length=3)[1]
    mapped = jax.vmap(make)(jnp.arange(3, 6))
    with writer_of(client, "keyed", codec=KEYED, length=2) as writer:
        writer.extend(scanned | {"task": "reach"})
        writer.extend(mapped | {"task": "reach"})
    batch = read(client, 3, KEYED, "keyed")
    assert (batch["task"], batch["half"].dtype) == ("reach", jnp.bfloat16)
    assert batch["half"][..., 0].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert jax.random.key_data(batch["key"])[..., 1].tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("bad", "priorities", "message"),
    [
        (step(9), None, "Use append"),
        (tk.stack([rollout([9, 9])] * 2), None, r"leading axes \(2, 2\)"),
        (Step(rollout([9, 9]).z, rollout([9]).a, rollout([9, 9]).number), None, "a: "),
        (rollout([9, 9]), [1.0], r"shape \(1,\), for 2 steps"),
        (rollout([9, 9]), [1.0, np.nan], "priority is nan"),
        (rollout([9, 9]), ["1", "2"], "priority is '1'"),
        (rollout([9] * 4), None, "max_length of 4"),
    ],
)
def test_a_refused_rollout_leaves_nothing_behind(client, bad, priorities, message):
    with writer_of(client, "episodes", length="episode", max_length=4) as writer:
        writer.append(step(0))
        with pytest.raises(tk.TreeError, match=message):
            writer.extend(bad, priorities)
        writer.extend(rollout([1, 2, 3]))
        writer.end_episode()
    assert rows(read(client, 1, table="episodes").number) == [[0, 1, 2, 3]]


def test_episodes_of_many_chunks_and_many_messages(client):
    frames = np.random.default_rng(0).integers(0, 256, (23, 300_000), np.uint8)
    with writer_of(client, "frames", codec=FRAMES, length="episode") as writer:
        for episode in (frames[:20], frames[20:]):
            writer.extend({"frame": episode, "none": np.zeros((len(episode), 0, 2), np.float32)})
            writer.end_episode()
    batch = read(client, 2, FRAMES, "frames")
    assert batch["frame"].offsets.tolist() == [0, 20, 23]
    assert np.array_equal(np.asarray(batch["frame"].values)[:23], frames)


def test_a_64_bit_episode_comes_back_exact(client):
    with writer_of(client, "wide", codec=WIDE, length="episode") as writer:
        writer.extend({"time": np.array([T, 0.1]), "count": np.array([2**40 + 1, 0])})
        writer.end_episode()
    batch = read(client, 1, WIDE, "wide")
    assert (rows(batch["time"]), rows(batch["count"])) == ([[T, 0.1]], [[2**40 + 1, 0]])
    (episode,) = tk.ragged.unpack(batch)
    assert (episode["time"].tolist(), episode["count"].tolist()) == ([T, 0.1], [2**40 + 1, 0])


def test_two_learners_share_a_queue_and_no_item_is_lost_or_doubled(client):
    got = [[], []]

    def learn(mine):
        try:
            for _, batch in tk.reverb.batches(client, "queue", CODEC, 50, timeout=1):
                mine += batch.number.tolist()
        except TimeoutError:
            mine.append("ended")

    learners = [threading.Thread(target=learn, args=[mine]) for mine in got]
    with writer_of(client, "queue") as writer:
        for learner in learners:
            learner.start()
        for number in range(3000):
            writer.append(step(number))
    for learner in learners:
        learner.join()
    assert [mine.pop() for mine in got] == ["ended", "ended"]
    assert sorted(got[0] + got[1]) == list(range(3000))


def test_dropped_clients_leave_no_thread_or_socket(client):
    def use():
        own = tk.reverb.Client(client.server_address)
        for name in ("queue", "prioritized"):
            write(own, [step(0)], table=name)
            read(own, 1, table=name)

    def counts():
        gc.collect()
        return np.array([threading.active_count(), len(os.listdir("/proc/self/fd"))])

    before = counts()
    for _ in range(10):
        use()
    deadline = time.monotonic() + TIMEOUT
    while (counts() > before + 2).any():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": ""}, "name is ''"),
        ({"codec": step(0)}, "codec is a Step"),
        ({"max_size": 1e6}, "max_size is 1000000.0"),
        ({"min_size": 11}, "min_size is 11"),
        ({"sampler": "prioritised"}, "Did you mean 'prioritized'"),
        ({"priority_exponent": 1}, "ignores priorities"),
        ({"sampler": "prioritized", "priority_exponent": -1}, "priority_exponent is -1"),
        ({"samples_per_insert": 0}, "samples_per_insert is 0"),
        ({"sampler": "fifo", "samples_per_insert": 4}, "samples_per_insert is given"),
        ({"sampler": "lifo", "max_times_sampled": 2}, "overflowing"),
        ({"max_times_sampled": -1}, "max_times_sampled is -1"),
        ({"partial": True}, "no item can be short"),
    ],
)
def test_a_bad_table(arguments, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.reverb.Table(**{"name": "table", "codec": CODEC, "max_size": 10} | arguments)
