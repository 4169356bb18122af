"""`explain_recompiles`: why JAX compiled a function again."""
