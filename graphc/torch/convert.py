"""Emits a graph of ATen ops, as PyTorch traces them before autograd and before any decomposition."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

from graphc.errors import GraphcError, UnknownSizeError, listing, require
from graphc.frontend.builder import Builder
from graphc.ir import Node, Value
from graphc.ops.gradient_marks import StopGradient
from graphc.torch import layer_ops, math_ops, nodes, tensor_ops  # noqa: F401  (three of them fill the table)
from graphc.torch.aliases import Missing, Problem, Tensor
from graphc.torch.sizes import Symbols
from graphc.torch.table import TABLE, Call
from graphc.torch.tensors import dtype_of, share_memory, shared_array

HIGHER_ORDER = torch.ops.higher_order


class UnsupportedError(GraphcError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        places: dict[str, list[str]] = {}
        for op, reason, origin in problems:
            places.setdefault(f"{op} ({reason})" if reason else op, []).append(str(origin))
        notes = [f"{op}: {listing(each, 32)}" if any(each) else op for op, each in places.items()]
        super().__init__("graphc does not support these ops", problems[0].origin.location, notes)


@dataclass(frozen=True)
class Number:
    """A size, or a number that was computed from sizes. Most are never used, so they are translated late."""

    fake: Any

    def value(self, symbols: Symbols) -> Any:
        if isinstance(self.fake, torch.SymInt):
            return symbols.dim(self.fake)
        return (float if isinstance(self.fake, torch.SymFloat) else bool)(symbols.number(self.fake.node.expr))


class Conversion:
    def __init__(self, b: Builder, symbols: Symbols, problems: Sequence[Problem] = ()) -> None:
        self.b, self.symbols = b, symbols
        self.grad_enabled = True
        self._problems = list(problems)  # these matter even if no result needs them
        self._without_gradient: set[Node] = set()  # computed under `no_grad`

    def results(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Their final values, or one error with all the unsupported ops that they need."""
        values: list[Any] = [x.read() for x in tensors]
        if missing := Missing.among(values, *self._problems):
            raise UnsupportedError(missing.problems)
        return [self._for_autograd(x) for x in values]

    def run(self, module: GraphModule, arguments: Sequence[Any], has_origins: bool = True) -> Any:
        values: dict[Any, Any] = {}
        given = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op != "output":
                if has_origins:
                    self.b.origin = nodes.origin_of(node)
                    self.b.location = self.b.origin.location
                values[node] = self._evaluate(node, args, kwargs)
        return args[0]  # of the output node, which is the last

    def _attribute(self, found: Any) -> Any:
        if not isinstance(found, torch.Tensor):
            return found
        if type(found) is not torch.Tensor:
            return self._missing("a tensor", "PyTorch's trace lost track of it")
        return Tensor(self.b.constant(shared_array(found), dtype_of(found.dtype)))

    def _missing(self, op: object, reason: str = "", operands: Any = ()) -> Tensor:
        problem = Problem(str(op), reason, self.b.origin)
        return Tensor(Missing((*(self._missing_among(operands) or Missing(())).problems, problem)))

    def _missing_among(self, operands: Any) -> Missing | None:
        return Missing.among([x.read() if isinstance(x, Tensor) else x for x in tree_leaves(operands)])

    def _evaluate(self, node: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, fake = node.target, node.meta.get("val")
        if isinstance(fake, int | float):
            return fake
        if isinstance(fake, nodes.NUMBERS) and self.symbols.knows(free_symbols(fake)):
            return Number(fake)
        if isinstance(fake, nodes.NUMBERS):
            earlier = self._missing_among(args)
            return Tensor(earlier) if earlier else self._missing(op, "it takes a number out of a tensor")
        if op is operator.getitem:
            return args[0] if isinstance(args[0], Tensor) else args[0][args[1]]  # all of an op's results may be missing
        if not isinstance(op, torch._ops.OpOverload):
            return self._control(op, args)
        if fake is None and not op._schema.is_mutable:  # an assertion
            return None
        ordered = nodes.in_order(op, args, kwargs)
        try:
            result = self._call(node, ordered, (args, nodes.without_out(kwargs)))
        except UnknownSizeError:
            raise
        except GraphcError as error:
            result = self._missing(op, error.message, ordered)
        if (index := nodes.functional_form(op).target) is not None and isinstance(ordered[index], Tensor):
            ordered[index].write(result.read(), self._is_recorded)
            return ordered[index]
        if isinstance(result, Tensor) and isinstance(result.value, Missing):
            for x in tree_leaves([x for x, each in zip(ordered, op._schema.arguments, strict=True) if each.is_write]):
                if x is not None:
                    x.write(result.value, is_recorded=True)
        return result

    def _control(self, op: Any, args: Sequence[Any]) -> Any:
        """The nodes that switch autograd or autocast."""
        if op is torch._C._set_grad_enabled:
            self.grad_enabled = args[0]
            return None
        if op is HIGHER_ORDER.wrap_with_set_grad_enabled:
            outer, self.grad_enabled = self.grad_enabled, args[0]
            results, self.grad_enabled = self.run(args[1], args[2:]), outer
            return results
        if op is HIGHER_ORDER.wrap_with_autocast and not args[2]:
            return self.run(args[4], args[5:])
        if op is torch.amp._exit_autocast or (op is torch.amp._enter_autocast and not args[2]):
            return None
        self._problems.append(Problem(getattr(op, "__name__", str(op)), "", self.b.origin))
        return Tensor(Missing((self._problems[-1],)))

    @property
    def _is_recorded(self) -> bool:
        """Where nothing is differentiated, every op may count as recorded."""
        return self.grad_enabled or not self.b.training

    def _call(self, node: Any, ordered: list[Any], as_given: Any) -> Any:
        name, fake = nodes.functional_form(node.target).name, node.meta.get("val")
        if not self.symbols.knows(free_symbols([x for x in tree_leaves(fake) if isinstance(x, torch.Tensor)])):
            earlier = self._missing_among(ordered)
            return Tensor(earlier) if earlier else self._missing(node.target, "its size depends on the data")
        if name in TABLE:
            return self._convert(node, name, ordered)
        if module := nodes.decomposition(node):
            operands = [x for x in tree_leaves(as_given) if isinstance(x, Tensor | Number)]
            return self.run(module, operands, has_origins=False)
        return self._missing(node.target, "", ordered)

    def _convert(self, node: Any, name: str, args: list[Any]) -> Any:
        converter, fake = TABLE[name], node.meta["val"]
        values = tree_map_only(Number, lambda x: x.value(self.symbols), args[: converter.arguments])
        values = tree_map_only(Tensor, Tensor.read, values)
        if missing := Missing.among(tree_leaves(values)):
            return Tensor(missing)
        is_detached = not self._is_recorded or (name == "detach" and self.b.training)
        results = tree_leaves(fake)
        call = Call(self.b, self.symbols, nodes.in_order(node.target, *nodes.fake_arguments(node)), results[0], {})

        def apply(values: list[Any]) -> list[Any]:
            if self._without_gradient and not is_detached:
                values = tree_map_only(Value, self._for_autograd, values)
            start, found = len(self.b.nodes), converter.function(call, *values)
            ys = list(found) if isinstance(found, list | tuple) else [found]
            return [self._detached(y, self.b.nodes[start:]) if is_detached and y is not None else y for y in ys]

        def view(index: int, base: Value) -> Value:
            y: Value = apply([base, *values[1:]])[index]
            return y

        tensors = []
        for index, (y, result) in enumerate(zip(apply(values), results, strict=True)):
            require(y is None or _has_shape(y, result), f"graphc would give it another shape than {list(result.shape)}")
            if y is None:
                tensors.append(self._missing(node.target, f"graphc lacks its result {index}"))
            elif share_memory(result, call.fakes[0]) and nodes.functional_form(node.target).target is None:
                tensors.append(args[0].viewed(y, functools.partial(view, index), is_detached))
            else:
                cast = y.astype(dtype_of(result.dtype))
                tensors.append(Tensor(self._detached(cast, [cast.node]) if is_detached and cast is not y else cast))
        for index, new in call.writes.items():
            args[index].write(new, is_recorded=not self.b.training)
        return tensors if isinstance(fake, list | tuple) else tensors[0]

    def _detached(self, y: Value, new: Sequence[Node]) -> Value:
        """A new node is only marked, so that the passes still find the patterns of a frozen network."""
        if not y.dtype.is_float:
            return y
        if y.node in new:
            self._without_gradient.add(y.node)
        return y if y.node in self._without_gradient else StopGradient()(y)

    def _for_autograd(self, x: Value) -> Value:
        return StopGradient()(x) if x.node in self._without_gradient else x


def _has_shape(y: Value, fake: torch.Tensor) -> bool:
    """As far as both know it in numbers."""
    numbers = ((a, b) for a, b in zip(y.shape, fake.shape, strict=False) if isinstance(a, int) and isinstance(b, int))
    return y.rank == fake.ndim and all(a == b for a, b in numbers)
