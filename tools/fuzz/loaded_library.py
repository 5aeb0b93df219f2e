"""Calls a built library through ctypes."""

import ctypes
import re
from pathlib import Path

import numpy as np

from graphc.building.interface import ERRORS

ERROR = {name: number for number, name in enumerate(ERRORS)}


def like(results):
    """Arrays for a library to write Python's results into. No result is what they hold at first."""
    return {name: np.full(x.shape, 77, x.dtype) for name, x in results.items()}


def _argument(x):
    if isinstance(x, np.ndarray):
        assert x.flags.c_contiguous
        return ctypes.c_void_p(x.ctypes.data)
    return ctypes.c_int64(x) if isinstance(x, int) else bytes(x) if isinstance(x, Path) else x


class Loaded:
    """A shared library in this process. `opened.run(...)` calls `net_run(opened, ...)`, and so on."""

    def __init__(self, folder, name="net", threads=2, weights=...):
        self.library, self.name = ctypes.CDLL(str(Path(folder, f"lib{name}.so").resolve())), name
        weights = Path(folder, f"{name}.weights") if weights is ... else weights
        self.handle = ctypes.c_void_p(self.function("open", ctypes.c_void_p)(_argument(weights), threads))
        self.open_error = self.function("open_error", ctypes.c_char_p)().decode()
        self.header = Path(folder, f"{name}.h").read_text()

    def function(self, name, result=ctypes.c_int):
        function = self.library[f"{self.name}_{name}"]
        function.restype = result
        return function

    def __getattr__(self, name):
        return lambda *arguments: self.function(name)(self.handle, *map(_argument, arguments))

    def __del__(self):
        self.function("close")(self.handle)

    def error(self):
        return self.function("error", ctypes.c_char_p)(self.handle).decode()

    def results(self, expected, *arguments):
        outputs = like(expected)
        assert not self.run(*arguments, *outputs.values()), self.error()
        return outputs

    def refuses(self, error, text, function, *arguments):
        assert getattr(self, function)(*arguments) == ERROR[error] and re.search(text, self.error()), self.error()
