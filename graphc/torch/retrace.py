"""Traces a graph of Dynamo's again, into ATen ops, and notes what PyTorch's autograd made of it.

Dynamo's graph holds the calls that the user wrote. They run here on stand-ins alone, so no real tensor changes.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.attention
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.autograd import grad_mode
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_float
from torch.fx.traceback import preserve_node_meta

from graphc.support.errors import GraphcError, require
from graphc.torch import autocast
from graphc.torch.aliases import Problem, drops_nothing
from graphc.torch.gradients import own_gradients, steps_before
from graphc.torch.splitting import NodesRefusedError
from graphc.torch.tensors import share_memory

EXAMPLE = "example_value"  # the key under which Dynamo keeps a node's fake result
SOURCE = "graphc_source"  # the key under which an ATen op has the name of its node in Dynamo's graph
REFUSED_METHODS = ("requires_grad_", "retain_grad", "register_hook", "backward", "storage_offset")
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
DROPOUTS = (torch.nn.functional.dropout, torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default)
# These switch settings that change no result.
IDLE_SWITCHES = (
    torch.nn.attention._backend_from_string,
    torch.nn.attention._sdpa_kernel,
    torch._C._log_api_usage_once,
)
SWITCHING_MODULES = ("torch._C._autograd", "torch._C._functorch", "torch._functorch", "torch.autograd")


@dataclass
class Trace:
    """Holds a graph of ATen ops, and what the graph does to its arguments. An argument is known by its position."""

    graph: GraphModule = field(init=False)
    grad_enabled_before: bool
    grad_enabled_after: bool = False
    output_sources: list[frozenset[int]] = field(default_factory=list)  # the arguments that each gradient reaches
    write_sources: dict[int, frozenset[int]] = field(default_factory=dict)  # the same for each write that is recorded
    lost_gradients: list[Problem] = field(default_factory=list)  # those that are not the ATen ops' own
    written: set[int] = field(default_factory=set)  # by an op that says so, which a batch norm does not
    written_as_data: set[int] = field(default_factory=set)  # through `.data`, which hides a write from autograd

    @property
    def arguments(self) -> list[Any]:
        """Return the fake arguments, as they are before the call."""
        return [node.meta.get("val") for node in self.graph.graph.find_nodes(op="placeholder")]

    @property
    def sources(self) -> frozenset[int]:
        """Return the positions of the arguments that may get a gradient."""
        return frozenset[int]().union(*self.output_sources, *self.write_sources.values())


def held_tensors(module: GraphModule) -> dict[str, torch.Tensor]:
    """Return the tensors that Dynamo put into the graph and does not pass, such as an optimizer's state, by name."""
    found = {node.target: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


class _Replay(Interpreter):  # type: ignore[misc]
    """Runs a graph of Dynamo's, and refuses each call whose effect a trace of ATen ops would lose."""

    def __init__(
        self, module: GraphModule, held: Mapping[str, torch.Tensor], read_as_data: list[torch.Tensor], source: str = ""
    ) -> None:
        """Prepare to run the graph, with the tensors in `held` standing in for the module's own.

        Each tensor whose `.data` is taken is added to `read_as_data`. `source` names the node that holds this graph, if
        it lies inside another.
        """
        super().__init__(module)
        self.extra_traceback, self._source = False, source
        self._held, self._read_as_data = held, read_as_data
        self._regions: list[torch.autocast] = []  # that it has entered and not left

    def run(self, *arguments: Any) -> Any:
        """Run the graph, and leave autocast as it was, whatever happens.

        A graph that leaves a region of autocast open raises an error.
        """
        try:
            results = super().run(*arguments)
            require(not self._regions, "it leaves a region of autocast open")
            return results
        finally:
            while self._regions:
                self._regions.pop().__exit__(None, None, None)

    def run_node(self, node: Node) -> Any:
        """Run one node, and tag the ATen ops that it makes with its name.

        A Python float that Dynamo passes as a tensor stays a tensor if it is used only in arithmetic with tensors,
        except under `dynamic=True`. Otherwise it becomes a constant, and Dynamo compiles again for each new value.
        """
        example = node.meta.get(EXAMPLE)
        if node.target == "item" and isinstance(example, torch.SymFloat) and example.node.has_hint():
            # A Python float, which Dynamo passes as a tensor once it has changed, or at once with `dynamic=True`.
            if torch._dynamo.config.assume_static_by_default and _may_stay_a_tensor(node):
                return self.env[node.args[0]]
            return guard_float(example)  # Dynamo compiles again for another value
        require(node.op != "call_module", "it calls a module that Dynamo did not look into")
        self._running = self._source or node.name
        node.meta["custom"] = {SOURCE: self._running}  # which the trace copies to the node's ATen ops
        try:
            return super().run_node(node)
        except GraphcError as error:
            # These only compute. Any other refusal is about a setting, which the rest of the graph depends on.
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                raise NodesRefusedError(error, [node.name]) from None
            raise

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        found = self._held.get(target, super().get_attr(target, args, kwargs))
        require(target in self._held or not isinstance(found, torch.Tensor), "a part of it holds a tensor")
        return found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._autograd._get_data_attr:
            self._read_as_data.append(args[0])
            return args[0].detach()
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # the plan decides what is computed again
            return _Replay(args[0], {}, self._read_as_data, self._running).run(*args[1:])
        if target in DROPOUTS and _is_idle_dropout(*args, **kwargs):
            return args[0] if args else kwargs["input"]
        if target in (torch._C._set_grad_enabled, grad_mode._exit_inference_mode):
            return torch._C._set_grad_enabled(args[0])
        if target is grad_mode._enter_inference_mode:
            was_enabled = torch.is_grad_enabled()
            torch._C._set_grad_enabled(not args[0])
            return was_enabled
        if target is torch.amp._enter_autocast:
            self._regions.append(torch.autocast(*args).__enter__())
            return self._regions[-1]
        if target is torch.amp._exit_autocast:
            require(self._regions[-1:] == [args[0]], "it leaves a region of autocast out of turn")
            return self._regions.pop().__exit__(None, None, None)
        if target in IDLE_SWITCHES:
            return None
        name = getattr(target, "__name__", target)
        require(not isinstance(target, torch._ops.HigherOrderOperator), f"it cannot take {name}")
        require(not _switches_a_setting(target), f"it cannot take {name}")
        return super().call_function(target, args, kwargs)

    def call_method(self, target: str, args: Any, kwargs: Any) -> Any:
        require(target not in REFUSED_METHODS, f"it cannot take {target}")
        return super().call_method(target, args, kwargs)


def _may_stay_a_tensor(number: Node) -> bool:
    """Say whether this float is used only in arithmetic that gives the same result for a tensor with no axes."""
    for user in number.users:
        if user.target not in ARITHMETIC:
            return False
        if isinstance(user.meta[EXAMPLE], torch.SymFloat):
            is_alike = _may_stay_a_tensor(user)
        else:
            operands = (x.meta[EXAMPLE] for x in user.all_input_nodes if x is not number)
            is_alike = any(isinstance(x, torch.Tensor) and x.ndim and x.is_floating_point() for x in operands)
        if not is_alike:
            return False
    return True


def _is_idle_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any, **named: Any) -> bool:
    return drops_nothing(p, named.get("train", training))


