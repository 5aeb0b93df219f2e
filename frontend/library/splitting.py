"""Handles the `split` argument that every library function takes, which says how ranks divide its operands.

A split holds one list for each operand, with one count of parts for each axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from graphc.ir import Value, Variable
from graphc.ir.attributes import coerce
from graphc.ir.split_request import SplitRequest
from graphc.support.errors import GraphcError, require

if TYPE_CHECKING:
    from graphc.frontend.builder import Builder

Counts = tuple[tuple[int, ...], ...]


def checked_counts(split: Any) -> Counts:
    """Return a user's `split` argument as tuples of counts, or raise an error that shows how to write one."""
    try:
        counts: Counts = coerce(split, Counts, "split")
    except GraphcError:
        note = "write one list for each operand and one count for each axis, as in [[2, 1], [4, 1]]; a scalar takes []"
        raise GraphcError(f"{split!r:.60} is not a split strategy", notes=[note]) from None
    require(
        counts and all(n >= 1 for each in counts for n in each),
        f"a split needs counts from 1, not {split!r:.60}",
    )
    return counts


def with_split(b: Builder, name: str, split: Any, arguments: Iterable[Any], call: Callable[[], Any]) -> Any:
    """Run `call` so that the nodes it emits carry this split request, check the split, and return the call's result.

    The split's entries stand for the tensor arguments, and then for the variables that the call declares. Entries may
    be left off the end. `name` names the library function in errors.
    """
    request, first, outer = SplitRequest(checked_counts(split)), len(b.nodes), b.request
    b.request = request
    try:
        result = call()
    finally:
        b.request = outer
    given = [x for each in arguments for x in (each if isinstance(each, tuple | list) else [each])]
    operands = [x.type for x in given if isinstance(x, Value)]
    operands += [node.type for node in b.nodes[first:] if isinstance(node.op, Variable)]
    notes = [f"its operands are {', '.join(map(str, operands))}"]
    # A number among an op's operands is a scalar, and needs no entry.
    request.counts = tuple(each for each in request.counts if each)
    request.operands = tuple(type for type in operands if type.rank)
    if len(request.counts) > len(request.operands):
        raise GraphcError(f"the split has too many entries for {name}", notes=notes)
    for counts, type in zip(request.counts, request.operands, strict=False):
        if len(counts) != type.rank:
            raise GraphcError(f"the split {list(counts)} needs one count for each axis of {type}", notes=notes)
        for axis, (count, dim) in enumerate(zip(counts, type.shape, strict=True)):
            require(not isinstance(dim, int) or dim % count == 0, f"{count} parts do not divide axis {axis} of {type}")
    return result
