"""A graph that Dynamo captured, as a model: which arguments it reads and writes, and how its outputs come back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.traceback import preserve_node_meta

from graphc.driver.paused import sources_of
from graphc.errors import GraphcError, require
from graphc.frontend.builder import Builder
from graphc.frontend.model import Model, Source
from graphc.ir import Lazy, Sizes, TensorType, Value, i64, u8
from graphc.ir.dims import named
from graphc.torch.aliases import Buffer, Tensor
from graphc.torch.convert import Conversion, Number
from graphc.torch.gradients import own_gradients
from graphc.torch.sizes import Symbols
from graphc.torch.tensors import dtype_of, share_memory

SEED = "seed"
LARGEST_NUMBER = 1 << 24  # an integer argument reaches the plan as the length of an input
REFUSED_METHODS = ("requires_grad_", "retain_grad", "register_hook", "backward")


class _Replay(Interpreter):  # type: ignore[misc]
    """It runs a graph so that it can be traced again."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._autograd._get_data_attr:
            return args[0].detach()
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # the plan decides what is computed again
            return _Replay(args[0]).run(*args[1:])
        require(not isinstance(target, torch._ops.HigherOrderOperator), f"it cannot take {target}")
        return super().call_function(target, args, kwargs)

    def call_method(self, target: str, args: Any, kwargs: Any) -> Any:
        require(target not in REFUSED_METHODS, f"it cannot take {target}")
        return super().call_method(target, args, kwargs)


def _aten_graph(module: GraphModule, fakes: Sequence[Any]) -> GraphModule:
    """It is traced with Dynamo's own symbols, so Dynamo checks whatever this trace assumes of the sizes."""
    mode, was_enabled = detect_fake_mode(), torch.is_grad_enabled()
    replay = _Replay(module)
    replay.extra_traceback = False
    try:
        with mode, enable_python_dispatcher(), preserve_node_meta(), torch.set_grad_enabled(was_enabled):
            operands = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if isinstance(x, torch.Tensor) else x
                for x in fakes
            ]
            graph = make_fx(lambda *args: replay.run(*args), pre_dispatch=True)(*operands)
            require(torch.is_grad_enabled() == was_enabled, "it switches autograd for the code after it")
    except GraphcError:
        raise
    except Exception as error:  # PyTorch's tracers raise many kinds
        raise GraphcError(f"tracing it failed: {str(error).strip().partition(chr(10))[0]}") from error
    return graph


def _never_loaded() -> NoReturn:
    raise AssertionError("a borrowed variable has no first value")


