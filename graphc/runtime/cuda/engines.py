"""This module prepares a product or a convolution for any engine: cuBLAS, one of cuDNN's, or graphc's own kernel.

cuBLAS takes products, and convolutions that are plain products. cuDNN takes convolutions and both their gradients.
graphc's own kernel, `gemm.cu`, takes float32 problems from sm_80 on. The trial ranks the engines for each problem.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from graphc.ir import product
from graphc.ir.target import GeneratedKernel
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cublas import CublasHandle
from graphc.runtime.cuda.cudnn import CudnnHandle, Engine
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.support.units import format_bytes
from graphc.targets.cuda.gemm import gemm_kernel
from graphc.targets.cuda.library_ops import CublasProduct, Cudnn, CudnnBackwardFilter, CudnnForward
from graphc.targets.cuda.tensor_cores import FIRST_CAPABILITY

CUBLAS, OWN_KERNEL = Engine(-1), Engine(-2)  # cuDNN numbers its engines from 0


def name_of(engine: Engine) -> str:
    return {CUBLAS: "cuBLAS", OWN_KERNEL: "graphc's own kernel"}.get(engine, f"cuDNN's engine {engine.number}")


class NoEngineError(GraphcError):
    """None of the engines that may be used takes a product or a convolution."""


class Prepared(NamedTuple):
    """Holds the calls with which an engine computes one problem at fixed addresses."""

    calls: list[nvidia.Call]
    held: object = None  # objects that the calls point to, which must outlive them


class Engines:
    """Lists and prepares the engines for one program's problems. A library is loaded when a plan first needs it."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._settings, self._gpu = settings, gpu

    @cached_property
    def _cudnn(self) -> CudnnHandle:
        return CudnnHandle(self._settings.tf32, self._settings.deterministic)

    @cached_property
    def _cublas(self) -> CublasHandle:
        return CublasHandle(self._settings.tf32)

    @cached_property
    def _versions(self) -> dict[str, str]:
        return nvidia.versions()

    def of_libraries(self, problem: Problem) -> Iterator[Engine]:
        """Yield NVIDIA's engines that may take the problem, from the most promising on."""
        if _as_product(problem):
            yield CUBLAS
        if isinstance(problem.op, Cudnn):
            faulty = self._known_to_be_faulty(problem)
            yield from (engine for engine in self._cudnn.planner.engines(problem) if engine.number not in faulty)

    def _known_to_be_faulty(self, problem: Problem) -> set[int]:
        """Return the numbers of cuDNN's engines that are known to be faulty here, which PyTorch blocks too.

        They are left out untried, since an engine that strays from its memory could pass the trial by luck.
        """
        versions, faulty = self._versions, set[int]()
        if self._gpu.capability == 120 and [*map(int, versions["cuBLAS"].split("."))] < [13, 6, 1]:
            faulty |= {58, 63}
        if versions["cuDNN"] == "92301" and isinstance(problem.op, CudnnForward):
            faulty.add(5)
        return faulty

    def own_kernel(self, problem: Problem) -> GeneratedKernel | None:
        """Return graphc's own kernel for the problem, or None if it does not take the problem or the GPU is too old.

        With `tf32` the answer is None too, since the libraries then use the tensor cores themselves.
        """
        if self._settings.tf32 or self._gpu.capability < FIRST_CAPABILITY:
            return None
        return gemm_kernel(*problem, self._gpu.processors)

    def prepare(self, problem: Problem, engine: Engine, addresses: Sequence[int], workspace: int) -> Prepared | None:
        """Return the calls with which an engine computes the problem, or None if it declines. Nothing is run.

        `addresses` are those of the two operands and the result, and `workspace` is the address of the workspace.
        """
        if engine == OWN_KERNEL:
            kernel = self.own_kernel(problem)
            return kernel and self._launches(kernel, [workspace, *addresses])
        if engine == CUBLAS and (as_product := _as_product(problem)):
            first, second, result = addresses
            operands = (second, first) if isinstance(problem.op, CudnnBackwardFilter) else (first, second)
            return Prepared(self._cublas.calls(as_product, (*operands, result), workspace))
        found = self._cudnn.calls(problem, engine, addresses, workspace)
        return found and Prepared(*found)

    def prepare_first(
        self, problem: Problem, engines: Iterable[Engine], addresses: Sequence[int], workspace: int
    ) -> Prepared:
        """Return the calls of the first of these engines that takes the problem, or raise `NoEngineError`.

        `addresses` are those of the two operands and the result, and `workspace` is the address of the workspace.
        """
        for engine in engines:
            if prepared := self.prepare(problem, engine, addresses, workspace):
                return prepared
        raise NoEngineError(
            f"there is no {'deterministic ' if self._settings.deterministic else ''}engine for {problem.op.name} of "
            f"{problem.types[0]} and {problem.types[1]} within {format_bytes(problem.workspace_bytes)} of workspace",
            notes=["use kernels='stock'"],
        )

    def _launches(self, kernel: GeneratedKernel, addresses: Sequence[int]) -> Prepared:
        """Load graphc's own kernel, and prepare its launches with these addresses as its parameter."""
        self._gpu.load([kernel])
        parameter = (ctypes.c_int64 * len(addresses))(*addresses)
        parameters = ctypes.c_int64(ctypes.addressof(parameter))
        return Prepared(self._gpu.launches(kernel, {}, ctypes.addressof(parameters)), (parameter, parameters))


def _as_product(problem: Problem) -> Problem | None:
    """Return the problem as a product for cuBLAS, or None if it is a convolution that is no plain product.

    A convolution is a plain product if it has one tap, one group, no stride and no padding.
    """
    op = problem.op
    if not isinstance(op, Cudnn):
        return problem
    named = dict(zip(op.tensors, problem.types, strict=True))
    if op.groups != 1 or any(op.pads) or product([*op.strides, *named["filter"].shape[1:-1]]) != 1:
        return None
    first, second, result = (x.with_shape((1, product(x.shape[:-1]), x.shape[-1])) for x in problem.types)
    if isinstance(op, CudnnBackwardFilter):
        return problem._replace(op=CublasProduct(trans_a=True), types=(second, first, result))
    return problem._replace(op=CublasProduct(trans_b=isinstance(op, CudnnForward)), types=(first, second, result))
