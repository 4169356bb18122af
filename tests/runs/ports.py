"""Right ports of the models in originals.py, in several styles. Each takes PyTorch's weights."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp


def under(weights, prefix):
    return {k.removeprefix(prefix + "."): v for k, v in weights.items() if k.startswith(prefix)}


def dense(w, name, x):
    return x @ w[name + ".weight"].T + w[name + ".bias"]


def layer_norm(w, name, x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    normal = centred / jnp.sqrt(variance + epsilon)
    return normal * w[name + ".weight"] + w[name + ".bias"]


# GPT-2: plain functions, in a Python loop


def gpt2_attention(w, x):
    batch, length, width = x.shape
    fused = x @ w["attn.c_attn.weight"] + w["attn.c_attn.bias"]
    q, k, v = jnp.split(fused, 3, axis=-1)
    q = q.reshape(batch, length, 4, 8)
    k = k.reshape(batch, length, 4, 8)
    v = v.reshape(batch, length, 4, 8)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    scores = scores / jnp.sqrt(8.0)
    causal = jnp.tril(jnp.ones((length, length), bool))
    scores = jnp.where(causal, scores, -1e9)
    attention = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, v)
    mixed = mixed.reshape(batch, length, width)
    return mixed @ w["attn.c_proj.weight"] + w["attn.c_proj.bias"]


def gpt2(weights, ids):
    x = weights["transformer.wte.weight"][ids]
    positions = jnp.arange(ids.shape[1])
    x = x + weights["transformer.wpe.weight"][positions]
    for n in range(2):
        w = under(weights, f"transformer.h.{n}")
        h = layer_norm(w, "ln_1", x, 1e-5)
        x = x + gpt2_attention(w, h)
        h = layer_norm(w, "ln_2", x, 1e-5)
        h = h @ w["mlp.c_fc.weight"] + w["mlp.c_fc.bias"]
        h = jax.nn.gelu(h, approximate=True)
        x = x + h @ w["mlp.c_proj.weight"] + w["mlp.c_proj.bias"]
    x = layer_norm(weights, "transformer.ln_f", x, 1e-5)
    return x @ weights["transformer.wte.weight"].T


# Llama: jitted, with its layers in a scan


def rms_norm(x, scale):
    x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
    return x * scale


def rotary(x):
    frequencies = 10_000.0 ** (-jnp.arange(0, 8, 2) / 8)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = x[..., :4], x[..., 4:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama_layer(x, w):
    batch, length, _ = x.shape
    h = rms_norm(x, w["input_layernorm.weight"])
    q = (h @ w["self_attn.q_proj.weight"].T).reshape(batch, length, 4, 8)
    k = (h @ w["self_attn.k_proj.weight"].T).reshape(batch, length, 2, 8)
    v = (h @ w["self_attn.v_proj.weight"].T).reshape(batch, length, 2, 8)
    q, k = rotary(q), rotary(k)
    k = jnp.repeat(k, 2, axis=2)
    v = jnp.repeat(v, 2, axis=2)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x = x + mixed.reshape(x.shape) @ w["self_attn.o_proj.weight"].T
    h = rms_norm(x, w["post_attention_layernorm.weight"])
    gate = h @ w["mlp.gate_proj.weight"].T
    up = h @ w["mlp.up_proj.weight"].T
    h = jax.nn.silu(gate) * up
    return x + h @ w["mlp.down_proj.weight"].T, None


@jax.jit
def llama(weights, ids):
    layers = [under(weights, f"model.layers.{n}") for n in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    x = weights["model.embed_tokens.weight"][ids]
    x, _ = jax.lax.scan(llama_layer, x, stacked)
    return rms_norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T


# An encoder of PyTorch's own layers, with patches, a padding mask and norms after the residuals


def encoder_layer(w, x, is_real):
    qkv = x @ w["self_attn.in_proj_weight"].T + w["self_attn.in_proj_bias"]
    qkv = qkv.reshape(*x.shape[:2], 3, 4, 8).transpose(2, 0, 3, 1, 4)
    queries = qkv[0] * 8**-0.5
    logits = queries @ qkv[1].swapaxes(-1, -2)
    bias = jnp.where(is_real, 0.0, -jnp.inf)[:, None, None, :]
    attended = jax.nn.softmax(logits + bias) @ qkv[2]
    attended = attended.transpose(0, 2, 1, 3).reshape(x.shape)
    y = dense(w, "self_attn.out_proj", attended)
    x = layer_norm(w, "norm1", x + y, 1e-12)
    y = dense(w, "linear1", x)
    y = jax.nn.gelu(y, approximate=False)
    y = dense(w, "linear2", y)
    return layer_norm(w, "norm2", x + y, 1e-12)


def encoder(weights, images, is_real):
    x = jax.lax.conv(images, weights["patches.weight"], (4, 4), "VALID")
    x = x + weights["patches.bias"][:, None, None]
    x = x.reshape(len(x), 32, -1).swapaxes(1, 2)
    x = x + weights["positions"]
    for n in range(2):
        x = encoder_layer(under(weights, f"layers.{n}"), x, is_real)
    pooled = x[:, 0]
    return jnp.tanh(dense(weights, "head", pooled))


# A residual network: linen, channels last


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (5, 5), 2, padding=2, use_bias=False, name="stem")(x)
        x = nn.BatchNorm(True, epsilon=1e-5, name="stem_norm")(x)
        x = nn.relu(x)
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        y = nn.Conv(16, (3, 3), 2, padding=1, use_bias=False, name="first")(x)
        y = nn.BatchNorm(True, epsilon=1e-3, name="first_norm")(y)
        y = nn.leaky_relu(y, 0.1)
        y = nn.Conv(16, (3, 3), padding=2, kernel_dilation=2, name="second")(y)
        y = nn.GroupNorm(4, epsilon=1e-5, name="second_norm")(y)
        shortcut = nn.Conv(16, (1, 1), 2, name="shortcut")(x)
        x = nn.relu(y + shortcut)
        x = nn.avg_pool(x, (2, 2), (2, 2))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return nn.Dense(10, name="head")(x)


def resnet(weights, images):
    params, statistics = {}, {}
    for name, value in weights.items():
        layer, kind = name.split(".")
        if kind.startswith("running"):
            statistics.setdefault(layer, {})[kind.removeprefix("running_")] = value
        elif kind == "weight" and value.ndim > 1:
            kernel = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
            params.setdefault(layer, {})["kernel"] = kernel
        else:
            params.setdefault(layer, {})[kind.replace("weight", "scale")] = value
    variables = {"params": params, "batch_stats": statistics}
    return ResNet().apply(variables, images.transpose(0, 2, 3, 1))


# A bidirectional LSTM in scans


def lstm_direction(w, xs, suffix, reverse):
    def step(state, x):
        h, c = state
        gates = x @ w["rnn.weight_ih_l0" + suffix].T + h @ w["rnn.weight_hh_l0" + suffix].T
        gates = gates + w["rnn.bias_ih_l0" + suffix] + w["rnn.bias_hh_l0" + suffix]
        i, f, g, o = jnp.split(gates, 4, -1)
        keep = jax.nn.sigmoid(f)
        c = keep * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    start = jnp.zeros((xs.shape[1], 24))
    return jax.lax.scan(step, (start, start), xs, reverse=reverse)[1]


def lstm(weights, xs):
    forward = lstm_direction(weights, xs, "", False)
    backward = lstm_direction(weights, xs, "_reverse", True)
    both = jnp.concatenate([forward, backward], -1)
    return jax.nn.log_softmax(dense(weights, "head", both))


# A GRU: Equinox, one example at a time under vmap


class GRU(eqx.Module):
    w: dict

    def step(self, h, x):
        from_x = self.w["rnn.weight_ih_l0"] @ x + self.w["rnn.bias_ih_l0"]
        from_h = self.w["rnn.weight_hh_l0"] @ h + self.w["rnn.bias_hh_l0"]
        r = jax.nn.sigmoid(from_x[:24] + from_h[:24])
        z = jax.nn.sigmoid(from_x[24:48] + from_h[24:48])
        n = jnp.tanh(from_x[48:] + r * from_h[48:])
        h = (1 - z) * n + z * h
        return h, h

    def __call__(self, xs):
        _, states = jax.lax.scan(lambda h, x: self.step(h, x), jnp.zeros(24), xs)
        summary = states.mean(0)
        return dense(self.w, "head", summary)


def gru(weights, xs):
    return eqx.filter_jit(eqx.filter_vmap(GRU(weights), in_axes=1))(xs)
