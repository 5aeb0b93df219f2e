"""The passes of the lower stage rewrite a graph until each node is at most one kernel of its target."""
