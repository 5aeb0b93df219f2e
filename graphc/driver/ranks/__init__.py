"""Compiling and running on several MPI ranks."""
