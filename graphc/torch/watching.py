"""Sees each PyTorch function that a traced forward pass calls, and mends or notes what `torch.export` gets wrong."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphc.ir import Origin
from graphc.support.errors import GraphcError, Location
from graphc.torch.aliases import Problem
from graphc.torch.branches import traced_cond
from graphc.torch.derivatives import TRACK, traced_grad
from graphc.torch.gradients import own_gradients
from graphc.torch.hooks import NO_PYTHON
from graphc.torch.nodes import users_line
from graphc.torch.ops.ctc import traced_ctc_loss
from graphc.torch.packed import PackedBatches

RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}
_SWITCHES = ("__get__", "__set__", "requires_grad_")
# In place, these change nothing the second time.
_IDEMPOTENT = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip", "abs", "nan_to_num")
_TRACKING = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
# These give one of Python's bools, which is then a branch like any other.
_COMPARISONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.equal, torch.Tensor.equal), lambda a, b: a.shape == b.shape and (a == b).all()),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), lambda *xs, **named: torch.isclose(*xs, **named).all()),
    **dict.fromkeys((torch.is_nonzero, torch.Tensor.is_nonzero), lambda x: x),
}
_HOOKS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


@torch.library.custom_op("graphc::recurrent", mutates_args=())  # type: ignore[untyped-decorator]
def _recurrent(
    kind: str, x: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor], has_biases: bool,
    layers: int, p: float, drops: bool, bidirectional: bool, lengths: torch.Tensor | None = None,
) -> list[torch.Tensor]:  # fmt: skip
    """Run a stack of recurrent layers on `[T, N, features]` as one op, and return the output, then the last states.

    `kind` names PyTorch's function, such as "lstm", and `p` is the rate of dropout between the layers if `drops`. Only
    a trace may pass `lengths`. PyTorch would trace its own recurrent ops a step at a time, and so for one length only.
    """
    assert lengths is None  # which only a trace passes
    first = states if kind == "lstm" else states[0]
    return list(getattr(torch, kind)(x, first, weights, has_biases, layers, p, drops, bidirectional, False))


@_recurrent.register_fake  # type: ignore[untyped-decorator]
def _(kind: str, x: torch.Tensor, states: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return [x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + rest[5])), *map(torch.empty_like, states)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each write to the tensor or to one of its views.

    It is always 0 for a tensor that was made under `torch.inference_mode`.
    """
    return 0 if tensor.is_inference() else int(tensor._version)


