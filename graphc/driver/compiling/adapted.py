"""A model with LoRA's adapters."""

from __future__ import annotations

import math

from graphc.frontend.definition import ModelDefinition
from graphc.frontend.first_values import Init, first_value
from graphc.frontend.library import init
from graphc.ir import Graph
from graphc.passes.train.lora import LoRA, adapters_for, with_adapters


class AdaptedModel(ModelDefinition):
    """Its weights are the base model's and the adapters'. As B starts at zero, so does their effect."""

    def __init__(self, base: ModelDefinition, lora: LoRA) -> None:
        vars(self).update(vars(base))
        self._base = base
        self._adapters = adapters_for(lora, base.inference.first, base.inference.builder.layers_of_weights)
        self.weights = dict(base.weights)
        for adapter in self._adapters.values():
            bound = 1 / math.sqrt(int(adapter.types[0].shape[1]))
            starts: list[Init] = [init.uniform(-bound, bound), 0]
            for key, type, start in zip(adapter.keys, adapter.types, starts, strict=True):
                self.weights[key] = first_value(start, key, type, self.seed)
        self.inference = self.traces(training=False)

    def _finished(self, graph: Graph) -> Graph:
        return with_adapters(graph, self._adapters, self.weights.__getitem__)

    def merged(self) -> ModelDefinition:
        """Return the base model, with each adapter added to its weight."""
        weights = dict(self.weights)
        for key, adapter in self._adapters.items():
            weights[key] = adapter.merged(weights[key], *(weights.pop(each).load() for each in adapter.keys))
        widened = [key for key, each in self._adapters.items() if weights[key].type != each.weight]
        return self._base.with_weights(weights, widened)
