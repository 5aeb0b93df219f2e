"""A model's graph before any optimization, for `graphc opt`."""

from graphc.frontend.model import Model
from graphc.ir import Graph
from graphc.passes.pipelines import Pipeline


def read_graph(model: Model, training: bool) -> Graph:
    if training:
        return model._weighted(model._traces(training=True).first)
    return Pipeline().apply(model._weighted(model._inference.first), "freeze")
