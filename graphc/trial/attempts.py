"""This module tells the parent process what is being tried, so that the parent knows what to blame if the
child dies.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import NoReturn, TextIO

from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.verdicts import Verdict, Verdicts
from graphc.support.errors import GraphcError

# How graphc, onnxruntime and NVIDIA's libraries say that memory is short, which may be another program's doing.
SHORT_OF_MEMORY = re.compile(
    r"cannot allocate|failed to allocate|out of memory|ALLOC_FAILED|Create\w* failed|status (2|3|4003|4004)$",
    re.IGNORECASE,
)


class Attempts:
    """Makes each attempt at most once over all the processes of a trial, and reports it to the parent.

    It writes one line of JSON when an attempt begins, and another with the verdict.
    """

    def __init__(self, verdicts: Verdicts, gpu: Gpu, answers: TextIO) -> None:
        self.verdicts, self.gpu, self._answers = verdicts, gpu, answers

    def make(self, key: str, name: str, instead: str, attempt: Callable[[], Verdict]) -> Verdict:
        """Return the verdict for `key`. If there is none yet, call `attempt`, which returns it or fails by raising.

        `name` says what is tried and `instead` what graphc does if that fails, both for the user's warning. A failure
        for lack of memory does not last. If a failure has spoilt the CUDA context, the process ends here.
        """
        if key in self.verdicts:
            return self.verdicts[key]
        self._say("begin", key, name, instead)
        try:
            verdict = attempt()
        except Exception as error:
            cause = nvidia.first_line(error.message if isinstance(error, GraphcError) else repr(error))
            verdict = Verdict(f"failed ({cause})", lasts=not SHORT_OF_MEMORY.search(str(error)))
        self.verdicts[key] = verdict
        self._say("verdict", *verdict)
        if verdict.fault and nvidia.status_of(self.gpu.driver, "cuCtxSynchronize"):
            self.leave()  # the context is spoilt, and the parent starts another process
        return verdict

    def leave(self) -> NoReturn:
        """End the process at once. Closing its sessions would only take time, or fail in a spoilt context."""
        os._exit(0)

    def _say(self, *fields: object) -> None:
        print(json.dumps(fields), file=self._answers, flush=True)
