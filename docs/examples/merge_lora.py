"""Merge a peft LoRA into SmolLM2 from the command line, and compare it with peft's own merge.

Needs peft, torch and transformers.
"""

import subprocess
import sys
import tempfile

import peft
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M"


def make_adapter(folder):
    """Random weights stand in for training."""
    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    config = peft.LoraConfig(
        r=8, lora_alpha=20, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def main(folder):
    base, merged = hf_hub_download(MODEL, "model.safetensors"), f"{folder}/merged.safetensors"
    model = make_adapter(f"{folder}/adapter")

    command = ["convert", base, merged, "--adapter", f"{folder}/adapter"]
    subprocess.run([sys.executable, "-m", "treekit", *command], check=True)

    ours, theirs = safetensors.torch.load_file(merged), model.merge_and_unload().state_dict()
    unequal = sum(int((tensor != theirs[name]).sum()) for name, tensor in ours.items())
    print(f"{unequal:,} of {sum(map(torch.numel, ours.values())):,} values differ from peft's.")
    return ours, theirs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
