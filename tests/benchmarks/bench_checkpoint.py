"""Checkpoints, on distilgpt2 and on a generated one ten times its size. Linux only.

    python -m tests.benchmarks.bench_checkpoint [--size 1|10] [--rounds N] [--folder F] [PART ...]

The larger size needs 15 GB of memory, for the peers, and 11 GB of disk in the temporary folder.
"""

import argparse
import contextlib
import io
import pathlib
import shutil
import statistics
import tempfile
import time

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

from tests.benchmarks.harness import compare, report, report_ratio, seconds, show_time
from tests.support import EXAMPLES, run_python
from treekit import TreeError, checkpoint
from treekit._cli import main as command

FORMATS = ("safetensors", "npz", "msgpack")
PARTS = (*FORMATS, "rules", "orbax", "load", "open")


def distilgpt2(folder, scale):
    """The published file; or its tensors under more names, in 60 layers and 10 embeddings."""
    published = pathlib.Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    if scale == 1:
        return published
    if (folder / "large.safetensors").exists():
        return folder / "large.safetensors"
    tensors = {}
    for name, array in safetensors.numpy.load_file(published).items():
        first, kind, rest = name.split(".", 2)
        for copy in range(scale):
            if kind == "h":
                layer, tail = rest.split(".", 1)
                tensors[f"{first}.h.{int(layer) + 6 * copy}.{tail}"] = array
            else:
                tensors[f"{first}.{kind}{copy or ''}.{rest}"] = array
    checkpoint.save(folder / "large.safetensors", tensors)
    return folder / "large.safetensors"


def convert(who, source, target, *rules):
    """Seconds and megabytes. The source is in the page cache, and the target is synced."""
    for path in filter(pathlib.Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb") as file:
            while file.read(1 << 22):
                pass
    printed = run_python("-m", "tests.benchmarks.checkpoint_worker", who, source, target, *rules)

    shutil.rmtree(target) if target.is_dir() else target.unlink()
    return tuple(map(float, printed.split()))


def race(work, source, target, rounds, at_least=None, at_most=None):
    runs = [
        [convert(who, source, target) for who in ("treekit", "libraries")] for _ in range(rounds)
    ]
    (our_time, our_peak), (peer_time, peer_peak) = (
        map(statistics.median, zip(*side)) for side in zip(*runs)
    )
    report_ratio(work, our_time, "load all, then save", peer_time, at_least)
    figure = f"{our_peak:.0f} MB; load all, then save {peer_peak:.0f} MB"
    verdict = (f"{at_most} MB", our_peak <= at_most) if at_most else ()
    report(f"{work}, memory", figure, *verdict)


def with_rules(label, source, folder):
    elapsed, peak = convert("treekit", source, folder / "out.safetensors", EXAMPLES / "gpt2.toml")
    entries = checkpoint.open(source)
    group = sum(e.nbytes for name, e in entries.items() if name.endswith("c_attn.weight")) / 1e6
    figure = f"{show_time(elapsed)}, {peak:.0f} MB; the largest group to split is {group:.0f} MB"
    report(f"{label}, the GPT-2 rules", figure)


def with_orbax(label, source, folder, rounds):
    largest = max(entry.nbytes for entry in checkpoint.open(source).values()) / 1e6
    report(f"{label}, the largest tensor", f"{largest:.0f} MB")
    race(f"{label} to Orbax", source, folder / "out", rounds)
    checkpoint.convert(source, folder / "orbax")
    race(f"{label} from Orbax", folder / "orbax", folder / "out.safetensors", rounds)
    shutil.rmtree(folder / "orbax")


def opening(label, source, folder):
    small = folder / "small.safetensors"
    names = checkpoint.open(source)
    checkpoint.save(
        small, {name: np.ones((1,) * len(e.shape), e.dtype) for name, e in names.items()}
    )

    def show(path):
        with contextlib.redirect_stdout(io.StringIO()):
            command(["show", str(path)])

    for work, function in (("open", checkpoint.open), ("show", show)):
        full, tiny = seconds(lambda f=function: f(source), lambda f=function: f(small))
        figure = f"{show_time(full)}; {show_time(tiny)} if each tensor has one element"
        report(f"{label}, {work}", figure, "no slower", full < 1.25 * tiny)
    small.unlink()


def refusals(folder):
    """Files of too many entries, which don't say so at their start."""
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    header = b"{%s}" % b",".join(entry % n for n in range(250_001))
    record = io.BytesIO()
    np.save(record, np.zeros(1))
    files = {
        "safetensors": len(header).to_bytes(8, "little") + header,
        "msgpack": b"\xdc\x01\xf5" + (b"\xdc\x01\xf4" + b"\xd4\x01\x00" * 500) * 501,
        "eqx": record.getvalue() * 250_001,
    }
    for format, contents in files.items():
        (folder / f"many.{format}").write_bytes(contents)
        start = time.perf_counter()
        with contextlib.suppress(TreeError):
            checkpoint.open(folder / f"many.{format}")
            raise AssertionError("it was not refused")
        elapsed = time.perf_counter() - start
        report(f"refusing too many entries, {format}", show_time(elapsed), "1 s", elapsed < 1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*PARTS, "limits"], help=" ".join(PARTS))
    parser.add_argument("--size", type=int, choices=(1, 10))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write; the large checkpoint is kept there")
    options = parser.parse_args()
    rounds = options.rounds
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(options.folder or temporary)
        if "limits" in options.parts:
            refusals(folder)
        for scale in [options.size] if options.size else (1, 10):
            source = distilgpt2(folder, scale)
            label = f"{source.stat().st_size / 1e6:,.0f} MB"
            for part in options.parts:
                if part in FORMATS:
                    race(f"{label} to {part}", source, folder / f"out.{part}", rounds, 1.5, 128)
                elif part == "rules":
                    with_rules(label, source, folder)
                elif part == "orbax":
                    with_orbax(label, source, folder, rounds)
                elif part == "open":
                    opening(label, source, folder)
                elif part == "load":
                    ours, peer = checkpoint.load, safetensors.numpy.load_file
                    calls = [lambda f=f, path=source: f(path) for f in (ours, peer)]
                    compare(f"{label}, load", calls[0], "load_file", calls[1], 1, rounds=rounds)


if __name__ == "__main__":
    main()
