"""Fills in the templates of attention on tensor cores."""

from __future__ import annotations

from graphc.ir import Dim, Node, ceil_div
from graphc.ir.dims import round_up
from graphc.ir.graph import maker_of
from graphc.support.errors import require
from graphc.targets.cuda.anchors import prologues
from graphc.targets.cuda.attention import Launches
from graphc.targets.cuda.expressions import Arguments
from graphc.targets.cuda.flash_ops import Flash, FlashAttention
from graphc.targets.cuda.tensor_cores import instructions_for
from graphc.targets.fusion.rendering import attention_values
from graphc.targets.fusion.views import view_of

OWNED = 128  # rows of a block, as in flash_tiles.cu
DEPTH_STEP = 8  # a head's width is a multiple of this
WIDEST_HEAD_BYTES = 512  # 16 such rows of keys and of values, twice, fill a block's shared memory
MACROS = ("QUAD", "ROW", "COLUMN", "EACH_OF", "PADDED", "FLASH_ENTRY")


def flash(arguments: Arguments, node: Node, op: Flash) -> Launches:
    """Return the source and the launch of attention or its gradient on tensor cores.

    Raise a GraphcError if a head's width is no multiple of 8 or takes over 512 bytes, or if an operand that is read
    through its strides has no aligned rows in memory.
    """
    values, dtype = attention_values(arguments, node, op), node.type.dtype
    (batch, queries, heads, depth), (_, keys, key_heads, value_depth) = (node.inputs[i].type.shape for i in (0, 2))
    width = round_up(max(int(depth), int(value_depth)), 16)
    head_bytes = width * dtype.numpy.itemsize
    fits = depth % DEPTH_STEP == value_depth % DEPTH_STEP == 0 and head_bytes <= WIDEST_HEAD_BYTES
    require(fits, f"no template takes the heads of this {op.name}")
    values |= {name: _matrix(arguments, x) for name, x in zip(op.operands[: op.viewed], node.inputs, strict=False)}
    values |= {**instructions_for(dtype), "tile": 64 if head_bytes <= 128 else 32 if head_bytes <= 256 else 16}
    if not values["has_mask"]:
        values["read_mask"] = "read_no_mask"
    blocks = batch * heads * ceil_div(queries, OWNED)
    if isinstance(op, FlashAttention):
        own = "flash_forward.cu"
    else:
        wanted = {maker_of(x)[1] for x in arguments.results}
        takes_both, own = {1, 2} <= wanted and width <= 64, "flash_backward.cu"
        values |= {f"wants_{name}": index in wanted for index, name in enumerate(("queries", "keys", "values"))}
        values["takes_both"] = takes_both
        for name, x in zip(op.operands[op.viewed : op.swapped], node.inputs[op.viewed :], strict=False):
            values[name] = f"(const float *)call->arguments[{arguments.operand_number(x)}]"
        key_blocks: Dim = batch * key_heads * ceil_div(keys, OWNED)
        blocks = blocks * (0 in wanted) + key_blocks * (len(wanted - {0}) - takes_both)
    parts = (arguments.filled(name, **values) for name in ("tensor_cores.cu", "flash_tiles.cu", "flash.cu", own))
    return Launches("\n".join([*prologues(arguments, node), *parts, *(f"#undef {x}" for x in MACROS)]), {"": blocks})


def _matrix(arguments: Arguments, node: Node) -> str:
    """Render where one head of an operand starts, and the elements from one of its rows to the next.

    They are two C expressions with a comma between them. Rows that are not aligned in memory raise a GraphcError.
    """
    view, size = view_of(node), arguments.size
    require(view.base in arguments.operands and view.has_aligned_rows, "tensor cores read aligned rows in memory")
    of_batch, of_row, of_head, _ = map(size, view.strides)
    start = f"{size(view.offset)} + head.n * {of_batch} + head.number * {of_head}"
    return f"{arguments.operand(view.base)} + ({start}), {of_row}"
