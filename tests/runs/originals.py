"""Small PyTorch models with random weights, and an input for each."""

import functools

import numpy as np

from tests.support import require

torch = require("torch")
transformers = require("transformers")
nn = torch.nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, 4)
        self.positions = nn.Parameter(torch.randn(16, 32))
        options = {"activation": "gelu", "layer_norm_eps": 1e-12, "batch_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, **options) for _ in range(2)
        )
        self.head = nn.Linear(32, 10)

    def forward(self, images, is_real):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~is_real)
        return self.head(x[:, 0]).tanh()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 8, 5, 2, 2, bias=False), nn.BatchNorm2d(8)
        self.first, self.first_norm = (
            nn.Conv2d(8, 16, 3, 2, 1, bias=False),
            nn.BatchNorm2d(16, 1e-3),
        )
        self.second, self.second_norm = nn.Conv2d(16, 16, 3, 1, 2, 2), nn.GroupNorm(4, 16)
        self.shortcut, self.head = nn.Conv2d(8, 16, 1, 2), nn.Linear(64, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem_norm(self.stem(x)).relu_(), 3, 2, 1)
        y = nn.functional.leaky_relu(self.first_norm(self.first(x)), 0.1, inplace=True)
        y = self.second_norm(self.second(y))
        y += self.shortcut(x)
        return self.head(nn.functional.avg_pool2d(y.relu_(), 2).flatten(1))


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(12, 24, bidirectional=True), nn.Linear(48, 10)

    def forward(self, xs):
        return self.head(self.rnn(xs)[0]).log_softmax(-1)


class GRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(12, 24), nn.Linear(24, 10)

    def forward(self, xs):
        return self.head(self.rnn(xs)[0].mean(0))


def _gpt2():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 20, "vocab_size": 50}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def _llama():
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=50,
    )
    return transformers.LlamaForCausalLM(config)


@functools.cache
def original(name, spread=0.1):
    """A model, its weights and its inputs. `spread` is the noise added to its initial values."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    make, *inputs = {
        "gpt2": (_gpt2, rng.integers(50, size=(2, 12))),
        "llama": (_llama, rng.integers(50, size=(2, 12))),
        "encoder": (Encoder, normal(2, 3, 16, 16), np.arange(16) < np.array([[16], [11]])),
        "resnet": (ResNet, normal(2, 3, 32, 32)),
        "lstm": (LSTM, normal(6, 4, 12)),
        "gru": (GRU, normal(6, 4, 12)),
    }[name]
    model = make().eval()
    floats = {k: v for k, v in model.state_dict().items() if v.is_floating_point()}
    for value in floats.values():
        value += spread * torch.randn_like(value)
    return model, {k: v.numpy().copy() for k, v in floats.items()}, inputs
