"""Lets a CPU test each of ravel's executors, the accelerator's included."""

import contextlib
from unittest import mock

from treekit._ravel import device, placement, transfer

_host_serves, _is_due, _route = placement.host_serves, device.HotCut.is_due, transfer._route


@contextlib.contextmanager
def forced(strategy):
    """By default, "auto", a loop starts as "host", and turns "compiled" once that pays."""

    def host_serves(sharding):
        return strategy != "accelerator" and _host_serves(sharding)

    def is_due(loop):
        return _is_due(loop) if strategy == "auto" else strategy != "host"

    def route(segments, keys, asked, has_x64):  # the last only tells cached routes apart
        return _route(segments, keys, asked, has_x64 if strategy == "auto" else (has_x64, strategy))

    with (
        mock.patch.object(placement, "host_serves", host_serves),
        mock.patch.object(device.HotCut, "is_due", is_due),
        mock.patch.object(transfer, "_route", route),
    ):
        yield
