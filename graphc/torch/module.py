"""`gc.from_torch`: a model whose builder function emits a module's exported graph."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from graphc.frontend.builder import Builder
from graphc.frontend.definition import Source
from graphc.frontend.model import Model
from graphc.frontend.snapshot import TRACING_LOCK
from graphc.ir import Array, Assign, Dim, Guard, Lazy, Origin, Sizes, Value
from graphc.ir.attributes import coerce
from graphc.ir.dims import dim_names
from graphc.ir.keys import RESERVED, matches
from graphc.support.errors import GraphcError, UnknownSizeError, require
from graphc.torch.aliases import Buffer, Problem, Tensor
from graphc.torch.convert import Conversion, UnsupportedError
from graphc.torch.export import Exported, export
from graphc.torch.inputs import Dynamic, Inputs, named_arguments
from graphc.torch.nodes import WRAPPED
from graphc.torch.private import PrivateModule, state_of
from graphc.torch.sizes import REASON, Symbols
from graphc.torch.tensors import StateArray, dtype_of, shared_array

KEPT_EXPORTS = 4  # beside those at the example's sizes. A program keeps its own plans, so these serve the next program


def model_of(module: Any, example_inputs: Any, dynamic: Dynamic | None, seed: int, assumed: Sequence[str]) -> Model:
    require(isinstance(module, torch.nn.Module), f"expected a torch.nn.Module, not {module!r:.60}")
    require(not isinstance(module, torch.jit.ScriptModule), "a TorchScript module cannot be traced: pass its original")
    require(coerce(seed, int, "the seed") >= 0, f"the seed cannot be negative: {seed}")
    assumed = coerce([assumed] if isinstance(assumed, str) else assumed, tuple[str, ...], "assume_constant")
    if hasattr(module, "_orig_mod"):  # of `torch.compile`
        hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
        require(not any(hooks), "the result of torch.compile has hooks: register them on the module inside it")
        module = module._orig_mod
    state = state_of(module)
    lazy = [key for key, x in state.items() if torch.nn.parameter.is_lazy(x)]
    require(not lazy, f"'{next(iter(lazy), '')}' has no shape yet: call the module once first")
    require(not any(x.is_meta for x in state.values()), "the module's weights are on the meta device")
    arguments, positional = named_arguments(module, example_inputs)
    with TRACING_LOCK:
        traced = _Traced(module, arguments, Inputs(arguments, positional, dynamic), assumed)
    source = Source(type(module).__name__, traced.build, has_weights=True, as_state_dict=traced.as_state_dict)
    return Model(source, traced.dims, seed, None, "")


class _Traced:
    """A module's traces. Both modes are exported at once, and again at a size for which those do not hold."""

    def __init__(
        self, module: torch.nn.Module, arguments: dict[str, Any], inputs: Inputs, assumed: Sequence[str]
    ) -> None:
        self.inputs, self.dims, self._assumed = inputs, inputs.sizes, assumed
        self._private = private = PrivateModule(module, arguments)
        self.keys, self.parameters = private.keys, private.parameters
        self.weights = {key: Lazy.of(array) for key, array in private.arrays.items()}
        self.saved = private.state_dict_keys()
        self._export = functools.partial(export, private, inputs, assumed)
        self._later: dict[object, Exported] = {}
        inference = self._export(False, inputs.sizes)
        self._export = functools.partial(self._export, read_in_inference=inference.read)
        self._first: dict[bool, Exported | GraphcError] = {False: inference}
        try:
            self._first[True] = self._first_for_training()
        except GraphcError as error:  # a model may be for inference alone
            error.__cause__ = error.__context__ = None  # their frames would keep the user's module alive
            self._first[True] = error.with_traceback(None)

    def _first_for_training(self) -> Exported:
        """PyTorch cannot train a BN on an example of one row. The model then leaves that size to the compiler."""
        try:
            return self._export(True, self.inputs.sizes)
        except GraphcError:
            if 1 not in self.inputs.sizes.values():
                raise
        exported = self._export(True, {name: max(2, size) for name, size in self.inputs.sizes.items()})
        self.dims = {name: size for name, size in self.dims.items() if size > 1}
        return exported

    def _exported(self, training: bool, fixed: Sizes) -> Exported:
        first = self._first[training]
        if isinstance(first, GraphcError):
            raise first
        if all(first.sizes.get(name, size) == size for name, size in fixed.items()):
            return first
        if (key := (training, frozenset(fixed.items()))) not in self._later:
            if len(self._later) == KEPT_EXPORTS:
                self._later.clear()
                gc.collect()  # an export is full of cycles, which hold its tables until Python's rare full collection
            self._later[key] = self._export(training, {**first.sizes, **fixed}, fixed)
        return self._later[key]

    def build(self, b: Builder) -> dict[str, Value]:
        with TRACING_LOCK:  # decomposing an op traces it, and adds to the exported program
            return self._build(b)

    def _build(self, b: Builder) -> dict[str, Value]:
        exported = self._exported(b.training, b.sizes)
        program, names = exported.program, {dim: dim for dim in self.inputs.sizes}
        given = {
            name: b.input(name, dtype_of(x.dtype)[self.inputs.shape(name, names)])
            for name, x in self.inputs.types.items()
        }
        variables = {key: self._declare(b, key, exported) for key in self.weights}
        held = {key: (Tensor if key in self.parameters else Buffer)(x) for key, x in variables.items()}
        arguments, constants, waiting = [], dict[str, tuple[Tensor, Value]](), iter(given.values())
        for spec in program.graph_signature.input_specs:
            key = str(spec.target).removeprefix(f"{WRAPPED}.")
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(Tensor(next(waiting)))
            elif key in self.keys:
                arguments.append(held[self.keys[key]])
            else:
                constant = _constant(b, key, program.constants.get(spec.target))
                arguments.append(constants.setdefault(key, (Buffer(constant), constant))[0])
        fakes = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"][-len(given) :]
        symbols = _symbols(fakes, list(given.values()), {**exported.sizes, **b.sizes})
        conversion = Conversion(b, symbols, exported.lost_gradients if b.training else ())
        outputs = conversion.run(program.graph_module, arguments)
        for key, (tensor, first) in constants.items():
            if tensor.read() is not first and not matches(key, self._assumed):
                raise UnsupportedError([Problem("a write to a tensor", "make it a buffer", Origin(None, key))])
        results = conversion.results([*outputs, *held.values()])
        for variable, new in zip(variables.values(), results[len(outputs) :], strict=True):
            if new is not variable:
                b.assign(variable, new)
        b.origin, b.location = Origin(), None
        b.ties |= {b.key(key): b.key(owner) for key, owner in self.keys.items() if key != owner}
        self._refuse_shared_memory(b, exported)
        _add_guards(b, symbols, fakes, list(given.values()))
        return dict(zip(exported.outputs, results, strict=False))

    def _refuse_shared_memory(self, b: Builder, exported: Exported) -> None:
        """In the model each tensor has memory of its own, so a change to one would not reach the other."""

        def changes(key: str) -> bool:
            op = b.latest[b.key(key)].op if key in self.weights else None
            return isinstance(op, Assign) or (b.training and key in exported.read and getattr(op, "trainable", False))

        for key, other in self._private.overlaps:
            if (changes(key) and (other in exported.read or other in self.weights)) or changes(other):
                notes = [
                    "tie weights by making them one parameter, as in `b.weight = a.weight`, and take views in forward"
                ]
                notes.append("or give each its own memory with clone(), or freeze them")
                raise GraphcError(
                    f"'{key}' and '{other}' share memory, and the model would change only one", notes=notes
                )

    def _declare(self, b: Builder, key: str, exported: Exported) -> Value:
        """`trainable=` decides by itself, whatever `requires_grad` says."""
        data = self.weights[key]
        learns = key in exported.requires_grad or not b.training or b.trainable is not None
        is_param = key in self.parameters and data.type.dtype.is_float and learns
        return (b.param if is_param else b.state)(key, data.type, data)

    def as_state_dict(self, weights: dict[str, Array]) -> dict[str, Array]:
        """With the module's own keys, as arrays that its `load_state_dict` takes. Adapters stay as they are."""
        arrays = {key: x.view(StateArray) for key, x in weights.items()}
        own = {key: arrays[owner] if isinstance(owner, str) else owner[0] for key, owner in self.saved.items()}
        return own | {key: x for key, x in arrays.items() if key not in self.weights and not key.startswith(RESERVED)}


