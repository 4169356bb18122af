import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.replay.common import (
    SIGNATURE,
    queue,
    replay,
    reverb,
    times_out,
)
from tests.replay.servers import CODEC, TIMEOUT, Step, read, size, start_server, step, write
from tests.support import run_code

both_tables = pytest.mark.parametrize("table", [queue, replay])


def test_a_sample_is_reverbs_with_the_users_classes_in_it(serve):
    client = serve(replay(SIGNATURE))
    write(client, map(step, range(5)))
    sample = next(tk.reverb.batches(client, "table", CODEC))
    assert (type(sample), type(sample.info)) == (reverb.ReplaySample, reverb.SampleInfo)
    assert type(sample.data) is Step
    assert sample.data.z.shape == (256, 3)
    assert sample.data.z[:, 0].tolist() == sample.data.number.tolist()
    assert len(set(zip(sample.info.key, sample.data.number))) == 5


def test_a_batch_goes_into_jit_and_keeps_its_values_as_more_are_read(serve):
    codec = tk.Codec({"half": jnp.zeros(2, jnp.bfloat16), "key": jax.random.key(0)})
    client = serve(queue(tk.reverb.signature(codec)))
    steps = [{"half": jnp.full(2, n, jnp.bfloat16), "key": jax.random.key(n)} for n in range(8)]
    write(client, steps, codec)
    samples = tk.reverb.batches(client, "table", codec, 2, TIMEOUT)
    first, *_ = [next(samples).data for _ in range(4)]
    draw = jax.jit(lambda step: jax.random.uniform(step["key"], dtype=jnp.bfloat16) + step["half"])
    assert jax.vmap(draw)(first).tolist() == [draw(step).tolist() for step in steps[:2]]


def test_a_queue_gives_up_only_the_items_that_the_caller_gets(serve):
    client = serve(queue(SIGNATURE))
    write(client, map(step, range(100)))
    samples = tk.reverb.batches(client, "table", CODEC, 8, TIMEOUT)
    assert next(samples).data.number.tolist() == list(range(8))
    time.sleep(0.2)
    assert size(client) == 92
    assert read(client, 8).number.tolist() == list(range(8, 16))


def drain_then_refill(client):
    write(client, map(step, range(11)))
    samples = tk.reverb.batches(client, "table", CODEC, 4, timeout=0.3)
    got = []
    with times_out("it is empty"):
        for sample in samples:
            got.append(sample.data.number.tolist())
    assert got == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    with times_out("it is empty"):
        next(samples)
    write(client, map(step, range(11, 15)))
    assert next(samples).data.number.tolist() == [11, 12, 13, 14]
    return samples


def test_a_queue_that_runs_dry_gives_a_short_batch_and_then_the_error(serve):
    drain_then_refill(serve(queue(SIGNATURE)))


@both_tables
def test_an_empty_table_times_out_and_reading_can_go_on(serve, table):
    client = serve(table(SIGNATURE))
    samples = tk.reverb.batches(client, "table", CODEC, 1, timeout=0.5)
    for _ in range(2):
        with times_out("'table' didn't give items within 0.5 s: it is empty"):
            next(samples)
    write(client, [step(7)])
    assert next(samples).data.number.tolist() == [7]


def test_a_table_below_its_minimum_says_so(serve):
    client = serve(replay(SIGNATURE, min_size=10))
    write(client, map(step, range(3)))
    with times_out("it has 3 of the 10 items"):
        next(tk.reverb.batches(client, "table", CODEC, timeout=0.2))


def test_a_blocked_rate_limiter_times_out(serve):
    limiter = reverb.rate_limiters.SampleToInsertRatio(1, min_size_to_sample=1, error_buffer=4)
    client = serve(replay(SIGNATURE).replace(rate_limiter=limiter))
    write(client, map(step, range(3)))
    with times_out("rate limiter is holding back"):
        next(tk.reverb.batches(client, "table", CODEC, timeout=0.2))


@both_tables
def test_a_server_that_dies_stops_the_reader(serve, table):
    client = serve(table(SIGNATURE))
    samples = tk.reverb.batches(client, "table", CODEC, timeout=1)
    threading.Timer(0.1, serve.stop).start()
    with times_out("doesn't answer"):
        next(samples)
    with times_out("doesn't answer"):
        tk.reverb.batches(client, "table", CODEC, timeout=0.2)


