"""Disjoint sets."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Each item is alone until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """The item that stands for its group."""
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item], item = self._parents.get(parent, parent), parent
        return item

    def join(self, a: Item, b: Item) -> None:
        self._parents[self.find(b)] = self.find(a)
