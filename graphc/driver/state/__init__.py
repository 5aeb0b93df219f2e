"""Holds what a training step changes, and evaluates, saves and restores it."""
