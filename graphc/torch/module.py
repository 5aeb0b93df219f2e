"""Implements `gc.from_torch`: it makes a model whose builder function emits a module's exported graph.

What a trace assumed of the sizes becomes the graph's guards. At sizes that break a guard, the model's private copy of
the module is exported again.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from graphc.frontend.builder import Builder
from graphc.frontend.definition import Source
from graphc.frontend.model import Model
from graphc.frontend.snapshot import TRACING_LOCK
from graphc.ir import Array, Assign, Dim, Guard, Lazy, Origin, Sizes, TensorType, Value
from graphc.ir.attributes import coerce
from graphc.ir.dims import dim_names
from graphc.ir.keys import RESERVED, matches
from graphc.support.errors import GraphcError, UnknownSizeError, require
from graphc.torch.aliases import Buffer, Problem, Tensor, UnsupportedError
from graphc.torch.branches import Way, chosen
from graphc.torch.convert import Conversion
from graphc.torch.export import Exported, export
from graphc.torch.exported_programs import unpacked
from graphc.torch.inputs import Dynamic, Inputs, named_arguments
from graphc.torch.modes import INFERENCE, TRAINING, Mode
from graphc.torch.nodes import WRAPPED
from graphc.torch.private import PrivateModule, state_of
from graphc.torch.sizes import REASON, Symbols
from graphc.torch.tensors import StateArray, as_complex, dtype_of, shared_array

SIZE_NOTE = "to leave an axis open, name it in gc.from_torch, as in dynamic={'input_ids': {0: 'N', 1: 'T'}}"
KEPT_EXPORTS = 4  # beside those at the example's sizes. A program keeps its own plans, so these serve the next program


def model_of(module: Any, example_inputs: Any, dynamic: Dynamic | None, seed: int, assumed: Sequence[str]) -> Model:
    """Check the arguments of `gc.from_torch`, export the module in both modes, and return its model.

    `assumed` holds the patterns of `assume_constant`.
    """
    if isinstance(module, torch.export.ExportedProgram):
        module, example_inputs, dynamic = unpacked(module, example_inputs, dynamic)
    require(isinstance(module, torch.nn.Module), f"expected a torch.nn.Module, not {module!r:.60}")
    require(example_inputs is not None, "from_torch needs an example of the module's inputs")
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
    source = Source(
        module._get_name(),
        traced.build,
        has_weights=True,
        is_pytorchs=True,
        as_state_dict=traced.as_state_dict,
        size_note=SIZE_NOTE,
    )
    return Model(source, traced.dims, seed, None, "")


def inference_model_of(
    module: torch.nn.Module, example: Mapping[str, Any], dynamic: Dynamic, weights: Mapping[str, Lazy]
) -> Model:
    """Return a model that cannot train, with these weights in place of the module's.

    `example` holds the arguments of `forward` by name, and `weights` is keyed as `named_parameters` is. A weight that
    it lacks is copied from the module. The weights may be stored in fewer bits than the module computes in.
    """
    with TRACING_LOCK:
        traced = _Traced(module, dict(example), Inputs(example, 0, dynamic), (), weights)
    return Model(Source(module._get_name(), traced.build, has_weights=True), traced.dims, 0, None, "")


class _Traced:
    """Holds a module's exports, and emits them as a model's graph.

    Inference and training are exported at once, and again at any size for which those exports do not hold. An error in
    exporting for training is kept, and raised only when the training graph is wanted. A step in eval mode is exported
    when it is first wanted.
    """

    def __init__(
        self, module: torch.nn.Module, arguments: dict[str, Any], inputs: Inputs, assumed: Sequence[str],
        weights: Mapping[str, Lazy] | None = None,
    ) -> None:  # fmt: skip
        """Copy and export the module. If `weights` stand in for the module's own, the model is for inference alone."""
        self.inputs, self.dims, self._assumed = inputs, inputs.sizes, assumed
        self._private = private = PrivateModule(module, arguments, weights or ())
        self.keys, self.parameters = private.keys, private.parameters
        self.weights = {key: Lazy.of(array) for key, array in private.arrays.items()} | dict(weights or {})
        self._dtypes = {key: TensorType.of(array).dtype for key, array in private.arrays.items()}
        self.saved = {} if weights else private.state_dict_keys()
        self._export = functools.partial(export, private, inputs, assumed)
        self._at_example: dict[Mode, Exported] = {}  # by mode, where the first export is at larger sizes
        self._later: dict[object, Exported] = {}
        inference = self._first_export(INFERENCE)
        self._export = functools.partial(self._export, read_in_inference=inference.read)
        self._first: dict[Mode, Exported | GraphcError] = {INFERENCE: inference}
        try:
            require(not weights, "this model is for inference alone")
            self._first[TRAINING] = self._first_export(TRAINING)
        except GraphcError as error:  # a model may be for inference alone
            error.__cause__ = error.__context__ = None  # their frames would keep the user's module alive
            self._first[TRAINING] = error.with_traceback(None)

    def _first_export(self, mode: Mode) -> Exported:
        """Export at the example's sizes, or with 2 for each size of 1 if that fails or does not hold at 2.

        If no export succeeds, the error is that of the example's sizes. If only inference can be exported at those, the
        sizes of 1 are dropped from `dims`.
        """
        sizes = self.inputs.sizes
        larger = {name: max(2, size) for name, size in sizes.items()}
        if larger == sizes:
            return self._export(mode, sizes)
        try:
            exported = self._export(mode, sizes)
        except GraphcError as error:
            try:
                exported = self._export(mode, larger)
            except GraphcError:
                raise error from error.__cause__
            # As a BN cannot train on one row. The model then leaves that size to the compiler.
            if mode.training and (self._at_example.get(INFERENCE) or self._exported(INFERENCE, {})).sizes == sizes:
                self.dims = {name: size for name, size in self.dims.items() if size > 1}
            return exported
        if not _holds_at(exported, [self.inputs.shape(name, larger) for name in self.inputs.types]):
            with contextlib.suppress(GraphcError):  # as where the module takes only one row
                exported, self._at_example[mode] = self._export(mode, larger), exported
        return exported

    def _exported(self, mode: Mode, fixed: Sizes) -> Exported:
        """Return an export in this mode that was made at the `fixed` sizes, exporting again if none is kept.

        `fixed` need not name every dimension. If the first export in this mode failed, its error is raised.
        """
        if mode not in self._first:
            self._first[mode] = self._first_export(mode)
        first = self._first[mode]
        if isinstance(first, GraphcError):
            raise first
        for known in first, self._at_example.get(mode, first):
            if all(known.sizes.get(name, size) == size for name, size in fixed.items()):
                return known
        if (key := (mode, frozenset(fixed.items()))) not in self._later:
            if len(self._later) == KEPT_EXPORTS:
                self._later.clear()
                gc.collect()  # an export is full of cycles, which hold its tables until Python's rare full collection
            self._later[key] = self._export(mode, {**first.sizes, **fixed}, fixed)
        return self._later[key]

    def build(self, b: Builder) -> dict[str, Value]:
        """Emit the module's graph for the builder's mode and sizes, and return its outputs by name."""
        with TRACING_LOCK:  # decomposing an op traces it, and adds to the exported program
            return self._build(b)

    def _build(self, b: Builder) -> dict[str, Value]:
        """Emit every way through the module's branches, and choose among their outputs and their writes."""
        exported, names = self._exported(Mode(b.training, b.is_step), b.sizes), {dim: dim for dim in self.inputs.sizes}
        given = [
            b.input(name, dtype_of(x.dtype)[self.inputs.shape(name, names)]) for name, x in self.inputs.types.items()
        ]
        variables = {key: self._declare(b, key, exported) for key in self.weights}
        ways: dict[Value | None, list[Value]] = {}
        for way in exported.ways:
            with contextlib.nullcontext() if way is exported.ways[-1] else b.drawing_again():
                condition, values = self._emit(b, exported, way, given, variables)
            ways[condition] = values
        b.origin, b.location = Origin(), None
        results = [
            chosen(f"'{name}'", {condition: values[index] for condition, values in ways.items()})
            for index, name in enumerate([*exported.outputs, *variables])
        ]
        lasts = dict(zip(variables, results[len(exported.outputs) :], strict=True))
        for key, new in lasts.items():
            mean = key.replace("num_batches_tracked", "running_mean")  # a frozen batch norm counts no batches
            if new is not variables[key] and (mean not in lasts or lasts[mean] is not variables[mean]):
                b.assign(variables[key], new)
        b.ties |= {b.key(key): b.key(owner) for key, owner in self.keys.items() if key != owner}
        self._refuse_shared_memory(b, exported)
        return dict(zip(exported.outputs, results, strict=False))

    def _emit(
        self, b: Builder, exported: Exported, way: Way[Any], given: Sequence[Value], variables: Mapping[str, Value]
    ) -> tuple[Value | None, list[Value]]:
        """Emit one way through the module's branches, on the inputs `given` and the weights' `variables` by key.

        Return the condition under which a run takes it, which is None if the way needs no choice, and a list of its
        outputs followed by the variables' last values.
        """
        program = way.result
        held = {key: (Tensor if key in self.parameters else Buffer)(x) for key, x in variables.items()}
        arguments, constants, waiting = [], dict[str, tuple[Tensor, Value]](), iter(given)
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
        symbols = _symbols(fakes, given, {**exported.sizes, **b.sizes})
        symbols.builder = b
        conversion = Conversion(b, symbols, exported.lost_gradients if b.is_step else (), way.failures)
        outputs = conversion.run(program.graph_module, arguments)
        for key, (tensor, first) in constants.items():
            if tensor.read() is not first and not matches(key, self._assumed):
                raise UnsupportedError([Problem("a write to a tensor", "make it a buffer", Origin(None, key))])
        for name, y in zip(exported.outputs, program.graph.output_node().args[0], strict=True):
            is_complex = y.meta["val"].is_complex()
            require(not is_complex, f"the output '{name}' holds complex numbers: return torch.view_as_real of it")
        written = {key: x for key, x in held.items() if x.read() is not variables[key]}
        results = conversion.results([*outputs, *written.values()])
        lasts = {**variables, **dict(zip(written, results[len(outputs) :], strict=True))}
        b.origin, b.location = Origin(), None
        _add_guards(b, symbols, fakes, given)
        return conversion.taken.condition, [*results[: len(outputs)], *lasts.values()]

    def _refuse_shared_memory(self, b: Builder, exported: Exported) -> None:
        """Raise an error if two of the module's tensors share memory, and the model trains or writes one of them.

        In the model each tensor has memory of its own, so a change to one would not reach the other.
        """

        def changes(key: str) -> bool:
            op = b.latest[b.key(key)].op if key in self.weights else None
            return isinstance(op, Assign) or (b.is_step and key in exported.read and getattr(op, "trainable", False))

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
        """Declare a weight as a param or a state, and return it in the type that the module computes with.

        Each float parameter is a param, except in training if it lacks `requires_grad`. If `trainable=` is given, even
        that one is a param, since `trainable=` then decides alone.
        """
        data = self.weights[key]
        learns = key in exported.requires_grad or not b.is_step or b.trainable is not None
        is_param = key in self.parameters and data.type.dtype.is_float and learns
        return (b.param if is_param else b.state)(key, data.type, data).astype(self._dtypes[key])

    def as_state_dict(self, weights: dict[str, Array]) -> dict[str, Array]:
        """Return the weights under the module's own keys, as arrays that its `load_state_dict` takes.

        Adapters keep their keys.
        """
        weights = weights | {key: as_complex(weights[key]) for key in self._private.complex_keys if key in weights}
        arrays = {key: x.view(StateArray) for key, x in weights.items()}
        own = {key: arrays[owner] if isinstance(owner, str) else owner[0] for key, owner in self.saved.items()}
        return own | {key: x for key, x in arrays.items() if key not in self.weights and not key.startswith(RESERVED)}


