"""Ragged arrays outside `jit`. A peer takes and gives JAX arrays where treekit does."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tests.benchmarks.everyday import row
from treekit.ragged import Ragged, attention, concatenate, pack, repack, split, unpack

put = jax.device_put


def make_rows(count, *element, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.random((n, *element), np.float32) for n in rng.integers(1, 64, count)]


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def joined(rows):
    return put(np.concatenate(rows)), put(offsets_of([len(x) for x in rows]))


def rows_32():
    return make_rows(32, 8)


def rows_10k():
    return make_rows(10_000)


def jax_rows_1000():
    return put(make_rows(1000, 8))


def token_lists():
    return [(x * 50_000).astype(int).tolist() for x in make_rows(1000)]


def episodes_256():
    return [{"obs": x, "reward": x[:, 0].copy(), "won": True} for x in make_rows(256, 8)]


@row("Ragged.from_rows", "np.concatenate", rows_32, jax_rows_1000, at_least=1)
@row("Ragged.from_rows", "np.concatenate", rows_10k, at_least=2)
def _(rows):
    return lambda: Ragged.from_rows(rows), lambda: joined(rows)


@row("Ragged.from_rows", "np.fromiter", token_lists)
def _(rows):
    def peer():
        values = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return put(values), put(offsets_of([len(x) for x in rows]))

    return lambda: Ragged.from_rows(rows), peer


@row("ragged.pack", "tree.map(np.concatenate)", episodes_256, at_least=1)
def _(episodes):
    def column(*leaves):
        return joined(leaves) if np.ndim(leaves[0]) else put(np.array(leaves))

    return lambda: pack(episodes), lambda: jax.tree.map(column, *episodes)


def slices(r):
    values = np.asarray(r.values)
    return [values[a:b] for a, b in itertools.pairwise(r.offsets.tolist())]


@row("ragged.unpack", "slices, device_put", episodes_256)
def _(episodes):
    def peer():
        columns = slices(batch["obs"]), slices(batch["reward"]), np.asarray(batch["won"])
        return put([dict(zip(batch, leaves)) for leaves in zip(*columns)])

    batch = pack(episodes)
    return lambda: unpack(batch), peer


@row("ragged.split", "sort, deal, np.concatenate", episodes_256)
def _(episodes):
    def peer():
        order = np.argsort(batch["obs"].lengths).reshape(-1, 4).T
        columns = slices(batch["obs"]), slices(batch["reward"])
        return [joined([rows[i] for i in part]) for rows in columns for part in order]

    batch = pack(episodes)
    return lambda: split(batch, 4), peer


@row("Ragged.__iter__", "NumPy slices", rows_10k)
def _(rows):
    r = Ragged.from_rows(rows)
    return lambda: len(list(r)), lambda: len(slices(r))


class Batch:
    """One batch in every form that a call or its peer starts from."""

    def __init__(self, rows):
        self.n, self.x = np.array([len(x) for x in rows]), np.concatenate(rows)
        self.o, self.v = offsets_of(self.n), put(self.x)
        self.r = Ragged(self.v, self.o)
        self.order = np.argsort(self.n)
        self.padded = self.pad(self.x)
        lists = pa.FixedSizeListArray.from_arrays(pa.array(self.x.ravel()), 8)
        self.arrow = pa.ListArray.from_arrays(self.o, lists)
        self.keep = self.r.with_values(self.x[:, 0] > 0.5)
        self.heads = self.r.with_values(self.x.reshape(-1, 2, 4))

    def mask(self, rows=None):
        return np.arange(64) < np.pad(self.n, (0, (rows or len(self.n)) - len(self.n)))[:, None]

    def pad(self, x, rows=None):
        mask = self.mask(rows)
        padded = np.zeros((*mask.shape, *x.shape[1:]), x.dtype)
        padded[mask] = x
        return padded

    def by_padding(self, function):
        """The way to compile once: a jitted `function` of 256 padded rows and their mask."""
        mask = self.mask(256)
        result = np.asarray(function(self.pad(self.x, 256), mask))
        return put(result[mask] if result.shape[:2] == mask.shape else result[: len(self.n)])

    def reduce(self, ufunc, x=None):
        return ufunc.reduceat(self.x if x is None else x, self.o[:-1])

    def spread(self, per_row):
        return np.repeat(per_row, self.n, axis=0)

    def positions(self):
        return np.arange(len(self.x)) - self.spread(self.o[:-1])

    def kept(self, keep):
        return put(self.x[keep]), put(offsets_of(np.add.reduceat(keep, self.o[:-1], dtype=int)))

    def softmax(self):
        weights = np.exp(self.x - self.spread(self.reduce(np.maximum)))
        return weights / self.spread(self.reduce(np.add, weights))

    def var(self):
        centred = self.x - self.spread(self.reduce(np.add) / self.n[:, None])
        return self.reduce(np.add, centred**2) / self.n[:, None]


@functools.cache
def stream():
    """Batches of 150 to 213 rows. No two have the same number of rows or of elements."""
    return [Batch(make_rows(150 + seed, 8, seed=seed)) for seed in range(64)]


def discount(later, reward):
    return (reward + 0.99 * later,) * 2


def layer(x):
    return jnp.tanh(x @ W)


def padded_returns(x, _):
    return jax.lax.scan(discount, x[:, 0] * 0, x.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)


def padded_attention(x, mask):
    x = x.reshape(*mask.shape, 2, 4)
    return jax.nn.dot_product_attention(x, x, x, mask=mask[:, None, None], is_causal=True)


def padded(function):
    return "padded, jit", functools.partial(Batch.by_padding, function=jax.jit(function))


def numpy(function):
    return "NumPy", lambda b: put(function(b))


W, OWN = np.ones((8, 8), np.float32), np.ones((256, 8, 8), np.float32)
ON_A_STREAM = {
    "Ragged": (lambda b: Ragged(b.x, b.o), numpy(lambda b: (b.x, b.o))),
    "Ragged.from_lengths": (
        lambda b: Ragged.from_lengths(b.x, b.n),
        numpy(lambda b: (b.x, offsets_of(b.n))),
    ),
    "Ragged.from_padded": (
        lambda b: Ragged.from_padded(b.padded, b.n),
        numpy(lambda b: (b.padded[b.mask()], offsets_of(b.n))),
    ),
    "Ragged.from_arrow": (
        lambda b: Ragged.from_arrow(b.arrow),
        numpy(lambda b: (b.arrow.values.values.to_numpy(), b.arrow.offsets.to_numpy())),
    ),
    "Ragged.to_arrow": (
        lambda b: b.r.to_arrow(),
        ("from_arrays", lambda b: pa.ListArray.from_arrays(
            b.o, pa.FixedSizeListArray.from_arrays(pa.array(np.asarray(b.v).ravel()), 8)
        )),
    ),
    "Ragged.to_rows": (lambda b: b.r.to_rows(), numpy(lambda b: slices(b.r))),
    "Ragged.to_padded": (lambda b: b.r.to_padded(64), numpy(lambda b: b.pad(b.x))),
    "Ragged.with_capacity": (
        lambda b: b.r.with_capacity(8192),
        numpy(lambda b: np.pad(b.x, [(0, 8192 - len(b.x)), (0, 0)])),
    ),
    "Ragged.with_values": (lambda b: b.r.with_values(b.x), numpy(lambda b: b.x.copy())),
    "Ragged.astype": (lambda b: b.r.astype(np.int32), numpy(lambda b: b.x.astype(np.int32))),
    "Ragged.lengths": (lambda b: b.r.lengths, numpy(lambda b: np.diff(b.o))),
    "Ragged.positions": (lambda b: b.r.positions, numpy(Batch.positions)),
    "Ragged.segment_ids": (
        lambda b: b.r.segment_ids, numpy(lambda b: b.spread(np.arange(len(b.n))))
    ),
    "Ragged[i]": (lambda b: b.r[7], numpy(lambda b: b.x[b.o[7] : b.o[8]])),
    "Ragged[a:b]": (
        lambda b: b.r[7:99], numpy(lambda b: (b.x[b.o[7] : b.o[99]], b.o[7:100] - b.o[7]))
    ),
    "Ragged[:, 1:]": (lambda b: b.r[:, 1:], ("NumPy", lambda b: b.kept(b.positions() > 0))),
    "Ragged[:, 0]": (lambda b: b.r[:, 0], numpy(lambda b: b.x[b.o[:-1]])),
    "Ragged.take": (
        lambda b: b.r.take(b.order),
        ("NumPy", lambda b: joined([b.x[b.o[i] : b.o[i + 1]] for i in b.order])),
    ),
    "Ragged.first, last": (
        lambda b: b.r.last(0), numpy(lambda b: np.where(b.n[:, None] > 0, b.x[b.o[1:] - 1], 0))
    ),
    "Ragged.filter": (
        lambda b: b.r.filter(b.keep), ("NumPy", lambda b: b.kept(np.asarray(b.keep.values)))
    ),
    "Ragged.reverse": (
        lambda b: b.r.reverse(), numpy(lambda b: b.x[b.spread(b.o[1:] - 1) - b.positions()])
    ),
    "ragged.concatenate, rows": (
        lambda b: concatenate([b.r, b.r]),
        ("NumPy", lambda b: joined([x for x in slices(b.r) for _ in range(2)])),
    ),
    "ragged.concatenate, batches": (
        lambda b: concatenate([b.r, b.r], 0),
        numpy(lambda b: (np.concatenate([b.x, b.x]), offsets_of(np.concatenate([b.n, b.n])))),
    ),
    "ragged.repack": (
        lambda b: repack(b.r, "b t (h d) -> b t h d", h=2), numpy(lambda b: b.x.reshape(-1, 2, 4))
    ),
    "Ragged * number": (lambda b: b.r * 2.5, numpy(lambda b: b.x * 2.5)),
    "Ragged + Ragged": (lambda b: b.r + b.r, numpy(lambda b: b.x + b.x)),
    "Ragged - rows": (
        lambda b: b.r - b.padded[:, :1], numpy(lambda b: b.x - b.spread(b.padded[:, 0]))
    ),
    "Ragged.sum, mean": (lambda b: b.r.sum(), numpy(lambda b: b.reduce(np.add))),
    "Ragged.max, min": (lambda b: b.r.max(), numpy(lambda b: b.reduce(np.maximum))),
    "Ragged.var, std": (lambda b: b.r.var(), numpy(Batch.var)),
    "Ragged.softmax, logsumexp": (lambda b: b.r.softmax(), numpy(Batch.softmax)),
    "Ragged.argmax, argmin": (lambda b: b.r.argmax(), padded(lambda x, _: x.argmax(1))),
    "Ragged.cumsum": (lambda b: b.r.cumsum(), padded(lambda x, _: x.cumsum(1))),
    "Ragged @ matrix": (lambda b: b.r @ W, numpy(lambda b: b.x @ W)),
    "Ragged @ matrices": (lambda b: b.r @ OWN[: len(b.n)], padded(lambda x, _: x @ OWN)),
    "Ragged.map": (lambda b: b.r.map(layer), padded(lambda x, _: layer(x))),
    "Ragged.apply": (lambda b: b.r.apply(layer), padded(lambda x, _: layer(x))),
    "Ragged.scan": (lambda b: b.r.scan(discount, 0.0, reverse=True), padded(padded_returns)),
    "ragged.attention": (
        lambda b: attention(b.heads, b.heads, b.heads, causal=True), padded(padded_attention)
    ),
}  # fmt: skip


def in_turn(*calls):
    def prepare(batches):
        turns = [map(call, itertools.cycle(batches)) for call in calls]
        return [functools.partial(next, results) for results in turns]

    return prepare


for name, (ours, (instead, peer)) in ON_A_STREAM.items():
    row(name, instead, stream)(in_turn(ours, peer))
