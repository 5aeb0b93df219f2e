"""Traces one mode of a model, once or for each size."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from graphc.frontend.builder import Builder, NotOneModelError
from graphc.ir import Graph, Sizes
from graphc.ir.guards import smallest_sizes
from graphc.ir.keys import RESERVED
from graphc.ir.types import size_sources
from graphc.support.errors import GraphcError, UnknownSizeError, listing


class Traces:
    """This holds the traces of a model in one mode, training or inference, with as few dimensions bound as possible.

    Most models are traced once. A model that needs a size as a number is traced again for each value of that size.
    `first` is the first graph that could be traced, `builder` is its builder, and `bound` holds the sizes that it
    needed.

    `trace` traces the model with the given sizes bound, and the others open. A size that is needed as a number comes
    from `dims`, and a batch size that `dims` lacks is 1. Any other missing size is an error.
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
        """Say whether `first` is the graph for these sizes."""
        same_numbers = all(sizes.get(name, size) == size for name, size in self.bound.items())
        return same_numbers and all(sizes.values()) and all(guard.holds(sizes) for guard in self.first.input_guards)

    def at(self, sizes: Sizes) -> Graph:
        """Return the graph for these sizes. It is `first` where that graph fits them, and otherwise a new trace.

        Sizes that break a guard are tried in a new trace too. If that fails, the guard's error is raised.
        """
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
        """Trace the model anew at these sizes.

        All sizes share their variables, so the graph gets every variable of the first trace, and may declare no other.
        """
        graph, builder = self._trace(sizes)
        here, there = (", ".join(f"{k}={n}" for k, n in each.items()) for each in (sizes, self.bound))
        check_numbering(self.builder, builder, f"at {here}", f"at {there or 'other sizes'}")
        if extra := [k for k in graph.variables if k not in self.first.variables and not k.startswith(RESERVED)]:
            message = f"the model declares {listing(extra)} at {here}, but not at {there or 'other sizes'}"
            note = "declare them at every size, or give `dims` a size at which the model declares all of its variables"
            raise NotOneModelError(message, graph.variables[extra[0]].origin.location, [note])
        unused = {key: node for key, node in self.first.variables.items() if key not in graph.variables}
        weights = {**graph.weights, **{key: self.first.weights[key] for key in unused}}
        return dataclasses.replace(graph, nodes=(*unused.values(), *graph.nodes), weights=weights) if unused else graph

    def smallest_sizes(self, given: Sizes) -> dict[str, int]:
        """Return a size for each named dimension of the inputs: the given one, or a small one that the model takes.

        It is an error if no small sizes are found that keep the model's guards.
        """
        names = list(size_sources(self.builder.input_types))
        sizes = smallest_sizes(self.first.input_guards, {**self.bound, **given}, names)
        if sizes is None:
            rules = listing([str(guard) for guard in self.first.input_guards], 4)
            unsized = [name for name in names if name not in given]
            raise needs_dims(GraphcError(f"found no small sizes that keep the model's rules: {rules}"), unsized)
        return {name: sizes[name] for name in names}


def needs_dims(error: GraphcError, names: Sequence[str]) -> GraphcError:
    """Add to an error a note on how to give sizes for these named dimensions, and return the error."""
    if names:
        flags, entries = " ".join(f"--dim {n}=<size>" for n in names), ", ".join(f"'{n}': <size>" for n in names)
        error.notes.append(f"pass {flags}, or dims={{{entries}}} in Python")
    return error


def check_numbering(first: Builder, later: Builder, here: str, there: str) -> None:
    """Refuse an unnamed layer that only one mode or size has, since it would shift other layers' numbers and swap their
    weights.

    `here` and `there` describe the `later` and the `first` trace in the message.
    """
    for scope, place in later.numbered.items():
        other = first.numbered.get(scope, place)
        if other != place and any(key.startswith(scope + ".") for key in later.declared):
            note = f"give it a name, or the one at {other}"
            raise NotOneModelError(f"'{scope}' is this layer {here}, and another {there}", place, [note])
