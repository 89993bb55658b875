"""PyTorch on the `moe/*` workloads; torch_peer.py runs it. Grouping received rows by expert is not charged."""

from collections.abc import Callable

import moe_workloads
import torch
import torch.distributed as dist
import workloads
from moe_workloads import EXPERTS, HIDDEN, RANKS, Workload


def routes(work: Workload, rank: int) -> dict[str, workloads.Call]:
    ids, positions = torch.from_numpy(work.ids(rank)), torch.arange(work.slots)

    def route(keys: torch.Tensor) -> list[torch.Tensor]:
        counts = torch.bincount(keys, minlength=EXPERTS)
        order = torch.argsort(keys, stable=True)
        in_order = positions - (counts.cumsum(0) - counts).index_select(0, ids.index_select(0, order))
        turns = torch.empty_like(order).scatter_(0, order, in_order)
        return [counts, order, turns, turns < work.capacity]

    wide, narrow = ids.long(), ids.to(torch.uint8)
    if not all(work.is_routed(rank, [result.numpy() for result in route(keys)]) for keys in (wide, narrow)):
        raise SystemExit("wrong result: moe/route, torch")
    return {"int64": lambda: route(wide), "uint8": lambda: route(narrow)}


def round_trips(work: Workload, rank: int) -> dict[str, workloads.Call]:
    ids, positions = torch.from_numpy(work.ids(rank)).to(torch.uint8), torch.arange(work.slots)
    x = torch.from_numpy(work.x(rank)).bfloat16()
    weights = torch.full((work.tokens, work.top_k), 1 / work.top_k, dtype=torch.bfloat16)

    def there_and_back() -> tuple[torch.Tensor, torch.Tensor]:
        counts = torch.bincount(ids, minlength=EXPERTS)
        order = torch.argsort(ids, stable=True)
        theirs = torch.empty_like(counts)
        dist.all_to_all_single(theirs, counts)
        sent, received = counts.view(RANKS, -1).sum(1).tolist(), theirs.view(RANKS, -1).sum(1).tolist()
        rows, inbox = x.index_select(0, order // work.top_k), x.new_empty(sum(received), HIDDEN)
        dist.all_to_all_single(inbox, rows, received, sent)
        dist.all_to_all_single(rows, inbox, sent, received)
        return rows, order

    def index_add() -> torch.Tensor:
        rows, order = there_and_back()
        return torch.zeros_like(x).index_add_(0, order // work.top_k, rows.mul_(weights.view(-1, 1)[order]))

    def embedding_bag() -> torch.Tensor:
        rows, order = there_and_back()
        inverse = torch.empty_like(order).scatter_(0, order, positions).view(work.tokens, work.top_k)
        return torch.nn.functional.embedding_bag(inverse, rows, per_sample_weights=weights, mode="sum")

    if not (torch.equal(index_add(), x) and torch.equal(embedding_bag(), x)):
        raise SystemExit(f"wrong result: moe/{work.kind}, torch")
    return {"index_add": index_add, "embedding_bag": embedding_bag}


def run(name: str, time_calls: Callable[[workloads.Call, int], float], rank: int) -> None:
    work = moe_workloads.parse(name)
    variants = (routes if work.kind == "route" else round_trips)(work, rank)
    workloads.measure("torch", name, variants, time_calls, reports=rank == 0)
