"""Defines the interface through which the driver, the commands and the PyTorch bridge use a model."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphc.frontend.builder import Builder, frame_location, is_user_frame, named_outputs
from graphc.frontend.library.losses import LABEL, LABELS, LOSS
from graphc.frontend.repeatable import Repeatable
from graphc.frontend.traces import Traces, check_numbering
from graphc.frontend.tracing import tracing
from graphc.frontend.watching import with_watches
from graphc.frontend.weights import fitting, match_weights, model_keys, unwrapped
from graphc.frontend.widening import with_wider_variables
from graphc.ir import Array, Dim, Graph, Lazy, Sizes, Sym, TensorType, Value
from graphc.ir.dims import dim_names
from graphc.ir.keys import PRINT, RESERVED
from graphc.ir.types import size_sources
from graphc.ops.update_slice import UpdateSlice
from graphc.support.commands import LoadArguments
from graphc.support.errors import GraphcError, UnknownSizeError, require

ModelFunction = Callable[[Builder], Any]
Outputs = dict[str, Value]
Rewrite = Callable[[Graph, bool], Graph]  # it takes a trace, and whether that trace is for training
Completion = Callable[[Mapping[str, Lazy], Mapping[str, TensorType]], Mapping[str, Lazy]]


def as_given(weights: Mapping[str, Lazy], needed: Mapping[str, TensorType]) -> Mapping[str, Lazy]:
    """Return the weights as they are. This is the `Completion` that adds nothing."""
    return weights


@dataclasses.dataclass(frozen=True)
class Source:
    """A source holds the function that emits a model's graph, and facts about where that function came from."""

    name: str
    function: ModelFunction
    path: str | None = None
    has_weights: bool = False  # its first values are real weights, and the model uses them
    files: tuple[str, ...] = ()  # every file that the model is read from
    loaded_by: LoadArguments | None = None  # None if the command line could not load it the same way
    header: Any = None  # an ONNX source without its nodes and weights
    is_users_python: bool = False
    is_pytorchs: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the options that a `.dsl` file was given
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # from the checkpoint that gave its weights
    as_state_dict: Callable[[dict[str, Array]], dict[str, Array]] = dict  # from the variables to what users get
    size_note: str | None = None  # what to do about a feed of another shape

    def call(self, b: Builder) -> Outputs:
        """Run the model's function on a builder, and return its outputs by name."""
        with b.called_by(user_code=self.is_users_python):
            return named_outputs(b, self.function(b))

    @property
    def folder(self) -> Path | None:
        """The folder that holds the model's file, or None if the model has no file, as with a builder function."""
        return None if self.path is None else Path(self.path).parent


