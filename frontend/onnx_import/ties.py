"""Finds tied weights, which are one tensor in the model but which a PyTorch exporter stored more than once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from graphc.frontend.onnx_import.exporters import has_made_up_name, module_of
from graphc.ir import Array, Lazy


class Tie(NamedTuple):
    """A tie says that a tensor is the tensor `source`, either transposed or reshaped."""

    source: str
    transposed: bool = False


def is_uniform(data: Lazy) -> bool:
    """Say whether all elements are equal, as are the ones and zeros that many layers start from."""
    first = next(data.pieces(1)).ravel()[:1]
    return all((piece == first).all() for piece in data.pieces())


def distinct_rows(data: Lazy) -> tuple[Lazy, Array] | None:
    """Return the distinct rows of a tensor and the indices that put it together again, or None if no row repeats.

    A tensor of equal values gives None too, since it does not tell which of its rows were the same row.
    """
    if data.type.rank < 2 or is_uniform(data):
        return None
    whole = data.load()
    rows = whole.reshape(-1, whole.shape[-1])
    _, first, indices = np.unique(np.ascontiguousarray(rows).view(np.uint8), True, True, axis=0)
    return (Lazy.of(rows[first]), indices.reshape(whole.shape[:-1])) if len(first) < len(rows) else None


def tie_between(copy: Lazy, source: Lazy, name: str) -> Tie | None:
    """Return how `copy` repeats the tensor `source` of this name, or None if it does not."""
    if (copy.type.size, copy.type.dtype) != (source.type.size, source.type.dtype):
        return None
    whole = source.load()
    if copy.type.rank == 2 and copy.type.shape[::-1] == source.type.shape and np.array_equal(copy.load().T, whole):
        return Tie(name, transposed=True)
    return Tie(name) if np.array_equal(copy.load().ravel(), whole.ravel()) else None


def transposed_copies(tensors: Mapping[str, Lazy]) -> dict[str, Tie]:
    """Return a tie for each matrix with a made-up name that is another matrix transposed, such as a head tied to an
    embedding.
    """
    alike = defaultdict(list)
    for name, data in tensors.items():
        if data.type.rank == 2 and data.type.size:
            alike[frozenset(data.type.shape), next(data.pieces(1)).ravel()[:1].tobytes()].append(name)
    ties: dict[str, Tie] = {}
    for names in alike.values():
        if len(names) > 1 and any(map(has_made_up_name, names)):
            first, *others = sorted(names, key=has_made_up_name)
            for name in filter(has_made_up_name, others):
                tie = tie_between(tensors[name], tensors[first], first)
                if tie and tie.transposed and not is_uniform(tensors[name]):
                    ties[name] = tie
    return ties


def repeated_copies(
    nodes: Sequence[onnx.NodeProto], copies: Mapping[str, str], tensors: Mapping[str, Lazy]
) -> tuple[dict[str, Tie], set[str]]:
    """Return the ties among the `copies` of a TorchScript export, and the set of copies that may or may not be tied.

    `copies` maps each result of an `Identity` to the stored tensor. The exporter writes an `Identity` for a cloned
    layer, but also for each further use of a weight that it transposed or folded ahead of time. A copy of such a
    weight is tied if the same module reads both, or if the biases after them show that the layer is no clone. Otherwise
    it is in doubt, unless the file is known to have cloned layers. Both results hold the names of copies.
    """
    takers = {name: node for node in nodes if node.op_type != "Identity" for name in node.input}
    has_clones = any(not has_made_up_name(name) and not is_uniform(tensors[name]) for name in copies)
    equals = {source: [source] for source in copies.values()}
    ties, unsure = {}, set()

    def bias_after(weight: str) -> str | None:
        add = takers.get(takers[weight].output[0]) if takers[weight].op_type == "MatMul" else None
        return next((name for name in add.input if name in tensors), None) if add and add.op_type == "Add" else None

    def are_one(a: str, b: str) -> bool:
        if _is_called_again(module_of(takers[a]), module_of(takers[b]), tensors):
            return True
        first, second = bias_after(a), bias_after(b)
        if first is None or second is None or is_uniform(tensors[a]):
            return False
        return first == second or copies.get(first, first) != copies.get(second, second)  # a clone has an equal bias

    for name in _in_order_of_use(nodes, filter(has_made_up_name, copies)):
        earlier = [other for other in equals[copies[name]] if other in takers and has_made_up_name(other)]
        if source := next((other for other in earlier if are_one(other, name)), None):
            ties[name] = Tie(source)
            continue
        equals[copies[name]].append(name)
        if earlier and not has_clones and not is_uniform(tensors[name]):
            unsure.add(name)
    return ties, unsure


def _in_order_of_use(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[str]:
    wanted = set(names)
    return list(dict.fromkeys(x for node in nodes if node.op_type != "Identity" for x in node.input if x in wanted))


def _is_called_again(a: str, b: str, keys: Collection[str]) -> bool:
    """Say whether two module paths name the same module. TorchScript names the second call of `fc` as `fc_1`.

    A path under which one of the tensors' `keys` lies is a module of its own, even if it ends in such a number.
    """

    def first_call(path: str) -> str:
        is_real = any(key.startswith(f"{path}.") for key in keys)
        return path if is_real else re.sub(r"_\d+$", "", path)

    return bool(a) and (a in (b, first_call(b)) or b == first_call(a))
