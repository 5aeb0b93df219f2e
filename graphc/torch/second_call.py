"""Tells whether a second call of a module computes what the first did, by naming each tensor after its formula."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.utils._pytree import tree_leaves

from graphc.frontend.python_state import summary
from graphc.torch.private import summarize
from graphc.torch.tensors import shared_array
from graphc.torch.watching import Watching, memory_of, tensors_in, version_of

_PER_CALL = 1  # the bit of the inputs and of random numbers in `Formula.sources`
_LIKE_THE_SECOND = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # they read its type or shape alone


class Formula(NamedTuple):
    """Identifies how a tensor was computed."""

    number: int  # the same for equal formulas
    sources: int  # a bit for each weight that it depends on


class Formulas(Watching):
    """Gives each tensor of successive calls a formula, so that the calls can be compared.

    Each call has inputs and weights of its own, but what the first left in attributes stays.
    """

    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        super().__init__(weights)
        self._bits = [(x, 2 << index) for index, x in enumerate(weights)]
        self._numbers: dict[object, int] = {}
        self._made: dict[int, tuple[torch.Tensor, Formula]] = {}  # by id
        self._writes: dict[int, Formula] = {}  # the last write to each tensor's memory

    def begin_call(self, inputs: Iterable[torch.Tensor], is_step: bool) -> None:
        """Start a call on these inputs.

        A tensor that an earlier call computed from its inputs, from random numbers or from weights that change now gets
        a formula that matches no other. A weight changes if the last call wrote it, or with `is_step` if it requires a
        gradient.
        """
        changed = (bit for x, bit in self._bits if memory_of(x) in self._writes or (is_step and x.requires_grad))
        passing = _PER_CALL + sum(changed)
        for x in [x for x, _ in self._made.values() if self.of(x).sources & passing]:
            self._made[id(x)] = x, self._formula(("earlier", id(x)), 0)
        for x, bit in self._bits:
            self._made[id(x)] = x, self._formula(("weight", bit), bit)
            self._writes.pop(memory_of(x), None)
        for index, x in enumerate(inputs):
            self._made[id(x)] = x, self._formula(("input", index), _PER_CALL)

    def _formula(self, parts: object, sources: int) -> Formula:
        return Formula(self._numbers.setdefault(parts, len(self._numbers)), sources)

    def of(self, x: torch.Tensor) -> Formula:
        """Return the formula of a tensor's present value."""
        if id(x) not in self._made:
            self._made[id(x)] = x, self._formula(("constant", id(x) if is_fake(x) else _values(x)), 0)
        made, write = self._made[id(x)][1], self._writes.get(memory_of(x))
        return made if write is None else self._formula((made.number, write.number), made.sources | write.sources)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, operands = function.__name__, tensors_in((args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            given = args[1:], kwargs
        else:
            given = (args[:1] if name in _LIKE_THE_SECOND else args), kwargs
        parts = [self.of(x) if isinstance(x, torch.Tensor) else _plain(x) for x in tree_leaves(given)]
        versions, graph = [version_of(x) for x in operands], get_proxy_mode().tracer.graph
        last = next(reversed(graph.nodes))
        result = super()._call(function, args, kwargs)
        sources = 0
        while last is not next(reversed(graph.nodes)):
            last = last.next
            sources |= _PER_CALL * (torch.Tag.nondeterministic_seeded in getattr(last.target, "tags", ()))
        for part in parts:
            sources |= part.sources if isinstance(part, Formula) else 0
        call = self._formula((function, *kwargs, *parts), sources)
        for x, version in zip(operands, versions, strict=True):
            if version_of(x) != version:
                self._writes[memory_of(x)] = call
        for index, y in enumerate(tensors_in(result)):
            if not any(y is x for x in operands):
                self._made[id(y)] = y, self._formula((call.number, index), sources)
        return result


def _plain(x: Any) -> object:
    """Return a hashable summary of an argument that is no tensor."""
    if isinstance(x, slice):
        return _plain(x.start), _plain(x.stop), _plain(x.step)
    return summarize(x)


def _values(x: torch.Tensor) -> object:
    """Return a summary of a real tensor's values, which are read outside of the trace."""
    with unset_fake_temporarily(), disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        return summary(shared_array(x))