def memory_of(tensor: torch.Tensor) -> int:
    """Return a number that a tensor shares with its views, while one of them lives."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def _is_one_per_channel(x: torch.Tensor) -> bool:
    """Say whether a batch is sure to hold only one element for each channel."""
    return all(isinstance(size, int) and size == 1 for size in (x.shape[0], *x.shape[2:]))


@dataclass
class _Rebinding:
    """Records one `target.data = source`, which the trace holds as a copy into the target.

    PyTorch leaves the old memory to the earlier views, and shares the new memory with the source. A copy differs from
    that if an earlier view is used afterwards, or if one side is written and the other is then used.
    """

    target: torch.Tensor
    source: torch.Tensor
    place: Location | None
    versions: tuple[int, int]
    later_views: dict[int, torch.Tensor] = field(default_factory=dict)

    def check_use(self, x: torch.Tensor) -> None:
        """Raise an error if this use of `x` would see another value in the trace than in eager PyTorch."""
        if memory_of(x) == memory_of(self.target):
            is_earlier_view = x is not self.target and id(x) not in self.later_views
            if is_earlier_view or version_of(self.source) != self.versions[1]:
                raise _shared_data_error(self.place)
        elif memory_of(x) == memory_of(self.source) and version_of(self.target) != self.versions[0]:
            raise _shared_data_error(self.place)


def _shared_data_error(line: Location | None) -> GraphcError:
    note = "compute with the new value itself, as `w + (new - w).detach()` does; or copy it: `w.data.copy_(new)`"
    return GraphcError(
        "forward assigns `.data` in a way that a trace cannot hold: two tensors swap or share memory", line, [note]
    )


class Watching(TorchFunctionMode):  # type: ignore[misc]
    """Intercepts each PyTorch function of a traced call, notes the tensors it reads and the gradients it would lose.

    It also replaces the functions that `torch.export` cannot trace rightly. `weights` are the trace's stand-ins for the
    module's parameters and buffers.
    """

    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        super().__init__()
        self.lost_gradients: list[Problem] = []
        self.lost_in_inference: list[Problem] = []  # the lost gradients that forward itself asks for
        self._packed = PackedBatches()
        self.read: dict[int, torch.Tensor] = {}  # the operands of all functions that gave a tensor or wrote one
        self.settled: dict[int, int] = {}  # by id, the version of each tensor whose first use was an idempotent write
        self._held = list(weights)
        self._weights = {memory_of(x) for x in weights}
        self._learning = {id(x): x for x in weights if x.requires_grad}
        self._differentiated: set[int] = set()  # the ids of operands that autograd may have saved
        self._uniform: dict[int, torch.Tensor] = {}  # the results of `torch.rand`
        self._never: dict[int, torch.Tensor] = {}  # those of `torch.rand([]) < 0`, as a LayerDrop of 0 asks
        self._rebindings: list[_Rebinding] = []

    def _note(self, what: str, reason: str) -> None:
        """Record that training would lose a gradient at the user's current line."""
        self.lost_gradients.append(Problem(what, reason, Origin(users_line(traceback.extract_stack()))))

    def _was_switched_off(self, x: object) -> bool:
        """Say whether `x` is a parameter whose `requires_grad` the forward pass has set to False."""
        return id(x) in self._learning and not self._learning[id(x)].requires_grad

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tensors_in((args, kwargs))
        if function in _HOOKS:
            self._note(function.__name__, NO_PYTHON)
        if (kwargs or {}).get("generator") is not None:
            line, note = users_line(traceback.extract_stack()), "leave it out: the model draws from its own `seed`"
            raise GraphcError("forward draws from a torch.Generator, which a trace cannot hold", line, [note])
        if function.__name__ not in _SWITCHES and any(map(self._was_switched_off, operands)):
            args, kwargs = tree_map_only(self._was_switched_off, torch.Tensor.detach, (args, kwargs))
        versions = [version_of(x) for x in operands]
        result = self._call(function, args, kwargs or {})
        results = tensors_in(result)
        # The module's own parameters have stand-ins by now.
        is_loose = any(type(x) is torch.nn.Parameter and x.requires_grad for x in operands)
        if is_loose and any(y.requires_grad for y in results):
            self._note("a parameter", "it is not registered in the module, as by an nn.ModuleList")
        if function.__name__.rstrip("_") in _IDEMPOTENT and len(operands) == 1 and id(operands[0]) not in self.read:
            self.settled[id(operands[0])] = version_of(operands[0])
        if results or versions != [version_of(x) for x in operands] or function.__name__ != "__get__":
            self.note_use(operands)
        if any(y.grad_fn for y in results):
            self._differentiated.update(map(id, operands))
        for each in self._rebindings:
            each.later_views |= {id(y): y for y in results}
        return result

    def writes_earlier_tensors(self, call: Callable[[], Any]) -> bool:
        """Make the call, and say whether it wrote a tensor that was in use before, or a weight."""
        earlier = [(x, version_of(x)) for x in (*self.read.values(), *self._held)]
        call()
        return any(version_of(x) != version for x, version in earlier)

    def note_use(self, tensors: Iterable[torch.Tensor]) -> None:
        """Record that these tensors are read, and check each against the assignments to `.data` so far.

        It raises an error if such an assignment makes the trace read another value than eager PyTorch would.
        """
        for x in tensors:
            self.read[id(x)] = x
            for each in self._rebindings:
                each.check_use(x)

    def finish(self) -> None:
        """End the call, and check the tensors whose `.data` it assigned, since their values outlive it."""
        self.note_use(each.target for each in self._rebindings)
        self._rebindings.clear()

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a PyTorch function, or the traceable stand-in that graphc has for it."""
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            return self._set_data(*args)
        if function is F.batch_norm and kwargs["training"] and _is_one_per_channel(args[0]):
            # PyTorch refuses such a batch. graphc's own BN takes it, and leaves the statistics alone.
            return torch.batch_norm(
                args[0], kwargs["weight"], kwargs["bias"], None, None, True, 0, kwargs["eps"], False
            )
        if function is torch.autograd.grad:
            self.lost_in_inference += own_gradients(tensors_in(args[0]))
            return traced_grad(*args, **kwargs)
        if function in _TRACKING and not args[0].requires_grad and memory_of(args[0]) not in self._weights:
            TRACK(args[0])
        if function in _COMPARISONS:
            return bool(_COMPARISONS[function](*args, **kwargs))
        if function is torch.ops.higher_order.cond:
            with self:
                return traced_cond(*args)
        if function is F.ctc_loss:
            return traced_ctc_loss(*args, **kwargs)
        if function in (torch.masked_select, torch.Tensor.masked_select) and not kwargs:
            args = torch.broadcast_tensors(*args)  # else the trace bounds the result by the smaller one
        if function is torch._pack_padded_sequence:
            return self._packed.pack(*args)
        if function is torch._pad_packed_sequence:
            return self._packed.unpack(*args)
        if function == torch.Tensor.__getitem__ and (rows := self._packed.rows_of(args[0])) is not None:
            return rows if isinstance(args[1], int) and args[1] == 0 else function(*args)
        if function in RECURRENT and not isinstance(args[3], bool):
            data, batch_sizes, states, *rest = args
            layers = functools.partial(_recurrent, RECURRENT[function])
            return self._packed.run(lambda x, ends: layers(x, tree_leaves(states), *rest, ends), data, batch_sizes)
        if function in RECURRENT:
            x, states, *rest, batch_first = args
            y, *lasts = _recurrent(
                RECURRENT[function], x.transpose(0, 1) if batch_first else x, tree_leaves(states), *rest
            )
            return y.transpose(0, 1) if batch_first else y, *lasts
        if function == torch.Tensor.__bool__ and id(args[0]) in self._never and not version_of(args[0]):
            return False
        result = function(*args, **kwargs)
        if function is torch.rand:
            self._uniform[id(result)] = result
        elif function.__name__ in ("lt", "__lt__") and id(args[0]) in self._uniform and not version_of(args[0]):
            self._never |= {id(result): result for x in args[1:] if isinstance(x, int | float) and x <= 0}
        return result

    def _set_data(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Trace `target.data = source` as a copy into the target, or raise an error if a copy cannot stand for it."""
        self.note_use([source])
        line = users_line(traceback.extract_stack())
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise GraphcError("forward assigns `.data` of another shape or type, which a trace cannot hold", line)
        if len({(memory_of(x), str(x.stride()), str(x.storage_offset())) for x in (source, target)}) == 1:
            return  # as after `w.data *= mask`
        if memory_of(source) == memory_of(target) or memory_of(source) in self._weights:
            raise _shared_data_error(line)
        if id(target) in self._differentiated:
            self._note("`.data =` after a use of that tensor", "PyTorch's backward pass would read the new value")
        self._rebindings = [each for each in self._rebindings if each.target is not target]
        target.detach().copy_(source)
        self._rebindings.append(_Rebinding(target, source, line, (version_of(target), version_of(source))))
