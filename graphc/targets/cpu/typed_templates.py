"""Fills in the templates for ops that are not fused and are more than a loop nest, such as a sort or a sum of integers.

Their sizes are arguments, so one compiled kernel serves all tensors of the same types.
"""

from __future__ import annotations

import itertools
import string
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphc.ir import Dim, DType, Node, Op, Shape, TensorType, f32, f64, i32, i64, product, u32, u64
from graphc.ir.dims import minimum, round_up
from graphc.ir.target import GeneratedKernel
from graphc.ops.activations import Softmax
from graphc.ops.elementwise import Add, Maximum, Minimum
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.normalization import LayerNorm
from graphc.ops.ordering import CumSum, TopK
from graphc.ops.reductions import ArgMax, ReduceMax, ReduceMean, Reduction, Summing
from graphc.ops.resizing import Resize
from graphc.targets.cpu.template import template_text
from graphc.targets.fusion.loop_nests import broadcast_strides, strides_of
from graphc.targets.fusion.scalars import C_TYPES, typed_formula, typed_literal

BLOCK_LINES = 128  # that lie side by side and are taken together
SORT_WORK = 16  # for an element of a top-k, in the time of a copy
TILE_ROWS = 6  # of a product in doubles or integers, which has a tile of its own
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 16 * TILE_ROWS, 256, 256  # of a product
WIDEST_VECTOR = 16  # floats
PRODUCT_TYPES = {f64: f64, i32: u32, i64: u64}  # unsigned integers wrap around
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
SOURCE_PLACES = {
    "half_pixel": "(out + 0.5f) / scale - 0.5f",
    "pytorch_half_pixel": "count == 1 ? 0 : (out + 0.5f) / scale - 0.5f",
    "align_corners": "(float)out * (length - 1) / most(count - 1, 1)",
    "asymmetric": "out / scale",
}
NEAREST_PLACES = {
    "round_prefer_floor": "ceiling_f64(place - 0.5f)",
    "round_prefer_ceil": "floor_f64(place + 0.5f)",
    "floor": "floor_f64(place)",
    "ceil": "ceiling_f64(place)",
}


def typed_kernel(node: Node) -> GeneratedKernel | None:
    """Return the node's kernel, or None if none of these templates takes it."""
    fill = next((TEMPLATES[cls] for cls in type(node.op).__mro__ if cls in TEMPLATES), None)
    if fill is None or node.input_types[0].dtype not in C_TYPES:
        return None
    return fill(_Sizes(len(node.inputs) + len(node.types)), node.op, *node.input_types)


class _Sizes:
    """Collects the sizes that a kernel is called with, which follow the addresses of its tensors."""

    def __init__(self, tensors: int) -> None:
        self._first, self._dims = tensors, list[Dim]()

    def __call__(self, dim: Dim) -> str:
        """Make the size an argument, and return its expression."""
        self._dims.append(dim)
        return f"call->arguments[{self._first + len(self._dims) - 1}]"

    def offset(self, index: str, loops: Sequence[tuple[Dim, Dim]]) -> str:
        """Return the C expression for the offset of element number `index`, in loops of these sizes and strides.

        `loops` go from the outermost inwards, and `index` is a C expression. The numbers that it uses become arguments.
        """
        terms = []
        for depth, (size, stride) in reversed(list(enumerate(loops))):
            count = self(size) if depth else ""
            terms.append(f"{index}{count and f' % {count}'} * {self(stride)}")
            index += f" / {count}"
        return " + ".join(terms) or "0"

    def kernel(self, template: str, shared_floats: Dim = 0, own_floats: Dim = 0, **values: object) -> GeneratedKernel:
        texts = {name: int(value) if isinstance(value, bool) else value for name, value in values.items()}
        source = string.Template(template).substitute(texts)
        return GeneratedKernel(source, tuple(self._dims), shared_floats, own_floats)


