"""Calls `torch.export` on a private copy of a module."""

from __future__ import annotations

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graphc.ir import Sizes
from graphc.support.errors import GraphcError, require
from graphc.torch.aliases import Problem
from graphc.torch.branches import LAYERS, Choices, RaisedError, Way, explored
from graphc.torch.effects import Caller, Findings
from graphc.torch.inputs import Inputs
from graphc.torch.modes import Mode
from graphc.torch.nodes import LIBRARIES, WRAPPED, users_line
from graphc.torch.private import PrivateModule

NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
NEEDS_VALUES_TEXTS = (".numpy() is not supported", "Cannot access data pointer", "SymInt", "SymFloat")


class Exported(NamedTuple):
    """Holds the result of exporting a module in one mode and at one set of sizes."""

    ways: list[Way[Any]]  # a program for each way through the branches on tensors' values
    outputs: list[str]
    lost_gradients: list[Problem]  # why it cannot be trained
    read: set[str]  # the paths of the weights and other tensors that it computes with
    requires_grad: set[str]  # the keys of parameters
    sizes: Sizes  # of the named dimensions in the trace


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Wraps the module so that it takes and returns only tensors.

    `torch.export` refuses other results, such as a language model's cache.
    """

    def __init__(self, module: torch.nn.Module, call: Callable[[Sequence[torch.Tensor]], Any]) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(tensors)


class _NoGraphWantedError(Exception):
    """Ends a trace that was made only to watch the module, before PyTorch builds a graph."""


@contextlib.contextmanager
def _plain_transformers() -> Iterator[None]:
    """Within the block, turn off the shortcuts of PyTorch's transformer layers.

    They look at a mask's values, as no trace can.
    """
    with (
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(
            torch.nn.modules.transformer, "_detect_is_causal_mask", lambda _, is_causal, *__: bool(is_causal)
        ),
    ):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Within the block, silence warnings, the log of symbolic shapes, and stderr.

    PyTorch prints the graph so far to stderr when a trace fails.
    """
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    outer = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(outer)


def export(
    private: PrivateModule, inputs: Inputs, assumed: Sequence[str], mode: Mode, sizes: Sizes,
    fixed: Collection[str] = (), read_in_inference: Collection[str] = (),
) -> Exported:  # fmt: skip
    """Trace the module in one mode and at these sizes, once for each way through its branches.

    All sizes but the `fixed` ones stay open. `assumed` holds the patterns of what the trace may freeze. If the call
    replaces a tensor whose path is in `read_in_inference`, a second call checks it for state. The caller must hold the
    tracing lock.
    """

    def trace(choices: Choices, call: Callable[[Caller, Sequence[torch.Tensor]], Any]) -> Any:
        # The thread that meets a new size may be in any of PyTorch's modes.
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            _default_dtype(private.default_dtype),
            private.copy() as (module, arguments),
        ):
            caller = Caller(module, arguments, inputs, private.generators, assumed, choices)
            return _exported_program(module, lambda x: call(caller, x), inputs.empty(sizes), inputs.open_axes(fixed))

    def twice(caller: Caller, tensors: Sequence[torch.Tensor]) -> None:
        caller.call_twice(tensors, mode)
        raise _NoGraphWantedError

    def one_way(choices: Choices) -> tuple[Any, Findings]:
        """Export the way that `choices` takes, and check a second call if the first may have kept state."""
        found: list[Findings] = []

        def once(caller: Caller, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            found.append(caller.call_once(tensors, mode))
            return tuple(found[-1].outputs.values())

        program, findings = trace(choices, once), found[-1]
        if findings.may_keep_state or not findings.replaced.isdisjoint(read_in_inference):
            try:
                trace(Choices(choices.taken), twice)
            except _NoGraphWantedError:
                pass
            except RaisedError as error:  # which no branch led to
                raise GraphcError(error.message, error.location, error.notes) from error
        for key, x in program.constants.items():
            if isinstance(x, torch.Tensor) and not private.owns(x):  # it may be a global of the user's
                program.constants[key] = x.detach().clone()
        return program, findings

    ways = explored(one_way)
    findings = [way.result[1] for way in ways]
    outputs = list(findings[0].outputs)
    is_alike = all(list(each.outputs) == outputs for each in findings)
    require(is_alike, "which tensors forward returns depends on a branch on a tensor's value")
    return Exported(
        [Way(way.result[0], way.failures) for way in ways],
        outputs,
        [*private.hooks, *(problem for each in findings for problem in each.lost_gradients)],
        {path for each in findings for path in each.read},
        {key for each in findings for key in each.requires_grad},
        sizes,
    )


def _exported_program(
    module: torch.nn.Module,
    call: Callable[[Sequence[torch.Tensor]], Any],
    tensors: Sequence[torch.Tensor],
    open_axes: Sequence[Sequence[int]],
) -> Any:
    """Run `torch.export` on `call`, which calls the module with stand-ins for the tensors, and return the program.

    `open_axes` lists, for each tensor, the axes whose sizes may vary. An exception from the user's code or from PyTorch
    becomes a `GraphcError`, which is a `RaisedError` if the module itself raised it.
    """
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
        try:
            return torch.export.export(_Wrapper(module, call), tuple(tensors), dynamic_shapes=(shapes,), strict=False)
        except (GraphcError, _NoGraphWantedError):
            raise
        except Exception as error:  # it may come from the user's code, or from anywhere in PyTorch
            raise _refusal(module._get_name(), error) from error


def _refusal(name: str, error: Exception) -> GraphcError:
    """Return graphc's error for an exception that tracing met: a `RaisedError` if the module itself raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    line, text = users_line(frames), str(error).strip().partition("\n")[0]
    if isinstance(error, NEEDS_VALUES) or any(words in text for words in NEEDS_VALUES_TEXTS):
        notes = [
            "keep the value in a tensor. A trace also holds `.item()` in arithmetic, as a size, or in an `if`",
            'torch.compile(module, backend="graphc") leaves such a line to PyTorch',
        ]
        return GraphcError(f"{name} needs a tensor's value in Python here, which only a run has", line, notes)
    cause = f"{type(error).__name__}: {text}".removesuffix(": ")
    note = 'if the module runs on the example, torch.compile(module, backend="graphc") leaves this line to PyTorch'
    is_raised_there = not frames[-1].filename.startswith(LIBRARIES) or frames[-1].filename.startswith(LAYERS)
    refusal = (RaisedError if is_raised_there else GraphcError)(
        f"torch.export cannot trace {name}: {cause}", line, [note]
    )
    if isinstance(refusal, RaisedError):
        refusal.cause = cause
    return refusal
