"""Trees as builtins, as flat names and as a wire format, and back."""
