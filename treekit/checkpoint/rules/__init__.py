"""Rules, which turn a checkpoint's entries into other lazy entries."""
