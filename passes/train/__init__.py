"""From a forward graph to a whole training step."""
