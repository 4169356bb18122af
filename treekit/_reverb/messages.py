"""The messages of reverb's gRPC service, with only the fields that treekit uses."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "number name type", and a star repeats it. Only numbers and types reach the wire.
_FIELDS = {
    "Dim": "1 size int64",
    "Shape": "2 dim Dim*, 3 unknown_rank bool",
    # A table and its signature. A `Value` is parsed level by level, so no nest is too deep.
    "Spec": "1 name string, 2 shape Shape, 3 dtype int32",
    "Sequence": "1 values bytes*",
    "Pair": "1 key string, 2 value bytes",
    "Dict": "1 pairs Pair*",
    "NamedTuple": "1 name string, 2 pairs Pair*",
    "Value": "33 spec Spec, 35 bounded_spec Spec, 51 list Sequence, 52 tuple Sequence, "
    "53 dict Dict, 54 namedtuple NamedTuple",
    "Prioritized": "1 priority_exponent double",
    "Heap": "1 min_heap bool",
    "Selector": "1 fifo bool, 2 uniform bool, 3 prioritized Prioritized, 4 heap Heap, "
    "6 lifo bool, 7 is_deterministic bool",
    "Calls": "2 completed int64",
    "RateLimiter": "1 samples_per_insert double, 2 min_diff double, 3 max_diff double, "
    "4 min_size_to_sample int64, 5 insert_stats Calls, 6 sample_stats Calls",
    "TableInfo": "1 sampler_options Selector, 2 remover_options Selector, 3 max_size int64, "
    "4 max_times_sampled int32, 5 rate_limiter_info RateLimiter, 6 signature bytes, "
    "7 current_size int64, 8 name string, 9 num_episodes int64, 10 num_deleted_episodes int64, "
    "11 num_unique_samples int64",
    "ServerInfo": "1 server_id bytes, 2 tables TableInfo*",
    # The other calls with one answer.
    "TableRequest": "1 table string, 3 deletes uint64*",
    "CheckpointResponse": "1 path string",
    "InsertResponse": "1 packed_keys bytes*",
    "Timeout": "1 milliseconds int64",
    "SampleRequest": "1 table string, 2 count int64, 3 timeout Timeout",
    # Samples. Protobuf merges a repeated message that is declared as a single one, so each of these
    # lists a field of many. A `Raw` one stops a level sooner.
    "Tensors": "1 dtypes int32*, 2 shapes bytes*, 4 contents bytes*",
    "ChunkData": "1 tensors Tensors",
    "Chunks": "1 keys uint64*, 4 deltas bool*, 5 data ChunkData, 6 widths int32*",
    "Entries": "1 infos bytes*, 2 chunks Chunks, 3 ends bool*",
    "SampleResponse": "1 entries Entries",
    "RawEntries": "2 chunks bytes*",
    "RawSampleResponse": "1 entries RawEntries",
    "Items": "1 keys uint64*, 5 priorities double*, 6 times_sampled int32*, 8 trajectories bytes*",
    "Infos": "1 items Items, 2 probabilities double*, 3 table_sizes int64*",
    "Slices": "1 chunks uint64*, 2 offsets int32*, 3 lengths int32*, 4 indices int32*",
    "RawTrajectory": "1 columns bytes*",
    "RawColumn": "1 slices bytes*",
    "RawSlices": "1 columns RawColumn",
}

DTYPE_NAMES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "string",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "tf.bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
"""By TensorFlow's numbers. Its bfloat16 isn't a codec's, which travels as uint16."""
DTYPE_NUMBERS = {name: number for number, name in DTYPE_NAMES.items()}


def varint(number: int) -> bytes:
    if number < 2**7:
        return b"%c" % number
    if number < 2**14:
        return b"%c%c" % (number & 127 | 128, number >> 7)
    return b"%c%b" % (number & 127 | 128, varint(number >> 7))


def field(number: int, content: bytes) -> bytes:
    """The encoding of a field that holds a message, a string or packed numbers."""
    return b"%c%b%b" % (number << 3 | 2, varint(len(content)), content)


def priority_updates(keys: list[int], priorities: list[float]) -> bytes:
    """The `updates` of a request: 1 key, 2 priority. Each key is padded to a varint of 10 bytes."""
    rows = np.empty(len(keys), "S3, (10,)u1, S1, <f8")
    rows["f0"], rows["f2"], rows["f3"] = b"\x12\x14\x08", b"\x11", priorities
    rows["f1"] = np.array(keys, np.uint64)[:, None] >> np.arange(0, 70, 7, dtype=np.uint64)
    rows["f1"][:, :9] |= 128
    return rows.tobytes()


def _declare() -> Any:
    """A class for each message, in a pool of their own, as TensorFlow may be loaded too."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="replay.proto", syntax="proto3")
    for message, fields in _FIELDS.items():
        declared = file.message_type.add(name=message)
        for number, name, kind in (each.split() for each in fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            added = declared.field.add(name=name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _FIELDS:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {m: message_factory.GetMessageClass(pool.FindMessageTypeByName(m)) for m in _FIELDS}
    return types.SimpleNamespace(**classes)


proto = _declare()
