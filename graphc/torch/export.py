"""Calls `torch.export` on a module, and leaves the module as it was."""

from __future__ import annotations

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental import _config as shape_config
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from graphc.errors import GraphcError, Location, require
from graphc.ir import Origin, Sizes
from graphc.torch.aliases import Problem
from graphc.torch.gradients import own_gradients
from graphc.torch.nodes import LIBRARIES, WRAPPED, place

Tensors = dict[str, torch.Tensor]
RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}


class Exported(NamedTuple):
    program: Any
    outputs: list[str]
    lost_gradients: list[Problem]  # why it cannot be trained
    lost_state: list[str]  # the attributes that each call changes, and that the graph holds as constants
    requires_grad: set[str]  # the keys of parameters
    sizes: Sizes = {}  # noqa: RUF012  # of the named dimensions in the trace


def with_tensors(name: str, value: Any, change: Callable[[str, torch.Tensor], Any]) -> Any:
    """The value, with each tensor changed. A list's are named `name0`, `name1`, and a mapping's `name.key`."""
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if isinstance(value, Mapping):
        return {key: with_tensors(f"{name}.{key}".lstrip("."), x, change) for key, x in value.items()}
    if type(value) in (list, tuple):
        start = f"{name}_" if name[-1].isdigit() else name
        return type(value)(with_tensors(f"{start}{index}", x, change) for index, x in enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(**with_tensors(name, dict(zip(value._fields, value, strict=True)), change))
    return value


def named_tensors(name: str, value: Any) -> Tensors:
    found: Tensors = {}
    with_tensors(name, value, found.setdefault)
    return found


@torch.library.custom_op("graphc::recurrent", mutates_args=())  # type: ignore[untyped-decorator]
def _recurrent(
    kind: str, x: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor], has_biases: bool,
    layers: int, p: float, drops: bool, bidirectional: bool,
) -> list[torch.Tensor]:  # fmt: skip
    """PyTorch would trace its own op a step at a time, and so for one length."""
    first = states if kind == "lstm" else states[0]
    return list(getattr(torch, kind)(x, first, weights, has_biases, layers, p, drops, bidirectional, False))


@_recurrent.register_fake  # type: ignore[untyped-decorator]
def _(kind: str, x: torch.Tensor, states: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return [x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + rest[-1])), *map(torch.empty_like, states)]


def _users_line(frames: Sequence[traceback.FrameSummary]) -> Location | None:
    own = [frame for frame in frames if not frame.filename.startswith((*LIBRARIES, "<", contextlib.__file__))]
    return place(own[-1].filename, own[-1].lineno or 0) if own else None


class _Watching(TorchFunctionMode):  # type: ignore[misc]
    """Mends or notes the calls that `torch.export` would get wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.lost_gradients: list[Problem] = []

    def _note(self, what: str, reason: str) -> None:
        self.lost_gradients.append(Problem(what, reason, Origin(_users_line(traceback.extract_stack()))))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The module's own parameters have stand-ins by now.
        if torch.is_grad_enabled() and any(type(x) is torch.nn.Parameter and x.requires_grad for x in args):
            self._note("a parameter", "it is not registered in the module, as by an nn.ModuleList")
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            return args[0].detach().copy_(args[1])
        if function is torch.Tensor.register_hook:
            self._note("register_hook", "graphc calls no Python in a step")
        if function in RECURRENT and isinstance(args[3], bool):  # else the sequences are packed
            x, states, *rest, batch_first = args
            y, *lasts = _recurrent(
                RECURRENT[function], x.transpose(0, 1) if batch_first else x, tree_leaves(states), *rest
            )
            return y.transpose(0, 1) if batch_first else y, *lasts
        return function(*args, **(kwargs or {}))


@dataclass
class _Notes:
    """What a call of the module showed beside its graph."""

    outputs: list[str] = field(default_factory=list)
    lost_gradients: list[Problem] = field(default_factory=list)
    changed: dict[str, Any] = field(default_factory=dict)  # the old value of each attribute that it set


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The numbers and tensors that are neither parameters nor buffers."""
    found = ((f"{path}.{name}", x) for path, each in module.named_modules() for name, x in vars(each).items())
    return {key: x for key, x in found if type(x) in (int, float) or isinstance(x, torch.Tensor)}


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """It takes and returns only tensors, since `torch.export` refuses such results as a language model's cache."""

    def __init__(self, module: torch.nn.Module, call: Callable[[Sequence[torch.Tensor]], Any], notes: _Notes) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.call, self.notes = call, notes

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        buffers = [(each, name, x) for each in self.modules() for name, x in each.named_buffers(recurse=False)]
        before = _attributes(self)
        with _Watching() as watching:
            result = self.call(tensors)
        has_names = isinstance(result, Mapping) or hasattr(result, "_fields")
        outputs, after = named_tensors("" if has_names else "output", result), _attributes(self)
        require(outputs, f"forward must return tensors, alone or in a list or a mapping, not {type(result).__name__}")
        self.notes.outputs = list(outputs)
        self.notes.lost_gradients = [*watching.lost_gradients, *own_gradients(outputs.values())]
        self.notes.changed = {key: x for key, x in before.items() if after.get(key, x) is not x}
        return _with_buffers_written(buffers, tuple(outputs.values()))