def _switches_a_setting(target: Any) -> bool:
    """Say whether this is one of the functions by which Dynamo spells out `torch.func`, dual numbers and the like."""
    module = getattr(target, "__module__", None) or ""
    is_autocasts = module == "torch" and "autocast" in target.__name__
    return module == "torch._C" or module.startswith(SWITCHING_MODULES) or is_autocasts


class _StandIn(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor like a fake one. It requires a gradient if the anchor does, but is no leaf, so can be written."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, like: list[torch.Tensor]) -> torch.Tensor:
        return torch.empty_strided(like[0].shape, like[0].stride(), dtype=like[0].dtype, device=like[0].device)


def _nothing(_: Any) -> None:
    return None


def retrace(module: GraphModule, examples: Sequence[Any]) -> Trace:
    """Trace one of Dynamo's graphs into ATen ops, and note what it writes and where its gradients go.

    `examples` holds the graph's arguments and then its held tensors, all of which become arguments of the trace. The
    trace uses Dynamo's own symbols, so Dynamo checks whatever it assumes of the sizes.
    """
    fakes = [node.meta[EXAMPLE] for node in module.graph.find_nodes(op="placeholder")]
    held, passed = list(held_tensors(module)), len(fakes)
    records = not torch.is_inference_mode_enabled()
    trace = Trace(records and torch.is_grad_enabled())

    def run(*operands: Any) -> Any:
        tensors = {index: x for index, x in enumerate(operands) if isinstance(x, torch.Tensor)}
        steps = {x.grad_fn: index for index, x in tensors.items() if x.grad_fn}
        read_as_data: list[torch.Tensor] = []
        results = _Replay(module, dict(zip(held, operands[passed:], strict=True)), read_as_data).run(*operands[:passed])
        trace.grad_enabled_after = torch.is_grad_enabled()

        def sources(y: Any) -> frozenset[int]:
            before = steps_before([y]) if isinstance(y, torch.Tensor) else ()
            found = frozenset(steps[step] for step in before if step in steps)
            require(found or not before, "a result requires a gradient that reaches no argument")
            return found

        trace.output_sources = [sources(y) for y in results]
        trace.write_sources = {i: sources(x) for i, x in tensors.items() if x.grad_fn and x.grad_fn not in steps}
        ends = [x for x in (*results, *operands) if isinstance(x, torch.Tensor)]
        trace.lost_gradients = [each for each in own_gradients(ends) if each.op != _StandIn.__name__]
        trace.written = {index for index, x in tensors.items() if x._version}
        trace.written_as_data = {i for i in trace.written if any(share_memory(tensors[i], x) for x in read_as_data)}
        return results

    try:
        with torch.inference_mode(False), detect_fake_mode(), enable_python_dispatcher(), preserve_node_meta():
            operands = [
                _StandIn.apply(torch.empty((), requires_grad=records and x.requires_grad), [fake])
                if isinstance(x, torch.Tensor)
                else fake
                for x, fake in zip(examples, [*fakes, *examples[passed:]], strict=True)
            ]
            # The caller's own hooks, such as those of `checkpoint`, must not see what the stand-ins save.
            with torch.set_grad_enabled(trace.grad_enabled_before), saved_tensors_hooks(_nothing, _nothing):
                trace.graph = make_fx(run, pre_dispatch=True)(*operands)
    except GraphcError:
        raise
    except Exception as error:  # PyTorch's tracers raise many kinds
        raise GraphcError(f"tracing it failed: {str(error).strip().partition(chr(10))[0]}") from error
    autocast.move_regions_to_nodes(trace.graph.graph, autocast.current_state())
    return trace
