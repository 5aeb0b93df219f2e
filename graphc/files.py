"""Reading and writing files, with errors that name them."""

from __future__ import annotations

import glob
import io
import os
import secrets
import shutil
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, cast

from graphc.errors import GraphcError, Location, require
from graphc.locks import holding

PathLike = str | os.PathLike[str]
_SEEKING = threading.Lock()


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


def kind_of(path: PathLike) -> Literal["safetensors", "pickle", "zip"] | None:
    """What a file is, by how it starts. PyTorch's files are a bare pickle, or a zip archive around one."""
    with reading(path, "a readable file"), open(path, "rb") as file:
        start = file.read(9)
        # It starts with the length of its header, whose low bytes can look like anything.
        if start[4:] == b"\0\0\0\0{":
            return "safetensors"
        if start.startswith(b"PK") and zipfile.is_zipfile(file):
            return "pickle" if any(name.endswith(".pkl") for name in zipfile.ZipFile(file).namelist()) else "zip"
    return "pickle" if b"\x80\2" <= start[:2] <= b"\x80\5" else None


def read_at(file: IO[bytes], offset: int, array: Any) -> None:
    """Fill a contiguous array. It does not use the file's position, which threads and forked processes share."""
    rest = memoryview(array.reshape(-1).view("u1"))
    while rest:
        if isinstance(file, io.BytesIO) or not hasattr(os, "preadv"):
            with _SEEKING:
                file.seek(offset)
                count = cast(Any, file).readinto(rest)
        else:
            count = os.preadv(file.fileno(), [rest], offset)
        if not count:
            raise EOFError("it ends too soon")
        offset, rest = offset + count, rest[count:]


def shareable_name(path: PathLike, folder: PathLike | None) -> str:
    """A name that tells nothing of this machine: relative to `folder` if the file is inside, and else its last part."""
    whole = Path(os.path.abspath(path))
    if folder is not None and whole.is_relative_to(os.path.abspath(folder)):
        return whole.relative_to(os.path.abspath(folder)).as_posix()
    return whole.name


def check_format(path: PathLike, found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise GraphcError(f"{path} has format version {found}, and this graphc reads up to {known}: upgrade it")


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
    target = _regular_file(path)
    with _writing(path), _temporary(target) as temporary:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def _regular_file(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    require(target.is_file() or not target.exists(), f"cannot write {path}: it is not a regular file")
    return target


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraphcError(f"cannot write {path}: {error.strerror or error}") from None


def _hidden(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name[:100]}.{ending}")


@contextmanager
def _temporary(target: Path) -> Iterator[Path]:
    """A new file beside the target. It is locked while it is in use, so any that is not was left by a dead process."""
    remove_leftovers(target)
    while True:
        temporary = _hidden(target, f"{secrets.token_hex(4)}.tmp")
        with holding(temporary) as is_ours:
            if is_ours:
                yield temporary
                return


def remove_leftovers(path: PathLike) -> None:
    """Remove the temporary files of writers of `path` that were killed."""
    target = Path(os.path.realpath(path))
    for leftover in target.parent.glob(glob.escape(_hidden(target, "").name) + "[0-9a-f]" * 8 + ".tmp"):
        with suppress(OSError), holding(leftover):
            pass


@contextmanager
def claiming(path: PathLike) -> Iterator[None]:
    """Keep other runs from a file that this one will replace again and again."""
    target = Path(os.path.realpath(path))
    # Long names that differ only at their ends must not share a lock.
    ending = "lock" if len(target.name) <= 100 else f"{zlib.crc32(os.fsencode(target.name)):08x}.lock"
    with ExitStack() as stack:
        with _writing(path):
            is_ours = stack.enter_context(holding(_hidden(target, ending)))
        require(is_ours, f"another run is writing {path}: wait until it ends, or choose another file")
        yield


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
    with _writing(path), _temporary(_regular_file(path)):  # permissions do not tell: root, quotas, read-only mounts
        pass


def is_same_file(a: PathLike, b: PathLike) -> bool:
    exist = os.path.exists(a) and os.path.exists(b)
    return os.path.samefile(a, b) if exist else os.path.realpath(a) == os.path.realpath(b)
