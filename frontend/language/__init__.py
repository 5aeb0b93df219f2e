"""This package parses and runs the `.dsl` language."""
