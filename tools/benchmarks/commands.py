"""Whole commands, each timed from the start of its process to the end."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.benchmarks.workloads import Workload, prepare


def compile_times(rounds):
    """Seconds to optimize ResNet-50 with its BN layers, from one ONNX file to another."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = prepare(Workload("inference", "resnet50", ()), Path(folder))["onnx"], f"{folder}/out.onnx"
        commands = {"graphc compile": ["graphc", "compile", source, "-o", out], "onnxslim": ["onnxslim", source, out]}
        times = {name: [] for name in commands}
        for _ in range(rounds):
            for name, words in commands.items():
                start = time.perf_counter()
                subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}
