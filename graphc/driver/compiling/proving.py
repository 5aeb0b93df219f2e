"""Lets a CUDA plan keep only the kernels that have passed the trial on its GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping

from graphc.driver.compiling.stock_forms import graph_of_one, with_stock_forms
from graphc.driver.compiling.trial_process import Finding, run_trial
from graphc.ir import Graph, Node, Sizes
from graphc.passes.pipelines import Pipeline
from graphc.plan import Plan
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.verdicts import CAPTURE, STREAM, Verdicts, key_of, verdicts_on
from graphc.runtime.host import compiling
from graphc.runtime.kernel_cache import taking_turns
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.targets.cuda.library_ops import Cudnn, Workspace

MOST_LINES = 5  # the most failures of one trial that get a warning each
Subjects = Mapping[str, Graph]  # by the key of its verdict, a graph that holds just one kernel or library call


def needs_proof(plan: Plan, settings: Settings) -> bool:
    """Say whether the plan has generated CUDA kernels or library calls, and the settings ask for their trial."""
    return bool(plan.generated) and not plan.target.on_cpu and settings.tries_kernels


@compiling()
def proven(plan: Plan, settings: Settings, pipeline: Pipeline | None = None, budget: int | None = None) -> Plan:
    """Return the plan if all its kernels pass the trial, or else a new plan with stock forms for the kernels that fail.

    Only kernels without a remembered verdict are tried, and a plan that needs no trial is returned as it is. A new plan
    is made with `pipeline`, by default a plain one for the plan's target, and within `budget` if it can be.
    """
    if not needs_proof(plan, settings):
        return plan
    verdicts = verdicts_on(gpu_at(settings.device.index))
    return without_failures(
        plan, settings, verdicts, lambda subjects: _try(subjects, settings, verdicts), pipeline, budget
    )


def without_failures(
    plan: Plan,
    settings: Settings,
    verdicts: Verdicts,
    judge: Callable[[Subjects], None],
    pipeline: Pipeline | None = None,
    budget: int | None = None,
) -> Plan:
    """Return the plan with stock kernels for those whose verdict is a failure, or the plan itself if none is.

    `judge` gets a graph for each kernel by its verdict's key, and must add the missing verdicts to `verdicts`. It
    repeats until nothing fails, since a new plan may have new kernels. The keys depend on the runtime's `settings`. A
    new plan is made with `pipeline`, by default a plain one for the plan's target, and within `budget` if it can be.
    """
    while True:
        keys = keys_of(plan, plan.graph.bounds, settings)
        if not verdicts.keys() >= {*keys.values(), STREAM, CAPTURE}:
            judge(_subjects(keys, plan.graph.bounds))
        is_unordered = STREAM in verdicts and verdicts[STREAM].fault
        failed = {node for node, key in keys.items() if is_unordered or verdicts[key].fault}
        if not failed:
            return plan
        try:
            plan = with_stock_forms(plan, failed, pipeline or Pipeline(target=plan.target), budget)
        except GraphcError as error:
            error.notes.append("stock kernels were to replace some that did not pass the trial on this GPU")
            error.notes.append("kernels='generated' runs those unproven")
            raise


@compiling()
def proven_at(plan: Plan, sizes: Sizes, settings: Settings, pipeline: Pipeline | None, budget: int | None) -> Plan:
    """Find cuDNN engines for one size of a plan for a range, where the engines that passed at its bounds do not all
    fit.

    Return the plan, or a new plan with the stock form of each convolution that has no engine.
    """
    keys = {node: key for node, key in keys_of(plan, sizes, settings).items() if isinstance(node.op, Cudnn)}
    verdicts = verdicts_on(gpu_at(settings.device.index))
    _try(_subjects(keys, sizes), settings, verdicts)
    if failed := {node for node, key in keys.items() if verdicts[key].fault}:
        return proven(
            with_stock_forms(plan, failed, pipeline or Pipeline(target=plan.target), budget), settings, pipeline, budget
        )
    return plan


@compiling()
def try_again(plan: Plan, settings: Settings) -> list[Finding]:
    """Run the trial for all of a plan, whatever is remembered, and let its verdicts replace the earlier ones."""
    verdicts = verdicts_on(gpu_at(settings.device.index))
    return _kept(run_trial(_subjects(keys_of(plan, {}, settings), {}), settings, verdicts.setup, {}), verdicts)


def _kept(trial: Iterable[Finding], verdicts: Verdicts) -> list[Finding]:
    """Return the findings of a trial, and remember them. After Ctrl-C, the next compile goes on from there."""
    findings: list[Finding] = []
    try:
        for finding in trial:
            findings.append(finding)
    finally:
        verdicts.keep({each.key: each.remembered for each in findings})
    return findings


def keys_of(plan: Plan, sizes: Sizes, settings: Settings) -> dict[Node, str]:
    """Return the key of the verdict on each of the plan's generated kernels and library calls."""
    return {node: key_of(plan, node, sizes, settings) for node in plan.generated if not isinstance(node.op, Workspace)}


def _subjects(keys: Mapping[Node, str], sizes: Sizes) -> Subjects:
    """Return, for each distinct key, a graph that holds just the first node with that key."""
    firsts: dict[str, Node] = {}
    for node, key in keys.items():
        firsts.setdefault(key, node)
    return {key: graph_of_one(node, sizes) for key, node in firsts.items()}


def _try(subjects: Subjects, settings: Settings, verdicts: Verdicts) -> None:
    """Run the trial for whatever has no verdict, and warn of each failure.

    Ranks that want the same trial take turns.
    """
    with taking_turns(f"trial_{min(subjects, default='')}"):
        verdicts.reload()
        if verdicts.keys() >= {*subjects, STREAM, CAPTURE}:
            return
        findings = _kept(run_trial(subjects, settings, verdicts.setup, verdicts), verdicts)
    lines = [str(each) for each in findings if each.verdict.fault and each.name]
    for line in lines[:MOST_LINES]:
        warnings.warn(line, stacklevel=1)
    if len(lines) > MOST_LINES:
        warnings.warn(f"{len(lines) - MOST_LINES} more kernels or engines failed the trial", stacklevel=1)
