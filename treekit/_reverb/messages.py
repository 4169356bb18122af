"""The messages of reverb's gRPC service, with only the fields that treekit uses."""

from __future__ import annotations

import types
from typing import Any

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
    "Update": "1 key uint64, 2 priority double",
    "MutateRequest": "1 table string, 2 updates Update*, 3 deletes uint64*",
    "ResetRequest": "1 table string",
    "CheckpointResponse": "1 path string",
    # Writing.
    "Tensor": "1 dtype int32, 2 shape Shape, 4 content bytes",
    "Tensors": "1 tensors Tensor*",
    "Range": "1 episode uint64, 2 first int32, 3 last int32",
    "Chunk": "1 key uint64, 2 range Range, 5 data Tensors, 6 tensor_count int32, 7 size int64",
    "Slice": "1 chunk uint64, 2 offset int32, 3 length int32, 4 index int32",
    "Column": "1 slices Slice*, 2 squeeze bool",
    "Trajectory": "1 columns Column*",
    "Item": "1 key uint64, 2 table string, 5 priority double, 8 trajectory Trajectory",
    "InsertRequest": "1 chunks Chunk*, 2 items Item*, 3 keep uint64*",
    "InsertResponse": "1 keys uint64*",
    # Sampling. Protobuf merges a repeated message that is declared as a single one, so a `Merged`
    # message lists a field of them all, with no Python object for each.
    "Timeout": "1 milliseconds int64",
    "SampleRequest": "1 table string, 2 count int64, 3 timeout Timeout",
    "MergedTensor": "1 dtypes int32*, 2 shapes bytes*, 4 contents bytes*",
    "MergedTensors": "1 tensors MergedTensor",
    "MergedTrajectory": "1 columns Column",
    "RawTrajectory": "1 columns bytes*",
    "SampledChunk": "1 key uint64, 4 delta_encoded bool, 5 data MergedTensors",
    "SampledItem": "1 key uint64, 5 priority double, 6 times_sampled int32, 8 trajectory bytes",
    "SampledInfo": "1 item SampledItem, 2 probability double, 3 table_size int64",
    "Entry": "1 info SampledInfo, 2 chunks SampledChunk*, 3 ends_item bool",
    "SampleResponse": "1 entries Entry*",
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


def _declare() -> Any:
    """A class for each message, in a pool of their own, as TensorFlow may be loaded too."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="replay.proto", syntax="proto3")
    for message, fields in _FIELDS.items():
        declared = file.message_type.add(name=message)
        for number, name, kind in (field.split() for field in fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = declared.field.add(name=name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {m: message_factory.GetMessageClass(pool.FindMessageTypeByName(m)) for m in _FIELDS}
    return types.SimpleNamespace(**classes)


proto = _declare()
