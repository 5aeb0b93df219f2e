"""A model: a builder function with its weights."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from graphc.frontend.builder import Builder, NotOneModelError, builder_of, frame_location, is_user_frame, named_outputs
from graphc.frontend.library.losses import LABEL
from graphc.frontend.library.registry import tracing
from graphc.frontend.repeatable import Repeatable
from graphc.frontend.watching import with_watches
from graphc.frontend.weights import fitting, match_weights, model_keys, unwrapped
from graphc.frontend.widening import with_wider_variables
from graphc.ir import Array, Dim, Graph, Lazy, Sizes, Sym, TensorType, Value
from graphc.ir.attributes import coerce
from graphc.ir.dims import dim_names
from graphc.ir.guards import smallest_sizes
from graphc.ir.keys import PRINT, RESERVED
from graphc.ir.types import size_sources
from graphc.ops.update_slice import UpdateSlice
from graphc.support.commands import LoadArguments
from graphc.support.errors import GraphcError, UnknownSizeError, listing, require, unknown

ModelFunction = Callable[[Builder], Any]
Outputs = dict[str, Value]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model comes from."""

    name: str
    function: ModelFunction
    path: str | None = None
    has_weights: bool = False  # its first values are real weights, and the model uses them
    files: tuple[str, ...] = ()  # everything it reads
    loaded_by: LoadArguments | None = None  # None if the command line could not load it the same way
    header: Any = None  # an ONNX source without its nodes and weights
    is_users_python: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # that a `.dsl` file was given
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of the checkpoint that gave its weights
    as_state_dict: Callable[[dict[str, Array]], dict[str, Array]] = dict  # from the variables to what users get

    def call(self, b: Builder) -> Outputs:
        with b.called_by(user_code=self.is_users_python):
            return named_outputs(b, self.function(b))

    @property
    def folder(self) -> Path | None:
        """That of the model's file. A builder function has none."""
        return None if self.path is None else Path(self.path).parent


