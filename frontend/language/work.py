"""Counts the work of elaborating a model, and foresees when a loop will exceed a limit.

The forecast counts only sure work: what a loop turn does outside any branch, and outside inner loops whose length may
change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphc import limits

LIMITS = {
    "statements and loop turns to unroll": limits.STEPS,
    "operations at compile time": limits.OPERATIONS,
    "nodes in the unrolled model": limits.NODES,
}
STEPS, OPERATIONS, _ = LIMITS
# A loop is taken to go on as it is after this many equal turns, which together took this share of a limit.
LEAST_TURNS, LEAST_SHARE = 4, 0.01
Counts = tuple[int, ...]  # in the order of LIMITS


class Work:
    """This counts the statements, operations and nodes of one trace, and raises `LimitError` when they are too many."""

    def __init__(self, count_nodes: Callable[[], int]) -> None:
        self._count_nodes = count_nodes
        self._steps = self._operations = self._skipped_nodes = 0
        self._unsure: Counts = (0, 0, 0)
        self._repeats = 1  # how often the code that runs now is sure to run, this time included

    def step(self) -> None:
        """Count one statement or loop turn."""
        self._steps += 1
        limits.check(self._steps, limits.STEPS, STEPS)

    def operate(self, count: int) -> None:
        """Count this many compile-time operations."""
        self._operations += count
        limits.check(self._operations, limits.OPERATIONS, OPERATIONS)

    def total(self) -> Counts:
        return self._steps, self._operations, self._count_nodes() + self._skipped_nodes

    def since(self, before: Counts) -> Counts:
        return _less(self.total(), before)

    def share_used(self) -> float:
        """Return the share that has been used of the limit that is nearest to being reached."""
        return max(count / most for count, most in zip(self.total(), LIMITS.values(), strict=True))

    def skip(self, counts: Counts) -> None:
        """Count work without doing it, and raise `LimitError` if the total then exceeds a limit.

        `counts` holds the numbers of statements, operations and nodes, as `since` returns them.
        """
        with self.unsure():
            self._steps += counts[0]
            self._operations += counts[1]
            self._skipped_nodes += counts[2]
        for count, (what, most) in zip(self.total(), LIMITS.items(), strict=True):
            limits.check(count, most, what)

    @contextmanager
    def unsure(self) -> Iterator[None]:
        """Leave the block's work out of the forecast, since another turn of the enclosing loops may not do it."""
        sure, repeats, self._repeats = self.since(self._unsure), self._repeats, 1
        try:
            yield
        finally:
            self._unsure, self._repeats = self.since(sure), repeats

    def turns(self, items: Sequence[Any], may_end_early: bool) -> Iterator[Any]:
        """Yield a loop's items, and raise `LimitError` early if its turns cost the same and the rest would exceed a
        limit.

        `may_end_early` says that the loop's body may return, so that its remaining turns are not foreseen.
        """
        outer, before, equal_turns = self._repeats, self.since(self._unsure), 0
        last_turn: Counts = ()
        for index, item in enumerate(items):
            left = outer * len(items) - index  # of this loop's turns, in all the runs of it that are sure
            self._repeats = 1 if may_end_early else left
            self.step()
            yield item
            now = self.since(self._unsure)
            turn, before = _less(now, before), now
            last_turn, equal_turns = turn, equal_turns + 1 if turn == last_turn else 1
            if equal_turns >= LEAST_TURNS and equal_turns.bit_count() == 1 and not may_end_early:
                self._foresee(turn, equal_turns, left - 1)
        self._repeats = outer

    def _foresee(self, turn: Counts, done: int, left: int) -> None:
        """Raise `LimitError` if `left` more turns that each cost `turn` would exceed a limit.

        Nothing is foreseen until the `done` equal turns have used `LEAST_SHARE` of a limit.
        """
        shares = [count / most for count, most in zip(turn, LIMITS.values(), strict=True)]
        if done * max(shares) >= LEAST_SHARE:
            rows = sorted(zip(shares, turn, self.total(), LIMITS.items(), strict=True), reverse=True)
            for _, count, total, (what, most) in rows:  # the limit that would be reached first is named
                limits.check(total + left * count, most, what)


def _less(a: Counts, b: Counts) -> Counts:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


class Facts:
    """This holds what a statement's text tells before it runs: whether it may return, and the names it reads
    and sets.
    """

    def __init__(self, tree: Any) -> None:
        parts = list(tree.iter_subtrees())
        self.may_return = any(part.data == "return_" for part in parts)
        self.reads = {str(part.children[0]) for part in parts if part.data == "name"}
        self.sets = {str(name) for part in parts if part.data == "targets" for name in part.children}
        self.sets |= {str(part.children[0]) for part in parts if part.data in ("augment", "parameter")}
