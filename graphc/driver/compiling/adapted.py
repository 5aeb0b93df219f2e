"""Adds LoRA's adapters to a model, and merges them back into its weights."""

from __future__ import annotations

import math

from graphc.frontend.definition import ModelDefinition
from graphc.frontend.first_values import Init, first_value
from graphc.frontend.library import init
from graphc.ir import Graph
from graphc.ops.quantization import quantized_weights
from graphc.passes.train.lora import LoRA, adapters_for, with_adapters, with_gradients_through_rounding


class AdaptedModel(ModelDefinition):
    """Defines a model with LoRA's adapters.

    Its weights are the base model's and the adapters' matrices A and B. As B starts at zero, the adapters have no
    effect at first.
    """

    def __init__(self, base: ModelDefinition, lora: LoRA) -> None:
        vars(self).update(vars(base))
        self._base = base
        self.adapters = adapters_for(lora, base.inference.first, base.inference.builder.layers_of_weights)
        self.weights = dict(base.weights)
        for adapter in self.adapters.values():
            bound = 1 / math.sqrt(int(adapter.types[0].shape[1]))
            starts: list[Init] = [init.uniform(-bound, bound), 0]
            for key, type, start in zip(adapter.keys, adapter.types, starts, strict=True):
                self.weights[key] = first_value(start, key, type, self.seed)
        self.inference = self.traces(training=False)

    def _finished(self, graph: Graph, training: bool) -> Graph:
        graph = with_gradients_through_rounding(graph) if training else graph
        return with_adapters(graph, self.adapters, self.weights.__getitem__)

    def merged(self) -> ModelDefinition:
        """Return the base model, with each adapter added to its weight.

        The adapter of a quantized weight stays beside it.
        """
        weights, quantized = dict(self.weights), quantized_weights(self._base.inference.first)
        apart = {key: adapter for key, adapter in self.adapters.items() if key in quantized}
        merged = {key: adapter for key, adapter in self.adapters.items() if key not in quantized}
        for key, adapter in merged.items():
            weights[key] = adapter.merged(weights[key], *(weights.pop(each).load() for each in adapter.keys))
        model = self._base.with_weights(weights, [key for key, x in merged.items() if weights[key].type != x.weight])
        if not apart:
            return model
        return model.with_rewrite(lambda graph, _: with_adapters(graph, apart, weights.__getitem__, trainable=False))
