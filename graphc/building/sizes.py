"""Describes the sizes that a library takes: some are fixed, and the caller gives the others, each up to a bound."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphc.ir import Dim, Guard, Sizes
from graphc.ir.dims import Factor, bind_dim, terms_of
from graphc.ir.guards import smallest_sizes
from graphc.plan import Plan
from graphc.plan.verify import SizeRange
from graphc.support.errors import GraphcError, listing

Interval = tuple[int, int]  # with both ends


@dataclass(frozen=True)
class LibrarySizes:
    """Holds a library's fixed sizes and the bounds of its open ones. An open size may be from 1 to its bound."""

    fixed: Sizes
    bounds: Mapping[str, int]  # in the order in which the model's inputs have them

    def bind(self, dim: Dim) -> Dim:
        """Return the dimension with only open sizes left in it."""
        return bind_dim(dim, self.fixed)

    def at_bounds(self, dim: Dim) -> int:
        return int(bind_dim(dim, {**self.fixed, **self.bounds}))

    def highest(self, dim: Dim) -> int:
        """Return an upper bound of the dimension over all open sizes. It may exceed the value at the bounds."""
        return self._interval(self.bind(dim))[1]

    def rules_of(self, plan: Plan, guards: Iterable[Guard]) -> list[Guard]:
        """Return the rules that a run must check its sizes against: the model's guards and those of the plan's range.

        A rule that holds at all sizes within the bounds is left out. A plan with a value that outgrows its room at the
        smallest sizes is an error.
        """
        rules = [guard.bind(self.fixed) for guard in (*guards, *SizeRange(plan.graph).rules())]
        if smallest := smallest_sizes([rule for rule in rules if rule.origin.location], {}, self.bounds):
            self._refuse_shrinking_values(plan, {**self.fixed, **smallest})
        return [rule for rule in dict.fromkeys(rules) if not self._always_holds(rule)]

    def _refuse_shrinking_values(self, plan: Plan, smallest: Sizes) -> None:
        """Refuse a plan with a value that is larger at the smallest sizes than the room that the plan gives it."""
        for node in plan.graph.nodes:
            if not node.type.is_static and node.type.bind(smallest).nbytes > plan.graph.nbytes(node):
                names = listing([name for name in node.dim_names if name in self.bounds])
                message = f"{node.describe()} gives {node.type}, which shrinks as {names} grows"
                raise GraphcError(f"{message}, so no one plan holds all sizes", notes=["build for fixed sizes"])

    def _always_holds(self, rule: Guard) -> bool:
        low, high = self._interval(rule.right - rule.left)
        return low >= 0 and (rule.relation == "<=" or high == 0)

    def _interval(self, dim: Dim) -> Interval:
        """Return a lower and an upper bound of the dimension over all open sizes, by interval arithmetic."""
        low = high = 0
        for term, coefficient in terms_of(dim).items():
            ends = [coefficient]
            for factor in term:
                ends = [a * b for a in (min(ends), max(ends)) for b in self._factor_interval(factor)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _factor_interval(self, factor: Factor) -> Interval:
        if factor.kind == "name":
            return 1, self.bounds[factor.text]
        (a, b), (c, d) = map(self._interval, factor.operands)
        if factor.kind != "//":
            pick = min if factor.kind == "min" else max
            return pick(a, c), pick(b, d)
        if c < 1:  # no quotient is larger than its dividend
            return -max(-a, b), max(-a, b)
        return min(a // c, a // d), max(b // c, b // d)
