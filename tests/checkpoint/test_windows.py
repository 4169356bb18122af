"""Reading a part of an array, as each process of several does."""

import sys

import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest

from tests.checkpoint import servers
from tests.checkpoint.support import assert_identical, ramp
from treekit import checkpoint as ck
from treekit.checkpoint.model import lazy as _lazy
from treekit.checkpoint.model.lazy import Span
from treekit.checkpoint.storage import prefetch
from treekit.checkpoint.storage.source import Source


def windows(shape):
    ends = (st.lists(st.integers(0, size), min_size=2, max_size=2) for size in shape)
    return st.tuples(*(pair.map(lambda pair: slice(*sorted(pair))) for pair in ends))


@hypothesis.settings(max_examples=150)
@hypothesis.given(shape=hnp.array_shapes(min_dims=1, max_dims=4, max_side=6), data=st.data())
def test_a_window_is_what_numpy_would_cut(tmp_path_factory, shape, data):
    want, path = ramp(*shape), tmp_path_factory.getbasetemp() / "window"
    path.unlink(missing_ok=True)
    path.write_bytes(b"odd" + want.tobytes())
    source = Source(path)
    source.cheap_gap = data.draw(st.sampled_from([1, 16, 64, 10**6]))
    lazy = Span(source, 3, shape, want.dtype)
    for step in data.draw(
        st.lists(st.sampled_from(["window", "stack", "join", "row"]), max_size=3)
    ):
        if step == "stack":
            parts = [lazy, _lazy.InMemory(np.array(-want))]
            lazy, want = _lazy.Joined(parts, (2, *want.shape)), np.stack([want, -want])
        elif step == "join" and want.ndim:
            want = np.concatenate([want, want[:1], want])
            lazy = _lazy.Joined([lazy, lazy.window([slice(1)]), lazy], want.shape)
        elif step == "row" and want.ndim and len(want):
            index = data.draw(st.sampled_from([len(want) - 1, slice(len(want) // 2, len(want))]))
            lazy, want = _lazy.cut(lazy, [index])[0], want[index, ...]
        window = data.draw(windows(want.shape).filter(lambda w, a=want: a[w].size or not a.size))
        lazy, want = lazy.window(window), want[*window, ...]
    assert_identical(lazy.read(), want)
    assert b"".join(block.tobytes() for block in lazy.blocks()) == want.tobytes()


def test_a_window_of_a_remote_file_fetches_only_itself(web, tmp_path):
    wide = ramp(3, 8, 20_000)
    ck.save(tmp_path / "m.safetensors", {"w": wide})
    stored = ck.open(f"{web.url}/m.safetensors")["w"].data
    for window in (np.s_[1:2,], np.s_[:, 2:6], np.s_[1:, :2, :100]):
        web.traffic.sent = 0
        assert_identical(stored.window(window).read(), wide[window])
        assert web.traffic.sent == wide[window].nbytes
    web.traffic.sent = 0
    rules = [ck.Rule("w", "layer{n}", unstack="n")]
    one = ck.load(ck.open(f"{web.url}/m.safetensors"), None, rules, skip=["layer0", "layer2"])
    assert_identical(one, {"layer1": wide[1]})
    assert web.traffic.sent < 1.01 * wide[1].nbytes


class CountedFile:
    is_concurrent, has_costly_requests = True, False

    def __init__(self, data):
        self.data, self.fetched = data, []

    def fetch(self, start, stop):
        self.fetched.append(stop - start)
        return self.data[start:stop]


RANGES = st.lists(st.lists(st.integers(0, 9000), min_size=2, max_size=2).map(sorted), max_size=8)


@hypothesis.settings(max_examples=100)
@hypothesis.given(expected=RANGES, others=RANGES, data=st.data())
def test_a_wrong_guess_at_what_will_be_read_changes_no_byte(expected, others, data):
    file = CountedFile(np.random.default_rng(0).bytes(9000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefetch, "_CHUNK_BYTES", 1500)
        patch.setattr(prefetch, "_AHEAD_BYTES", 3000)
        prefetcher = prefetch.Prefetcher(prefetch.Wanted(file, *part) for part in expected)
        for start, stop in data.draw(st.permutations(expected + others)):
            buffer = bytearray(stop - start)
            prefetcher.fill(file, start, memoryview(buffer))
            assert buffer == file.data[start:stop]
        prefetcher.close()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts bytes through /proc")
def test_each_process_reads_only_its_own_shards(tmp_path):
    printed = servers.run_two_hosts("tests.checkpoint.loading_worker", tmp_path, tmp_path)
    assert all("every shard agrees" in text for text in printed)
