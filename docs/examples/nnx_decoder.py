"""A decoder of stock Flax NNX layers, which trains with dropout on all the devices there are.

Each device gets a part of the rows. With dropout off, the loss is that of the same layers on rows
that are packed to one length, with segment masks. To try four devices on a CPU, set
XLA_FLAGS=--xla_force_host_platform_device_count=4.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treekit.ragged import Ragged, attention

SENTENCES = [
    "Rows differ.",
    "No padding here.",
    "Offsets say where each row starts.",
    "Each device gets about as many tokens as the others.",
    "Short.",
    "Every row sees only itself.",
    "The layers are Flax's own.",
]
VOCABULARY, WIDTH, HEADS, DROPOUT = 128, 32, 2, 0.1


def alibi(head, query, key):
    return (key - query) * 0.25 ** (head + 1)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        )
        self.dropout = nnx.Dropout(DROPOUT)

    def __call__(self, x, rngs):
        qkv = x.apply(self.norm).apply(self.qkv)
        q, k, v = (qkv[:, :, i] for i in range(3))
        rate = 0.0 if self.dropout.deterministic else DROPOUT
        heads = attention(q, k, v, causal=True, bias=alibi, dropout=rate, key=rngs.dropout())
        x = x + heads.apply(self.out).apply(self.dropout, rngs=rngs)
        return x + x.apply(self.mlp).apply(self.dropout, rngs=rngs)


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.first, self.second = Block(rngs), Block(rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens, rngs):
        return self.second(self.first(tokens.apply(self.embed), rngs), rngs).apply(self.head)


def loss(parameters, graph, parts, key):
    def of_part(text, key):
        logits = nnx.merge(graph, parameters)(text[:, :-1], nnx.Rngs(dropout=key))
        losses = logits.map(optax.softmax_cross_entropy_with_integer_labels, text[:, 1:])
        return losses.sum(axis=None), losses.lengths.sum()

    # Parts differ in their numbers of tokens, so the mean is taken over all of them at once.
    totals, counts = jax.vmap(of_part)(parts, jax.random.split(key, jax.device_count()))
    return totals.sum() / counts.sum()


@nnx.jit
def packed_loss(model, tokens, labels, segments):
    """The same layers on one long row, where `segments` says which sentence a token is from."""
    head, query, key = jnp.ogrid[:HEADS, : len(tokens), : len(tokens)]
    options = {"bias": alibi(head, query, key), "mask": segments[:, None] == segments}
    x = model.embed(tokens)
    for block in model.first, model.second:
        q, k, v = block.qkv(block.norm(x)).swapaxes(0, 1)
        x = x + block.out(jax.nn.dot_product_attention(q, k, v, is_causal=True, **options))
        x = x + block.mlp(x)
    return optax.softmax_cross_entropy_with_integer_labels(model.head(x), labels).mean()


def main():
    rows = [list(sentence.encode()) for sentence in SENTENCES]
    mesh = Mesh(np.array(jax.devices()), ["data"])
    parts = Ragged.from_rows(rows).split(mesh.size)
    parts = jax.device_put(parts, NamedSharding(mesh, PartitionSpec("data")))
    model = nnx.jit(lambda: Decoder(nnx.Rngs(0)))()

    model.eval()
    graph, parameters = nnx.split(model)
    ragged = jax.jit(loss, static_argnums=1)(parameters, graph, parts, jax.random.key(0))
    columns = [(*pair, i) for i, row in enumerate(rows) for pair in itertools.pairwise(row)]
    np.testing.assert_allclose(ragged, packed_loss(model, *np.transpose(columns)), rtol=1e-5)
    print(f"On {mesh.size} devices, the loss matches the packed model's.")

    model.train()
    graph, optimizer = nnx.graphdef(model), optax.adam(1e-2)

    @jax.jit
    def train_step(parameters, state, parts, key):
        value, gradients = jax.value_and_grad(loss)(parameters, graph, parts, key)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    everywhere = NamedSharding(mesh, PartitionSpec())
    parameters, state = jax.device_put((parameters, optimizer.init(parameters)), everywhere)
    for step in range(31):
        parameters, state, value = train_step(parameters, state, parts, jax.random.key(step))
        if step % 10 == 0:
            print(f"step {step}: loss {value:.3f}")


if __name__ == "__main__":
    main()
