"""Find the one wrong line in a port of distilgpt2, whose weights load without complaint.

Needs huggingface-hub, torch and transformers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import treekit as tk

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def norm(layer, x):
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * layer["weight"] + layer["bias"]


def gpt2(params, tokens, approximate):
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    for n in range(LAYERS):
        block = params["h"][str(n)]
        fused = dense(block["attn"]["c_attn"], norm(block["ln_1"], x))
        q, k, v = (part.reshape(*tokens.shape, HEADS, -1) for part in jnp.split(fused, 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(block["attn"]["c_proj"], mixed.reshape(x.shape))
        hidden = dense(block["mlp"]["c_fc"], norm(block["ln_2"], x))
        hidden = jax.nn.gelu(hidden, approximate=approximate)
        x = x + dense(block["mlp"]["c_proj"], hidden)
    return norm(params["ln_f"], x) @ params["wte"]["weight"].T


def load():
    original = transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()
    params = {}
    for name, tensor in original.transformer.state_dict().items():
        *parents, last = name.split(".")
        node = params
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = jnp.array(tensor.numpy())
    return original, params, np.random.default_rng(0).integers(50257, size=(1, 32))


def main():
    original, params, tokens = load()
    reference = tk.record(original, tokens)
    wrong = tk.diff_runs(reference, tk.record(gpt2, params, tokens, approximate=False))
    print(wrong)
    mended = tk.diff_runs(reference, tk.record(gpt2, params, tokens, approximate=True))
    print(mended)  # GPT-2 was trained with the approximate GELU
    return wrong, mended


if __name__ == "__main__":
    main()
