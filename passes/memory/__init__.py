"""From a lowered graph to its plan: the order, what is recomputed, and every address."""
