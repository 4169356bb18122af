"""Your own classes through dm-reverb, from any Python and JAX."""

from treekit._reverb.client import Client
from treekit._reverb.reader import batches
from treekit._reverb.server import Server, Table
from treekit._reverb.signatures import signature
from treekit._reverb.writer import Writer

__all__ = ["Client", "Server", "Table", "Writer", "batches", "signature"]