def _constant(b: Builder, key: str, tensor: Any) -> Value:
    require(isinstance(tensor, torch.Tensor), f"'{key}' is no tensor")
    return b.constant(shared_array(tensor), dtype_of(tensor.dtype.to_real()))


def _holds_at(exported: Exported, shapes: Sequence[Sequence[int]]) -> bool:
    """Say whether all that the trace of an export's first way assumed is true of inputs with these shapes."""
    program = exported.ways[0].result
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(shapes) :]
    pairs = [pair for fake, shape in zip(fakes, shapes, strict=True) for pair in zip(fake.shape, shape, strict=True)]
    if any(isinstance(size, int) and size != n for size, n in pairs):
        return False
    symbolic = [(size.node.expr, n) for size, n in pairs if isinstance(size, torch.SymInt)]
    values = {size: n for size, n in symbolic if size.is_Symbol}
    conditions = [guard.expr.xreplace(values) for guard in fakes[0].fake_mode.shape_env.guards]
    return all(size.xreplace(values) == n for size, n in symbolic) and False not in conditions


def _open_sizes(fakes: Sequence[torch.Tensor], values: Sequence[Value]) -> Iterator[tuple[Any, Dim]]:
    """Yield the size of each input's axis in PyTorch's trace, paired with that axis's dimension in the graph."""
    for fake, x in zip(fakes, values, strict=True):
        yield from zip(fake.shape, x.shape, strict=True)


