"""Keeps a private copy of a module and its example arguments. Each trace copies that again, and may change its copy.

So tracing leaves the user's module as it is, and later changes to that module do not reach the model. Globals and class
attributes cannot be copied: a later trace is refused if one that `forward` reads has changed.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch

from graphc.frontend.outside_calls import Generators
from graphc.frontend.python_state import LARGE_BYTES, PythonState, is_a, summary
from graphc.frontend.snapshot import Snapshot, refuse_changes
from graphc.support.errors import require
from graphc.torch.hooks import FOR_ALL_MODULES, backward_hooks
from graphc.torch.inputs import Tensors
from graphc.torch.nodes import NUMBERS
from graphc.torch.tensors import DTYPES, as_tensor, shared_array

# A module may refer to these, as through a trainer. They are large, and are neither copied nor looked into.
_SURROUNDINGS = (
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.optim.Optimizer,
    torch.fx.Graph,
    sympy.Basic,
)
_MODULE_NAMES = ("forward", "train", "training", "_modules", "_parameters", "_buffers")  # that PyTorch itself uses


def state_of(module: torch.nn.Module) -> Tensors:
    """Return the parameters and buffers by key. A tied one is there under each of its keys."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def python_state(module: torch.nn.Module, arguments: Mapping[str, Any], more: Mapping[str, Any] = {}) -> PythonState:
    """Return the Python values that a call of the module can reach, and those in `more`, by path.

    An argument's path starts with its name, with `()` added if the module has an attribute of that name.
    """
    roots = {"": module, **{name + "()" * hasattr(module, name): x for name, x in arguments.items()}, **more}
    return PythonState(roots, lambda x: is_a(x, (torch.Tensor, *NUMBERS, *_SURROUNDINGS)), summarize, _MODULE_NAMES)


def summarize(x: Any) -> object:
    """Return a summary by which to tell whether a value has changed inside a trace.

    All tensors have the same summary, since a trace lacks their values. An open size counts as the example's.
    """
    if is_a(x, torch.Tensor):
        return "a tensor"
    if is_a(x, NUMBERS):
        return repr(x.node.hint)
    return id(x) if is_a(x, _SURROUNDINGS) else summary(x)


class PrivateModule:
    """Holds the module as it was in `gc.from_torch`. Its weights lie in the model's arrays, with no second copy."""

    def __init__(self, module: torch.nn.Module, arguments: Mapping[str, Any], absent: Collection[str] = ()) -> None:
        """Copy the module and its arguments. The weights with the `absent` keys have no values, so are not copied."""
        state = state_of(module)
        owners: dict[int, str] = {}
        self.keys = {key: owners.setdefault(id(x), key) for key, x in state.items()}  # tied weights share the first
        self.arrays = {
            key: np.array(shared_array(state[key]), order="C", copy=None if key in absent else True)
            for key in owners.values()
        }
        self.parameters = {key for key in self.arrays if isinstance(state[key], torch.nn.Parameter)}
        self.complex_keys = [key for key in self.arrays if state[key].is_complex()]
        self.hooks = backward_hooks(module)
        self.generators = Generators()
        self.default_dtype = torch.get_default_dtype()
        self._exempt: set[str] = set()  # the shared paths that forward itself sets
        self._memory: set[int] = set()  # the addresses of the copies

        def first_copy(x: torch.Tensor) -> torch.Tensor:
            if id(x) not in owners or x.is_complex():
                data = x.detach().clone()
            elif x.is_cpu:  # a trace reads no weight's values, but its strides decide which results are views
                strides = torch.empty_like(x, device="meta").stride()
                data = as_tensor(self.arrays[owners[id(x)]]).as_strided(x.shape, strides)
            else:
                data = x.detach()
            self._memory.add(_address(data))
            return data

        original = python_state(module, arguments)
        others = {path: x for path, x in original.values.items() if is_a(x, torch.Tensor) and id(x) not in owners}
        self.overlaps = list(_overlaps({key: state[key] for key in self.arrays}, others))
        self._master = _copied(module, arguments, original, first_copy)
        self._state = python_state(*self._master.value)
        self._shared = _shared_summaries(self._state)

    @property
    def module(self) -> torch.nn.Module:
        """Return graphc's own copy of the user's module. Nothing in it ever changes, since each trace copies it."""
        module: torch.nn.Module = self._master.value[0]
        return module

    def state_dict_keys(self) -> dict[str, Any]:
        """Map each key of the module's `state_dict` to its weight's key, or to `[value]` if the entry is no weight.

        A hook may rename entries, or add some.
        """
        with self.copy() as (module, _):
            owners = {id(x): self.keys[key] for key, x in state_of(module).items()}
            found = module.state_dict(keep_vars=True)
        return {key: owners.get(id(x), [x]) for key, x in found.items()}

    def owns(self, tensor: torch.Tensor) -> bool:
        """Say whether a tensor lies in the memory of the master copy."""
        return _address(tensor) in self._memory

    @contextlib.contextmanager
    def copy(self) -> Iterator[tuple[torch.nn.Module, dict[str, Any]]]:
        """Yield a new copy of the module and its arguments. What the block does to the user's globals is undone.

        It raises an error if a global that the module can reach has changed since the master copy was made.
        """
        hooks = FOR_ALL_MODULES["_global_forward_hooks"] or FOR_ALL_MODULES["_global_forward_pre_hooks"]
        require(not hooks, "a forward hook for all modules is registered: remove it, or register it on the module")
        weights = {id(x) for x in state_of(self.module).values()}

        def next_copy(x: torch.Tensor) -> torch.Tensor:
            return x.detach() if id(x) in weights or x.numel() * x.itemsize > LARGE_BYTES else x.detach().clone()

        module, arguments = self._master.value
        snapshot = _copied(module, arguments, self._state, next_copy)
        module, arguments = snapshot.value
        before = python_state(module, arguments)
        now = _shared_summaries(before)
        refuse_changes(self._shared, now, self._exempt)
        arrays = [shared_array(x) if is_a(x, torch.Tensor) else x for x in before.shared.values() if _is_small_table(x)]
        saved = [(x, x.copy()) for x in arrays]  # a trace makes some writes for real
        try:
            yield module, arguments
        finally:
            after = python_state(module, arguments) if now else before
            self._exempt.update(path for path in before.changes(after) if path in now or path in after.shared)
            before.restore_shared()
            for x, old in saved:
                if x.tobytes() != old.tobytes():
                    x[...] = old


