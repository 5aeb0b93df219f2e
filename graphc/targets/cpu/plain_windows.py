"""Fills in the plain loops for the poolings and convolutions that `channels-last` does not take.

These kernels keep the channels first. A convolution with many filters is several times slower here than in onnxruntime.
"""

from __future__ import annotations

import string

from graphc.ir import Dim, Node, Shape, f32, product, static
from graphc.ir.target import GeneratedKernel
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolIndices, Pool
from graphc.ops.windows import Windowed
from graphc.targets.cpu.template import template_text
from graphc.targets.fusion.channels_last import fits_a_template
from graphc.targets.fusion.scalars import C_TYPES


def window_kernel(node: Node) -> GeneratedKernel | None:
    """Return the plain kernel for a pooling or a convolution, or None for a node that should not get one.

    A convolution gets one if its filter has an open size, is too long for the templates for images, or is a single
    filter of one channel, as that which counts a pooling's divisors. Any other convolution reaches this function only
    if `channels-last` was left out, and its stock kernel is much the faster.
    """
    op = node.op
    if isinstance(op, MaxPool | MaxPoolIndices | AvgPool) and node.input_types[0].dtype in C_TYPES:
        return _pool(_Windows(node, op), op)
    if isinstance(op, Conv | ConvTranspose) and node.type.dtype is f32:
        w = node.input_types[1]
        if not w.is_static or w.shape[:2] == (1, 1) or not fits_a_template(op, static(w.shape[2:])):
            return _convolution(_Windows(node, op), op)
    return None


class _Windows:
    """Fills in plain_windows.c for one node, and collects the kernel's size arguments.

    All sizes are arguments except strides of 1, which as constants let the loops vectorize.
    """

    def __init__(self, node: Node, op: Windowed) -> None:
        self.node, self.op, self._sizes = node, op, list[Dim]()

    def size(self, dim: Dim) -> str:
        """Make the size an argument of the kernel, and return its C expression."""
        self._sizes.append(dim)
        return f"call->arguments[{len(self.node.inputs) + len(self._sizes)}]"

    def kernel(self, row: str, taps: Shape, work: Dim, **values: object) -> GeneratedKernel:
        """Return the kernel in which the template named `row` computes each row of the result.

        `taps` is the window's shape, `work` the work for one element of the result, and `values` fill in that
        template's own names. A signal or an image is treated as a volume whose first axes have size 1.
        """
        op, x, y = self.op, self.node.input_types[0], self.node.type
        fields = zip(x.shape[2:], y.shape[2:], taps, op.strides, op.before, op.dilations, strict=True)
        axes = [", ".join("1" if at == 3 and n == 1 else self.size(n) for at, n in enumerate(axis)) for axis in fields]
        values |= dict(zip("zyx", [*["1, 1, 1, 1, 0, 1"] * 2, *axes][-3:], strict=True))
        counts = {"planes": product(y.shape[:2]), "rows": product(y.shape[:-1]), "work": y.size * work}
        values |= {name: self.size(count) for name, count in counts.items()}
        template = template_text("plain_windows.c").replace("$row\n", template_text(row))
        return GeneratedKernel(
            string.Template(template).substitute(values, type=C_TYPES[x.dtype]), tuple(self._sizes), 0
        )


def _pool(windows: _Windows, op: Pool) -> GeneratedKernel:
    result = "best" if isinstance(op, MaxPool) else "most(winner, 0)"
    if isinstance(op, AvgPool):
        result = "total / (z.taps * y.taps * x.taps)" if op.count_pad else "total / (zs.count * ys.count * xs.count)"
    values = {"result": result, "result_type": C_TYPES[windows.node.type.dtype]}
    return windows.kernel("plain_pool.c", op.kernel_shape, product(op.kernel_shape), **values)


def _convolution(windows: _Windows, op: Conv | ConvTranspose) -> GeneratedKernel:
    node = windows.node
    (x, w, *bias), groups = node.input_types, op.groups
    return windows.kernel(
        "plain_convolution.c",
        w.shape[2:],
        x.shape[1] // groups * product(w.shape[2:]),
        transposed=int(isinstance(op, ConvTranspose)),
        has_bias=len(bias),
        groups=windows.size(groups),
        channels=windows.size(x.shape[1] // groups),
        filters=windows.size(node.type.shape[1] // groups),
    )
