"""PyTorch on the `drop/*` workloads; torch_peer.py runs it. Indices are widened and flattened off the clock."""

from collections.abc import Callable

import drop_workloads
import torch
import workloads
from drop_workloads import BATCH, CHANNELS, KEPT, LAYERS, LENGTH, MASK_BATCH, ROWS

Variants = dict[str, Callable[[], torch.Tensor]]


def by_marking(index: torch.Tensor) -> torch.Tensor:
    """Sorts distinct indices."""
    marks = torch.zeros(ROWS, LENGTH, dtype=torch.bool).scatter_(1, index, True)
    return marks.view(-1).nonzero().bitwise_and_(LENGTH - 1)


def sample() -> Variants:
    ones, orders = torch.ones(ROWS, LENGTH), torch.empty(ROWS, LENGTH, dtype=torch.int64)
    rows = list(orders)

    def best_of_noise() -> torch.Tensor:
        return torch.rand(ROWS, LENGTH).topk(KEPT, sorted=False).indices

    def permuted() -> torch.Tensor:
        for row in rows:
            torch.randperm(LENGTH, out=row)
        return orders[:, :KEPT]

    return {
        "multinomial_sort": lambda: torch.multinomial(ones, KEPT).sort(1).values,
        "topk_sort": lambda: best_of_noise().sort(1).values,
        "topk_marks": lambda: by_marking(best_of_noise()),
        "randperm_marks": lambda: by_marking(permuted()),
    }


def sort(index: torch.Tensor) -> Variants:
    wide, offsets = index.long(), LENGTH * torch.arange(ROWS, dtype=torch.int32)[:, None]
    return {
        "sort": lambda: index.sort(1).values,
        "one_radix_sort": lambda: (index + offsets).view(-1).sort().values.bitwise_and_(LENGTH - 1),
        "marks": lambda: by_marking(wide),
    }


def flat_rows(index: torch.Tensor) -> torch.Tensor:
    return (index + LENGTH * torch.arange(index.shape[-2])[:, None]).flatten()


def gather(tokens: torch.Tensor, index: torch.Tensor) -> Variants:
    kept = torch.empty(BATCH, KEPT, CHANNELS)
    wide, flat = index.long()[..., None].expand_as(kept), flat_rows(index)
    return {
        "gather": lambda: torch.gather(tokens, 1, wide, out=kept),
        "index_select": lambda: torch.index_select(tokens.view(-1, CHANNELS), 0, flat, out=kept.view(-1, CHANNELS)),
    }


def scatter(tokens: torch.Tensor, index: torch.Tensor, kept: torch.Tensor) -> Variants:
    wide, flat = index.long()[..., None].expand_as(kept), flat_rows(index)
    rows, kept_rows = tokens.view(-1, CHANNELS), kept.view(-1, CHANNELS)
    # PyTorch moves these element by element, so the widest element is the fastest.
    wide_rows, wide_kept = rows.view(torch.complex128), kept_rows.view(torch.complex128)
    return {
        "scatter_": lambda: tokens.scatter_(1, wide, kept),
        "index_copy_": lambda: rows.index_copy_(0, flat, kept_rows),
        "index_put_": lambda: rows.index_put_((flat,), kept_rows),
        "index_copy_16_bytes": lambda: wide_rows.index_copy_(0, flat, wide_kept).view(torch.float32),
    }


def mask(whole: torch.Tensor, index: torch.Tensor) -> Variants:
    index = index.long()
    out, rows = torch.empty(LAYERS, MASK_BATCH, KEPT, KEPT), torch.empty(KEPT, LENGTH)
    parts = [(whole[b], index[layer, b], out[layer, b]) for b in range(MASK_BATCH) for layer in range(LAYERS)]
    batch = torch.arange(MASK_BATCH)[:, None, None]
    flat = flat_rows(index).view(index.shape)[..., None] * LENGTH + index[:, :, None]

    def rows_then_columns(by_gather: bool) -> torch.Tensor:
        for source, tokens, target in parts:
            torch.index_select(source, 0, tokens, out=rows)
            if by_gather:
                torch.gather(rows, 1, tokens.expand(KEPT, KEPT), out=target)
            else:
                torch.index_select(rows, 1, tokens, out=target)
        return out

    return {
        "indexing": lambda: whole[batch, index[..., None], index[:, :, None]],
        "take": lambda: torch.take(whole, flat, out=out),
        "select_gather": lambda: rows_then_columns(True),
        "select_select": lambda: rows_then_columns(False),
    }


def run(name: str, time_calls: Callable[[workloads.Call, int], float], rank: int) -> None:
    makers: list[Callable[..., Variants]] = [sample, sort, gather, scatter, mask]
    make = next(maker for maker in makers if name == f"drop/{maker.__name__}")
    problem = drop_workloads.problem(name)
    variants = make(*(torch.from_numpy(array).clone() for array in problem.inputs))
    for variant in variants:
        # Variants share their output, so each is checked on a copy of its own.
        result = make(*(torch.from_numpy(array).clone() for array in problem.inputs))[variant]()
        if not problem.is_right(result.numpy()):
            raise SystemExit(f"wrong result: {name}, torch, {variant}")
    workloads.measure("torch", name, dict(variants), time_calls, reports=rank == 0)
