import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treekit as tk
from tests.ragged import cases
from tests.ragged.cases import assert_close, innermost, nested
from treekit.ragged import Ragged

ROWS = [[1, 2, 3], [], [4], [5, 6]]


def as_lists(x):
    return jax.tree.map(np.ndarray.tolist, nested(x))


@pytest.mark.parametrize("outer", [pa.list_, pa.large_list, pa.list_view])
@given(
    data=st.lists(st.lists(st.lists(st.integers(-9, 9), max_size=3), max_size=3), max_size=6),
    cuts=st.lists(st.integers(0, 6), min_size=2, max_size=4).map(sorted),
)
def test_slices_and_chunks_of_nested_lists(outer, data, cuts):
    array = pa.array(data, outer(pa.list_(pa.int32())))
    expected = data[cuts[0] : cuts[-1]]
    chunked = pa.chunked_array([array[start:stop] for start, stop in itertools.pairwise(cuts)])
    for source in array[cuts[0] : cuts[-1]], chunked:
        x = Ragged.from_arrow(source)
        assert x.shape == (len(expected), None, None)
        assert as_lists(x) == x.to_arrow().to_pylist() == expected


@given(x=cases.two_levels(shape=(2, 3)))
def test_export_leaves_out_the_spare_capacity(x):
    array = x.to_arrow()
    array.validate(full=True)
    assert array.type == pa.list_(pa.list_(pa.list_(pa.list_(pa.float32(), 3), 2)))
    assert array.to_pylist() == as_lists(x)
    assert len(array.values) == x.offsets[-1]
    assert_close(Ragged.from_arrow(array[1:]), nested(x)[1:], tolerance=0)


@pytest.mark.parametrize(
    ("data", "kind", "shape"),
    [
        ([[1, 2], [3, 4]], pa.list_(pa.int8(), 2), (2, None)),
        ([[[1], []], [[2, 3], [4]]], pa.list_(pa.list_(pa.uint16()), 2), (2, None, None)),
        ([[[1, 2]], []], pa.large_list(pa.list_(pa.float32(), 2)), (2, None, 2)),
        ([[[], []], []], pa.list_(pa.list_(pa.float32(), 0)), (2, None, 0)),
        ([[True], [False, True]], pa.list_(pa.bool_()), (2, None)),
        ([[], []], pa.list_(pa.null()), (2, None)),
    ],
)
def test_types(data, kind, shape):
    x = Ragged.from_arrow(pa.array(data[::-1] + data, kind)[2:])
    assert x.shape == shape
    assert as_lists(x) == x.to_arrow().to_pylist() == data


def test_no_chunks():
    assert Ragged.from_arrow(pa.chunked_array([], pa.list_(pa.int32()))).shape == (0, None)


def test_a_parquet_column(tmp_path):
    table = pa.table({"tokens": pa.array(ROWS * 5, pa.list_(pa.int32()))})
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet", row_group_size=3)
    column = pyarrow.parquet.read_table(tmp_path / "data.parquet")["tokens"]
    assert column.num_chunks > 1
    assert as_lists(Ragged.from_arrow(column)) == ROWS * 5


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.cpu
def test_import_shares_memory(kind):
    array = pa.array([[[1.0] * 8] * 2, [[2.0] * 8] * 3], kind(pa.list_(pa.float32(), 8)))
    address = array.buffers()[-1].address
    for source, skipped in (array, 0), (pa.chunked_array([array]), 0), (array[1:], 64):
        assert Ragged.from_arrow(source).values.unsafe_buffer_pointer() == address + skipped
    if kind is pa.list_:
        offsets = Ragged.from_arrow(array).offsets
        assert offsets.unsafe_buffer_pointer() == array.buffers()[1].address


@pytest.mark.cpu
def test_export_shares_memory_and_keeps_it_alive():
    x = Ragged.from_rows([[np.ones((2, 3))], [np.ones((1, 3))] * 2]) * 2
    array = x.to_arrow()
    addresses = [buffer.address for buffer in array.buffers() if buffer is not None]
    assert addresses == [
        a.unsafe_buffer_pointer() for a in (x.offsets, x.values.offsets, innermost(x))
    ]
    expected = as_lists(x)
    del x
    jnp.zeros((8, 3)).block_until_ready()
    assert array.to_pylist() == expected


def test_64_bit_data_needs_a_dtype():
    for array, dtype in (pa.array(ROWS), "int32"), (pa.array([[0.5]]), "float32"):
        with pytest.raises(tk.TreeError, match=f"dtype=jnp.{dtype}"):
            Ragged.from_arrow(array)
        assert as_lists(Ragged.from_arrow(array, dtype=dtype)) == array.to_pylist()


@pytest.mark.parametrize(
    ("array", "dtype", "message"),
    [
        (pa.array([[1], None]), np.int32, r"1 null\(s\) along axis 0"),
        (pa.array([[1, None]]), np.int32, "along axis 1"),
        (pa.array([[None]]), None, "along axis 1"),
        (pa.chunked_array([[[[1]]], [[None]]], pa.list_(pa.list_(pa.int8()))), None, "axis 1"),
        # A null row that hides two values.
        (pa.ListArray.from_arrays([0, 2], [1, 2], mask=pa.array([True])), np.int32, "null"),
        (pa.array([[2**40]]), np.int32, "does not fit int32"),
        (pa.array([[-1]]), np.uint32, "does not fit uint32"),
        (pa.array([[0.5]]), np.int32, "does not fit int32"),
        (pa.array([[0.5]]), np.float64, "jax_enable_x64"),
        (pa.array([["a"]]), None, "no dtype for the Arrow type string"),
        (pa.array([1, 2]), None, "not a list"),
        (pa.table({"a": ROWS}), None, "one column"),
    ],
)
def test_refused_arrays(array, dtype, message):
    with pytest.raises(tk.TreeError, match=message):
        Ragged.from_arrow(array, dtype)


def test_a_null_outside_the_slice_is_no_fault():
    array = pa.array([[None], None, [1]], pa.list_(pa.int8()))
    assert as_lists(Ragged.from_arrow(array[2:])) == [[1]]


def test_more_elements_than_int32_offsets_hold():
    chunk = pa.array([np.zeros(2**22, np.int8)], pa.list_(pa.int8()))
    with pytest.raises(tk.TreeError, match="int32 offsets"):
        Ragged.from_arrow(pa.chunked_array([chunk] * 2**9))


def test_refused_exports():
    x = Ragged.from_rows([np.ones(2, jnp.bfloat16)])
    with pytest.raises(tk.TreeError, match="Arrow has no type for bfloat16"):
        x.to_arrow()
    with pytest.raises(tk.TreeError, match="outside jit"):
        jax.jit(Ragged.to_arrow)(x)
