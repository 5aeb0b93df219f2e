"""Turns a model into plans, for inference or for training, and allocates none of their memory."""
