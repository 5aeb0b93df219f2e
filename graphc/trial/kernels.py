"""This module judges generated kernels and library calls one at a time, and ranks each call's engines by speed."""

from __future__ import annotations

import contextlib
import itertools
from functools import partial

from graphc.driver.compiling.proving import Subjects
from graphc.ir import Graph, boolean
from graphc.runtime.cuda.calls import Handles
from graphc.runtime.cuda.cudnn import Engine
from graphc.runtime.cuda.cudnn_operations import problem_of
from graphc.runtime.cuda.engines import OWN_KERNEL, name_of
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.cuda.verdicts import Verdict
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.targets.cuda.library_ops import LibraryOp
from graphc.trial.attempts import Attempts
from graphc.trial.bench import TRIED, Bench, node_of

TIMED_ENGINES = 16  # so many engines that pass are timed, in the order of their ranking
KEPT_ENGINES = 4  # in a verdict, since the fastest may not take every size inside a range


def judge_kernels(subjects: Subjects, settings: Settings, attempts: Attempts) -> None:
    """Try each subject that has no verdict yet, after compiling the kernels of all subjects together.

    `subjects` holds them by the keys of their verdicts. `attempts` records each verdict and reports it, so a subject
    that fails raises no error.
    """
    handles = Handles(settings, Stream(attempts.gpu))
    generated = [TRIED.generated(node_of(subject)) for subject in subjects.values()]
    untried = (subject for key, subject in subjects.items() if key not in attempts.verdicts)
    own = [handles.engines.own_kernel(problem_of(node_of(x), {}, {})) for x in untried if _may_take_own(x, settings)]
    for kernels in generated, own:  # `generated` is compiled as the parent will group it, to fill the cache
        with contextlib.suppress(GraphcError):  # each is then compiled by itself, which shows the one to blame
            attempts.gpu.load(filter(None, kernels))
    for key, subject in subjects.items():
        judge = partial(_judge_engines, key, attempts) if isinstance(node_of(subject).op, LibraryOp) else _judge
        attempts.make(key, _name_of(subject), "stock kernels compute it", partial(judge, subject, handles))


def _may_take_own(subject: Graph, settings: Settings) -> bool:
    """Say whether graphc's own kernel may be an engine for this subject.

    That takes a library call with exact sizes, for which the kernel is compiled. It also rules out `deterministic`,
    since only timing tells whether the kernel is faster than the libraries.
    """
    return isinstance(node_of(subject).op, LibraryOp) and not subject.bounds and not settings.deterministic


def _name_of(subject: Graph) -> str:
    """Return the words that name a subject in a warning: its kind, its result's type and its source line."""
    node = node_of(subject)
    kind = node.op.name if isinstance(node.op, LibraryOp) else "the generated kernel"
    return f"{kind} for {subject.at_bounds[node].type}" + (f" at {node.origin}" if str(node.origin) else "")


def _judge(subject: Graph, handles: Handles) -> Verdict:
    """Compare a generated kernel with its stock form, and return the verdict.

    A kernel that reads single flags, such as whether to write, is tried with all of them true and with all false.
    """
    has_flags = any(type.dtype is boolean and type.size == 1 for type in node_of(subject).input_types)

    def fault_with(flag: bool) -> str:
        bench = Bench(subject, handles, flag)
        return bench.fault(bench.generated_calls())

    return Verdict(fault_with(True) or (fault_with(False) if has_flags else ""))


def _judge_engines(key: str, attempts: Attempts, subject: Graph, handles: Handles) -> Verdict:
    """Try the engines of a library call, and return a verdict that lists the fastest of those that pass.

    The first `TIMED_ENGINES` that pass are timed, so two machines may choose differently, and round differently.
    Nothing is timed, and the first engine that passes is taken, if the operands lie on the host, or under
    `deterministic`, since the clock may say otherwise the next time.

    `key` is that of the call's verdict, and each engine gets a verdict of its own in `attempts`, under a key made from
    it. If no engine passes, the returned verdict has a fault.
    """
    bench, problem = Bench(subject, handles), problem_of(node_of(subject), subject.bounds, subject.bounds)

    def judge(engine: Engine) -> Verdict:
        """Check one engine's result and time it, and return a verdict that lists just this engine.

        If the engine does not support the problem, the verdict lists no engine and has no fault.
        """
        if not (prepared := handles.engines.prepare(problem, engine, *bench.library_addresses())):
            return Verdict()
        fault = bench.fault(prepared.calls)
        return Verdict(fault, (engine,), bench.microseconds(prepared.calls) if bench.can_time and not fault else 0)

    own = [OWN_KERNEL] if bench.can_time and _may_take_own(subject, handles.settings) else []
    judged: list[Verdict] = []
    for engine in itertools.chain(own, handles.engines.of_libraries(problem)):
        name = f"{name_of(engine)} as {_name_of(subject)}"
        judged.append(attempts.make(f"{key} {engine}", name, "it is left out", partial(judge, engine)))
        if sum(map(_has_passed, judged)) == (TIMED_ENGINES if bench.can_time else 1):
            break
    if not (passed := sorted(filter(_has_passed, judged), key=lambda verdict: verdict.microseconds)):
        return Verdict("had no engine that passed", lasts=all(verdict.lasts for verdict in judged))
    return Verdict("", tuple(verdict.engines[0] for verdict in passed[:KEPT_ENGINES]), passed[0].microseconds)


def _has_passed(verdict: Verdict) -> bool:
    """Say whether an engine has taken the problem, and computed it rightly."""
    return bool(verdict.engines) and not verdict.fault
