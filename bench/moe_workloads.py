"""What a `moe/*` name stands for. moe_workloads.hpp says more, and reads the same names."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

EXPERTS = 64
HIDDEN = 2048
RANKS = 2


@dataclass(frozen=True)
class Workload:
    kind: str
    tokens: int
    top_k: int

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def capacity(self) -> int:
        return math.ceil(1.25 * self.slots / EXPERTS)

    def ids(self, rank: int) -> npt.NDArray[np.int32]:
        mixed = (np.arange(self.tokens, dtype=np.uint32) + np.uint32(rank * self.tokens + 1)) * np.uint32(2654435761)
        mixed = (mixed ^ mixed >> 15) * np.uint32(73244475)
        mixed = (mixed ^ mixed >> 13)[:, None]
        among = np.where((mixed >> 29 != 0) & (self.kind == "skewed"), 8, EXPERTS)
        spread = mixed + np.arange(self.top_k, dtype=np.uint32) * (mixed >> 8 | 1)
        return np.asarray(spread % among, dtype=np.int32).ravel()

    def x(self, rank: int) -> npt.NDArray[np.float32]:
        return ((np.arange(self.tokens * HIDDEN) + rank) % 31).astype(np.float32).reshape(self.tokens, HIDDEN)

    def is_routed(self, rank: int, results: list[npt.NDArray[np.generic]]) -> bool:
        """The results are the counts, the slots by expert, each slot's turn, and whether it is kept."""
        ids = self.ids(rank)
        turns = (np.cumsum(ids[:, None] == np.arange(EXPERTS), axis=0) - 1)[np.arange(self.slots), ids]
        expected = [np.bincount(ids, minlength=EXPERTS), np.argsort(ids, kind="stable"), turns, turns < self.capacity]
        return all(np.array_equal(result, right) for result, right in zip(results, expected, strict=True))


def parse(name: str) -> Workload:
    _, kind, tokens, top_k = name.split("/")
    return Workload(kind, int(tokens[1:]), int(top_k[1:]))
