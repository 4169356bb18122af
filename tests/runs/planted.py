"""Faults to plant: in a model, one line's text and what replaces it. They are model-labelled.

Every third fault of each table was set aside while the methods were written.
"""

# ruff: noqa: E501

import pathlib
import sys
import types

PORT_FAULTS = [
    ("gpt2", "gelu(h, approximate=True)", "gelu(h, approximate=False)"),
    ("gpt2", '"ln_2", x, 1e-5', '"ln_2", x, 1e-6'),
    ("gpt2", "scores / jnp.sqrt(8.0)", "scores / jnp.sqrt(32.0)"),
    ("gpt2", "k = k.reshape(batch, length, 4, 8)", "k = k.reshape(batch, length, 8, 4).mT"),
    ("gpt2", "(length, length), bool))", "(length, length), bool), 1)"),
    ("gpt2", "q, k, v = jnp.split", "q, v, k = jnp.split"),
    ("gpt2", "x = x + gpt2_attention(w, h)", "x = h + gpt2_attention(w, h)"),
    ("gpt2", "jnp.arange(ids.shape[1])", "jnp.arange(ids.shape[1]) + 1"),
    ("gpt2", '"transformer.ln_f", x, 1e-5', '"transformer.ln_f", x, 1e-6'),
    ("gpt2", 'mixed @ w["attn.c_proj.weight"]', 'mixed @ w["attn.c_proj.weight"].T'),
    ("gpt2", "softmax(scores, axis=-1)", "softmax(scores, axis=-2)"),
    ("gpt2", "bhqk,bkhd->bqhd", "bhqk,bkhd->bhqd"),
    ("gpt2", 'layer_norm(w, "ln_2"', 'layer_norm(w, "ln_1"'),
    ("gpt2", ' + w["mlp.c_fc.bias"]', ""),
    ("gpt2", "jnp.square(centred).mean(-1, keepdims=True)", "x.var(-1, ddof=1, keepdims=True)"),
    ("llama", "a, b = x[..., :4], x[..., 4:]", "a, b = x[..., ::2], x[..., 1::2]"),
    ("llama", "10_000.0 **", "500_000.0 **"),
    ("llama", "k = jnp.repeat(k, 2, axis=2)", "k = jnp.tile(k, (1, 1, 2, 1))"),
    ("llama", "keepdims=True) + 1e-6)", "keepdims=True) + 1e-5)"),
    ("llama", "jax.nn.silu(gate) * up", "jax.nn.silu(up) * gate"),
    ("llama", "jax.nn.silu(gate) * up", "jax.nn.gelu(gate) * up"),
    ("llama", "is_causal=True", "is_causal=False"),
    ("llama", "    return x * scale", "    return x * (1 + scale)"),
    ("llama", "a * cos - b * sin, b * cos + a * sin", "a * cos + b * sin, b * cos - a * sin"),
    ("llama", 'return x + h @ w["mlp.down', 'return h @ w["mlp.down'),
    ("llama", 'v = (h @ w["self_attn.v_proj', 'v = (h @ w["self_attn.k_proj'),
    ("llama", "is_causal=True", "is_causal=True, scale=1 / 8"),
    ("llama", "q, k = rotary(q), rotary(k)", "q, k = rotary(q), k"),
    ("llama", "v = jnp.repeat(v, 2, axis=2)", "v = jnp.tile(v, (1, 1, 2, 1))"),
    ("llama", 'weights["lm_head.weight"]', 'weights["model.embed_tokens.weight"]'),
    ("encoder", "gelu(y, approximate=False)", "gelu(y, approximate=True)"),
    ("encoder", '"norm1", x + y, 1e-12', '"norm1", x + y, 1e-6'),
    ("encoder", "jnp.where(is_real, 0.0, -jnp.inf)", "jnp.where(is_real, 0.0, -1.0)"),
    ("encoder", "3, 4, 8).transpose(2, 0, 3, 1, 4)", "4, 3, 8).transpose(3, 0, 2, 1, 4)"),
    ("encoder", "qkv[0] * 8**-0.5", "qkv[0] * 8**0.5"),
    ("encoder", '"norm2", x + y', '"norm2", y'),
    ("encoder", "x.reshape(len(x), 32, -1).swapaxes(1, 2)", "x.reshape(len(x), -1, 32)"),
    ("encoder", "pooled = x[:, 0]", "pooled = x.mean(1)"),
    ("encoder", "attended.transpose(0, 2, 1, 3).reshape", "attended.reshape"),
    ("encoder", "softmax(logits + bias)", "softmax(logits)"),
    ("encoder", 'jnp.tanh(dense(weights, "head", pooled))', 'dense(weights, "head", pooled)'),
    ("encoder", 'x = x + weights["positions"]', 'x = 32**0.5 * x + weights["positions"]'),
    ("resnet", "(5, 5), 2, padding=2", '(5, 5), 2, padding="SAME"'),
    ("resnet", "epsilon=1e-3", "epsilon=1e-5"),
    ("resnet", "padding=((1, 1), (1, 1))", 'padding="SAME"'),
    ("resnet", "leaky_relu(y, 0.1)", "leaky_relu(y, 0.01)"),
    ("resnet", "nn.GroupNorm(4, epsilon=1e-5", "nn.GroupNorm(4, epsilon=1e-6"),
    ("resnet", "nn.relu(y + shortcut)", "nn.relu(y) + shortcut"),
    ("resnet", "x.transpose(0, 3, 1, 2).reshape", "x.reshape"),
    ("resnet", "padding=2, kernel_dilation=2", "padding=1"),
    ("resnet", "nn.GroupNorm(4,", "nn.GroupNorm(8,"),
    ("resnet", "nn.avg_pool(x", "nn.max_pool(x"),
    ("resnet", "x = nn.relu(x)", "x = nn.silu(x)"),
    ("resnet", 'epsilon=1e-5, name="stem_norm"', 'epsilon=1e-6, name="stem_norm"'),
    ("lstm", "i, f, g, o = jnp.split", "i, g, f, o = jnp.split"),
    ("lstm", "jax.nn.sigmoid(f)", "jax.nn.sigmoid(f + 1)"),
    ("lstm", ' + w["rnn.bias_hh_l0" + suffix]', ""),
    ("lstm", "jax.nn.sigmoid(o) * jnp.tanh(c)", "jax.nn.sigmoid(o) * c"),
    ("lstm", "[forward, backward]", "[backward, forward]"),
    ("lstm", '"_reverse", True', '"_reverse", False'),
    ("lstm", "jax.nn.log_softmax(dense", "jax.nn.softmax(dense"),
    ("gru", "(1 - z) * n + z * h", "z * n + (1 - z) * h"),
    ("gru", "from_x[48:] + r * from_h[48:]", "r * (from_x[48:] + from_h[48:])"),
    ("gru", "r = jax.nn.sigmoid(", "r = jax.nn.hard_sigmoid("),
    ("gru", "states.mean(0)", "states[-1]"),
    ("gru", '@ h + self.w["rnn.bias_hh_l0"]', '@ h + self.w["rnn.bias_ih_l0"]'),
]

