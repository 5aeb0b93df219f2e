"""Compare graphc with its peers: equal results first, then interleaved timings, each engine in its own process."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tools.benchmarks import quantized, ranks, serving
from tools.benchmarks.commands import compile_times
from tools.benchmarks.worker import gemm_rate, serve
from tools.benchmarks.workloads import WORKLOADS, describe_file, prepare

SETTLE_SECONDS = 0.1  # lets the last engine's threads stop spinning


def check_equal(workload, reports, is_rounded, is_quantized):
    """A step's second loss shows its first update. Rounding grows from step to step, so it gets more room."""
    # With local statistics, data-parallel engines agree with each other and not with one process.
    local = [engine for engine in reports if engine.startswith(("graphc-data", "pytorch-ddp"))]
    for engine, report in reports.items():
        reference = reports[local[0] if engine in local and len(local) > 1 else next(iter(reports))]
        for tolerance, ours, theirs in zip((1e-4, 1e-2), reference["results"], report["results"], strict=False):
            error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), np.finfo(np.float32).tiny)
            if workload.group == "portable":  # as in tests/onnx_import/test_real_models.py
                tolerance = 0.1 if workload.model == "minilm-int8" else 1e-3
            elif workload.group == "generation":  # the same tokens
                tolerance = 0
            elif not workload.optimizer:
                tolerance = 1e-4
            if is_rounded:  # each engine rounds to 8 or 11 bits at places of its own
                tolerance = 5e-2
            if workload.model == "bert" or workload.group == "llama.cpp":  # and draws its own masks, or has 4 bits
                tolerance = 0.5
            if is_quantized:  # only graphc's quantizer promises anything. tools/quantized_accuracy.py measures all
                tolerance = 0.2 if engine.startswith("graphc-int8") else np.inf
            if not error <= tolerance:
                sys.exit(f"{workload.name}: graphc and {engine} differ by {error:.1e}")


def engines_for(workload, options):
    if workload.group == "generation":
        return ["graphc-text", *workload.peers]
    if workload.group == "llama.cpp":
        return ["graphc-llama", "graphc-generator", *workload.peers]
    engines = ["graphc", "baseline"] if options.baseline else ["graphc", *workload.peers]
    if options.device == "cuda":
        engines = [engine for engine in engines if engine != "openvino"]
        if not workload.on_ranks:
            engines += ["graphc-stock"]
    if options.precision == "int8":
        ours = ["graphc-f32", "graphc-int8", "graphc-static"]
        is_transformer = workload.group == "transformers"
        engines = (
            [*ours, "graphc-int8-bf16", *quantized.TRANSFORMER_PEERS] if is_transformer else [*ours, *quantized.PEERS]
        )
    elif options.precision != "f32":
        engines = [engine for engine in engines if engine.startswith(("graphc", "pytorch", "torch", "openvino"))]
        engines += ["graphc-f32"] if options.device == "cpu" else []
    return [engine for engine in engines if engine not in options.without]


def arithmetic_of(options):
    """Only what differs from the default, since a baseline may not know the argument."""
    return ({"precision": options.precision} if options.precision == "bf16" else {}) | (
        {"tf32": True} if options.tf32 else {}
    )


