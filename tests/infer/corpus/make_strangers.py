"""Writes strangers.json.xz. It needs transformers 4.57, timm, torchvision, Flax, Equinox and Haiku.

python -m tests.infer.corpus.make_strangers

Each model comes with a table from its layers' names to names that its whole family shares. The
tables are model-labelled. "q+k+v" is a fused layer, and "{n}" a stack of layers.
"""

import collections
import itertools
import math
import random
import re

import numpy as np
import timm
import torchvision
import transformers as hf
from torch import nn

import treekit as tk
from tests.infer.corpus import encode, write
from tests.infer.corpus import jax_models as jm
from tests.infer.corpus.jax_models import DEPTH, HEADS, HIDDEN, LENGTH, STAGES, VOCAB, WIDTH

ROLES = {
    r"[._](weight|kernel|w|scale|embedding|embeddings)": "weight",
    r"[._](bias|b|offset)": "bias",
    r"\.num_batches_tracked": "count",
    r"\.(running_)?mean|/~/mean_ema\.average": "mean",
    r"\.(running_)?var|/~/var_ema\.average": "var",
}
NOT_PORTED = r".*(_ema\.(hidden|counter)|relative_position_index)|state\.\d+"
BUT_IN_PLACE = r".*(pos|position|positional)_embed\w*|.*layer_scale"
ROW, TENSOR = 2**16, 2**36


class Family:
    """Gives ids. Each weight is a matrix of inputs by outputs, as the first model has it."""

    def __init__(self):
        self.weights, self.count = {}, itertools.count()

    def fresh(self, rows, columns):
        return next(self.count) * TENSOR + np.arange(rows)[:, None] * ROW + np.arange(columns)

    def matrix(self, label, role, shape):
        parts = []
        for part in label.rstrip("!^").split("+"):
            if (part, role) not in self.weights:
                assert part == label.rstrip("!^"), (label, role)
                self.weights[part, role] = self.fresh(
                    math.prod(shape[:-1]), shape[-1] if shape else 1
                )
            parts.append(self.weights[part, role])
        if label.endswith("^"):  # Fused head by head.
            parts = [part.reshape(len(part), HEADS, -1) for part in parts]
        joined = np.concatenate(parts, -1)
        if label.endswith("!"):  # It follows a flattened map of 16 channels, which come last.
            joined = (
                joined.reshape(16, -1, joined.shape[-1]).swapaxes(0, 1)
                if role == "weight"
                else joined
            )
        return joined.reshape(shape)

    def array(self, label, role, shape, outputs_first, axis):
        for index in ("{n}", "{e}"):
            if index in label:
                rest = shape[:axis] + shape[axis + 1 :]
                labels = [label.replace(index, str(n)) for n in range(shape[axis])]
                return np.stack(
                    [self.array(each, role, rest, outputs_first, axis) for each in labels], axis
                )
        if label == "transposed":  # A tied head in JAX's layout.
            return self.weights["table.tokens", role].T
        if not (outputs_first and role == "weight" and len(shape) > 1) or label.startswith("table"):
            return self.matrix(label, role, shape)
        order = (*range(2, len(shape)), 1, 0)
        return self.matrix(label, role, tuple(shape[k] for k in order)).transpose(np.argsort(order))

    def model(self, tree, table, inputs_first="", axis=0):
        """`inputs_first` matches the layers whose `weight` isn't laid out as PyTorch's is."""
        tree = tree.state_dict() if isinstance(tree, nn.Module) else tree
        leaves = {}
        for name, leaf in tk.to_flat(tree).items():
            if not hasattr(leaf, "shape"):
                leaves |= {} if callable(leaf) else {name: leaf}
                continue
            layer, role = name.removesuffix(".value"), "weight"
            for suffix, kind in ROLES.items():
                if (found := re.fullmatch(f"(.*)(?:{suffix})", layer)) and not re.fullmatch(
                    BUT_IN_PLACE, layer
                ):
                    layer, role = found[1], kind
                    break
            if found := re.fullmatch(
                r"state\.(\d+)\.([01])", name
            ):  # Equinox's running statistics.
                norms = [
                    key.removesuffix(".axis_name") for key in leaves if key.endswith(".axis_name")
                ]
                layer, role = norms[int(found[1]) // 2], ("mean", "var")[int(found[2])]
            shape = tuple(leaf.shape)
            if re.fullmatch(NOT_PORTED, name):
                ids = next(self.count) * TENSOR + np.arange(math.prod(shape)).reshape(shape)
            else:
                outputs_first = name.endswith("weight") and not re.fullmatch(inputs_first, layer)
                ids = self.array(look_up(table, layer), role, shape, outputs_first, axis)
            leaves[name] = [encode(ids), str(leaf.dtype).removeprefix("torch.")]
        return leaves


def look_up(table, layer):
    """The first pattern found in the name decides. `#` is the name's first number."""
    for pattern, label in table.items():
        if found := re.search(pattern, layer):
            numbers = [int(digits) for digits in re.findall(r"\d+", layer)]
            label = label(*numbers) if callable(label) else found.expand(label)
            return label.replace("#", str(numbers[0]) if numbers else "0")
    raise KeyError(layer)


def block(n="#", **patterns):
    """A table's lines for one block. A keyword such as q_k_v stands for a fused layer."""
    return {
        pattern: "+".join(f"{n}.{part}" for part in key.split("_"))
        for key, pattern in patterns.items()
    }


def module(**children):
    return nn.ModuleDict(children)


def family(models, set_aside=False, extra=8):
    """The first model into every other and back, and a seeded sample of the other pairs."""
    ids = Family()
    first, *rest = models
    others = list(itertools.permutations(rest, 2))
    pairs = [pair for key in rest for pair in ([first, key], [key, first])]
    pairs += random.Random(0).sample(others, min(extra, len(others)))
    models = {key: ids.model(*arguments) for key, arguments in models.items()}
    return {"models": models, "pairs": pairs, "set_aside": set_aside}


SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "intermediate_size": HIDDEN,
}
TEXT = {**SIZES, "vocab_size": VOCAB, "max_position_embeddings": LENGTH}
HEADED = {"q": "query", "k": r"\bkey", "v": "value"}
PROJ = {"q": "q_proj", "k": "k_proj", "v": "v_proj"}
LINEN = {
    **HEADED,
    "o": r"\.out$",
    "up": "Dense_0",
    "down": "Dense_1",
    "ln1": r"\..*\.LayerNorm_0",
    "ln2": "LayerNorm_1",
}


