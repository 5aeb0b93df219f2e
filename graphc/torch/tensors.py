"""Converts between PyTorch's tensors and NumPy's arrays, and answers questions about a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_map_only

from graphc.ir import Array, DType, bf16
from graphc.support.errors import require

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def dtype_of(dtype: torch.dtype) -> DType:
    advice = ": pass torch.view_as_real of it, and take torch.view_as_complex in forward" if dtype.is_complex else ""
    require(dtype in DTYPES, f"graphc has no element type for {dtype}{advice}")
    return DTYPES[dtype]


class _Exported:
    """Hands a tensor to `np.from_dlpack`.

    The checks of a tensor's own `__dlpack__` cost more than a small model's run.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch._C._to_dlpack_versioned(self._tensor)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Say whether a tensor's memory holds its values. PyTorch also has lazy negations, and zeros with no memory."""
    return not (tensor.is_neg() or tensor._is_zerotensor())


def require_memory(tensor: torch.Tensor) -> None:
    require(tensor.data_ptr() or not tensor.numel(), "a tensor has no memory: its storage was freed")


def shared_array(tensor: torch.Tensor) -> Array:
    """Return an array that shares the memory of a tensor on the CPU. It is valid until the tensor's storage moves.

    `Tensor.numpy` would forbid resizing that storage for ever. A tensor on another device, or without plain memory, is
    copied. Complex numbers become a last axis of two floats.
    """
    if tensor.dtype is torch.float32 and tensor.is_cpu and tensor.data_ptr() and not tensor.is_neg():  # the usual case
        return np.from_dlpack(_Exported(tensor))
    if tensor.is_complex():
        return shared_array(torch.view_as_real(tensor.detach().resolve_conj()))
    if not (tensor.is_cpu and has_plain_memory(tensor)):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    require_memory(tensor)
    if tensor.dtype is torch.bfloat16:
        return shared_array(tensor.detach().view(torch.int16)).view(bf16.numpy)
    return np.from_dlpack(_Exported(tensor))


def as_tensor(array: Array) -> torch.Tensor:
    """Return a tensor that shares the array's memory."""
    if array.dtype == bf16.numpy:
        return torch.from_numpy(np.asarray(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.asarray(array))


def as_complex(pairs: Array) -> Array:
    """Return the complex numbers that the last axis holds. An empty stand-in for an array stays as it is."""
    return pairs[..., 0] + 1j * pairs[..., 1] if pairs.shape[-1:] == (2,) else pairs


def share_memory(a: object, b: object) -> bool:
    """Say whether `a` and `b` are tensors with the same storage. This also works for the fake tensors of a trace."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    return all(map(torch._C._has_storage, (a, b))) and a.untyped_storage() is b.untyped_storage()


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Say whether two elements of a tensor with this layout may lie at one address, as after `expand` or `unfold`."""
    extent = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def fake_may_overlap_itself(fake: torch.Tensor) -> bool:
    """Say whether two elements of a fake tensor may lie at one address, at the sizes of the trace's example."""
    shape, strides = ([optimization_hint(n, fallback=2) for n in each] for each in (fake.shape, fake.stride()))
    return may_overlap_itself(shape, strides)


class StateArray(np.ndarray[Any, Any]):
    """Makes an array pass for a tensor in PyTorch's functions, so that `load_state_dict` accepts it."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """Return the result of a NumPy function as a plain array or scalar."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)
