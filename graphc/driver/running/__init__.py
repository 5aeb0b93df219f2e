"""Runs plans on the machine that holds a program's variables."""