class Traces:
    """One mode of a model, traced with as few dimensions bound as it allows.

    Most models are traced once. One that needs a size as a number is traced again for each such size.
    """

    def __init__(self, trace: Callable[[Sizes], tuple[Graph, Builder]], dims: Sizes) -> None:
        self._trace = trace
        bound: dict[str, int] = {}
        failure: GraphcError | None = None
        while True:
            try:
                self.first, self.builder = trace(bound)
                break
            except UnknownSizeError as error:
                more = {name: dims.get(name, 1 if name in error.batch else 0) for name in error.names}
                if not all(more.values()) or more.keys() <= bound.keys():
                    raise needs_dims(error, [name for name in error.names if name not in dims]) from None
            except GraphcError as error:
                # A size that is written out, as in a reshape to [8, 10], may be the one that was given.
                more, failure = dict(dims), failure or error
                if more.keys() <= bound.keys():
                    raise needs_dims(failure, [name for name in bound if name not in dims]) from None
            bound |= more
        self.bound = bound

    def is_first_at(self, sizes: Sizes) -> bool:
        """Whether `first` is the graph for these sizes."""
        same_numbers = all(sizes.get(name, size) == size for name, size in self.bound.items())
        return same_numbers and all(sizes.values()) and all(guard.holds(sizes) for guard in self.first.input_guards)

    def at(self, sizes: Sizes) -> Graph:
        """The graph for these sizes: `first` itself wherever that serves."""
        if not all(sizes.values()):  # a trace takes each named dimension to be at least 1
            return self.again(sizes)
        bound = {name: sizes.get(name, size) for name, size in self.bound.items()}
        graph = self.first if bound == self.bound else self.again(bound)
        for guard in graph.input_guards:
            if not guard.holds(sizes):
                try:  # with numbers the model may still work, as where a size of 1 broadcasts
                    return self.again(sizes)
                except NotOneModelError:
                    raise
                except GraphcError as cause:
                    sources = size_sources(self.builder.input_types)
                    error = guard.error(sizes, {name: source.input for name, source in sources.items()})
                    if not str(guard.origin):  # no line of the model tells why it fails
                        error.location = cause.location
                        error.notes += [f"a new trace at these sizes fails: {cause.message}", *cause.notes]
                    raise error from None
        return graph

    def again(self, sizes: Sizes) -> Graph:
        """Trace at these sizes. The graph has the model's variables of the first trace, since all sizes share them."""
        graph, builder = self._trace(sizes)
        here, there = (", ".join(f"{k}={n}" for k, n in each.items()) for each in (sizes, self.bound))
        _check_numbering(self.builder, builder, f"at {here}", f"at {there or 'other sizes'}")
        if extra := [k for k in graph.variables if k not in self.first.variables and not k.startswith(RESERVED)]:
            message = f"the model declares {listing(extra)} at {here}, but not at {there or 'other sizes'}"
            note = "declare them at every size, or give `dims` a size at which the model declares all of its variables"
            raise NotOneModelError(message, graph.variables[extra[0]].origin.location, [note])
        unused = {key: node for key, node in self.first.variables.items() if key not in graph.variables}
        weights = {**graph.weights, **{key: self.first.weights[key] for key in unused}}
        return dataclasses.replace(graph, nodes=(*unused.values(), *graph.nodes), weights=weights) if unused else graph

    def smallest_sizes(self, given: Sizes) -> dict[str, int]:
        """A size for each named dimension of the inputs: the given one, or else a small one that the model takes."""
        names = list(size_sources(self.builder.input_types))
        sizes = smallest_sizes(self.first.input_guards, {**self.bound, **given}, names)
        if sizes is None:
            rules = listing([str(guard) for guard in self.first.input_guards], 4)
            unsized = [name for name in names if name not in given]
            raise needs_dims(GraphcError(f"found no small sizes that keep the model's rules: {rules}"), unsized)
        return {name: sizes[name] for name in names}


def needs_dims(error: GraphcError, names: Sequence[str]) -> GraphcError:
    if names:
        flags, entries = " ".join(f"--dim {n}=<size>" for n in names), ", ".join(f"'{n}': <size>" for n in names)
        error.notes.append(f"pass {flags}, or dims={{{entries}}} in Python")
    return error


