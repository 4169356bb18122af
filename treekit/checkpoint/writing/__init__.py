"""From a checkpoint to its target, whole or not at all."""
