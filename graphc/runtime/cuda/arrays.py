"""This module wraps feeds that are on the GPU already, and checks indices that lie there."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from graphc.backend.onnx_types import DTYPES, element_type
from graphc.backend.writer import Writer
from graphc.ir import Array, DType, TensorType, bf16, f32, i64, static, u16
from graphc.runtime.device import Device
from graphc.runtime.sessions import one_node_session, open_plain
from graphc.runtime.settings import Settings
from graphc.targets.portable import PORTABLE

DLPACK_CUDA = 2
LEGACY_STREAM = 1  # DLPack's producer makes this stream wait for the array, and graphc's copy waits for the stream


class DeviceArray:
    """Wraps a contiguous array in a GPU's memory. Converting it to NumPy copies it to the host."""

    def __init__(self, value: Any, device: Device, owner: object = None) -> None:
        """`value` is an `OrtValue` on the GPU. Either it or `owner` keeps the memory alive."""
        self.value = value
        self._describe(value.data_ptr(), TensorType(DTYPES[value.element_type()], tuple(value.shape())), device, owner)

    def _describe(self, address: int, type: TensorType, device: Device, owner: object) -> None:
        self.address, self.type, self.device, self._owner = address, type, device, owner
        self.shape, self.ndim, self.dtype = static(type.shape), type.rank, type.dtype.numpy

    @staticmethod
    def at(address: int, type: TensorType, device: Device, owner: object) -> DeviceArray:
        """Wrap the memory at an address, which `owner` keeps alive. Unlike DLPack, this takes every element type."""
        array = DeviceArray.__new__(DeviceArray)
        array._describe(address, type, device, owner)  # noqa: SLF001
        return array

    @cached_property
    def value(self) -> Any:
        """The array as an `OrtValue`. For bfloat16, that holds the bits as uint16."""
        dtype = u16 if self.type.dtype is bf16 else self.type.dtype
        self._binding = binding_session(self.device).io_binding()
        self._binding.bind_output("y", "cuda", self.device.index, dtype.numpy.type, self.shape, self.address)
        return self._binding.get_outputs()[0]

    @staticmethod
    def of(feed: Any, device: Device) -> DeviceArray | None:
        """Wrap a feed that lies on this GPU, through DLPack.

        Return None if the feed lies elsewhere, is empty, has an element type that graphc lacks, or cannot be exported.
        A `DeviceArray` is returned as it is, on whichever GPU it lies.
        """
        if isinstance(feed, DeviceArray):
            return feed
        if not hasattr(feed, "__dlpack_device__") or tuple(feed.__dlpack_device__()) != (DLPACK_CUDA, device.index):
            return None
        if hasattr(feed, "detach"):  # PyTorch's
            feed = feed.detach().contiguous()
        try:
            value = ort.OrtValue.from_dlpack(feed.__dlpack__(stream=LEGACY_STREAM))
        except BufferError:  # as PyTorch answers for a GPU that is not its current one
            return None
        return DeviceArray(value, device) if value.element_type() in DTYPES and all(value.shape()) else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.value.numpy().view(self.dtype), dtype)

    def reshape(self, shape: tuple[int, ...]) -> Any:
        """Return this array if it has the shape already, and otherwise a reshaped copy on the host."""
        return self if tuple(shape) == self.shape else np.asarray(self).reshape(shape)


@cache
def binding_session(device: Device) -> Any:
    """Return a session that never runs. Binding its output `y` is the only way to get an `OrtValue` at a
    given address.
    """
    return one_node_session(device, "Identity", 1)


def holds_a_bad_index(value: Any, device: Device, low: int, high: int, ignored: int | None = None) -> bool:
    """Say whether an `OrtValue` on the device holds an index that is outside `range(low, high)` and is not `ignored`.

    The check runs on the device, and only the answer crosses to the host.
    """
    session = _counter(device, DTYPES[value.element_type()])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    bounds = {"low": low, "high": high, "ignored": low if ignored is None else ignored}
    arrays = {name: np.array(number, np.int64) for name, number in bounds.items()}  # a binding does not own them
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("count")
    session.run_with_iobinding(binding)
    return bool(binding.copy_outputs_to_cpu()[0])


@cache
def _counter(device: Device, dtype: DType) -> Any:
    """Return a session that counts the bad indices in a tensor of this element type."""
    writer = Writer(PORTABLE)
    writer.add("Cast", ["x"], "index", to=element_type(i64))
    writer.add("GreaterOrEqual", ["index", "low"], "from_low")
    writer.add("Less", ["index", "high"], "under_high")
    writer.add("And", ["from_low", "under_high"], "within")
    writer.add("Equal", ["index", "ignored"], "is_ignored")
    writer.add("Or", ["within", "is_ignored"], "good")
    writer.add("Not", ["good"], "bad")
    writer.add("Cast", ["bad"], "ones", to=element_type(f32))
    writer.add("ReduceSum", ["ones"], "count", keepdims=0)
    for name, type in ("x", dtype), ("low", i64), ("high", i64), ("ignored", i64):
        writer.graph.input.append(helper.make_tensor_value_info(name, element_type(type), None))
    writer.graph.output.append(helper.make_tensor_value_info("count", element_type(f32), None))
    return open_plain(writer.model("check").SerializeToString(), Settings(device, 1))