class Captured:
    """Parameters are read where they lie. Other tensors are copied, since they may change before the backward pass."""

    def __init__(self, module: GraphModule, examples: Sequence[Any]) -> None:
        self._fakes = [node.meta["example_value"] for node in module.graph.nodes if node.op == "placeholder"]
        returned = module.graph.output_node().args[0]
        self._returned = [x.meta["example_value"] if isinstance(x, torch.fx.Node) else x for x in returned]
        tensors = {index: x for index, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        require(not torch.is_autocast_enabled("cpu"), "it does not follow autocast: pass options={'precision': 'bf16'}")
        require(not torch._C._are_functorch_transforms_active(), "it does not follow torch.func")
        for x in tensors.values():
            require(x.device.type == "cpu", f"the backend runs on the CPU, and this part is on {x.device.type}")
            require(
                type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided, "a tensor is not plain"
            )
        self.computes = bool(tensors)
        if not self.computes:
            return
        names = {index: f"x{index}" for index in tensors}
        self.borrowed = {names[i]: i for i, x in tensors.items() if _can_be_borrowed(x, self._fakes[i])}
        self.fed = {name: index for index, name in names.items() if name not in self.borrowed}
        self.sources = {names[i]: i for i, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
        self._find_sizes()
        self._owners = [self._owner(index) for index in range(len(self._returned))]
        self._graph = _aten_graph(module, self._fakes)
        self._written: list[int] = []  # the arguments whose new values follow the outputs among the results
        sizes = {name: max(1, size) for name, size in self.sizes(examples).items()}
        self._examples = sizes
        self.model = Model(Source("captured", self._build, has_weights=True), sizes, 0, None, "")
        graph = self.model._traces(training=True).first if self.sources else self.model._inference.first
        self.computes = bool(graph.outputs)
        self.is_random = bool(graph.users()[graph.inputs[SEED]])
        self.needs = sources_of(graph, self.sources)  # for each result
        self.gradients = [name for name in self.sources if any(name in each for each in self.needs)]
        changes_a_parameter = not set(self._written).isdisjoint(self.borrowed.values())
        require(not (self.gradients and changes_a_parameter), "it writes a parameter that the backward pass reads")

    def _find_sizes(self) -> None:
        """Each symbol is the length of some tensor's axis, or else an integer argument."""
        self._places: dict[Any, tuple[int, int | None]] = {}
        for index in self.fed.values():
            for axis, size in enumerate(self._fakes[index].shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._places.setdefault(size.node.expr, (index, axis))
        axes = set(self._places)
        for index, fake in enumerate(self._fakes):
            require(isinstance(fake, torch.Tensor | torch.SymInt | int), f"it takes a {type(fake).__name__}")
            if isinstance(fake, torch.SymInt) and fake.node.expr.is_Symbol:
                self._places.setdefault(fake.node.expr, (index, None))
        self.numbers = [str(symbol) for symbol in self._places if symbol not in axes]

    def sizes(self, arguments: Sequence[Any]) -> dict[str, int]:
        found = {
            str(name): arguments[i] if axis is None else arguments[i].shape[axis]
            for name, (i, axis) in self._places.items()
        }
        return {name: size.node.hint if isinstance(size, torch.SymInt) else size for name, size in found.items()}

    def takes(self, arguments: Sequence[Any], sizes: Sizes) -> bool:
        """No size is below 1, and no argument that is written shares its memory with another."""
        if not all(sizes.values()) or not all(0 < sizes[name] <= LARGEST_NUMBER for name in self.numbers):
            return False
        storages = [x.untyped_storage() if isinstance(x, torch.Tensor) else None for x in arguments if self._written]
        identities = list(map(id, storages))
        return all(identities.count(identities[index]) == 1 for index in self._written)

    def _owner(self, index: int) -> tuple[str, int] | None:
        """The argument or the result of which this output is a view; None if it has memory of its own."""
        fake = self._returned[index]
        for position, argument in enumerate(self._fakes):
            if share_memory(fake, argument):
                return "argument", position
        for position, other in enumerate(self._returned):
            if share_memory(fake, other) and _is_whole(other):
                return None if position == index else ("result", position)
        return None

    def _build(self, b: Builder) -> dict[str, Value]:
        symbols = Symbols({symbol: b.dim(str(symbol)) for symbol in self._places}, self._examples | b.sizes)
        declared = Symbols({symbol: named(str(symbol)) for symbol in self._places}, self._examples)
        b.given_counter = b.input(SEED, i64[()])
        for name in self.numbers:
            b.input(name, u8[name])
        firsts: dict[int, Value] = {}
        tells_a_size = {index for index, _ in self._places.values()}
        for name, index in sorted({**self.fed, **self.borrowed}.items(), key=lambda item: item[1] not in tells_a_size):
            type = TensorType(dtype_of(self._fakes[index].dtype), declared.shape(self._fakes[index]))
            declare = b.param if name in self.sources else b.state
            firsts[index] = b.input(name, type) if name in self.fed else declare(name, type, Lazy(type, _never_loaded))
        held = {index: (Tensor if f"x{index}" in self.sources else Buffer)(x) for index, x in firsts.items()}
        tensors = [x for x in (*self._returned, *self._fakes) if isinstance(x, torch.Tensor)]
        conversion = Conversion(b, symbols, own_gradients(tensors) if b.training else ())
        arguments = [Number(x) if isinstance(x, torch.SymInt) else held.get(i, x) for i, x in enumerate(self._fakes)]
        outputs = conversion.run(self._graph, arguments)
        self._written = [index for index, x in firsts.items() if held[index].read() is not x]
        own = [outputs[index] for index in self._own_outputs()]
        values = conversion.results([*own, *(held[index] for index in self._written)])
        require(symbols.knows(free_symbols([x for x in self._returned if x is not None])), "a size depends on the data")
        return {f"y{index}": y for index, y in enumerate(values)} or {"y": b.given_counter + 0}

    def _own_outputs(self) -> list[int]:
        return [i for i, x in enumerate(self._returned) if isinstance(x, torch.Tensor) and not self._owners[i]]

    def outputs(self, arguments: Sequence[Any], results: Sequence[torch.Tensor], sizes: Sizes) -> tuple[Any, ...]:
        """What the graph returns, with eager's strides and views. It also writes the arguments that the graph does."""
        own = self._own_outputs()
        for index, new in zip(self._written, results[len(own) :], strict=False):
            target = arguments[index]
            (target.detach() if target.is_leaf and target.requires_grad else target).copy_(new)
        values = {symbol: sizes[str(symbol)] for symbol in self._places}
        found = {index: _laid_out(y, self._returned[index], values) for index, y in zip(own, results, strict=False)}
        for index, (fake, owner) in enumerate(zip(self._returned, self._owners, strict=True)):
            if owner:
                bases, fakes = (arguments, self._fakes) if owner[0] == "argument" else (found, self._returned)
                found[index] = _view(bases[owner[1]], fakes[owner[1]], fake, values)
            elif index not in found:
                found[index] = _evaluated(fake, values)
        return tuple(found[index] for index in range(len(found)))


def _can_be_borrowed(tensor: torch.Tensor, fake: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.is_contiguous() and not free_symbols(fake)


def _is_whole(fake: torch.Tensor) -> bool:
    """Whether it has each element of its storage once."""
    fills = torch.fx.experimental.symbolic_shapes.statically_known_true(
        fake.numel() * fake.element_size() == fake.untyped_storage().nbytes()
    )
    return bool(fills) and not any(isinstance(step, int) and step == 0 for step in fake.stride())


def _evaluated(number: Any, values: Mapping[Any, int]) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(number)](number.node.expr.xreplace(values)) if type(number) in kinds else number


def _laid_out(y: torch.Tensor, fake: torch.Tensor, values: Mapping[Any, int]) -> torch.Tensor:
    """With its axes in eager's order in memory, on which a later `view` may count."""
    strides = [_evaluated(step, values) for step in fake.stride()]
    order = sorted(range(y.ndim), key=lambda axis: -strides[axis])
    y = y.to(fake.dtype)
    if 0 in strides or y.permute(order).is_contiguous():
        return y
    return torch.empty_permuted(y.shape, order, dtype=y.dtype).copy_(y)


def _view(base: torch.Tensor, fake_base: torch.Tensor, fake: torch.Tensor, values: Mapping[Any, int]) -> torch.Tensor:
    if fake is fake_base:
        return base
    shape, strides = ([_evaluated(n, values) for n in each] for each in (fake.shape, fake.stride()))
    offset = base.storage_offset() + _evaluated(fake.storage_offset() - fake_base.storage_offset(), values)
    return (base if fake.requires_grad else base.detach()).as_strided(shape, strides, offset)
