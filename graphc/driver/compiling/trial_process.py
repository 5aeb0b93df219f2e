"""Runs the trial in a child process, and outlives its crashes and hangs.

A bad address spoils a CUDA context for good, and only the end of its process stops a kernel that hangs.
The child reads one request, and then writes a line of JSON when it begins an attempt and another with its verdict.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from graphc.ir import Graph
from graphc.ir.encoding import Encoder
from graphc.runtime.cuda.verdicts import CAPTURE, STREAM, Verdict
from graphc.runtime.settings import Settings
from graphc.support import progress

COMMAND = (sys.executable, "-m", "graphc.trial")
ATTEMPT_SECONDS = 120  # after which an attempt is taken to hang
START_SECONDS = 900  # until the child's first line; it also compiles all kernels in that time
ENDED_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")  # such an end says nothing about a kernel
MOST_RESTARTS = 20


class Finding(NamedTuple):
    """Holds a new verdict, with the words that a user is told if it is a failure."""

    key: str
    name: str  # what was tried; empty if another finding speaks for it
    instead: str  # what graphc does if it fails
    verdict: Verdict = Verdict()

    def __str__(self) -> str:
        return f"in the trial on this GPU, {self.name} {self.verdict.fault}; {self.instead}"

    @property
    def remembered(self) -> Verdict:
        """The verdict, with a fault that says what has failed."""
        return self.verdict._replace(fault=str(self)) if self.verdict.fault and self.name else self.verdict


class _StoppedError(Exception):
    """The child has ended or fallen silent before it had finished."""

    def __init__(self, fault: str, lasts: bool) -> None:
        self.verdict = Verdict(fault, lasts=lasts)


def run_trial(
    subjects: Mapping[str, Graph], settings: Settings, setup: Mapping[str, str], verdicts: Mapping[str, Verdict]
) -> Iterator[Finding]:
    """Run the trial, and yield a finding for each subject without a verdict, for the checks of the stream and of
    capture, and for each engine that is tried on the way.

    After a crash or a hang, the attempt under way fails and a new child goes on with the rest. `subjects` has a graph
    of one kernel or library call for each verdict's key. `setup` names the GPU and the libraries' versions. `verdicts`
    holds what is known already, and is not changed.
    """
    encoder = Encoder({})
    request = {
        "subjects": {key: encoder.add(graph) for key, graph in subjects.items()},
        "rows": encoder.rows,
        "settings": [str(settings.device), settings.tf32, settings.deterministic],
        "setup": setup,
    }
    known, wanted = dict(verdicts), {*subjects, STREAM, CAPTURE} - verdicts.keys()
    reason = Verdict(f"stopped {MOST_RESTARTS} times")
    for _ in range(MOST_RESTARTS):
        begun: list[Finding] = []  # an engine's attempt lies within its convolution's
        try:
            for kind, *fields in _messages(request | {"verdicts": known}):
                if kind == "begin":
                    begun.append(Finding(*fields))
                    continue
                yield (finding := begun.pop()._replace(verdict=Verdict.from_json(fields)))
                known[finding.key] = finding.verdict
                progress.step(f"trying kernels on the GPU, {len(wanted & known.keys())} of {len(wanted)}")
        except _StoppedError as stopped:
            if not begun:
                reason = stopped.verdict
                break
            yield (finding := begun.pop()._replace(verdict=stopped.verdict))
            known[finding.key] = finding.verdict
        if wanted <= known.keys():
            return
    for number, key in enumerate(wanted - known.keys()):
        name = "" if number else "the process that tries the kernels"
        yield Finding(key, name, "stock kernels compute all that is untried", reason._replace(lasts=False))


def _messages(request: Mapping[str, Any]) -> Iterator[list[Any]]:
    """Start a child, and yield each line of JSON that it writes. Raise `_StoppedError` if it crashes or hangs."""
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+", errors="replace") as complaints:
        json.dump(request, given)
        given.seek(0)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        try:  # in a session of its own, Ctrl-C does not look like a crash
            child = subprocess.Popen(
                COMMAND, stdin=given, stdout=subprocess.PIPE, stderr=complaints, env=environment, start_new_session=True
            )
        except OSError as error:
            raise _StoppedError(f"did not start ({error})", lasts=False) from None
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_pass_on, args=(child.stdout, lines), daemon=True).start()
        seconds = START_SECONDS
        try:
            while line := lines.get(timeout=seconds):
                seconds = ATTEMPT_SECONDS
                yield json.loads(line)
            status = child.wait(ATTEMPT_SECONDS)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise _StoppedError(f"did not end within {seconds} s", lasts=True) from None
        finally:
            child.kill()
            child.wait()
        if status:
            complaints.seek(0)
            raise _crash(status, complaints.read().strip().rpartition("\n")[2])


def _pass_on(pipe: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _crash(status: int, last_words: str) -> _StoppedError:
    """Return the error for a child that ended with this status.

    Its verdict is not kept if a signal from outside ended it.
    """
    cause = f"the status {status}"
    with contextlib.suppress(ValueError):
        cause = signal.Signals(-status).name
    detail = f" ({last_words[:200]})" if last_words and status > 0 else ""
    return _StoppedError(f"crashed with {cause}{detail}", lasts=cause not in ENDED_FROM_OUTSIDE)
