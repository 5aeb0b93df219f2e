"""Engines on several MPI ranks of one thread each. The parent talks to rank 0, as it does to any other engine."""

import json
import os
import shutil
import subprocess
import sys
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

from tools.benchmarks.worker import serve


def start(name, ranks, case, device):
    """The connection to rank 0, and the launcher's process."""
    folder = Path(case["folder"])
    (folder / "case.json").write_text(json.dumps(case))
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with Listener(str(folder / "ranks.socket")) as listener:
        process = subprocess.Popen(
            [mpiexec, "-n", str(ranks), sys.executable, "-m", __name__, name, str(folder), device]
        )
        return listener.accept(), process


class Shared:
    """The parent's connection, as all ranks see it."""

    def __init__(self, world, folder):
        self.world, self.link = world, Client(f"{folder}/ranks.socket") if world.rank == 0 else None
        self.turn, self.turns = Path(folder, f"turn-{world.exchange(os.getpid())[0]}"), 0

    def send(self, message):
        if isinstance(message, dict):
            message["growth_bytes"] = max(self.world.exchange(message["growth_bytes"]))
        if self.link:
            self.link.send(message)

    def recv(self):
        """The others sleep until their turn: waiting in MPI would take time from the engine that is being timed."""
        self.turns += 1
        flag = self.turn.with_suffix(f".{self.turns}")
        message = self.link.recv() if self.link else None
        if self.link:
            flag.touch()
        while not flag.exists():
            time.sleep(0.05)
        return self.world.exchange(message)[0]

    def goes_on(self, own):
        return bool(self.world.numbers(own)[0, 0])


if __name__ == "__main__":
    from graphc.runtime.world import world

    name, folder, device = sys.argv[1:]
    pipe = Shared(world(), folder)
    serve(pipe, name, json.loads(Path(folder, "case.json").read_text()), device, 1, pipe.goes_on)
