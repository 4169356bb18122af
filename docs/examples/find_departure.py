"""Find the first layer at which a Flax port departs from its PyTorch original.

The weights load without complaint, yet the outputs differ. Recording each layer's output on both
sides, and giving the two records to `diff`, shows where the trouble starts.
"""

import collections
import functools
import re

import flax.linen as nn
import jax
import numpy as np
import torch

import treekit as tk

WIDTH, DEPTH = 16, 12


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.up = torch.nn.Linear(WIDTH, WIDTH)
        self.down = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))


def torch_model():
    torch.manual_seed(0)
    blocks = torch.nn.Sequential(*(TorchBlock() for _ in range(DEPTH)))
    return torch.nn.Sequential(collections.OrderedDict(blocks=blocks)).eval()


class Block(nn.Module):
    approximate: bool

    @nn.compact
    def __call__(self, x):
        y = nn.Dense(WIDTH, name="up")(nn.LayerNorm(epsilon=1e-5, name="norm")(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(y, approximate=self.approximate))


class Port(nn.Module):
    approximate: bool = True  # the mistake: this is JAX's default for GELU, but not PyTorch's

    @nn.compact
    def __call__(self, x):
        for n in range(DEPTH):
            x = Block(self.approximate, name=f"blocks_{n}")(x)
        return x


def load_weights(original, x):
    rule = tk.checkpoint.Rule
    rules = [
        rule("blocks.{n}.norm.weight", "blocks_{n}.norm.scale"),
        rule("blocks.{n}.{layer}.weight", "blocks_{n}.{layer}.kernel", rearrange="o i -> i o"),
        rule("blocks.{n}.{layer}.bias", "blocks_{n}.{layer}.bias"),
    ]
    like = jax.eval_shape(Port().init, jax.random.key(0), x)["params"]
    return tk.checkpoint.load(original.state_dict(), like, rules)


def torch_outputs(model, x):
    """Each layer's output by name, in the order that the layers ran."""
    outputs = collections.OrderedDict()  # JAX would sort a plain dict

    def keep(name, module, inputs, output):
        outputs[name] = output.clone()  # a later layer may work in place

    hooks = [
        module.register_forward_hook(functools.partial(keep, name))
        for name, module in model.named_modules()
        if not list(module.children())
    ]
    with torch.no_grad():
        model(torch.from_numpy(x))
    for hook in hooks:
        hook.remove()
    return outputs


def flax_outputs(port, params, x, names):
    """The same layers' outputs, under PyTorch's names."""
    _, state = port.apply({"params": params}, x, capture_intermediates=True)
    captured = tk.to_flat(state["intermediates"])
    flax_names = (re.sub(r"\.(\d+)", r"_\1", name) + ".__call__.0" for name in names)
    return collections.OrderedDict(zip(names, map(captured.get, flax_names)))


def compare(original, port, params, x):
    expected = torch_outputs(original, x)
    return tk.diff(flax_outputs(port, params, x, expected), expected, rtol=1e-5, atol=1e-5)


def main():
    x = np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)
    original = torch_model()
    params = load_weights(original, x)

    differences = compare(original, Port(), params, x)
    print(differences)
    first = differences[0]
    print(f"The port departs at {first.path}, by {first.error:.1e}.")

    # `up` still agrees and `down` doesn't, so the fault is between them: the activation.
    print("With the exact GELU:", compare(original, Port(approximate=False), params, x))


if __name__ == "__main__":
    main()
