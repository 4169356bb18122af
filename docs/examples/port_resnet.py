"""Port timm's ResNet-18 into Flax, and check it against PyTorch.

Needs flax, huggingface-hub, safetensors and torch. The rules are in resnet.toml.
"""

import functools
import pathlib

import flax.linen as nn
import jax
import numpy as np
from huggingface_hub import hf_hub_download

import treekit as tk

MODEL = "timm/resnet18.a1_in1k"
RULES = pathlib.Path(__file__).with_name("resnet.toml")

Conv = functools.partial(nn.Conv, use_bias=False)
Norm = functools.partial(nn.BatchNorm, use_running_average=True, epsilon=1e-5)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = Conv(self.width, (3, 3), self.stride, padding=1, name="conv1")(x)
        y = nn.relu(Norm(name="bn1")(y))
        y = Norm(name="bn2")(Conv(self.width, (3, 3), padding=1, name="conv2")(y))
        if self.stride > 1:
            x = Conv(self.width, (1, 1), self.stride, padding=0, name="downsample.0")(x)
            x = Norm(name="downsample.1")(x)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(Norm(name="bn1")(Conv(64, (7, 7), 2, padding=3, name="conv1")(images)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate((64, 128, 256, 512), 1):
            x = Block(width, 1 if stage == 1 else 2, name=f"layer{stage}.0")(x)
            x = Block(width, 1, name=f"layer{stage}.1")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def port(weights):
    images = jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
    like = jax.eval_shape(ResNet18().init, jax.random.key(0), images)
    return tk.checkpoint.load(weights, like, rules=RULES)


def pytorch_logits(weights, images):
    """The network again in plain PyTorch, which loads the file under its own names."""
    import torch
    from safetensors.torch import load_file
    from torch import nn

    class Residual(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            self.conv1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
            self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
            shortcut = nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*shortcut) if before != after else nn.Identity()

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.act, net.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for n, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(f"layer{n}", nn.Sequential(Residual(before, after), Residual(after, after)))
    net.average, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net.load_state_dict(load_file(weights))
    with torch.no_grad():
        return net.eval()(torch.tensor(images).permute(0, 3, 1, 2)).numpy()


def main():
    weights = hf_hub_download(MODEL, "model.safetensors")
    images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(ResNet18().apply)(port(weights), images)
    error = float(np.abs(np.asarray(logits) - pytorch_logits(weights, images)).max())
    print(f"The logits are within {error:.1e} of PyTorch's.")
    return error


if __name__ == "__main__":
    main()
