"""The driver, NVRTC, cuDNN and cuBLAS on the host: kernels run on the shim, and the libraries compute in NumPy.

They take the same C calls as the real ones, and know nothing of graphc's ops.
"""

import ctypes
import functools
import hashlib
import itertools
import mmap
import os
import re
import subprocess
import tempfile
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np
from filelock import FileLock

from graphc.runtime.cuda import calls, gpu, nvidia
from graphc.runtime.cuda.stream import Stream

SHIM = Path(__file__).with_name("host_shim.h")
CHECKS = ["-fsanitize=alignment,signed-integer-overflow,bounds", "-fsanitize-undefined-trap-on-error"]
TEMPORARY = tempfile.TemporaryDirectory()
BUILT = os.environ.setdefault("GRAPHC_HOST_KERNELS", TEMPORARY.name)  # a trial's process shares them with its parent
FAILED = 999
CUDNN_ELEMENTS = {4: ctypes.c_float} | dict.fromkeys([1, 7, 8, 9], ctypes.c_int)  # the others have 64 bits
CUDNN_TYPES = {0: np.float32, 2: np.float16, 9: ml_dtypes.bfloat16}
CUBLAS_TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}


def compile_for_host(source, capability=0):
    """In place of NVRTC. The path of the library stands for the machine code."""
    path = Path(BUILT, hashlib.sha256(source.encode()).hexdigest())
    with FileLock(f"{path}.lock"):  # ranks share the folder, and one would load what another has half written
        if not path.exists():
            _build_for_host(source, path)
    return bytes(path)


def _build_for_host(source, path):
    entries = "".join(
        f'extern "C" void host_{name}(void *given) {{ host::pass({stem}_parts::{name}, given); }}\n'
        for name, stem in re.findall(r"(?:ENTRY|void) ((kernel_[0-9a-f]+)\w*)\(", source)
    )
    path.with_suffix(".cu").write_text(source + entries)
    flags = [
        "-O0",
        "-w",
        "-nostdinc++",
        "-fPIC",
        "-shared",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-fcf-protection=none",
        *CHECKS,
    ]
    subprocess.run(["g++", "-x", "c++", *flags, f'-DPROGRAM="{path}.cu"', SHIM, "-o", path], check=True)


def at(address, type=ctypes.c_int64):
    return type.from_address(address)


def tensor(address, dtype, shape, strides):
    size = np.dtype(dtype).itemsize
    span = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * size
    return np.ndarray(shape, dtype, (ctypes.c_char * span).from_address(address), 0, [size * n for n in strides])


class Library:
    """Each method whose name starts with `cu` becomes a C function of integers, which fails if the method raises."""

    def __init__(self, submit):
        self.submit = submit
        for name in [name for name in dir(self) if name.startswith("cu")]:
            method = getattr(self, name)
            signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * (method.__code__.co_argcount - 1))
            setattr(self, name, signature(lambda *arguments, method=method: self._call(method, arguments)))

    def _call(self, method, arguments):
        try:
            return method(*(ctypes.c_int64(x or 0).value for x in arguments)) or 0
        except Exception:
            traceback.print_exc()
            return FAILED


