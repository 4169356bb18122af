"""Every public call beside the lines that a user would write instead.

Arguments choose the rows whose "part: call / input" has one of them in it. A first call follows
`jax.clear_caches()`. With --alone each row has a new process, so treekit's caches are cold too.
"""

import argparse
import contextlib
import gc
import importlib
import pkgutil
import subprocess
import sys
import time

import jax

from tests.benchmarks import everyday
from tests.benchmarks.harness import blocking, seconds, show_time


def all_rows():
    for module in pkgutil.iter_modules(everyday.__path__):
        importlib.import_module(f"{everyday.__name__}.{module.name}")
    return {
        f"{row.prepare.__module__.rpartition('.')[2]}: {row.name}": row for row in everyday.ROWS
    }


class Compilations:
    def __init__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._hear)

    def _hear(self, event, *_, **__):
        self.count += event == "/jax/core/compile/backend_compile_duration"


def first_call(call, compilations):
    """Its time, its compilations, and the call to time from now on."""
    jax.clear_caches()
    gc.collect()
    before, start = compilations.count, time.perf_counter()
    result = jax.block_until_ready(call())
    time_s = time.perf_counter() - start
    # Waiting flattens the result, which would pull a small call's ratio towards 1.
    has_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))
    return time_s, compilations.count - before, blocking(call) if has_jax else call


def measure(label, row, compilations):
    calls = row.prepare(row.make_input())
    with contextlib.ExitStack() as stack:
        if isinstance(calls, contextlib.AbstractContextManager):
            calls = stack.enter_context(calls)
        peer_first, peer_compiled, peer = first_call(calls[1], compilations)
        first, compiled, ours = first_call(calls[0], compilations)
        peer()  # its programs were cleared too
        before = compilations.count
        ours()
        again = compilations.count - before
        rounds = 7 if first + peer_first < 1 else 3
        warm, peer_warm = seconds(ours, peer, rounds=rounds, round_time=0.01)
    ratio = peer_warm / warm
    print(
        f"{label:<58} {ratio:6.2f} ×{' ' if ratio >= row.at_least else '!'}"
        f" warm {show_time(warm):>8} /{show_time(peer_warm):>8}"
        f"  first {show_time(first):>8} /{show_time(peer_first):>8}"
        f"  compiled {compiled}+{again}/{peer_compiled}  {row.instead}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--exact", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows, compilations = all_rows(), Compilations()
    if options.exact:
        return measure(options.exact, rows[options.exact], compilations)
    print("Figures are treekit's / the peer's. 'compiled a+b' counts the first and second call.")
    for label, row in rows.items():
        if options.words and not any(word in label for word in options.words):
            continue
        if options.alone:
            subprocess.run([sys.executable, "-m", __spec__.name, "--exact", label], check=True)
        else:
            measure(label, row, compilations)


if __name__ == "__main__":
    main()
