"""Defines guards: rules that the sizes of a run must keep, where an op's types alone do not prove them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from graphc.ir.dims import Dim, Factor, Sizes, at_most, bind_dim, dim_names, may_equal, terms_of
from graphc.ir.origin import NOWHERE, Origin
from graphc.support.errors import GraphcError

LARGEST_GUESS = 4096  # the largest size that is tried for a dimension that the user has not given


@dataclass(frozen=True)
class Guard:
    """A guard states that one dimension must equal another, or be at most another, in every run."""

    left: Dim
    relation: Literal["==", "<="]
    right: Dim
    reason: str = field(default="", compare=False)  # what goes wrong without it
    origin: Origin = field(default=NOWHERE, compare=False)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    @staticmethod
    def equal(a: Dim, b: Dim, reason: str) -> Guard:
        """Return the guard for `a == b`. A rule of the form `min(x, y) == x` is stated as `x <= y`."""
        for one, other in (a, b), (b, a):
            match list(terms_of(one).items()):  # a slice of a table gives min(T, 512) == T
                case [((Factor(_, "min", (x, y)),), 1)] if other in (x, y):
                    return Guard(other, "<=", y if other == x else x, reason)
        return Guard(a, "==", b, reason)

    @property
    def names(self) -> tuple[str, ...]:
        return dim_names([self.left, self.right])

    @property
    def always_holds(self) -> bool:
        """Say whether the guard is proven for every size. False does not mean that some size breaks it."""
        return self.left == self.right or (self.relation == "<=" and at_most(self.left, self.right))

    @property
    def never_holds(self) -> bool:
        """Say whether the guard is proven to fail at every size. False does not mean that some size keeps it."""
        return at_most(self.right + 1, self.left) if self.relation == "<=" else not may_equal(self.left, self.right)

    def bind(self, sizes: Sizes) -> Guard:
        return dataclasses.replace(self, left=bind_dim(self.left, sizes), right=bind_dim(self.right, sizes))

    def holds(self, sizes: Sizes) -> bool:
        left, right = bind_dim(self.left, sizes), bind_dim(self.right, sizes)
        return left == right if self.relation == "==" else left <= right

    def error(self, sizes: Sizes, owners: Mapping[str, str]) -> GraphcError:
        """Return the error for sizes that break this guard.

        `owners` maps each named dimension to the input that gives it its size, so that the message can name that input.
        """
        by_input: dict[str, list[str]] = {}
        for name in self.names:
            by_input.setdefault(owners.get(name, ""), []).append(f"{name}={sizes.get(name, name)}")
        given = " and ".join(
            f"the input '{key}' has {', '.join(each)}" if key else ", ".join(each) for key, each in by_input.items()
        )
        who = self.origin.scope or "the model"
        rule = f"{who} needs {self}, which here is {self.bind(sizes)}"
        return GraphcError(f"{given}, so {self.reason}", self.origin.location, [rule])


def smallest_sizes(guards: Sequence[Guard], given: Sizes, names: Iterable[str]) -> dict[str, int] | None:
    """Return the `given` sizes, with small sizes added for the other `names` at which the guards hold.

    Return None if the search, which goes up to `LARGEST_GUESS`, finds no such sizes. Guards on the `given` sizes alone
    are not checked.
    """
    unknown = [name for name in names if name not in given]
    guarded = [name for name in unknown if any(name in guard.names for guard in guards)]
    sizes = {**given, **{name: 1 for name in unknown if name not in guarded}}
    if not guarded:
        return sizes
    # A rule on an area has many solutions, of which the square is the natural one. So all start from one size.
    start = _with_least_size(guards, sizes, guarded)
    for name in guarded:
        others = {other: size for other, size in (start or sizes).items() if other != name}
        found = _with_least_size(guards, others, [name])
        if found is None:
            return None
        start, sizes = start and found, found
    return sizes


def _with_least_size(guards: Sequence[Guard], known: Sizes, names: Sequence[str]) -> dict[str, int] | None:
    """Return `known` with all `names` set to the least common size that keeps their guards, or None if none does.

    Sizes are tried up to `LARGEST_GUESS`. A guard that also involves a dimension of unknown size is left out.
    """
    decided = [guard for guard in guards if set(guard.names) <= {*known, *names} and set(guard.names) & set(names)]
    for size in range(1, LARGEST_GUESS + 1):
        sizes = {**known, **dict.fromkeys(names, size)}
        if all(guard.holds(sizes) for guard in decided):
            return sizes
    return None
