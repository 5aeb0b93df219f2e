"""Reads a `.dsl` file with its imports, and makes a builder function of its model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphc import limits
from graphc.frontend.definition import Source
from graphc.frontend.language.modules import Definition, Module
from graphc.frontend.language.parser import SourceFile
from graphc.frontend.language.rehearsal import RehearsingElaborator
from graphc.support.errors import GraphcError, unknown
from graphc.support.files import PathLike, read_text, reading


@dataclass
class _Reader:
    """The reader parses a file and its imports, each once, and refuses a cycle of imports."""

    modules: dict[Path, Module] = field(default_factory=dict)
    open_files: dict[Path, str] = field(default_factory=dict)

    def read(self, path: str) -> Module:
        with reading(path, "a text file"):
            real = Path(os.path.realpath(path))
        limits.check(len(self.open_files), limits.IMPORT_DEPTH, "imports inside one another")
        if real in self.open_files:
            raise GraphcError(f"the imports form a cycle: {' -> '.join([*self.open_files.values(), path])}")
        if real not in self.modules:
            self.open_files[real] = path
            self.modules[real] = self._parse(SourceFile(path, read_text(path, limits.SOURCE_BYTES)))
            del self.open_files[real]
        return self.modules[real]

    def _parse(self, file: SourceFile) -> Module:
        """Parse a file into a module, and read the files that it imports."""
        module = Module(file)
        for item in file.parse().children:
            try:
                if item.data == "import_":
                    imported = self.read(str(Path(file.path).parent / item.children[0][1:-1]))
                    module.setup.append(imported)
                    for definition in imported.definitions.values():
                        _define(module, definition)
                elif item.data == "definition":
                    _define(module, Definition(module, item))
                elif item.data == "model":
                    module.models.append(Definition(module, item))
                else:
                    module.setup.append(item)
            except GraphcError as error:
                raise error.at(file.span(item.children[0])) from None
        return module


def _define(module: Module, definition: Definition) -> None:
    first = module.definitions.setdefault(definition.name, definition)
    if first is not definition:
        raise GraphcError(
            f"'{definition.name}' is defined twice", definition.place, [f"first defined at {first.place}"]
        )


def read_dsl(
    path: PathLike, options: Mapping[str, Any], dims: Mapping[str, int], trained_with: Mapping[str, Any]
) -> tuple[Source, dict[str, int]]:
    """Read a `.dsl` file, and return the source of its model and the entries of `dims` that are named dimensions.

    The other entries of `dims` set model parameters that have defaults, as `options` do. `trained_with` holds a
    checkpoint's options, which apply where neither gives a value.
    """
    reader = _Reader()
    module = reader.read(os.fspath(path))
    if not module.models:
        raise GraphcError(f"{path} has no model", notes=["write one as: model net[N](x: f32[N, 4]) -> y { return x }"])
    model, *others = module.models
    if others:
        raise GraphcError("a file can hold only one model", others[0].place, [f"the first is at {model.place}"])
    defaults = {str(name): default for name, default in model.parameters}
    for name in options.keys() - defaults.keys():
        raise unknown("option", name, defaults).at(model.place)
    settings = {name: x for name, x in {**trained_with, **dims}.items() if defaults.get(name) is not None}
    settings.update(options)
    files = tuple(each.file.path for each in reader.modules.values())
    said: set[str] = set()
    source = Source(
        model.name,
        lambda b: RehearsingElaborator(b, said).model(model, settings),
        os.fspath(path),
        files=files,
        options=settings,
    )
    return source, {name: size for name, size in dims.items() if name not in settings}
