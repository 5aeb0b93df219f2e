"""The assertions of a trace that depend on the data, as `torch._assert_async` and `torch._check` leave them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from graphc.frontend.library import functions
from graphc.ir import Value, boolean, i64
from graphc.ops.elementwise import Where
from graphc.support.errors import require
from graphc.torch.sizes import Symbols
from graphc.torch.table import converts

ASSERTIONS = ("_assert_async", "_assert_scalar")
# What these assert was settled by the trace, or is about a size.
SETTLED_ASSERTIONS = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
OPERATORS: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (getattr(operator, name) for name in "eq ne lt le gt ge and_ or_ add sub mul mod".split())},
    torch.sym_not: operator.invert,
    torch.sym_ite: lambda flag, a, b: Where()(flag, flag.emitter.lift(a, i64), b),
}

converts("_is_all_true")(lambda c, x: functions.reduce_min(x.reshape(-1), 0))


def items_in(condition: Any) -> list[Node]:
    """The nodes that take a number out of a tensor for this condition. With none, it is only about sizes."""
    if not isinstance(condition, Node) or isinstance(condition.meta.get("val"), torch.Tensor):
        return []
    return [condition] if condition.target in ITEMS else [item for x in condition.args for item in items_in(x)]


def condition_of(node: Any, items: Mapping[Node, Value], symbols: Symbols) -> Any:
    """Compute a number from tensors: `items` holds the tensor of each node that `items_in` found.

    The trace's own value of the number will not do, since the trace takes each assertion to be true.
    """
    if not isinstance(node, Node):
        return node
    if node in items:
        item = items[node].reshape(())
        return item if item.dtype.is_float or item.dtype is boolean else item.astype(i64)
    if not items_in(node):
        return symbols.dim(node.meta["val"])
    require(node.target in OPERATORS, f"its condition needs {getattr(node.target, '__name__', node.target)}")
    return OPERATORS[node.target](*(condition_of(x, items, symbols) for x in node.args))