def haiku_blocks(first_norm):
    def norm(k=0):
        k -= first_norm
        return f"{k // 2}.ln{k % 2 + 1}" if 0 <= k < 2 * DEPTH else "norm"

    return {
        **block(**HEADED, o="attention.*linear"),
        "layer_norm": norm,
        "linear": lambda k=0: f"{k // 2}.{('up', 'down')[k % 2]}",
    }


def vit():
    ends = {
        "cls|class_token": "table.cls",
        "pos": "table.pos",
        "patch|conv_proj|s.embedding$": "patch",
        "head|classifier": "head",
    }
    config = hf.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=10)
    return family(
        {
            "transformers": (
                hf.ViTForImageClassification(config),
                {
                    **ends,
                    **block(
                        **HEADED,
                        o="attention.output",
                        up="intermediate",
                        down="output",
                        ln1="before",
                        ln2="after",
                    ),
                    "": "norm",
                },
            ),
            "timm": (
                timm.models.VisionTransformer(
                    16, 4, num_classes=10, embed_dim=WIDTH, depth=DEPTH, num_heads=HEADS
                ),
                {
                    **ends,
                    **block(q_k_v="qkv", o="proj", up="fc1", down="fc2", ln1="norm1", ln2="norm2"),
                    "": "norm",
                },
            ),
            "torchvision": (
                torchvision.models.VisionTransformer(
                    16, 4, DEPTH, HEADS, WIDTH, HIDDEN, num_classes=10
                ),
                {
                    **ends,
                    **block(
                        q_k_v="in_proj",
                        o="out_proj",
                        up="mlp.0",
                        down="mlp.3",
                        ln1="ln_1",
                        ln2="ln_2",
                    ),
                    "": "norm",
                },
            ),
            "linen": (jm.vit_linen(), {**ends, **block(**LINEN), "": "norm"}),
            "scanned": (jm.vit_linen(scan=True), {**ends, **block("{n}", **LINEN), "": "norm"}),
            "nnx": (
                jm.vit_nnx(),
                {
                    **ends,
                    **block(
                        **HEADED,
                        o="out",
                        up="mlp.layers.0",
                        down="mlp.layers.2",
                        ln1="norm1",
                        ln2="norm2",
                    ),
                    "": "norm",
                },
            ),
            "equinox": (
                jm.vit_equinox(),
                {
                    **ends,
                    **block(
                        **HEADED, o="output", up="linear1", down="linear2", ln1="norm1", ln2="norm2"
                    ),
                    "layers.0": "norm",
                    "": "head",
                },
            ),
        }
    )


