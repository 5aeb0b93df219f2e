"""The passes of the cpu stage choose fast forms of ops for the CPU, and pack weights for them."""
