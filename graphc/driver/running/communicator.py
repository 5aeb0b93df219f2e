"""What a program does where ranks would have to act together. This one is for a single process."""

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
    rank, ranks = 0, 1

    @property
    def has_split_variables(self) -> bool:
        return False

    @property
    def defers_exchange(self) -> bool:
        """Whether a run that only accumulates leaves out the messages of its gradients."""
        return False

    def together(self) -> AbstractContextManager[None]:
        """An error inside is raised on all ranks."""
        return _ALONE

    def agree(self, settings: Mapping[str, object]) -> None:
        """All ranks must have these settings."""

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def least(self, number: int) -> int:
        """Return the least of all ranks' numbers."""
        return number

    def first(self, own: Any) -> Any:
        """Return rank 0's value, which must be plain JSON."""
        return own

    def all_have(self, error: BaseException) -> bool:
        """Say whether every rank is known to have failed with this one, so that they can still act together."""
        return True

    def begin_call(self, method: str, plans: Plans, feeds: Feeds, sharded: bool) -> tuple[Feeds, tuple[int, ...]]:
        """The feeds of the whole batch, and each rank's rows where these are not the usual ones."""
        return feeds, ()

    def check_messages(self, plan: Plan) -> None:
        """All ranks' plans must send the same messages."""

    def read_variable(self, key: str, slot: Slot) -> Lazy:
        """The whole of a variable, of which the slot may hold a part."""
        return slot.contents()

    def write_variable(self, key: str, slot: Slot, whole: Lazy) -> None:
        slot.fill(whole)

    def write_checkpoint(self, tensors: Tensors, write: Callable[[Tensors], None]) -> None:
        write(tensors)

    def read_checkpoint(self, types: Mapping[str, TensorType], read: Callable[[], Checkpoint]) -> Checkpoint:
        return read()
