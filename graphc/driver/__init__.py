"""Puts front ends, passes and the runtime together, behind the public functions."""
