"""Breaks single kernels and engines of the stand-ins. Run as a module, it is a trial's process with such a fault."""

import ctypes
import os
import sys
import time

import pytest

from graphc.runtime.cuda import nvidia
from tests.cuda import stand_ins

WIDTH = 5  # the channels of the one convolution that is broken; the trial's own step has none such


def strike(fault, numbers):
    if fault == "wrong":
        numbers[-1] += 1
    elif fault == "crash":
        ctypes.string_at(0)
    elif fault == "hang":
        time.sleep(3600)


def install(patch, victim, fault):
    """The victim is a kernel's name, `engine N`, `engines`, or `graphs`."""
    driver = stand_ins.on_the_cpu_provider(patch)
    patch.setattr(driver, "capability", 75 if victim == "engines" else 90)  # so that graphc's own is none of them
    patch.setattr(driver, "free", 0 if fault == "full" else driver.free)
    cudnn, submit, compile_for_host = nvidia.library("cudnn"), driver.submit, nvidia.cached_cubin
    broken = cudnn.ENGINES if victim == "engines" else [int(victim[7:])] if victim.startswith("engine") else []

    def convolve(engine, name, x, w, y, *window):
        stand_ins.convolve(name, x, w, y, *window)
        if engine in broken and name == "cudnn_forward" and len(w) == WIDTH:
            strike(fault, y[0, 0, 0])

    def finalize(descriptor):
        described = cudnn.descriptors[descriptor]
        if described["kind"] == 5 and (engine := described[401][0][300][0])[1301][0] in broken:  # a plan
            (operation,) = engine[1300][0][801]
            if 703 in operation and operation[703][0][902][0] == WIDTH:
                return 4000
        return 0

    def refuse_five_images(descriptor):
        described = cudnn.descriptors[descriptor]
        (operation,) = described[401][0][300][0][1300][0][801] if described["kind"] == 5 else [{}]
        return 3000 * (704 in operation and operation[704][0][902][:2] == [5, 3])

    def launch(name, stream, work, size=0):
        def spoilt():
            failure = work()
            strike(fault, first_result())
            return failure

        def first_result():
            """The victim has one operand. Its parameter is the scratch's address, and then the arguments."""
            return (ctypes.c_float * 1).from_address(stand_ins.at(parameter + 16).value)

        parameter = driver.parameter
        if name == "cuGraphLaunch" and victim == "graphs":
            return strike(fault, [0])  # and nothing runs
        return submit(name, stream, spoilt if name == victim else work, size)

    def compile_all_but_the_victim(source, capability):
        return b"no library" if victim in source else compile_for_host(source, capability)

    patch.setattr(cudnn, "convolve", convolve)
    patch.setattr(driver, "submit", launch)
    if fault == "size":
        patch.setattr(cudnn, "finalize", refuse_five_images)
    if fault == "memory":
        patch.setattr(cudnn, "finalize", lambda descriptor: 4004 * (cudnn.descriptors[descriptor]["kind"] == 5))
    if fault == "plan":
        patch.setattr(cudnn, "finalize", finalize)
        if victim.startswith("kernel_"):
            patch.setattr(nvidia, "cached_cubin", compile_all_but_the_victim)
    return driver


if __name__ == "__main__":
    from graphc.trial.__main__ import main

    with open(os.environ["TRIALS"], "a") as log:
        print("started", file=log)
    install(pytest.MonkeyPatch(), *sys.argv[1:])
    main()
