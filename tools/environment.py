"""The virtual environment that the scripts in this folder run in. It needs only the standard library."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CUDNN = "nvidia-cudnn-cu13~=9.29"


def prepare(*extras: str) -> str:
    """Install the checkout with these extras, unless that is done, and return the environment's Python."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("graphc needs Python 3.11 or later")
    folder = Path(os.environ.get("GRAPHC_VENV", ROOT / ".venv"))
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        print(f"creating {folder}", flush=True)
        venv.create(folder, with_pip=True)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()[:12]
    stamps = [folder / f"installed-{name}-{digest}" for name in ("graphc", *extras)]
    if not all(stamp.exists() for stamp in stamps):
        target = f".[{','.join(extras)}]" if extras else "."
        print(f"installing {target}", flush=True)
        run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", target)
        if "peers" in extras and {"cuda", "cuda-test"} & set(extras):  # PyTorch pins one without attention's gradient
            run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps", CUDNN)
        for stamp in stamps:
            stamp.touch()
    return str(python)


def run(*command: object) -> None:
    """Run a command in the checkout, and exit with its status if it fails."""
    if status := subprocess.call([str(word) for word in command], cwd=ROOT):
        sys.exit(status)
