"""NCCL and CUDA's streams on the host, behind their C interfaces. The members of a communicator meet in a folder.

A stream does its work as late as it may: only when something waits for it. So a missing wait gives wrong numbers.
"""

import collections
import ctypes
import itertools
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from graphc.runtime.cuda import gpu, nvidia
from graphc.runtime.cuda.nccl import UniqueId
from graphc.runtime.cuda.stream import Stream
from tests.cuda import stand_ins
from tests.cuda.stand_ins import at

TYPES = {1: np.uint8, 2: np.int32, 4: np.int64, 7: np.float32, 8: np.float64}  # as in nccl.h


class Driver(stand_ins.Driver):
    """`of_kernels` holds the machines' streams. Those in `eager` run at once, as their kernels on the CPU do."""

    def __init__(self, uuid):
        super().__init__(self.queue)
        self.uuid, self.of_kernels, self.eager, self.events = uuid, {}, set(), {}
        self.queues, self.done = collections.defaultdict(list), collections.Counter()
        self.follows_the_kernels = set()  # the streams that have waited for a machine's since their last message

    def queue(self, name, stream, work, size=0):
        self.queues[stream].append(work)
        if stream in self.eager:
            self.drain(stream, len(self.queues[stream]))

    def drain(self, stream, end):
        while self.done[stream] < end:
            self.done[stream] += 1
            self.queues[stream][self.done[stream] - 1]()

    def cuCtxGetDevice(self, device):
        at(device, ctypes.c_int).value = 0

    def cuDeviceGetUuid_v2(self, uuid, device):
        ctypes.memset(uuid, self.uuid, 16)

    def cuEventRecord(self, event, stream):
        self.events[event] = stream, len(self.queues[stream])

    def cuStreamWaitEvent(self, stream, event, flags):
        other, end = self.events[event]
        if other in self.of_kernels:
            self.follows_the_kernels.add(stream)
        self.queue("wait", stream, lambda: self.drain(other, end))

    def cuStreamSynchronize(self, stream):
        self.drain(stream, len(self.queues[stream]))


class Member:
    """One end of a communicator."""

    def __init__(self, folder, count, index):
        self.folder, self.count, self.index = folder, count, index
        self.sent, self.received = collections.defaultdict(itertools.count), collections.defaultdict(itertools.count)

    def send(self, array, to):
        path = self.folder / f"{self.index}-{to}-{next(self.sent[to])}"
        path.with_suffix(".part").write_bytes(array.tobytes())
        path.with_suffix(".part").rename(path)

    def receive(self, dtype, source):
        path = self.folder / f"{source}-{self.index}-{next(self.received[source])}"
        while not path.exists():
            time.sleep(0.001)
        data = path.read_bytes()
        path.unlink()
        return np.frombuffer(data, dtype)

    def everyones(self, own):
        for member in range(self.count):
            self.send(own, member)
        return [self.receive(own.dtype, member) for member in range(self.count)]


def array(address, count, type):
    return np.frombuffer(at(address, ctypes.c_char * (count * np.dtype(TYPES[type]).itemsize)), TYPES[type])


