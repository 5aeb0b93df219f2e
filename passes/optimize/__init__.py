"""Rewrites that help on any target."""
