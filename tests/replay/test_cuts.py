"""A connection drops while the server lives, or comes back to another server."""

import contextlib
import dataclasses
import itertools
import re
import threading
import time

import numpy as np
import pytest

import treekit as tk
from tests.replay.relay import Relay
from tests.replay.servers import (
    CODEC,
    TIMEOUT,
    drain,
    emptied,
    share,
    size,
    start_server,
    step,
    write,
)
from tests.support import require

require("cramjam")

OLD = tk.Codec({"discount": 0.0, "reward": 0.0})
NEW = tk.Codec({"reward": 0.0, "weight": 0.0})
OLD_STEP, NEW_STEP = {"discount": 1.0, "reward": 2.0}, {"reward": 20.0, "weight": 30.0}


def large(number):
    noise = np.random.default_rng(number).random(100_000, np.float32)
    return dataclasses.replace(step(number), z=noise)


LARGE = tk.Codec(large(0))


def tables(changing):
    table = tk.reverb.Table
    return [
        table("cut queue", CODEC, 1000, "fifo"),
        table("large", LARGE, 1000, "fifo"),
        table("replay", CODEC, 1000),
        table("overlapping", CODEC, 1000, length=3),
        table("changing queue", changing, 100, "fifo"),
        table("changing replay", changing, 100),
    ]


TABLES = share(*tables(OLD))


@pytest.fixture(scope="module")
def servers(shared_server):
    with start_server(tables(NEW)) as second:
        yield shared_server, second


@pytest.fixture
def direct(servers):
    emptied(servers[1], TABLES)
    return emptied(servers[0], TABLES)


@pytest.fixture
def relay(servers):
    with contextlib.closing(Relay(servers[0].port)) as relay:
        yield relay


@pytest.fixture
def client(relay):
    return tk.reverb.Client(relay.address)


def each_message(relay):
    """The number of each message in turn, until a run ends before that message."""
    for message in itertools.count():
        yield message
        if not relay.has_cut:
            assert message > 3
            return


def count_in(error, pattern):
    return int(re.search(pattern, str(error))[1])


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_queues_reader_gets_each_item_or_an_error_that_counts_it(direct, relay, client):
    losses = []
    for message in each_message(relay):
        write(direct, map(step, range(256)), table="cut queue")
        relay.cut_at(None)
        samples = tk.reverb.batches(client, "cut queue", CODEC, 64, timeout=0.2)
        relay.cut_at(message)
        got, told, was_short = [], 0, False
        while size(direct, "cut queue") or was_short:
            try:
                batch = next(samples).data.number.tolist()
            except tk.TreeError as error:
                told, was_short = told + count_in(error, r"Up to (\d+) items?"), False
            except TimeoutError:
                was_short = False
            else:
                assert not was_short
                got, was_short = got + batch, len(batch) < 64
        assert got == sorted(set(got))
        assert 256 - len(got) <= told <= 64
        losses.append(256 - len(got))
    assert max(losses) > 0


def test_items_that_arrived_before_a_cut_are_handed_over_first(direct, relay, client):
    for message in each_message(relay):
        write(direct, map(large, range(max(0, 16 - size(direct, "large")))), LARGE, "large")
        relay.cut_at(None)
        samples = tk.reverb.batches(client, "large", LARGE, 8, TIMEOUT)
        relay.cut_at(message)
        with contextlib.suppress(tk.TreeError):
            batch = next(samples).data
            if len(batch.number) < 8:
                break
    count = len(batch.number)
    assert 0 < count < 8
    assert np.array_equal(batch.z, [large(number).z for number in batch.number])
    with pytest.raises(tk.TreeError, match=f"was lost. Up to {8 - count} items? of 'large'"):
        next(samples)


def test_a_cut_while_a_queue_is_empty_or_unread_is_no_error(direct, relay, client):
    samples = tk.reverb.batches(client, "cut queue", CODEC, 2, TIMEOUT)
    threading.Timer(0.1, relay.cut).start()
    threading.Timer(1.2, write, [direct, map(step, range(4)), CODEC, "cut queue"]).start()
    assert next(samples).data.number.tolist() == [0, 1]
    relay.cut()
    assert next(samples).data.number.tolist() == [2, 3]


def test_an_item_that_a_cut_off_wait_takes_is_counted(direct, relay, client):
    samples = tk.reverb.batches(client, "cut queue", CODEC, 1, TIMEOUT)

    def lose_one():
        # A wait may expire just as the relay stalls, and then the item stays in the table.
        while True:
            time.sleep(0.1)
            relay.downstream.clear()
            write(direct, [step(0)], table="cut queue")
            time.sleep(0.05)
            if not size(direct, "cut queue"):
                return relay.cut()
            direct.reset("cut queue")
            relay.downstream.set()

    threading.Thread(target=lose_one, daemon=True).start()
    with pytest.raises(tk.TreeError, match=r"Up to 1 item of 'cut queue' may be lost"):
        next(samples)


def test_a_slow_connection_loses_nothing_of_a_queue_that_runs_dry(direct, relay, client):
    """When a request expires, the server drops the answers that it hasn't sent yet."""
    write(direct, map(large, range(17)), LARGE, "large")  # A little more than gRPC's window.
    relay.stall = 0.8
    samples = tk.reverb.batches(client, "large", LARGE, 32, timeout=0.3)
    assert next(samples).data.number.tolist() == list(range(17))


