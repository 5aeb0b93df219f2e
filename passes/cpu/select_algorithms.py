"""Chooses how the CPU computes each 2-D convolution and each of its gradients."""

from __future__ import annotations

from collections import Counter, defaultdict

from graphc.ir import Graph, Node, Value, f32
from graphc.ir.target import Target
from graphc.ops.convolution import Convolution, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Sub
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import BatchNorm
from graphc.ops.pooling import Pool
from graphc.ops.reductions import ReduceMean, ReduceSum
from graphc.ops.shapes import Concat, Slice
from graphc.passes.cpu.costs import COPY, KERNEL, blocked_costs, plain_cost
from graphc.passes.cpu.disjoint_sets import DisjointSets
from graphc.passes.cpu.geometry import Problem
from graphc.passes.cpu.layout import block_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.algorithms import Chosen, with_algorithm

AlgorithmCosts = dict[Node, dict[Chosen, float]]


@register_pass(optional=True)
def select_algorithms(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Each convolution takes its cheapest blocked algorithm, unless its region loses more in layout changes."""
    block = block_of(target)
    graph = graph.pruned()
    if graph.dim_names:  # the costs need sizes
        return graph
    problems = {node: problem for node in graph.nodes if (problem := Problem.of(node))}
    costs = {node: blocked_costs(p, block, not node.inputs[1].is_constant) for node, p in problems.items()}
    for node in _must_keep_zeros(graph).intersection(costs):
        costs[node] = {op: cost for op, cost in costs[node].items() if op.algorithm != "winograd"}
    costs = {node: options for node, options in costs.items() if options}
    _share_tiles(costs)
    regions, changes = _regions(graph, costs)
    gains: defaultdict[Node, float] = defaultdict(float)
    for node, options in costs.items():
        gains[regions.find(node)] += plain_cost(problems[node], block) - min(options.values())

    def rule(r: Rewriter, rebuilt: Node) -> Value | None:
        node = r.original
        if node not in problems:
            return None
        op = with_algorithm(problems[node].op, "plain")
        if node in costs and gains[regions.find(node)] > changes[regions.find(node)]:
            op = min(costs[node], key=costs[node].__getitem__)
        log.applied[op.algorithm] += 1
        return op(*r.values(rebuilt))

    return rewrite(graph, rule)


def _must_keep_zeros(graph: Graph) -> set[Node]:
    """The images that reach a step, such as a ReLU's gradient mask, with no batch norm in between.

    Winograd's rounding leaks across a tile. Where an empty background should give exactly 0, it would open the mask.
    """
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        centres = (
            isinstance(node.op, Sub) and node.inputs[1].type.size < node.type.size and not node.inputs[1].is_constant
        )
        mixes = isinstance(node.op, ReduceSum | ReduceMean | Gemm | ConvWeightGrad)
        if node.op.stepwise or (node in found and not centres and not mixes):
            found.update(node.reads[:1] if isinstance(node.op, Pool) else node.reads)
    return found


def _share_tiles(costs: AlgorithmCosts) -> None:
    """The two gradients of a convolution share a Winograd transform only if their tiles agree."""
    transposes = {node.inputs[0]: node for node in costs if isinstance(node.op, ConvTranspose)}
    for node in costs:
        if isinstance(node.op, ConvWeightGrad) and (other := transposes.get(node.inputs[1])):
            both: Counter[tuple[int, ...]] = Counter()
            for options in costs[node], costs[other]:
                both.update({op.tile: cost for op, cost in options.items() if op.tile})
            shared = [t for t in both if all(any(op.tile == t for op in costs[x]) for x in (node, other))]
            if shared:
                best = min(shared, key=both.__getitem__)
                for x in node, other:
                    costs[x] = {op: cost for op, cost in costs[x].items() if op.tile in ((), best)}


def _images(node: Node) -> list[Node]:
    """The operands that the node would read in blocks."""
    if isinstance(node.op, Convolution) and not isinstance(node.op, ConvWeightGrad):
        return list(node.inputs[:1])
    return [x for x in node.reads if x.type.rank == 4 and x.type.dtype is f32 and x.type.shape[2:] != (1, 1)]


def _regions(graph: Graph, convolutions: AlgorithmCosts) -> tuple[DisjointSets[Node], defaultdict[Node, float]]:
    """The sets of nodes that pass blocked images among themselves, and the cost of converting at each one's edge."""
    regions: DisjointSets[Node] = DisjointSets()
    made: set[Node] = set()  # values that would be blocked
    crossings: set[tuple[Node, Node]] = set()  # a value, and a node of the region that it enters or leaves
    for node in graph.nodes:
        follows = node.op.elementwise or isinstance(node.op, Pool | BatchNorm | ReduceSum | ReduceMean | Concat | Slice)
        images = _images(node)
        if node in convolutions or (follows and made.intersection(images)):
            for x in images:
                regions.join(x, node) if x in made else crossings.add((x, node))
            if node.type.rank == 4 and not isinstance(node.op, ConvWeightGrad | ReduceSum | ReduceMean):
                made.add(node)
        else:
            crossings.update((x, x) for x in node.reads if x in made)
    crossings.update((x, x) for x in graph.roots if x in made)
    changes: defaultdict[Node, float] = defaultdict(float)
    for x, region in {(x, regions.find(node)) for x, node in crossings}:
        changes[region] += round(KERNEL + 2 * COPY * int(x.type.size))  # whole numbers add the same in any order
    return regions, changes
