"""How a node is flattened and rebuilt: registries, nodedefs, the walker and structures."""