class Driver(Library):
    capability, version, free = 90, 13020, 1 << 40

    def __init__(self, submit):
        super().__init__(functools.partial(self.record_or, submit))
        self.recording, self.graphs, self.parameter = None, {}, 0
        self.modules, self.functions, self.handles, self.pinned = [], [], itertools.count(0x100000, 16), {}

    def cuInit(self, flags):
        pass

    def cuDeviceGetCount(self, count):
        at(count, ctypes.c_int).value = 1

    def cuDriverGetVersion(self, version):
        at(version, ctypes.c_int).value = self.version

    def cuDeviceGet(self, device, index):
        at(device, ctypes.c_int).value = index

    def cuDeviceGetAttribute(self, value, attribute, device):
        at(value, ctypes.c_int).value = {16: 2, 75: self.capability // 10, 76: self.capability % 10}[attribute]

    def cuDeviceGetName(self, name, room, device):
        ctypes.memmove(name, b"stand-in\0", 9)

    def cuCtxSynchronize(self):
        pass

    def cuDevicePrimaryCtxRetain(self, context, device):
        at(context).value = 1

    def cuCtxSetCurrent(self, context):
        assert context == 1

    def cuMemGetInfo_v2(self, free, total):
        at(free).value = at(total).value = self.free

    def cuStreamCreate(self, stream, flags):
        at(stream).value = next(self.handles)

    def cuEventCreate(self, event, flags):
        at(event).value = next(self.handles)

    def cuEventRecord(self, event, stream):
        self.recorded = event, stream

    def cuStreamWaitEvent(self, stream, event, flags):
        assert event == self.recorded[0]
        return self.submit(f"wait for {self.recorded[1]}", stream, lambda: None)

    def cuStreamSynchronize(self, stream):
        return self.submit("wait", stream, lambda: None)

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.recording, self.last = [], []

    def cuStreamUpdateCaptureDependencies_v2(self, stream, nodes, edges, count, flags):
        assert flags == 1
        self.last = list(at(nodes, ctypes.c_int64 * count)) if count else []

    def cuStreamGetCaptureInfo_v3(self, stream, status, number, graph, nodes, edges, count):
        self.answer = (ctypes.c_int64 * len(self.last))(*self.last)
        at(nodes).value, at(count).value = ctypes.addressof(self.answer), len(self.last)

    def cuStreamEndCapture(self, stream, graph):
        at(graph).value = handle = next(self.handles)
        self.graphs[handle], self.recording = self.recording, None

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        at(runnable).value = handle = next(self.handles)
        self.graphs[handle] = self.graphs[graph]

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def cuGraphExecDestroy(self, runnable):
        del self.graphs[runnable]

    def cuGraphLaunch(self, runnable, stream):
        """Of the nodes that may run, the last runs first, so that a missing dependency shows."""
        nodes, done = self.graphs[runnable], set()

        def run(number):
            if number not in done:
                done.add(number)
                for earlier in nodes[number][0][::-1]:
                    run(earlier)
                assert not nodes[number][1]()

        return self.submit("cuGraphLaunch", stream, lambda: [run(n) for n in range(len(nodes))[::-1]] and 0)

    def record_or(self, submit, name, stream, work, size=0):
        if self.recording is None:
            return submit(name, stream, work, size)
        self.recording.append((self.last, work))
        self.last = [len(self.recording) - 1]
        return 0

    def cuMemHostAlloc(self, address, size, flags):
        memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        memory[:] = 255
        at(address).value = memory.ctypes.data
        self.pinned[memory.ctypes.data] = memory

    def cuMemFreeHost(self, address):
        del self.pinned[address]

    def cuMemcpyAsync(self, to, source, size, stream):
        def place(address):
            is_pinned = any(first <= address <= first + len(x) - size for first, x in self.pinned.items())
            return "host" if is_pinned else "device"

        def copy():
            ctypes.memmove(to, source, size)

        return self.submit(f"{place(source)} to {place(to)}", stream, copy, size)

    def cuModuleLoadData(self, module, image):
        at(module).value = len(self.modules)
        self.modules.append(ctypes.CDLL(ctypes.string_at(image).decode()))

    def cuModuleGetFunction(self, function, module, name):
        at(function).value = len(self.functions)
        self.functions.append((self.modules[module], ctypes.string_at(name).decode()))

    def cuLaunchKernel(self, function, blocks, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
        assert (y, z, threads, threads_y, threads_z, shared, extra) == (1, 1, 256, 1, 1, 0, 0) and 0 < blocks < 2**31
        module, name = self.functions[function]
        self.parameter = at(parameters).value
        parameter = ctypes.c_void_p(self.parameter)
        return self.submit(name, stream, lambda: module.launch(module[f"host_{name}"], blocks, parameter))


class Cudnn(Library):
    """The numbers of descriptors and attributes are those of cudnn_graph.h."""

    WORKSPACE, ENGINES = 4096, (7, 3)

    def __init__(self, submit):
        super().__init__(submit)
        self.descriptors, self.numbers, self.stream = {}, itertools.count(1), None

    def cudnnGetVersion(self):
        return 92900

    def cudnnCreate(self, handle):
        at(handle).value = 1

    def cudnnDestroy(self, handle):
        pass

    def cudnnSetStream(self, handle, stream):
        self.stream = stream

    def cudnnBackendCreateDescriptor(self, kind, descriptor):
        at(descriptor).value = number = next(self.numbers)
        self.descriptors[number] = {"kind": kind}

    def cudnnBackendDestroyDescriptor(self, descriptor):
        del self.descriptors[descriptor]

    def cudnnBackendSetAttribute(self, descriptor, name, type, count, elements):
        values = list(at(elements, CUDNN_ELEMENTS.get(type, ctypes.c_int64) * count))
        self.descriptors[descriptor][name] = [self.descriptors[x] for x in values] if type == 15 else values

    def cudnnBackendFinalize(self, descriptor):
        return self.finalize(descriptor)

    def finalize(self, descriptor):
        """For a test to replace."""

    def cudnnBackendGetAttribute(self, descriptor, name, type, room, count, elements):
        """Each mode's ranking lists all engines, which have no notes and no knobs."""
        described = self.descriptors[descriptor]
        at(count).value = {202: len(self.ENGINES), 302: 0, 1303: 0, 1305: 0}.get(name, 1)
        if name == 202 and room:
            for config, number in zip(at(elements, ctypes.c_int64 * room), self.ENGINES, strict=True):
                self.descriptors[config][300] = [{1301: [number]}]
        elif name == 300:
            self.descriptors[at(elements).value] |= described[300][0]
        elif name in (402, 1301):
            at(elements).value = self.WORKSPACE if name == 402 else described[1301][0]

    def cudnnBackendExecute(self, handle, plan, pointers):
        stream, self.stream = self.stream, None
        engine, pointers = self.descriptors[plan][401][0][300][0], self.descriptors[pointers]
        (operation,) = engine[1300][0][801]
        addresses = dict(zip(pointers[1000], pointers[1001], strict=True))

        def array(described):
            assert addresses[described[906][0]] % min(16, described[900][0]) == 0
            return tensor(addresses[described[906][0]], CUDNN_TYPES[described[901][0]], described[902], described[903])

        name, first = {10: ("cudnn_forward", 700), 12: ("cudnn_backward_data", 706), 11: ("cudnn_backward_filter", 712)}[operation["kind"]]  # fmt: skip
        alpha, beta, window, *described = (operation[first + i][0] for i in range(6))
        w, x, y = map(array, described)
        assert (alpha, beta, window[100], window[101]) == (1, 0, [0], [1]) and window[104] == window[105]

        def work():
            ctypes.memset(pointers[1003][0], 255, self.WORKSPACE)
            self.convolve(engine[1301][0], name, x, w, y, window[103], window[105], window[102])

        return self.submit(name, stream, work)

    def convolve(self, engine, *arguments):
        convolve(*arguments)


@np.errstate(all="ignore")
def convolve(name, x, w, y, strides, pads, dilations):
    """Writes the one of the three that the operation computes."""
    groups, kernel = x.shape[1] // w.shape[1], w.shape[2:]
    spans = zip(x.shape[2:], pads, dilations, kernel, strides, strict=True)
    assert y.shape == (len(x), len(w), *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, p, d, k, s in spans))
    target = {"cudnn_forward": y, "cudnn_backward_data": x, "cudnn_backward_filter": w}[name]
    image, filters, rows = (np.zeros(a.shape, "f") if a is target else a.astype("f") for a in (x, w, y))
    image = np.pad(image, [(0, 0), (0, 0), *zip(pads, pads, strict=True)])
    by_group = rows.reshape(len(x), groups, len(w) // groups, -1)
    for tap in np.ndindex(kernel):
        parts = zip(tap, dilations, strides, y.shape[2:], strict=True)
        window = image[:, :, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in parts)]
        met, weights = (
            window.reshape(len(x), groups, w.shape[1], -1),
            filters[:, :, *tap].reshape(groups, -1, w.shape[1]),
        )
        if target is y:
            by_group += weights @ met
        elif target is x:
            window += (weights.mT @ by_group).reshape(window.shape)
        else:
            filters[:, :, *tap] = (by_group @ met.mT).sum(0).reshape(w.shape[:2])
    inside = image[:, :, *(slice(p, p + n) for p, n in zip(pads, x.shape[2:], strict=True))]
    target[...] = by_group.reshape(y.shape) if target is y else inside if target is x else filters


class Cublas(Library):
    def cublasCreate_v2(self, handle):
        at(handle).value = 1

    def cublasDestroy_v2(self, handle):
        pass

    def cublasSetMathMode(self, handle, mode):
        pass

    def cublasSetStream_v2(self, handle, stream):
        self.stream, self.workspace = stream, None

    def cublasSetWorkspace_v2(self, handle, address, size):
        self.workspace = address, size

    def cublasGemmStridedBatchedEx(
        self, handle, trans_a, trans_b, m, n, k, alpha, a, a_type, lda, a_stride, b, b_type, ldb, b_stride, beta,
        c, c_type, ldc, c_stride, count, compute_type, algorithm,
    ):  # fmt: skip
        def matrices(address, type, rows, columns, leading, stride, is_transposed=False):
            """By columns."""
            assert leading >= (columns if is_transposed else rows)
            strides = (stride, leading, 1) if is_transposed else (stride, 1, leading)
            return tensor(address, CUBLAS_TYPES[type], (count, rows, columns), strides)

        @np.errstate(all="ignore")
        def multiply():
            ctypes.memset(end_of_workspace - 64, 255, 64)
            result[...] = left.astype("f") @ right.astype("f")

        assert (at(alpha, ctypes.c_float).value, at(beta, ctypes.c_float).value) == (1, 0)
        left = matrices(a, a_type, m, k, lda, a_stride, trans_a)
        right = matrices(b, b_type, k, n, ldb, b_stride, trans_b)
        result, self.compute_type = matrices(c, c_type, m, n, ldc, c_stride), compute_type
        end_of_workspace = sum(self.workspace)
        return self.submit("cublas_product", self.stream, multiply)


def install(patch, submit=lambda name, stream, work, size=0: work()):
    """`submit` gets each launch, to run it now or later."""
    driver = Driver(submit)
    libraries = {"cudnn": Cudnn(driver.submit), "cublas": Cublas(driver.submit)}
    patch.setattr(nvidia, "versions", lambda: {"cuDNN": str(libraries["cudnn"].cudnnGetVersion()), "cuBLAS": "13.6.0"})
    patch.setattr(nvidia, "driver", lambda: driver)
    patch.setattr(nvidia, "library", libraries.__getitem__)
    patch.setattr(nvidia, "cached_cubin", compile_for_host)
    gpu.gpu_at.cache_clear()
    return driver


def on_the_cpu_provider(patch):
    """Plans with generated CUDA kernels then run on the device `cpu`, where their stock kernels compute too."""
    patch.setattr(
        "graphc.runtime.machine.handles_for", lambda settings, _: calls.Handles(settings, Stream(gpu.gpu_at(0)))
    )
    patch.setattr("graphc.runtime.devices.has_gpu", lambda device: True)
    return install(patch)