def _shared_summaries(state: PythonState) -> dict[str, object]:
    """Return summaries of the values that copies share, such as globals. Unlike the state's, they cover
    tensors' data.
    """
    tensors = {path: summary(shared_array(x)) for path, x in state.shared.items() if _has_array(x)}
    return state.shared_summaries() | tensors


def _has_array(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_plain and not x.is_meta and x.dtype in DTYPES


def _is_small_table(x: Any) -> bool:
    return (is_a(x, np.ndarray) or (type(x) is torch.Tensor and _has_array(x))) and x.nbytes <= LARGE_BYTES


def _copied(module: torch.nn.Module, arguments: Mapping[str, Any], state: PythonState, data_of: Any) -> Snapshot:
    """Return a snapshot of the module and its arguments. `data_of` gives the memory of each tensor's copy.

    `state` holds the values that they can reach. Those that it counts as shared, such as globals, are not copied,
    unless they are part of the module.
    """
    own = {id(each) for each in module.modules()}

    def special(x: Any) -> Any:
        if not is_a(x, torch.Tensor):
            return x if is_a(x, _SURROUNDINGS) else None
        if is_a(x, torch.nn.Parameter):
            return torch.nn.Parameter(data_of(x), x.requires_grad)
        return data_of(x)

    # A global may lead to the module itself, all of which must still be copied.
    inside = [path + "." for path, x in state.shared.items() if id(x) in own]
    kept = [x for path, x in state.shared.items() if not (path + ".").startswith(tuple(inside))]
    with torch.inference_mode(False):
        return Snapshot((module, dict(arguments)), special, kept)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided else id(tensor)


def _overlaps(weights: Tensors, others: Tensors) -> Iterator[tuple[str, str]]:
    """Yield a weight's key and another weight's key or tensor's path, for each pair that has memory in common."""
    by_storage = defaultdict(list)
    for key, x in (others | weights).items():
        if x.numel():
            by_storage[x.device, _address(x)].append((key, x))
    for group in by_storage.values():
        for (other, x), (key, weight) in itertools.combinations(group, 2):
            if key in weights and np.shares_memory(_addresses(x), _addresses(weight)):
                yield key, other


def _addresses(x: torch.Tensor) -> Any:
    """Return an array that is laid out as the tensor is, on any device. It must never be read."""
    size = x.element_size()
    strides = tuple(size * step for step in x.stride())
    interface = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{size}", "data": (x.data_ptr(), True)}
    return np.asarray(type("Layout", (), {"__array_interface__": interface | {"version": 3}})())
