"""Pin the test environments to the newest versions that resolve.

Run it with the Python that has tox: `.venv/bin/python constraints/refresh.py [environment ...]`.
Then run the tests. If a new release breaks them, list it in known-bad.txt and refresh again.
"""

import os
import pathlib
import subprocess
import sys

FOLDER = pathlib.Path(__file__).resolve().parent
ENVIRONMENTS = ("lint", "docs", "py", "latest", "reverb", "libraries")
JAX_VERSIONS = {f"jax-0{minor}": f"jax==0.{minor}.*" for minor in (5, 6, 7, 8, 9, 11)}
NO_EXTRAS = "tool.tox.env.reverb.extra_setup_commands="  # Leaves out reverb-requirements.txt.

for name in sys.argv[1:] or [*ENVIRONMENTS, *JAX_VERSIONS]:
    if name in JAX_VERSIONS:
        (FOLDER / f"{name}.txt").write_text(JAX_VERSIONS[name])
    subprocess.run(
        [sys.executable, "-m", "tox", "run", "--recreate", "--notest", "-x", NO_EXTRAS, "-e", name],
        env=os.environ | {"TREEKIT_PINS": name if name in JAX_VERSIONS else "known-bad"},
        cwd=FOLDER.parent,
        check=True,
    )
    python = FOLDER.parent / ".tox" / name / "bin" / "python"
    listing = [python, "-m", "pip", "list", "--format=freeze", "--exclude=pip", "--exclude=treekit"]
    # A build's local label, as in torch's +cpu, is only on some indexes.
    pins = [line.partition("+")[0] for line in subprocess.check_output(listing, text=True).split()]
    (FOLDER / f"{name}.txt").write_text("".join(f"{pin}\n" for pin in pins))
