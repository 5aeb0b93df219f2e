"""Makes a model of a graph that Dynamo captured, and finds which arguments it reads and writes and what it returns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphc.frontend.builder import Builder
from graphc.frontend.definition import ModelDefinition, Source
from graphc.ir import Lazy, Sizes, TensorType, Value, i64, u8
from graphc.ir.dims import named
from graphc.support.errors import require
from graphc.torch import nodes
from graphc.torch.aliases import Buffer, Tensor, UnsupportedError
from graphc.torch.convert import Conversion
from graphc.torch.data_numbers import Number
from graphc.torch.devices import CPU, can_be_read_in_place, device_for
from graphc.torch.retrace import SOURCE, retrace
from graphc.torch.returned import Evaluate, Returned
from graphc.torch.sizes import Symbols
from graphc.torch.splitting import NodesRefusedError
from graphc.torch.tensors import dtype_of, may_overlap_itself, share_memory

SEED = "seed"
LARGEST_NUMBER = 1 << 24  # an integer argument reaches the plan as the length of an input
KEPT_NUMBERS = 4096  # values of symbolic sizes, for each graph
SPARSE_FLAGS = ("sparse", "sparse_grad")  # the arguments by which an op asks for a sparse gradient


class Result(NamedTuple):
    """Describes one output of the model as the tensor that PyTorch must allocate for it."""

    dtype: torch.dtype
    device: torch.device
    shape: Sequence[Any]  # of numbers and symbolic ones
    strides: Sequence[Any] | None = None  # eager's, if the caller gets it
    sources: frozenset[int] = frozenset()  # the arguments that its gradient reaches

    def new(self, evaluate: Evaluate) -> torch.Tensor:
        """Return an uninitialized tensor for the plan to write this result into."""
        shape = [*map(evaluate, self.shape)]
        if self.strides is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(shape, [*map(evaluate, self.strides)], dtype=self.dtype, device=self.device)


def key_of(position: int) -> str:
    """Return the name of the input or variable that stands for the argument at this position."""
    return f"x{position}"


def _never_loaded() -> NoReturn:
    raise AssertionError("a borrowed variable has no first value")


class Captured:
    """Holds one of Dynamo's graphs as a model whose inputs and variables are the graph's arguments, known by position.

    Parameters are borrowed if possible: the plan reads them where they lie. Other tensors are fed as copies, since they
    may change before the backward pass. The model's results are the tensors that the graph makes and returns, then the
    new value of each argument that it writes, and then the condition of each assertion.
    """

    def __init__(self, module: GraphModule, examples: Sequence[Any]) -> None:
        """Trace and convert the graph. `examples` holds the first call's arguments, then the graph's held tensors."""
        tensors = {index: x for index, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        _require_plain(list(tensors.values()))
        self._trace = trace = retrace(module, examples)
        self._fakes, self._returned = trace.arguments, Returned(trace)
        self.sources = sorted(trace.sources)
        self.device = device_for(trace.graph.graph, examples)
        self.borrowed = [index for index, x in tensors.items() if self._can_borrow(index, x)]
        self.fed = sorted(tensors.keys() - self.borrowed)
        self._at_offset_zero: set[int] = set()  # the arguments that `as_strided` reads from the start of their storage
        for node in trace.graph.graph.nodes:
            self._look_at(node)
        self._find_sizes()
        self._value = functools.lru_cache(KEPT_NUMBERS)(self._substituted)
        self.written: list[int] = []  # the arguments that it writes
        self._messages: list[str] = []  # of the assertions
        self._examples = {name: max(1, size) for name, size in self.sizes(examples).items()}
        self.is_random = False
        self.model = ModelDefinition(Source("captured", self._build, has_weights=True), self._examples, 0, None, "")
        made = ((node.meta["val"], sources) for node, sources in self._returned.owners.items())
        written = ((self._fakes[index], trace.write_sources.get(index, frozenset())) for index in self.written)
        self.results = [
            *(Result(x.dtype, x.device, x.shape, x.stride(), sources) for x, sources in made),
            *(Result(x.dtype, x.device, x.shape, None, sources) for x, sources in written),
            *(Result(torch.bool, CPU, ()) for _ in self._messages),  # a failure on a GPU would end its context
        ]

    def _can_borrow(self, index: int, x: torch.Tensor) -> bool:
        """Say whether this argument is a parameter of a fixed shape that is never written and can be read in place."""
        is_fixed = index not in self._trace.written and not free_symbols(self._fakes[index])
        return isinstance(x, torch.nn.Parameter) and is_fixed and can_be_read_in_place(x, self.device)

    def _look_at(self, node: Node) -> None:
        """Refuse an op that changes an argument's shape or strides in place, or that asks for a sparse gradient.

        Also note the arguments that `as_strided` reads, which must lie at the start of their storage.
        """
        op = node.target
        if not isinstance(op, torch._ops.OpOverload):
            return
        fakes = nodes.in_order(op, *nodes.fake_arguments(node))
        first = [index for index, x in enumerate(self._fakes) if fakes and share_memory(x, fakes[0])]
        require(not (first and torch.Tag.inplace_view in op.tags), f"it applies {op._opname} to an argument")
        if op._opname.startswith("as_strided"):
            self._at_offset_zero.update(first)
        is_sparse = any(x for x, each in zip(fakes, op._schema.arguments, strict=True) if each.name in SPARSE_FLAGS)
        require(not (is_sparse and self.sources), f"it gives {op._opname} no sparse gradient")

    def _find_sizes(self) -> None:
        """Find where a call tells each symbolic size: as the length of a tensor's axis, or as an integer argument."""
        self._places: dict[Any, tuple[int, int | None]] = {}
        for index in self.fed:
            for axis, size in enumerate(self._fakes[index].shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._places.setdefault(size.node.expr, (index, axis))
        axes = set(self._places)
        for index, fake in enumerate(self._fakes):
            require(isinstance(fake, torch.Tensor | torch.SymInt | int), f"it takes a {type(fake).__name__}")
            if isinstance(fake, torch.SymInt) and fake.node.expr.is_Symbol:
                self._places.setdefault(fake.node.expr, (index, None))
        self.numbers = [str(symbol) for symbol in self._places if symbol not in axes]

    def _build(self, b: Builder) -> dict[str, Value]:
        """Emit the trace as the model's graph, and note whether it is random, what it writes and what it asserts.

        Unsupported ops that a result needs raise `NodesRefusedError`, with their nodes in Dynamo's graph.
        """
        symbols = Symbols({symbol: b.dim(str(symbol)) for symbol in self._places}, self._examples | b.sizes)
        declared = Symbols({symbol: named(str(symbol)) for symbol in self._places}, self._examples)
        b.given_counter = b.input(SEED, i64[()])
        for name in self.numbers:
            b.input(name, u8[name])
        firsts: dict[int, Value] = {}
        tells_a_size = {index for index, _ in self._places.values()}
        for index in sorted([*self.fed, *self.borrowed], key=lambda index: index not in tells_a_size):
            key, type = (
                key_of(index),
                TensorType(dtype_of(self._fakes[index].dtype), declared.shape(self._fakes[index])),
            )
            declare = b.param if index in self.sources else b.state
            firsts[index] = b.input(key, type) if index in self.fed else declare(key, type, Lazy(type, _never_loaded))
        held = {index: (Tensor if index in self.sources else Buffer)(x) for index, x in firsts.items()}
        conversion = Conversion(b, symbols, self._trace.lost_gradients)
        conversion.grad_enabled = self._trace.grad_enabled_before
        arguments = [Number(x) if isinstance(x, torch.SymInt) else held.get(i, x) for i, x in enumerate(self._fakes)]
        values = conversion.values(self._trace.graph, arguments)
        self.is_random = any(b.given_counter.node in node.inputs for node in b.nodes)
        self.written = sorted(i for i, x in firsts.items() if i in self._trace.written or held[i].read() is not x)
        assertions, conversion.assertions = conversion.assertions, []  # PyTorch checks them, and raises its own error
        self._messages = [message for _, message in assertions]
        try:
            results = conversion.results(
                [*(values[x] for x in self._returned.owners), *(held[i] for i in self.written)]
            )
        except UnsupportedError as error:
            blamed = (node for problem in error.problems for node in conversion.blamed.get(problem, ()))
            raise NodesRefusedError(
                error, {node.meta.get("custom", {}).get(SOURCE) for node in blamed} - {None}
            ) from None
        require(set(self.written).isdisjoint(self.borrowed), "a batch norm's statistics are parameters")
        returned = [x.meta.get("val") for x in self._trace.graph.graph.output_node().all_input_nodes]
        require(symbols.knows(free_symbols([x for x in returned if x is not None])), "a size depends on the data")
        results += [condition for condition, _ in assertions]
        return {f"y{index}": y for index, y in enumerate(results)} or {"y": b.given_counter + 0}

    def sizes(self, arguments: Sequence[Any]) -> dict[str, int]:
        """Return the value of each symbolic size in a call with these arguments, by name."""
        found = {
            str(name): arguments[i] if axis is None else arguments[i].shape[axis]
            for name, (i, axis) in self._places.items()
        }
        return {name: size.node.hint if isinstance(size, torch.SymInt) else size for name, size in found.items()}

    def _substituted(self, expression: Any, sizes: tuple[int, ...]) -> Any:
        return expression.xreplace(dict(zip(self._places, sizes, strict=True)))

    def evaluator(self, sizes: Sizes) -> Evaluate:
        """Return a function that evaluates a symbolic number at these sizes, and returns anything else as it is.

        `sizes` must hold every size, in the order in which the method `sizes` returns them.
        """
        kinds, key = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}, tuple(sizes.values())
        return lambda x: kinds[type(x)](self._value(x.node.expr, key)) if type(x) in kinds else x

    def takes(self, arguments: Sequence[Any], sizes: Sizes) -> bool:
        """Say whether the model is right for this call, in the respects that Dynamo's own guards leave open.

        It is not right for a size of 0, an integer argument out of range, a tensor that is not laid out as the model
        assumes, or a written argument that overlaps itself or another argument.
        """
        if not all(sizes.values()) or not all(0 < sizes[name] <= LARGEST_NUMBER for name in self.numbers):
            return False
        if any(arguments[index].storage_offset() for index in self._at_offset_zero):
            return False
        if not all(can_be_read_in_place(arguments[index], self.device) for index in self.borrowed):
            return False
        if any(may_overlap_itself(arguments[index].shape, arguments[index].stride()) for index in self.written):
            return False
        return not self.written or _are_apart(arguments, set(self.written))

    def finish(self, arguments: Sequence[Any], results: Sequence[torch.Tensor], evaluate: Evaluate) -> tuple[Any, ...]:
        """Check the graph's assertions, write its arguments, and return its outputs, given the plan's results.

        It also leaves PyTorch's grad mode as the graph does.
        """
        made, written = len(self._returned.owners), len(self.written)
        for condition, message in zip(results[made + written :], self._messages, strict=True):
            torch._assert_async(condition, message)
        for index, new in zip(self.written, results[made:], strict=False):
            self._write(index, arguments[index], new)
        outputs = self._returned.outputs(arguments, results[:made], evaluate)
        torch.set_grad_enabled(self._trace.grad_enabled_after)
        return outputs

    def _write(self, index: int, target: torch.Tensor, new: torch.Tensor) -> None:
        """Copy an argument's new value into it, so that autograd learns as much of the write as in eager PyTorch."""
        trace = self._trace
        is_recorded = index in trace.write_sources
        if not is_recorded and (index not in trace.written or index in trace.written_as_data):
            target = target.data
        if not (target.requires_grad or new.requires_grad or target.is_inference()):  # as for a running mean
            target.copy_(new)
            return
        with torch.inference_mode(target.is_inference()), torch.set_grad_enabled(is_recorded):
            target.copy_(new)


def _require_plain(tensors: Sequence[torch.Tensor]) -> None:
    """Raise an error under `torch.func`, or for a tensor that is of a subclass or is not strided."""
    require(not torch._C._are_functorch_transforms_active(), "it does not follow torch.func")
    for x in tensors:
        require(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided, "a tensor is not plain")


def _are_apart(arguments: Sequence[Any], written: set[int]) -> bool:
    """Say whether each written argument lies in a range of addresses that no other argument reaches into."""
    spans = []
    for index, x in enumerate(arguments):
        if isinstance(x, torch.Tensor) and x.numel():
            spans.append(
                (start := x.data_ptr(), start + (x.nbytes if x.is_contiguous() else _extent(x)), index in written)
            )
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return False
        end_of_any, end_of_written = max(end_of_any, end), max(end_of_written, end * is_written)
    return True


def _extent(x: torch.Tensor) -> int:
    """Return the bytes from the start of a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size())