def _with_buffers_written(
    buffers: Sequence[tuple[Any, str, torch.Tensor]], outputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`torch.export` would drop `self.buffer = new`. All that may be a view of an old value is copied first."""
    writes = []
    for module, name, old in buffers:
        if (new := getattr(module, name)) is not old:
            fits = isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
            require(fits, f"forward gives the buffer '{name}' another shape or type")
            setattr(module, name, old)
            writes.append((old, new.detach().clone()))
    outputs = tuple(y.clone() if writes else y for y in outputs)
    for old, new in writes:
        old.copy_(new)
    return outputs


def _lost_state(program: Any, changed: Mapping[str, Any]) -> list[str]:
    """A tensor that is set but never read is no state."""
    used = {node.name for node in program.graph.nodes if node.users}
    read = {spec.target for spec in program.graph_signature.input_specs if spec.arg.name in used}
    keys = (key for key, old in changed.items() if key in read or not isinstance(old, torch.Tensor))
    return [key.removeprefix(f"{WRAPPED}.") for key in keys]


@contextlib.contextmanager
def _plain_transformers() -> Iterator[None]:
    """PyTorch's own layers look at a mask's values to choose a faster kernel, which no trace can."""
    with (
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(
            torch.nn.modules.transformer, "_detect_is_causal_mask", lambda _, is_causal, *__: bool(is_causal)
        ),
    ):
        yield


@contextlib.contextmanager
def restoring_modes(module: torch.nn.Module) -> Iterator[None]:
    """A module's own `train` may also freeze parameters."""
    modes = {each: each.training for each in module.modules()}
    flags = {each: each.requires_grad for each in module.parameters()}
    try:
        yield
    finally:
        for each, training in modes.items():
            each.training = training
        for each, requires_grad in flags.items():
            each.requires_grad_(requires_grad)


@contextlib.contextmanager
def _averaging_in_the_graph(norm: _BatchNorm) -> Iterator[None]:
    """With no momentum, a BN averages over all batches. It takes their count as a number, which no trace has."""
    earlier: list[torch.Tensor] = []

    def before(*_: Any) -> None:
        earlier[:] = norm.running_mean.clone(), norm.running_var.clone()

    def after(*_: Any) -> None:
        for old, batch in zip(earlier, (norm.running_mean, norm.running_var), strict=True):
            batch.copy_(old + (batch - old) / norm.num_batches_tracked)

    with norm.register_forward_pre_hook(before), norm.register_forward_hook(after, prepend=True):
        norm.momentum = 1.0
        try:
            yield
        finally:
            norm.momentum = None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """On a failure, PyTorch prints the graph so far."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def export(
    module: torch.nn.Module,
    call: Callable[[Sequence[torch.Tensor]], Any],
    tensors: Sequence[torch.Tensor],
    open_axes: Sequence[Sequence[int]],
) -> Exported:
    """In the module's present mode. `call` calls the module with stand-ins for the tensors."""
    wrapper = _Wrapper(module, call, notes := _Notes())
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes)
    with contextlib.ExitStack() as stack:
        # By default PyTorch takes every open size to be over 1, and does not say where that matters.
        for context in (
            _quietly(),
            _plain_transformers(),
            torch.enable_grad(),
            shape_config.patch(backed_size_oblivious=True),
        ):
            stack.enter_context(context)
        for each in module.modules():
            if isinstance(each, _BatchNorm) and each.training and each.track_running_stats and each.momentum is None:
                stack.enter_context(_averaging_in_the_graph(each))
        try:
            program = torch.export.export(wrapper, tuple(tensors), dynamic_shapes=(shapes,), strict=False)
        except GraphcError:
            raise
        except Exception as error:  # it may come from the user's code, or from anywhere in PyTorch
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            line = _users_line(traceback.extract_tb(error.__traceback__))
            note = 'torch.compile(module, backend="graphc") leaves to PyTorch what cannot be traced'
            raise GraphcError(f"torch.export cannot trace {type(module).__name__}: {cause}", line, [note]) from error
    parameters = dict(module.named_parameters())
    hooked = [key for key, x in parameters.items() if x._backward_hooks or x._post_accumulate_grad_hooks]
    lost = notes.lost_gradients + [
        Problem("register_hook", "graphc calls no Python in a step", Origin(None, key)) for key in hooked
    ]
    requires_grad = {key for key, x in parameters.items() if x.requires_grad}
    return Exported(program, notes.outputs, lost, _lost_state(program, notes.changed), requires_grad)
