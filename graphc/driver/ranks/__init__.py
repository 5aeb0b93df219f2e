"""Compiles and runs programs on several MPI ranks."""
