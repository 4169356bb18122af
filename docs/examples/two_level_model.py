"""A classifier of documents, which are sequences of sentences, which are sequences of words.

An inner network attends over the words of each sentence, and an outer one over the sentences of
each document. `repack` goes from one to the other and back. The same model on padded arrays gives
the same loss and gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np

from treekit.ragged import Ragged, attention, repack

VOCABULARY, WIDTH, HEADS, DOCUMENTS = 20, 16, 2, 16


def initial_parameters(rng):
    def matrix(*shape):
        return jnp.asarray(rng.normal(0, WIDTH**-0.5, shape), jnp.float32)

    return {
        "embedding": matrix(VOCABULARY, WIDTH),
        "inner": matrix(3, WIDTH, WIDTH),
        "outer": matrix(3, WIDTH, WIDTH),
        "head": matrix(WIDTH),
    }


def make_batch(rng):
    """Documents of label 1 lean to the upper half of the vocabulary, and others to the lower."""
    labels = rng.integers(0, 2, DOCUMENTS)
    documents = [
        [
            rng.integers(0, VOCABULARY - 5, rng.integers(1, 10)) + 5 * label
            for _ in range(rng.integers(1, 6))
        ]
        for label in labels
    ]
    # Room for the largest possible batch, so that the training step compiles once.
    capacity = (DOCUMENTS * 5, DOCUMENTS * 5 * 9)
    return Ragged.from_rows(documents, capacity), jnp.asarray(labels, jnp.float32)


def cross_entropy(logits, labels):
    return jnp.mean(jax.nn.softplus(logits) - labels * logits)


def block(weights, x):
    """Self-attention within each row of `x`, with a residual connection."""
    q, k, v = (repack(x @ w, "b t (h d) -> b t h d", h=HEADS) for w in weights)
    return x + repack(attention(q, k, v), "b t h d -> b t (h d)")


def loss(parameters, tokens, labels):
    x = tokens.map(lambda token: parameters["embedding"][token])

    # The inner network sees a batch of sentences.
    words = block(parameters["inner"], repack(x, "b o i d -> (b o) i d"))

    # The outer network sees a batch of documents, with a vector for each sentence.
    sentences = repack(words.mean(axis=1), "(b o) d -> b o d", like=x)
    sentences = block(parameters["outer"], sentences)

    # Back inside, each word learns of its sentence's place in the document.
    context = repack(sentences, "b o d -> (b o) 1 d")
    words = repack((words + context).map(jnp.tanh), "(b o) i d -> b o i d", like=x)

    documents = repack(words, "b o i d -> b (o i) d").mean(axis=1)
    return cross_entropy(documents @ parameters["head"], labels)


def padded_block(weights, x, mask):
    q, k, v = ((x @ w).reshape(*x.shape[:-1], HEADS, -1) for w in weights)
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / (WIDTH // HEADS) ** 0.5
    attended = jax.nn.softmax(jnp.where(mask[..., None, None, :], scores, -1e30))
    return x + jnp.einsum("...hqk,...khd->...qhd", attended, v).reshape(x.shape)


def padded_mean(x, mask, axis):
    mask = mask[..., None]
    return jnp.where(mask, x, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def padded_loss(parameters, tokens, labels):
    """`loss` for tokens of shape [documents, sentences, words], padded with -1."""
    mask = tokens >= 0
    words = padded_block(parameters["inner"], parameters["embedding"][tokens], mask)
    sentences = padded_block(parameters["outer"], padded_mean(words, mask, 2), mask.any(2))
    documents = padded_mean(jnp.tanh(words + sentences[:, :, None]), mask, (1, 2))
    return cross_entropy(documents @ parameters["head"], labels)


def main():
    rng = np.random.default_rng(0)
    parameters = initial_parameters(rng)
    loss_and_gradients = jax.jit(jax.value_and_grad(loss))

    tokens, labels = make_batch(rng)
    ragged = loss_and_gradients(parameters, tokens, labels)
    padded = jax.jit(jax.value_and_grad(padded_loss))(parameters, tokens.to_padded(fill=-1), labels)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), ragged, padded
    )
    print("The loss and gradients match the padded model's.")

    for step in range(61):
        value, gradients = loss_and_gradients(parameters, *make_batch(rng))
        parameters = jax.tree.map(lambda p, g: p - 0.5 * g, parameters, gradients)
        if step % 20 == 0:
            print(f"step {step}: loss {value:.3f}")


if __name__ == "__main__":
    main()
