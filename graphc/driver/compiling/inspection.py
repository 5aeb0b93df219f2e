"""A model's graph before any optimization, for `graphc opt`."""

from graphc.frontend.model import Model, definition_of
from graphc.ir import Graph
from graphc.passes.pipelines import Pipeline


def read_graph(given: Model, training: bool) -> Graph:
    model = definition_of(given)
    if training:
        return model.weighted(model.traces(training=True).first)
    return Pipeline().apply(model.weighted(model.inference.first), "freeze")
