"""A tensor of any number of dimensions, laid flat and split into rectangles that each have one set of holders."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from engine import Refusal
from plans import Explanation, Run, Side

MOST_TILES = 20000
FEWEST_BLOCKS = 16  # of a periodic cut that is too fine to draw whole


@dataclass(frozen=True)
class Band:
    """A stretch of one edge of the picture, as fractions of it."""

    start: float
    length: float
    ranks: frozenset[int]


@dataclass(frozen=True)
class Edge:
    """The dimensions along one edge. Each stretch of one is divided again by the next."""

    dims: list[int]
    shown: list[int]  # how many indices of each, from 0


def blocks_of(run: Run, end: int) -> Iterator[tuple[int, int]]:
    for block in range(run.blocks):
        start = run.start + block * run.stride
        if start >= end:
            return
        yield start, min(start + run.length, end)


def shown_extent(explanation: Explanation, dim: int) -> int:
    """All of it, unless a periodic cut has too many blocks: then enough for two turns of every holder."""
    shown = explanation.request.shape[dim]
    for side in (explanation.source, explanation.target):
        parts = {holding[dim] for holding in side.holdings}
        runs = {run for part in parts for run in part}
        most = max(FEWEST_BLOCKS, 2 * len(parts))
        starts = sorted({start for run in runs for start, _ in itertools.islice(blocks_of(run, shown), most + 1)})
        if len(starts) > most and any(run.blocks > 2 for run in runs):
            shown = starts[most]
    return shown


def edges_of(explanation: Explanation) -> tuple[Edge, Edge]:
    """Down and across: the dimensions that either side cuts, in turn, made up to two from the others."""
    request = explanation.request
    cut = {each.dim for side in (request.source, request.target) for each in side.placements if each.kind == "shard"}
    uncut = [dim for dim in range(len(request.shape)) if dim not in cut]
    dims = sorted([*cut, *uncut[: max(0, 2 - len(cut))]])
    down, across = (Edge(some, [shown_extent(explanation, dim) for dim in some]) for some in (dims[::2], dims[1::2]))
    return down, across


def bands_of(side: Side, dim: int, shown: int) -> list[Band]:
    held = [[block for run in holding[dim] for block in blocks_of(run, shown)] for holding in side.holdings]
    marks = sorted({mark for blocks in held for block in blocks for mark in block})
    holders: list[set[int]] = [set() for _ in marks[1:]]
    for rank, blocks in enumerate(held):
        for start, end in blocks:
            for band in range(bisect.bisect_left(marks, start), bisect.bisect_left(marks, end)):
                holders[band].add(rank)
    spans = zip(itertools.pairwise(marks), holders, strict=True)
    return [Band(start / shown, (end - start) / shown, frozenset(ranks)) for (start, end), ranks in spans]


def nested(side: Side, levels: list[list[Band]]) -> list[Band]:
    bands = [Band(0, 1, frozenset(range(len(side.holdings))))]
    for level in levels:
        bands = [
            Band(outer.start + outer.length * inner.start, outer.length * inner.length, outer.ranks & inner.ranks)
            for outer in bands
            for inner in level
        ]
    return bands


def tiles_of(side: Side, down: Edge, across: Edge) -> Iterator[tuple[Band, Band, list[int]]]:
    """Each tile's row, its column and its holders."""
    rows, columns = ([bands_of(side, *each) for each in zip(e.dims, e.shown, strict=True)] for e in (down, across))
    count = math.prod(map(len, rows + columns))
    if count > MOST_TILES:
        raise Refusal(f"--svg: {side.text} cuts the tensor into {count} blocks, and the picture takes {MOST_TILES}")
    for row, column in itertools.product(nested(side, rows), nested(side, columns)):
        yield row, column, sorted(row.ranks & column.ranks)
