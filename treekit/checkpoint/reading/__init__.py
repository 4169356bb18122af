"""From a path or a tree to a checkpoint, and from a checkpoint to the leaves of `like`."""