def _symbols(fakes: Sequence[torch.Tensor], values: Sequence[Value], examples: Sizes) -> Symbols:
    """Return the mapping from the trace's symbols to the dimensions of the graph's inputs.

    `fakes` are the inputs in the trace, `values` those in the graph, and `examples` holds each named dimension's size
    in the trace. If the trace fixed a size that the graph has open, this raises `UnknownSizeError`, so that the model
    is traced again with a number there.
    """
    dims: dict[Any, Dim] = {}
    for size, dim in _open_sizes(fakes, values):
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
            dims |= {each: dim for each in (size.node._expr, size.node.expr) if each.is_Symbol and each not in dims}
        elif names := dim_names([dim]):
            raise UnknownSizeError("the module", names)
    return Symbols(dims, examples)


def _add_guards(b: Builder, symbols: Symbols, fakes: Sequence[torch.Tensor], values: Sequence[Value]) -> None:
    """Add what the trace assumed of the sizes as guards. PyTorch records every choice that it makes by a size.

    `fakes` are the inputs in the trace, and `values` those in the graph. Call this after the conversion, since
    decomposing an op may assume more.
    """
    environment = fakes[0].fake_mode.shape_env
    assertions = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    conditions = [
        each.expr
        for each in (*environment.guards, *assertions)
        if symbols.are_known_before_a_run(each.expr.free_symbols)
    ]
    guards = [guard for condition in conditions for guard in symbols.guards(condition)]
    guards += [Guard.equal(symbols.dim(size), dim, REASON) for size, dim in _open_sizes(fakes, values)]
    for guard in guards:
        if guard.names:
            b.guard(guard)
