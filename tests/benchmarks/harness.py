"""Times treekit and a peer in turns, and prints their ratio beside its target."""

import statistics
import time

import jax


def seconds(*functions, rounds=9, round_time=0.03):
    """The median time of a call of each function. They take turns, so noise hits all alike."""

    def batch(function, calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    for function in functions:
        function()
    counts = [max(1, int(round_time / batch(function, 1))) for function in functions]
    samples = [[batch(*pair) for pair in zip(functions, counts)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples)]


def blocking(function, *arguments):
    """A call that waits for its JAX results."""
    return lambda: jax.block_until_ready(function(*arguments))


def show_time(time_s):
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if time_s * scale >= 1:
            return f"{time_s * scale:.3g} {unit}"
    return f"{time_s * 1e6:.3g} µs"


def report(work, figure, target="", met=None):
    verdict = {None: "", True: "ok", False: "MISSED"}[met]
    print(f"{work}: {figure}" + (f"  [target {target}: {verdict}]" if target else ""), flush=True)


def report_ratio(work, our_time, peer_name, peer_time, at_least=None):
    ratio = peer_time / our_time
    figure = f"{show_time(our_time)}; {peer_name} {show_time(peer_time)}; {ratio:.2f} × as fast"
    if at_least is None:
        report(work, figure)
    else:
        report(work, figure, f"{at_least:.3g} ×", ratio >= at_least)


def compare(work, ours, peer_name, peer, at_least=None, **options):
    our_time, peer_time = seconds(ours, peer, **options)
    report_ratio(work, our_time, peer_name, peer_time, at_least)
