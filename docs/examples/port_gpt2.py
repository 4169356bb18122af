"""Port distilgpt2 into an NNX model with stacked layers, and check it against PyTorch.

Needs flax, huggingface-hub, torch and transformers. The rules are in gpt2.toml.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download

import treekit as tk

MODEL = "distilbert/distilgpt2"
RULES = pathlib.Path(__file__).with_name("gpt2.toml")
LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 6, 768, 12, 50257, 1024


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm_1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm_2 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.mlp_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.mlp_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm_1(x), mask=mask)
        return x + self.mlp_proj(jax.nn.gelu(self.mlp_fc(self.norm_2(x))))


class GPT2(nnx.Module):
    def __init__(self, rngs):
        self.wte = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        keys = jax.random.split(rngs.params(), LAYERS)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        mask = nnx.make_causal_mask(tokens)

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def through(x, block):
            return block(x, mask)

        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[-1]))
        return self.wte.attend(self.norm(through(x, self.blocks)))


def port(weights):
    # eval_shape makes no arrays: the only copy of the weights is the one that is loaded.
    graph, like = nnx.split(nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))))
    return nnx.merge(graph, tk.checkpoint.load(weights, like, rules=RULES))


def pytorch_logits(tokens):
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def main():
    model = port(hf_hub_download(MODEL, "model.safetensors"))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, 16))
    with jax.default_matmul_precision("highest"):
        logits = model(jnp.asarray(tokens))
    error = float(np.abs(np.asarray(logits) - pytorch_logits(tokens)).max())
    print(f"The logits are within {error:.1e} of PyTorch's.")
    return error


if __name__ == "__main__":
    main()
