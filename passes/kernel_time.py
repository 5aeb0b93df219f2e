"""The estimate that recomputation and the search for splits both weigh."""

from graphc.ir import Node


def nanoseconds(node: Node) -> float:
    """A rough time for the node's kernel on two CPU cores."""
    moved = sum(x.type.nbytes for x in (node, *node.reads))
    return 1000 + moved / 80 + node.op.products(node.type, *node.input_types) / 85
