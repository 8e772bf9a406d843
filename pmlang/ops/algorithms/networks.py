"""Algorithms on a network that is given as a square matrix: entry [i, j] is the edge from i to j."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.ops.checks import axis_sizes, known_size
from pmlang.ops.defining import Operand, result_indices, template


@template
def pagerank_step(links: Operand, rank: Operand, damping: Operand = 0.85) -> None:
    """One power iteration on the state `rank`. `links` are weights; a node with none links to every node."""
    (n,) = axis_sizes((links, "nodes nodes"), (rank, "nodes"))
    i, j = pm.indices(n, n, names="ij")
    degree = pm.sum([j], links[i, j])
    share = pm.where(degree > 0, rank[i] / degree, 0)
    stranded = pm.sum([i], pm.where(degree > 0, 0, rank[i]))
    rank[j] = damping * pm.sum([i], links[i, j] * share) + (damping * stranded + (1 - damping)) / n


@template
def shortest_paths_step(lengths: Operand, distance: Operand) -> None:
    """One Bellman-Ford round on the state `distance`, which starts as 0 at a source and else infinite."""
    (n,) = axis_sizes((lengths, "nodes nodes"), (distance, "nodes"))
    i, j = pm.indices(n, n, names="ij")
    distance[j] = pm.minimum(distance[j], pm.min([i], distance[i] + lengths[i, j]))


@template
def shortest_paths(lengths: Operand, out: Operand) -> None:
    """The distance between every two nodes, by min-plus squaring. A missing edge is infinitely long."""
    (n,) = axis_sizes((lengths, "nodes nodes"))
    (i, j), (k,) = result_indices(out, (n, n), "ij"), pm.indices(n, names="k")
    out[i, j] = pm.where(pm.equal(i, j), 0, pm.sum([], lengths[i, j]))  # integers widen, as in any sum
    for _ in range(max(known_size(n, "the number of nodes in shortest_paths") - 2, 0).bit_length()):
        out[i, j] = pm.min([k], out[i, k] + out[k, j])