def _constant(b: Builder, key: str, tensor: Any) -> Value:
    require(isinstance(tensor, torch.Tensor), f"'{key}' is no tensor")
    return b.constant(shared_array(tensor), dtype_of(tensor.dtype))


def _open_sizes(fakes: Sequence[torch.Tensor], values: Sequence[Value]) -> Iterator[tuple[Any, Dim]]:
    for fake, x in zip(fakes, values, strict=True):
        yield from zip(fake.shape, x.shape, strict=True)


def _symbols(fakes: Sequence[torch.Tensor], values: Sequence[Value], examples: Sizes) -> Symbols:
    """A name has to be a number if PyTorch's trace fixed its size."""
    dims: dict[Any, Dim] = {}
    for size, dim in _open_sizes(fakes, values):
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
            dims |= {each: dim for each in (size.node._expr, size.node.expr) if each.is_Symbol and each not in dims}
        elif names := dim_names([dim]):
            raise UnknownSizeError("the module", names)
    return Symbols(dims, examples)


def _add_guards(b: Builder, symbols: Symbols, fakes: Sequence[torch.Tensor], values: Sequence[Value]) -> None:
    """Last, since decomposing an op may assume more. PyTorch records every choice that it makes by a size."""
    environment = fakes[0].fake_mode.shape_env
    assertions = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    conditions = [each.expr for each in (*environment.guards, *assertions) if symbols.knows(each.expr.free_symbols)]
    guards = [guard for condition in conditions for guard in symbols.guards(condition)]
    guards += [Guard.equal(symbols.dim(size), dim, REASON) for size, dim in _open_sizes(fakes, values)]
    for guard in guards:
        if guard.names:
            b.guard(guard)
