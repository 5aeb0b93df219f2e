"""Defines `Model`, the public face of a `ModelDefinition`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from graphc.frontend.builder import builder_of
from graphc.frontend.definition import Completion, ModelDefinition, Outputs, Source, as_given
from graphc.ir import Array, Lazy, Sizes, TensorType, Value
from graphc.ir.attributes import coerce
from graphc.ops.gradient_marks import StopGradient
from graphc.support.errors import GraphcError, require, unknown


class Model:
    """A network with its weights, as `gc.load` returns it. It never changes: compiling and training work on copies.

    `inputs` and `outputs` map names to types.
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
        self._define(ModelDefinition(source, dims, seed, weights, origin, strict, complete))

    def _define(self, definition: ModelDefinition) -> None:
        self._definition = definition
        self.name = definition.name
        self.dims: dict[str, int] = dict(definition.dims)
        self.inputs: dict[str, TensorType] = dict(definition.inputs)
        self.outputs: dict[str, TensorType] = dict(definition.outputs)

    def __repr__(self) -> str:
        return f"<graphc.Model {self.name}: {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> NoReturn:
        raise GraphcError(
            f"the model '{self.name}' cannot be pickled or sent to another process: "
            "send its source's path and its state_dict(), or a file from gc.export, and call gc.load there"
        )

    def __copy__(self) -> Model:
        return model_with(self._definition)

    def __deepcopy__(self, memo: object) -> Model:
        return model_with(self._definition)  # nothing in it ever changes

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of each weight, by key."""
        weights = {key: data.load().copy() for key, data in self._definition.weights.items()}
        return self._definition.source.as_state_dict(weights)

    def apply(self, inputs: Value | Mapping[str, Value], *, inference: bool = False) -> Outputs:
        """Use this model and its weights inside a builder function, with its keys under the builder's scope.

        In a training step it trains like the rest, with its dropout and with the batch's statistics.

        Args:
            inputs: A tensor for each input, by name. A bare tensor is the first input.
            inference: Run it as in inference even in a step, as for a teacher: its weights and statistics stay as they
                are, it drops nothing, and no gradient passes through it.

        Returns:
            Its outputs by name.
        """
        given = {next(iter(self.inputs), ""): inputs} if isinstance(inputs, Value) else dict(inputs)
        require(given and all(isinstance(x, Value) for x in given.values()), "apply takes tensors by input name")
        for name in given.keys() - self.inputs.keys():
            raise unknown("input", name, self.inputs)
        b = builder_of(next(iter(given.values())))
        if not (coerce(inference, bool, "inference") and b.is_step):
            return self._definition.call_inside(b, given)
        with b.as_in_inference():
            outputs = self._definition.call_inside(b, given)
        return {name: StopGradient()(y) if y.dtype.is_float else y for name, y in outputs.items()}

    def watching(self, *layers: str) -> Model:
        """Return the model with the result of each of these layers as one more output. `gradients` can name it too."""
        return model_with(self._definition.with_watches(coerce(layers, tuple[str, ...], "the layers to watch")))


def definition_of(model: Model) -> ModelDefinition:
    """Return a model's definition, through which the rest of graphc uses it. Anything but a `Model` is an error."""
    if not isinstance(model, Model):
        raise GraphcError(f"expected a model from gc.load or gc.from_torch, not {model!r:.60}")
    return model._definition


def model_with(definition: ModelDefinition) -> Model:
    """Wrap a definition in the `Model` that users get."""
    model = object.__new__(Model)
    model._define(definition)
    return model


def with_dims(model: Model, dims: Sizes) -> Model:
    """Return the model with these first sizes for its named dimensions."""
    return model_with(definition_of(model).with_dims(dims))
