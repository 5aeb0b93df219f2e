"""Sets bounds on what a model may ask for, so that a mistake is refused before it exhausts the machine.

docs/limits.md states the bounds. They lie far above what real models need.
"""

from graphc.support.errors import LimitError

SOURCE_BYTES = 4 << 20
IR_BYTES = 256 << 20
NESTING = 200  # of brackets in a source, and of lists in a value
CALL_DEPTH = 48
IMPORT_DEPTH = 100
STEPS = 1_000_000  # statements and loop turns
OPERATIONS = 5_000_000  # expressions, and list items in fours
LIST_ITEMS = 1_000_000
NUMBER_BITS = 256
DIMENSION_TEXT = 2000  # characters of one size's expression; past it, the size must be given as a number
NODES = 250_000
SUBGRAPH_DEPTH = 16  # of ONNX's If, Loop and Scan inside one another
RANK = 64  # NumPy's own
TENSOR_ELEMENTS = 1 << 40
TABLE_ELEMENTS = 1 << 26  # of indices and factors that are worked out at compile time


def check(count: int, most: int, what: str) -> None:
    """Raise `LimitError` if `count` is above `most`. `what` is a plural noun for the things that are counted."""
    if count > most:
        raise LimitError(f"too many {what}: the limit is {most:,}")


def check_table(entries: int) -> None:
    """Raise `LimitError` if a table of indices or factors is too large to work out at compile time."""
    check(entries, TABLE_ELEMENTS, "indices or factors to work out at compile time")
