"""Chooses the blocks of attention, and counts its scratch, which grows with the keys and not with the scores."""

from __future__ import annotations

from graphc.ir import Node
from graphc.ir.dims import round_up
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.microkernels import FLOATS, PAIRS, microkernels_for
from graphc.targets.cpu.template import Filled, block_of, fill_in, padded_step, usual
from graphc.targets.fusion.attention import AttendingLast, AttentionLast, attention_sizes
from graphc.targets.fusion.rendering import attention_values

BLOCK_ROWS = 66  # of the scores


def attention(arguments: Arguments, node: Node, op: AttendingLast) -> Filled:
    """Fill in the templates of attention or its gradient. A task takes one head of keys, and its queries in blocks."""
    sizes = attention_sizes(node, op)
    has_pairs = op.in_bfloat16 and bool(microkernels_for(arguments.schedule.hardware, PAIRS))
    arguments.schedule.microkernel(PAIRS if has_pairs else FLOATS)
    tokens = block_of(sizes["queries"], max(1, BLOCK_ROWS // usual(sizes["group"])))
    tokens = arguments.schedule.block("tokens", tokens)
    rows, depth, value_depth = sizes["group"] * tokens, sizes["depth"], sizes["value_depth"]
    keys, depth_step, value_step = (round_up(n, PANEL) for n in (sizes["keys"], depth, value_depth))
    score_step = padded_step(keys) if isinstance(keys, int) else keys + PANEL
    mask_rows = (sizes["group"] if sizes["mask_head_step"] else 1) * (tokens if sizes["mask_query_step"] else 1)
    values = attention_values(arguments, node, op) | {
        "block_tokens": tokens,
        "padded_keys": keys,
        "depth_step": depth_step,
        "value_step": value_step,
        "score_step": score_step,
        "mask_rows": mask_rows,
        "has_pairs": has_pairs,
    }
    floats = rows * (depth_step + value_step + score_step) + mask_rows * score_step
    if isinstance(op, AttentionLast):
        name = "attention_forward.c"
        floats += keys * (depth + value_step) + PANEL * depth_step + rows
    else:
        name = "attention_backward.c"
        floats += keys * (depth + value_depth + 2 * depth_step + value_step) + PANEL * value_step + rows * score_step
        floats += has_pairs * (rows * (score_step + depth_step + value_step) + PANEL * depth_step)  # room for pairs
    return Filled("\n".join(fill_in(part, arguments, **values) for part in ("attention.c", name)), floats)