# Also: the text of the line at which the NaN is born, if it is another; whether it is born in the
# backward pass; and the iteration.
NAN_FAULTS = [
    ("transformer", "keepdims=True) + 1e-6)", "keepdims=True))", "h = x / lengths", False, 0),
    ("transformer", "[1, 0.5, 1]", "[1, 0, 1]", "jnp.sqrt(hidden", True, 1),
    ("transformer", "jax.nn.log_softmax(logits)", "jnp.log(jax.nn.softmax(logits))", "", False, None),
    ("transformer", "scores.shape, bool))", "scores.shape, bool), -1)", "softmax(jnp.w", False, 0),
    ("transformer", "eps=1e-8", "eps=0.0", "optimiser.update", False, None),
    ("transformer", "[0, 3, 1, 4, 1, 5]", "[10, 3, 1, 4, 1, 5]", "jnp.take", False, None),
    ("transformer", "[1, 0.5, 1]", "[1, 1, -1]", "jnp.sqrt(hidden", False, 2),
    ("convolutional", "nn.softplus(100 * x)", "jnp.log1p(jnp.exp(100 * x))", "", False, None),
    ("convolutional", "epsilon=1e-5", "epsilon=0.0", "", False, None),
    ("convolutional", "jnp.float16) * 8", "jnp.float16) * 8000", "", False, None),
    ("convolutional", "jnp.maximum(weights.sum(), 1)", "weights.sum()", "", False, None),
    ("convolutional", "jnp.where(x > 0, jnp.log(x), 0.0)", "(x > 0) * jnp.log(x - 9)", "", False, None),
    ("recurrent", "jnp.log1p(jnp.abs(x))", "jnp.log1p(x)", "", False, 2),
    ("recurrent", "arccos(0.9 * cosines)", "arccos(cosines)", "", True, None),
    ("recurrent", "optax.safe_norm(states[:4] - states[0], 1e-3,", "jnp.linalg.norm(states[:4] - states[0],", "", True, None),
    ("recurrent", "jnp.maximum(jnp.abs(gradient), 1)", "jnp.abs(gradient)", "", True, 5),
    ("solver", "+ 9 * jnp.eye(4)", "- jnp.eye(4)", "cholesky", False, None),
    ("solver", "x / (5 - n)", "x / (2 - n)", "", False, 2),
    ("solver", "x[-1] - x[0], 0.3", "x[0] - x[-1], 0.3", "", False, None),
    ("solver", "jax.scipy.special.xlogy(target, target)", "(target * jnp.log(target))", "", False, None),
    ("solver", "(1 / target)[1:]", "(1 / target)[:3]", "", False, None),
]  # fmt: skip


def is_set_aside(table, fault):
    return table.index(fault) % 3 == 2


def line_of(file, text):
    path = pathlib.Path(__file__).with_name(file)
    (number,) = (n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line)
    return f"{path}:{number}"


def plant(file, old="", new=""):
    """The module in `file`, with one line changed."""
    path = pathlib.Path(__file__).with_name(file)
    module = sys.modules["planted_module"] = types.ModuleType("planted_module")
    exec(compile(path.read_text().replace(old, new, 1), path, "exec"), vars(module))
    return module
