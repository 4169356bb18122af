import contextlib
import dataclasses
import threading
import time
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.replay.common import SIGNATURE, queue, replay, reverb, times_out
from tests.replay.servers import CODEC, TIMEOUT, read, size, step, write


def writer_of(client, timeout=TIMEOUT, **options):
    return tk.reverb.Writer(client, "table", CODEC, timeout=timeout, **options)


@pytest.mark.parametrize(
    ("length", "period"), [(1, None), (3, None), (3, 1), (4, 2), (3, 2), (2, 5), (6, 4)]
)
def test_sequences_never_cross_an_episodes_end(serve, length, period):
    client = serve(queue(tk.reverb.signature(CODEC, length)))
    expected = []
    with writer_of(client, length=length, period=period, drop_remainder=True) as writer:
        for episode, steps in enumerate([7, 0, 2, 13, length, 1]):
            numbers = [100 * episode + index for index in range(steps)]
            starts = range(0, steps - length + 1, period or length)
            items = [numbers[start : start + length] for start in starts]
            expected += items
            for number in numbers:
                writer.append(step(number))
            assert writer.end_episode() == len(set(numbers).difference(*items))
    assert size(client) == len(expected)
    batch = read(client, len(expected))
    assert batch.number.tolist() == batch.z[..., 0].tolist() == expected


def test_a_complete_item_is_sent_without_a_flush(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 6)))
    with writer_of(client, length=6, period=4) as writer:
        for number in range(10):
            writer.append(step(number))
        assert read(client, 2).number[:, 0].tolist() == [0, 4]


def test_flush_leaves_the_episode_going(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 2)))
    with writer_of(client, length=2) as writer:
        for number in range(4):
            writer.append(step(number))
            writer.flush()
            assert size(client) == (number + 1) // 2
    assert read(client, 2).number.tolist() == [[0, 1], [2, 3]]


def test_priorities_are_set_and_updated_from_a_samples_info(serve):
    client = serve(replay(SIGNATURE, reverb.selectors.Prioritized(1.0)))
    with writer_of(client) as writer:
        for number, priority in enumerate([0, jnp.float32(1), np.float64(2), 3.0]):
            writer.append(step(number), priority)
    info, batch = next(tk.reverb.batches(client, "table", CODEC, 200, TIMEOUT))
    assert info.priority.tolist() == batch.number.tolist()
    assert set(batch.number) == {1, 2, 3}
    assert info.key.dtype == np.uint64
    client.mutate_priorities("table", dict(zip(info.key.tolist(), 1.0 * (batch.number == 1))))
    assert set(read(client, 50).number) == {1}


def test_a_sequence_has_the_priority_of_its_last_step(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 2)))
    with writer_of(client, length=2) as writer:
        for number in range(4):
            writer.append(step(number), priority=-number)
    sample = next(tk.reverb.batches(client, "table", CODEC, 2, TIMEOUT))
    assert sample.info.priority.tolist() == [-1, -3]


@pytest.mark.parametrize(
    ("bad", "priority", "message"),
    [
        (dataclasses.replace(step(9), z=np.zeros(3)), 1.0, "z: the dtype is float64"),
        (dataclasses.replace(step(9), z=np.zeros(4, np.float32)), 1.0, "z: the shape"),
        (dataclasses.replace(step(9), number=0.5), 1.0, "number: int32 can't hold 0.5"),
        (dataclasses.replace(step(9), z=None), 1.0, "z: "),
        (tk.stack([dataclasses.replace(step(9), number=np.int32(9))]), 1.0, r"leading axes \(1,\)"),
        (vars(step(9)), 1.0, "has a Step"),
        (step(9), float("nan"), "priority is nan"),
        (step(9), float("inf"), "priority is inf"),
        (step(9), -1.0, "priority is -1.0"),
        (step(9), "1", "priority is '1'"),
        (step(9), np.ones(2), "priority is array"),
    ],
)
def test_a_refused_step_leaves_nothing_behind(serve, bad, priority, message):
    client = serve(replay(tk.reverb.signature(CODEC, 2), reverb.selectors.Prioritized(1.0)))
    with writer_of(client, length=2) as writer:
        for number in range(2):
            with pytest.raises(tk.TreeError, match=message):
                writer.append(bad, priority)
            writer.append(step(number))
        assert writer.end_episode() == 0
    batch = read(client, 1)
    assert size(client) == 1
    assert batch.number.tolist() == batch.z[..., 0].tolist() == (-batch.a[..., 0]).tolist()
    assert batch.number.tolist() == [[0, 1]]


