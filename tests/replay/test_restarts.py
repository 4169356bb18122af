import contextlib
import threading
import time

import pytest

import treekit as tk
from tests.replay.common import queue, replay, reverb, times_out
from tests.replay.servers import TIMEOUT, size, write
from treekit._reverb.tables import RemoteTable

OLD, NEW = tk.Codec({"a": 0.0, "b": 0.0}), tk.Codec({"b": 0.0, "c": 0.0})


def restart(serve, client, table):
    serve.stop()
    client = serve(table, port=int(client.server_address.rpartition(":")[2]))
    time.sleep(1)  # The old connections end.
    return client


@pytest.mark.parametrize("table", [queue, replay])
def test_a_reader_refuses_a_new_signature(serve, table):
    client = serve(table(tk.reverb.signature(OLD)))
    write(client, [{"a": 1.0, "b": 2.0}], OLD)
    samples = tk.reverb.batches(client, "table", OLD, 1, TIMEOUT)
    next(samples)
    client = restart(serve, client, table(tk.reverb.signature(NEW)))
    write(client, [{"b": 20.0, "c": 30.0}], NEW)
    for _ in range(2):
        with pytest.raises(tk.TreeError, match="has been replaced"):
            next(samples)
    assert size(client) == 1


@pytest.mark.parametrize("name", ["table", "other"])
def test_a_writer_refuses_a_new_signature_or_a_missing_table(serve, name):
    client = serve(queue(tk.reverb.signature(OLD)))
    with tk.reverb.Writer(client, "table", OLD, timeout=2) as writer:
        writer.append({"a": 1.0, "b": 2.0})
        writer.flush()
        restart(serve, client, queue(tk.reverb.signature(NEW), name=name))
        writer.append({"a": 1.0, "b": 2.0})
        with pytest.raises(tk.TreeError, match="has been replaced"):
            writer.flush()
        with pytest.raises(tk.TreeError, match="closed"):
            writer.append({"a": 1.0, "b": 2.0})


def test_the_rate_limiter_is_blamed_only_when_it_blocks(serve):
    client = serve(queue(tk.reverb.signature(OLD), size=1))

    def blamed(action):
        return "rate limiter" in str(RemoteTable(client, "table", 1).too_slow(action))

    assert not blamed("take")
    write(client, [{"a": 1.0, "b": 2.0}], OLD)
    assert blamed("take")
    assert not blamed("give")


@pytest.mark.parametrize("table", [queue, replay])
@pytest.mark.parametrize("timeout", [0.5, None])
def test_a_reader_goes_on_with_a_like_table_restarted_in_this_process(serve, table, timeout):
    client = serve(table(tk.reverb.signature(OLD)))
    write(client, [{"a": 1.0, "b": 1.0}], OLD)
    samples = tk.reverb.batches(client, "table", OLD, 1, timeout)
    assert next(samples).data["a"] == 1
    client = restart(serve, client, table(tk.reverb.signature(OLD)))
    write(client, [{"a": 2.0, "b": 2.0}], OLD)
    assert next(samples).data["a"] == 2


@pytest.mark.parametrize("table", [queue, replay])
def test_a_reader_that_was_waiting_goes_on_after_a_restart(serve, table):
    client = serve(table(tk.reverb.signature(OLD, "episode")))
    samples = tk.reverb.batches(client, "table", OLD, 2, timeout=0.5)
    with times_out("it is empty"):
        next(samples)
    client = restart(serve, client, table(tk.reverb.signature(OLD, "episode")))
    with times_out("it is empty"):
        next(samples)
    with tk.reverb.Writer(client, "table", OLD, "episode", timeout=TIMEOUT) as writer:
        for _ in range(2):
            writer.append({"a": 2.0, "b": 2.0})
            writer.end_episode()
    assert next(samples).data["a"].to_padded().tolist() == [[2], [2]]


@pytest.mark.slow
def test_a_queue_that_stops_in_the_middle_of_a_fetch_is_read_again_after_a_restart(serve):
    codec, count = tk.Codec(0), 20_000
    client = serve(queue(tk.reverb.signature(codec), count))
    write(client, range(count), codec)
    samples = tk.reverb.batches(client, "table", codec, count, timeout=1)

    def stop_once_begun():
        while size(client) == count:
            time.sleep(0.001)
        serve.stop()

    stopper = threading.Thread(target=stop_once_begun)
    stopper.start()
    with times_out("doesn't answer"):
        list(samples)
    stopper.join()
    write(restart(serve, client, queue(tk.reverb.signature(codec))), [-1, -2], codec)
    got = []
    with contextlib.suppress(reverb.DeadlineExceededError):
        for sample in samples:
            got += sample.data.tolist()
    assert got[-2:] == [-1, -2]
