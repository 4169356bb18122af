import time

import pytest

import treekit as tk
from tests.replay.common import TIMEOUT, queue, replay, size, write
from treekit._reverb.tables import blocked

OLD, NEW = tk.Codec({"a": 0.0, "b": 0.0}), tk.Codec({"b": 0.0, "c": 0.0})


def restart(serve, client, table):
    serve.stop()
    client = serve(table, port=int(client.server_address.rpartition(":")[2]))
    time.sleep(1)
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
        return "rate limiter" in str(blocked(client.server_info()["table"], action, 1, "", ""))

    assert not blamed("take")
    write(client, [{"a": 1.0, "b": 2.0}], OLD)
    assert blamed("take")
    assert not blamed("give")
