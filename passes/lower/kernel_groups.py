"""Collects the nodes that one generated kernel computes, and decides when two kernels can be one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from graphc.ir import Constant, Dim, Node, Result
from graphc.ir.dims import divide
from graphc.ops.shapes import Reshape
from graphc.passes.lower.stored_values import StoredValues
from graphc.targets.fusion.roles import READING_MEMORY, Role, operand_columns, result_columns, role_of, takes_epilogue
from graphc.targets.fusion.views import View, view_of

MOST_NODES, MOST_SUMS = 96, 4  # in one kernel


@dataclass(eq=False)
class Group:
    """A group holds the nodes that one generated kernel computes.

    The kernel loops over `size` elements, in rows of `columns` if an anchor or a reduction sets a row length.
    """

    position: int  # of the node in whose place it runs
    size: Dim
    results: list[Node]  # the stored values that it makes
    columns: Dim | None = None
    anchor: Node | None = None
    reduces_rows: bool = False
    sums: int = 0
    nodes: set[Node] = field(default_factory=set)
    # How it reads each stored value. None stands for a template's way.
    reads: defaultdict[Node, list[View | None]] = field(default_factory=lambda: defaultdict(list))
    is_read: bool = False  # a node outside it, which has its place already, reads one of its results

    @staticmethod
    def of(root: Node, position: int, values: StoredValues) -> Group:
        """Return the group that computes the stored value `root` from the stored values that it needs.

        `position` is the root's index among the graph's nodes.
        """
        role, group = values.roles[root], Group(position, root.type.size, [root])
        if role is Role.ANCHOR:
            group.anchor, group.columns = root, result_columns(root)
        elif role in (Role.ROW_REDUCTION, Role.COLUMN_SUM):
            group.size, group.columns = root.inputs[0].type.size, operand_columns(root, 0)
            group.reduces_rows, group.sums = role is Role.ROW_REDUCTION, int(role is Role.COLUMN_SUM)
        group._take(root, values)
        return group

    def _take(self, node: Node, values: StoredValues) -> None:
        """Add the node and its operands that are not stored to the group, and record how it reads stored operands."""
        self.nodes.add(node)
        role = values.roles[node]
        # Such a node reads even a scalar constant as an operand. So layers that differ only in the site of their
        # random bits share a kernel.
        reads_memory = role is Role.ANCHOR or isinstance(node.op, READING_MEMORY)
        for x in node.inputs:
            view = view_of(x, values.stored)
            while x is not view.base:
                self.nodes.add(x)
                x = x.inputs[0]
            if x not in values.stored:
                if x not in self.nodes:
                    self._take(x, values)
            elif isinstance(x.op, Constant) and x.type.size == 1 and not reads_memory:
                self.nodes.add(x)
            elif self.anchor or reads_memory or (role is Role.VIEW and not isinstance(node.op, Reshape)):
                self.reads[x].append(None)
            else:
                self.reads[x].append(view.broadcast_to(node.type.shape) if role is Role.ELEMENTWISE else view)

    def reads_in_order(self, value: Node) -> bool:
        """Say whether the group reads this stored value, and only ever in the order of its elements."""
        return all(view is not None and view.is_in_order for view in self.reads.get(value, [None]))

    def can_take(self, later: Group) -> bool:
        """Say whether a later group's nodes fit this kernel's loops, regardless of when their operands are ready."""
        if later.anchor or len(self.nodes | later.nodes) > MOST_NODES or self.sums + later.sums > MOST_SUMS:
            return False
        if self.anchor and not takes_epilogue(self.anchor):
            return False
        if None not in (self.columns, later.columns) and self.columns != later.columns:
            return False
        reduces_rows = self.reduces_rows or later.reduces_rows
        if reduces_rows and (self.anchor or self.sums or later.sums):
            return False
        rows = divide(self.size, self.columns) if self.reduces_rows and self.columns else None
        if later.size != self.size and (later.size != rows or later.columns is not None):
            return False
        for value in (x for x in self.results if x in later.reads):
            if isinstance(value.op, Result) or role_of(value) is Role.COLUMN_SUM:  # it is ready only at the end
                return False
            if value.type.size == later.size and (value.type.size == self.size or rows is not None):
                fits = later.reads_in_order(value)
            else:
                fits = (
                    rows is not None
                    and value.type.size == rows
                    and all(view and view.repeats_rows(self.columns or 1) for view in later.reads[value])
                )
            if not fits:
                return False
        return True

    def take(self, later: Group) -> None:
        """Merge a later group into this group."""
        self.columns = later.columns if self.columns is None else self.columns
        self.reduces_rows |= later.reduces_rows
        self.sums += later.sums
        self.nodes |= later.nodes
        for value, views in later.reads.items():
            if value not in self.results:
                self.reads[value] += views
        self.results += later.results
