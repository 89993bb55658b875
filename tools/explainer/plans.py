"""Both planners' plans for a request, as engine.cpp gives them. Sizes count elements."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from engine import ask
from request import Request


class Run(NamedTuple):
    start: int
    length: int
    stride: int
    blocks: int


@dataclass(frozen=True)
class Side:
    text: str
    holdings: list[list[tuple[Run, ...]]]  # by rank, then dimension


@dataclass(frozen=True)
class Round:
    collective: str  # empty unless this and the next `collective_rounds - 1` are a standard one, over `axes`
    collective_rounds: int
    axes: list[int]
    divisor: int
    sent: list[int]  # by rank
    received: list[int]
    microseconds: float
    copies: list[dict[str, Any]]


@dataclass(frozen=True)
class Plan:
    planner: str
    rounds: list[Round]
    workspace: int
    pairs: list[list[int]]  # by sender, then receiver

    @property
    def most_sent(self) -> int:
        return max(map(sum, zip(*(each.sent for each in self.rounds), strict=True)))

    @property
    def most_received(self) -> int:
        return max(map(sum, zip(*(each.received for each in self.rounds), strict=True)))

    @property
    def total(self) -> int:
        return sum(sum(each.sent) for each in self.rounds)

    @property
    def microseconds(self) -> float:
        return sum(each.microseconds for each in self.rounds)


@dataclass(frozen=True)
class Bound:
    """No plan can do with less."""

    most_received: int
    total: int


@dataclass(frozen=True)
class Explanation:
    request: Request
    source: Side
    target: Side
    plans: list[Plan]
    bound: Bound


def bound_of(request: Request, lacks: list[int], terms: int, kept: int, keepers: int) -> Bound:
    """Each value that is lacked must arrive at one of its keepers. A sum takes `terms - 1` transfers before its first
    rank has it, and that rank needs no more."""
    total = sum(lacks) // keepers + (math.prod(request.shape) * kept * (terms - 2) if terms > 1 else 0)
    return Bound(max(-(-max(lacks) // keepers), -(-total // request.ranks)), total)


def side_of(text: str, holdings: list[list[list[list[int]]]]) -> Side:
    return Side(text, [[tuple(Run(*run) for run in runs) for runs in dims] for dims in holdings])


def explain(engine: str, request: Request, *, with_pairs: bool, with_copies: bool) -> Explanation:
    asked = asdict(request) | {
        "element_bytes": request.element_bytes,
        "floats": "int" not in request.dtype,
        "with_pairs": with_pairs,
        "with_copies": with_copies,
    }
    facts = ask(engine, given=json.dumps(asked))
    plans = [Plan(**plan | {"rounds": [Round(**each) for each in plan["rounds"]]}) for plan in facts["plans"]]
    source, target = side_of(**facts["source"]), side_of(**facts["target"])
    return Explanation(request, source, target, plans, bound_of(request, **facts["needs"]))