def gpt():
    ends = {
        "wte|tok|Embed_0|^embed$|lm_head|^head": "table.tokens",
        "wpe|pos(?!t)|Embed_1": "table.pos",
    }
    gpt2 = block(
        q_k_v="c_attn", o="attn.c_proj", up="c_fc", down="mlp.c_proj", ln1="ln_1", ln2="ln_2"
    )
    sizes = {
        "n_embd": WIDTH,
        "n_layer": DEPTH,
        "n_head": HEADS,
        "vocab_size": VOCAB,
        "n_positions": LENGTH,
    }
    opt = hf.OPTConfig(
        **{**TEXT, "max_position_embeddings": LENGTH - 2}, ffn_dim=HIDDEN, word_embed_proj_dim=WIDTH
    )
    big_code = {**gpt2, "c_attn": gpt2["c_attn"] + "^"}
    return family(
        {
            "opt": (
                hf.OPTForCausalLM(opt),
                {
                    **ends,
                    **block(
                        **PROJ,
                        o="out_proj",
                        up="fc1",
                        down="fc2",
                        ln1="attn_layer_norm",
                        ln2=r"\d.final",
                    ),
                    "": "norm",
                },
            ),
            "gpt2": (
                hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)),
                {**ends, **gpt2, "": "norm"},
                ".*c_.*",
            ),
            "bigcode": (
                hf.GPTBigCodeForCausalLM(hf.GPTBigCodeConfig(**sizes, multi_query=False)),
                {**ends, **big_code, "": "norm"},
            ),
            "linen": (
                jm.gpt_linen(),
                {
                    **ends,
                    "s.Dense_0": "transposed",
                    **block(
                        q="Dense_0",
                        k="Dense_1",
                        v="Dense_2",
                        o="Dense_3",
                        up="Dense_4",
                        down="Dense_5",
                        ln1=LINEN["ln1"],
                        ln2=LINEN["ln2"],
                    ),
                    "": "norm",
                },
            ),
            "nnx": (
                jm.gpt_nnx(),
                {
                    **ends,
                    **block(
                        "{n}",
                        **HEADED,
                        o="out",
                        up="up",
                        down="down",
                        ln1="attention_norm",
                        ln2="mlp_norm",
                    ),
                    "": "norm",
                },
            ),
            "equinox": (
                jm.gpt_equinox(),
                {
                    **ends,
                    **block(
                        q_k_v="qkv",
                        o="to_out",
                        up="layers.0",
                        down="layers.1",
                        ln1="pre_",
                        ln2="post_",
                    ),
                    "": "norm",
                },
            ),
            "haiku": (jm.gpt_haiku(), {**ends, "^linear": "transposed", **haiku_blocks(0)}),
        },
        extra=12,
    )


