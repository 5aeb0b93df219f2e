import zlib

import pytest

from graphc.frontend.builder import MASK, builder_of
from graphc.ops.shapes import Iota

PRIME = 2**31 - 1


def scrambled(x, keys):
    for key in keys:
        x = (x * x + key) % PRIME
    return x


def released_mask(x, p, name=None):
    b = builder_of(x)
    site = b.key(name or b.next_name("dropout"))
    site, counter = f"{site}#{b.next_name(MASK + site)}", b.random_counter() % PRIME
    start, *keys = (
        scrambled(counter, [zlib.crc32(f"{site}/{i}/{j}".encode()) % PRIME for j in range(3)]) for i in range(4)
    )
    return scrambled(b.emit(Iota(x.type.size)) + start % 2**29, keys).reshape(x.shape) >= round(p * PRIME)


@pytest.fixture
def released_masks(monkeypatch):
    """Dropout draws as in v1 and v2, so that a resumed run can be compared with the one that they recorded."""
    monkeypatch.setattr("graphc.frontend.library.dropout.keep_mask", released_mask)