def _lines(sizes: _Sizes, name: str, dtype: DType, shape: Shape, work: Dim, **values: Any) -> GeneratedKernel:
    """Return the kernel that runs the named template inside lines.c, on a tensor seen as `[outer, length, inner]`.

    `shape` holds those three sizes. `work` estimates the whole op's time, in copies of one element. `values` fill in
    the template's own names, or set the kernel's scratch.
    """
    outer, length, inner = shape
    template = template_text("lines.c").replace("$block", textwrap.indent(template_text(name), "  "))
    frame: dict[str, Any] = {"outer": sizes(outer), "length": sizes(length), "inner": 1 if inner == 1 else sizes(inner)}
    frame |= {"is_row": inner == 1, "columns": 1 if inner == 1 else BLOCK_LINES}
    return sizes.kernel(template, type=C_TYPES[dtype], work=sizes(work), **(frame | values))


def _along(x: TensorType, axis: int) -> Shape:
    return product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])


def _totals(combine: Op, dtype: DType) -> dict[str, object]:
    """Return the templates' values for a running total: its C type, and the formula that combines two totals.

    Floats are summed in doubles.
    """
    total = f64 if dtype.is_float and isinstance(combine, Add) else dtype
    return {"total": C_TYPES[total], "formula": str(typed_formula(combine, [total, total])).format("a", "b")}


def _runs(x: TensorType, axes: Iterable[int]) -> list[tuple[Dim, Dim]]:
    """Merge adjacent axes among the given ones, and return the size and the stride of each merged run."""
    runs = ([axis for _, axis in run] for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]))
    return [(product(x.shape[axis] for axis in run), strides_of(x.shape)[run[-1]]) for run in runs]


def _reduce(sizes: _Sizes, op: Reduction, x: TensorType) -> GeneratedKernel:
    """Return the kernel for a sum, a mean, a maximum or a minimum over any axes."""
    *reduced, (length, inner) = _runs(x, op.axes)
    kept = _runs(x, (axis for axis in range(op.axes[-1]) if axis not in op.axes))
    combine = Add() if isinstance(op, Summing) else Maximum() if isinstance(op, ReduceMax) else Minimum()
    return _lines(
        sizes,
        "line_reduce.c",
        x.dtype,
        (product(size for size, _ in kept), length, inner),
        x.size,
        outer_offset=sizes.offset("outer", kept),
        line_offset=sizes.offset("line", reduced),
        lines=sizes(product(size for size, _ in reduced)) if reduced else 1,
        identity=0 if isinstance(op, Summing) else typed_literal(op.identity(x.dtype), x.dtype),
        is_mean=isinstance(op, ReduceMean),
        **_totals(combine, x.dtype),
    )


def _argmax(sizes: _Sizes, op: ArgMax, x: TensorType) -> GeneratedKernel:
    return _lines(sizes, "line_argmax.c", x.dtype, _along(x, op.axis), x.size)


def _cumsum(sizes: _Sizes, op: CumSum, x: TensorType) -> GeneratedKernel:
    values = {"exclusive": op.exclusive, "reverse": op.reverse, **_totals(Add(), x.dtype)}
    return _lines(sizes, "line_cumsum.c", x.dtype, _along(x, op.axis), x.size, **values)


def _top_k(sizes: _Sizes, op: TopK, x: TensorType) -> GeneratedKernel:
    """Return the kernel for a top-k or a sort. A NaN ranks above every number, and of equal elements the first wins.

    The scratch holds two arrays of candidates, and a candidate takes four floats. Each thread has its own, unless the
    tensor is a single line.
    """
    outer, length, inner = lines = _along(x, op.axis)
    room, is_single = minimum(length, 2 * op.count), outer == inner == 1
    kernel = _lines(
        sizes,
        "line_top_k.c",
        x.dtype,
        lines,
        SORT_WORK * x.size,
        columns=1,
        count=sizes(op.count),
        room=sizes(room),
        scratch="call->shared" if is_single else "own",
        loses_to="<=" if op.largest else ">=",
        flip="~" * op.largest,
        key={"f": "key_of_float", "i": "key_of_signed", "u": "key_of_unsigned"}[x.dtype.numpy.kind],
    )
    kernel = kernel._replace(skips_results=True)
    return kernel._replace(shared_floats=8 * room) if is_single else kernel._replace(own_floats=8 * room)


def _softmax(sizes: _Sizes, op: Softmax, x: TensorType) -> GeneratedKernel | None:
    return _lines(sizes, "line_softmax.c", f64, _along(x, op.axis), 4 * x.size) if x.dtype is f64 else None


