"""This package is the command line. Commands import the compiler only when they run, so that `--help` is quick."""
