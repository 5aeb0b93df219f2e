"""Reads and writes the files that users keep: portable files, tuned files and checkpoints."""