def _layer_norm(
    sizes: _Sizes, op: LayerNorm, x: TensorType, scale: TensorType, _: TensorType
) -> GeneratedKernel | None:
    if x.dtype is not f64:
        return None
    rows = product(x.shape[: -scale.rank]), scale.size, 1
    return _lines(sizes, "line_layer_norm.c", f64, rows, 3 * x.size, eps=typed_literal(op.eps, f64))


def _product(
    sizes: _Sizes, op: MatMul | TransposedMatMul | Gemm, a: TensorType, b: TensorType, *bias: TensorType
) -> GeneratedKernel | None:
    """Return the kernel for a matrix product of doubles or of 32-bit or 64-bit integers, or None for any other type."""
    if a.dtype not in PRODUCT_TYPES:
        return None
    trans_a, trans_b = (False, False) if isinstance(op, MatMul) else (op.trans_a, op.trans_b)
    (*stacks, rows, columns), depth = op.infer(a, b).shape, a.shape[-1 - trans_a]
    if b.rank == 2 and not trans_a:
        stacks, rows = [], product(stacks) * rows
    is_turned = columns == 1 and not bias  # one row costs a tile less than one column does, and lies alike in memory
    if is_turned:
        a, b, trans_a, trans_b, rows, columns = b, a, not trans_b, not trans_a, columns, rows
    of_a, of_b = (list(zip(stacks, broadcast_strides(x.shape, len(stacks) + 2), strict=False)) for x in (a, b))
    packed_rows = minimum(round_up(rows, TILE_ROWS), BLOCK_ROWS) * (a.dtype.numpy.itemsize // 4)
    return sizes.kernel(
        template_text("typed_product.c"),
        own_floats=minimum(depth, BLOCK_DEPTH) * (packed_rows + 2 * WIDEST_VECTOR),
        type=C_TYPES[PRODUCT_TYPES[a.dtype]],
        multiply_add="multiply_add_doubles" if a.dtype is f64 else "MULTIPLY_ADD_INTEGERS",
        stacks=sizes(product(stacks)),
        rows=sizes(rows),
        columns=sizes(columns),
        depth=sizes(depth),
        is_integer=a.dtype.is_integer,
        a=is_turned,
        a_offset=sizes.offset("stack", of_a),
        b_offset=sizes.offset("stack", of_b),
        trans_a=trans_a,
        trans_b=trans_b,
        has_bias=bool(bias),
        block_rows=BLOCK_ROWS,
        tile_rows=TILE_ROWS,
        block_columns=BLOCK_COLUMNS,
        block_depth=BLOCK_DEPTH,
    )


def _resize(sizes: _Sizes, op: Resize, x: TensorType) -> GeneratedKernel | None:
    """Return the kernel that resizes float32 in any mode, or None for any other type.

    A signal or an image is treated as a volume whose first axes have one element and one tap. Each tap takes four
    floats of the shared scratch.
    """
    if x.dtype is not f32:
        return None
    missing, values = 3 - len(op.sizes), dict[str, object]()
    lengths, counts = ((*(1,) * missing, *dims) for dims in (x.shape[2:], op.sizes))
    for axis in range(3):
        length, count, is_missing = sizes(lengths[axis]), sizes(counts[axis]), axis < missing
        is_given = op.scales and not is_missing
        scale = typed_literal(op.scales[axis - missing], f32) if is_given else f"(double){count} / {length}"
        taps = 1 if is_missing else TAPS[op.mode]
        values |= {f"length{axis}": length, f"count{axis}": count, f"scale{axis}": scale, f"taps{axis}": taps}
    return sizes.kernel(
        template_text("resize.c"),
        4 * TAPS[op.mode] * sum(counts),
        lengths[2] + WIDEST_VECTOR,
        planes=sizes(x.shape[0] * x.shape[1]),
        place=SOURCE_PLACES[op.transform],
        nearest=NEAREST_PLACES[op.rounding],
        slope=typed_literal(op.cubic_slope, f64),
        **values,
    )


TEMPLATES: dict[type[Op], Callable[..., GeneratedKernel | None]] = {
    **dict.fromkeys([MatMul, TransposedMatMul, Gemm], _product),
    Reduction: _reduce,
    ArgMax: _argmax,
    CumSum: _cumsum,
    TopK: _top_k,
    Softmax: _softmax,
    LayerNorm: _layer_norm,
    Resize: _resize,
}
