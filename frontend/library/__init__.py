"""This package holds the layers and functions that the language and `gc.nn` share."""
