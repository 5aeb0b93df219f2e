"""Reading and writing files, with errors that name them."""

from __future__ import annotations

import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphc.errors import GraphcError, Location

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GraphcError(f"expected a file's path, not {path!r:.60}")
    return Path(path)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Report whatever a file reader raises as a fault of the file.

    Readers of binary formats have no fixed set of exceptions for damaged input.
    """
    try:
        yield
    except GraphcError:
        raise
    except OSError as error:
        raise GraphcError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        raise GraphcError(f"{path} is damaged or is not {kind}: {error}") from None


def is_pickle(path: PathLike, by_name: bool = False) -> bool:
    """PyTorch's files have many endings, and are a bare pickle or a zip archive around one.

    With `by_name`, the usual endings decide for a file of unknown content.
    """
    with reading(path, "a readable file"), open(path, "rb") as file:
        start = file.read(9)
        if start.startswith(b"PK") and zipfile.is_zipfile(file):
            return any(name.endswith(".pkl") for name in zipfile.ZipFile(file).namelist())
    if start[8:] == b"{":  # safetensors, whose first bytes are a length and can be anything
        return False
    return b"\x80\2" <= start[:2] <= b"\x80\5" or (by_name and Path(path).suffix in (".pt", ".pth", ".bin", ".pkl"))


def check_format(path: PathLike, found: object, known: int) -> None:
    if found != known:
        raise GraphcError(f"{path} has format version {found}, and this graphc reads {known}: upgrade it")


def read_text(path: PathLike, most_bytes: int) -> str:
    """The text of a UTF-8 file, or of a UTF-16 file that starts with a byte order mark."""
    with reading(path, "a text file"), open(path, "rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise GraphcError(f"{path} is too large: the limit is {most_bytes >> 20} MiB")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        place = Location(str(path), data.count(b"\n", 0, error.start) + 1)
        raise GraphcError("the file is not UTF-8 text", place, ["save it as UTF-8"]) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise GraphcError(f"cannot write {path}: it is not a regular file")
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise GraphcError(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace")


def check_output(path: PathLike, *sources: PathLike | None) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace a source."""
    target = as_path(path)
    if target.is_dir():
        raise GraphcError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise GraphcError(f"cannot write {path}: there is no folder {target.parent}")
    if any(source is not None and is_same_file(path, source) for source in sources):
        raise GraphcError(f"writing {path} would overwrite an input", notes=["choose another output file"])
    if target.suffix.lower() in (".dsl", ".py") and target.exists():  # graphc writes no such file
        raise GraphcError(f"writing {path} would overwrite source code", notes=["choose another output file"])


def is_same_file(a: PathLike, b: PathLike) -> bool:
    exist = os.path.exists(a) and os.path.exists(b)
    return os.path.samefile(a, b) if exist else os.path.realpath(a) == os.path.realpath(b)
