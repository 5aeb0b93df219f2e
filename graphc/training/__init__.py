"""The training loop around a compiled step."""
