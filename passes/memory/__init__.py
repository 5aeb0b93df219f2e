"""The passes of the memory stage turn a lowered graph into a plan: its order, what is recomputed, and every address."""
