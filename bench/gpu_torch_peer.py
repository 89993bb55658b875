"""PyTorch on the kernel workloads of gpu_bench.cu: `python gpu_torch_peer.py [--rehearse]`."""

import statistics
import sys
import time

import torch
import workloads

REHEARSAL = "--rehearse" in sys.argv
DEVICE, SIDE = ("cpu", 96) if REHEARSAL else ("cuda", 8192)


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


def main() -> None:
    wide, square = torch.rand(SIDE, 2 * SIDE, device=DEVICE), torch.rand(SIDE, SIDE, device=DEVICE)
    out = torch.empty_like(square)
    calls: dict[str, workloads.Call] = {
        "dense": lambda: out.copy_(square),
        "columns": lambda: out.copy_(wide[:, :SIDE]),
        "misaligned": lambda: out.copy_(wide[:, 1 : SIDE + 1]),
        "narrow": lambda: out.view(-1, 16).copy_(wide.view(-1, 32)[:, :16]),
        "transpose": lambda: out.copy_(square.t()),
        "pad": lambda: torch.nn.functional.pad(square[:, : SIDE - 3], (0, 3)),
        "sum": lambda: torch.add(square, wide[:, :SIDE], out=out),
    }
    for name, call in calls.items():
        workloads.report(f"kernel/{name}", "torch", "", statistics.median(seconds_per_call(call) for _ in range(21)))


if __name__ == "__main__":
    main()