class Model:
    """What `gc.load` returns. It never changes: compiling and training work on copies."""

    def __init__(
        self,
        source: Source,
        dims: Sizes,
        seed: int,
        weights: Mapping[str, Lazy] | None,
        origin: str,
        strict: bool = True,
        complete: Callable[[Mapping[str, Lazy], Mapping[str, TensorType]], Mapping[str, Lazy]] = lambda given, _: given,
    ) -> None:
        """`complete` may add to the `weights`, given the types of those that the model needs."""
        if source.is_users_python:
            function = Repeatable(source.name, source.function, lambda function, b, _: named_outputs(b, function(b)))
            source = dataclasses.replace(source, function=function)
        self._source, self._seed = source, seed
        self._watched: tuple[str, ...] = ()
        self._weights: dict[str, Lazy] = {}
        self._widened: frozenset[str] = frozenset()  # 16-bit weights that are float32 since an adapter was merged in
        self.name = source.name
        self.dims = dict(dims)
        self._inference = self._traces(training=False)
        self.inputs: dict[str, TensorType] = dict(self._inference.builder.input_types)
        self.outputs: dict[str, TensorType] = _output_types(self._inference.first)
        graph = self._inference.first
        self._weights = {key: graph.weights[key] for key in graph.variables}
        self._seeded = weights is None and not source.has_weights and bool(self._weights)
        if weights is not None:
            optional = {key: self._weights[key].type for key in _caches(graph)}
            needed = {key: data.type for key, data in self._weights.items() if key not in optional}
            weights = complete(unwrapped(weights, needed, origin), needed)
            if model_keys(weights).keys() - needed.keys():
                optional |= self._training_keys()
            if not strict:
                weights, skipped = fitting(weights, needed, optional | needed)
                needed, optional = {}, optional | needed
                if any(skipped):
                    warnings.warn(f"some keys of {origin} were skipped; {skipped}", stacklevel=3)
            self._weights |= match_weights(weights, needed, optional, origin)

    def __repr__(self) -> str:
        return f"<graphc.Model {self.name}: {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> NoReturn:
        raise GraphcError(
            f"the model '{self.name}' cannot be pickled or sent to another process: "
            "send its source's path and its state_dict(), or a file from gc.export, and call gc.load there"
        )

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)  # nothing in it ever changes

    def state_dict(self) -> dict[str, Array]:
        """A copy of each weight, by key."""
        return self._source.as_state_dict({key: data.load().copy() for key, data in self._weights.items()})

    def apply(self, inputs: Value | Mapping[str, Value]) -> Outputs:
        """Use this model and its weights inside a builder function. A bare tensor is its first input."""
        given = {next(iter(self.inputs), ""): inputs} if isinstance(inputs, Value) else dict(inputs)
        require(given and all(isinstance(x, Value) for x in given.values()), "apply takes tensors by input name")
        for name in given.keys() - self.inputs.keys():
            raise unknown("input", name, self.inputs)
        b = builder_of(next(iter(given.values())))
        outer, b.stand_ins = b.stand_ins, given
        try:
            outputs = self._source.call(b)
        finally:
            b.stand_ins = outer
        b.weights |= _fitted(b.weights, {b.key(key): data for key, data in self._weights.items()})
        return outputs

    def watching(self, *layers: str) -> Model:
        """The model with the result of each of these layers as one more output. `gradients` can name it too."""
        model = copy.copy(self)
        model._watched = tuple(dict.fromkeys([*self._watched, *coerce(layers, tuple[str, ...], "the layers to watch")]))
        model._source = dataclasses.replace(self._source, loaded_by=None)
        model._inference = model._traces(training=False)
        model.outputs = _output_types(model._inference.first)
        return model

    # The rest is for the driver.

    def _saved_keys(self, types: Mapping[str, TensorType]) -> tuple[dict[str, TensorType], set[str]]:
        """Those of these variables that a state dict must hold, and its keys that only repeat another."""
        saved = self._source.as_state_dict(dict.fromkeys(types, np.empty(0))).keys()
        needed = saved - _caches(self._inference.first)
        return {key: type for key, type in types.items() if key in needed}, saved - types.keys()

    def _training_keys(self) -> dict[str, TensorType]:
        try:
            graph = self._traces(training=True).first
        except GraphcError:
            return {}  # a model may be for inference alone
        return {key: node.type for key, node in graph.variables.items()}

    def _with(self, weights: Mapping[str, Lazy]) -> Model:
        model = copy.copy(self)
        model._weights, model._seeded = self._weights | dict(weights), False
        model._source = dataclasses.replace(self._source, has_weights=False, loaded_by=None)
        return model

    def _sized(self, dims: Sizes) -> Model:
        model = copy.copy(self)
        model.dims = self.dims | dict(dims)
        return model

    def _batch_dim(self, traces: Traces | None = None) -> Dim | None:
        """Of the inputs' first axes, the one that the labels or the outputs have. A named one comes before a number."""
        traces = traces or self._inference
        inputs = traces.builder.input_types
        firsts = [type.shape[0] for name, type in inputs.items() if type.rank and name not in traces.first.weights]
        results = [inputs.get(LABEL), *self.outputs.values()]
        leading = [type.shape[0] for type in results if type and type.rank and type.shape[0] in firsts]
        return min([*leading, *firsts], key=lambda dim: not isinstance(dim, Sym), default=None)

    def _first_values(self, traces: Traces) -> dict[str, Lazy]:
        """The weights, with the variables that only this mode declares."""
        graph = traces.first
        return {key: graph.weights[key] for key in graph.variables if not key.startswith(RESERVED)} | self._weights

    def _weighted(self, graph: Graph) -> Graph:
        """A trace, with this model's weights in place of the initializers' values."""
        ours = {key: data for key, data in self._weights.items() if key in graph.variables}
        graph = with_wider_variables(graph, {key: data for key, data in ours.items() if key in self._widened})
        return dataclasses.replace(graph, weights={**graph.weights, **_fitted(graph.weights, ours)})

    def _finished(self, graph: Graph) -> Graph:
        """What a subclass makes of each trace."""
        return graph

    def _traces(
        self,
        training: bool,
        frozen: Sequence[str] = (),
        finish: Callable[[Builder, Outputs], Outputs] | None = None,
        for_file: bool = False,
        trainable: Sequence[str] | None = None,
    ) -> Traces:
        def trace(sizes: Sizes) -> tuple[Graph, Builder]:
            b = Builder(training, sizes, self._seed, frozen, trainable)
            b.from_python, b.given_dims, b.for_file = self._source.is_users_python, self.dims, for_file
            try:
                with tracing(b):
                    outputs = self._source.call(b)
                    outputs = finish(b, outputs) if finish else outputs
                for name, value in outputs.items():
                    clash = name in b.input_types and getattr(value.node.op, "key", None) != name
                    require(not clash, f"the output '{name}' has the name of an input")
            except GraphcError as error:
                if isinstance(error, UnknownSizeError):
                    error.batch = dim_names(type.shape[0] for type in b.input_types.values() if type.rank)
                raise (_at_users_line(error) if b.from_python else error) from None
            graph = b.finish(self.name, {name: x.node for name, x in (outputs | b.printed).items()}, b.metadata)
            return self._finished(with_watches(graph, self._watched)), b

        traces = Traces(trace, self.dims)
        if training:
            _check_numbering(self._inference.builder, traces.builder, "in training", "in inference")
        return traces


