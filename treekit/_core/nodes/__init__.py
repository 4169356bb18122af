"""How a node opens and closes: registries, shells, the walker and structures."""
