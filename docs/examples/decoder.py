"""A small language model that trains on packed text, and then generates with a cache.

The rows of a batch are sentences of different lengths, and nothing is padded. The same model on
padded arrays gives the same loss and gradients. The training step calls no host callback, so
`jax.export` takes it.
"""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax

from treekit.ragged import Ragged, attention, concatenate, repack

SENTENCES = [
    "Rows differ.",
    "No padding here.",
    "Offsets say where each row starts.",
    "A cache holds the keys and values of the tokens so far.",
    "Short.",
    "Every row sees only itself, however long its neighbours are.",
]
VOCABULARY, HEADS, END = 128, 2, ord(".")


def initial_parameters(rng, width=32, layers=2, longest=64):
    def matrix(*shape):
        return jnp.asarray(rng.normal(0, width**-0.5, shape), jnp.float32)

    def layer():
        hidden = {"up": matrix(width, 2 * width), "down": matrix(2 * width, width)}
        return {"qkv": matrix(3, width, width), "out": matrix(width, width), **hidden}

    return {
        "tokens": matrix(VOCABULARY, width),
        "positions": matrix(longest, width),
        "layers": [layer() for _ in range(layers)],
        "head": matrix(width, VOCABULARY),
    }


# These act on each token alone, so the ragged model and the padded one share them.


def embed(parameters, token, position):
    return parameters["tokens"][token] + parameters["positions"][position]


def normalise(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def feed_forward(layer, x):
    return x + jax.nn.relu(normalise(x) @ layer["up"]) @ layer["down"]


def block(layer, x, past=None):
    """One layer, and the keys and values that it saw. `past` has those of earlier tokens."""
    normalised = x.map(normalise)
    q, k, v = (repack(normalised @ w, "b t (h d) -> b t h d", h=HEADS) for w in layer["qkv"])
    if past is not None:
        # The cache keeps its capacity, so every step of decoding runs the same program.
        k, v = (concatenate(pair).with_capacity(len(pair[0].values)) for pair in zip(past, (k, v)))
    x = x + repack(attention(q, k, v, causal=True), "b t h d -> b t (h d)") @ layer["out"]
    return x.map(lambda x: feed_forward(layer, x)), (k, v)


def predict(parameters, tokens, positions, cache=None):
    """The logits of the token that follows each of `tokens`, and the new cache."""
    x = tokens.map(lambda token, position: embed(parameters, token, position), positions)
    seen = []
    for number, layer in enumerate(parameters["layers"]):
        x, keys_and_values = block(layer, x, cache and cache[number])
        seen.append(keys_and_values)
    return x.map(normalise) @ parameters["head"], seen


def loss(parameters, text):
    inputs, labels = text[:, :-1], text[:, 1:]
    logits, _ = predict(parameters, inputs, inputs.positions)
    return logits.map(optax.softmax_cross_entropy_with_integer_labels, labels).mean(axis=None)


def padded_losses(parameters, text):
    """Each token's loss and whether it counts, for text of shape [rows, longest] padded with -1."""
    inputs, labels = text[:, :-1], text[:, 1:]
    x = embed(parameters, inputs, jnp.arange(inputs.shape[1])[None])
    for layer in parameters["layers"]:
        q, k, v = ((normalise(x) @ w).reshape(*inputs.shape, HEADS, -1) for w in layer["qkv"])
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = feed_forward(layer, x + attended.reshape(x.shape) @ layer["out"])
    logits = normalise(x) @ parameters["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0)), labels >= 0


def padded_loss(parameters, text):
    losses, counts = padded_losses(parameters, text)
    return losses.mean(where=counts)


optimizer = optax.adam(1e-2)


@jax.jit
def train_step(parameters, state, text):
    value, gradients = jax.value_and_grad(loss)(parameters, text)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(parameters, updates), state, value


@jax.jit
def read_prompts(parameters, prompts):
    logits, cache = predict(parameters, prompts, prompts.positions)
    return logits[:, -1].argmax(axis=-1), cache


@jax.jit
def decode_step(parameters, token, cache):
    """Feed one more token to each row. Its query attends to all of that row's cached keys."""
    new = Ragged.from_lengths(token, np.ones(len(token), int))
    logits, cache = predict(parameters, new, new.with_values(cache[0][0].lengths), cache)
    return logits[:, 0].argmax(axis=-1), cache


def generate(parameters, prompts, steps):
    prompts = prompts.with_capacity(len(prompts.values) + len(prompts) * steps)
    token, cache = read_prompts(parameters, prompts)
    tokens = [token]
    for _ in range(steps - 1):
        token, cache = decode_step(parameters, token, cache)
        tokens.append(token)
    text = concatenate([prompts, np.stack(tokens, axis=1)])
    return text[:, : (text == END).argmax() + 1]


def encode(sentences):
    return Ragged.from_rows([list(sentence.encode()) for sentence in sentences])


def main():
    parameters, text = initial_parameters(np.random.default_rng(0)), encode(SENTENCES)

    ragged = jax.jit(jax.value_and_grad(loss))(parameters, text)
    padded = jax.jit(jax.value_and_grad(padded_loss))(parameters, text.to_padded(fill=-1))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), ragged, padded
    )
    print("The loss and gradients match the padded model's.")

    state = optimizer.init(parameters)
    jax.export.export(train_step)(parameters, state, text)
    print("jax.export takes the training step.")

    for step in range(101):
        parameters, state, value = train_step(parameters, state, text)
        if step % 50 == 0:
            print(f"step {step}: loss {value:.3f}")

    for row in generate(parameters, encode(["Ro", "Offsets say", "A", "Every row"]), steps=55):
        print(bytes(row.tolist()).decode())


if __name__ == "__main__":
    main()
