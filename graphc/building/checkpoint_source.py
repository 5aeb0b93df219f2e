"""Assembles the C that saves and restores a step's checkpoint."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from graphc.building.c_text import Code, Listed, from_template, initializer, string_literal, utf8
from graphc.building.memory import Span
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.state.training_state import CLASSES, SCALE, SCALED_TYPES
from graphc.driver.stored import checkpoints
from graphc.ir import Lazy, TensorType, f32, i64
from graphc.ir.keys import ACCUMULATED, LOSS_SCALE, RANDOM, SCALING

PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1))]


def checkpoint_source(
    name: str, compiler: Compiler, tensors: Mapping[str, Lazy], variables: Mapping[str, Span], stored: Mapping[str, int]
) -> str:
    """Return the C that saves these tensors as a checkpoint and restores them, in the format that Python uses.

    `name` is the library's, and all three mappings go by the tensors' keys. `variables` says where the tensors that a
    run changes lie in the library's memory, and the others are frozen. `stored` gives each tensor's offset in the
    weights file, which holds its first value.
    """
    foreign = dict.fromkeys(SCALING, f32[()]) | {RANDOM: i64[()]}
    rows = {key: (*_row(key, type), Code("FOREIGN"), True) for key, type in foreign.items()}
    for key, data in tensors.items():
        if key not in variables:
            rows[key] = *_row(key, data.type), Code("FROZEN"), False, 0, stored[key]
            continue
        may_overflow = key.startswith(ACCUMULATED) and LOSS_SCALE in variables
        floats = (0, 0) if may_overflow else _infinity_of(data)
        rows[key] = *_row(key, data.type), Code("VARIABLE"), key in SCALING, variables[key].offset, stored[key], *floats
    source = compiler.model.source
    notes = {each: source.notes[each] for each in (SCALE, SCALED_TYPES, CLASSES) if each in source.notes}
    return _sha256_source() + from_template(
        "checkpoints.c",
        name=name,
        tensors=initializer(Listed("Tensor", [rows[key] for key in sorted(rows)])),
        before_record=string_literal(json.dumps({"__metadata__": {checkpoints.RECORD: ""}}).removesuffix('"}}')),
        format=checkpoints.FORMAT,
        model=_in_the_record(compiler.model.name),
        notes=_in_the_record(notes | {"options": checkpoints.plain_options(source.options)}),
    )


def _row(key: str, type: TensorType) -> tuple[object, ...]:
    """Return the first fields of a `Tensor` of checkpoints.c.

    They are the key, its length in bytes, the tensor's entry in the checkpoint's JSON header up to its offsets, and the
    tensor's bytes.
    """
    entry = json.dumps({key: checkpoints.entry_of(type, [])})
    return key, len(utf8(key)), ", " + entry.removeprefix("{").removesuffix("]}}"), type.nbytes


def _infinity_of(data: Lazy) -> tuple[int, Code | int]:
    """Return the bytes of one element and the bits of its infinity, by which the C code checks that a tensor is finite.

    `(0, 0)` turns the check off: for a tensor that holds no floats, and for one whose first value is not finite, such
    as a mask.
    """
    dtype = data.type.dtype
    if not dtype.is_float or not all(np.isfinite(piece).all() for piece in data.pieces()):
        return 0, 0
    bits = np.array(np.inf, dtype.numpy).view(f"u{dtype.numpy.itemsize}")
    return dtype.numpy.itemsize, Code(f"{int(bits):#x}ULL")


def _in_the_record(value: object) -> Code:
    """Return the C string of a value's JSON, as it stands inside another JSON string."""
    return string_literal(json.dumps(json.dumps(value))[1:-1])


def _sha256_source() -> str:
    """Return the C of SHA-256 with its constants: the first 32 fraction bits of the roots of the first primes."""

    def words(degree: int, count: int) -> str:
        return ", ".join(f"{int(Decimal(n) ** (Decimal(1) / degree) % 1 * 2**32):#010x}" for n in PRIMES[:count])

    round_words = textwrap.fill(words(3, 64), 120, initial_indent="    ", subsequent_indent="    ")
    return from_template("sha256.c", first_words=words(2, 8), round_words=round_words)
