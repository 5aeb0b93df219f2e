"""Reports what a plan costs in memory."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from graphc.ir import Graph, Variable, Weight
from graphc.ir.dims import round_up
from graphc.plan.plan import Plan


@dataclass(frozen=True)
class Report:
    """A report gives the memory of a plan in bytes, for one size of the inputs."""

    arena_bytes: int  # the one block that holds inputs, activations and outputs
    live_peak_bytes: int  # the most that is alive at once: no arena for this order can be smaller
    no_reuse_bytes: int  # the arena without in-place planning and reuse
    state_bytes: int  # weights, variables and optimizer state
    scratch_bytes: int  # the largest scratch of a generated kernel, plus the largest of a stock kernel
    outside: tuple[str, ...] = ()  # in words, what takes memory that none of these sizes counts

    @property
    def total_bytes(self) -> int:
        """Return the sum of the arena, the state and the scratch, which is what a budget limits."""
        return self.arena_bytes + self.state_bytes + self.scratch_bytes

    def as_dict(self) -> dict[str, int]:
        """Return each size by its name, the total too."""
        sizes = {name: size for name, size in asdict(self).items() if name.endswith("_bytes")}
        return sizes | {"total_bytes": self.total_bytes}

    @staticmethod
    def of(plan: Plan) -> Report:
        graph = plan.graph
        apart = [*graph.inputs.values(), *(node for node in plan.kernels if node not in graph.versions)]
        apart += [result for results in graph.further_results.values() for result in results]
        outside = (node.op.outside_the_plan() for node in plan.kernels)
        of_stock = max((plan.target.scratch_bytes(graph.at_bounds[node]) for node in plan.kernels), default=0)
        return Report(
            arena_bytes=plan.arena_bytes,
            live_peak_bytes=max(plan.live_bytes()),
            no_reuse_bytes=sum(round_up(graph.nbytes(node), plan.alignment) for node in apart),
            state_bytes=state_bytes(graph),
            scratch_bytes=of_stock + plan.generated_scratch_bytes(graph.bounds),
            outside=tuple(dict.fromkeys(filter(None, outside))),
        )


def state_bytes(graph: Graph) -> int:
    """Return the bytes of the graph's weights and variables, counting each key once."""
    return sum(
        {node.op.key: node.type.nbytes for node in graph.nodes if isinstance(node.op, Variable | Weight)}.values()
    )