@pytest.mark.slow
def test_a_server_in_another_process_that_runs_dry_and_is_then_killed():
    tables = [tk.reverb.Table("table", CODEC, 1000, "fifo"), tk.reverb.Table("replay", CODEC, 1000)]
    with start_server(tables) as server:  # It ends by a kill.
        client = reverb.Client(server.address)
        queued = drain_then_refill(client)
        with tk.reverb.Writer(client, "replay", CODEC, timeout=TIMEOUT) as writer:
            writer.append(step(1))
        replayed = tk.reverb.batches(client, "replay", CODEC, 2, timeout=1)
        assert next(replayed).data.number.tolist() == [1, 1]
    for samples in (queued, replayed):
        with times_out("doesn't answer"):
            for _ in zip(range(1000), samples):
                pass


def test_dropping_the_iterator_ends_its_threads(serve):
    client = serve(replay(SIGNATURE))
    before = set(threading.enumerate())
    samples = tk.reverb.batches(client, "table", CODEC, timeout=0.1)
    with times_out("it is empty"):
        next(samples)
    threads = set(threading.enumerate()) - before
    del samples
    for thread in threads:
        thread.join(TIMEOUT)
    assert {thread.is_alive() for thread in threads} == {False}


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_and_python_exits_cleanly_with_a_reader_open(tmp_path):
    printed = run_code(
        """
        import signal, sys, threading
        from tests.replay.common import CODEC, replay, reverb, tk

        signal.signal(signal.SIGINT, signal.default_int_handler)
        checkpointer = reverb.checkpointers.DefaultCheckpointer(sys.argv[1])
        server = reverb.Server([replay(tk.reverb.signature(CODEC))], None, checkpointer)
        samples = tk.reverb.batches(server.localhost_client(), "table", CODEC)
        main = threading.get_ident()
        try:
            threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT)).start()
            next(samples)
        except KeyboardInterrupt:
            print("interrupted")
        """,
        tmp_path,
        timeout=4 * TIMEOUT,
    )
    assert printed == "interrupted\n"


def test_a_queue_whose_server_stops_gives_what_it_took_and_then_the_error(serve):
    client = serve(queue(SIGNATURE))
    write(client, map(step, range(3)))
    samples = tk.reverb.batches(client, "table", CODEC, 8, timeout=2)
    threading.Timer(1.2, serve.stop).start()
    assert next(samples).data.number.tolist() == [0, 1, 2]
    with times_out("doesn't answer"):
        next(samples)


def interrupted_after_three_items(client):
    write(client, map(step, range(3)))
    samples = tk.reverb.batches(client, "table", CODEC, 8)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        next(samples)
    except KeyboardInterrupt:
        time.sleep(1)
    finally:
        signal.signal(signal.SIGALRM, previous)
    return samples


def test_after_ctrl_c_a_queue_is_left_alone_and_the_batch_can_be_resumed(serve):
    client = serve(queue(SIGNATURE))
    samples = interrupted_after_three_items(client)
    write(client, map(step, range(3, 10)))
    time.sleep(0.3)
    assert size(client) == 7
    assert next(samples).data.number.tolist() == list(range(8))
    assert size(client) == 2


def test_dropping_an_iterator_that_holds_items_warns(serve):
    samples = interrupted_after_three_items(serve(queue(SIGNATURE)))
    with pytest.warns(RuntimeWarning, match="losing 3 items"):
        del samples


@pytest.mark.parametrize("written", [8, 10, 21])
def test_large_items_leave_a_queue_in_order_and_only_as_asked(serve, written):
    codec = tk.Codec({"frame": np.zeros(250_000, np.uint8)})
    frames = [{"frame": np.full(250_000, n, np.uint8)} for n in range(written + 30)]
    client = serve(queue(tk.reverb.signature(codec)))
    write(client, frames[:written], codec)
    samples = tk.reverb.batches(client, "table", codec, 14, timeout=0.5)
    got = []
    with times_out("it is empty"):
        for sample in samples:
            got.append(sample)
    write(client, frames[written:], codec)
    got.append(next(samples))
    assert size(client) == 16
    assert len({key for sample in got for key in sample.info.key}) == written + 14
    taken = np.concatenate([sample.data["frame"] for sample in got])
    assert taken.min(1).tolist() == taken.max(1).tolist() == list(range(written + 14))
