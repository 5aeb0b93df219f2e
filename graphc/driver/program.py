"""Defines `Program`, a compiled model.

A program has three parts. Its plans come from a `Compiler` or a tuned file. The `Executor` checks the feeds, and runs a
plan on the machine that holds the arena and the variables. The `Communicator` does what ranks must do together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.plans import Plans
from graphc.driver.feeds import as_arrays
from graphc.driver.running.communicator import Communicator
from graphc.driver.running.executor import Executor
from graphc.driver.running.sharing import Group
from graphc.driver.running.state_loading import load_state
from graphc.frontend.weight_files import Weights
from graphc.frontend.weights import Skipped
from graphc.ir import Array, Lazy
from graphc.plan import Report
from graphc.runtime.device import Slot
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.support.files import PathLike


class Program:
    """A model that is planned and loaded for a device, as `gc.compile` returns it. Threads that share it take turns.

    `inputs` maps the names of its inputs to their types, and `device` says where it runs. `rank` and `ranks` give its
    place in an MPI run. All sizes share the weights, the state and one arena, which grows to the largest plan.
    """

    rank, ranks = 0, 1
    _HALF_UPDATED = "this program's state may be half updated: compile or open it again"

    def __init__(
        self,
        plans: Plans,
        settings: Settings,
        communicator: Communicator | None = None,
        variables: Mapping[str, Slot] | None = None,
    ) -> None:
        communicator = communicator or Communicator()
        self._executor = Executor(plans, settings, communicator, self._HALF_UPDATED, variables=variables)
        self._group = Group(self._executor)
        self.rank, self.ranks = communicator.rank, communicator.ranks
        self.device = str(settings.device)
        self.inputs = dict(plans.inputs)

    @property
    def report(self) -> Report:
        """The memory that the plan for the first sizes takes."""
        return self._executor.report()

    def __repr__(self) -> str:
        return f"<graphc.Program {self._executor.graph.name} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise GraphcError(
            "a compiled program cannot be pickled, copied or sent to another process: "
            "write a file with save() or gc.export, and call gc.open there"
        )

    def run(self, feeds: Mapping[str, Any], sharded: bool = False) -> dict[str, Array]:
        """Run the model once. The shapes of the feeds decide the named dimensions.

        An index of `gather` may count from the end, but a token of `embedding` or a class number may not. In inference,
        an input of an ONNX model may be empty, and each such size is compiled on its own. Strings, sequences, maps and
        optionals are arrays of `str` objects, lists, dicts and None, and small element types are `ml_dtypes` arrays.

        On CUDA, a feed that lies on the same GPU is copied there. It goes through the host if its type is bfloat16 or
        is not the input's, on several ranks, and in a model with stages.

        Args:
            feeds: An array for each input that has no default.
            sharded: On several ranks, each passes only its own rows, and not the whole batch.

        Returns:
            The outputs by name, as arrays that the caller owns.
        """
        executor = self._executor
        with executor.lock:
            arrays = as_arrays(feeds, self.inputs, executor.feeding_gpu)
            return executor.printing(executor.run(executor.prepare(executor.plans, arrays, sharded)))

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of each of the model's variables as it is now, in the layout that the source declared.

        A program from a tuned file gives its weights as they were lowered, since folding cannot be undone.
        """
        plans = self._executor.plans
        return plans.model.source.as_state_dict(self._weights()) if isinstance(plans, Compiler) else self._weights()

    def load_state_dict(self, mapping: Weights, strict: bool = True) -> Skipped:
        """Set the model's variables, all or none, from a mapping or a file. An optimizer's state stays.

        Without `strict`, keys that are missing, unexpected or of another shape are skipped, and returned.

        A weight that was compiled in, as all are in inference, costs a new compilation. In a tuned file it cannot
        change.
        """
        with self._executor.lock:
            return load_state(self._executor, mapping, strict)

    def _weights(self, given: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Return a copy of each of the model's variables. A key in `given` takes its array from there, uncopied."""
        executor = self._executor
        with executor.lock:
            executor.require_whole()
            live, given = executor.variables(), given or {}
            return {
                key: given[key] if key in given else live[key].load() if key in live else data.load().copy()
                for key, data in executor.plans.weights().items()
            }

    def save(self, path: PathLike) -> None:
        """Write the tuned file for the first planned size, with today's variables. `gc.open` runs it."""
        with self._executor.lock:
            self._executor.require_whole()
            self._executor.plans.write_tuned(path, self._saved_state())

    def _saved_state(self) -> dict[str, Lazy]:
        """Return the values that a tuned file stores in the place of the graph's first values."""
        live = self._executor.variables()
        return {key: live[key] for key in self._executor.graph.variables}


def executor_of(program: Program) -> Executor:
    """Return the executor that runs a program's plans and holds its variables."""
    return program._executor


def group_of(program: Program) -> Group:
    """Return the group of programs that share variables with this program, which is itself a member."""
    return program._group


def joining(group: Group, program: Program) -> Program:
    """Make a new program, whose variables `Group.prepare` has given, a member of the group, and return it."""
    program._group = group
    group.add(program._executor)
    return program
