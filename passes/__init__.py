"""This package holds the passes, in a folder for each stage, and the pipelines that order them."""
