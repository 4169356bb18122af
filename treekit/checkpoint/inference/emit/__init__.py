"""From paired tensors to the shortest rules that move them."""
