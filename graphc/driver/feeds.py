"""Checks feeds against a model's inputs, before anything runs."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from onnx import helper

from graphc.backend.array_files import as_array
from graphc.backend.onnx_types import DTYPES, parse_type
from graphc.ir import Array, ForeignType, Input, Sym, TensorType, bf16, static
from graphc.ir.dims import may_equal
from graphc.ir.types import convert, size_sources
from graphc.ops.indexing import out_of_range
from graphc.runtime.checks import RefusedDataError
from graphc.runtime.cuda.arrays import DeviceArray, holds_a_bad_index
from graphc.runtime.device import Device
from graphc.support.errors import GraphcError, listing, require, unknown

ARRAYS = np.ndarray, DeviceArray
_MAPPINGS = dict, Mapping  # asking the abstract class takes ten times as long


def as_arrays(
    feeds: Mapping[str, Any], inputs: Mapping[str, TensorType] = MappingProxyType({}), gpu: Device | None = None
) -> dict[str, Array]:
    """Return the feeds as arrays. A feed that lies on the `gpu`, with its input's element type, stays there.

    Without a `gpu`, all come to the host. The feed of an input that graphc has no type for is put in onnxruntime's
    form. Names and shapes are not checked.
    """
    if not isinstance(feeds, _MAPPINGS):
        raise GraphcError(f"feeds are a mapping from input names to arrays, not {type(feeds).__name__}")
    arrays: dict[str, Any] = {}
    for name, feed in feeds.items():
        try:
            wanted = inputs.get(name)
            if isinstance(wanted, ForeignType):
                arrays[name] = _foreign_feed(feed, wanted)
            elif type(feed) is np.ndarray:
                arrays[name] = feed
            elif gpu and wanted and (there := DeviceArray.of(feed, gpu)):
                is_usable = there.type.dtype is wanted.dtype and wanted.dtype is not bf16  # which a slot holds as bits
                arrays[name] = there if is_usable else as_array(feed if hasattr(feed, "detach") else there)
            else:
                arrays[name] = as_array(feed)
        except (ValueError, TypeError, RuntimeError) as error:
            raise GraphcError(f"the input '{name}' is not an array: {error}") from None
    return arrays


def _foreign_feed(feed: Any, type: ForeignType) -> Any:
    """Return the feed of an input that graphc has no type for, as onnxruntime takes it.

    A tensor is converted to its element type. A sequence, a map or an optional value must be in onnxruntime's own form
    already: a list, a dict, or None for no value.
    """
    element = parse_type(type.text).tensor_type.elem_type if type.text else 0
    if not element:
        return feed
    array, wanted = as_array(feed), helper.tensor_dtype_to_np_dtype(element)
    if wanted.kind == "O":
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise TypeError(f"the model takes strings, not {array.dtype}")
        return array.astype(object)
    if element not in DTYPES and array.dtype != wanted:
        raise TypeError(f"the model takes {wanted}, not {array.dtype}")
    return convert(array, DTYPES[element]) if element in DTYPES else array


def sizes_of(
    feeds: Mapping[str, Array], inputs: Mapping[str, TensorType], may_be_empty: bool = False, note: str | None = None
) -> dict[str, int]:
    """Return the sizes that the feeds give to named dimensions. The first input with a name decides its size.

    Inputs that decide no size are not checked here: a label's type may hold sizes that follow from the other inputs. A
    size of 0 is an error unless `may_be_empty`. `note` is added to the error for a wrong shape.
    """
    sizes: dict[str, int] = {}
    for name, (key, axis, multiple) in size_sources({key: inputs[key] for key in inputs if key in feeds}).items():
        _check_shape(key, feeds[key], inputs[key], note)
        require(feeds[key].shape[axis] or may_be_empty, f"the input '{key}' is empty: {name} must be at least 1")
        sizes[name] = feeds[key].shape[axis] // multiple
    return sizes


def _fits(shape: tuple[int, ...], type: TensorType) -> bool:
    pairs = zip(type.shape, shape, strict=False)
    return len(shape) == type.rank and all(
        n == d or (isinstance(d, Sym) and (not n or may_equal(d, n))) for d, n in pairs
    )


def _check_shape(name: str, array: Array, type: TensorType, note: str | None = None) -> None:
    """Raise if the array's shape does not fit the type.

    The error names a missing batch axis or a wrong layout, or else gives `note`.
    """
    shape = array.shape
    if _fits(shape, type):
        return
    if _fits((1, *shape), type):
        note = "add a batch axis: x[None]"
    elif len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), type):
        note = "it looks channels-last (NHWC), and the model takes NCHW: use x.transpose(0, 3, 1, 2)"
    elif len(shape) == 3 and _fits((1, shape[2], *shape[:2]), type):
        note = "it looks like one channels-last (HWC) image, and the model takes NCHW: use x.transpose(2, 0, 1)[None]"
    elif len(shape) == 4 and _fits((shape[0], *shape[2:], shape[1]), type):
        note = "it looks channels-first (NCHW), and the model takes NHWC: use x.transpose(0, 2, 3, 1)"
    raise GraphcError(
        f"the input '{name}' has shape {list(shape)}, but the model takes {type}", notes=[note] if note else []
    )


def check_types(feeds: Mapping[str, Array], inputs: Mapping[str, Input], note: str | None = None) -> None:
    """Raise unless the feeds have the names and shapes of the inputs. Inputs that have a default may be absent.

    Element types are not checked. `note` is added to the error for a wrong shape.
    """
    for name in feeds:
        if name not in inputs:
            raise unknown("input", name, inputs)
    missing = []
    for name, op in inputs.items():
        if name in feeds and not isinstance(op.type, ForeignType):
            _check_shape(name, feeds[name], op.type, note)
        elif name not in feeds and not op.has_default:
            missing.append(f"'{name}' ({op.type})")
    require(not missing, f"no value for the input {listing(missing)}")


class FeedChecks:
    """Converts and checks feeds of certain shapes and element types before each run. Most feeds need no such work."""

    def __init__(self, inputs: Mapping[str, Input], feeds: Mapping[str, Array], defaults: Mapping[str, Array]) -> None:
        """`feeds` have passed `check_types`, and `defaults` hold a value for each input that they lack."""
        self._defaults = defaults
        self._checked = [(name, op) for name, op in inputs.items() if name in feeds and _needs_work(feeds[name], op)]

    def apply(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Return a value for each input, in its type and within its bounds."""
        arrays = {**feeds, **self._defaults}
        for name, op in self._checked:
            arrays[name] = check_values(name, arrays[name].reshape(cast(Any, op.type.shape)), op)
        return arrays


