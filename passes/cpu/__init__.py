"""The passes for the CPU, and the fast forms of ops that they choose among."""
