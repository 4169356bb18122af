"""Published weights go into JAX models with no rule written by hand, and give PyTorch's outputs."""

import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download

from tests.infer.grading import first_guess
from tests.support import EXAMPLES, require
from treekit import checkpoint as ck

pytestmark = [pytest.mark.standard_promotion, pytest.mark.slow, pytest.mark.any_jax]


def test_distilgpt2_into_equinox():
    require("torch")
    require("transformers")
    port, error = runpy.run_path(str(EXAMPLES / "infer_gpt2.py"))["main"]()
    assert error < 1e-3
    assert port.doubts == []
    assert all(".dropout." in name for name in port.missing)


def unit(x, width, size, stride=1):
    x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=True)(x)


class Residual(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = unit(nn.relu(unit(x, self.width, 3, self.stride)), self.width, 3)
        return nn.relu(y + (x if self.stride == 1 else unit(x, self.width, 1, self.stride)))


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.relu(unit(images, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width in (64, 128, 256, 512):
            x = Residual(width, 1 if width == 64 else 2)(x)
            x = Residual(width, 1)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


def test_resnet18_into_linen_with_nothing_named():
    require("torch")
    reference = runpy.run_path(str(EXAMPLES / "port_resnet.py"))
    weights = hf_hub_download(reference["MODEL"], "model.safetensors")
    images = np.random.default_rng(0).normal(size=(1, 96, 96, 3)).astype(np.float32)
    like = jax.eval_shape(ResNet18().init, jax.random.key(0), images)
    port = ck.infer(weights, like)
    assert port.doubts == port.missing == []
    assert len(port.rules) < 30
    logits = jax.jit(ResNet18().apply)(ck.load(weights, like, port.rules), images)
    np.testing.assert_allclose(logits, reference["pytorch_logits"](weights, images), atol=1e-3)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.fc1, self.fc2 = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)

    def __call__(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.fc2(nnx.gelu(self.fc1(self.norm2(x)), approximate=False))


class ViT(nnx.Module):
    def __init__(self, rngs):
        self.patches = nnx.Conv(3, 768, (16, 16), 16, rngs=rngs)
        self.cls = nnx.Param(jnp.zeros((1, 1, 768)))
        self.positions = nnx.Param(jnp.zeros((197, 768)))
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 12))
        self.norm = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.head = nnx.Linear(768, 1000, rngs=rngs)

    def __call__(self, image):
        x = jnp.concatenate([self.cls[...], self.patches(image).reshape(1, -1, 768)], 1)
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(self.norm(through(x + self.positions[...], self.blocks))[:, 0])


def test_vit_into_nnx_with_stacked_layers():
    torch, transformers = require("torch"), require("transformers")
    name = "google/vit-base-patch16-224"
    weights = hf_hub_download(name, "model.safetensors")
    graph, like = nnx.split(nnx.eval_shape(lambda: ViT(nnx.Rngs(0))))
    port = ck.infer(weights, like)
    assert port.missing == port.unused == []
    assert len(port.rules) < 30

    image = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
    with torch.no_grad():
        theirs = transformers.ViTForImageClassification.from_pretrained(name).eval()
        expected = theirs(torch.tensor(image).permute(0, 3, 1, 2)).logits.numpy()
    logits = nnx.merge(graph, ck.load(weights, like, first_guess(port)))(image)
    np.testing.assert_allclose(logits, expected, atol=1e-3)
