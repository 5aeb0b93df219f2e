"""Gives `graphc opt` a model's graph before any optimization."""

from graphc.frontend.model import Model, definition_of
from graphc.ir import Graph
from graphc.passes.pipelines import Pipeline


def read_graph(given: Model, training: bool) -> Graph:
    """Return the model's first trace with its weights. For inference, the `freeze` pass has run on it."""
    model = definition_of(given)
    if training:
        return model.weighted(model.traces(training=True).first)
    return Pipeline().apply(model.weighted(model.inference.first), "freeze")
