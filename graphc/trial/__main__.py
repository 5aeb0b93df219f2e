"""This module is the trial's child process, which `driver/compiling/trial_process.py` starts.

The child needs a CUDA context of its own, so it cannot run on a GPU in exclusive mode.
"""

import json
import os
import sys

from graphc.ir.encoding import decode
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.verdicts import Verdict, verdicts_on
from graphc.runtime.devices import settings_for
from graphc.runtime.sessions import quiet
from graphc.support.errors import require
from graphc.trial.attempts import Attempts
from graphc.trial.kernels import judge_kernels
from graphc.trial.whole_step import judge_whole_step


def main() -> None:
    """Read a request from stdin, judge the kernels that it names, and write each verdict to stdout.

    Afterwards a small built-in training step tests that all kinds of kernels work together on one stream. The request
    is JSON. It holds a graph for each kernel, the settings, the verdicts so far, and the parent's versions of the
    libraries, which this process must have loaded too.
    """
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    quiet()
    request = json.load(sys.stdin)
    device, tf32, deterministic = request["settings"]
    settings = settings_for(device, 1, tf32, deterministic=deterministic)
    verdicts = verdicts_on(gpu_at(settings.device.index))
    require(verdicts.setup == request["setup"], f"it has loaded {verdicts.setup}, and its parent {request['setup']}")
    verdicts.clear()
    verdicts.update({key: Verdict.from_json(fields) for key, fields in request["verdicts"].items()})
    values = decode(request["rows"], {})
    attempts = Attempts(verdicts, gpu_at(settings.device.index), answers)
    judge_kernels({key: values[row] for key, row in request["subjects"].items()}, settings, attempts)
    judge_whole_step(settings.device, attempts)
    attempts.leave()


if __name__ == "__main__":
    main()
