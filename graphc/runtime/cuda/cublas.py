"""This module prepares the calls that compute matrix products with cuBLAS."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

from graphc.ir import TensorType, bf16, f16, f32, static
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.targets.cuda.library_ops import CublasProduct

DATA_TYPES = {f32: 0, f16: 2, bf16: 14}
SUMS_IN_FLOAT32, SUMS_WITH_TF32 = 68, 77
NO_NARROW_PARTIAL_SUMS = 16  # a math mode
ANY_ALGORITHM = -1
ONE, ZERO = ctypes.c_float(1), ctypes.c_float(0)


class CublasHandle:
    """Holds one program's cuBLAS handle, on the current GPU."""

    def __init__(self, tf32: bool) -> None:
        self._library, self._tf32 = nvidia.library("cublas"), tf32
        self._handle = nvidia.created(self._library, "cublasCreate_v2")
        weakref.finalize(self, nvidia.status_of, self._library, "cublasDestroy_v2", self._handle).atexit = False
        nvidia.call(self._library, "cublasSetMathMode", self._handle, NO_NARROW_PARTIAL_SUMS)

    def calls(self, problem: Problem, addresses: Sequence[int], workspace: int) -> list[nvidia.Call]:
        """Return the calls that compute a batched product, given the addresses of its two operands and its result.

        `workspace` is the address of the problem's workspace. cuBLAS stores a matrix by columns, so it sees transposes.
        It is asked for `b a`, the transpose of `a b`.
        """
        op, types, room = problem
        assert isinstance(op, CublasProduct)
        a, b, y = (_matrices(type, address) for type, address in zip(types, addresses, strict=True))
        count, rows, columns = static(types[2].shape)
        depth = int(types[0].shape[1 if op.trans_a else 2])
        sums = SUMS_WITH_TF32 if self._tf32 and types[0].dtype is f32 else SUMS_IN_FLOAT32
        arguments = [self._handle, int(op.trans_b), int(op.trans_a), columns, rows, depth]
        arguments += [ctypes.addressof(ONE), *b, *a, ctypes.addressof(ZERO), *y, count, sums, ANY_ALGORITHM]
        return [
            nvidia.Call(self._library, "cublasSetStream_v2", [self._handle, None]),
            # Setting the stream has reset the workspace.
            nvidia.Call(self._library, "cublasSetWorkspace_v2", [self._handle, workspace, room]),
            nvidia.Call(self._library, "cublasGemmStridedBatchedEx", arguments),
        ]


def _matrices(type: TensorType, address: int) -> list[int]:
    """Return cuBLAS's arguments for a stack of matrices: the address, the element type and two strides in elements.

    The strides go from row to row and from matrix to matrix. The second is 0 for a single matrix, which is broadcast.
    """
    count, rows, columns = static(type.shape)
    return [address, DATA_TYPES[type.dtype], columns, rows * columns if count > 1 else 0]
