"""Move SmolLM2 from PyTorch into NNX with stacked layers, and export it for transformers again.

Needs flax, torch and transformers. The rules are in smollm.toml.
"""

import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import treekit as tk

MODEL = "HuggingFaceTB/SmolLM2-135M"
RULES = tk.checkpoint.Rules.from_file(pathlib.Path(__file__).with_name("smollm.toml"))
LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, VOCABULARY = 30, 576, 1536, 9, 3, 64, 49152

# The weights stay in bfloat16, as they are published. The arithmetic is in float32.
DTYPES = {"param_dtype": jnp.bfloat16, "dtype": jnp.float32}
Linear = functools.partial(nnx.Linear, use_bias=False, **DTYPES)
Norm = functools.partial(nnx.RMSNorm, WIDTH, epsilon=1e-5, **DTYPES)


def rotate(x):
    angles = np.outer(np.arange(x.shape[1]), 100_000.0 ** -(np.arange(0, HEAD, 2) / HEAD))[:, None]
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.q = Linear(WIDTH, HEADS * HEAD, rngs=rngs)
        self.k = Linear(WIDTH, KV_HEADS * HEAD, rngs=rngs)
        self.v = Linear(WIDTH, KV_HEADS * HEAD, rngs=rngs)
        self.o = Linear(HEADS * HEAD, WIDTH, rngs=rngs)

    def __call__(self, x):
        q, k, v = (f(x).reshape(*x.shape[:2], -1, HEAD) for f in (self.q, self.k, self.v))
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return self.o(mixed.reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.gate = Linear(WIDTH, HIDDEN, rngs=rngs)
        self.up = Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = Linear(HIDDEN, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.input_norm, self.attention = Norm(rngs=rngs), Attention(rngs)
        self.post_attention_norm, self.mlp = Norm(rngs=rngs), MLP(rngs)

    def __call__(self, x):
        x = x + self.attention(self.input_norm(x))
        return x + self.mlp(self.post_attention_norm(x))


class SmolLM(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs, **DTYPES)
        keys = jax.random.split(rngs.params(), LAYERS)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        self.norm = Norm(rngs=rngs)

    def __call__(self, tokens):
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(self.norm(through(self.embed(tokens), self.blocks)))


def port(original):
    like = nnx.eval_shape(lambda: SmolLM(nnx.Rngs(0)))
    return tk.checkpoint.load(original.state_dict(), like, RULES)


def main(folder):
    read = functools.partial(transformers.LlamaForCausalLM.from_pretrained, dtype=torch.bfloat16)
    original = read(MODEL)
    model = port(original)

    tk.checkpoint.export(model, folder, f"hf://{MODEL}", RULES.inverse(), max_shard_size="100MB")
    before, after = original.state_dict(), read(folder).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    print(f"{len(changed)} of {len(before)} tensors changed on the way there and back.")

    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, 16))
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        expected = original.float()(torch.tensor(tokens)).logits.numpy()
        error = float(np.abs(np.asarray(model(jnp.asarray(tokens))) - expected).max())
    print(f"The logits are within {error:.1e} of PyTorch's.")
    return changed, error


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