def _needs_work(feed: Array, op: Input) -> bool:
    if isinstance(op.type, ForeignType):
        return False
    is_ready = type(feed) in ARRAYS and feed.shape == op.type.shape and feed.dtype == op.type.dtype.numpy
    return not is_ready or bool(op.bounds)


def check_values(name: str, array: Array, op: Input) -> Array:
    """Return the array in the input's element type, or raise if it holds an index outside the input's bounds.

    Integers for a float input are refused.
    """
    if isinstance(array, DeviceArray):
        if not op.bounds or not holds_a_bad_index(array.value, array.device, *static(op.bounds), op.ignored):
            return array
        array = np.asarray(array)  # to say which
    if op.type.dtype.is_float and array.dtype.kind in "iub" and array.ndim:
        # Raw pixels where scaled ones belong would give plausible, wrong results.
        note = f"scale it as the model expects, and convert it with x.astype('{op.type.dtype.value}')"
        raise GraphcError(f"the input '{name}' is {array.dtype}, but the model takes {op.type}", notes=[note])
    try:
        array = convert(array, op.type.dtype)
    except GraphcError as error:
        raise GraphcError(
            f"the input '{name}' is {array.dtype}, but the model takes {op.type}: {error.message}"
        ) from None
    if op.bounds and (fault := out_of_range(array, int(op.bounds[0]), int(op.bounds[1]), op.ignored)):
        raise RefusedDataError(f"the input '{name}' holds {fault}")
    return array
