"""Writes a library's weights: a head that names the build, the constants, and then the variables' first values."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphc.ir import Constant, Graph, Lazy, Node, Weight
from graphc.ir.dims import round_up
from graphc.ir.lazy import PIECE_BYTES
from graphc.plan import Plan

MAGIC = "graphc weights 1"
ALIGNMENT = 64  # bytes, which is also the head's length
KEY_STEP = 0x9E3779B97F4A7C15  # an odd number whose multiples differ in many bits
Tensors = Mapping[str, Lazy]


@dataclass(frozen=True)
class WeightsFile:
    """Records where each tensor lies in a weights file, and the head and checksum by which a library knows the file."""

    constants: list[dict[Node, int]]  # the offsets, for each plan
    first_values: dict[str, int]  # by key. A variable of zeros has the offset 0, and no bytes
    settings: dict[str, int]  # the offsets of the inputs' defaults, by key
    constant_bytes: int  # with the head
    size: int
    head: str
    checksum: int

    @staticmethod
    def write(path: Path, plans: Iterable[Plan], variables: Tensors, settings: Tensors, frozen: Tensors) -> WeightsFile:
        """Write the plans' constants, the first values of variables and settings, and a checkpoint's frozen tensors.

        `variables`, `settings` and `frozen` go by key. A setting is an input that has a default, and a frozen tensor is
        one that a checkpoint holds but no run changes.
        """
        with path.open("w+b") as file:
            file.write(bytes(ALIGNMENT))
            writer = _Writer(file)
            constants = [{x: writer.add(_data(plan.graph, x)) for x in _constants_of(plan)} for plan in plans]
            constant_bytes = file.tell()
            first_values = {key: 0 if _is_zero(data) else writer.add(data) for key, data in variables.items()}
            first_values |= {key: writer.add(data) for key, data in frozen.items()}
            of_settings = {key: writer.add(data) for key, data in settings.items()}
            size, checksum = file.tell(), _checksum(file)
            head = (MAGIC + hashlib.sha256(b"".join(writer.offsets)).hexdigest())[:ALIGNMENT]
            file.seek(0)
            file.write(head.encode())
        return WeightsFile(constants, first_values, of_settings, constant_bytes, size, head, checksum)


class _Writer:
    """Appends tensors to a file, a part at a time.

    Tensors with equal bytes, such as a filter that two CPUs pack alike, are stored once.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.offsets = file, dict[bytes, int]()  # by the hash of the contents

    def add(self, data: Lazy) -> int:
        """Append the tensor unless the file has its bytes already, and return their offset."""
        start, digest = self._file.tell(), hashlib.sha256()
        for piece in data.byte_pieces():
            digest.update(piece)
            self._file.write(piece)
        offset = self.offsets.setdefault(digest.digest(), start)
        end = round_up(self._file.tell(), ALIGNMENT) if offset == start else start
        self._file.truncate(end)
        self._file.seek(end)
        return offset


def _constants_of(plan: Plan) -> list[Node]:
    return list(dict.fromkeys(x for node in plan.kernels for x in node.inputs if x.is_constant))


def _data(graph: Graph, node: Node) -> Lazy:
    if isinstance(node.op, Constant):
        return Lazy.of(node.op.evaluate())
    assert isinstance(node.op, Weight)
    return graph.weights[node.op.key]


def _is_zero(data: Lazy) -> bool:
    return not any(np.frombuffer(piece, np.uint8).any() for piece in data.byte_pieces())


def _checksum(file: BinaryIO) -> int:
    """Return the checksum of the file after its head, as `kernels.c` computes it.

    Any change that stays within one half of an 8-byte word changes the checksum.
    """
    total, place = 0, file.seek(ALIGNMENT) // 8
    while piece := file.read(PIECE_BYTES):
        words = np.frombuffer(piece, "<u8")
        x = words ^ np.arange(place, place := place + len(words), dtype=np.uint64) * np.uint64(KEY_STEP)
        total += int(((x & 0xFFFFFFFF) * (x >> 32) + (x << 32 | x >> 32)).sum())
    return total % 2**64