class ModelDefinition:
    """A definition holds a model's source and weights, and traces the model. `definition_of` returns a `Model`'s
    definition.

    A definition never changes: each `with_...` method returns a new one. Only the front end uses what lies behind this
    interface.
    """

    def __init__(
        self,
        source: Source,
        dims: Sizes,
        seed: int,
        weights: Mapping[str, Lazy] | None,
        origin: str,
        strict: bool = True,
        complete: Completion = as_given,
    ) -> None:
        """Trace the model for inference, and match the given `weights` to its variables.

        With None for `weights`, the variables keep their first values. `origin` names the weights in messages. Without
        `strict`, keys that do not fit are skipped with a warning. `complete` may add to the weights, given the types of
        the weights that the model needs.
        """
        if source.is_users_python:
            function = Repeatable(source.name, source.function, lambda function, b, _: named_outputs(b, function(b)))
            source = dataclasses.replace(source, function=function)
        self.source, self.seed = source, seed
        self.watched: tuple[str, ...] = ()  # the layers whose results are outputs too
        self.rewrites: tuple[Rewrite, ...] = ()  # what quantizing does to each trace
        self.weights: dict[str, Lazy] = {}  # the value of each variable, by key
        self.widened: frozenset[str] = frozenset()  # 16-bit weights that are float32 since an adapter was merged in
        self.takes_labels = True  # false once inference has dropped the model's own loss
        self.name = source.name
        self.dims = dict(dims)  # the first sizes of those named dimensions that were given one
        self.inference = self.traces(training=False)
        self.inputs: dict[str, TensorType] = dict(self.inference.builder.input_types)
        self.outputs: dict[str, TensorType] = _output_types(self.inference.first)
        graph = self.inference.first
        self.weights = {key: graph.weights[key] for key in graph.variables}
        # Whether the weights come from the initializers alone.
        self.is_seeded = weights is None and not source.has_weights and bool(self.weights)
        if weights is not None:
            optional = {key: self.weights[key].type for key in _caches(graph)}
            needed = {key: data.type for key, data in self.weights.items() if key not in optional}
            weights = complete(unwrapped(weights, needed, origin), needed)
            if model_keys(weights).keys() - needed.keys():
                optional |= self._training_keys()
            if not strict:
                weights, skipped = fitting(weights, needed, optional | needed)
                needed, optional = {}, optional | needed
                if any(skipped):
                    warnings.warn(f"some keys of {origin} were skipped; {skipped}", stacklevel=4)
            self.weights |= match_weights(weights, needed, optional, origin)

    def saved_keys(self, types: Mapping[str, TensorType]) -> tuple[dict[str, TensorType], set[str]]:
        """Return the types of the variables among `types` that a state dict must hold, and the set of its alias keys.

        An alias key only repeats another weight, as the second name of a tied weight does.
        """
        saved = self.source.as_state_dict(dict.fromkeys(types, np.empty(0))).keys()
        needed = saved - _caches(self.inference.first)
        return {key: type for key, type in types.items() if key in needed}, saved - types.keys()

    def _training_keys(self) -> dict[str, TensorType]:
        """Return the type of each variable that the model declares in training, by key.

        If the model cannot be traced for training, the result is empty.
        """
        try:
            graph = self.traces(training=True).first
        except GraphcError:
            return {}  # a model may be for inference alone
        return {key: node.type for key, node in graph.variables.items()}

    def with_weights(self, weights: Mapping[str, Lazy], widened: Iterable[str] = ()) -> Self:
        """Return the model with new values for these weights. The keys in `widened` are float32 from now on."""
        model = copy.copy(self)
        model.weights, model.is_seeded = self.weights | dict(weights), False
        model.widened = self.widened.union(widened)
        model.source = dataclasses.replace(self.source, has_weights=False, loaded_by=None)
        return model

    def with_dims(self, dims: Sizes) -> Self:
        """Return the model with these first sizes for its named dimensions.

        The sizes of other dimensions stay, and the model is not traced again.
        """
        model = copy.copy(self)
        model.dims = self.dims | dict(dims)
        return model

    def with_seed(self, seed: int) -> Self:
        """Return the model with the same weights, and another seed for the random numbers of its later traces."""
        model = copy.copy(self)
        model.seed = seed
        return model

    def with_watches(self, layers: Iterable[str]) -> Self:
        """Return the model with the result of each of these layers as one more output."""
        model = copy.copy(self)
        model.watched = tuple(dict.fromkeys([*self.watched, *layers]))
        model.source = dataclasses.replace(self.source, loaded_by=None)
        model.inference = model.traces(training=False)
        model.outputs = _output_types(model.inference.first)
        return model

    @property
    def has_own_loss(self) -> bool:
        """Whether the model takes an input `labels` and returns an output `loss`, as a `transformers` model does."""
        return not self.takes_labels or (LABELS in self.inputs and LOSS in self.outputs)

    def taking_labels(self, takes: bool) -> Self:
        """Return the model with or without its own loss in inference.

        If `takes` is false, inference drops the output `loss`, and also the input `labels` unless something else reads
        it. A model that has no loss of its own, or no other output, is returned as it is.
        """
        if takes == self.takes_labels or not self.has_own_loss or (not takes and len(self.outputs) == 1):
            return self
        model = copy.copy(self)
        model.takes_labels, model.source = takes, dataclasses.replace(self.source, loaded_by=None)
        model.inference = model.traces(training=False)
        model.inputs, model.outputs = dict(model.inference.builder.input_types), _output_types(model.inference.first)
        return model

    def with_rewrite(self, rewrite: Rewrite, weights: Mapping[str, Lazy] | None = None) -> Self:
        """Return the model with `rewrite` applied to each trace, after its earlier rewrites.

        `rewrite` takes a trace and whether it is for training, and returns the new graph. `weights` holds the values of
        the variables that the rewrite declares, by key.
        """
        model = self.with_weights(weights or {})
        model.rewrites, model.widened = (*self.rewrites, rewrite), self.widened.difference(weights or ())
        model.inference = model.traces(training=False)
        return model

    def call_inside(self, b: Builder, inputs: dict[str, Value]) -> Outputs:
        """Trace the model, with its weights, as a part of the model that `b` builds, and return its outputs.

        The tensors in `inputs` stand for its inputs, by name, and each is removed from that dict as the model takes it.
        A model with a rewrite, such as a quantized one, is an error.
        """
        require(not self.rewrites, f"a quantized {self.name} cannot be a part of another model: quantize the whole")
        outer, b.stand_ins = b.stand_ins, inputs
        try:
            outputs = self.source.call(b)
        finally:
            b.stand_ins = outer
        b.weights |= _fitted(b.weights, {b.key(key): data for key, data in self.weights.items()})
        return outputs

    def batch_dim(self, traces: Traces | None = None) -> Dim | None:
        """Return the model's batch dimension, which is the first axis of an input, or None if no input has an axis.

        A named dimension is preferred to a number, and then a dimension that also leads the labels or an output. Inputs
        with defaults do not count. The inputs are those of `traces`, by default those of inference.
        """
        traces = traces or self.inference
        inputs = traces.builder.input_types
        firsts = [type.shape[0] for name, type in inputs.items() if type.rank and name not in traces.first.weights]
        results = [inputs.get(LABEL), *self.outputs.values()]
        leading = [type.shape[0] for type in results if type and type.rank and type.shape[0] in firsts]
        return min([*leading, *firsts], key=lambda dim: not isinstance(dim, Sym), default=None)

    def first_values(self, traces: Traces) -> dict[str, Lazy]:
        """Return the model's weights, plus the first values of the variables that only the mode of `traces`
        declares.
        """
        graph = traces.first
        return {key: graph.weights[key] for key in graph.variables if not key.startswith(RESERVED)} | self.weights

    def weighted(self, graph: Graph) -> Graph:
        """Return a trace with this model's weights in place of the first values that it declares for its variables."""
        ours = {key: data for key, data in self.weights.items() if key in graph.variables}
        graph = with_wider_variables(graph, {key: data for key, data in ours.items() if key in self.widened})
        return dataclasses.replace(graph, weights={**graph.weights, **_fitted(graph.weights, ours)})

    def _finished(self, graph: Graph, training: bool) -> Graph:
        """Return the final form of a graph that was just traced. A subclass overrides this to change each trace."""
        return graph

    def traces(
        self,
        training: bool,
        frozen: Sequence[str] = (),
        finish: Callable[[Builder, Outputs], Outputs] | None = None,
        for_file: bool = False,
        trainable: Sequence[str] | None = None,
        eval_mode: bool = False,
    ) -> Traces:
        """Trace the model anew in one mode. `finish` may change each trace's outputs, as by adding a loss.

        Training leaves alone the keys that match a pattern in `frozen` and, unless `trainable` is None, those that
        match none in `trainable`. With `for_file`, the traces are for a portable file, and keep an ONNX source's nodes
        where they can. With `eval_mode`, the layers of a trace for training act as in inference.
        """

        def trace(sizes: Sizes) -> tuple[Graph, Builder]:
            b = Builder(training, sizes, self.seed, frozen, trainable)
            b.training &= not eval_mode
            b.from_python, b.given_dims, b.for_file = self.source.is_users_python, self.dims, for_file
            b.for_file &= not self.rewrites  # a rewrite must find graphc's own ops
            try:
                with tracing(b):
                    outputs = self.source.call(b)
                    outputs = finish(b, outputs) if finish else outputs
                for name, value in outputs.items():
                    clash = name in b.input_types and getattr(value.node.op, "key", None) != name
                    require(not clash, f"the output '{name}' has the name of an input")
            except GraphcError as error:
                if isinstance(error, UnknownSizeError):
                    error.batch = dim_names(type.shape[0] for type in b.input_types.values() if type.rank)
                raise (_at_users_line(error) if b.from_python else error) from None
            graph = b.finish(self.name, {name: x.node for name, x in (outputs | b.printed).items()}, b.metadata)
            if not (self.takes_labels or training or finish):
                graph = _without_loss(graph, b)
            for rewrite in self.rewrites:
                graph = rewrite(graph, training)
                b.input_types |= {key: x.type for key, x in graph.inputs.items() if key not in b.input_types}
            return self._finished(with_watches(graph, self.watched), training), b

        traces = Traces(trace, self.dims)
        if training:
            check_numbering(self.inference.builder, traces.builder, "in training", "in inference")
        return traces


