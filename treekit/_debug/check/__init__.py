"""`check`: what jit, reverb or dm-tree would refuse or get wrong."""