LLAMA_ENDS = {"lm_head|logits|^output|unembed|s.Dense_0": "head", "[eE]mbed": "table.tokens"}
LLAMA = {
    **TEXT,
    "intermediate_size": 88,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
LLAMA_NORMS = {"ln1": "input_", "ln2": "post_"}
NNX_LLAMA = {"q_k_v": "qkv", "o": "proj", "ln1": "ln1", "ln2": "ln2"}


def llama():
    scanned = {
        **LLAMA_ENDS,
        **block(
            "{n}", **HEADED, o="out$", gate="wi_0", up="wi_1", down="wo", ln1="pre_", ln2="post_"
        ),
        "": "norm",
    }
    return family(
        {
            "llama": (
                hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
                {
                    **LLAMA_ENDS,
                    **block(**PROJ, o="o_proj", gate="gate", up="up", down="down", **LLAMA_NORMS),
                    "": "norm",
                },
            ),
            "phi3": (
                hf.Phi3ForCausalLM(hf.Phi3Config(**LLAMA)),
                {
                    **LLAMA_ENDS,
                    **block(q_k_v="qkv", o="o_proj", gate_up="gate", down="down", **LLAMA_NORMS),
                    "": "norm",
                },
            ),
            "scanned": (jm.llama_linen(0), scanned),
            "second_axis": (jm.llama_linen(1), scanned, "", 1),
            "equinox": (
                jm.llama_equinox(),
                {
                    **LLAMA_ENDS,
                    **block(
                        q="wq",
                        k="wk",
                        v="wv",
                        o="wo",
                        gate="w1",
                        up="w3",
                        down="w2",
                        ln1="attention_norm",
                        ln2="ffn_norm",
                    ),
                    "": "norm",
                },
            ),
            "nnx": (
                jm.llama_nnx(),
                {**LLAMA_ENDS, **block(**NNX_LLAMA, gate_up="gate", down="down"), "": "norm"},
            ),
        }
    )


def experts():
    attention = block(**PROJ, o="o_proj", router="gate$", **LLAMA_NORMS)
    mixtral = {
        rf"(\d+)\.{name}$": rf"#.\1.{part}"
        for name, part in [("w1", "gate"), ("w3", "up"), ("w2", "down")]
    }
    stacked = block(
        "{n}",
        q="q$",
        k="k$",
        v="v$",
        o="o$",
        router="router",
        ln1="stack.RMSNorm_0",
        ln2="RMSNorm_1",
    )
    return family(
        {
            "mixtral": (
                hf.MixtralForCausalLM(hf.MixtralConfig(**LLAMA, num_local_experts=4)),
                {**LLAMA_ENDS, **mixtral, **attention, "": "norm"},
            ),
            "nnx": (
                jm.llama_nnx(4),
                {
                    **LLAMA_ENDS,
                    **block(**NNX_LLAMA, router="router"),
                    **block("#.{e}", gate_up="gate", down="down"),
                    "": "norm",
                },
            ),
            "linen": (
                jm.experts_linen(),
                {**LLAMA_ENDS, **stacked, "w_(.*)": r"{n}.{e}.\1", "": "norm"},
            ),
        },
        set_aside=True,
    )


def resnet(depths, expansion, set_aside):
    blocks = list(jm.resnet_blocks(depths, expansion))
    convs = len(blocks[0][3])
    units = ["stem"] + [
        f"{s}.{b}.{k if k < convs else 'skip'}"
        for s, b, *_, skip in blocks
        for k in range(convs + skip)
    ]

    def at(n, k):
        return f"{blocks[n][0]}.{blocks[n][1]}.{k if k in range(convs) else 'skip'}"

    def table(is_norm, head, lines):
        both = {head: "head"}
        for pattern, label in lines.items():
            both[f"^(?=.*(?:{is_norm})).*(?:{pattern})"] = lambda *ns, label=label: (
                f"{label(*ns)}.norm"
            )
            both[pattern] = label
        return both

    def stem(*_):
        return "stem"

    kind = timm.models.resnet.BasicBlock if expansion == 1 else timm.models.resnet.Bottleneck
    config = hf.ResNetConfig(
        hidden_sizes=[expansion * width for width in STAGES],
        depths=list(depths),
        layer_type="basic" if expansion == 1 else "bottleneck",
        num_labels=10,
    )
    linen = table("Norm|norm|bn", "Dense", {"_proj": lambda n: at(n, None), "Block": at, "": stem})
    haiku = table(
        "batchnorm",
        "logits",
        {
            "shortcut": lambda s, b: f"{s}.{b}.skip",
            "group": lambda s, b, k: f"{s}.{b}.{k}",
            "": stem,
        },
    )
    letters = {
        rf"\.{letter}\.": lambda n, k=k: at(n, k)
        for k, letter in enumerate(["a", "b", "c", "skip"])
    }
    return family(
        {
            "timm": (
                timm.models.ResNet(kind, depths, num_classes=10, channels=STAGES),
                table(
                    r"bn|downsample\.1",
                    "fc",
                    {
                        "downsample": lambda s, b, _: f"{s - 1}.{b}.skip",
                        "layer": lambda s, b, k: f"{s - 1}.{b}.{k - 1}",
                        "": stem,
                    },
                ),
            ),
            "transformers": (
                hf.ResNetForImageClassification(config),
                table(
                    "normalization",
                    "classifier",
                    {
                        "shortcut": lambda s, b: f"{s}.{b}.skip",
                        "stages": lambda s, b, k: f"{s}.{b}.{k}",
                        "": stem,
                    },
                ),
            ),
            "linen": (jm.resnet_linen(depths, expansion, "named"), linen),
            "unnamed": (jm.resnet_linen(depths, expansion, "blocks"), linen),
            "flat": (
                jm.resnet_linen(depths, expansion, "flat"),
                table("Norm", "Dense", {"": units.__getitem__}),
            ),
            "haiku": (jm.resnet_haiku(depths, expansion), haiku),
            "nnx": (jm.resnet_nnx(depths, expansion), table("bn", "head", {**letters, "": stem})),
            "equinox": (
                jm.resnet_equinox(depths, expansion),
                table(
                    r"\.[147]$",
                    "fc",
                    {
                        "shortcut": lambda s, b, _: f"{s}.{b}.skip",
                        "body": lambda s, b, k: f"{s}.{b}.{k // 3}",
                        "": stem,
                    },
                ),
            ),
        },
        set_aside,
        extra=4,
    )


def cnn():
    convs = [nn.Conv2d(i, o, 3) for i, o in [(3, 8), (8, 16), (16, 16), (16, 16)]]
    linears = [nn.Linear(i, o) for i, o in [(64, 48), (48, 48), (48, 48), (48, 10)]]
    parts = [
        nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))
        for layers in (convs, linears)
    ]
    last = {"Dense_0|linear_0": "4!", "Dense|linear": lambda k: str(4 + k)}
    return family(
        {
            "torch": (
                module(features=parts[0], classifier=parts[1]),
                {"features": lambda k: str(k // 2), "": lambda k: str(4 + k // 2)},
            ),
            "linen": (jm.cnn_linen(), {**last, "": "#"}),
            "haiku": (jm.cnn_haiku(), {**last, "": lambda _, k=0: str(k)}),
            "equinox": (jm.cnn_equinox(), {"": lambda k: str(k // 2)}),
        },
        extra=4,
    )


def torch_block(n="#", attention="self_attn"):
    return block(
        n,
        q_k_v=f"{attention}.in_proj",
        o=f"{attention}.out_proj",
        up="linear1",
        down="linear2",
        ln1="norm1",
        ln2="norm2",
    )


def bert():
    ends = {"word|^tok|^embed$": "table.tokens", "pos|^embed_1": "table.pos"}
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, batch_first=True)
    own = module(
        tok=nn.Embedding(VOCAB, WIDTH),
        pos=nn.Embedding(LENGTH, WIDTH),
        norm=nn.LayerNorm(WIDTH),
        encoder=nn.TransformerEncoder(layer, DEPTH),
    )
    distil = hf.DistilBertConfig(
        dim=WIDTH,
        n_layers=DEPTH,
        n_heads=HEADS,
        hidden_dim=HIDDEN,
        vocab_size=VOCAB,
        max_position_embeddings=LENGTH,
    )
    return family(
        {
            "bert": (
                hf.BertModel(hf.BertConfig(**TEXT)),
                {
                    "type": "table.types",
                    "pooler": "pooler",
                    **ends,
                    **block(
                        **HEADED,
                        o="attention.output.dense",
                        ln1="attention.output",
                        up="intermediate",
                        down="output.dense",
                        ln2="output",
                    ),
                    "": "norm",
                },
            ),
            "distilbert": (
                hf.DistilBertModel(distil),
                {
                    **ends,
                    **block(
                        q="q_lin",
                        k="k_lin",
                        v="v_lin",
                        o="out_lin",
                        up="lin1",
                        down="lin2",
                        ln1="sa_",
                        ln2="output",
                    ),
                    "": "norm",
                },
            ),
            "torch": (own, {**ends, **torch_block(), "": "norm"}),
            "linen": (jm.bert_linen(), {**ends, **block(**LINEN), "": "norm"}),
            "haiku": (jm.bert_haiku(), {**ends, **haiku_blocks(1)}),
        },
        set_aside=True,
        extra=6,
    )


def translator():
    def towers(encoder, decoder):
        lines = {
            f"^(params.)?[eE]nc.*(?:{pattern})": re.sub(r"(^|\+)", r"\1enc.", label)
            for pattern, label in encoder.items()
        }
        return lines | decoder

    def cross(n, prefix, **patterns):
        return block(
            f"{n}.cross", **{key: f"{prefix}.{pattern}" for key, pattern in patterns.items()}
        )

    config = hf.M2M100Config(
        d_model=WIDTH,
        vocab_size=VOCAB,
        **{
            f"{side}_{key}": size
            for side in ("encoder", "decoder")
            for key, size in {"layers": DEPTH, "attention_heads": HEADS, "ffn_dim": HIDDEN}.items()
        },
    )
    m2m = {
        key: value
        for key, value in hf.M2M100Model(config).state_dict().items()
        if not re.search("shared|embed", key)
    }
    bart = {
        **block(**PROJ, o="out_proj", up="fc1", down="fc2", ln1="self_attn_layer", ln2="final"),
        "": "norm",
    }
    own = {**torch_block(), "": "norm"}
    nnx = {
        **block("{n}", **HEADED, o="out", up="mlp.0", down="mlp.1", ln1="attn_ln", ln2="mlp_ln"),
        "": "norm",
    }
    parts = {"q": "query", "k": "key", "v": "value", "o": "out"}
    inner = {
        **parts,
        "up": "Dense_0",
        "down": "Dense_1",
        "ln1": r"Block_\d.LayerNorm_0",
        "ln2": "LayerNorm_1",
    }
    linen = {
        pattern: lambda _, n, *rest, part=part: f"{n}.{part}" for part, pattern in inner.items()
    }
    linen_cross = {
        f"Attention_1.{name}": lambda _, n, *rest, part=part: f"{n}.cross.{part}"
        for part, name in parts.items()
    }
    linen_table = {
        **{
            f"Encoder_0.*{pattern}": lambda *ns, label=label: f"enc.{label(*ns)}"
            for pattern, label in linen.items()
        },
        "Encoder_0": "enc.norm",
        **linen_cross,
        "LayerNorm_1": lambda _, n, k: f"{n}.cross.ln",
        "LayerNorm_2": lambda _, n, k: f"{n}.ln2",
        **{pattern: label for pattern, label in linen.items() if pattern != "LayerNorm_1"},
        "": "norm",
    }
    return family(
        {
            "transformers": (
                collections.OrderedDict(m2m),
                towers(
                    bart,
                    {**cross("#", "encoder_attn", **PROJ, o="out_proj", ln="layer_norm"), **bart},
                ),
            ),
            "torch": (
                nn.Transformer(WIDTH, HEADS, DEPTH, DEPTH, HIDDEN, batch_first=True),
                towers(
                    own,
                    {
                        **cross("#", "multihead_attn", q_k_v="in_proj", o="out_proj"),
                        "norm3": "#.ln2",
                        **own,
                        "norm2": "#.cross.ln",
                    },
                ),
            ),
            "nnx": (
                jm.translator_nnx(),
                towers(nnx, {**cross("{n}", "cross_attn", **parts, ln="ln"), **nnx}),
            ),
            "linen": (jm.translator_linen(), linen_table),
        },
        set_aside=True,
        extra=6,
    )


def convnext():
    depths = (2, 2, 3, 2)
    places = [(stage, place) for stage, depth in enumerate(depths) for place in range(depth)]

    def inside(place, **patterns):
        return {
            pattern: lambda *ns, part=part: f"{'table.' * (part == 'gain')}{place(*ns)}.{part}"
            for part, pattern in patterns.items()
        }

    def staged(stage, place, *_):
        return stage, place

    config = hf.ConvNextConfig(hidden_sizes=list(STAGES), depths=list(depths), num_labels=10)
    settings = [
        torchvision.models.convnext.CNBlockConfig(*each)
        for each in zip(STAGES, (*STAGES[1:], None), depths)
    ]
    return family(
        {
            "transformers": (
                hf.ConvNextForImageClassification(config),
                {
                    **inside(
                        staged,
                        gain="scale",
                        depthwise="dwconv",
                        norm=r"\d.layernorm",
                        up="pwconv1",
                        down="pwconv2",
                    ),
                    "layer.0": "#.norm",
                    "layer.1": "#.conv",
                    "patch": "0.conv",
                    "embeddings": "0.norm",
                    "norm": "4.norm",
                    "": "head",
                },
            ),
            "timm": (
                timm.models.ConvNeXt(num_classes=10, depths=depths, dims=STAGES),
                {
                    **inside(
                        staged,
                        gain="gamma",
                        depthwise="conv_dw",
                        norm=r"\d.norm",
                        up="fc1",
                        down="fc2",
                    ),
                    "sample.0": "#.norm",
                    "sample.1": "#.conv",
                    "stem.0": "0.conv",
                    "stem.1": "0.norm",
                    "norm": "4.norm",
                    "": "head",
                },
            ),
            "torchvision": (
                torchvision.models.ConvNeXt(settings, num_classes=10),
                {
                    **inside(
                        lambda s, b, *_: (s // 2, b),
                        gain="scale",
                        depthwise="block.0",
                        norm="block.2",
                        up="block.3",
                        down="block.5",
                    ),
                    "features.0.0": "0.conv",
                    "features.0.1": "0.norm",
                    "features": lambda s, k: f"{s // 2}.{('norm', 'conv')[k]}",
                    "classifier.0": "4.norm",
                    "": "head",
                },
            ),
            "linen": (
                jm.convnext_linen(),
                {
                    **inside(
                        lambda n, *_: places[n],
                        gain="scale",
                        depthwise="Block.*Conv",
                        norm="Block.*Norm",
                        up="Block.*Dense_0",
                        down="Dense_1",
                    ),
                    "Conv": "#.conv",
                    "Norm": "#.norm",
                    "": "head",
                },
            ),
        },
        set_aside=True,
        extra=6,
    )


def mobilenet():
    """All three libraries define the layers in the order in which they run."""

    def in_order(model):
        layers = [
            name for name, layer in model.named_modules() if list(layer.parameters(recurse=False))
        ]
        return model, {
            f"^{re.escape(name)}$": f"layer{number}" for number, name in enumerate(layers)
        }

    return family(
        {
            "torchvision": in_order(torchvision.models.MobileNetV2(10, 0.35)),
            "timm": in_order(timm.create_model("mobilenetv2_035", num_classes=10)),
            "transformers": in_order(
                hf.MobileNetV2ForImageClassification(
                    hf.MobileNetV2Config(depth_multiplier=0.35, num_labels=10)
                )
            ),
        }
    )


if __name__ == "__main__":
    families = {
        "vit": vit(),
        "gpt": gpt(),
        "llama": llama(),
        "resnet18": resnet((2, 2, 2, 2), 1, set_aside=False),
        "cnn": cnn(),
        "mobilenet": mobilenet(),
        "resnet50": resnet((3, 4, 6, 3), 4, set_aside=True),
        "bert": bert(),
        "translator": translator(),
        "experts": experts(),
        "convnext": convnext(),
    }
    write("strangers", families)
