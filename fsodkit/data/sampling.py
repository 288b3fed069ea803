"""Seeded sampling of test scenes, which keeps related scenes together."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Sequence, Set

from fsodkit.data.leakage import SceneGraph, label_components, pair_by_key


def sample_test_scenes(
    graph: SceneGraph, names: Sequence[str], candidates: Set[int], fraction: float, salt: str
) -> set[int]:
    """Return about `fraction` of the image indices `candidates`, or none if all of them overlap each other.

    `names` has, for each image, the name of the scene that it was cut from, or its own. A hash of `salt` and
    the name ranks the scenes, so the sample is the same on every machine and adding a scene moves few others.
    """
    ranks = {index: hashlib.sha256(f"{salt} {names[index]}".encode()).digest() for index in candidates}
    ordered = sorted(candidates, key=lambda index: (ranks[index], index))
    return _sample_groups(graph, names, ordered, fraction) or _sample_region(graph, ordered, fraction)


def _sample_groups(
    graph: SceneGraph, names: Sequence[str], ordered: Sequence[int], fraction: float
) -> set[int]:
    """Sample whole connected groups. Return none if their sizes do not allow half to twice `fraction`."""
    nodes = {graph.nodes[index] for index in ordered}
    same_scene = [*pair_by_key(names), *enumerate(graph.nodes)]
    overlaps = [(node, other) for node in nodes for other in graph.neighbours[node] & nodes]
    scene_of = label_components(len(names), same_scene)
    group_of = label_components(len(names), [*same_scene, *overlaps])
    groups: defaultdict[int, set[int]] = defaultdict(set)
    for index in ordered:
        groups[group_of[index]].add(scene_of[index])
    total = sum(map(len, groups.values()))
    target = min(max(round(fraction * total), 1), total - 1)
    sampled: set[int] = set()
    for group in groups.values():
        if len(group) <= 2 * (target - len(sampled)) and len(sampled) + len(group) < total:
            sampled |= group
    return {index for index in ordered if scene_of[index] in sampled} if 2 * len(sampled) >= target else set()


def _sample_region(graph: SceneGraph, ordered: Sequence[int], fraction: float) -> set[int]:
    """Grow a compact test region, each time by the node that takes the fewest nodes from training."""
    rank_of = {node: rank for rank, node in enumerate(dict.fromkeys(graph.nodes[index] for index in ordered))}
    training = set(rank_of)
    costs = {node: len(graph.neighbours[node] & training) for node in training}
    heap = sorted((cost, rank_of[node], node) for node, cost in costs.items())
    sampled: set[int] = set()
    while heap and len(sampled) < fraction * (len(sampled) + len(training)):
        cost, _, node = heapq.heappop(heap)
        if node in sampled or cost != costs[node]:
            continue
        if cost == len(training):
            break
        sampled.add(node)
        for removed in graph.neighbours[node] & training:
            training.remove(removed)
            for other in graph.neighbours[removed] & costs.keys():
                costs[other] -= 1
                heapq.heappush(heap, (costs[other], rank_of[other], other))
    return {index for index in ordered if graph.nodes[index] in sampled}
