"""Renders Winograd's transforms as C with every sum written out."""

from __future__ import annotations

import itertools

import numpy as np

from graphc.ir import Array
from graphc.targets.fusion.rendering import indented, literal

# Points lie in more streams than a CPU's own prefetcher follows.
LOAD_POINT, STORE_POINT = "load_ahead({})", "store_ahead({}, {})"
Terms = dict[str, float]  # the coefficient of each C variable


def _sum(terms: Terms) -> str:
    """Return the C expression for a weighted sum of vectors, with no multiplication for a coefficient of 1 or -1."""
    (name, coefficient), *rest = sorted(terms.items(), key=lambda term: term[1] != 1) or [("number(0)", 1)]
    total = name if coefficient == 1 else f"{name} * {literal(coefficient)}"
    for name, coefficient in rest:
        if abs(coefficient) == 1:
            total = f"{total} {'+' if coefficient > 0 else '-'} {name}"
        else:
            total = f"multiply_add({name}, number({literal(coefficient)}), {total})"
    return total


def _product(matrix: Array) -> tuple[list[str], list[str]]:
    """Render the product of a matrix with the C vectors `x0`, `x1` and so on.

    Return the statements for shared terms, and the expression for each row. Points of opposite sign share their even
    and their odd terms.
    """
    matrix = np.where(abs(matrix) < 1e-12, 0, matrix).astype(np.float32)
    rows: list[Terms] = [{f"x{j}": float(m) for j, m in enumerate(row) if m} for row in matrix]
    lines = []
    for j in range(matrix.shape[1] - 1):
        a, b = f"x{j}", f"x{j + 1}"
        users = [row for row in rows if a in row or b in row]
        if len(users) > 2 and all(abs(row.get(a, 0)) == abs(row.get(b, 0)) for row in users):
            lines.append(f"const vec sum{j} = {a} + {b}, difference{j} = {a} - {b};")
            for row in users:
                row[f"sum{j}" if row[a] == row.pop(b) else f"difference{j}"] = row[a]
                del row[a]
    for i, (first, second) in enumerate(itertools.pairwise(rows)):
        if len(first) > 2 and {name: abs(m) for name, m in first.items()} == {n: abs(m) for n, m in second.items()}:
            even = {name: m for name, m in first.items() if second[name] == m}
            odd = {name: m for name, m in first.items() if name not in even}
            lines.append(f"const vec even{i} = {_sum(even)}, odd{i} = {_sum(odd)};")
            for row, sign in (first, 1), (second, -1):
                row.clear()
                row |= {f"even{i}": 1, f"odd{i}": sign}
    return lines, [_sum(row) for row in rows]


def transform(
    y_matrix: Array,
    x_matrix: Array,
    source: str,
    target: str,
    load: str = "load({}, WIDTH)",
    store: str = "store({}, WIDTH, {})",
) -> str:
    """Return the C that computes `y_matrix @ tile @ x_matrix.T` for a tile of vectors.

    `source` and `target` are format strings for the address of element `{y}`, `{x}` in the tile and in the result.
    `load` is one for the C that reads a vector, given its address, and `store` for the C that writes one, given its
    address and its value.
    """
    height, width = y_matrix.shape[1], len(x_matrix)
    shared, results = _product(x_matrix)
    along_x = [f"const vec x{x} = {load.format(source.format(y='y', x=x))};" for x in range(x_matrix.shape[1])]
    along_x += [*shared, *(f"half[y][{x}] = {value};" for x, value in enumerate(results))]
    shared, results = _product(y_matrix)
    along_y = [*(f"const vec x{y} = half[{y}][x];" for y in range(height)), *shared]
    along_y += [store.format(target.format(y=y, x="x"), value) + ";" for y, value in enumerate(results)]
    lines = [f"vec half[{height}][{width}];", f"EACH_ROW(y, {height}) {{", *indented(along_x), "}"]
    return "\n".join(indented([*lines, f"EACH_ROW(x, {width}) {{", *indented(along_y), "}"]))
