"""Fuzz graphc: python -m tools.fuzz TARGET [--seconds S] [--cases N] [--first SEED] [--sanitize]

A case is made from its seed alone. Bad input may raise GraphcError; any other exception, a crash, a hang or a wrong
number is a finding. Each wrong number, and the first case of each other kind, is kept with its files. Linux only.
"""

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from pathlib import Path

from tools.fuzz import TARGETS, target
from tools.quick_compiler import use_quick_compiler

MEMORY_CAP = 6 << 30  # address space, of which the libraries take about one
SECONDS_CAP = 30
SANITIZING = "env -u LD_PRELOAD gcc -fsanitize=address,undefined -fno-sanitize-recover=all"


def is_sanitized():
    return os.environ.get("CC") == SANITIZING


def restart_sanitized():
    """The sanitizers' libraries must be loaded before any other, and C++'s with them for its exceptions."""
    names = ["libasan.so", "libubsan.so", "libstdc++.so"]
    paths = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    options = f"detect_leaks=0:alloc_dealloc_mismatch=0:hard_rss_limit_mb={MEMORY_CAP >> 20}"
    variables = {"CC": SANITIZING, "LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": options}
    os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def serve(pipe, case, folder):
    from graphc import GraphcError

    if not is_sanitized():  # its shadow memory takes terabytes of addresses
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore", UserWarning)
    warnings.filterwarnings("error", category=RuntimeWarning, module="graphc")
    with chdir(folder):
        while True:
            rng = random.Random(pipe.recv())
            try:
                pipe.send((case(rng) or "accepted", None))
            except GraphcError:
                pipe.send(("refused", None))
            except BaseException as error:  # a panic in a Rust library is no Exception
                frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "-packages" not in frame[0]]
                where = f"{Path(frames[-1].filename).name}:{frames[-1].name}"
                pipe.send((f"{type(error).__name__} in {where}", traceback.format_exc(limit=-12)))


class Worker:
    """Cases run in a child, which is replaced if one of them kills it or hangs."""

    def __init__(self, case, folder):
        self.case, self.folder, self.process = case, folder, None

    def run(self, seed):
        if not self.process:
            self.pipe, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("fork")
            self.process = context.Process(target=serve, args=(theirs, self.case, self.folder), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send(seed)
        try:
            if self.pipe.poll(SECONDS_CAP * (10 if is_sanitized() else 1)):
                return self.pipe.recv()
            kind = "hang"
        except EOFError:
            kind = "crash"
        self.process.kill()
        self.process.join()
        status, self.process = self.process.exitcode, None
        return f"{kind} at seed {seed}", f"exit status {status}"


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tools.fuzz",
        description=__doc__,
        epilog="\n".join(f"{name:12}{cases}" for name, (_, cases) in TARGETS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, help="by default 600, unless --cases is given")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--findings", type=Path, default=Path("out/findings"))
    parser.add_argument("--sanitize", action="store_true", help="compile kernels with gcc's sanitizers")
    options = parser.parse_args()
    if options.sanitize and not is_sanitized():
        restart_sanitized()
    seconds = options.seconds or (float("inf") if options.cases else 600)
    outcomes, findings = Counter(), set()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ |= {"XDG_CACHE_HOME": cache, "GRAPHC_CACHE": "4MiB", "OMP_NUM_THREADS": "1"}
        if options.target != "kernels" and not options.sanitize:
            use_quick_compiler()
        with chdir(folder):
            worker = Worker(target(options.target), folder)
        start, seed = time.monotonic(), options.first
        while time.monotonic() - start < seconds and outcomes.total() != options.cases:
            outcome, details = worker.run(seed)
            if details and (outcome not in findings or outcome.startswith("AssertionError")):
                findings.add(outcome)
                kept = shutil.copytree(folder, options.findings / f"{options.target}-{seed}", dirs_exist_ok=True)
                (kept / "finding.txt").write_text(details, errors="backslashreplace")
                print(f"{kept}: {outcome}: {details.strip().splitlines()[-1]!a:.200}", flush=True)
            outcomes[outcome] += 1
            seed += 1
    print(f"{options.target}: {outcomes.total()} cases in {time.monotonic() - start:.0f} s: {dict(outcomes)}")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
