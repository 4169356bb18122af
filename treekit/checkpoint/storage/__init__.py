"""Where a checkpoint's bytes live."""
