import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement

import graphc as gc
from tests.helpers import EXAMPLES, ROOT, normal


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [root for root, _, files in os.walk(ROOT / "graphc", followlinks=True) if "__init__.py" in files]
    assert sorted(listed) == sorted(os.path.relpath(root, ROOT).replace(os.sep, ".") for root in found)


def test_every_exported_name_exists():
    assert all(getattr(gc, name) is not None for name in gc.__all__)


def test_help_imports_no_heavy_module():
    code = "import sys, graphc.cli.main; print(sorted({'numpy', 'onnx', 'onnxruntime'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.peers
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(way, folder):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out", "tests")
    source, pip = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=skipped), (sys.executable, "-m", "pip")
    if way == "git":
        for words in "init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test":
            run("git", *words.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    else:
        run(*pip, "wheel", "--no-deps", "-w", "dist", str(source))
        (target,) = (folder / "dist").glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", "site", str(target))
    shutil.rmtree(source)
    assert sorted(path.name.partition("-")[0] for path in (folder / "site").iterdir()) == ["bin", "graphc", "graphc"]

    shutil.copy(EXAMPLES / "mlp.dsl", folder)
    np.savez("data.npz", image=normal(8, 784), label=np.arange(8))
    # With nothing on the path there is no system C compiler, and the empty cache has no kernels.
    env = os.environ | {"PYTHONPATH": str(folder / "site"), "PATH": "", "CC": "", "XDG_CACHE_HOME": str(folder)}
    where = run(sys.executable, "-c", "import graphc.passes.optimize.cse as m; print(m.__file__)", env=env)
    assert where.startswith(str(folder / "site"))
    for words in (
        "train mlp.dsl -i image=data.npz -i label=data.npz --checkpoint w.safetensors --kernels generated",
        "compile mlp.dsl --weights w.safetensors",
        "run mlp.onnx -i image=data.npz -o out.npz --kernels generated",
    ):
        run(folder / "site/bin/graphc", *words.split(), env=env)
    assert np.load("out.npz")["logits"].shape == (8, 10) and list(folder.glob("graphc/kernels/*.so"))


@pytest.mark.parametrize(
    ("platform", "machine", "build"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("linux", "ppc64le", "onnxruntime"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
    ],
)
def test_each_platform_gets_one_build_of_onnxruntime(platform, machine, build):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for lines in project["dependencies"], project["dependencies"] + project["optional-dependencies"]["cuda"]:
        builds = [Requirement(line) for line in lines if line.startswith("onnxruntime")]
        where = {"sys_platform": platform, "platform_machine": machine}
        assert {each.name for each in builds if not each.marker or each.marker.evaluate(where)} == {build}
