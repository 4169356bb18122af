"""`python -m tests.benchmarks [part ...]` runs each bench_<part>.py in a process of its own."""

import pathlib
import subprocess
import sys

parts = sorted(
    file.stem.removeprefix("bench_") for file in pathlib.Path(__file__).parent.glob("bench_*.py")
)
chosen = sys.argv[1:] or [part for part in parts if part != "reverb"]
if unknown := set(chosen) - set(parts):
    sys.exit(f"No benchmark is named {', '.join(sorted(unknown))}. Choose from: {' '.join(parts)}")
failed = False
for part in chosen:
    print(f"== {part}", flush=True)
    failed |= subprocess.call([sys.executable, "-m", f"tests.benchmarks.bench_{part}"]) != 0
sys.exit(failed)
