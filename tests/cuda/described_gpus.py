"""cuDNN plans with no GPU, for one that is described to it."""

import json

from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn import Planner
from graphc.runtime.cuda.cudnn_descriptors import Descriptor, Kind, Type

DEVICE_PROPERTIES, AS_JSON, OF_HEURISTICS, OF_PLAN, OF_ENGINE = 38, 2702, 204, 407, 1307  # of cudnn_graph.h
COMMON = {
    "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536, "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536,
    "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 0, "isTccDriver": 0,
    "supportCoopLaunch": 1, "memoryBusWidth": 5120, "cudaDeviceId": 0, "driverVer": 13020, "totalGlobalMem": 80 << 30,
    "oversizedSharedMemoryPerBlock": 0,
}  # fmt: skip
GPUS = {
    80: {"deviceName": "NVIDIA A100", "multiProcessorCount": 108, "maxSharedMemoryPerBlockOptin": 166912, "l2CacheSize": 40 << 20, "smClockRateKHz": 1410000, "memClockRateKHz": 1593000},
    90: {"deviceName": "NVIDIA H100", "multiProcessorCount": 132, "maxSharedMemoryPerBlockOptin": 232448, "l2CacheSize": 50 << 20, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000},
}  # fmt: skip


def planner_for(capability, tf32=False, deterministic=False):
    library, text = nvidia.library("cudnn"), json.dumps(COMMON | GPUS[capability] | {"deviceVer": capability * 10})
    gpu = (Type.DESCRIPTOR, [Descriptor(library, DEVICE_PROPERTIES, {AS_JSON: (Type.CHAR, text.encode())})])
    on_gpu = {Kind.HEURISTICS: {OF_HEURISTICS: gpu}, Kind.PLAN: {OF_PLAN: gpu}, Kind.ENGINE: {OF_ENGINE: gpu}}
    return Planner(library, on_gpu, tf32, deterministic)
