"""Writes twins.json.xz. It needs transformers 4.57, PyTorch and Flax.

python -m tests.infer.corpus.make_twins
"""

import types

import jax
import numpy as np
import torch
import transformers
from flax.traverse_util import flatten_dict
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

from tests.infer.corpus import encode, write

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT = {**SIZES, "intermediate_size": 64, "vocab_size": 99, "max_position_embeddings": 32}
VISION = {**SIZES, "intermediate_size": 128, "image_size": 16, "patch_size": 4}
GPT = {"n_embd": 32, "n_layer": 3, "n_head": 4, "vocab_size": 99, "n_positions": 32}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4, "vocab_size": 99}
BART = {"d_model": 32, "vocab_size": 99, "max_position_embeddings": 40, "pad_token_id": 1}
for side, depth in (("encoder", 3), ("decoder", 2)):
    BART |= {f"{side}_layers": depth, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
AUDIO = {"conv_dim": (16, 16, 16), "conv_stride": (2, 2, 2), "conv_kernel": (5, 3, 3)}
MODELS = {
    "AlbertForPreTraining": {**TEXT, "embedding_size": 16},
    "BartForConditionalGeneration": BART,
    "BeitForImageClassification": {**VISION, "use_relative_position_bias": True},
    "BertForPreTraining": TEXT,
    "BigBirdModel": {**TEXT, "attention_type": "original_full"},
    "BlenderbotModel": BART,
    "BlenderbotSmallModel": BART,
    "BloomForCausalLM": {"hidden_size": 32, "n_layer": 3, "n_head": 4, "vocab_size": 99},
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 32},
    "Dinov2Model": VISION,
    "DistilBertForMaskedLM": {
        "dim": 32,
        "n_layers": 3,
        "n_heads": 4,
        "hidden_dim": 64,
        "vocab_size": 99,
    },
    "ElectraForPreTraining": {**TEXT, "embedding_size": 16},
    "GemmaForCausalLM": GROUPED,
    "GPT2LMHeadModel": GPT,
    "GPTJForCausalLM": {**GPT, "rotary_dim": 4},
    "GPTNeoForCausalLM": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": 99,
        "max_position_embeddings": 32,
        "attention_types": [[["global", "local"], 1]],
    },
    "LlamaForCausalLM": GROUPED,
    "LongT5Model": T5,
    "MarianMTModel": {**BART, "decoder_vocab_size": 99, "decoder_start_token_id": 1},
    "MBartForSequenceClassification": BART,
    "MistralForCausalLM": GROUPED,
    "MT5ForConditionalGeneration": T5,
    "OPTForCausalLM": {**TEXT, "ffn_dim": 64, "word_embed_proj_dim": 16},
    "PegasusModel": BART,
    "RegNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16, 32],
        "depths": [2, 3],
        "groups_width": 8,
    },
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [32, 64],
        "depths": [2, 3],
    },
    "RobertaForSequenceClassification": TEXT,
    "RobertaPreLayerNormModel": TEXT,
    "RoFormerForMaskedLM": TEXT,
    "T5ForConditionalGeneration": T5,
    "ViTForImageClassification": VISION,
    "Wav2Vec2ForCTC": {
        **TEXT,
        **AUDIO,
        "do_stable_layer_norm": True,
        "feat_extract_norm": "layer",
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    },
    "WhisperForConditionalGeneration": {
        **BART,
        "num_mel_bins": 10,
        "max_source_positions": 30,
        "max_target_positions": 20,
        "decoder_start_token_id": 1,
    },
    "XGLMForCausalLM": {
        "d_model": 32,
        "ffn_dim": 64,
        "num_layers": 3,
        "attention_heads": 4,
        "vocab_size": 99,
    },
    "XLMRobertaForMaskedLM": TEXT,
}


def twins(name, sizes):
    model = getattr(transformers, name)
    config = model.config_class(**sizes)
    state = model(config).state_dict()
    twin = getattr(transformers, f"Flax{name}")(config, _do_init=False)

    firsts, count, ids = {}, 0, {}
    for key, tensor in state.items():
        first = firsts.setdefault(tensor.data_ptr(), count)  # Tied weights share their ids.
        ids[key] = torch.arange(first, first + tensor.numel()).reshape(tensor.shape)
        count += tensor.numel()
    like = types.SimpleNamespace(
        params=twin.params_shape_tree, base_model_prefix=twin.base_model_prefix
    )
    converted = flatten_dict(convert_pytorch_state_dict_to_flax(dict(ids), like), sep=".")

    flax = {}
    for key, leaf in sorted(flatten_dict(twin.params_shape_tree, sep=".").items()):
        fresh = np.arange(count, count := count + leaf.size).reshape(leaf.shape)
        flax[key] = [encode(np.asarray(converted.get(key, fresh), np.int64)), leaf.dtype.name]
    pytorch = {key: [encode(ids[key].numpy()), state[key].numpy().dtype.name] for key in state}
    return {"torch": pytorch, "linen": flax}


if __name__ == "__main__":
    clip = jax.numpy.clip  # T5 calls it with an argument that JAX has since renamed.
    jax.numpy.clip = lambda x, a_min=None, a_max=None: clip(x, a_min, a_max)
    both_ways = [["torch", "linen"], ["linen", "torch"]]
    families = {
        name: {"models": twins(name, sizes), "pairs": both_ways, "set_aside": index % 3 == 2}
        for index, (name, sizes) in enumerate(MODELS.items())
    }
    write("twins", families)
