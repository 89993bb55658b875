"""PyTorch on the one-GPU workloads of gpu_bench.cu: `python gpu_torch_peer.py [--rehearse] [--peer]`."""

import statistics
import sys
import time

import torch
import workloads

REHEARSAL = "--rehearse" in sys.argv
DEVICE, SIDE = ("cpu", 160) if REHEARSAL else ("cuda", 8192)


def seconds_per_call(call: workloads.Call) -> float:
    if REHEARSAL:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(10):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e4


def token_dropping() -> dict[str, workloads.Call]:
    length, count, channels = SIDE // 4, SIDE // 16, SIDE // 2
    layers, batch, mask_batch = 2 if REHEARSAL else 24, 16, 2

    def unsorted() -> torch.Tensor:
        return torch.rand(layers * batch, length, device=DEVICE).topk(count, sorted=False).indices

    shuffled = unsorted().int()
    index = unsorted().sort().values.view(layers, batch, count)
    rows = torch.arange(batch, device=DEVICE)[:, None]
    flat, masked = (index[0] + length * rows).flatten(), index[:, :mask_batch]
    tokens, kept = (torch.rand(batch * each, channels, device=DEVICE) for each in (length, count))
    result, mask = torch.empty_like(tokens), torch.rand(mask_batch, length, length, device=DEVICE)
    wide_result, wide_kept = result.view(torch.complex128), kept.view(torch.complex128)  # fewer, wider elements
    return {
        "sample": lambda: unsorted().sort(),
        "sort": shuffled.sort,
        "gather": lambda: torch.index_select(tokens, 0, flat, out=kept),
        "scatter": lambda: wide_result.index_copy_(0, flat, wide_kept),
        "gather_backward": lambda: torch.index_add(tokens, 0, flat, kept, out=result),
        "mask": lambda: mask[rows[:mask_batch, None], masked[..., None], masked[:, :, None]],
    }


def experts() -> dict[str, workloads.Call]:
    tokens, hidden, top_k = SIDE // 2, SIDE // 4, 8
    slots = torch.arange(tokens * top_k, device=DEVICE)
    ids = (slots // top_k % 8 * top_k + slots % top_k).int()
    x, rows = (torch.rand(count, hidden, device=DEVICE) for count in (tokens, tokens * top_k))
    order, weights = ids.argsort(stable=True), torch.rand(tokens, top_k, device=DEVICE)
    sources, places = order // top_k, order.argsort().view(tokens, top_k)
    return {
        "route_and_dispatch": lambda: torch.index_select(x, 0, ids.argsort(stable=True) // top_k, out=rows),
        "dispatch": lambda: torch.index_select(x, 0, sources, out=rows),
        "combine": lambda: torch.nn.functional.embedding_bag(places, rows, per_sample_weights=weights, mode="sum"),
    }


def collectives(ranks: int, length: int) -> dict[str, workloads.Call]:
    """One process does the work of all ranks, whose tensors are stacked."""
    part = length // ranks // 4 * 4
    side = part * ranks
    matrix, terms = torch.rand(side, side, device=DEVICE), torch.rand(ranks, side, side, device=DEVICE)
    total, copies = torch.empty_like(matrix), torch.empty_like(terms)
    calls: dict[str, workloads.Call] = {
        "all_gather": lambda: copies.copy_(matrix),
        "all_reduce": lambda: copies.copy_(torch.sum(terms, 0, out=total)),
        "reduce_scatter": lambda: torch.sum(terms, 0, out=total),
        "broadcast": lambda: copies.copy_(matrix),
        "rows_to_columns": lambda: total.view(ranks, side, part).copy_(matrix.view(side, ranks, part).transpose(0, 1)),
    }
    return {f"{name}/{side * side // 256}KiB": call for name, call in calls.items()}


def time_all(family: str, members: dict[str, workloads.Call]) -> None:
    for name, call in members.items():
        seconds = statistics.median(seconds_per_call(call) for _ in range(21))
        workloads.report(f"{family}/{name}", "torch", "", seconds)


def time_ranks_on_one_gpu() -> None:
    for ranks in (2, 4, 8):
        for length in {SIDE // 2, max(SIDE // 32, 32), 32}:
            time_all(f"one_gpu/{ranks}", collectives(ranks, length))
        time_all(f"one_gpu/{ranks}/moe", experts())


def time_kernels() -> None:
    wide, square = torch.rand(SIDE, 2 * SIDE, device=DEVICE), torch.rand(SIDE, SIDE, device=DEVICE)
    out = torch.empty_like(square)
    halves, wide_halves, out_halves = (matrix.view(torch.bfloat16) for matrix in (square, wide, out))
    calls: dict[str, workloads.Call] = {
        "dense": lambda: out.copy_(square),
        "columns": lambda: out.copy_(wide[:, :SIDE]),
        "misaligned": lambda: out.copy_(wide[:, 1 : SIDE + 1]),
        "narrow": lambda: out.view(-1, 16).copy_(wide.view(-1, 32)[:, :16]),
        "transpose": lambda: out.copy_(square.t()),
        "pad": lambda: torch.nn.functional.pad(square[:, : SIDE - 3], (0, 3)),
        "sum": lambda: torch.add(square, wide[:, :SIDE], out=out),
        "sum_misaligned": lambda: torch.add(square, wide[:, 1 : SIDE + 1], out=out),
        "transpose_half": lambda: out_halves.view(2 * SIDE, SIDE).copy_(halves.t()),
        "sum_bfloat16": lambda: torch.add(halves, wide_halves[:, : 2 * SIDE], out=out_halves),
    }
    time_all("kernel", calls)
    time_all("drop", token_dropping())
    time_all("moe", experts())


if __name__ == "__main__":
    time_ranks_on_one_gpu() if "--peer" in sys.argv else time_kernels()
