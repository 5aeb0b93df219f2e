"""Turns what an earlier release stored into today's form, so that no other package needs to know those releases."""
