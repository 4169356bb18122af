"""Your own classes through dm-reverb: a table's `signature`, a `Writer`, and `batches`."""

from treekit._reverb.reader import batches
from treekit._reverb.signatures import signature
from treekit._reverb.writer import Writer

__all__ = ["Writer", "batches", "signature"]