def test_a_queues_writer_never_sends_an_item_twice_and_counts_those_in_doubt(direct, relay, client):
    doubts = []
    for message in each_message(relay):
        relay.cut_at(None)
        got, told = [], 0
        with tk.reverb.Writer(client, "cut queue", CODEC, timeout=TIMEOUT) as writer:
            relay.cut_at(message)
            calls = [lambda n=n: writer.append(step(n)) for n in range(12)]
            for position in (12, 8, 4):
                calls.insert(position, writer.flush)
            for call in calls:
                try:
                    call()
                except tk.TreeError as error:
                    told += count_in(error, r"(\d+) items? (is|are) unconfirmed")
                    got += drain(direct, "cut queue")  # So the server can't know them again.
                    call()
        got += drain(direct, "cut queue")
        assert got == sorted(set(got))
        assert 12 - len(got) <= told <= 4
        doubts.append(told)
    assert max(doubts) > 0


def test_items_that_a_learner_took_before_their_confirmation_was_cut(direct, relay, client):
    writer = tk.reverb.Writer(client, "cut queue", CODEC, timeout=TIMEOUT)
    relay.downstream.clear()
    for number in range(11):
        writer.append(step(number))
    until(lambda: size(direct, "cut queue") == 11)
    assert drain(direct, "cut queue") == list(range(11))
    relay.cut()
    with pytest.raises(tk.TreeError, match="11 items are unconfirmed"):
        writer.close()
    assert size(direct, "cut queue") == 0


def test_a_table_that_keeps_its_items_gets_each_once_with_no_error(direct, relay, client):
    for message in each_message(relay):
        direct.reset("overlapping")
        relay.cut_at(None)
        with tk.reverb.Writer(client, "overlapping", CODEC, 3, 1, TIMEOUT) as writer:
            relay.cut_at(message)
            for number in range(7):
                writer.append(step(number))
                writer.flush()
        assert size(direct, "overlapping") == 5
        batch = next(tk.reverb.batches(direct, "overlapping", CODEC, 200, TIMEOUT)).data
        assert np.unique(batch.number, axis=0).tolist() == [[n, n + 1, n + 2] for n in range(5)]


def test_such_a_table_is_read_on_with_no_error(direct, relay, client):
    write(direct, map(step, range(5)), table="replay")
    for message in each_message(relay):
        relay.cut_at(None)
        samples = tk.reverb.batches(client, "replay", CODEC, 16, TIMEOUT)
        relay.cut_at(message)
        for _, (_, batch) in zip(range(3), samples):
            assert batch.number.shape == (16,)
            assert batch.number.tolist() == batch.z[:, 0].tolist()
        del samples


both_tables = pytest.mark.parametrize("name", ["changing queue", "changing replay"])


@both_tables
@pytest.mark.usefixtures("direct")
def test_no_item_is_written_to_a_table_with_another_signature(servers, relay, client, name):
    replaced = tk.reverb.Client(servers[1].address)

    def write_on(writer):
        for _ in range(3):
            with contextlib.suppress(tk.TreeError):  # One may be in doubt.
                writer.append(OLD_STEP)
            writer.flush()

    for message in each_message(relay):
        relay.port = servers[0].port
        relay.cut()
        writer = tk.reverb.Writer(client, name, OLD, timeout=TIMEOUT)
        relay.port = servers[1].port
        relay.cut_at(message)
        errors = []
        for _ in range(2):
            try:
                write_on(writer)
            except tk.TreeError as error:
                errors.append(str(error))
        has_cut = relay.has_cut
        writer.close()
        assert size(replaced, name) == 0
        assert bool(errors) <= has_cut
        if message == 0:
            assert any("has been replaced" in error for error in errors)


@both_tables
def test_no_item_is_read_from_a_table_with_another_signature(direct, servers, relay, client, name):
    replaced = tk.reverb.Client(servers[1].address)
    write(replaced, [NEW_STEP], NEW, name)
    for message in each_message(relay):
        write(direct, [OLD_STEP] * 3, OLD, name)
        relay.port = servers[0].port
        relay.cut()
        samples = tk.reverb.batches(client, name, OLD, 1, TIMEOUT)
        relay.port = servers[1].port
        relay.cut_at(message)
        errors = []
        for _ in range(3):
            try:
                assert next(samples).data == OLD_STEP
            except tk.TreeError as error:
                errors.append(str(error))
        assert replaced.server_info()[name].rate_limiter_info.sample_stats.completed == 0
        if message == 0:
            assert len(errors) == 3
            assert all("has been replaced" in error for error in errors)


@pytest.mark.usefixtures("direct")
def test_a_writer_and_a_reader_go_on_with_a_like_table_of_a_new_server(servers, relay, client):
    samples = tk.reverb.batches(client, "cut queue", CODEC, 1, TIMEOUT)
    with tk.reverb.Writer(client, "cut queue", CODEC, timeout=TIMEOUT) as writer:
        for number, server in enumerate(servers):
            relay.port = server.port
            relay.cut()
            client.server_info(TIMEOUT)
            writer.append(step(number))
            writer.flush()
            assert size(tk.reverb.Client(server.address), "cut queue") == 1
            assert next(samples).data.number.tolist() == [number]