class Nccl(stand_ins.Library):
    """`calls` counts the messages of programs, without those of the start. `waiting` of them have not run yet."""

    def __init__(self, driver, folder):
        self.driver, self.folder, self.members, self.group = driver, folder, [], None
        self.calls, self.aborted, self.waiting, self.most_waiting = collections.Counter(), threading.Event(), 0, 0
        for name in [name for name in dir(self) if name.startswith("nccl")]:
            method = getattr(self, name)
            types = [UniqueId if each == "id" else ctypes.c_void_p for each in method.__code__.co_varnames]
            signature = ctypes.CFUNCTYPE(ctypes.c_int, *types[1 : method.__code__.co_argcount])
            setattr(self, name, signature(lambda *arguments, method=method: self._call(method, arguments)))

    def _call(self, method, arguments):
        """An id comes by value, and the method gets its address."""
        return super()._call(method, [ctypes.addressof(x) if isinstance(x, UniqueId) else x for x in arguments])

    def _add(self, name, stream, work):
        self.group.append((name, stream, work))

    def ncclGetUniqueId(self, result):
        ctypes.memmove(result, Path(tempfile.mkdtemp(dir=self.folder)).name.rjust(128).encode(), 128)

    def ncclCommInitRank(self, result, count, id, index):
        member = Member(Path(self.folder, ctypes.string_at(id, 128).decode().lstrip()), count, index)
        member.everyones(np.zeros(1))
        at(result).value = len(self.members)
        self.members.append(member)

    def ncclCommAbort(self, comm):
        self.aborted.set()

    def ncclGroupStart(self):
        assert self.group is None
        self.group = []

    def ncclGroupEnd(self):
        group, self.group = sorted(self.group, key=lambda each: each[0] == "recv"), None
        if threading.current_thread() is threading.main_thread():
            assert {stream for _, stream, _ in group} <= self.driver.of_kernels.keys() | self.driver.follows_the_kernels
            self.driver.follows_the_kernels.clear()
            self.calls.update(name for name, _, _ in group)
            self.waiting += 1
            self.most_waiting = max(self.most_waiting, self.waiting)
            group.append(("count", group[0][1], lambda: setattr(self, "waiting", self.waiting - 1)))
        for name, stream, work in group:
            self.driver.queue(name, stream, work)

    def ncclAllReduce(self, x, y, count, type, op, comm, stream):
        def work():
            array(y, count, type)[:] = np.sum(self.members[comm].everyones(array(x, count, type)), 0)

        assert op == 0
        self._add("all_reduce", stream, work)

    def ncclReduce(self, x, y, count, type, op, root, comm, stream):
        def work():
            total = np.sum(self.members[comm].everyones(array(x, count, type)), 0)
            if self.members[comm].index == root:
                array(y, count, type)[:] = total

        assert op == 0
        self._add("reduce", stream, work)

    def ncclBroadcast(self, x, y, count, type, root, comm, stream):
        def work():
            own = array(x, count if self.members[comm].index == root else 0, type)
            array(y, count, type)[:] = self.members[comm].everyones(own)[root]

        self._add("broadcast", stream, work)

    def ncclAllGather(self, x, y, count, type, comm, stream):
        def work():
            whole = np.concatenate(self.members[comm].everyones(array(x, count, type)))
            array(y, count * self.members[comm].count, type)[:] = whole

        self._add("all_gather", stream, work)

    def ncclSend(self, x, count, type, peer, comm, stream):
        self._add("send", stream, lambda: self.members[comm].send(array(x, count, type), peer))

    def ncclRecv(self, y, count, type, peer, comm, stream):
        def work():
            array(y, count, type)[:] = self.members[comm].receive(TYPES[type], peer)

        self._add("recv", stream, work)


def install(patch, folder, uuid, kind=Nccl):
    """Return the stand-in for NCCL, which is of this `kind`, on a GPU with this UUID."""
    nccl = kind(driver := Driver(uuid), folder)
    patch.setattr(nvidia, "driver", lambda: driver)
    patch.setattr(
        nvidia,
        "library",
        {"nccl": nccl, "cublas": stand_ins.Cublas(driver.queue), "cudnn": stand_ins.Cudnn(driver.queue)}.__getitem__,
    )
    gpu.gpu_at.cache_clear()
    return nccl


def stream_of_kernels(nccl, stream=None):
    """Note a machine's stream, and return it. A machine on the CPU has none, and gets an eager one."""
    if stream is None:
        stream = Stream(gpu.gpu_at(0))
        nccl.driver.eager.add(stream.handle)
    nccl.driver.of_kernels[stream.handle] = stream  # it stays alive, so that no bucket gets its handle
    return stream
