"""Runs the training loop around a compiled step."""

DEFAULT_BATCH = 64  # where neither the call nor the model's `dims` gives one