def _without_loss(graph: Graph, b: Builder) -> Graph:
    """Return a trace without its output `loss`, and without the input `labels` unless something else needs that.

    If the input is dropped, it is also removed from the `input_types` of the trace's builder `b`.
    """
    graph = dataclasses.replace(graph, outputs={name: y for name, y in graph.outputs.items() if name != LOSS})
    labelled = {graph.inputs[LABELS]}
    for node in graph.nodes:
        labelled.update([] if labelled.isdisjoint(graph.needs(node)) else [node])
    others = {name: type for name, type in b.input_types.items() if name != LABELS}
    if not labelled.isdisjoint(graph.roots):
        return graph
    b.input_types, known = others, size_sources(others).keys()
    nodes = tuple(node for node in graph.nodes if node not in labelled)
    kept = {*known, *(name for node in nodes for name in node.op.found_dims())}
    nodes = tuple(node for node in nodes if kept.issuperset(node.dim_names))
    return dataclasses.replace(
        graph, nodes=nodes, guards=tuple(each for each in graph.guards if kept.issuperset(each.names))
    )


def _output_types(graph: Graph) -> dict[str, TensorType]:
    return {name: node.type for name, node in graph.outputs.items() if not name.startswith(PRINT)}


def _caches(graph: Graph) -> list[str]:
    """Return the keys of the states that inference fills as it goes, such as a key-value cache, and of their counters.

    No file of weights holds these states.
    """
    filled = [key for key, write in graph.updates.items() if isinstance(write.inputs[1].op, UpdateSlice)]
    counters = [key for key, write in graph.updates.items() if write.type.size == 1 and write.type.dtype.is_integer]
    return filled + counters if filled else []


def _fitted(declared: Mapping[str, Lazy], weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Return the entries of `weights` that a trace declared. A weight of another type than declared is an error."""
    found = {key: data for key, data in weights.items() if key in declared and not key.startswith(RESERVED)}
    for key, data in found.items():
        require(data.type == declared[key].type, f"'{key}' is {data.type}, but here it would be {declared[key].type}")
    return found


def _at_users_line(error: GraphcError) -> GraphcError:
    """Point the error at the innermost expression of the user's own code in its traceback, and return the error.

    An error that already has a location with a column keeps it.
    """
    place, entry = None, error.__traceback__
    while entry:
        if is_user_frame(entry.tb_frame):
            place = frame_location(entry.tb_frame, entry.tb_lasti)
        entry = entry.tb_next
    if place and not (error.location and error.location.column):
        error.location = place
    return error
