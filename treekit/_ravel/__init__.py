"""A tree as one vector: `Layout` plans it, and the host or the device carries it out."""
