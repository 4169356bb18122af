"""What a checkpoint is: a mapping of lazy arrays. Nothing here knows a format."""
