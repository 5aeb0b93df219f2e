"""`gc.from_torch`: a model whose builder function emits a module's exported graph."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_map_only

from graphc.errors import GraphcError, UnknownSizeError, listing, require, unknown
from graphc.frontend.builder import Builder
from graphc.frontend.library.registry import bind_arguments
from graphc.frontend.model import Model, Source
from graphc.ir import Array, Dim, Guard, Lazy, Origin, Sizes, Value
from graphc.ir.attributes import coerce
from graphc.ir.dims import dim_names
from graphc.ir.keys import RESERVED
from graphc.ir.types import normalize_axis
from graphc.torch.aliases import Buffer, Problem, Tensor
from graphc.torch.convert import Conversion, UnsupportedError
from graphc.torch.export import Exported, Tensors, export, named_tensors, restoring_modes, with_tensors
from graphc.torch.nodes import WRAPPED
from graphc.torch.sizes import REASON, Symbols
from graphc.torch.tensors import StateArray, as_tensor, dtype_of, shared_array

Dynamic = Mapping[str, Mapping[int, str]]


def model_of(module: Any, example_inputs: Any, dynamic: Dynamic | None, seed: int) -> Model:
    require(isinstance(module, torch.nn.Module), f"expected a torch.nn.Module, not {module!r:.60}")
    require(not isinstance(module, torch.jit.ScriptModule), "a TorchScript module cannot be traced: pass its original")
    require(coerce(seed, int, "the seed") >= 0, f"the seed cannot be negative: {seed}")
    module = getattr(module, "_orig_mod", module)  # of `torch.compile`
    traced = _Traced(module, _Inputs(module, example_inputs, dynamic))
    if keys := traced.lost_state():
        warnings.warn(
            f"forward changes {listing(keys)}, but the model keeps the first value: only a buffer holds state",
            stacklevel=3,
        )
    source = Source(type(module).__name__, traced.build, has_weights=True, as_state_dict=traced.as_state_dict)
    return Model(source, traced.dims, seed, None, "")


class _Inputs:
    """The example's tensors by name, with the names and the sizes of their open axes."""

    def __init__(self, module: torch.nn.Module, example: Any, dynamic: Dynamic | None) -> None:
        signature, what = inspect.signature(module.forward), f"{type(module).__name__}.forward"
        example = tree_map_only(np.ndarray, as_tensor, dict(example) if isinstance(example, Mapping) else example)
        if isinstance(example, Mapping):
            takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            if not takes_any:
                bind_arguments(what, signature, (), example)
            self._arguments = dict(example)
            self._positional = 1 if _starts_with_a_required(signature, self._arguments) else 0
        else:
            given = list(example) if isinstance(example, list | tuple) else [example]
            bind_arguments(what, signature, given, {})
            names = [x.name for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
            names += [f"input{index}" for index in range(len(names), len(given))]
            self._positional, self._arguments = len(given), dict(zip(names, given, strict=False))
        self._module, self.tensors = module, named_tensors("", self._arguments)
        require(self.tensors, "the example inputs hold no tensor")
        self.axes = self._default_axes() if dynamic is None else self._given_axes(dynamic)
        self.sizes: dict[str, int] = {}
        for name, axes in self.axes.items():
            for axis, dim in axes.items():
                size = self.tensors[name].shape[axis]
                first = self.sizes.setdefault(dim, size)
                require(size == first, f"axis {axis} of the example '{name}' is {size}, but {dim} is {first}")
                require(size, f"axis {axis} of the example '{name}' is empty")

    def _default_axes(self) -> dict[str, dict[int, str]]:
        """An input that does not start with the batch, such as a mask, keeps its shape."""
        batch = next((x.shape[:1] for x in self.tensors.values() if x.ndim), None)
        return {name: {0: "N"} if x.shape[:1] == batch else {} for name, x in self.tensors.items()}

    def _given_axes(self, dynamic: Dynamic) -> dict[str, dict[int, str]]:
        is_valid = isinstance(dynamic, Mapping) and all(isinstance(each, Mapping) for each in dynamic.values())
        require(is_valid, f"dynamic names axes by input, as in {{'x': {{0: 'N'}}}}, not {dynamic!r:.60}")
        found: dict[str, dict[int, str]] = {name: {} for name in self.tensors}
        for name, axes in dynamic.items():
            if name not in found:
                raise unknown("input", name, found)
            for axis, dim in axes.items():
                require(isinstance(dim, str) and dim.isidentifier(), f"an axis needs a name such as 'N', not {dim!r}")
                found[name][normalize_axis(coerce(axis, int, "an axis"), self.tensors[name].ndim)] = dim
        return found

    def shape(self, name: str, sizes: Mapping[str, Any]) -> list[Any]:
        return [
            sizes[self.axes[name][i]] if i in self.axes[name] else n for i, n in enumerate(self.tensors[name].shape)
        ]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = dict(zip(self.tensors, tensors, strict=True))
        keywords = with_tensors("", self._arguments, lambda name, _: given[name])
        in_order = list(keywords)[: self._positional]
        return self._module(*[keywords.pop(name) for name in in_order], **keywords)


def _starts_with_a_required(signature: inspect.Signature, arguments: Mapping[str, Any]) -> bool:
    """Such an argument is passed by position, where a module's hooks expect it."""
    first = next(iter(signature.parameters.values()), None)
    is_required = first is not None and first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    return is_required and first is not None and first.name == next(iter(arguments), None)


class _Traced:
    """Both modes are exported at once, so that later changes to the module do not reach the model.

    Only a size for which PyTorch's trace does not hold needs the module again.
    """

    def __init__(self, module: torch.nn.Module, inputs: _Inputs) -> None:
        self.module, self.inputs, self.dims = module, inputs, inputs.sizes
        state = _state_of(module)
        lazy = [key for key, x in state.items() if torch.nn.parameter.is_lazy(x)]
        require(not lazy, f"'{next(iter(lazy), '')}' has no shape yet: call the module once first")
        require(not any(x.is_meta for x in state.values()), "the module's weights are on the meta device")
        owners: dict[int, str] = {}
        self.keys = {key: owners.setdefault(id(x), key) for key, x in state.items()}  # tied weights have one
        self.weights = {key: Lazy.of(shared_array(state[key]).copy()) for key in owners.values()}
        self.parameters = {key for key in self.weights if isinstance(state[key], torch.nn.Parameter)}
        # A hook may have renamed entries, or added some that are no weights.
        self.saved = {key: owners.get(id(x), [x]) for key, x in module.state_dict(keep_vars=True).items()}
        self._types = _types_of(module)
        self._modes: dict[bool, dict[torch.nn.Module, bool]] = {}
        self._exports: dict[tuple[bool, tuple[tuple[str, int], ...]], Exported | GraphcError] = {}
        for training in False, True:
            with restoring_modes(module):
                if not (training and module.training):  # else its frozen layers stay frozen
                    module.train(training)
                self._modes[training] = {each: each.training for each in module.modules()}
                try:
                    self._exports[training, ()] = self._first_export(training)
                except GraphcError as error:
                    if not training:
                        raise
                    self._exports[training, ()] = error

    def lost_state(self) -> list[str]:
        return sorted({key for each in self._exports.values() if isinstance(each, Exported) for key in each.lost_state})

    def _first_export(self, training: bool) -> Exported:
        """A BN cannot train on an example of one row. The model then leaves that size to the compiler."""
        try:
            return self._export(self.inputs.sizes, ())
        except GraphcError:
            if not training or 1 not in self.inputs.sizes.values():
                raise
        exported = self._export({name: max(2, size) for name, size in self.inputs.sizes.items()}, ())
        self.dims = {name: size for name, size in self.dims.items() if size > 1}
        return exported

    def _export(self, sizes: Sizes, fixed: Collection[str]) -> Exported:
        inputs = self.inputs
        tensors = [x.new_empty(inputs.shape(name, sizes)) for name, x in inputs.tensors.items()]
        axes = [[axis for axis, dim in each.items() if dim not in fixed] for each in inputs.axes.values()]
        return export(self.module, inputs.call, tensors, axes)._replace(sizes=sizes)

    def _exported(self, training: bool, fixed: Sizes) -> Exported:
        first = self._exports[training, ()]
        if isinstance(first, GraphcError):
            raise first
        if all(first.sizes.get(name, size) == size for name, size in fixed.items()):
            return first
        key = (training, tuple(sorted(fixed.items())))
        if key not in self._exports:
            require(_types_of(self.module) == self._types, "this size needs a new trace, but the module has changed")
            with restoring_modes(self.module):
                for each, mode in self._modes[training].items():
                    each.training = mode
                self._exports[key] = self._export({**first.sizes, **fixed}, fixed)._replace(
                    requires_grad=first.requires_grad
                )
        found = self._exports[key]
        assert isinstance(found, Exported)
        return found

    def build(self, b: Builder) -> dict[str, Value]:
        exported = self._exported(b.training, b.sizes)
        program, names = exported.program, {dim: dim for dim in self.inputs.sizes}
        given = {
            name: b.input(name, dtype_of(x.dtype)[self.inputs.shape(name, names)])
            for name, x in self.inputs.tensors.items()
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
            if tensor.read() is not first:
                raise UnsupportedError([Problem("a write to a tensor", "make it a buffer", Origin(None, key))])
        results = conversion.results([*outputs, *held.values()])
        for variable, new in zip(variables.values(), results[len(outputs) :], strict=True):
            if new is not variable:
                b.assign(variable, new)
        b.origin, b.location = Origin(), None
        _add_guards(b, symbols, fakes, list(given.values()))
        return dict(zip(exported.outputs, results, strict=False))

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


def _state_of(module: torch.nn.Module) -> Tensors:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _types_of(module: torch.nn.Module) -> dict[str, Any]:
    return {key: (x.dtype, x.shape, x.device) for key, x in _state_of(module).items()}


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