def measure(workload, options, engines, inductor_cache=None):
    context, pipes, reports, ends = multiprocessing.get_context("spawn"), {}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        case = prepare(workload, Path(folder)) | {"baseline": options.baseline, "inductor": inductor_cache}
        case["arithmetic"] = arithmetic_of(options)
        case = quantized.with_int8_files(case) if options.precision == "int8" else case
        files = {engine: path for engine, path in case.get("files", {}).items() if os.path.exists(path)}
        engines = [engine for engine in engines if ":" not in engine or engine in files]  # onnxslim may fail
        for engine in engines:
            if "*" in engine:
                pipes[engine], process = ranks.start(engine, int(engine.partition("*")[2]), case, options.device)
                ends.append(process.wait)
            else:
                pipes[engine], theirs = context.Pipe()
                arguments = (theirs, engine, case, options.device, 1 if workload.on_ranks else options.threads)
                (process := context.Process(target=serve, args=arguments)).start()
                ends.append(process.join)
                theirs.close()
            reports[engine] = pipes[engine].recv() | (describe_file(files[engine]) if engine in files else {})
        check_equal(workload, reports, is_rounded=bool(case["arithmetic"]), is_quantized="quantized" in case)
        times = {engine: [] for engine in engines}
        for round_ in range(options.rounds):
            for engine in engines[:: -1 if round_ % 2 else 1]:
                time.sleep(SETTLE_SECONDS)
                pipes[engine].send(options.seconds)
                times[engine].append(pipes[engine].recv())
        for pipe, end in zip(pipes.values(), ends, strict=True):
            pipe.send(None)
            end()
    peers = (
        ["graphc"]
        if workload.on_ranks
        else [engine for engine in engines if "graphc" not in engine and ":" not in engine]
    )
    best = min(peers or ["graphc"], key=lambda engine: statistics.median(times[engine]))
    for engine, report in reports.items():
        ratios = [theirs / ours for theirs, ours in zip(times[best], times[engine], strict=True)]
        del report["results"]
        report |= {"seconds": statistics.median(times[engine]), "speed": statistics.median(ratios)}
        share = case["operations"] / report["seconds"] / options.gemm_rate
        report |= {"speed_range": [min(ratios), max(ratios)], "gemm_share": share}
    return reports


def main():
    from graphc.runtime.devices import choose_device

    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    names = [*dict.fromkeys(w.group for w in WORKLOADS), *(w.name for w in WORKLOADS), "minilm-serving"]
    parser.add_argument("workloads", nargs="*", default=["inference", "training"], help=f"any of: {', '.join(names)}")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--precision", default="f32", choices=["f32", "bf16", "int8"], help="of every engine")
    parser.add_argument("--tf32", action="store_true", help="allow it in every engine, on CUDA")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time an engine runs in a round")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--chart", type=Path, help="also draw them here, as .svg or .png")
    parser.add_argument("--without", action="append", default=[], metavar="ENGINE", help="leave out a peer")
    parser.add_argument("--baseline", type=os.path.abspath, help="compare with this other checkout, not the peers")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    os.environ["GRAPHC_CACHE"] = "off"  # so that no figure depends on earlier runs
    options.device = choose_device(options.device).kind
    options.gemm_rate = gemm_rate(options.device, options.threads)
    machine = f"{options.device}, {options.threads} threads"
    print(f"{options.precision} on {machine}, float32 GEMM at {options.gemm_rate / 1e9:.0f} GFLOP/s")
    print("speed is a multiple of the fastest peer's, or of one rank's; the share of GEMM counts textbook operations")
    costs = "".join(f"{title:>9}" for title in ("of GEMM", "ready s", "MiB", "planned"))
    print(f"{'workload':24}{'engine':24}{'ms':>9}{'speed':>8}{'range':>13}{costs}")
    figures = {}
    for workload in (w for w in WORKLOADS if {w.group, w.name} & set(options.workloads)):
        figures[workload.name] = measure(workload, options, engines_for(workload, options))
        for engine, r in figures[workload.name].items():
            speed = "{:>7.2f}x{:>8.2f}-{:.2f}{:>9.0%}".format(r["speed"], *r["speed_range"], r["gemm_share"])
            sizes = "".join(f"{size / 2**20:>9.0f}" for size in (r["growth_bytes"], r["planned_bytes"]) if size)
            if "nodes" in r:
                sizes += f"{'':9}  a file of {r['file_bytes'] / 1e6:.2f} MB and {r['nodes']} nodes"
            print(
                f"{workload.name:24}{engine:24}{r['seconds'] * 1e3:>9.2f}{speed}{r['ready_seconds']:>9.1f}{sizes}",
                flush=True,
            )
    if "minilm-serving" in options.workloads:
        serving.report(options.device, options.threads, options.rounds)
    commands = compile_times(options.rounds) if "compile" in options.workloads else {}
    for name, seconds in commands.items():
        print(f"{name} of ResNet-50: {seconds:.2f} s")
    if options.json:
        machine = {"device": options.device, "threads": options.threads, "gemm_rate": options.gemm_rate}
        options.json.write_text(json.dumps(machine | {"figures": figures, "commands": commands}, indent=1))
    if options.chart:
        from tools.benchmarks.chart import save

        save(figures, options.chart)


if __name__ == "__main__":
    try:
        main()
    finally:  # they are no daemons, since torch.compile starts processes of its own
        for child in multiprocessing.active_children():
            child.kill()
