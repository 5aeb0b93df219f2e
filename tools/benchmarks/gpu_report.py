"""Test and measure the CUDA path on this machine's first GPU, and write one report."""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from tools.benchmarks.workloads import Workload

SECONDS, TEST_SECONDS = 1500, 480  # in all; for the tests and for warming up, which share the start
LONG_TESTS = ["tests/onnx_import/test_node_cases.py", "tests/onnx_import/test_real_models.py"]
OURS = "graphc-loss"  # like PyTorch's step, it hands only the loss to the host
COMPILED = ("torch.compile", "torch.compile-graphs")
STEPS = {
    "bn_convnet": Workload("training", "bn_convnet", ("pytorch-channels-last", *COMPILED), 2048, "sgd"),
    "resnet50": Workload("training", "resnet50", ("pytorch-channels-last", *COMPILED), 128, "momentum"),
    "gpt": Workload("transformers", "gpt", COMPILED, 8, "adam"),
    "bert": Workload("transformers", "bert", COMPILED, 32, "adam"),  # with dropout and a padding mask
}
# Each is the model, the precision, and the least speed as a multiple of the fastest peer's.
CASES = [*((name, precision, least) for precision, least in (("f32", 1.2), ("bf16", 1.1)) for name in STEPS)]
CASES.append(("resnet50-inference", "f32", 1.15))
MOST_MEMORY = 0.6  # of the leanest PyTorch's
WARMING_BYTES = 16 << 30  # that warming up one case may take


def workload_of(name, options):
    workload = STEPS.get(name, Workload("inference", "resnet50", ("onnxruntime",), 64))
    return dataclasses.replace(workload, batch=options.batch or workload.batch)


def measure_one(options):
    """In a process of its own. Warming up only fills Inductor's cache: graphc's trial needs the GPU to itself."""
    from tools.benchmarks.main import measure

    name, precision, _ = CASES[options.case]
    workload = workload_of(name, options)
    settings = SimpleNamespace(**vars(options), precision=precision, baseline=None, gemm_rate=1)
    settings.threads = min(8, os.cpu_count())
    settings.rounds, settings.seconds = (1, 1e-9) if options.warms else (5, 0.25)
    engines = list(COMPILED) if options.warms else [OURS, *workload.peers, *["pytorch"] * (name in STEPS)]
    reports = measure(workload, settings, engines, options.cache)
    if not options.warms:
        Path(options.cache, f"{options.case}.json").write_text(json.dumps(reports))


def run(command, deadline):
    """Whether it succeeded, and what it printed. At the deadline it is ended, with all that it started."""
    if time.monotonic() >= deadline:
        return False, "there was no time left"
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\nit ran out of time"
    return process.returncode == 0, output


def row_of(case, reports, options):
    """Whether it meets its targets, and its cells."""
    name, precision, least = case
    ours, peers = reports.pop(OURS), reports
    fastest, leanest = (
        min(peers, key=lambda each: peers[each]["seconds"]),
        min(x["growth_bytes"] for x in peers.values()),
    )
    share = ours["growth_bytes"] / max(leanest, 1)
    is_met = ours["speed"] >= least and (name not in STEPS or share <= MOST_MEMORY)
    sizes = (f"{size / 2**20:,.0f}" for size in (ours["planned_bytes"], ours["growth_bytes"], leanest))
    speed = f"{ours['speed']:.2f}x {fastest} (target {least}x)"
    cells = [name, workload_of(name, options).batch, precision, f"{ours['seconds'] * 1e3:.1f}", speed, *sizes]
    return is_met, [*cells, "yes" if is_met else "no"]


def describe_machine(device):
    from graphc.runtime.cuda.gpu import driver_version, gpu_at
    from graphc.runtime.devices import cuda_problem

    if device == "cpu":
        return "A rehearsal on the CPU", 1
    if problem := cuda_problem():
        sys.exit(f"cannot run on CUDA: {problem}")
    gpu = gpu_at(0)
    free = gpu.free_bytes()
    text = f"{gpu.name}, sm_{gpu.capability}, {free / 2**30:.0f} GiB free, CUDA {driver_version() / 1000:.2f}"
    return text, max(1, min(free // WARMING_BYTES - 1, os.cpu_count() // 4))


def report(options):
    start = time.monotonic()
    machine, warming = describe_machine(options.device)
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--peers",
        "-m",
        "gpu",
        "-n",
        str(min(8, os.cpu_count())),
        "--tb=line",
    ]
    tests += [f"--ignore={path}" for path in LONG_TESTS]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(warming) as pool:
        one = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--cache", cache, "--case"]
        steps = [number for number, case in enumerate(CASES) if case[0] in STEPS]
        warmed = pool.map(lambda number: run([*one, str(number), "--warms"], start + TEST_SECONDS), steps)
        passed, test_output = run(tests, start + TEST_SECONDS)
        list(warmed)
        measured = [run([*one, str(number)], start + SECONDS) for number in range(len(CASES))]
        figures = {int(path.stem): json.loads(path.read_text()) for path in Path(cache).glob("[0-9].json")}
    titles = ["model", "batch", "precision", "ms", "speed", "planned MiB", "measured MiB", "leanest peer's MiB", "met"]
    rows, failures = [titles, ["---"] * len(titles)], []
    for number, (case, (has_run, output)) in enumerate(zip(CASES, measured, strict=True)):
        if has_run:
            is_met, cells = row_of(case, figures[number], options)
            rows.append(cells)
        else:
            said = output.splitlines()  # the cause comes first, and then the other engines complain of their pipes
            failures += ["", f"{case[0]} in {case[1]} did not run:", "```", *said[:40], *said[40:][-2:], "```"]
        passed = passed and has_run and is_met
    lines = ["# graphc on a GPU", "", f"{machine}. TF32 is {'on' if options.tf32 else 'off'} in every engine.", ""]
    lines += ["```", *test_output.splitlines()[-30:], "```", "", *(f"| {' | '.join(map(str, row))} |" for row in rows)]
    lines += [*failures, "", f"{'Passed' if passed else 'Failed'}, in {time.monotonic() - start:.0f} s."]
    return passed, "\n".join(lines) + "\n"


def main():
    from graphc.support.files import write_text

    parser = argparse.ArgumentParser(prog="tools/gpu-report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/gpu-report.md"))
    parser.add_argument("--tf32", action="store_true", help="allow it in every engine")
    parser.add_argument("--batch", type=int, help="for every model, if the usual ones do not fit")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the command")
    for flag, settings in ("--case", {"type": int}), ("--cache", {}), ("--warms", {"action": "store_true"}):
        parser.add_argument(flag, help=argparse.SUPPRESS, **settings)
    options = parser.parse_args()
    if options.case is not None:
        return measure_one(options)
    passed, text = report(options)
    print(text)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    write_text(options.output, text)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
