"""Each command as a new process, beside the script that a user would run instead."""

import contextlib
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import safetensors.numpy

from tests.benchmarks.bench_infer import decoder
from tests.benchmarks.everyday import row
from tests.benchmarks.everyday.inputs import numpy_100mb
from tests.support import python_environment

SHOW = """
import safetensors
with safetensors.safe_open("a.safetensors", "np") as file:
    for name in file.keys():
        print(name, file.get_slice(name).get_dtype(), file.get_slice(name).get_shape())
"""
STATS = """
import numpy as np, safetensors.numpy
for name, x in safetensors.numpy.load_file("a.safetensors").items():
    print(name, x.shape, x.min(), x.max(), x.mean(), np.linalg.norm(x), np.isnan(x).sum())
"""
DIFF = """
import numpy as np, safetensors.numpy
a, b = map(safetensors.numpy.load_file, ["a.safetensors", "b.safetensors"])
print(a.keys() ^ b.keys(), [n for n in a if n in b and not np.array_equal(a[n], b[n], True)])
"""
CONVERT = """
import os, flax.serialization, safetensors.numpy
with open("staged", "wb") as file:
    file.write(flax.serialization.msgpack_serialize(safetensors.numpy.load_file("a.safetensors")))
    file.flush()
    os.fsync(file.fileno())
os.replace("staged", "c.msgpack")
"""
INFER = """
import difflib, safetensors.numpy, scipy.optimize
a, b = map(safetensors.numpy.load_file, ["a.safetensors", "b.safetensors"])
ratio = lambda x, y: difflib.SequenceMatcher(None, x, y).quick_ratio()
cost = [[-ratio(x, y) if a[x].size == b[y].size else 9 for y in b] for x in a]
print(scipy.optimize.linear_sum_assignment(cost))
"""


def twice_100mb():
    layers = numpy_100mb().items()
    return [{f"{layer}.{key}": x for layer, inner in layers for key, x in inner.items()}] * 2


def two_models():
    models = (decoder(13, 8, style) for style in ("torch", "linen"))
    return [{name: np.zeros(x.shape, np.float32) for name, x in each.items()} for each in models]


def add(name, arguments, script, make_input=twice_100mb):
    @row(f"treekit {name}", "a script", make_input)
    @contextlib.contextmanager
    def _(models):
        def run(*words):
            options = {"cwd": folder, "env": python_environment(), "capture_output": True}
            done = subprocess.run([sys.executable, *words], check=False, **options)
            assert done.returncode in (0, 1)
            assert not done.stderr

        with tempfile.TemporaryDirectory() as folder:
            for file, arrays in zip("ab", models):
                safetensors.numpy.save_file(arrays, pathlib.Path(folder, f"{file}.safetensors"))
            command = f"-m treekit {name} a.safetensors {arguments}".split()
            yield lambda: run(*command), lambda: run("-c", script)


add("show", "", SHOW)
add("show --stats", "", STATS)
add("diff", "b.safetensors", DIFF)
add("convert", "c.msgpack --overwrite", CONVERT)
add("infer", "b.safetensors", INFER, two_models)
