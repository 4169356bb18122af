"""Find the line, and the layer, at which a scanned transformer's gradients turn to NaN.

The loss is finite. One layer has a head whose queries are all zero, as after pruning, and the
derivative of a norm at zero is not. Needs flax and optax.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import treekit as tk

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 32, 4, 100


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, HEADS, width // HEADS), use_bias=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.unstack(self.qkv(self.norm(x)), axis=2)
        q = q / (jnp.linalg.norm(q, axis=-1, keepdims=True) + 1e-6)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + self.down(jax.nn.gelu(self.up(x)))


class Transformer(nnx.Module):
    def __init__(self, width, rngs):
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        keys = jax.random.split(rngs.params(), LAYERS)
        self.blocks = nnx.vmap(lambda key: Block(width, nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(through(self.embed(tokens), self.blocks))


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit
def step(model, optimiser, tokens):
    loss, gradients = nnx.value_and_grad(loss_of)(model, tokens)
    optimiser.update(model, gradients)
    return loss


def build(width=WIDTH):
    model = Transformer(width, nnx.Rngs(0))
    kernel = model.blocks.qkv.kernel
    kernel[...] = kernel[...].at[2, :, 0, 1].set(0)  # layer 2, queries, head 1
    tokens = jax.random.randint(jax.random.key(1), (4, 33), 0, VOCABULARY)
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), tokens


def main():
    births = tk.explain_nans(step, *build())
    print(*births, sep="\n")
    return births


if __name__ == "__main__":
    main()
