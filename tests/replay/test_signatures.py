import collections
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treekit as tk
from tests.replay.common import assert_same_bits, queue, replay, reverb, row, tf
from tests.replay.servers import CODEC, read, size, step, write
from tests.stored.classes import Gaussian

STORED = pathlib.Path(__file__).parent / "signature_v1.pbtxt"
both_ends = pytest.mark.parametrize("connect", [tk.reverb.Writer, tk.reverb.batches])


def stored_tree():
    return {
        "half": jnp.array([1.5, -2], jnp.bfloat16),
        "key": jax.random.key(3),
        "rest": [None, {7: np.int8([[1], [2]])}],
    }


def test_a_stored_signature_is_still_what_is_made_and_still_serves(serve):
    from google.protobuf import text_format
    from reverb.cc import schema_pb2

    proto = text_format.Parse(STORED.read_text(), schema_pb2.TableInfo())
    stored = reverb.reverb_types.TableInfo.from_serialized_proto(proto.SerializeToString())
    tree = stored_tree()
    codec = tk.Codec(tree)
    assert tk.reverb.signature(codec, length=2) == stored.signature
    client = serve(queue(stored.signature))
    write(client, [tree, tree], codec, length=2)
    assert_same_bits(row(read(client, 1, codec), (0, 1)), tree)


def test_a_checkpointed_table_decodes_in_a_new_server_and_keeps_its_dtypes(serve):
    tree = stored_tree()
    other = tk.Codec(tree | {"half": np.zeros(2, np.uint16)})
    client = serve(replay(tk.reverb.signature(tk.Codec(tree))))
    write(client, [tree], tk.Codec(tree))
    client.checkpoint()
    serve.stop()
    client = serve(replay(tk.reverb.signature(other)))
    assert_same_bits(row(read(client, 1, tk.Codec(stored_tree())), 0), tree)
    with pytest.raises(tk.TreeError, match=r"half: .*bfloat16"):
        read(client, 1, other)


@both_ends
def test_every_disagreement_is_named_at_once(serve, connect):
    f32 = np.zeros(2, np.float32)
    table = {"same": f32, "old": f32, "shape": f32, "wide": f32, "half": f32.astype(jnp.bfloat16)}
    own = {"same": f32, "new": f32, "shape": f32[:1], "wide": np.zeros(2), "half": np.uint16(f32)}
    client = serve(queue(tk.reverb.signature(tk.Codec({"obs": table}))))
    with pytest.raises(tk.TreeError) as caught:
        connect(client, "table", tk.Codec({"obs": own}))
    assert str(caught.value).splitlines()[:-1] == [
        "5 faults.",
        "obs.new: the codec has this leaf, but the table 'table' doesn't.",
        "obs.old: the table 'table' has this leaf, but the codec doesn't.",
        "obs.half: the codec has uint16[2], but the table 'table' has bfloat16[2].",
        "obs.shape: the codec has float32[1], but the table 'table' has float32[2].",
        "obs.wide: the codec has float64[2], but the table 'table' has float32[2].",
    ]


@both_ends
@pytest.mark.parametrize(
    ("held", "own"),
    [
        (np.zeros(2, np.uint16), np.zeros(2, jnp.bfloat16)),
        (np.zeros(2, jnp.float8_e5m2), np.zeros(2, jnp.float8_e4m3fn)),
        (jax.eval_shape(jax.random.key, 0), np.zeros(2, np.uint32)),
        (np.zeros(2, np.uint32), jax.eval_shape(jax.random.key, 0)),
        (np.zeros((5, 2)), np.zeros(2)),
    ],
)
def test_leaves_that_look_alike_on_the_wire_are_told_apart(serve, connect, held, own):
    client = serve(queue(tk.reverb.signature(tk.Codec({"x": held}))))
    with pytest.raises(tk.TreeError, match=r"^x: the codec has"):
        connect(client, "table", tk.Codec({"x": own}))


@pytest.mark.parametrize(
    ("held", "own", "message"),
    [
        (4, 3, "a sequence of 4, not a sequence of 3"),
        (1, None, "a sequence of 1, not a single step"),
        (None, 2, "a single step, not a sequence of 2"),
    ],
)
def test_a_writer_of_another_length_is_refused(serve, held, own, message):
    client = serve(queue(tk.reverb.signature(CODEC, held)))
    with pytest.raises(tk.TreeError, match=message):
        tk.reverb.Writer(client, "table", CODEC, length=own)


