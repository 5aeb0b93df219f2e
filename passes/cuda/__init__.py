"""The passes that only CUDA has."""
