"""This module wraps cuDNN's graph interface, in which everything is a descriptor with numbered attributes."""

from __future__ import annotations

import ctypes
import enum
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.runtime.cuda import nvidia


class Kind(enum.IntEnum):
    """Lists the kinds of descriptor, by cuDNN's numbers."""

    CONVOLUTION, ENGINE, ENGINE_CONFIG, HEURISTICS, PLAN, KNOB = 1, 2, 3, 4, 5, 7
    FORWARD, BACKWARD_FILTER, BACKWARD_DATA = 10, 11, 12
    GRAPH, POINTERS, TENSOR = 15, 16, 17


class Type(enum.IntEnum):
    """Lists the types that an attribute's elements can have, by cuDNN's numbers."""

    HANDLE, DATA_TYPE, INT64, FLOAT, ADDRESS, CONVOLUTION_MODE, HEURISTIC_MODE = 0, 1, 3, 4, 6, 7, 8
    KNOB_KIND, NOTE, DESCRIPTOR, BEHAVIOUR, CHAR = 9, 11, 15, 19, 24


class Note(enum.IntEnum):
    """Lists the notes that cuDNN makes on an engine's arithmetic."""

    TENSOR_CORE, NARROWS_INPUTS, NARROW_SUMS, NONDETERMINISTIC = 0, 1, 2, 4


class Attribute(enum.IntEnum):
    """Lists the attributes of descriptors that graphc sets or reads, by cuDNN's numbers."""

    COMPUTE_TYPE, MODE, DILATIONS, STRIDES, PADS_AFTER, PADS_BEFORE, SPATIAL_RANK = range(100, 107)
    HEURISTIC_MODE, HEURISTIC_GRAPH, HEURISTIC_RESULTS = range(200, 203)
    ENGINE, KNOBS = 300, 302
    PLAN_HANDLE, PLAN_CONFIG, PLAN_WORKSPACE = range(400, 403)
    KNOB_KIND, KNOB_VALUE = 600, 601
    GRAPH_HANDLE, GRAPH_OPS = 800, 801
    ALIGNMENT, DATA_TYPE, DIMENSIONS, TENSOR_STRIDES, TENSOR_ID = 900, 901, 902, 903, 906
    POINTER_IDS, POINTER_ADDRESSES, POINTER_WORKSPACE = 1000, 1001, 1003
    ENGINE_GRAPH, ENGINE_NUMBER, ENGINE_NOTES, ENGINE_BEHAVIOUR = 1300, 1301, 1303, 1305


C_TYPES: dict[Type, Any] = {
    **dict.fromkeys(Type, ctypes.c_int),
    **dict.fromkeys([Type.HANDLE, Type.INT64, Type.ADDRESS, Type.DESCRIPTOR], ctypes.c_int64),
    Type.FLOAT: ctypes.c_float,
    Type.CHAR: ctypes.c_ubyte,
}
Attributes = Mapping[int, tuple[Type, Sequence[Any]]]


class Descriptor:
    """Owns one cuDNN descriptor, and keeps alive the descriptors that it refers to."""

    def __init__(self, library: Any, kind: int, attributes: Attributes | None = None) -> None:
        """Create a descriptor. Given attributes, also finalize it, which is where cuDNN refuses what it cannot do."""
        self._library, self.attributes, address = library, attributes, ctypes.c_int64()
        nvidia.call(library, "cudnnBackendCreateDescriptor", kind, ctypes.byref(address))
        self.address = address.value
        weakref.finalize(self, nvidia.status_of, library, "cudnnBackendDestroyDescriptor", self.address).atexit = False
        for name, (type, values) in (attributes or {}).items():
            numbers = [x.address if isinstance(x, Descriptor) else x for x in values]
            array = (C_TYPES[type] * len(numbers))(*numbers)
            nvidia.call(library, "cudnnBackendSetAttribute", self.address, name, type, len(numbers), array)
        if attributes:
            nvidia.call(library, "cudnnBackendFinalize", self.address)

    def _read(self, name: int, type: Type, room: int, array: Any) -> int:
        """Read up to `room` elements of an attribute into `array`, and return the count that cuDNN reports."""
        count = ctypes.c_int64()
        nvidia.call(
            self._library, "cudnnBackendGetAttribute", self.address, name, type, room, ctypes.byref(count), array
        )
        return count.value

    def numbers(self, name: int, type: Type, most: int = 1) -> list[int]:
        """Return the numbers that an attribute holds, up to `most` of them."""
        array = (C_TYPES[type] * most)()
        return list(array[: self._read(name, type, most, array)])

    def descriptors(self, name: int, kind: Kind, count: int | None = None) -> list[Descriptor]:
        """Return the descriptors that an attribute holds: up to `count` of them, or all for None.

        cuDNN only fills in descriptors that the caller has made, so their kind must be given.
        """
        count = self._read(name, Type.DESCRIPTOR, 0, None) if count is None else count
        made = [Descriptor(self._library, kind) for _ in range(count)]
        addresses = (ctypes.c_int64 * count)(*(each.address for each in made))
        for each in made:
            each.attributes = {name: (Type.DESCRIPTOR, [self])}
        return made[: self._read(name, Type.DESCRIPTOR, count, addresses)] if made else []