def test_a_signature_in_another_order_is_matched_by_name(serve):
    vector = tf.TensorSpec((3,), tf.float32)
    Theirs = collections.namedtuple("Theirs", "z a number")
    client = serve(replay(Theirs(vector, vector, tf.TensorSpec((), tf.int32))))
    write(client, [step(4)])
    (sample,) = client.sample("table", emit_timesteps=False, unpack_as_table_signature=True)
    assert (sample.data.z[0], sample.data.a[0], sample.data.number) == (4, -4, 4)
    batch = read(client, 1)
    assert (batch.z[0, 0], batch.a[0, 0], batch.number[0]) == (4, -4, 4)


@both_ends
@pytest.mark.parametrize("dtype", [tf.uint16, tf.bfloat16])
def test_a_signature_without_labels_holds_no_bfloat16(serve, connect, dtype):
    client = serve(queue({"x": tf.TensorSpec((2,), dtype)}))
    with pytest.raises(tk.TreeError, match=r"^x: the codec has bfloat16\[2\]"):
        connect(client, "table", tk.Codec({"x": jnp.zeros(2, jnp.bfloat16)}))


def test_sequences_of_any_length_are_read_one_at_a_time(serve):
    codec = tk.Codec({"x": 0})
    client = serve(queue({"x": tf.TensorSpec((None,), tf.int32)}))
    for length in (2, 3, 1, 2):
        write(client, [{"x": length}] * length, codec, length=length)
    assert [read(client, 1, codec)["x"].tolist() for _ in range(2)] == [[[2, 2]], [[3, 3, 3]]]
    with pytest.raises(tk.TreeError, match="batch_size=1"):
        read(client, 2, codec)


@both_ends
def test_an_unknown_tables_error_lists_the_tables(serve, connect):
    signature = tk.reverb.signature(CODEC)
    client = serve(queue(signature, name="replay"), queue(signature, name="demos"))
    with pytest.raises(tk.TreeError, match=r"'demos', 'replay'\. Did you mean 'replay'"):
        connect(client, "replai", CODEC)


@both_ends
def test_a_table_without_a_signature_is_refused(serve, connect):
    client = serve(queue(None))
    with pytest.raises(tk.TreeError, match="has no signature"):
        connect(client, "table", CODEC)
    assert size(client) == 0


def test_another_tables_signature_that_reverb_cannot_read_does_no_harm(serve):
    Renamed = collections.namedtuple("Renamed", ["class"], rename=True)
    spoiler = queue(Renamed(tf.TensorSpec((), tf.int32)), name="other")
    client = serve(queue(tk.reverb.signature(CODEC)), spoiler)
    write(client, [step(4)])
    assert read(client, 1).number.tolist() == [4]


@pytest.mark.parametrize(
    ("connect", "arguments", "message"),
    [
        (tk.reverb.Writer, {"length": 0}, "length is 0"),
        (tk.reverb.Writer, {"length": 2.0}, "length is 2.0"),
        (tk.reverb.Writer, {"length": 2, "period": -1}, "period is -1"),
        (tk.reverb.Writer, {"period": 2}, "without length"),
        (tk.reverb.Writer, {"timeout": 0}, "timeout is 0"),
        (tk.reverb.Writer, {"codec": step(0)}, "codec is a Step"),
        (tk.reverb.batches, {"codec": tk.Codec({"task": "reach"})}, "no array"),
        (tk.reverb.batches, {"batch_size": None}, "batch_size is None"),
        (tk.reverb.batches, {"timeout": float("nan")}, "timeout is nan"),
        (tk.reverb.batches, {"client": "an address"}, "client is a str"),
    ],
)
def test_bad_arguments(serve, connect, arguments, message):
    client = serve(queue(tk.reverb.signature(CODEC)))
    with pytest.raises(tk.TreeError, match=message):
        connect(**{"client": client, "table": "table", "codec": CODEC} | arguments)


def test_a_table_that_names_attributes_by_position_still_serves(serve):
    mean, deviation = np.float32([5]), np.float32([0.5])
    signature = tk.reverb.signature(tk.Codec({"prior": (mean, deviation)}))  # as 0.2.0 made it
    client = serve(reverb.Table.queue("table", 2, signature=signature))
    tree = {"prior": Gaussian(mean, deviation)}
    write(client, [tree] * 2, tk.Codec(tree))
    named, plain = (
        next(tk.reverb.batches(client, "table", tk.Codec(like), 1, timeout=30)).data["prior"]
        for like in (tree, {"prior": (mean, deviation)})
    )
    assert (named.mean, named.deviation) == plain == (5, 0.5)
