"""Defines what a program does where its ranks must act together, and does it for a single process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from graphc.driver.compiling.plans import Plans
from graphc.driver.stored.checkpoints import Checkpoint
from graphc.ir import Array, Lazy, TensorType
from graphc.plan.plan import Plan
from graphc.runtime.device import Slot

Feeds = dict[str, Array]
Tensors = Mapping[str, Lazy]
_ALONE = nullcontext()  # the context of work whose errors no other rank has to hear of


class Communicator:
    """Does what a program's ranks must do together.

    This class is for a single process, and `AmongRanks` overrides it.
    """

    rank, ranks = 0, 1

    @property
    def has_split_variables(self) -> bool:
        """Whether the ranks hold different parts of some variable, so that reading it takes all of them."""
        return False

    @property
    def defers_exchange(self) -> bool:
        """Whether a run that only accumulates leaves out the messages of its gradients."""
        return False

    def together(self) -> AbstractContextManager[None]:
        """Return a context in which a `GraphcError` on any rank is raised on all ranks."""
        return _ALONE

    def agree(self, settings: Mapping[str, object]) -> None:
        """Raise on every rank unless all have the same settings."""

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def least(self, number: int) -> int:
        """Return the least of all ranks' numbers."""
        return number

    def first(self, own: Any) -> Any:
        """Return rank 0's value, which must be plain JSON."""
        return own

    def all_have(self, error: BaseException) -> bool:
        """Say whether every rank is known to have failed with this error, so that they can still act together."""
        return True

    def begin_call(self, method: str, plans: Plans, feeds: Feeds, sharded: bool) -> tuple[Feeds, tuple[int, ...]]:
        """Return the whole batch's feeds, and each rank's number of rows, or an empty tuple for the usual shares.

        `method` names the call, "run" or "evaluate", and must be the same on all ranks. With `sharded`, `feeds` holds
        only this rank's rows. The usual shares are as even as can be, with the larger first.
        """
        return feeds, ()

    def check_messages(self, plan: Plan) -> None:
        """Raise unless all ranks' plans send the same messages."""

    def read_variable(self, key: str, slot: Slot) -> Lazy:
        """Return the whole of a variable, of which the slot may hold a part."""
        return slot.contents()

    def write_variable(self, key: str, slot: Slot, whole: Lazy) -> None:
        """Write this rank's part of a variable's whole value into its slot."""
        slot.fill(whole)

    def write_checkpoint(self, tensors: Tensors, write: Callable[[Tensors], None]) -> None:
        """Call `write` with the tensors, on rank 0 only."""
        write(tensors)

    def read_checkpoint(self, types: Mapping[str, TensorType], read: Callable[[], Checkpoint]) -> Checkpoint:
        """Return on every rank the checkpoint that `read` gives on rank 0. `types` lists its tensors."""
        return read()
