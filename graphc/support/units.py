"""Formats and parses sizes in bytes, as people read and write them."""

import re

from graphc.support.errors import GraphcError


def format_bytes(size: int) -> str:
    for power, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size} B"


def parse_bytes(size: int | str) -> int:
    """Return the bytes that a number or a text such as "512MiB" means. `GB` is decimal; `GiB` and a bare `g` are
    binary.
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b?)\s*", str(size).lower())
    if not match:
        raise GraphcError(f"cannot read '{size}' as a size", notes=["write it like 512MiB, 8 GB or 1.5g"])
    number, prefix, suffix = match.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0))
