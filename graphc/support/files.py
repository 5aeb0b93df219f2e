"""Reads and writes files, with errors that name them."""

from __future__ import annotations

import glob
import io
import os
import re
import secrets
import shutil
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, cast

from graphc.support.errors import GraphcError, Location, require
from graphc.support.locks import holding

PathLike = str | os.PathLike[str]
_SEEKING = threading.Lock()

Contents = Literal[
    "an ONNX model", "a checkpoint", "arrays", "JSON lines", "JSON", "a web page", "a graph's text", "a report"
]
# The suffixes that suit each thing that graphc writes, the usual one first.
SUFFIXES: dict[Contents, tuple[str, ...]] = {
    "an ONNX model": (".onnx", ".pb"),
    "a checkpoint": (".safetensors", ".pt", ".pth"),  # .pt by habit; readers go by the content
    "arrays": (".npz", ".npy", ".zip"),
    "JSON lines": (".jsonl", ".ndjson", ".json", ".txt", ".log"),
    "JSON": (".json", ".txt"),
    "a web page": (".html", ".htm"),
    "a graph's text": (".gir", ".txt"),
    "a report": (".txt", ".log"),
}
# A suffix that is not among these, such as .ckpt, names no format, and suits any file.
KNOWN_SUFFIXES = frozenset[str]().union(
    *SUFFIXES.values(),
    (".dsl", ".py", ".ipynb", ".c", ".h", ".sh", ".md", ".yaml", ".yml", ".toml", ".ini", ".xml"),
    (".pt2", ".pkl", ".pickle", ".h5", ".hdf5", ".keras", ".tflite", ".gguf", ".ort", ".engine"),
    (".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".arrow", ".feather", ".mat", ".db", ".sqlite"),
    (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".svg", ".pdf", ".wav", ".mp3", ".mp4"),
    (".gz", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".7z"),
)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GraphcError(f"expected a file's path, not {path!r:.60}")
    return Path(path)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn any exception in the block into a GraphcError which says that the file is unreadable, or is not `kind`.

    Readers of binary formats have no fixed set of exceptions for damaged input. `kind` is worded as in "a text file". A
    GraphcError passes through as it is.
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
    """Return the file's format, judged by its contents, or None if it is none of these three.

    PyTorch's files count as "pickle": they are a bare pickle, or a zip archive around one.
    """
    with reading(path, "a readable file"), open(path, "rb") as file:
        start = file.read(9)
        # A safetensors file starts with the length of its header, whose low bytes can look like anything.
        if start[4:] == b"\0\0\0\0{":
            return "safetensors"
        if start.startswith(b"PK") and zipfile.is_zipfile(file):
            return "pickle" if any(name.endswith(".pkl") for name in zipfile.ZipFile(file).namelist()) else "zip"
    return "pickle" if b"\x80\2" <= start[:2] <= b"\x80\5" else None


def read_at(file: IO[bytes], offset: int, array: Any) -> None:
    """Fill a contiguous array with the file's bytes from `offset` on. Raise an EOFError if the file ends too soon.

    This does not rely on the file's position, which threads and forked processes share.
    """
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
    """Return a name for the file that tells nothing of this machine.

    That is its path relative to `folder` if it lies inside, and else the last part of its path.
    """
    whole = Path(os.path.abspath(path))
    if folder is not None and whole.is_relative_to(os.path.abspath(folder)):
        return whole.relative_to(os.path.abspath(folder)).as_posix()
    return whole.name


def check_format(path: PathLike, found: object, known: int) -> None:
    """Raise a GraphcError unless the file's format version `found` is from 1 to the newest one, `known`."""
    if found not in range(1, known + 1):
        raise GraphcError(f"{path} has format version {found}, and this graphc reads up to {known}: upgrade it")


def read_text(path: PathLike, most_bytes: int) -> str:
    """Return the text of a UTF-8 file, or of a UTF-16 file that starts with a byte order mark.

    All line ends become newlines. A file of more than `most_bytes` is refused.
    """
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
    """Yield a temporary path to write to. If the block succeeds, sync that file to disk and rename it to `path`.

    If the block fails, the temporary file is removed and `path` stays as it was. An OSError in the block or after it is
    raised as a GraphcError. If `path` is a link, the file that it points to is replaced.
    """
    target = _regular_file(path)
    with _writing(path), _temporary(target) as temporary:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def _regular_file(path: PathLike) -> Path:
    """Return the path with its links resolved. Raise a GraphcError if something other than a regular file is there."""
    target = Path(os.path.realpath(path))
    with _writing(path):
        require(target.is_file() or not target.exists(), f"cannot write {path}: it is not a regular file")
    return target


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError in the block into a GraphcError which says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise GraphcError(f"cannot write {path}: {error.strerror or error}") from None


def _hidden(target: Path, ending: str) -> Path:
    """Return the path of a hidden file beside `target`, which is named after it and has this ending."""
    return target.with_name(f".{target.name[:100]}.{ending}")


@contextmanager
def _temporary(target: Path) -> Iterator[Path]:
    """Yield a new, empty file beside the target, and remove it afterwards if it is still there.

    The lock that marks it as in use is on a second file, since Windows cannot rename a file that is open.
    """
    remove_leftovers(target)
    while True:
        temporary = _hidden(target, f"{secrets.token_hex(4)}.tmp")
        with _owning(temporary) as is_ours:
            if is_ours:
                temporary.write_bytes(b"")
                yield temporary
                return


@contextmanager
def _owning(temporary: Path) -> Iterator[bool]:
    """Yield whether no other writer uses the temporary file. If none does, the file is removed at the end."""
    with holding(temporary.with_name(f"{temporary.name}.lock")) as is_ours:
        try:
            yield is_ours
        finally:
            if is_ours:
                with suppress(OSError):
                    temporary.unlink()


def remove_leftovers(path: PathLike) -> None:
    """Remove the temporary files that killed processes left behind while they were writing `path`."""
    target = Path(os.path.realpath(path))
    pattern = glob.escape(_hidden(target, "").name) + "[0-9a-f]" * 8 + ".tmp"
    for leftover in [*target.parent.glob(pattern + "*")]:
        if leftover.suffix in (".tmp", ".lock"):
            with suppress(OSError), _owning(leftover.with_name(leftover.name.removesuffix(".lock"))):
                pass


@contextmanager
def claiming(path: PathLike) -> Iterator[None]:
    """Lock `path` for the block, so that no other run claims a file that this run will replace again and again.

    Raise a GraphcError if another run holds the lock.
    """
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


def check_output(path: PathLike, *sources: PathLike | None, contents: Contents) -> None:
    """Refuse, before any work, an output that cannot be written, would replace a source, or is of another format.

    `sources` are the files that the command reads, among which None is ignored. `contents` says what is to be written.
    A refusal is a GraphcError, and the output itself is not touched.
    """
    target = as_path(path)
    with _writing(path):  # these fail for a name that is too long, or a folder that may not be searched
        require(not target.is_dir(), f"cannot write {path}: it is a folder")
        require(target.parent.is_dir(), f"cannot write {path}: there is no folder {target.parent}")
    if any(source is not None and is_same_file(path, source) for source in sources):
        raise GraphcError(f"writing {path} would overwrite an input", notes=["choose another output file"])
    _check_contents(target, contents)
    with _writing(path), _temporary(_regular_file(path)):  # permissions do not tell: root, quotas, read-only mounts
        pass


def _check_contents(path: Path, contents: Contents) -> None:
    """Refuse to write `contents` under the suffix of another format, or over a model or data in another format."""
    suffix, usual = path.suffix.lower(), SUFFIXES[contents][0]
    if suffix in KNOWN_SUFFIXES and suffix not in SUFFIXES[contents]:
        loss = "would overwrite a file of another format" if path.exists() else "would give the file a misleading name"
        raise GraphcError(
            f"writing {contents} to {path} {loss}", notes=[f"choose a name that ends in {usual}, not in {suffix}"]
        )
    if path.is_file() and (found := _contents_of(path)) not in (None, contents):
        raise GraphcError(f"writing {contents} to {path} would overwrite {found}", notes=["choose another output file"])


def _contents_of(path: Path) -> str | None:
    """Say in words what the file holds, or return None if it is in none of the binary formats of models and data."""
    with suppress(OSError, GraphcError), path.open("rb") as file:
        if kind := kind_of(path):
            return {"safetensors": "a checkpoint", "zip": "arrays", "pickle": "a pickle"}[kind]
        start = file.read(6)
        if start == b"\x93NUMPY":
            return "arrays"
        if re.match(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", start):  # the IR version, then another field
            return "an ONNX model"
    return None


def is_same_file(a: PathLike, b: PathLike) -> bool:
    exist = os.path.exists(a) and os.path.exists(b)
    return os.path.samefile(a, b) if exist else os.path.realpath(a) == os.path.realpath(b)