def test_a_steps_arrays_may_be_reused_at_once(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 4)))
    reused = step(0)
    with writer_of(client, length=4) as writer:
        for number in range(8):
            reused.z[:] = number
            writer.append(reused)
            reused.z[:] = -1
    assert read(client, 2).z[..., 2].ravel().tolist() == list(range(8))


def test_leaving_the_block_flushes_after_an_exception_too(serve):
    client = serve(queue(SIGNATURE))
    with contextlib.suppress(KeyError), writer_of(client) as writer:
        for number in range(500):
            writer.append(step(number))
        raise KeyError
    assert size(client) == 500
    writer.close()
    for use in (lambda: writer.append(step(0)), writer.flush, writer.end_episode):
        with pytest.raises(tk.TreeError, match="closed"):
            use()


def test_a_writer_stays_close_behind_a_small_queue(serve):
    client = serve(queue(SIGNATURE, size=1))
    with times_out("wasn't taken"), writer_of(client, timeout=0.2) as writer:
        for number in range(1 + 48 + 1):
            writer.append(step(number))


def test_a_writer_that_is_never_closed_flushes_or_warns(serve):
    client = serve(queue(SIGNATURE, size=300))

    def abandon(count, timeout):
        writer = writer_of(client, timeout)
        for number in range(count):
            writer.append(step(number))

    abandon(300, TIMEOUT)
    assert size(client) == 300
    with pytest.warns(RuntimeWarning, match="never closed"):
        abandon(5, 0.1)


def test_a_writer_that_is_never_closed_waits_for_as_long_as_a_learner_takes_items(serve):
    client, got = serve(queue(SIGNATURE, size=1)), []

    def learn_slowly():
        for _ in range(8):
            time.sleep(0.25)
            got.extend(read(client, 1).number.tolist())

    learner, writer = threading.Thread(target=learn_slowly), writer_of(client, timeout=1.2)
    for number in range(8):
        writer.append(step(number))
    learner.start()
    with warnings.catch_warnings(record=True, action="always") as caught:
        del writer
    learner.join()
    assert (got, caught) == (list(range(8)), [])


def test_a_full_queue_times_out_and_the_step_can_be_tried_again(serve):
    client = serve(queue(SIGNATURE, size=10))
    taken = 0
    with writer_of(client, timeout=0.5) as writer:
        with times_out("rate limiter is holding back, with 10 of at most 10.*wasn't taken"):
            while taken < 1000:
                writer.append(step(taken))
                taken += 1
        first = read(client, taken).number.tolist()
        writer.append(step(taken))
    assert first + read(client, 1).number.tolist() == list(range(taken + 1))
    assert size(client) == 0


def test_an_episode_ends_even_if_its_flush_times_out(serve):
    client = serve(queue(tk.reverb.signature(CODEC, 2), size=1))
    with writer_of(client, timeout=0.5, length=2, drop_remainder=True) as writer:
        for number in range(5):
            writer.append(step(number))
        with times_out("didn't take items within 0.5 s"):
            writer.end_episode()
        assert read(client, 2).number.tolist() == [[0, 1], [2, 3]]
        writer.append(step(10))
        writer.append(step(11))
        assert writer.end_episode() == 1
    assert read(client, 1).number.tolist() == [[10, 11]]


def test_items_left_at_the_end_of_the_block_are_an_error(serve):
    client = serve(queue(SIGNATURE, size=1))
    with times_out("2 items are unconfirmed"), writer_of(client, timeout=0.2) as writer:
        for number in range(3):
            writer.append(step(number))


def test_a_failed_flush_does_not_hide_the_blocks_own_exception(serve):
    client = serve(queue(SIGNATURE, size=1))

    def fail():
        with writer_of(client, timeout=0.2) as writer:
            for number in range(3):
                writer.append(step(number))
            raise KeyError

    with pytest.raises(KeyError) as caught:
        fail()
    assert "2 items are unconfirmed" in caught.value.__notes__[0]


def test_a_server_that_dies_stops_the_writer(serve):
    client = serve(queue(SIGNATURE))
    write(client, [step(0)])
    with times_out(f"{client.server_address} doesn't answer"), writer_of(client, 0.3) as writer:
        serve.stop()
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            writer.append(step(0))
    with times_out("doesn't answer"):
        writer_of(client, timeout=0.3)


@pytest.mark.parametrize("count", [3, 5])
def test_a_close_that_times_out_counts_the_items_that_may_still_arrive(serve, count):
    client = serve(queue(SIGNATURE, size=2))
    writer = writer_of(client, timeout=1)
    # A full table's server reads no further request, so these must all go in the first.
    with writer._sender._work:
        for number in range(count):
            writer.append(step(number))
    with times_out(f"closed, and {count - 2} items? (is|are) unconfirmed.*may double them"):
        writer.close()
    assert read(client, count).number.tolist() == list(range(count))
