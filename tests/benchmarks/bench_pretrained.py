"""Merging an adapter and dequantising, as commands, against transformers and peft. Linux only.

    python -m tests.benchmarks.bench_pretrained [--gigabytes 3.5] [--rounds N] [merge|fp8|mxfp4 ...]

The models are generated, and the size is that of their bfloat16 weights. At 3.5 GB the peers need
10 GB of memory, and the temporary folder 10 GB of disk.
"""

import argparse
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import jax.numpy as jnp
import numpy as np

from tests.benchmarks.harness import report, report_ratio
from tests.support import python_environment
from treekit import checkpoint

WIDTH, HIDDEN, RANK, EXPERTS = 2048, 5632, 16, 4
PEERS = {
    "merge": """
import peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base", dtype="bfloat16")
peft.PeftModel.from_pretrained(model, "adapter").merge_and_unload().save_pretrained("out")
""",
    "fp8": """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    "base", dtype="bfloat16", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
)
model.save_pretrained("out", save_original_format=False)
""",
    "mxfp4": """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    "base", dtype="bfloat16", quantization_config=transformers.Mxfp4Config(dequantize=True)
)
model.save_pretrained("out", save_original_format=False)
""",
}
# treekit doesn't return before its file is on the disk.
SYNC = "\nimport glob, os\nfor f in glob.glob('out/*'): os.fsync(os.open(f, os.O_RDONLY))"


def generate(part, folder, gigabytes):
    """Writes the model, and gives the size of its largest tensor in float32."""
    random = np.random.default_rng(0)

    def normal(*shape, dtype=jnp.bfloat16, scale=0.02):
        return (random.standard_normal(shape, np.float32) * scale).astype(dtype)

    shapes = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
    layer = {f"{x}_layernorm.weight": normal(WIDTH) for x in ("input", "post_attention")}
    config = {"model_type": "llama", "intermediate_size": HIDDEN, "hidden_size": WIDTH}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    sizes, lora = [], {}
    if part == "mxfp4":
        config |= {"model_type": "gpt_oss", "intermediate_size": WIDTH, "attention_bias": False}
        config |= {"num_local_experts": EXPERTS, "quantization_config": {"quant_method": "mxfp4"}}
        layer |= {"mlp.router.weight": normal(EXPERTS, WIDTH), "mlp.router.bias": normal(EXPERTS)}
        layer["self_attn.sinks"] = normal(16)
        for name, rows in [("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)]:
            grid, name = (EXPERTS, rows, WIDTH // 32), f"mlp.experts.{name}"
            layer[f"{name}_blocks"] = random.integers(256, size=(*grid, 16), dtype=np.uint8)
            layer[f"{name}_scales"] = random.integers(118, 124, grid, np.uint8)
            layer[f"{name}_bias"] = normal(EXPERTS, rows)
            sizes.append(EXPERTS * rows * WIDTH)
    else:
        shapes |= {f"mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")}
        shapes["mlp.down_proj"] = (WIDTH, HIDDEN)
    for name, (rows, columns) in shapes.items():
        sizes.append(rows * columns)
        if part == "fp8":
            layer[f"{name}.weight"] = normal(rows, columns, dtype=jnp.float8_e4m3fn, scale=50)
            scales = random.uniform(1e-4, 1e-3, (rows // 128, columns // 128))
            layer[f"{name}.weight_scale_inv"] = scales.astype(np.float32)
        else:
            layer[f"{name}.weight"] = normal(rows, columns)
        lora[f"{name}.lora_A.weight"] = normal(RANK, columns, dtype=np.float32)
        lora[f"{name}.lora_B.weight"] = normal(rows, RANK, dtype=np.float32)
    if part == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    depth = max(1, round(gigabytes * 1e9 / (2 * sum(sizes))))
    config |= {"num_hidden_layers": depth, "vocab_size": 1000, "tie_word_embeddings": True}

    def repeated(prefix, tensors):
        return {f"{prefix}.layers.{n}.{k}": x for n in range(depth) for k, x in tensors.items()}

    ends = {"model.embed_tokens.weight": normal(1000, WIDTH), "model.norm.weight": normal(WIDTH)}
    checkpoint.save(folder / "base/model.safetensors", repeated("model", layer) | ends)
    (folder / "base/config.json").write_text(json.dumps(config))
    if part == "merge":
        tensors = repeated("base_model.model.model", lora)
        checkpoint.save(folder / "adapter/adapter_model.safetensors", tensors)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": list(shapes)}
        (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    return 4 * max(sizes)


def run(folder, *arguments):
    """A process's seconds, and its peak memory in bytes."""
    start = time.perf_counter()
    # The peak is read in the process itself: one that is waited for reports its parent's too.
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    done = subprocess.run(
        [sys.executable, "-c", peak + arguments[0], *arguments[1:]],
        cwd=folder,
        env=python_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kilobytes = done.stdout.rpartition("VmHWM:")[2].split()[0]
    return time.perf_counter() - start, 1024 * int(kilobytes)


def measure(part, folder, gigabytes, rounds):
    largest = generate(part, folder, gigabytes)
    treekit = "import sys; from treekit._cli import main; sys.exit(main())"
    flags = ["--adapter", "adapter"] if part == "merge" else ["--dequantize", "--dtype", "bf16"]
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run(folder, treekit, "convert", "base", "ours.safetensors", *flags))
        theirs.append(run(folder, PEERS[part] + SYNC))
        # Sums in another order can tip a rounding.
        run(folder, treekit, "diff", "ours.safetensors", "out", "--rtol", "0.008", "--atol", "1e-8")
        size = os.path.getsize(folder / "ours.safetensors")
        (folder / "ours.safetensors").unlink()
        shutil.rmtree(folder / "out")
    (seconds, peak), (their_seconds, their_peak) = (
        map(statistics.median, zip(*x)) for x in (ours, theirs)
    )
    work, above = f"{part}, {size / 1e6:,.0f} MB out", peak - run(folder, treekit, "--version")[1]
    report_ratio(work, seconds, "transformers" + " and peft" * (part == "merge"), their_seconds, 2)
    in_all = f"in all {peak / 1e6:.0f} MB, against {their_peak / 1e6:,.0f}"
    figure = f"{above / 1e6:.0f} MB above the imports; {in_all}"
    report(f"{work}, memory", figure, f"{4 * largest / 1e6:.0f} MB", above <= 4 * largest)


def main(arguments=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PEERS))
    parser.add_argument("--gigabytes", type=float, default=3.5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            measure(part, pathlib.Path(folder), options.gigabytes, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