def _output_types(graph: Graph) -> dict[str, TensorType]:
    return {name: node.type for name, node in graph.outputs.items() if not name.startswith(PRINT)}


def _caches(graph: Graph) -> list[str]:
    """The states that inference fills as it goes, and the counters beside them. No file of weights holds these."""
    filled = [key for key, write in graph.updates.items() if isinstance(write.inputs[1].op, UpdateSlice)]
    counters = [key for key, write in graph.updates.items() if write.type.size == 1 and write.type.dtype.is_integer]
    return filled + counters if filled else []


def _fitted(declared: Mapping[str, Lazy], weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Those of `weights` that a trace declared, which must be in the same types."""
    found = {key: data for key, data in weights.items() if key in declared and not key.startswith(RESERVED)}
    for key, data in found.items():
        require(data.type == declared[key].type, f"'{key}' is {data.type}, but here it would be {declared[key].type}")
    return found


def _at_users_line(error: GraphcError) -> GraphcError:
    """Point the error at the innermost expression of the user's own code, columns included."""
    place, entry = None, error.__traceback__
    while entry:
        if is_user_frame(entry.tb_frame):
            place = frame_location(entry.tb_frame, entry.tb_lasti)
        entry = entry.tb_next
    if place and not (error.location and error.location.column):
        error.location = place
    return error


def _check_numbering(first: Builder, later: Builder, here: str, there: str) -> None:
    """A layer that only one mode or size has would shift the numbers of the others, and so swap their weights."""
    for scope, place in later.numbered.items():
        other = first.numbered.get(scope, place)
        if other != place and any(key.startswith(scope + ".") for key in later.declared):
            note = f"give it a name, or the one at {other}"
            raise NotOneModelError(f"'{scope}' is this layer {here}, and another {there}", place, [note])
