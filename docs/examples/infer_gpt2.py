"""Port distilgpt2 into Equinox with no rule written by hand, and check it against PyTorch.

Needs equinox, torch and transformers.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import treekit as tk

MODEL = "distilbert/distilgpt2"
LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 6, 768, 12, 50257, 1024


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        first, second = jax.random.split(key)
        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        self.attention_norm, self.mlp_norm = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, **biases, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=second)

    def __call__(self, x):
        y = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(y, y, y, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x))


class GPT2(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm

    def __init__(self, key):
        first, second, *others = jax.random.split(key, 2 + LAYERS)
        self.tokens = eqx.nn.Embedding(VOCABULARY, WIDTH, key=first)
        self.positions = eqx.nn.Embedding(CONTEXT, WIDTH, key=second)
        self.blocks = [Block(key) for key in others]
        self.norm = eqx.nn.LayerNorm(WIDTH)

    def __call__(self, tokens):
        x = jax.vmap(self.tokens)(tokens) + self.positions.weight[: len(tokens)]
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.norm)(x) @ self.tokens.weight.T


def main():
    import torch
    import transformers

    theirs = transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=8)
    with torch.no_grad():
        logits = theirs(torch.tensor(tokens[None])).logits[0].numpy()

    @eqx.filter_jit
    def score(model):
        with jax.default_matmul_precision("highest"):
            return jnp.abs(model(tokens) - logits).max()

    like = eqx.filter_eval_shape(GPT2, jax.random.key(0))
    port = tk.checkpoint.infer(theirs.state_dict(), like, score)
    print(port)

    # What is missing is the settings of Equinox's dropout, which `like` has.
    model = tk.checkpoint.load(theirs.state_dict(), like, port.rules, keep=port.missing)
    error = float(score(model))
    print(f"The logits are within {error:.1e} of PyTorch's.")
    return port, error


if __name__ == "__main__":
    main()
