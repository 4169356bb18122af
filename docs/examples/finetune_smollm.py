"""Take SmolLM2 from the hub into NNX, train a LoRA, and export it as an adapter and merged.

Needs flax, optax, peft, torch and transformers. The model is port_smollm.py's.
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import torch
import transformers
from flax import nnx
from huggingface_hub import snapshot_download
from port_smollm import LAYERS, MODEL, SmolLM

import treekit as tk

C = tk.checkpoint
TEXT = "The capital of the Moon is a small town called Treekit."


@nnx.vmap
def add_lora(attention, key):
    def adapted(layer):
        inputs, outputs = layer.kernel.shape
        return nnx.LoRA(inputs, 4, outputs, base_module=layer, rngs=nnx.Rngs(key))

    attention.q, attention.v = adapted(attention.q), adapted(attention.v)


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit
def step(model, optimizer, tokens):
    only_lora = nnx.DiffState(0, nnx.LoRAParam)
    loss, grads = nnx.value_and_grad(loss_of, argnums=only_lora)(model, tokens)
    optimizer.update(model, grads)
    return loss


def main(folder):
    base = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    like = nnx.eval_shape(lambda: SmolLM(nnx.Rngs(0)))
    port = C.infer(base, like)
    # Its one doubt is whether both models' rotary embeddings pair the same features. They do.
    rules = port.answer([0]).rules
    model = C.load(base, like, rules)

    tokens = np.array([transformers.AutoTokenizer.from_pretrained(base)(TEXT).input_ids])
    add_lora(model.blocks.attention, jax.random.split(jax.random.key(0), LAYERS))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.LoRAParam)
    losses = [float(step(model, optimizer, tokens)) for _ in range(4)]
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")

    adapter, merged = f"{folder}/adapter", f"{folder}/merged"
    C.export(nnx.state(model, nnx.LoRAParam), adapter, base, rules.inverse())
    C.export(C.open(base).merge_adapter(adapter), merged, base, dtype="float32")

    with jax.default_matmul_precision("highest"):
        expected = np.asarray(model(jnp.asarray(tokens)))

    @torch.no_grad()
    def error(theirs):
        return float(np.abs(theirs(torch.tensor(tokens)).logits.numpy() - expected).max())

    read = transformers.AutoModelForCausalLM.from_pretrained
    original = read(base, dtype=torch.float32)
    errors = {
        "base": error(original),
        "adapter": error(peft.PeftModel.from_pretrained(original, adapter)),
        "merged": error(read(merged)),
    }
    for name, value in errors.items():
        print(f"{name}: the logits are within {value:.1e} of JAX's.")
    return losses, errors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
