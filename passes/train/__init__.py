"""The passes of the train stage turn a forward graph into a whole training step."""
