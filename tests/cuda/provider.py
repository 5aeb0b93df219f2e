"""Runs onnxruntime's real CUDA provider over stand-ins for NVIDIA's libraries. It needs a process of its own."""

import ctypes
import re
import subprocess
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from graphc.runtime import devices
from tests.cuda import stand_ins
from tests.helpers import leave_out_the_trial

BODIES = Path(__file__).with_name("runtime_stand_in.c")
CUDNN = Path(__file__).with_name("cudnn_stand_in.c")
PROVIDER = Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)


def load_libraries(folder):
    """Each has the name of one that the provider needs, and every function that it takes from there."""
    listing = subprocess.run(["nm", "-D", "--undefined-only", PROVIDER], capture_output=True, text=True, check=True)
    functions = {"libcurand.so.10": []}  # it is linked, and never called
    for name, library in re.findall(r" U (_*cu\w+)(?:@(\S+))?$", listing.stdout, re.MULTILINE):
        functions.setdefault(library or "libcuda.so.1", []).append(name)
    # The provider looks these up at their first use.
    functions["libcudnn.so.9"] = sorted(
        {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())}
    )
    header = next(file for file in metadata.files("nvidia-cuda-runtime") if file.name == "driver_types.h")
    loaded = {}
    for library, names in functions.items():
        source, versions = folder / f"{library}.c", folder / f"{library}.map"
        source.write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in names))
        versions.write_text(f"{library} {{ global: *; }};")
        bodies = [BODIES, f"-I{header.locate().parent}"] if "cudart" in library else [CUDNN] * ("cudnn" in library)
        flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{library},--version-script,{versions}"]
        subprocess.run(["gcc", *flags, source, *bodies, "-o", folder / library], check=True)
        loaded[library.partition(".")[0]] = ctypes.CDLL(str(folder / library), ctypes.RTLD_GLOBAL)
    return loaded


class Gpu:
    """What the provider and graphc do on the GPU, as `(event, stream, bytes)`. A capture records, and a replay runs."""

    def __init__(self, patch, folder):
        self.events, self.recording, self.graphs, self.computes = [], None, {}, True
        self.reads_counts = False  # as NonZero does. No kernel has computed one, so it could ask for any size
        self.listener = LISTENER(self._hear)
        runtime = load_libraries(folder)["libcudart"]
        ctypes.c_void_p.in_dll(runtime, "listener").value = ctypes.cast(self.listener, ctypes.c_void_p).value
        self.driver = stand_ins.install(patch, self._submit)
        leave_out_the_trial(patch)  # nothing agrees with stock kernels that compute nothing
        patch.setattr(devices, "cuda_problem", lambda index=0: None)  # its test convolution would compute nothing

    def on_event(self, event, size):
        """For a test to replace."""

    def _submit(self, name, stream, work, size=0):
        self.events.append((name, stream, size))
        self.on_event(name, size)
        if self.recording is not None:
            return self.recording.append(work)
        return work() if self.computes or size else None

    def _hear(self, event, stream, to, source, size):
        event = event.decode()
        self.events.append((event, stream, size))
        self.on_event(event, size)
        if self.reads_counts and (event, size) == ("device to host", 4):
            ctypes.memset(source, 0, size)
        if event == "begin capture":
            self.recording = []
        elif event == "end capture":
            self.graphs[to], self.recording = self.recording, None
        elif event == "replay":
            for work in self.graphs[to] if self.computes else ():
                work()
        elif size and self.recording is not None:
            self.recording.append(lambda: ctypes.memmove(to, source, size))

    def during(self, function, *arguments):
        self.events = []
        return function(*arguments), self.events
