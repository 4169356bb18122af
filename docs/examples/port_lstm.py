"""Run a PyTorch LSTM of two layers in Flax.

Needs flax and torch. The rules are in lstm.toml.
"""

import pathlib

import flax.linen as nn
import jax
import numpy as np
import torch

import treekit as tk

RULES = pathlib.Path(__file__).with_name("lstm.toml")
INPUTS, WIDTH, LAYERS = 5, 8, 2


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, x):
        for n in range(LAYERS):
            x = nn.RNN(nn.LSTMCell(WIDTH, name=f"cells_{n}"))(x)
        return x


def main():
    torch.manual_seed(0)
    original = torch.nn.LSTM(INPUTS, WIDTH, LAYERS, batch_first=True)
    x = np.random.default_rng(0).normal(size=(3, 20, INPUTS)).astype(np.float32)

    like = jax.eval_shape(LSTM().init, jax.random.key(0), x)
    variables = tk.checkpoint.load(original.state_dict(), like, RULES)

    with torch.no_grad(), jax.default_matmul_precision("highest"):
        expected = original(torch.tensor(x))[0].numpy()
        error = float(np.abs(LSTM().apply(variables, x) - expected).max())
    print(f"The outputs are within {error:.1e} of PyTorch's.")
    return error


if __name__ == "__main__":
    main()
