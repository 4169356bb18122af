"""The two repairs that Acme 0.4.0 needs beside dm-reverb 0.14.0. Import this before Acme."""

import sys
import types

import reverb

# Acme imports launchpad only to hear of a shutdown, and its pinned version has no 3.11 wheel.
launchpad = types.ModuleType("launchpad")
launchpad.register_stop_handler = launchpad.unregister_stop_handler = lambda handler: None
sys.modules.setdefault("launchpad", launchpad)

# Acme passes an argument that reverb has since dropped.
make_writer = reverb.Client.trajectory_writer


def trajectory_writer(self, *arguments, get_signature_timeout_ms=None, **options):
    return make_writer(self, *arguments, **options)


reverb.Client.trajectory_writer = trajectory_writer
