"""A machine on which every buffer lies against a page that may not be touched."""

import ctypes
import mmap

import numpy as np

from graphc.ir import Weight
from graphc.ir.dims import round_up
from graphc.runtime.cpu import HostBlock
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings

LIBC = ctypes.CDLL(None)


class Guarded(HostBlock):
    """A block that starts as NaNs, and one of whose ends touches a forbidden page."""

    def __init__(self, size, at_end, alignment=1):
        size = round_up(size, alignment)
        pages = round_up(size, mmap.PAGESIZE)
        whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
        whole[:] = 255
        for start in 0, mmap.PAGESIZE + pages:
            assert not LIBC.mprotect(ctypes.c_void_p(whole.ctypes.data + start), mmap.PAGESIZE, 0)
        start = mmap.PAGESIZE + (pages - size if at_end else 0)
        super().__init__(whole[start:], size)


class GuardedMachine(Machine):
    def __init__(self, threads, at_end, alignment=1):
        super().__init__(Settings(threads=threads))
        self.guarded = lambda size: Guarded(size, at_end, alignment)

    def _make_scratch(self, size):
        self._scratch = self._scratch if isinstance(self._scratch, Guarded) else self.guarded(size)

    def _addresses(self, plan):
        addresses = super()._addresses(plan)
        blocks = [self.guarded(buffer.size) for buffer in plan.buffers]
        for node, (block, offset) in addresses.items():
            if isinstance(node.op, Weight):
                addresses[node] = self.guarded(node.type.nbytes), 0
                addresses[node][0].owner[: node.type.nbytes] = block.owner[offset : offset + node.type.nbytes]
            elif plan.address(node)[0] is None:
                addresses[node] = blocks[plan.places[node].buffer], plan.places[node].offset
        return addresses
