"""`graphc profile`, and the pages and searches of `graphc plan`."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.helpers import EXAMPLES, cli


@pytest.fixture(autouse=True)
def files(folder):
    shutil.copy(EXAMPLES / "fashion.dsl", "net.dsl")


def test_profile_traces_kernels_to_layers_and_lines(capsys, folder):
    words = ["profile", "net.dsl", "--dim", "N=8", "--train", "--device", "cpu", "--runs", "2"]
    report = json.loads(cli(capsys, *words, "--json", "--trace", "trace.json").out)
    conv = next(row for row in report["layers"] if row["layer"] == "block2.conv")
    assert "conv2d" in (folder / "net.dsl").read_text().splitlines()[int(conv["source"].removeprefix("net.dsl:")) - 1]
    assert conv["ms"] > 0 and conv["operations"] > 0
    kernels = [
        event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["cat"] == "kernel"
    ]
    assert len(kernels) == sum(row["kernels"] for row in report["ops"])
    assert sum(event["dur"] for event in kernels) / 1000 == pytest.approx(report["ms"])
    assert "block2.conv" in cli(capsys, *words).out


def test_profile_takes_a_tuned_file(capsys):
    cli(capsys, "compile", "net.dsl", "--target", "cpu")
    assert "block2.conv" in cli(capsys, "profile", "net.cpu.onnx").out
    assert "already compiled" in cli(capsys, "profile", "net.cpu.onnx", "--train").err


def test_max_batch(capsys):
    words = ["plan", EXAMPLES / "mlp.dsl", "--train", "--max-batch"]
    found = json.loads(cli(capsys, *words, "--memory-budget", "16 MB", "--target", "cpu", "--json").out)
    assert 1000 < found["max_batch"] < found["max_batch_recomputing"]
    assert "CUDA's context and libraries" in cli(capsys, *words, "--memory-budget", "800m", "--target", "cuda").out
    assert cli(capsys, *words).status == 2
    assert "no batch fits" in cli(capsys, *words, "--memory-budget", "1k").err


def test_the_holders_at_the_peak_add_up(capsys):
    report = json.loads(cli(capsys, "plan", "net.dsl", "--dim", "N=64", "--train", "--json").out)
    assert sum(holder["bytes"] for holder in report["at_peak"]) == report["live_peak_bytes"]
    assert report["at_peak"][0]["layer"] in cli(capsys, "plan", "net.dsl", "--dim", "N=64", "--train").out


MEASURE = """<script>
const box = element => element.getBoundingClientRect(), frame = box(document.querySelector("svg"));
const drawn = [...document.querySelectorAll("rect")].map(box);
document.body.dataset.found = JSON.stringify({
  buffers: drawn.filter(r => r.width > 0 && r.height > 0).length,
  outside: drawn.filter(r => r.left < frame.left || r.right > frame.right || r.top < frame.top).length,
  curve: box(document.querySelector("#live")).height / frame.height,
  rows: document.querySelectorAll("tr").length - 1,
  images: document.images.length,
  fetched: performance.getEntriesByType("resource").length,
  named: document.body.innerText.includes("<img src=x>"),
}).replaceAll('"', "'");
</script>"""


@pytest.mark.peers
def test_the_page_draws_in_a_browser_and_names_stay_text(capsys, folder):
    source = shutil.copy("net.dsl", "<img src=x>.dsl")
    flags = ["--dim", "N=64", "--train", "--kernels", "stock"]  # for many buffers
    report = json.loads(cli(capsys, "plan", source, *flags, "--html", "plan.html", "--json").out)
    (folder / "measured.html").write_text((folder / "plan.html").read_text("utf-8") + MEASURE, "utf-8")
    quiet = "gpu quic background-networking component-update sync".split()
    words = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={folder / 'browser'}",
        *(f"--disable-{x}" for x in quiet),
    ]
    words += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page = subprocess.run(
        ["chromium", *words, "--dump-dom", (folder / "measured.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    ).stdout
    found = json.loads(re.search(r'data-found="(.*?)"', page)[1].replace("'", '"'))
    assert found.pop("buffers") > 50 and found.pop("curve") > 0.8
    assert found == {"outside": 0, "rows": len(report["at_peak"]), "images": 0, "fetched": 0, "named": True}


def test_timings_list_each_pass_and_add_up(capsys):
    printed = cli(capsys, "compile", "net.dsl", "--target", "cpu", "--timings").out
    times = {name: float(ms) for name, ms in re.findall(r"^  (\S+) +([\d.]+) ms$", printed, re.MULTILINE)}
    assert {"fold-bn", "expand", "schedule", "reuse"} <= times.keys()
    assert times.pop("total") == pytest.approx(sum(times.values()), abs=0.05 * len(times))
    assert " ms" not in cli(capsys, "compile", "net.dsl").out
