"""Handles just enough of protobuf's wire format to keep large tensors out of memory. The library does the rest."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import onnx

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # field numbers in a model, a graph and a tensor
VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # wire types
LARGE = 1 << 16


class Span(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def header(field: int, length: int) -> bytes:
    """Return the tag and the length that come before the contents of a field of bytes or of a message."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([field << 3 | BYTES, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1) or b"\x80"
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")


def _fields(file: IO[bytes], span: Span) -> Iterator[tuple[int, Span, Span]]:
    """Yield the tag, the whole span and the span of the contents for each field of the message at `span`.

    It moves the file's position. A malformed message raises `ValueError`.
    """
    start = span.start
    while start < span.end:
        file.seek(start)
        tag = _varint(file)
        field, wire_type = divmod(tag, 8)
        if not field or wire_type not in (VARINT, FIXED64, BYTES, FIXED32):  # a file of zeros is full of field 0
            raise ValueError("a field has an unknown type")
        if wire_type == VARINT:
            _varint(file)
        length = _varint(file) if wire_type == BYTES else {VARINT: 0, FIXED64: 8, FIXED32: 4}[wire_type]
        inside = Span(file.tell(), file.tell() + length)
        if inside.end > span.end:
            raise ValueError("it ends in the middle of a field")
        yield tag, Span(start, inside.end), inside
        start = inside.end


def read_without_large_tensors(file: IO[bytes]) -> tuple[onnx.ModelProto, dict[str, Span]]:
    """Return the model without the raw data of its large initializers, and by name where in the file that data lies."""
    spans: dict[str, Span] = {}

    def rebuilt(span: Span, field: int, change: Callable[[Span], bytes]) -> bytes:
        """Return the bytes of the message at `span`, with the contents of each `field` replaced by what
        `change` gives.
        """
        parts = []
        for tag, whole, inside in _fields(file, span):
            if tag == field << 3 | BYTES:
                contents = change(inside)
                parts += [header(field, len(contents)), contents]
            else:
                parts.append(read(whole))
        return b"".join(parts)

    def read(span: Span) -> bytes:
        file.seek(span.start)
        return file.read(span.end - span.start)

    def tensor(span: Span) -> bytes:
        """Return the bytes of an initializer. Large raw data is left out, and its span is recorded."""
        data: list[Span] = []

        def set_aside(inside: Span) -> bytes:
            data.append(inside)
            return b""

        rest = rebuilt(span, RAW_DATA, set_aside)
        name = onnx.TensorProto.FromString(rest).name
        spans.pop(name, None)
        if not data or data[-1].end - data[-1].start < LARGE:
            return read(span)
        spans[name] = data[-1]
        return rest

    whole = Span(0, file.seek(0, io.SEEK_END))
    return onnx.ModelProto.FromString(rebuilt(whole, GRAPH, lambda graph: rebuilt(graph, INITIALIZER, tensor))), spans
