"""A model with LoRA's adapters."""

from __future__ import annotations

import math

from graphc.frontend import init
from graphc.frontend.model import Model
from graphc.ir import Graph
from graphc.passes.train.lora import LoRA, adapters_for, with_adapters


class AdaptedModel(Model):
    """Its weights are the base model's and the adapters'. As B starts at zero, so does their effect."""

    def __init__(self, base: Model, lora: LoRA) -> None:
        vars(self).update(vars(base))
        self._base = base
        self._adapters = adapters_for(lora, base._inference.first, base._inference.builder.layers_of_weights)
        self._weights = dict(base._weights)
        for adapter in self._adapters.values():
            bound = 1 / math.sqrt(int(adapter.types[0].shape[1]))
            starts: list[init.Init] = [init.uniform(-bound, bound), 0]
            for key, type, start in zip(adapter.keys, adapter.types, starts, strict=True):
                self._weights[key] = init.first_value(start, key, type, self._seed)
        self._inference = self._traces(training=False)

    def _finished(self, graph: Graph) -> Graph:
        return with_adapters(graph, self._adapters, self._weights.__getitem__)

    def merged(self) -> Model:
        """The base model, with each adapter added to its weight."""
        weights = dict(self._weights)
        for key, adapter in self._adapters.items():
            weights[key] = adapter.merged(weights[key], *(weights.pop(each).load() for each in adapter.keys))
        model = self._base._with(weights)
        model._widened |= {key for key, each in self._adapters.items() if weights[key].type != each.weight}
        return model
